//! Tiny models that llama.cpp's converter wrote, against the logits of transformers.

use std::path::Path;

use phobos_testkit::reference;

use crate::oracle::Expected;
use crate::targets;

/// As one batch, in chunks of both routes, token by token, and as several sequences in a pass.
fn check(path: &Path) {
    let (expected, case) =
        (Expected::read(&path.with_extension("ref.safetensors")), path.display().to_string());
    let count = expected.tokens.len();
    for mut target in targets() {
        target.options = target.options.context(count).sequences(3);
        let model = target.load(path);
        [count, 27, 7, 1].into_iter().for_each(|batch| expected.check(&model, count, batch, &case));
        expected.check_together(&model, &[13, 0, 62], 4, &case);
    }
}

macro_rules! references {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            check(&reference(concat!($name, ".gguf")));
        }
    )*};
}

references! {
    llama: "llama",
    qwen2: "qwen2",
    qwen3_dense: "qwen3",
    qwen3moe: "qwen3moe",
    qwen35_separate: "qwen35",
    qwen35_fused: "qwen35-fused",
    qwen35moe: "qwen35moe",
    glm4: "glm4",
}
