#!/usr/bin/env bash
# Builds all that `make install` and `make dist` deliver, as a prefix in the folder given. It needs no GPU.
# PACK_CHIPS and PACK_OUTLINES, as the Makefile sets them, choose the pack's kernels.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly STAGE=$1 BUILD=${CARGO_TARGET_DIR:-target}
readonly TRIPLE=x86_64-unknown-linux-gnu OLDEST_GLIBC=2.28
readonly FULL=$BUILD/release RUNTIME=$STAGE/lib/phobos-runtime PACK=$BUILD/pack
readonly DEMO_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
export PATH=$PWD/target/tools/bin:$PATH
read -ra outlines <<<"$PACK_OUTLINES"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

build() {
    cargo build --release --locked --workspace --lib --bin phobos
    cargo rustc --release --locked --package phobos-capi --no-default-features --features constraints \
        --target $TRIPLE --crate-type staticlib --config profile.release.lto=true
}

# It takes long, so it is kept until the binary, the chips or the outlines change.
make_pack() {
    local outline models=() inputs
    inputs=$(cat "$FULL/phobos" "${outlines[@]}" | sha256sum)$PACK_CHIPS
    [[ $(cat "$PACK.made" 2>/dev/null) != "$inputs" ]] || return 0
    rm -rf "$PACK" "$PACK.made"
    for outline in "${outlines[@]}"; do
        models+=(--model "$scratch/$(basename "$outline" .txt).gguf")
        python scripts/outline.py "$outline" "${models[-1]}"
    done
    local warm=("$FULL/phobos" cache warm --dir "$PACK" --chip "$PACK_CHIPS" --model $DEMO_MODEL)
    "${warm[@]}" "${models[@]}"
    "${warm[@]}" --quantize Q8_0
    echo "$inputs" >"$PACK.made"
}

# Both libraries without the compiler come from one object, in which only `phobos_*` is global. Cargo's archive
# has the symbols of Rust and llguidance too, which would clash with a host's own copies.
link_runtime() {
    local object=$scratch/phobos.o
    nm --dynamic --defined-only --just-symbols "$FULL/libphobos.so" >"$scratch/exports"
    sed 's/^/--require-defined=/' "$scratch/exports" >"$scratch/roots"
    ld --relocatable --gc-sections --force-group-allocation --strip-debug @"$scratch/roots" \
        "$BUILD/$TRIPLE/release/libphobos.a" -o "$object"
    objcopy --keep-global-symbols="$scratch/exports" --remove-section=.llvmbc --remove-section=.llvmcmd \
        --strip-unneeded "$object"
    mkdir -p "$RUNTIME"
    ar rcsD "$RUNTIME/libphobos.a" "$object"
    echo '{ global: phobos_*; local: *; };' >"$scratch/versions"
    python -m ziglang cc -target x86_64-linux-gnu.$OLDEST_GLIBC -O2 -s -shared "$object" -lunwind \
        -Wl,--gc-sections,-z,defs,-z,nodelete,-soname,libphobos.so,--version-script,"$scratch/versions" \
        -o "$RUNTIME/libphobos.so"
}

needed_glibc() { objdump --dynamic-syms "$@" | grep -oP 'GLIBC_\K[0-9.]+' | sort --version-sort | tail -1; }

# fill FOLDER TEMPLATE...: copies files of packaging/, with their @NAMES@ replaced.
fill() {
    local folder=$1 template version models
    shift
    version=$("$FULL/phobos" --version | cut -d' ' -f2)
    models=$(basename --suffix=.txt "${outlines[@]}" | sed 's/.*/- &\\n/' | tr -d '\n')
    mkdir -p "$folder"
    for template; do
        sed -e "s/@VERSION@/$version/; s/@CHIPS@/${PACK_CHIPS//,/, }/" \
            -e "s|@MODELS@|$models- $DEMO_MODEL, as it is and quantised to Q8_0 while loading|" \
            -e "s/@GLIBC@/$(needed_glibc "$FULL"/{phobos,libphobos.so})/" \
            -e "s/@RUNTIME_GLIBC@/$(needed_glibc "$RUNTIME/libphobos.so")/" \
            "packaging/$template" >"$folder/$template"
    done
}

build
make_pack

umask 022
rm -rf "$STAGE"
doc=$STAGE/share/doc/phobos
install -D -t "$STAGE/bin" "$FULL/phobos"
install -D -t "$STAGE/lib" "$FULL/libphobos.so"
link_runtime
install -D -m 644 -t "$STAGE/include" include/phobos.{h,hpp}
fill "$STAGE/lib/pkgconfig" phobos.pc phobos-runtime.pc
fill "$STAGE/lib/cmake/Phobos" PhobosConfig.cmake PhobosConfigVersion.cmake
fill "$doc" README.md
mkdir -p "$STAGE/share/phobos"
cp -r --no-preserve=mode "$PACK" "$STAGE/share/phobos/kernel-cache"
cp -r --no-preserve=mode --parents LICENSE-* CHANGELOG.md docs examples/{c,cpp,kernels} examples/{python/*.py,rust/src} "$doc"
python scripts/notices.py >"$doc/THIRD-PARTY.txt"
python scripts/notices.py --runtime >"$doc/THIRD-PARTY-runtime.txt"
