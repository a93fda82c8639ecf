// The one layout that weights have on the device, for decode, prefill and embeddings alike.
//
// A matrix is cut into strips of 16 rows, the m of an m16n8k16 `mma`, and a strip into units of FORMAT.COLUMNS columns.
// One warp reads a unit. Lane 4 * pair + quarter holds rows 2 * pair and 2 * pair + 1, and of every step of 64 columns,
// the 16 that start at 16 * quarter. That is a tensor core's A operand, given that the activations' columns are
// permuted to match, and it leaves a lane with two neighbouring outputs.
//
// A format is one file in `formats/`, with:
//   COLUMNS     the columns of a unit, a multiple of 64 that divides MAX_UNIT_COLUMNS
//   FILE_BYTES  the bytes that these take in one row of the model's file
//   FIELDS      how many words a lane has to itself, shares with its neighbour, and shares with its row pair
//   CODEBOOK    a file of `codebooks/`, or NO_CODEBOOK
//   repack(rows, quarter, words)    sets a lane's words, in that order, from two rows of the file. They start as zeros,
//                                   and a shared word ends up with the bits that any of its lanes set
//   unpack(words, step, codebook)   the lane's `Unpacked` weights for one step

import "codebooks/none.ph" as none
import "shared_codebooks.ph"

const NO_CODEBOOK = none
const K_STEP = 64

// Two rows of 16 weights, each of which is value * factor * 2^shift. values(row, j) gives columns 4j to 4j + 3, and
// computes them only then, as `wgmma` needs.
//
// `factor` goes by row, and is the same in all four quarters for runs of `steps` steps. So a matvec applies it to the
// accumulators, and values may be as small as suits. A GEMM keeps factor * 2^shift in an f16, which holds weights up to
// 64.
record Unpacked { values: fn, factor: vec<f16, 2>, shift: int, steps: int }

// For values that are the weights themselves, in a unit of that many steps.
fn finished(values: fn, steps: int) -> Unpacked { return Unpacked(values, f16([1.0, 1.0]), 0, steps) }

// For a unit that is one step of f16.
fn halves(words: vec<u32, 16>) -> Unpacked {
  fn values(row: int, j: int) -> vec<f16, 4> { return words[8 * row + 2 * j :+ 2] as vec<f16, 4> }
  return finished(values, 1)
}

fn lane_words(FORMAT: module) -> int { return sum(FORMAT.FIELDS) }
fn unit_words(FORMAT: module) -> int { return sum(FORMAT.FIELDS * [32, 16, 8]) }
fn unit_steps(FORMAT: module) -> int { return FORMAT.COLUMNS / K_STEP }

// Calls visit(first, count, at, owner) for each load that makes up a lane's words: `count` of them from
// `first`, found at `at` in the unit. Each load of the warp is contiguous. Of the lanes that share a
// word, one is its `owner`.
fn each_load(FORMAT: module, visit: fn) {
  for<unroll> field in range(0, 3) {
    let words = FORMAT.FIELDS[field]
    let before = where([0 < field, 1 < field, false], FORMAT.FIELDS, 0)
    fn load_of(word: int, count: int) {
      let at = sum(before * [32, 16, 8]) + word * (32 >> field) + (ctx.lane >> field) * count
      visit(sum(before) + word, count, at, ctx.lane % (1 << field) == 0)
    }
    for<unroll> word in range(0, words / 4 * 4, 4) { load_of(word, 4) }
    if words % 4 >= 2 { load_of(words / 4 * 4, 2) }
    if words % 2 == 1 { load_of(words - 1, 1) }
  }
}

// For a unit of 256 columns: calls visit(step, row, run, position) for each of the lane's runs of 8 weights, with its
// number among the four of its step and among the 32 of its row.
fn each_eight(quarter: i32, visit: fn) {
  for<unroll 1> i in range(0, 16) { visit(i / 4, i / 2 % 2, i % 4, i / 4 * 8 + 2 * quarter + i % 2) }
}

// A lane's words of a unit, which lies in global or in shared memory.
fn load_unit(FORMAT: module, unit: tensor<u32>[_], in_global: bool) -> any {
  var words: vec<u32, lane_words(FORMAT)> = 0
  fn fetch(first: int, count: int, at: i32, owner: bool) {
    words[first :+ count] = if in_global { load<stream>(unit[at :+ count]) } else { load(unit[at :+ count]) }
  }
  each_load(FORMAT, fetch)
  return words
}

// A lane's weights for one step of a unit. Kernels read them through `fragment` or `weights_of`.
fn unpack_step(FORMAT: module, words: any, step: int, codebooks: Codebooks) -> Unpacked {
  return FORMAT.unpack(words, step, codebook_of(codebooks, FORMAT))
}

fn weights_of(unpacked: Unpacked) -> vec<f32, 2, 16> {
  let values = [flatten([unpacked.values(row, j) for j in range(0, 4)]) for row in range(0, 2)]
  return f32(values) * (f32(unpacked.factor) * exp2(unpacked.shift))
}

// Four columns of both rows, as a tensor core's A operand.
fn as_operand(rows: vec<f16, 2, 4>) -> vec<f16, 8> {
  return flatten([rows[0, :2], rows[1, :2], rows[0, 2:], rows[1, 2:]])
}

// Operand j of a step's weights, which takes columns 4j to 4j + 3 of the lane's 16.
fn fragment(unpacked: Unpacked, j: int) -> vec<f16, 8> {
  // Few factors could bear more than 2^16, which is itself past the range of f16 and so comes in two halves.
  let early = if unpacked.shift > 16 { 15 } else { 0 }
  let factor = unpacked.factor * exp2((unpacked.shift - early) / 2) * exp2((unpacked.shift - early + 1) / 2)
  return as_operand([unpacked.values(0, j), unpacked.values(1, j)] * exp2(early) * factor)
}
