// Walks a prompt's chunks in order, with the memory in tensor-core accumulators: see `delta/chunks.ph`.
//
// Value dimensions never mix, so a warp takes 16 of them by itself, and a block only shares its loads.
// Every product is transposed, which makes each result the first operand of the next as it stands: lane
// 4p + t has value dimensions 2p and 2p + 1, for keys or rows 2t and 2t + 1 of every eight.

import "delta/chunks.ph"
import "delta/net.ph"
import "pass.ph"

// The value dimensions of a block.
param WIDTH

const WARPS = WIDTH / 16
// As many warps again only load.
const LOADERS = 32 * WARPS
const STAGES = if chip.async_copy { 3 } else { 2 }
const OCTETS = CHUNK / 8

// Rows are padded so that eight of them fall in different banks.
record Stage {
  queries: tensor<f16>[CHUNK, SIZE + 8]
  keys: tensor<f16>[CHUNK, SIZE + 8]
  values: tensor<f16>[CHUNK, WIDTH + 8]
  columns: tensor<f16>[CHUNK, 2 * CHUNK + 8]
  factors: tensor<f32>[3, CHUNK]
}

// Starts to copy a run to shared memory, or to clear it.
fn fetch<T>(to: tensor<T>[N], from: tensor<T>[N], present: bool) {
  if chip.async_copy { copy_async(to, from, present) } else { store(to, where(present, load(from), 0.0)) }
}

// Rows past `rows` become zero, and so change nothing.
fn fetch_chunk(stage: Stage, prepared: Prepared, head: i32, slice: i32, first_row: i32, rows: i32) {
  let loader = ctx.thread % LOADERS
  fn fetch_rows(to: tensor<f16>[CHUNK, _], width: int, source: fn) {
    for<unroll> base in range(0, CHUNK, 8 * LOADERS / width) {
      let row = base + loader / (width / 8)
      let at = loader % (width / 8) * 8
      fetch(to[row, at :+ 8], source(first_row + min(row, rows - 1))[at :+ 8], row < rows)
    }
  }
  let strands = strands_of(head)
  fn query(row: i32) -> any { return prepared.strands[row, strands[0]] }
  fn key(row: i32) -> any { return prepared.strands[row, strands[1]] }
  fn value(row: i32) -> any { return prepared.strands[row, strands[2], slice * WIDTH :+ WIDTH] }
  fn columns(row: i32) -> any { return prepared.columns[row, head, 0, 0] as tensor<f16>[2 * CHUNK] }
  fetch_rows(stage.keys, SIZE, key)
  fetch_rows(stage.queries, SIZE, query)
  fetch_rows(stage.values, WIDTH, value)
  fetch_rows(stage.columns, 2 * CHUNK, columns)
  for<unroll> base in range(0, 3, WARPS) {
    let kind = base + loader / 32
    if kind >= 3 { continue }
    let from = prepared.factors[head, kind, first_row + min(ctx.lane, rows - 1) :+ 1]
    fetch(stage.factors[kind, ctx.lane :+ 1], from, ctx.lane < rows)
  }
}

// Sums, as the first operand of a product over their second axis.
fn operand<N>(sums: vec<f32, N, 4>) -> vec<f16, N / 2, 8> {
  return [f16(flatten(sums[2 * i :+ 2])) for i in range(0, N / 2)]
}

// A factor for each key or row, in the layout of sums.
fn spread(factors: tensor<f32>[_], octets: int) -> vec<f32, octets, 4> {
  let pairs = [load(factors[8 * i + ctx.lane % 4 * 2 :+ 2]) for i in range(0, octets)]
  return [flatten([pairs[i], pairs[i]]) for i in range(0, octets)]
}

// The products of the memory with each of some keys or queries.
fn probe(memory: vec<f16, SIZE / 16, 8>, rows: tensor<f16>[CHUNK, _]) -> vec<f32, OCTETS, 4> {
  var sums: vec<f32, OCTETS, 4> = 0.0
  for<unroll> step in range(0, SIZE / 16) {
    for<unroll> octet in range(0, OCTETS, 2) {
      let row = 8 * octet + ctx.lane / 16 * 8 + ctx.lane % 8
      let both = load_matrix(rows[row, 16 * step + ctx.lane / 8 % 2 * 8 :+ 8], 4)
      for<unroll> i in range(0, 2) { sums[octet + i] = mma(memory[step], both[4 * i :+ 4], sums[octet + i]) }
    }
  }
  return sums
}

// Adds the product with one of the chunk's matrices, which are zero above the diagonal.
fn mix(var sums: vec<f32, OCTETS, 4>, rows: vec<f16, OCTETS / 2, 8>, stage: Stage, matrix: int) {
  for<unroll> step in range(0, OCTETS / 2) {
    for<unroll> octet in range(2 * step, OCTETS, 2) {
      let at = matrix * CHUNK + 8 * octet + ctx.lane / 16 * 8
      let both = load_matrix<transposed>(stage.columns[16 * step + ctx.lane % 16, at :+ 8], 4)
      for<unroll> i in range(0, 2) { sums[octet + i] = mma(rows[step], both[4 * i :+ 4], sums[octet + i]) }
    }
  }
}

