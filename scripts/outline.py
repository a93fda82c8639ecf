#!/usr/bin/env python3
"""Write a GGUF file with no weights, from which `phobos cache warm` makes the kernels of a model.

An outline has the metadata as `KEY = JSON`, a blank line, and the tensors as `NAME FORMAT SHAPE [LAYERS]`.
A shape starts with the input dimension, and each layer's number takes the place of `{}` in the name. The file
has the model's size, but is nearly all a hole.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUFValueType, GGUFWriter

# Each format's type number, and the weights and bytes of a block. The package lacks the last two.
FORMATS = {kind.name: (int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | {
    "Q2_0": (42, 64, 18),
    "PTQ1_0": (143, 128, 28),
}
# The one tensor whose values are checked before kernels are chosen.
ROPE_DIVISORS = "rope_freqs.weight"
Tensor = tuple[str, str, list[int]]


def read_tensors(table: str) -> Iterator[Tensor]:
    for name, kind, shape, *layers in map(str.split, table.splitlines()):
        for run in layers[0].split(",") if layers else ["0"]:
            first, _, last = run.partition("-")
            for layer in range(int(first), int(last or first) + 1):
                yield name.format(layer), kind, [int(size) for size in shape.split("x")]


def write(path: Path, keys: dict[str, Any], tensors: list[Tensor]) -> None:
    writer = GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, GGUFValueType.get_type(value))
    sizes = []
    for name, kind, shape in tensors:
        number: Any
        number, weights, block = FORMATS[kind]
        size = math.prod(shape) // weights * block
        writer.add_tensor_info(name, shape[::-1], np.dtype(np.float32), size, number)
        sizes.append(writer.ggml_pad(size, writer.data_alignment))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    with path.open("r+b") as file:
        offset = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
        for (name, _, shape), size in zip(tensors, sizes, strict=True):
            if name == ROPE_DIVISORS:
                file.seek(offset)
                file.write(np.ones(shape, "<f4").tobytes())
            offset += size
        file.truncate(offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("outline", type=Path)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    metadata, table = args.outline.read_text(encoding="utf-8").split("\n\n")
    keys = {key: json.loads(value) for key, value in (line.split(" = ") for line in metadata.splitlines())}
    tensors = list(read_tensors(table))
    if "prism.hadamard.version" in keys:
        quantised = [name for name, kind, _ in tensors if FORMATS[kind][1] > 1]
        keys["prism.hadamard.weight_names"] = [name for name in quantised if name != "token_embd.weight"]
    write(args.target, keys, tensors)


if __name__ == "__main__":
    main()
