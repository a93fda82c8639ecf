// Y = X W^T on sm_90, with X and Y in f16 and W in Q4_K, which is unpacked in registers while the tensor cores
// multiply. A tile is 128 rows of W by TOKENS tokens. Two warpgroups multiply 64 rows each, and one warp of a
// third keeps a ring of operands filled.
//
// W comes as panels of 64 rows by 256 columns, in 576 lines of 16 bytes:
// - A head for each row. Word 0 has d and -dmin. The rest have the eight 6-bit scales in their low halves and
//   the minimums in their high halves: two each from bit 0, and pieces of the last two from bit 12.
// - For each step of 64 columns, a line for each thread t. Word k is its fragment of 16 columns: nibble n is
//   row t / 4 * 2 + n % 2, at column 16 k + n / 2 % 2 * 8 + t % 4 * 2 + n / 4.

const HEADS = 64
const WARPGROUP = 128
const STEP = 64
const WARPS = 8
// About a second of tries at the least.
const PATIENCE = 1 << 26

// A trap would poison the context, so a wait that never ends sets `failed`, which ends every other wait too.
fn await(is_ready: fn, failed: tensor<u32>[1]) {
  if is_ready() { return }
  for<unroll 1> tries in range(1, PATIENCE) {
    if is_ready() || (tries % 256 == 0 && load<relaxed>(failed[0]) != 0) { return }
  }
  store<relaxed>(failed[0], 1)
}

// Two bit fields as exact integers: they go into the mantissa of `magic`, which is then taken off.
fn fields(word: u32, mask: u32, magic: u32) -> vec<f16, 2> {
  return logic3(word, mask, magic, 0xea) as vec<f16, 2> - magic as vec<f16, 2>
}

// The scale and the offset of a row's `group`th 32 weights.
fn affine(head: vec<u32, 4>, group: int) -> vec<f16, 2> {
  let pair = if group < 6 {
    head[1 + group / 2] >> group % 2 * 6
  } else {
    head[group - 5] >> 12 & 0x000f000f | head[3] >> 2 * group - 4 & 0x00300030
  }
  return fields(pair, 0x003f003f, 0x64006400) * head[0] as vec<f16, 2>
}

fn unpack(word: u32, rows: vec<f16, 2, 2>) -> vec<f16, 8> {
  fn pair(word: u32, row: int) -> vec<f16, 2> {
    let codes = fields(word, 0x000f000f << 4 * row, [0x64006400, 0x54005400][row])
    return fma(codes, [rows[row][0], rows[row][0]], [rows[row][1], rows[row][1]])
  }
  return flatten([pair(word >> index / 2 * 8, index % 2) for index in range(0, 4)])
}