// A block takes a slice of one head of one prompt. Prompts are the last sequences of a pass.
@launch(32 * WARPS + LOADERS)
@dynshared
kernel delta_scan(net: Net, prepared: Prepared, mixed: tensor<f32>[ROWS, VALUE_HEADS, SIZE]) {
  allow_next()
  let head = ctx.block.x / (SIZE / WIDTH)
  let slice = ctx.block.x % (SIZE / WIDTH)
  let sequence = SEQUENCES - 1 - ctx.block.y
  let span = load(net.spans[sequence])
  let rows = span[1]

  shared queries: tensor<f16>[STAGES, CHUNK, SIZE + 8]
  shared keys: tensor<f16>[STAGES, CHUNK, SIZE + 8]
  shared values: tensor<f16>[STAGES, CHUNK, WIDTH + 8]
  shared columns: tensor<f16>[STAGES, CHUNK, 2 * CHUNK + 8]
  shared factors: tensor<f32>[STAGES, 3, CHUNK]
  fn stage_of(done: i32) -> Stage {
    let at = i32(u32(done) / CHUNK % STAGES)
    return Stage(queries[at], keys[at], values[at], columns[at], factors[at])
  }
  // The two kinds of warp meet once a chunk: when it has landed, and the one before it has been used.
  fn meet() { barrier(1, ctx.threads) }
  if ctx.warp >= WARPS {
    wait_for_previous()
    for<unroll 1> done in range((1 - STAGES) * CHUNK, rows, CHUNK) {
      if chip.async_copy { copy_wait(STAGES - 2) }
      if done >= 0 { meet() }
      let ahead = done + (STAGES - 1) * CHUNK
      if ahead < rows { fetch_chunk(stage_of(ahead), prepared, head, slice, span[0] + ahead, rows - ahead) }
      if chip.async_copy { copy_commit() }
    }
    return
  }

  let position = net.places[span[0], POSITION]
  let state = state_of(net, sequence)
  let due = lessons_due(state, head, position)
  let in_slice = 16 * ctx.warp + ctx.lane / 4 * 2
  let dimension = slice * WIDTH + in_slice
  fn my_memory(octet: int, i: int) -> any { return state.memory[head, dimension + i, 8 * octet + ctx.lane % 4 * 2 :+ 2] }
  var memory = [flatten([load(my_memory(octet, i)) for i in range(0, 2)]) for octet in range(0, SIZE / 8)]
  if due == position { memory = 0.0 }
  for<unroll 1> step in range(0, due) {
    let change = load(state.lessons[head, step, 1, dimension :+ 2])
    let changes = [[change[i / 2] for i in range(0, 4)] for octet in range(0, SIZE / 8)]
    memory = fma(spread(state.lessons[head, step, 0], SIZE / 8), changes, memory * state.decays[head, step])
  }
  wait_for_previous()

  // A row lengthens a value dimension's memory by no more than its value. So this bounds every operand,
  // and they are all scaled to bring it near the top of f16's range.
  var lengths = 0.0
  for<unroll 8> row in range(ctx.lane, rows, ctx.lanes) { lengths += prepared.factors[head, LENGTH, span[0] + row] }
  let bound = sum<over ctx.lane>(lengths) + sqrt(SIZE) * max<over ctx.lane>(max(abs(memory)))
  let scale = 16384.0 / bound
  let unscale = bound / 16384.0
  memory *= scale

  for<unroll 1> done in range(0, rows, CHUNK) {
    meet()
    let stage = stage_of(done)

    let narrowed = operand(memory)
    let since_start = spread(stage.factors[SINCE_START], OCTETS)
    fn my_values(octet: int) -> vec<f32, 4> {
      let by_row = load(stage.values[8 * octet + ctx.lane % 4 * 2 :+ 2, in_slice :+ 2])
      return f32([by_row[i % 2, i / 2] for i in range(0, 4)])
    }
    let wanted = [my_values(octet) for octet in range(0, OCTETS)] * (spread(stage.factors[LENGTH], OCTETS) * scale)
    var changes: vec<f32, OCTETS, 4> = 0.0
    mix(changes, operand(wanted - since_start * probe(narrowed, stage.keys)), stage, SOLVE)
    var results = since_start * probe(narrowed, stage.queries)
    mix(results, operand(changes), stage, ATTEND)

    let lasting = operand(changes * spread(stage.factors[UNTIL_END], OCTETS))
    memory *= stage.factors[SINCE_START, min(rows - done, CHUNK) - 1]
    for<unroll> step in range(0, OCTETS / 2) {
      for<unroll> octet in range(0, SIZE / 8, 2) {
        let both = load_matrix<transposed>(stage.keys[16 * step + ctx.lane % 16, 8 * octet + ctx.lane / 16 * 8 :+ 8], 4)
        for<unroll> i in range(0, 2) { memory[octet + i] = mma(lasting[step], both[4 * i :+ 4], memory[octet + i]) }
      }
    }

    for<unroll> i in range(0, 2 * OCTETS) {
      let row = done + i / 2 * 8 + ctx.lane % 4 * 2 + i % 2
      let pair = [results[i / 2, i % 2], results[i / 2, 2 + i % 2]] * (unscale * QUERY_SCALE)
      if row < rows { store(mixed[span[0] + row, head, dimension :+ 2], pair) }
    }
  }

  for<unroll> octet in range(0, SIZE / 8) {
    for<unroll> i in range(0, 2) { store(my_memory(octet, i), memory[octet, 2 * i :+ 2] * unscale) }
  }
}
