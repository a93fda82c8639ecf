// How the grouped GEMM orders its rows. A pick is one row's choice of one expert, and each gets a sorted row. An
// expert's sorted rows are contiguous, and are cut into tiles. A pick's result does not depend on its sorted row.

// The columns of a line of `tiles`. The first tile that has no rows ends the list.
const EXPERT = 0
const FIRST_ROW = 1
const ROW_COUNT = 2

// The down projection's results are divided by this and kept as f16. Its inputs reach about 2^15, so this leaves room
// for a row of weights whose magnitudes sum to 8,000.
const HEADROOM = 4096.0
