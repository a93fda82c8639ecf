// Readies one row of a prompt in each block: makes its queries, and files its keys and values in the cache.

import "attention/cache.ph"
import "attention/heads.ph"
import "attention/vectors.ph"
import "pass.ph"

const TEAMS = 8
// The queries, keys and values.
const JOBS = HEADS + 2 * KV_HEADS
// The loads of a few sweeps go out together, since none may pass a store.
const TOGETHER = min(ceil_div(JOBS, TEAMS), 3)

// There is a block for each row from `first_row` on.
@launch(TEAM * TEAMS)
kernel attend_prepare(
  projection: Projection,
  first_row: i32,
  places: tensor<i32>[ROWS, 4],
  queries: tensor<f16>[ROWS, HEADS, HEAD],
  cache: tensor<f16>[_, KV_HEADS, 2, KV.LINES, HEAD],
) {
  allow_next()
  let row = first_row + ctx.block.x
  let place = load(places[row])
  let page = cache[place[PAGE_OF_ROW]]
  let slot = place[POSITION] % PAGE
  let ends_sequence = row == ROWS - 1 || places[min(row + 1, ROWS - 1), TABLE] != place[TABLE]
  let turns = turns_at(projection, place[POSITION])
  let team = ctx.thread / TEAM
  wait_for_previous()

  for<unroll 1> first in range(0, JOBS, TOGETHER * TEAMS) {
    let jobs = [first + sweep * TEAMS + team for sweep in range(0, TOGETHER)]
    let vectors = where(jobs < HEADS, jobs, min(jobs, JOBS - 1) - HEADS + FIRST_KEY)
    let made = make_vectors(projection, [recipe_for(projection, row, vectors[i], turns) for i in range(0, TOGETHER)])
    for<unroll> i in range(0, TOGETHER) {
      let stored = KV.encode(made[i])
      let index = jobs[i] - HEADS
      if jobs[i] >= JOBS || !in_head() { continue }
      if index < 0 {
        store(queries[row, jobs[i], my_dimension() :+ 8], f16(made[i]))
      } else {
        KV.write(page[index % KV_HEADS, index / KV_HEADS], slot, my_dimension(), stored)
      }
    }
  }

  // Prompts multiply by whole pages, and a weight of zero would not hide a NaN that the page's last owner left.
  if ends_sequence && in_head() {
    for<unroll 1> later in range(slot + 1 + team, PAGE, TEAMS) {
      for<unroll 1> head in range(0, KV_HEADS) { KV.write(page[head, VALUES], later, my_dimension(), KV.ZEROS) }
    }
  }
}
