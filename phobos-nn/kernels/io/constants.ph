// Shared with the host: see `common/constants.ph`.

import "../common/constants.ph"

// A thread of `fetch_metadata.ph` copies one line at a time, and takes a line of `row_info` whole.
const FETCH_THREADS = 256
const LINE_WORDS = ROW_INFO_WORDS

// The output of a row whose logits hold a NaN, or whose largest is infinite.
const NO_TOKEN = 0xffffffff
