// How the picks of many rows are grouped. Each pick gets a seat, which is its row in the experts' products. An
// expert's seats are neighbours, and are cut into tiles. A pick's result does not depend on which seat it has.

// An expert's first seat is a multiple of this, the period of the activations' swizzle.
const SEAT_ALIGNMENT = 8

// The columns of a line of `tiles`. The first tile that has no seats ends the list.
const EXPERT = 0
const FIRST_SEAT = 1
const SEATS_TAKEN = 2

// The second projection's results are kept as f16. Its inputs peak near 2^15, and this factor leaves room for a row
// of weights whose magnitudes sum to 8,000.
const HEADROOM = 4096.0
