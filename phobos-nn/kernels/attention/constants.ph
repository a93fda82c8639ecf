// Shared with the host: see `common/constants.ph`.

// The most query heads of a GQA group that a task of decode takes, which is the n of an `mma`.
const MAX_PACKED_HEADS = 8
// The most splits of a context in decode. A lane merges each.
const MAX_SPLITS = 32
