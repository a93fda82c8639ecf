#!/usr/bin/env bash
# Packs the engine's tests, `phobos` and libphobos.so for a machine that has a card and a checkout, but no Rust or LLVM.
#
#   scripts/card_kit.sh pack KIT.tar.xz           here, after `make test`
#   scripts/card_kit.sh unpack KIT.tar.xz FOLDER  there; then run FOLDER/nn, as `cargo test --test nn` would
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")

case ${1:-} in
pack)
    kit=$(mktemp -d)
    trap 'rm -rf "$kit"' EXIT
    built=$(cd "$checkout" && realpath "${CARGO_TARGET_DIR:-target}/debug")
    tests=$(cd "$checkout" && cargo test --workspace --no-run 2>&1 | sed -n 's|.*(\(.*/deps/nn-.*\))$|\1|p')
    strip -o "$kit/nn" "$built/deps/${tests##*/}"
    strip -o "$kit/phobos" "$built/phobos"
    strip -o "$kit/libphobos.so" "$built/deps/libphobos.so"
    echo "$checkout" >"$kit/built-in"
    # All three hold LLVM. A dictionary that spans them stores it about once.
    tar -c -C "$kit" . | xz --x86 --lzma2=preset=1,dict=256MiB >"$2.part"
    mv "$2.part" "$2"
    ;;
unpack)
    mkdir -p "$3"
    tar -x -f "$2" -C "$3"
    # The tests look for their data where they were built.
    built_in=$(<"$3/built-in")
    [[ -e $built_in ]] || { mkdir -p "$(dirname "$built_in")" && ln -s "$checkout" "$built_in"; }
    ;;
*)
    sed -n '2,5s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