// The first `whole` tiles go to one block each. The rest are laid end to end and cut evenly among the blocks,
// which hand their sums over in `partials`. `flags` and `failed` start as zeros, and a good launch leaves them so.
@autotune(TOKENS in [256, 128])
@launch(32 * WARPS + WARPGROUP)
@persistent
@grid(BLOCKS)
@dynshared
kernel prefill(
  X: tensor<f16>[T, DEPTH, 256], W: tensor<u32>[ROWS, 2, DEPTH, HEADS + 4 * WARPGROUP, 4], Y: tensor<f16>[T, ROWS, 128],
  partials: tensor<f32>[BLOCKS, TOKENS / 8, 32 * WARPS, 4], flags: tensor<u32>[BLOCKS, WARPS], failed: tensor<u32>[1],
  whole: i32,
) {
  const STAGES = if TOKENS > 128 { 4 } else { 6 }
  shared xs: tensor<f16>[STAGES, TOKENS, 1, STEP]
  // Heads come with every fourth step.
  shared ws: tensor<u32>[STAGES, 2, HEADS + WARPGROUP, 4]
  shared full: tensor<u64>[STAGES]
  shared empty: tensor<u64>[STAGES]
  if ctx.thread < STAGES {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  barrier()

  var stage = 0
  var parity = 0
  fn await_stage(mbarriers: tensor<u64>[STAGES], parity: i32) {
    fn has_ended() -> bool { return mbarrier_try_wait(mbarriers[stage], parity) }
    await(has_ended, failed)
  }
  fn advance() {
    parity ^= i32(stage == STAGES - 1)
    stage = where(stage == STAGES - 1, 0, stage + 1)
  }

  let across = ceil_div(T, TOKENS)
  let unsplit = min(max(whole, 0), ROWS * across)
  let split_panels = (ROWS * across - unsplit) * DEPTH
  let sharers = max(min(ctx.blocks.x, split_panels), 1)
  fn cut(block: i32) -> i32 { return split_panels * min(block, sharers) / sharers }

  // Calls `work` with each tile that the block has a part in, and that part's panels.
  fn each_part(work: fn) {
    var turn = ctx.block.x
    var at = cut(ctx.block.x)
    let end = cut(ctx.block.x + 1)
    while turn < unsplit || at < end {
      let is_whole = turn < unsplit
      let first = where(is_whole, 0, at % DEPTH)
      let count = where(is_whole, DEPTH, min(DEPTH - first, end - at))
      work(where(is_whole, turn, unsplit + at / DEPTH), first, first + count)
      turn += ctx.blocks.x
      at += where(is_whole, 0, count)
    }
  }

  fn supply(place: i32, first: i32, end: i32) {
    for panel in range(first, end) {
      for<unroll> step in range(0, 4) {
        const SKIPPED = if step == 0 { 0 } else { HEADS }
        const BYTES = 16 * (HEADS + WARPGROUP - SKIPPED)
        await_stage(empty, parity ^ 1)
        if elect() {
          // Orders the loads from `ws` before the copy over them. Here it holds up no warp that multiplies.
          fence_async()
          mbarrier_arrive(full[stage], 2 * TOKENS * STEP + 2 * BYTES)
          for<unroll> half in range(0, 2) {
            let lines = W[place / across, half, panel, step * WARPGROUP + SKIPPED]
            copy_bulk(ws[stage, half, SKIPPED], lines, BYTES, full[stage])
          }
          load_box<swizzled>(xs[stage], X, [place % across * TOKENS, panel, step * STEP], full[stage])
        }
        advance()
      }
    }
  }

  // The block that has a tile's first panel adds the sums of those after it, in order.
  fn collect(var sums: vec<f32, TOKENS / 8, 4>, place: i32) {
    let end = ceil_div((place - unsplit + 1) * DEPTH * sharers, split_panels)
    for first in range(ctx.block.x + 1, end, ctx.lanes) {
      let block = first + ctx.lane
      fn is_set() -> bool { return load<acquire>(flags[block, ctx.warp]) != 0 }
      if block < end {
        await(is_set, failed)
        flags[block, ctx.warp] = 0
      }
    }
    sync_warp()
    for<unroll 1> block in range(ctx.block.x + 1, end) {
      for<unroll> i in range(0, TOKENS / 8) { sums[i] += load(partials[block, i, ctx.thread]) }
    }
  }

  fn multiply(place: i32, first: i32, end: i32) {
    let t = ctx.thread % WARPGROUP
    var sums: vec<f32, TOKENS / 8, 4> = 0.0
    // The stage that unfinished products still read.
    var held = -1
    fn release() {
      sync_warp()
      if held >= 0 && ctx.lane == 0 { mbarrier_arrive(empty[held]) }
    }
    for panel in range(first, end) {
      var heads: vec<u32, 2, 4> = 0
      for<unroll> step in range(0, 4) {
        await_stage(full, parity)
        let words = load(ws[stage, ctx.warp / 4, HEADS + t])
        if step == 0 { heads = load(ws[stage, ctx.warp / 4, t / 4 * 2 :+ 2]) }
        // 16 columns are unpacked while the 32 before them are multiplied.
        for<unroll> k in range(0, 4) {
          wgmma_wait(2)
          if k == 2 { release() }
          let rows = [affine(heads[row], 2 * step + k / 2) for row in range(0, 2)]
          wgmma(sums, unpack(words[k], rows), xs[stage, 0, 0, 16 * k])
        }
        held = stage
        advance()
      }
    }
    wgmma_wait(0, sums)
    release()

    if first > 0 {
      for<unroll> i in range(0, TOKENS / 8) { store(partials[ctx.block.x, i, ctx.thread], sums[i]) }
      sync_warp()
      if ctx.lane == 0 { store<release>(flags[ctx.block.x, ctx.warp], 1) }
      return
    }
    if end < DEPTH { collect(sums, place) }
    // Eight lanes store a token's 16 neighbouring outputs, which is a whole sector.
    let top = place % across * TOKENS + t % 4 * 2
    let outputs = Y[top :+ TOKENS, place / across, ctx.thread / 4 * 2 :+ 2]
    for<unroll> i in range(0, TOKENS / 8) {
      for<unroll> j in range(0, 2) {
        if 8 * i + j < T - top { store(outputs[8 * i + j], [sums[i][j], sums[i][2 + j]]) }
      }
    }
  }

  if ctx.warp >= WARPS {
    release_registers(40)
    if ctx.warp == WARPS { each_part(supply) }
  } else {
    take_registers(232)
    each_part(multiply)
  }
}
