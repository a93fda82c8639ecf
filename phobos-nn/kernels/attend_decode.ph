// Attention for rows that are stepped: one stage of decode, straight from what the projection gives.
//
// A task is a crew of up to 8 query heads of one KV head, for one row, over one split of its context. The
// block's warps take turns along it, and start to fetch the cache before the wait. The keys and values of this
// pass are not there yet, so each task makes those of its sequence for itself. The last of a row's tasks
// to finish merges their results in a fixed order. Up to 8 rows, nothing in that order depends on the batch.

import "attention/cache.ph"
import "attention/heads.ph"
import "attention/octet.ph"
import "attention/vectors.ph"
import "pass.ph"

const WARPS = 4
const SLOTS = if !COPIES_ASYNC { 1 } else if chip.sm_shared_bytes > 120 * 1024 { 3 } else { 2 }
const CREWS_PER_KV_HEAD = ceil_div(GROUP, 8)
const CREW = ceil_div(GROUP, CREWS_PER_KV_HEAD)
const CREWS = KV_HEADS * CREWS_PER_KV_HEAD
// The most rows of one sequence.
const FRESH = 8
const TEAMS = 32 * WARPS / TEAM
// The sweeps of the teams that make the vectors of a row that is alone in its sequence.
const SWEEPS = ceil_div(CREW + 2, TEAMS)

// In a round each warp takes a tile. Merging splits costs about as much as this many.
const ROUNDS_UNSPLIT = 2
const MOST_SPLITS = 32
// The dimensions of a head that a thread merges at a time.
const PIECE = if CREW * HEAD > 4 * 32 * WARPS { 8 } else { 4 }
const PIECES = ceil_div(CREW * HEAD, PIECE * 32 * WARPS)

record Task {
  // Tasks go by split, then row, then crew.
  index: i32
  row: i32
  crew: i32
  split: i32
  splits: i32
  place: vec<i32, 4>
  // The first position that is in this pass.
  fresh: i32
  // The warp's first position, and its number of tiles.
  start: i32
  tiles: i32
}

fn kv_head(task: Task) -> i32 { return task.crew / CREWS_PER_KV_HEAD }
fn first_head(task: Task) -> i32 { return kv_head(task) * GROUP + task.crew % CREWS_PER_KV_HEAD * CREW }
fn head_count(task: Task) -> i32 { return min(GROUP - task.crew % CREWS_PER_KV_HEAD * CREW, CREW) }
fn tile_start(task: Task, tile: i32) -> i32 { return task.start + tile * (WARPS * TILE) }

