"""Save a tiny model as its real checkpoint is published, and run llama.cpp's converter on that."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from tiny import Tiny


def convert(name: str, tiny: Tiny, folder: Path, target: Path) -> None:
    """Run llama.cpp's converter, which must be on `sys.path`."""
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel

    argv = ["convert", str(folder), "--outtype", "f16", "--outfile", str(target)]
    argv += ["--model-name", f"tiny-{name}", *tiny.family.converter_flags]
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(sys, "argv", argv))
        patches.enter_context(mock.patch.object(TextModel, "get_vocab_base_pre", return_value="qwen2"))
        # Recent converters fuse matrices that share an input; earlier ones do not.
        if not name.endswith("-fused"):
            patches.enter_context(mock.patch.object(Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ()))
        convert_hf_to_gguf.main()


def export(name: str, tiny: Tiny, target: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "tiny"  # The converter derives metadata from the folder's name.
        tiny.model.save_pretrained(folder)
        tiny.tokenizer.save_pretrained(folder)
        convert(name, tiny, folder, target)
