"""A small GGUF file in memory, for scripts that write changed copies of one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray


@dataclass
class Contents:
    architecture: str
    keys: dict[str, Any]
    tensors: dict[str, NDArray[np.float32]]
    """In NumPy's order, so a matrix is `[outputs, inputs]`."""

    @staticmethod
    def read(path: Path) -> "Contents":
        reader = gguf.GGUFReader(path)
        keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
        return Contents(keys.pop("general.architecture"), keys, tensors)

    def write(self, path: Path) -> None:
        """Every tensor is written as F32, so that nothing is rounded a second time."""
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in self.keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, values in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(values, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
