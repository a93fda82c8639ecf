//! What to tell someone who wrote a misspelling, or what another language would take.

/// Words and symbols of Triton, CUDA, Python and Rust, with the way to say them here.
const FOREIGN: &[(&[&str], &str)] = &[
    (&["threadIdx"], "the thread's number is `ctx.thread`"),
    (&["blockIdx", "program_id"], "the block's index is `ctx.block.x`, `.y` or `.z`"),
    (&["blockDim"], "the block's size is `ctx.threads`"),
    (&["gridDim", "num_programs"], "the grid's size is `ctx.blocks.x`, `.y` or `.z`"),
    (&["__syncthreads"], "write `barrier()`"),
    (&["tl"], "builtins have no prefix, and a slice such as `x[first :+ 128]` loads or stores a tile"),
    (&["arange"], "write `iota(n)`"),
    (&["cdiv"], "write `ceil_div`"),
    (&["zeros"], "write `var x: tile<f32>[rows, columns] = 0.0`"),
    (&["float", "float32"], "write `f32`"),
    (&["half", "float16"], "write `f16`"),
    (&["double"], "write `f64`"),
    (&["printf", "println"], "write `print(\"x is {}\", x)`"),
    (&["True", "False"], "write `true` or `false`"),
    (&["and", "or", "not"], "the logical operators are `&&`, `||` and `!`"),
    (&["elif"], "write `else if`"),
    (&["def", "__global__"], "a kernel starts `kernel name(parameters) {`"),
    (&["#"], "a comment starts with `//`"),
    (&["?"], "write `if condition { a } else { b }`, or `where(condition, a, b)`"),
    (&["'"], "a string is in double quotes"),
    (&["@"], "a matrix product is `dot(a, b)`, and an attribute stands before `kernel`"),
];

/// The end of a message about `word`, if it belongs to another language.
pub(crate) fn foreign(word: &str) -> Option<String> {
    FOREIGN.iter().find(|(words, _)| words.contains(&word)).map(|(_, advice)| format!("; {advice}"))
}

/// The end of a message about `word`, if one of `known` is a slip of the finger away.
pub(crate) fn near<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    // Distances take quadratic time.
    let lower = (word.len() <= 64).then(|| word.to_lowercase())?;
    let allowed = word.len() / 3;
    let comparable = known.into_iter().filter(|name| name.len().abs_diff(word.len()) <= allowed);
    let scored = comparable.map(|name| (strsim::osa_distance(&lower, &name.to_lowercase()), name));
    let (_, nearest) = scored.filter(|&(distance, _)| distance <= allowed).min()?;
    Some(format!("; did you mean `{nearest}`?"))
}
