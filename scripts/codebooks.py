#!/usr/bin/env python3
"""Write the codebooks of the IQ formats, for the scalar decoders and for the kernels.

They are part of the formats' definition, and are read from the `gguf` Python package of the llama.cpp project
(MIT licence, copyright (c) 2023 Georgi Gerganov).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import quants

ROOT = Path(__file__).parent.parent
CREDIT = [
    "Written by scripts/codebooks.py, from the `gguf` Python package of the llama.cpp project",
    "(MIT licence, copyright (c) 2023 Georgi Gerganov).",
]


@dataclass(frozen=True)
class Packing:
    """How a kernel wants an entry in its word."""

    description: str
    word: Callable[[Sequence[int], Sequence[int]], int]


def fields(values: Sequence[int], bits: int) -> int:
    return sum(value << bits * index for index, value in enumerate(values))


PAIRS = Packing(
    "An entry is eight weights of {levels}, as 2-bit codes: even ones in the low half, odd in the high.",
    lambda codes, _: fields(codes[0::2], 2) | fields(codes[1::2], 2) << 16,
)
NIBBLES = Packing(
    "An entry is eight magnitudes. Each hex digit, from the right, chooses among {levels}.",
    lambda codes, _: fields(codes, 4),
)
BYTES = Packing(
    "An entry is four magnitudes, a byte each from the right.",
    lambda codes, levels: fields([levels[code] for code in codes], 8),
)
CODEBOOKS: dict[str, tuple[Any, Packing]] = {
    "IQ1": (quants.IQ1_S, PAIRS),
    "IQ2_XXS": (quants.IQ2_XXS, NIBBLES),
    "IQ2_XS": (quants.IQ2_XS, NIBBLES),
    "IQ2_S": (quants.IQ2_S, NIBBLES),
    "IQ3_XXS": (quants.IQ3_XXS, BYTES),
    "IQ3_S": (quants.IQ3_S, BYTES),
}


def hex_lines(numbers: Sequence[int], digits: int, per_line: int, indent: str) -> list[str]:
    items = [f"0x{number:0{digits}x}," for number in numbers]
    return [indent + " ".join(items[at : at + per_line]) for at in range(0, len(items), per_line)]


def write(path: str, lines: Sequence[str]) -> None:
    (ROOT / path).write_text("\n".join(lines) + "\n", "utf-8", newline="\n")


def main() -> None:
    rust = [*(f"//! {line}" for line in CREDIT), "", "use super::lookups::Codebook;"]
    for name, (kind, packing) in CODEBOOKS.items():
        kind.init_grid()
        levels = list(kind.grid_map)
        entries = [[levels.index(value) for value in entry] for entry in kind.grid.reshape(kind.grid_shape)]
        weights = len(entries[0])
        rust += [
            "",
            "#[rustfmt::skip]",
            f"pub(super) const {name}: Codebook<{weights}> = Codebook {{ levels: &{levels}, entries: &[",
            *hex_lines([fields(entry, 16 // weights) for entry in entries], 4, 13, "    "),
            "] };",
        ]
        kernel = [
            *(f"// {line}" for line in [*CREDIT, packing.description.format(levels=levels)]),
            "",
            f"const WORDS = {len(entries)}",
            "const ENTRIES: tensor<u32>[WORDS] = [",
            *hex_lines([packing.word(entry, levels) for entry in entries], 8, 9, "  "),
            "]",
        ]
        write(f"phobos-nn/kernels/quant/codebooks/{name.lower()}.ph", kernel)
    write("phobos-gguf/src/format/codebooks.rs", rust)


if __name__ == "__main__":
    main()
