// Twice the values of the 4-bit float E2M1, as `../formats/common/levels.ph` reads them.

const MAGNITUDES = [0, 1, 2, 3, 4, 6, 8, 12, 0, 1, 2, 3, 4, 6, 8, 12]
const WORDS = 8
const ENTRIES: tensor<u8>[2, 16] = [MAGNITUDES, MAGNITUDES]
