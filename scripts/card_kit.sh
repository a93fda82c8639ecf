#!/usr/bin/env bash
# Packs `phobos`, libphobos.so and the tests that use a card, for a machine that has one and a checkout, but no Rust.
#
#   scripts/card_kit.sh pack KIT.tar.xz           here, after `make test`
#   scripts/card_kit.sh unpack KIT.tar.xz FOLDER  there; FOLDER/nn and FOLDER/codegen are those crates' tests
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")

case ${1:-} in
pack)
    kit=$(mktemp -d)
    trap 'rm -rf "$kit"' EXIT
    built=$(cd "$checkout" && realpath -m "${CARGO_TARGET_DIR:-target}")
    artifacts=$(cd "$checkout" && cargo test --workspace --no-run --message-format json-render-diagnostics)
    for crate in nn codegen; do
        tests=$(sed -n "\|/phobos-$crate/tests/all/main.rs\"|s|.*\"executable\":\"\([^\"]*\)\".*|\1|p" <<<"$artifacts")
        strip -o "$kit/$crate" "$tests"
    done
    strip -o "$kit/prefill" "$built/debug/examples/prefill"
    # Optimised, since the CPU's kernels set the rate of offloaded experts.
    (cd "$checkout" && cargo build --release --locked --workspace --lib --bin phobos)
    cp "$built"/release/{phobos,libphobos.so} "$kit"
    echo "$checkout" >"$kit/built-in"
    # All of them hold LLVM. A dictionary that spans them stores it about once.
    tar -c -C "$kit" . | xz --x86 --lzma2=preset=1,dict=512MiB >"$2.part"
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
