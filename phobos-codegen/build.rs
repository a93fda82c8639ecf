//! Fingerprints the compiler's sources, and builds the C++ glue when MLIR is linked.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};

/// The simulator and the table of variables do not shape PTX, so an edit to them leaves cached kernels valid.
const UNHASHED: [&str; 2] = ["sim", "env.rs"];

fn main() -> io::Result<()> {
    let mut hash = Sha256::new_with_prefix(env!("CARGO_PKG_VERSION"));
    // A published crate has no such sibling. In a checkout that was moved, the path that Cargo kept is stale.
    let front_end = match Path::new("../phobos-ir/src") {
        sibling if sibling.is_dir() => sibling.into(),
        _ => PathBuf::from(std::env::var_os("DEP_PHOBOS_IR_SOURCES").unwrap_or_default()),
    };
    for folder in [Path::new("src"), &front_end] {
        println!("cargo:rerun-if-changed={}", folder.display());
        hash_folder(folder, &mut hash)?;
    }
    println!("cargo:rustc-env=COMPILER_FINGERPRINT={:x}", hash.finalize());
    #[cfg(feature = "mlir")]
    link::mlir()?;
    Ok(())
}

fn hash_folder(folder: &Path, hash: &mut Sha256) -> io::Result<()> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    paths.retain(|path| !UNHASHED.iter().any(|name| path.ends_with(name)));
    paths.sort();
    for path in paths {
        if path.is_dir() {
            hash_folder(&path, hash)?;
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "ph") {
            // A checkout with CRLF line ends must find the kernels that another one cached.
            hash.update(fs::read_to_string(&path)?.replace('\r', ""));
        }
    }
    Ok(())
}

#[cfg(feature = "mlir")]
mod link {
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::{env, fs, io};

    pub fn mlir() -> io::Result<()> {
        // The same lookup as mlir-sys makes, so that headers and libraries agree.
        println!("cargo:rerun-if-env-changed=MLIR_SYS_220_PREFIX");
        let tools = env::var_os("MLIR_SYS_220_PREFIX").map(|prefix| Path::new(&prefix).join("bin"));
        let headers =
            printed_path(Command::new(tools.unwrap_or_default().join("llvm-config")).arg("--includedir"))?;
        let mut build = cc::Build::new();
        build.cpp(true).std("c++17").opt_level(0).warnings(false).include(headers);
        build.file("src/llvm/translations.cpp").compile("phobos_translations");

        // The linker prefers these copies to the shared libraries, so the result needs only libc.
        let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
        if build.get_compiler().is_like_msvc() {
            return Ok(());
        }
        for library in ["libstdc++.a", "libz.a", "libzstd.a"] {
            let path =
                printed_path(build.get_compiler().to_command().arg(format!("-print-file-name={library}")))?;
            if path.is_file() {
                fs::write(out.join(library), fs::read(path)?)?;
            }
        }
        Ok(())
    }

    fn printed_path(command: &mut Command) -> io::Result<PathBuf> {
        let output = command.output().map_err(|error| io::Error::other(format!("{command:?}: {error}")))?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }
}
