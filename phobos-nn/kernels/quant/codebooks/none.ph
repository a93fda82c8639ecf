// For the formats that look nothing up.

const WORDS = 0
