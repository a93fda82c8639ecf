#!/usr/bin/env python3
"""Store a small `qwen35` model in a rotated basis, as Ternary Bonsai 2 is stored. Its logits stay the same.

It shares no code with Phobos, and multiplies by whole Hadamard matrices, so it is a check of the rotation.
"""

import argparse
from pathlib import Path

import numpy as np
from gguf_contents import Contents

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
UNROTATED = ("ssm_alpha", "ssm_beta", "ssm_conv1d")


def rotate(model: Contents, block: int, version: int, grouped: bool) -> None:
    tensors = model.tensors
    if version == 1:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    names = [name for name in tensors if tensors[name].ndim == 2 and not any(x in name for x in UNROTATED)]
    widths = sorted({tensors[name].shape[1] for name in names})
    random = np.random.default_rng(1)
    signs = {width: random.choice([-1, 1], width) for width in widths}
    parities = np.array([[(row & column).bit_count() for column in range(block)] for row in range(block)])
    hadamard = (-1.0) ** parities / np.sqrt(block)

    for name in names:
        matrix = tensors[name]
        rows, width = matrix.shape
        if grouped and "ssm_out" in name:
            key_heads, size = (model.keys[f"qwen35.ssm.{key}"] for key in ("group_count", "state_size"))
            matrix = matrix.reshape(rows, -1, key_heads, size).swapaxes(1, 2).reshape(rows, width)
        # A row w becomes H(s * w). Then it gives w . x from H(s * x), and s * H(row) is w again.
        runs = (matrix * signs[width]).reshape(rows, -1, block)
        tensors[name] = (runs @ hadamard).reshape(rows, width)

    keys = {
        "version": version,
        "tied_output": version == 2,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "block_size": block,
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.concatenate(list(signs.values())).tolist(),
        "weight_names": [name for name in names if name != EMBEDDING],
        "inverse_weight_names": [EMBEDDING],
        "gdn_v_grouped": grouped,
    }
    model.keys |= {f"prism.hadamard.{key}": value for key, value in keys.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--block", type=int, default=128, help="a power of two that divides every width")
    parser.add_argument("--version", type=int, choices=[1, 2], default=1, help="2 keeps a tied head tied")
    parser.add_argument("--ungrouped", action="store_true", help="leave the value heads in the file's order")
    args = parser.parse_args()
    model = Contents.read(args.source)
    rotate(model, args.block, args.version, not args.ungrouped)
    model.write(args.target)


if __name__ == "__main__":
    main()
