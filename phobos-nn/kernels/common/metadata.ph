// The batch metadata: what the host tells the kernels about a pass. It is on the device before any of the layers'
// kernels starts, so they may read it before their `wait_for_previous()`.

// The columns of `row_info`, which has a line for each row of the pass.
const TOKEN = 0
const POSITION = 1
// The page of the KV cache that holds the row's position.
const PAGE_OF_ROW = 2
// Where the sequence's page table starts in `page_tables`.
const PAGE_TABLE = 3
