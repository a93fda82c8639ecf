// The levels of IQ4_NL and IQ4_XS, as `../formats/common/levels.ph` reads them.

const MAGNITUDES = [127, 104, 83, 65, 49, 35, 22, 10, 1, 13, 25, 38, 53, 69, 89, 113]
const WORDS = 8
const ENTRIES: tensor<u8>[2, 16] = [MAGNITUDES, MAGNITUDES]
