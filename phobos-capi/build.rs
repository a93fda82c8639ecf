fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // The C symbols of LLVM and llguidance could clash with other copies in the host. Zig's linker lacks this flag.
        if cfg!(any(feature = "jit", feature = "constraints")) {
            println!("cargo::rustc-cdylib-link-arg=-Wl,--exclude-libs,ALL");
        }
        // Without a name of its own, a program that links it by path would look for it at that path alone.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libphobos.so");
        // Statics are never freed and thread keys never deleted, so each unloading would lose some of both.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
