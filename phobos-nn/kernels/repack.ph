// Moves rows from the layout of the model's file to the resident one, a warp to a unit. The host has
// padded them with zeros to whole strips and units.

import "weights/layout.ph"
import "weights/repack.ph"

param FORMAT

@launch(128)
@grid(ceil_div(STRIPS * UNITS, 4))
kernel repack(
  file: tensor<u8>[STRIPS, STRIP, UNITS, FORMAT.FILE_BYTES],
  packed: tensor<u32>[STRIPS, UNITS, unit_words(FORMAT)],
) {
  let job = ctx.block.x * ctx.warps + ctx.warp
  let strip = job / UNITS
  let unit = job % UNITS
  if strip >= STRIPS { return }
  shared drafts: tensor<u32>[ctx.threads, draft_words(FORMAT)]
  repack_unit(FORMAT, file[strip, ctx.lane / 4 * 2 :+ 2, unit], drafts[ctx.thread], packed[strip, unit])
}
