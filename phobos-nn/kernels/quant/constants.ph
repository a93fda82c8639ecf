// Shared with the host: see `common/constants.ph`.

// The rows of a strip of `layout.ph`. Every width must be a multiple of it.
const STRIP = 16
// The columns of every format's unit divide this.
const MAX_UNIT_COLUMNS = 256
