"""Whole rows of logits from an installed llama.cpp, which none of its programs prints."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SEQUENCES = 16
"""How many walk side by side, which shares the reading of the weights."""
LENGTH = 256


@dataclass(frozen=True)
class Context:
    """A loaded model."""

    library: ctypes.CDLL
    handle: ctypes.c_void_p

    def tokenize(self, text: str) -> list[int]:
        tokens = (ctypes.c_int32 * LENGTH)()
        return list(tokens[: self.library.gate_tokenize(self.handle, text.encode(), tokens, LENGTH)])

    def vocab_size(self) -> int:
        return int(self.library.gate_vocab_size(self.handle))

    def step(self, tokens: Sequence[int], position: int) -> NDArray[np.float32]:
        """Feeds one token to each sequence. Position 0 starts them anew."""
        if position == 0:
            self.library.gate_clear(self.handle)
        logits = np.empty((len(tokens), self.vocab_size()), np.float32)
        ids, rows = (ctypes.c_int32 * len(tokens))(*tokens), ctypes.c_void_p(logits.ctypes.data)
        if status := self.library.gate_step(self.handle, ids, len(tokens), position, rows):
            sys.exit(f"llama.cpp failed with status {status}")
        return logits


class LlamaCpp:
    def __init__(self, prefix: Path, gpu_layers: int, threads: int) -> None:
        """`prefix` is an installation, such as a conda environment or the result of `cmake --install`."""
        prefix = prefix.absolute()
        found = sorted(prefix.glob("lib*/libllama.so"))
        if not found or not (prefix / "include/llama.h").is_file():
            sys.exit(
                f"{prefix} is no installation of llama.cpp: it needs include/llama.h and lib/libllama.so"
            )
        with tempfile.TemporaryDirectory() as folder:
            built, libraries = Path(folder, "bridge.so"), found[0].parent
            source = [Path(__file__).with_suffix(".c"), f"-I{prefix}/include"]
            linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
            command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-o", built, *source, *linking]
            subprocess.run(list(map(str, command)), check=True)
            self.library = ctypes.CDLL(str(built))
        self.library.gate_open.restype = ctypes.c_void_p
        self.library.gate_commit.restype = ctypes.c_char_p
        self.commit: str = self.library.gate_commit().decode()
        self.backends, self.gpu_layers, self.threads = prefix / "bin", gpu_layers, threads

    @contextmanager
    def load(self, model: Path, kv_type: str) -> Iterator[Context]:
        sizes = [SEQUENCES, LENGTH, kv_type == "f32", self.gpu_layers, self.threads]
        handle = ctypes.c_void_p(self.library.gate_open(bytes(model), bytes(self.backends), *sizes))
        if not handle:
            sys.exit(f"llama.cpp cannot load {model}")
        try:
            yield Context(self.library, handle)
        finally:
            self.library.gate_close(handle)
