// The KV cache, and how tiles of it reach shared memory.
//
// For each KV head a page has a sheet of keys and a sheet of values. A file of `kv/` lays a sheet out, and has:
//   LINES                            the size of a sheet, in lines of HEAD halves
//   PLAIN                            whether a line is simply a position's vector in f16
//   encode(values), decode(stored)   between 8 dimensions and what is stored of them. The whole warp encodes
//   ZEROS                            what is stored of zeros
//   write(sheet, slot, dimension, stored)
//   read(sheet, slot, dimension, later)   reads `later` slots on. Given apart, that constant costs no register
//   run_at(sheet, slot, dimension, later) if PLAIN, the place that `read` reads

import "heads.ph"

param KV

const KEYS = 0
const VALUES = 1

// A vector in shared memory is a line of whole panels.
const PANEL = 64
const PITCH = ceil_div(HEAD, PANEL) * PANEL

// Where the 8 dimensions from `first + offset` lie in the line of some position, for an offset within the panel
// or a `first` of 0. The swizzle puts the 8 rows of a `load_matrix` in different banks.
fn run_in(line: tensor<f16>[PITCH], position: i32, first: int, offset: i32) -> any {
  let runs = line as tensor<f16>[PITCH / 8, 8]
  return (runs[(first % PANEL + offset >> 3) ^ (position & 7)] as tensor<f16>[PITCH])[first / PANEL * PANEL :+ 8]
}

// Otherwise a tile passes through registers, where it waits while the one before it is used.
const COPIES_ASYNC = chip.async_copy && KV.PLAIN

// The row and the first dimension that a lane names to `load_matrix`, of 16 positions by 16 dimensions.
// Keys then come as the second operands of two products, and values, transposed, likewise or as one first operand.
fn matrix_row() -> i32 { return ctx.lane / 16 * 8 + ctx.lane % 8 }
fn matrix_column() -> i32 { return ctx.lane / 8 % 2 * 8 }

// start() begins a sequence of tiles. next(turn) gives the slot that holds one of them, until the next call.
record Tiles { start: fn, next: fn }

// Some threads, which meet at meet(), fetch tiles together. locate(turn, visit) calls
// visit(sheet, first_slot, count) with a tile, of which at most `count` positions are fetched, or does nothing
// past the last. It is called for each turn in order.
fn open_tiles<SLOTS, POSITIONS>(
  ring: tensor<f16>[SLOTS, POSITIONS, PITCH], thread: i32, threads: int, meet: fn, locate: fn,
) -> Tiles {
  // A team takes every APART-th position.
  const APART = threads / TEAM
  let row = i32(u32(thread) / TEAM)
  let dimension = my_dimension()
  fn landing(slot: i32, later: int) -> any {
    return (run_in(ring[slot, row], row + later % 8, 0, dimension) as tensor<f16>[POSITIONS, PITCH])[later, :8]
  }

  var held = [KV.ZEROS for later in range(0, POSITIONS, APART)]
  fn request(turn: i32, slot: i32) {
    fn fetch(sheet: tensor<f16>[KV.LINES, HEAD], first_slot: i32, count: i32) {
      fn fetch_run(later: int) {
        if COPIES_ASYNC {
          copy_async(landing(slot, later), KV.run_at(sheet, first_slot + row, dimension, later))
        } else {
          held[later / APART] = KV.read(sheet, first_slot + row, dimension, later)
        }
      }
      if !in_head() { return }
      if count >= POSITIONS {
        for<unroll> later in range(0, POSITIONS, APART) { fetch_run(later) }
      } else {
        for<unroll> later in range(0, POSITIONS, APART) {
          if later >= count - row { break }
          fetch_run(later)
        }
      }
    }
    locate(turn, fetch)
    if COPIES_ASYNC { copy_commit() }
  }

  var slot = 0
  fn start() {
    slot = SLOTS - 1
    for<unroll 1> turn in range(0, if COPIES_ASYNC { SLOTS } else { 1 }) { request(turn, turn) }
  }
  fn next(turn: i32) -> i32 {
    let freed = slot
    slot = where(freed == SLOTS - 1, 0, freed + 1)
    if COPIES_ASYNC {
      copy_wait(SLOTS - 2)
      meet()
      if turn > 0 { request(turn - 1 + SLOTS, freed) }
    } else {
      if SLOTS == 1 { meet() }
      for<unroll> later in range(0, POSITIONS, APART) {
        if in_head() { store(landing(slot, later), KV.decode(held[later / APART])) }
      }
      meet()
      request(turn + 1, freed)
    }
    return slot
  }
  return Tiles(start, next)
}
