// The expert cache. It is a table of slabs, and a slot of a slab holds one expert's matrices, repacked.

import "../../quant/layout.ph"

const MAX_SLABS = 1024

// The columns of an expert's location, which is a line of a layer's expert map. The last two count words from the
// slab's start.
const IS_CACHED = 0
const SLAB = 1
const GATE_UP = 2
const DOWN = 3

fn matrix_words(FORMAT: module, outputs: int, inputs: int) -> int {
  return outputs / STRIP * ceil_div(inputs, FORMAT.COLUMNS) * unit_words(FORMAT)
}

fn strips_at(slabs: any, slab: i32, word: i32, FORMAT: module, outputs: int, inputs: int) -> tensor<u32>[_, _, _] {
  let words = slabs[slab] as tensor<u32>[word + matrix_words(FORMAT, outputs, inputs)]
  return words[word] as tensor<u32>[outputs / STRIP, ceil_div(inputs, FORMAT.COLUMNS), unit_words(FORMAT)]
}

// Called by a whole block.
fn copy_map(to: tensor<i32>[_, 4], from: tensor<i32>[_, 4]) {
  for expert in range(ctx.thread, len(to), ctx.threads) { store(to[expert], load(from[expert])) }
}
