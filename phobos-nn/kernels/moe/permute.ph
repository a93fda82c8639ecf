// The prologue of the experts' grouped GEMM: as `linear/to_f16.ph`, but it writes a row to each of its picks' sorted
// rows.

import "../linear/prologue.ph"
import "../linear/to_f16.ph"

// The picks that share a row of the input.
param PICKS_PER_ROW
// The input is in sorted order already, and its rows are short and many.
param IS_SORTED

@launch(if IS_SORTED { 32 * ceil_div(K_STEPS, 16) } else { 256 })
@grid(SOURCES)
kernel experts_permute(
  prologue: Prologue,
  sorted_rows: tensor<i32>[SOURCES, PICKS_PER_ROW],
  activations: tensor<f16>[K_STEPS, SORTED_ROWS, 8, 8],
  scales: tensor<f32>[SORTED_ROWS],
) {
  fn to_sorted() -> RowMap {
    let mine = load(sorted_rows[ctx.block.x])
    return RowMap(if IS_SORTED { mine[0] } else { ctx.block.x }, mine)
  }
  row_to_f16(prologue, to_sorted, activations, scales)
}
