#!/usr/bin/env bash
# Uses Phobos as others do, from outside the checkout. Each program must answer with SmolLM2.
#
#   scripts/downstream.sh ARCHIVE [PART...]
#
# The parts are archive, without_compiler, with_compiler, install and package. The last four take the last
# commit. DOWNSTREAM_TARGET_DIR names a folder in which to keep their builds.
set -euo pipefail
archive=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
source packaging/tests/common.sh

readonly LLVM=${MLIR_SYS_220_PREFIX:-/usr/lib/llvm-22} COMMIT=$(git rev-parse HEAD)
readonly MAX_RUNTIME_BYTES=12000000 OLDEST_GLIBC=2.28
unset MLIR_SYS_220_PREFIX TABLEGEN_220_PREFIX LIBCLANG_PATH
export CARGO_TARGET_DIR=${DOWNSTREAM_TARGET_DIR:-$scratch/target}
cd "$scratch"
git init --quiet --initial-branch=main phobos
git -C phobos pull --quiet "$ROOT" "$COMMIT"
tar -xf "$archive" --one-top-level=prefix --strip-components=1
readonly PREFIX=$scratch/prefix REPOSITORY=file://$scratch/phobos
find_model "$PREFIX/bin/phobos"

check_archive() {
    local examples=$PREFIX/share/doc/phobos/examples runtime=$PREFIX/lib/phobos-runtime bytes glibc package target
    bytes=$(stat --format=%s "$runtime/libphobos.so")
    glibc=$(objdump --dynamic-syms "$runtime/libphobos.so" | grep -oP 'GLIBC_\K[0-9.]+' | sort -V | tail -1)
    echo "without the compiler: $bytes bytes, glibc $glibc"
    ((bytes <= MAX_RUNTIME_BYTES)) || fail "the library has over $MAX_RUNTIME_BYTES bytes"
    printf '%s\n' "$glibc" $OLDEST_GLIBC | sort -V --check=quiet || fail "the library needs too new a glibc"
    expect NODELETE readelf --dynamic "$runtime/libphobos.so"
    diff <(nm -Dj --defined-only "$PREFIX/lib/libphobos.so") <(nm -gj --defined-only "$runtime/libphobos.a") ||
        fail "the libraries export different symbols"

    expect Paris "$PREFIX/bin/phobos" run --model "$model" --temp 0 "$QUESTION"
    export PKG_CONFIG_PATH=$PREFIX/lib/pkgconfig
    for package in phobos phobos-runtime; do
        local flags=($(pkg-config --cflags --libs $package) "-Wl,-rpath,$(pkg-config --variable=libdir $package)")
        cc "$examples/c/chat.c" "${flags[@]}" -o chat-$package
        cc "$ROOT/packaging/tests/load.c" "${flags[@]}" -o load-$package
        expect Paris ./chat-$package "$model" "$QUESTION"
    done
    expect Paris python3 "$examples/python/chat.py" "$runtime/libphobos.so" "$model" "$QUESTION"

    for target in phobos runtime runtime_static; do
        cmake -S "$examples/cpp" -B game -DCMAKE_PREFIX_PATH="$PREFIX" -DPHOBOS_LIBRARY=Phobos::$target >/dev/null
        cmake --build game >/dev/null
        expect '[0-9]+ polls.*' game/game_loop "$model"
    done

    echo '#[no_mangle] pub extern "C" fn other() { println!("other") }' | rustc --crate-type=staticlib - -o other.a
    cc "$examples/c/chat.c" -I"$PREFIX/include" "$runtime/libphobos.a" -u other other.a -lm -o beside-rust
    expect Paris ./beside-rust "$model" "$QUESTION"

    mkdir driver home
    build_mock_driver cc driver/libcuda.so
    check_pack "$PREFIX/share/phobos/kernel-cache" env HOME="$scratch/home" LD_LIBRARY_PATH=driver ./load-phobos-runtime
}

# new_crate NAME FLAG...: the flags are those of `cargo add`.
new_crate() {
    cargo new --quiet "$1"
    cd "$1"
    cp ../phobos/examples/rust/src/main.rs src
    cargo add --quiet anyhow
    cargo add --quiet phobos-nn --git "$REPOSITORY" "${@:2}"
}

check_without_compiler() {
    new_crate small --no-default-features
    ! grep -E 'name = "(mlir-sys|clang-sys|cmake)"' Cargo.lock || fail "the crate depends on LLVM or CMake"
    expect Paris cargo run --quiet --release -- "$model" "$QUESTION"
}

check_with_compiler() {
    new_crate whole
    PATH=$LLVM/bin:$PATH expect Paris cargo run --quiet --release -- "$model" "$QUESTION"
}

check_install() {
    PATH=$LLVM/bin:$PATH cargo install --quiet --git "$REPOSITORY" --root installed phobos-cli
    expect Paris installed/bin/phobos run --model "$model" --temp 0 "$QUESTION"
    expect '\.entry ph_saxpy' env PHOBOS_KERNEL_CACHE_DIR= installed/bin/phobos compile \
        phobos/examples/kernels/saxpy.ph --chip sm_90
}

# Cargo builds each crate from its archive alone, so a file that is left out fails.
check_package() {
    cd phobos
    cargo package --quiet --workspace --exclude phobos-benches --exclude phobos-example \
        --exclude phobos-testkit --exclude phobos-fuzz-checks
    echo "ok: cargo package"
}

(($#)) || set -- archive without_compiler with_compiler install package
for part; do ("check_$part"); done
