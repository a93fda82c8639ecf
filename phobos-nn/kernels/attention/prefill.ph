// Causal flash attention for prefill, after `prepare.ph`: output = softmax(Q K' / sqrt(HEAD_DIM)) V. A block takes a Q
// tile at a time, whose queries share their keys and values in shared memory. The mainloop suits the chip.

import "../common/constants.ph"
import "kv_cache.ph"
import "layer.ph"
import "prefill_mma.ph" as mma_mainloop
import "prefill_softmax.ph"
import "prefill_wgmma.ph" as wgmma_mainloop
import "qkv.ph"

const MAINLOOP = if chip.wgmma && KV.IS_F16 && HEAD_DIM % PANEL == 0 { wgmma_mainloop } else { mma_mainloop }
const HEAD_PACKS = HEADS / PACKED_HEADS

// Takes the rows from `first_row` on.
@launch(MAINLOOP.THREADS, 1)
@dynshared
kernel attention_prefill(
  qkv: Qkv,
  first_row: i32,
  queries: tensor<f16>[ROWS, HEADS, HEAD_DIM],
  cache: tensor<f16>[_, KV_HEADS, 2, KV.LINES, HEAD_DIM],
  row_info: tensor<i32>[ROWS, ROW_INFO_WORDS],
  page_tables: tensor<i32>[_],
  output: tensor<f32>[ROWS, HEADS, HEAD_DIM],
  failed: tensor<u32>[1],
) {
  allow_next()
  // The tile scheduler. Later rows attend to more positions, so their tiles are dealt first, and waves alternate in
  // direction. A tile that holds several sequences is one task for each.
  fn each_task(visit: fn) {
    let q_tiles = ceil_div(ROWS - first_row, Q_TILE_ROWS) * HEAD_PACKS
    for<unroll 1> wave in range(0, ceil_div(q_tiles, ctx.blocks.x)) {
      let q_tile = q_tiles - 1 - wave * ctx.blocks.x - where(wave % 2 == 0, ctx.block.x, ctx.blocks.x - 1 - ctx.block.x)
      if q_tile < 0 { break }
      let first = first_row + q_tile / HEAD_PACKS * Q_TILE_ROWS
      let end = min(first + Q_TILE_ROWS, ROWS)
      var from = first
      while from < end {
        let info = load(row_info[from])
        var to = from
        for<unroll> base in range(0, Q_TILE_ROWS, ctx.lanes) {
          let row = from + base + ctx.lane
          to += i32(count_ones(ballot(row < end && row_info[min(row, end - 1), PAGE_TABLE] == info[PAGE_TABLE])))
        }
        visit(Task(first, q_tile % HEAD_PACKS * PACKED_HEADS, from, to, info[POSITION], info[PAGE_TABLE]))
        from = to
      }
    }
  }

  fn epilogue(task: Task, softmax: Softmax, acc: vec<f32, 2 * DIM_TILES, 4>) {
    for<unroll> half in range(0, 2) {
      let inverse_sum = reciprocal(combine_lanes(softmax.row_sum[half], add, mask = 3))
      let row = my_row(task, half)
      let head = my_head(task, half)
      if row != nearest_row(task, half) { continue }
      // The gates' loads are issued together, since the compiler cannot move one above a store.
      let gates = [read_gate(qkv, row, head, 8 * n_tile + ctx.lane % 4 * 2, 2) for n_tile in range(0, 2 * DIM_TILES)]
      for<unroll> n_tile in range(0, 2 * DIM_TILES) {
        let result = gated(acc[n_tile, 2 * half :+ 2] * inverse_sum, gates[n_tile])
        store(output[row, head, 8 * n_tile + ctx.lane % 4 * 2 :+ 2], result)
      }
    }
  }

  MAINLOOP.run(queries, cache, page_tables, each_task, epilogue, failed)
}
