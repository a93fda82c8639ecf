// A gated delta net for up to 8 rows of each sequence: all of decode between the two projections.
//
// A block takes one value head of one sequence, and holds its memory in registers. It brings that up to
// date while the projection still runs, so that only two products with it follow the wait.

import "delta/net.ph"
import "pass.ph"
import "std/math.ph"

// A lane holds four value dimensions of the memory, and of each an eighth of the key dimensions, in fours.
const FOURS = SIZE / 32

fn first_value() -> i32 { return ctx.thread / 8 * 4 }

fn my_keys(keys: tensor<f32>[_]) -> any { return (keys[0] as tensor<f32>[FOURS, 8, 4])[:, ctx.lane % 8] }

fn learn(var memory: vec<f32, 4, FOURS, 4>, key: tensor<f32>[_], change: tensor<f32>[_], decay: f32) {
  let keys = load(my_keys(key))
  let changes = load(change[first_value() :+ 4])
  for<unroll> i in range(0, 4) { memory[i] = fma(keys, changes[i], memory[i] * decay) }
}

fn inner_product(a: vec<f32, FOURS, 4>, b: vec<f32, FOURS, 4>) -> f32 {
  var total = 0.0
  for<unroll> i in range(0, 4 * FOURS) { total = fma(a[i / 4, i % 4], b[i / 4, i % 4], total) }
  return total
}

// Sums over each eight lanes. Lanes 2i and 2i + 1 of them get item i.
fn share_out(items: vec<f32, 4>) -> f32 {
  let upper = ctx.lane & 4 != 0
  let pair = where(upper, items[2:], items[:2]) + shuffle_xor(where(upper, items[:2], items[2:]), 4)
  let odd = ctx.lane & 2 != 0
  let one = where(odd, pair[1], pair[0]) + shuffle_xor(where(odd, pair[0], pair[1]), 2)
  return one + shuffle_xor(one, 1)
}

