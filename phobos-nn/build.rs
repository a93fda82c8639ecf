//! Lists the files under `kernels/`, so that the library embeds them all, and translates the constants that the
//! kernels share with the host into Rust.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels");
    let folder = |variable: &str| PathBuf::from(env::var_os(variable).unwrap_or_default());
    let mut files = Vec::new();
    list(&folder("CARGO_MANIFEST_DIR").join("kernels"), "", &mut files)?;

    let (mut sources, mut constants) = (String::new(), String::new());
    for (name, path) in files {
        _ = writeln!(sources, "({name:?}, include_str!({path:?})),");
        if let Some(module) = name.strip_suffix("/constants.ph") {
            let items = Vec::from_iter(fs::read_to_string(path)?.lines().map(to_rust)).join("\n");
            _ = writeln!(constants, "pub mod {module} {{\n{items}\n}}");
        }
    }
    fs::write(folder("OUT_DIR").join("kernel_sources.rs"), format!("&[{sources}]"))?;
    fs::write(folder("OUT_DIR").join("kernel_constants.rs"), constants)
}

/// Adds each `.ph` file's name under `kernels/`, and its path.
fn list(folder: &Path, prefix: &str, files: &mut Vec<(String, PathBuf)>) -> io::Result<()> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let name = format!("{prefix}{}", path.file_name().unwrap_or_default().display());
        if path.is_dir() {
            list(&path, &format!("{name}/"), files)?;
        } else if name.ends_with(".ph") {
            files.push((name, path));
        }
    }
    Ok(())
}

/// Translates a line of a `constants.ph`. Integer expressions are spelled alike in both languages, and rustc refuses
/// whatever else such a file might hold.
fn to_rust(line: &str) -> String {
    let line = line.split("//").next().unwrap_or_default().replace("ceil_div(", "usize::div_ceil(");
    if let Some((folder, _)) = line.strip_prefix("import \"../").and_then(|path| path.split_once('/')) {
        format!("use super::{folder}::*;")
    } else if line.starts_with("const ") {
        format!("pub {};", line.replacen(" =", ": usize =", 1))
    } else if line.starts_with("fn ") {
        format!("pub const {}", line.replace(": int", ": usize").replace("-> int", "-> usize"))
    } else {
        line
    }
}
