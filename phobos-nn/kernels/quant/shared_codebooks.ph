// The tables that formats look their weights up in, which a block keeps in shared memory.
//
// A format's CODEBOOK is a file of `codebooks/`, with:
//   WORDS    its size, a multiple of 4
//   ENTRIES  a tensor of that size

record Codebooks { FORMATS: any, words: any }

const CODEBOOK_BARRIER = 15

// The words that each format adds. Formats with the same codebook share it.
fn codebook_words(FORMATS: any) -> any {
  fn words_of(at: int) -> int {
    const BOOK = FORMATS[at].CODEBOOK
    return min([if i < at && FORMATS[i].CODEBOOK == BOOK { 0 } else { BOOK.WORDS } for i in range(0, len(FORMATS))])
  }
  return [words_of(at) for at in range(0, len(FORMATS))]
}

// The shared memory that `open_codebooks` takes.
fn codebook_bytes(FORMATS: any) -> int { return 4 * sum(codebook_words(FORMATS)) }

fn codebook_start(FORMATS: any, FORMAT: module) -> int {
  let ends = cumsum(codebook_words(FORMATS))
  fn end_of(i: int) -> int { return if FORMATS[i].CODEBOOK == FORMAT.CODEBOOK { ends[i] } else { max(ends) } }
  return min([end_of(i) for i in range(0, len(FORMATS))]) - FORMAT.CODEBOOK.WORDS
}

// The block's first `warps` warps call this together, and only they may use the result. It reads nothing that a
// pass writes, so it belongs before the wait for the previous stage. It is free if no format has a codebook.
fn open_codebooks(FORMATS: any, warps: int) -> Codebooks {
  if codebook_bytes(FORMATS) == 0 { return Codebooks(FORMATS, 0) }
  shared words: tensor<u32>[codebook_bytes(FORMATS) / 4]
  return open_codebooks_in(words, FORMATS, warps)
}

// The same, at the start of some shared memory of the caller's.
fn open_codebooks_in(words: tensor<u32>[_], FORMATS: any, warps: int) -> Codebooks {
  if codebook_bytes(FORMATS) == 0 { return Codebooks(FORMATS, 0) }
  for<unroll> i in range(0, len(FORMATS)) {
    const WORDS = codebook_words(FORMATS)[i]
    if WORDS > 0 {
      let entries = FORMATS[i].CODEBOOK.ENTRIES[0] as tensor<u32>[WORDS]
      for<unroll 4> at in range(4 * ctx.thread, WORDS, 4 * ctx.lanes * warps) {
        store(words[codebook_start(FORMATS, FORMATS[i]) + at :+ 4], load(entries[at :+ 4]))
      }
    }
  }
  barrier(CODEBOOK_BARRIER, ctx.lanes * warps)
  return Codebooks(FORMATS, words)
}

fn codebook_of(codebooks: Codebooks, FORMAT: module) -> any {
  const WORDS = FORMAT.CODEBOOK.WORDS
  return if WORDS == 0 { 0 } else { codebooks.words[codebook_start(codebooks.FORMATS, FORMAT) :+ WORDS] }
}