// Blocks with no sequence only hold their place on an SM, which keeps later stages spread evenly.
@launch(2 * SIZE, 2, 112)
kernel delta_step(net: Net, mixed: tensor<f32>[ROWS, VALUE_HEADS, SIZE]) {
  allow_next()
  let sequence = ctx.block.x / VALUE_HEADS
  let head = ctx.block.x % VALUE_HEADS
  let span = load(net.spans[min(sequence, SEQUENCES - 1)])
  let state = state_of(net, min(sequence, SEQUENCES - 1))
  let first_row = span[0]
  let rows = span[1]
  if sequence >= SEQUENCES || rows <= 0 {
    wait_for_previous()
    return
  }

  let position = net.places[first_row, POSITION]
  let due = lessons_due(state, head, position)
  // A sweep of the block reads BACKLOG lessons. The first is on its way before `due` is known.
  fn in_sweeps(lessons: any) -> any { return lessons as tensor<f32>[LESSONS / BACKLOG, ctx.threads, 4] }
  let backlog = load(in_sweeps(state.lessons[head])[0, ctx.thread])
  let decays = state.decays[head, min(ctx.lane, LESSONS - 1)]
  fn my_memory(i: int) -> any { return my_keys(state.memory[head, first_value() + i]) }
  var memory = [load(my_memory(i)) for i in range(0, 4)]

  // A row's inputs are four strands, of which a thread takes two neighbouring channels.
  const QUERY = 0
  const KEY = 1
  const VALUE = 2
  const GATE = 3
  let kind = ctx.thread / (SIZE / 2)
  let channel = ctx.thread % (SIZE / 2) * 2
  let strand = strands_of(head)[min(kind, VALUE)]
  let column = channel + where(kind == GATE, GATE_AT + head * SIZE, CHANNELS_AT + strand * SIZE)
  let taps = load(net.taps[:, strand, channel :+ 2])
  var window = [recall_input(state, position - TAPS + max(tap, 1), strand, channel, 2) for tap in range(0, TAPS)]
  let gain = load(net.gain[channel :+ 2])
  let rate = load(net.rates[head])

  // The lessons pass through the space that the rows will have.
  shared staged: tensor<f32>[STEPS, 4, SIZE]
  let lessons = staged as tensor<f32>[LESSONS, 2, SIZE]
  store(in_sweeps(lessons)[0, ctx.thread], backlog)
  for<unroll 1> sweep in range(1, ceil_div(due, BACKLOG)) {
    store(in_sweeps(lessons)[sweep, ctx.thread], load(in_sweeps(state.lessons[head])[sweep, ctx.thread]))
  }
  barrier()
  if due == position { memory = 0.0 }
  for<unroll 1> step in range(0, due) { learn(memory, lessons[step, 0], lessons[step, 1], shuffle(decays, step)) }
  if due >= BACKLOG {
    for<unroll> i in range(0, 4) { store(my_memory(i), memory[i]) }
  }
  let unstored = where(due >= BACKLOG, 0, due)
  if ctx.thread == 0 { state.learned[head] = position - unstored }
  barrier()
  wait_for_previous()

  // Lane r of every warp has the gates of row r.
  fn read_input(row: i32) -> vec<f32, 2> { return load(net.projected[first_row + min(row, rows - 1), column :+ 2]) }
  var upcoming = [read_input(row) for row in range(0, 3)]
  let gates = read_gates(net, first_row + min(ctx.lane, rows - 1), head, rate)
  for<unroll 1> row in range(0, rows) {
    let input = upcoming[0]
    upcoming = [upcoming[1], upcoming[2], if row + 3 < rows { read_input(row + 3) } else { input }]
    window = [if tap + 1 < TAPS { window[tap + 1] } else { input } for tap in range(0, TAPS)]
    store(staged[row, kind, channel :+ 2], where(kind == GATE, gain * silu(input), convolve(taps, window)))
    if kind != GATE && keeps_strand(head, strand) {
      store(recent_at(state, position + row)[strand, channel :+ 2], input)
    }
  }
  barrier()

  // Each warp takes its own value dimensions through the rows. Keys and queries stay unnormalised, and
  // their factors go to the products and the change.
  shared changes: tensor<f32>[STEPS, SIZE]
  shared results: tensor<f32>[STEPS, SIZE]
  for<unroll 1> row in range(0, rows) {
    let decay = shuffle(gates.decay, row)
    let strength = shuffle(gates.strength, row)
    let key = load(my_keys(staged[row, KEY]))
    let query = load(my_keys(staged[row, QUERY]))
    let own = [inner_product(key, key), inner_product(query, query), inner_product(key, query)]
    let overlaps = combine_lanes(own, add, mask = 7)
    let recalled = decay * share_out([inner_product(memory[i], key) for i in range(0, 4)])
    let seen = decay * share_out([inner_product(memory[i], query) for i in range(0, 4)])
    let factors = rsqrt(overlaps[:2] + net.epsilon)
    let dimension = ctx.thread / 2
    let change = strength * factors[0] * (staged[row, VALUE, dimension] - recalled * factors[0])
    if ctx.lane % 2 == 0 {
      changes[row, dimension] = change
      results[row, dimension] = (seen + overlaps[2] * change) * (factors[1] * QUERY_SCALE)
    }
    if row + 1 == rows { break }
    sync_warp()
    learn(memory, staged[row, KEY], changes[row], decay)
  }
  barrier()

  let at = ctx.lane * PER_LANE
  for<unroll 1> row in range(ctx.warp, rows, ctx.warps) {
    let result = conclude(net, load(results[row, at :+ PER_LANE]), load(staged[row, GATE, at :+ PER_LANE]))
    store(mixed[first_row + row, head, at :+ PER_LANE], result)
  }
  // The last warps take these, as the first ones are busy.
  for<unroll 1> row in range(ctx.warps - 1 - ctx.warp, rows, ctx.warps) {
    let lesson = state.lessons[head, unstored + row]
    store(lesson[0, at :+ PER_LANE], load(staged[row, KEY, at :+ PER_LANE]))
    store(lesson[1, at :+ PER_LANE], load(changes[row, at :+ PER_LANE]))
    if ctx.lane == row { state.decays[head, unstored + row] = gates.decay }
  }
}
