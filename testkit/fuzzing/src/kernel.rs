//! Any text as a kernel, through every pass to the module that MLIR would be given.

use std::fs;
use std::path::Path;

use phobos_codegen::{Compiler, Emit};
use phobos_ir::{Chip, Request};

/// The examples, each kernel of the compiler's own tests, and the programs that show its messages.
pub fn seeds() -> Vec<Vec<u8>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let read = |path: &Path| fs::read_to_string(path).unwrap().replace('\r', "");
    let mut seeds = Vec::new();
    for folder in ["examples/kernels", "phobos-codegen/tests/kernels"] {
        let mut paths: Vec<_> =
            fs::read_dir(root.join(folder)).unwrap().map(|it| it.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "ph"));
        paths.sort();
        for text in paths.iter().map(|path| read(path)) {
            let lines = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            let text: String = lines.flat_map(|line| [line, "\n"]).collect();
            let (kernels, rest): (Vec<&str>, Vec<&str>) =
                text.split_inclusive("\n}\n").partition(|item| item.contains("kernel "));
            seeds.extend(kernels.iter().map(|kernel| rest.concat() + kernel));
        }
    }
    let mistakes = read(&root.join("phobos-ir/tests/all/mistakes.txt"));
    let program = |entry: &str| Some(entry.split_once('\n')?.1.split_once("\n---\n")?.0.to_owned());
    seeds.extend(mistakes.split("=== ").filter_map(program));
    seeds.into_iter().map(String::into_bytes).collect()
}

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    // The kernel's folder does not exist, so only an absolute import could read a file.
    if text.contains("\"/") {
        return;
    }
    let chip = [Chip::SM_75, Chip::SM_86, Chip::SM_90][input.len() % 3];
    let request = Request::text("absent/fuzz.ph", &text);
    if let Err(error) = Compiler::new().cache_dir("").emit(&request, chip, Emit::Mlir) {
        let message = error.to_string();
        let is_ours =
            ["bug in", "internal compiler"].iter().any(|it| message.contains(it) && !text.contains(it));
        assert!(message.contains("fuzz.ph") && !is_ours, "{message}");
    }
}
