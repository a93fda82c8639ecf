// The one layout that weights have on the device, for decode, prompts and embeddings alike.
//
// A matrix is cut into strips of 16 rows, and a strip into units of FORMAT.COLUMNS columns. One warp
// reads a unit. Lane 4 * pair + quarter holds rows 2 * pair and 2 * pair + 1, and of every step of 64
// columns, the 16 that start at 16 * quarter. That is a tensor core's first operand, given that the
// activations' columns are ordered to match, and it leaves a lane with two neighbouring outputs.
//
// A format is one file in `formats/`, with:
//   COLUMNS     the columns of a unit, a multiple of 64
//   FILE_BYTES  the bytes that these take in one row of the model's file
//   FIELDS      how many words a lane has to itself, shares with its neighbour, and shares with its row pair
//   repack(rows, quarter)   a lane's words, in that order, from two rows of the file
//   unpack(words, step)     the lane's `Codes` for one step

const STRIP = 16
const STEP = 64

// Two rows of 16 weights, each of which is code * scale + offset. `scale` and `offset` go by row.
record Codes { codes: any, scale: any, offset: any }

fn lane_words(FORMAT: module) -> int { return sum(FORMAT.FIELDS) }
fn unit_words(FORMAT: module) -> int { return sum(FORMAT.FIELDS * [32, 16, 8]) }
fn unit_steps(FORMAT: module) -> int { return FORMAT.COLUMNS / STEP }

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

// A lane's words of a unit, which lies in global memory if `streamed` and otherwise in shared.
fn load_unit(FORMAT: module, unit: tensor<u32>[_], streamed: bool) -> any {
  var words: vec<u32, lane_words(FORMAT)> = 0
  fn fetch(first: int, count: int, at: i32, owner: bool) {
    words[first :+ count] = if streamed { load<stream>(unit[at :+ count]) } else { load(unit[at :+ count]) }
  }
  each_load(FORMAT, fetch)
  return words
}

// Tensor-core operand j of a step, which takes columns 4j to 4j + 3 of the lane's 16.
fn fragment(unpacked: Codes, j: int) -> vec<f16, 8> {
  let rows = fma(f16(unpacked.codes[:, 4 * j :+ 4]), unpacked.scale, unpacked.offset)
  return flatten([rows[0, :2], rows[1, :2], rows[0, 2:], rows[1, 2:]])
}
