#!/usr/bin/env python3
"""Record llama.cpp's logits for the changed reference models in phobos-nn/tests/data/variants.json."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from gguf_contents import Contents
from llama_cpp import LlamaCpp
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parent.parent / "phobos-nn/tests/data"
REFERENCES = Path(__file__).parent.parent / "testkit/references"
KEPT_POSITIONS = 2
"""The last ones, which depend on all the others."""


def changed(path: Path, variant: dict[str, Any]) -> Contents:
    model = Contents.read(path)
    model.keys |= {f"{model.architecture}.{key}": value for key, value in variant.get("set", {}).items()}
    for name in variant.get("remove", []):
        model.tensors.pop(name, None)
        model.keys.pop(f"{model.architecture}.{name}", None)
    for name in variant.get("bias", []):
        outputs = len(model.tensors[f"{name}.weight"])
        model.tensors[f"{name}.bias"] = np.sin(np.arange(outputs, dtype=np.float32))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="an installation, with include/ and lib/")
    args = parser.parse_args()
    llama_cpp, recorded = LlamaCpp(args.llama_cpp, gpu_layers=0, threads=1), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, variant in json.loads((DATA / "variants.json").read_bytes()).items():
            source, copy = REFERENCES / f"{variant['model']}.gguf", Path(folder, "variant.gguf")
            changed(source, variant).write(copy)
            tokens = load_file(source.with_suffix(".ref.safetensors"))["tokens"].tolist()
            with llama_cpp.load(copy, "f32") as context:
                logits = [context.step([token], position) for position, token in enumerate(tokens)]
            recorded[name] = np.concatenate(logits[-KEPT_POSITIONS:])
    save_file(recorded, DATA / "variants.safetensors")


if __name__ == "__main__":
    main()
