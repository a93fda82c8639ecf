// Repacks rows from the layout of the model's file to that of `layout.ph`, a warp to a unit. The host has padded them
// with zeros to whole strips and units.

import "constants.ph"
import "layout.ph"
import "repack_unit.ph"

param FORMAT

@launch(128)
@grid(ceil_div(STRIPS * UNITS, 4))
kernel repack(
  file: tensor<u8>[STRIPS, STRIP, UNITS, FORMAT.FILE_BYTES],
  packed: tensor<u32>[STRIPS, UNITS, unit_words(FORMAT)],
) {
  let item = ctx.block.x * ctx.warps + ctx.warp
  let strip = item / UNITS
  let unit = item % UNITS
  if strip >= STRIPS { return }
  shared scratch: tensor<u32>[ctx.threads, scratch_words(FORMAT)]
  repack_unit(FORMAT, file[strip, ctx.lane / 4 * 2 :+ 2, unit], scratch[ctx.thread], packed[strip, unit])
}
