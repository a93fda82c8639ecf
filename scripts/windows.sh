#!/usr/bin/env bash
# The library without the compiler, for Windows x64 from Linux.
#
#   scripts/windows.sh check         clippy
#   scripts/windows.sh build         links phobos.dll, with mingw-w64's libraries in place of Microsoft's
#   scripts/windows.sh test PREFIX   also runs the C example under Wine, and loads from the prefix's pack
set -euo pipefail
cd "$(dirname "$0")/.."

readonly TRIPLE=x86_64-pc-windows-msvc MINGW=x86_64-w64-mingw32-gcc
readonly BUILD=$(realpath -m "${CARGO_TARGET_DIR:-target}/$TRIPLE")
readonly CRATE=(--locked --target $TRIPLE --no-default-features --package phobos-capi)
export CARGO_ENCODED_RUSTFLAGS=--sysroot=$PWD/target/tools/windows

build() {
    local name libraries=$BUILD/mingw
    mkdir -p "$libraries"
    for name in kernel32 advapi32 bcrypt dbghelp ntdll userenv ws2_32 mingw32 mingwex gcc; do
        ln -sf "$($MINGW -print-file-name=lib$name.a)" "$libraries/$name.lib"
    done
    ln -sf "$($MINGW -print-file-name=libucrt.a)" "$libraries/msvcrt.lib"
    # A panic's descriptor points at the table of std::type_info, and nothing reads that.
    echo 'const void *const type_info[1] __asm__("\"??_7type_info@@6B@\"") = {0}; int _fltused;' |
        $MINGW -c -x c - -o "$libraries/runtime.o"
    local link=(
        -lldmingw /entry:DllMainCRTStartup /alternatename:__chkstk=___chkstk_ms
        /alternatename:__image_base__=__ImageBase "/libpath:$libraries" mingw32.lib mingwex.lib gcc.lib
        "$($MINGW -print-file-name=dllcrt2.o)" "$libraries/runtime.o"
    )
    cargo rustc --release "${CRATE[@]}" --crate-type cdylib -- -Clinker-flavor=lld-link \
        -Clinker="$(rustc --print target-libdir)/../bin/rust-lld" "${link[@]/#/-Clink-arg=}"
}

run_under_wine() {
    source packaging/tests/common.sh
    local prefix=$1 game=$scratch/game source
    find_model "$prefix/bin/phobos"
    export WINEPREFIX=$scratch/wine WINEDEBUG=-all
    trap 'wineserver --wait; rm -rf "$scratch"' EXIT
    mkdir -p "$game/plugins"
    cp "$BUILD/release/phobos.dll" "$game/plugins"
    export WINEPATH=Z:$game/plugins
    for source in examples/c/{chat,launch}.c packaging/tests/load.c phobos-capi/tests/contract.c; do
        $MINGW -Iinclude $source "$BUILD/release/phobos.dll.lib" -o "$game/$(basename $source .c).exe"
    done
    # Rust seeds its hash maps with a call that Windows 10 has, and Wine 8.0 lacks.
    $MINGW -shared -x c - -o "$game/bcryptprimitives.dll" <<<'
        unsigned char SystemFunction036(void *, unsigned);
        int ProcessPrng(void *bytes, unsigned long long size) { return SystemFunction036(bytes, size); }'

    expect Paris wine "$game/chat.exe" "$model" "$QUESTION"
    expect "12 24 36 48" wine "$game/launch.exe" examples/kernels/saxpy.ph
    wine "$game/contract.exe" testkit/references/llama.gguf || fail "the header's promises are not kept"
    expect "no NVIDIA driver" wine "$game/load.exe" "$model"
    build_mock_driver $MINGW "$game/nvcuda.dll"
    cp -r "$prefix/share/phobos/kernel-cache" "$game/plugins"
    check_pack "$game/plugins/kernel-cache" wine "$game/load.exe"
}

case ${1:-} in
check) cargo clippy "${CRATE[@]}" -- -D warnings ;;
build) build ;;
test)
    build
    run_under_wine "${2:?give a prefix that has the pack}"
    ;;
*) echo "usage: $0 check | build | test PREFIX" >&2 && exit 2 ;;
esac