// A split has about `least_rounds` or more. `arrived` is zero between launches. The registers leave room on the
// SM for the stage before, and blocks with no task hold their place there, which keeps later stages spread evenly.
@launch(32 * WARPS, 2, if chip.dependent_launch { 224 } else { 255 })
@dynshared
kernel attend_decode(
  projection: Projection,
  cache: tensor<f16>[_, KV_HEADS, 2, KV.LINES, HEAD],
  places: tensor<i32>[ROWS, 4],
  tables: tensor<i32>[_],
  least_rounds: i32,
  split_results: tensor<f16>[ROWS, HEADS, SPLITS, HEAD],
  split_levels: tensor<f32>[ROWS, HEADS, SPLITS],
  arrived: tensor<i32>[ROWS, HEADS],
  attended: tensor<f32>[ROWS, HEADS, HEAD],
) {
  allow_next()
  // The warps' rings, which later hold their results, then the fresh keys and values by position modulo FRESH.
  const RING = max(SLOTS * TILE, ceil_div(8 * 2 * RESULT, PITCH))
  shared lines: tensor<f16>[WARPS * RING + 2 * FRESH, PITCH]
  shared queries: tensor<f16>[CREW, PITCH]
  fn fresh_line(kind: i32, position: i32) -> i32 { return WARPS * RING + kind * FRESH + (position & FRESH - 1) }
  fn results_of(warp: i32) -> any { return lines[warp * RING] as tensor<f32>[8, RESULT] }

  let task_count = CREWS * ROWS * SPLITS
  var task = Task(ctx.block.x, 0, 0, 0, 0, vec<i32, 4>(0), 0, 0, 0)
  // Moves on to the block's first task that is needed, if there is one.
  fn find_task() {
    while task.index < task_count {
      task.crew = task.index % CREWS
      task.row = task.index / CREWS % ROWS
      task.split = task.index / CREWS / ROWS
      task.place = load(places[task.row])
      let tiles = task.place[POSITION] / TILE + 1
      let rounds = ceil_div(tiles, WARPS)
      task.splits = where(rounds <= ROUNDS_UNSPLIT, 1, min(ceil_div(rounds, least_rounds), SPLITS))
      if task.split < task.splits {
        let first = tiles * task.split / task.splits + ctx.warp
        task.start = first * TILE
        task.tiles = ceil_div(tiles * (task.split + 1) / task.splits - first, WARPS)
        let earlier = task.row - 1 - ctx.lane
        let related = earlier >= 0 && places[max(earlier, 0), TABLE] == task.place[TABLE]
        task.fresh = task.place[POSITION] - i32(count_ones(ballot(related)))
        break
      }
      task.index += ctx.blocks.x
    }
  }

  // Keys and values take turns. A tile's page is looked up while the tile before it is fetched.
  fn page_of(tile: i32) -> i32 {
    return tables[task.place[TABLE] + i32(u32(min(tile_start(task, tile), task.place[POSITION])) / PAGE)]
  }
  var page = 0
  fn locate(turn: i32, visit: fn) {
    if turn >= 2 * task.tiles { return }
    let first = tile_start(task, turn >> 1)
    visit(cache[page, kv_head(task), turn & 1], first & PAGE - 1, task.fresh - first)
    if turn & 1 == VALUES { page = page_of((turn >> 1) + 1) }
  }
  fn meet() { sync_warp() }
  let tiles = open_tiles(lines[ctx.warp * RING] as tensor<f16>[SLOTS, TILE, PITCH], ctx.lane, 32, meet, locate)

  // Teams make the crew's queries, then the row's key and value, then those of each row before it in the pass.
  fn job_count() -> i32 { return CREW + 2 * (task.place[POSITION] + 1 - task.fresh) }
  fn my_job(first: i32) -> i32 { return first + ctx.thread / TEAM }
  fn rows_back(job: i32) -> i32 { return max(min(job, job_count() - 1) - CREW, 0) >> 1 }
  fn kind_of(job: i32) -> i32 { return job - CREW & 1 }
  fn read_recipe(first: i32) -> Recipe {
    let job = my_job(first)
    let query = first_head(task) + min(job, head_count(task) - 1)
    let vector = where(job < CREW, query, FIRST_KEY + kind_of(job) * KV_HEADS + kv_head(task))
    let turns = turns_at(projection, task.place[POSITION] - rows_back(job))
    return recipe_for(projection, task.row - rows_back(job), vector, turns)
  }
  fn keep(first: i32, made: vec<f32, 8>) {
    let job = my_job(first)
    let stored = KV.encode(made)
    if job >= job_count() || !in_head() { return }
    if job < CREW {
      store(run_in(queries[job], job, 0, my_dimension()), f16(made))
      return
    }
    let position = task.place[POSITION] - rows_back(job)
    store(run_in(lines[fresh_line(kind_of(job), position)], position, 0, my_dimension()), KV.decode(stored))
    if job < CREW + 2 && task.split == 0 && task.crew % CREWS_PER_KV_HEAD == 0 {
      KV.write(cache[task.place[PAGE_OF_ROW], kv_head(task), kind_of(job)], position & PAGE - 1, my_dimension(), stored)
    }
  }

  fn sweep() {
    let query = load_queries(queries)
    var softmax = Softmax(NO_SCORE, 0.0, vec<f32, CHUNKS, 4>(0.0))
    for<unroll 1> tile in range(0, task.tiles) {
      let first = tile_start(task, tile)
      // Positions past the row's own repeat it, since a weight of zero would not hide a NaN.
      let positions = min([first + 16 * part + matrix_row() for part in range(0, PARTS)], task.place[POSITION])
      fn next_tile(kind: int) -> fn {
        let cached = ctx.warp * RING + tiles.next(2 * tile + kind) * TILE - first
        fn run_of(part: int, chunk: int) -> any {
          let position = positions[part]
          let line = where(position < task.fresh, cached + position, fresh_line(kind, position))
          return run_in(lines[line], position, 16 * chunk, matrix_column())
        }
        return run_of
      }
      let weights = weigh(softmax, score_tile(query, next_tile(KEYS), task.place[POSITION] + 1 - first))
      mix_tile(softmax, weights, next_tile(VALUES))
    }
    sync_warp()
    store_results(results_of(ctx.warp), softmax, CREW)
  }

  // Calls visit(piece, member, dimension) for each of the thread's pieces of the crew's heads.
  fn each_piece(visit: fn) {
    for<unroll> piece in range(0, PIECES) {
      let at = u32(piece * ctx.threads + ctx.thread) * PIECE
      if i32(at) < head_count(task) * HEAD { visit(piece, i32(at / HEAD), i32(at % HEAD)) }
    }
  }

  // Gives whether the block is the last of the task's splits to arrive.
  fn arrive() -> bool {
    shared before: tensor<i32>[1]
    barrier()
    if ctx.thread == 0 {
      before[0] = atomic_add<acquire_release>(arrived[task.row, first_head(task)], 1)
      if before[0] == task.splits - 1 { store<relaxed>(arrived[task.row, first_head(task)], 0) }
    }
    barrier()
    return before[0] == task.splits - 1
  }

  // A split's level is the logarithm of its weights' total.
  fn merge_splits(conclude: fn) {
    shared shares: tensor<f32>[8, MOST_SPLITS]
    for<unroll> base in range(0, CREW, WARPS) {
      let head = first_head(task) + min(base + ctx.warp, head_count(task) - 1)
      let level = if ctx.lane < task.splits { split_levels[task.row, head, ctx.lane] } else { -INFINITY }
      let weight = exp2(level - max<over ctx.lane>(level))
      shares[base + ctx.warp, ctx.lane] = weight * reciprocal(sum<over ctx.lane>(weight))
    }
    barrier()
    fn merge(piece: int, member: i32, dimension: i32) {
      let head = first_head(task) + member
      let by_split = split_results[task.row, head, 0, dimension] as tensor<u32>[MOST_SPLITS, HEAD / 2]
      var results: vec<u32, MOST_SPLITS, PIECE / 2> = 0
      for<unroll> split in range(0, MOST_SPLITS) {
        if split < task.splits { results[split] = load(by_split[split, :PIECE / 2]) }
      }
      var merged: vec<f32, PIECE> = 0.0
      for<unroll> first in range(0, MOST_SPLITS, 8) {
        if first >= task.splits { break }
        let share = load(shares[member, first :+ 8])
        for<unroll> i in range(0, 8) { merged += f32(results[first + i] as vec<f16, PIECE>) * share[i] }
      }
      conclude(piece, member, dimension, merged)
    }
    each_piece(merge)
  }

  fn attend(recipes: any) {
    var gates: vec<f32, PIECES, PIECE> = 0.0
    fn fetch_gate(piece: int, member: i32, dimension: i32) {
      gates[piece] = read_gate(projection, task.row, first_head(task) + member, dimension, PIECE)
    }
    each_piece(fetch_gate)
    let made = make_vectors(projection, recipes)
    for<unroll> i in range(0, SWEEPS) { keep(i * TEAMS, made[i]) }
    for<unroll 1> first in range(SWEEPS * TEAMS, job_count(), TEAMS) {
      keep(first, make_vectors(projection, [read_recipe(first)])[0])
    }
    barrier()
    sweep()
    barrier()

    fn conclude(piece: int, member: i32, dimension: i32, result: vec<f32, PIECE>) {
      store(attended[task.row, first_head(task) + member, dimension :+ PIECE], gated(result, gates[piece]))
    }
    fn merge_warps(piece: int, member: i32, dimension: i32) {
      let stats = [load(results_of(warp)[member, HEAD :+ 2]) for warp in range(0, WARPS)]
      let top = max(stats[:, 0])
      let fades = exp2(stats[:, 0] - top)
      let total = sum(stats[:, 1] * fades)
      var merged: vec<f32, PIECE> = 0.0
      for<unroll> warp in range(0, WARPS) { merged += load(results_of(warp)[member, dimension :+ PIECE]) * fades[warp] }
      merged *= reciprocal(total)
      let head = first_head(task) + member
      if task.splits == 1 {
        conclude(piece, member, dimension, merged)
      } else {
        store(split_results[task.row, head, task.split, dimension :+ PIECE], f16(saturated(merged)))
        if dimension == 0 { split_levels[task.row, head, task.split] = top + log2(total) }
      }
    }
    each_piece(merge_warps)
    if task.splits > 1 {
      if arrive() { merge_splits(conclude) }
    }
  }

  find_task()
  if task.index >= task_count { wait_for_previous() }
  while task.index < task_count {
    page = page_of(0)
    tiles.start()
    let recipes = [read_recipe(i * TEAMS) for i in range(0, SWEEPS)]
    wait_for_previous()
    attend(recipes)
    task.index += ctx.blocks.x
    find_task()
    if task.index < task_count { barrier() }
  }
}
