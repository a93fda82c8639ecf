// Shared with the host: see `common/constants.ph`.

// A warp takes this many of a row's logits, and `greedy.ph` keeps the largest of each such group.
const GROUP = 256

// The columns of `draws`, which has the sampling parameters of each output.
const TEMPERATURE = 0
const TOP_K = 1
const TOP_P = 2
const MIN_P = 3
// A random number from 0 to 1.
const UNIFORM = 4
const DRAW_WORDS = 5
