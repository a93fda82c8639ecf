//! Imports between the crate's layers go one way.

use std::fs;
use std::path::{Path, PathBuf};

/// Each layer, with those that it may use.
const LAYERS: [(&str, &[&str]); 9] = [
    ("api", &["text", "engine", "backend", "arch", "graph", "stack", "host", "error"]),
    ("text", &["engine", "backend", "stack", "host", "error"]),
    ("engine", &["backend", "host", "error"]),
    ("backend", &["graph", "host", "error"]),
    ("arch", &["graph", "host", "error"]),
    ("graph", &["error"]),
    ("stack", &["host", "error"]),
    ("host", &["error"]),
    ("error", &[]),
];

/// Of the names at the crate's root, those that belong to no layer above `error`. Only `api` may use the rest.
const BASE_NAMES: [&str; 3] = ["Error", "Result", "Format"];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then(|| path.into())),
    }
}

/// The first name of each path that starts at the crate's root, in a module `depth` below it. Comments and the
/// module's tests do not count.
fn names_from_root(source: &str, depth: usize) -> Vec<String> {
    let lines = source.lines().take_while(|line| !line.starts_with("mod tests {"));
    let code: String = lines.map(|line| line.split("//").next().unwrap()).collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let name =
        |path: &str| path.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap().into();
    let names = |rest: &str| match rest.strip_prefix('{') {
        Some(list) => list[..list.find('}').unwrap()].split(',').map(name).collect(),
        None => vec![name(rest)],
    };
    code.split("crate::").skip(1).flat_map(names).filter(|name: &String| !name.is_empty()).collect()
}

#[test]
fn a_path_from_the_root_is_found_however_it_is_written() {
    let source = "use crate::api::Model;\nuse crate::{\n    Error, text::Tool,\n};\n// crate::comment\n\
                  fn f() { super::super::engine::g(super::sibling) }\nmod tests {\n    use crate::Session;\n}";
    assert_eq!(names_from_root(source, 2), ["api", "Error", "text", "engine"]);
}

#[test]
fn no_import_points_up_or_round() {
    for (index, (layer, below)) in LAYERS.iter().enumerate() {
        assert!(
            below.iter().all(|name| LAYERS[index + 1..].iter().any(|(lower, _)| lower == name)),
            "{layer}"
        );
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    for path in sources(&root) {
        let module = path.strip_prefix(&root).unwrap().with_extension("");
        let parts =
            Vec::from_iter(module.iter().map(|part| part.to_str().unwrap()).filter(|&part| part != "mod"));
        if parts.iter().any(|part| ["lib", "tests", "fuzzing"].contains(part)) || parts[0] == "api" {
            continue;
        }
        let layer = LAYERS.iter().find(|(layer, _)| *layer == parts[0]);
        let (layer, below) = layer.unwrap_or_else(|| panic!("{} is in no layer", path.display()));
        for name in names_from_root(&fs::read_to_string(&path).unwrap(), parts.len()) {
            let is_allowed =
                name == *layer || below.iter().chain(&BASE_NAMES).any(|allowed| *allowed == name);
            assert!(is_allowed, "{} uses `crate::{name}`, which is not below `{layer}`", path.display());
        }
    }
}
