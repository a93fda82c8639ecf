//! Tells phobos-codegen where this crate's sources are. It fingerprints them for the kernel cache, so that a
//! pack serves every build of the same sources, from a checkout or a registry.

fn main() {
    println!("cargo::metadata=sources={}/src", std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default());
    println!("cargo::rerun-if-changed=build.rs");
}
