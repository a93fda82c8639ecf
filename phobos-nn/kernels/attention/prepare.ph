// Prepares prefill attention, a block to a row: applies the bias, the head norms and RoPE, stores the queries as f16,
// and writes the keys and values to the KV cache.

import "../common/constants.ph"
import "kv_cache.ph"
import "layer.ph"
import "qkv.ph"

const VECTORS_AT_ONCE = 8
// The queries, keys and values.
const ITEMS = HEADS + 2 * KV_HEADS
// The loads of a few iterations are issued together, since the compiler cannot move one above a store.
const TOGETHER = min(ceil_div(ITEMS, VECTORS_AT_ONCE), 3)

// There is a block for each row from `first_row` on.
@launch(HEAD_LANES * VECTORS_AT_ONCE)
kernel attention_prepare(
  qkv: Qkv,
  first_row: i32,
  row_info: tensor<i32>[ROWS, ROW_INFO_WORDS],
  queries: tensor<f16>[ROWS, HEADS, HEAD_DIM],
  cache: tensor<f16>[_, KV_HEADS, 2, KV.LINES, HEAD_DIM],
) {
  allow_next()
  let row = first_row + ctx.block.x
  let info = load(row_info[row])
  let page = cache[info[PAGE_OF_ROW]]
  let page_offset = info[POSITION] % PAGE
  let ends_sequence = row == ROWS - 1 || row_info[min(row + 1, ROWS - 1), PAGE_TABLE] != info[PAGE_TABLE]
  let cos_sin = rope_at(qkv, info[POSITION])
  let my_vector = ctx.thread / HEAD_LANES
  wait_for_previous()

  for<unroll 1> first in range(0, ITEMS, TOGETHER * VECTORS_AT_ONCE) {
    let items = [first + iter * VECTORS_AT_ONCE + my_vector for iter in range(0, TOGETHER)]
    let vectors = where(items < HEADS, items, min(items, ITEMS - 1) - HEADS + FIRST_KEY)
    let made = make_vectors(qkv, [params_for(qkv, row, vectors[i], cos_sin) for i in range(0, TOGETHER)])
    for<unroll> i in range(0, TOGETHER) {
      let stored = KV.encode(made[i])
      let index = items[i] - HEADS
      if items[i] >= ITEMS || !in_head() { continue }
      if index < 0 {
        store(queries[row, items[i], my_dim() :+ 8], f16(made[i]))
      } else {
        KV.write(page[index % KV_HEADS, index / KV_HEADS], page_offset, my_dim(), stored)
      }
    }
  }

  // Prefill multiplies by whole pages, and a probability of zero would not hide a NaN that the page's last owner left.
  // So the values after the sequence's end are zeroed.
  if ends_sequence && in_head() {
    for<unroll 1> later in range(page_offset + 1 + my_vector, PAGE, VECTORS_AT_ONCE) {
      for<unroll 1> head in range(0, KV_HEADS) { KV.write(page[head, VALUES], later, my_dim(), KV.ZEROS) }
    }
  }
}
