#!/usr/bin/env python3
"""Convert a small Hugging Face `llama` model, such as SmolLM2, to an F32 GGUF file for the greedy gate.

It shares no code with Phobos's own reader of such folders, and needs neither PyTorch nor transformers.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from numpy.typing import NDArray


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def describe_shape(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def describe_vocabulary(writer: gguf.GGUFWriter, folder: Path, pre_tokenizer: str) -> None:
    definition = read_json(folder / "tokenizer.json")
    entries = {id: (text, gguf.TokenType.NORMAL) for text, id in definition["model"]["vocab"].items()}
    for added in definition["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([entries[id][0] for id in range(len(entries))])
    writer.add_token_types([entries[id][1] for id in range(len(entries))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def as_f32(tensor: Any) -> NDArray[np.float32]:
    if tensor["dtype"] == "BF16":
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(tensor["data"], {"F16": np.float16, "F32": np.float32}[tensor["dtype"]])
    return values.astype(np.float32).reshape(tensor["shape"])


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: Any) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    # The library's NumPy reader has no BF16.
    tensors = safetensors.deserialize((folder / "model.safetensors").read_bytes())  # type: ignore[no-untyped-call]
    for name, tensor in sorted(tensors):
        values = as_f32(tensor)
        if count := heads.get(name.split(".")[-2]):
            # RoPE's pairs are the two halves of a head in the checkpoint, and neighbours in GGUF.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names[name.removesuffix(".weight")] + ".weight", values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.json, tokenizer.json and model.safetensors")
    parser.add_argument("output", type=Path)
    parser.add_argument("--pre-tokenizer", required=True, help="its name in GGUF, such as smollm")
    args = parser.parse_args()
    config = read_json(args.folder / "config.json")
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        sys.exit(f"{args.folder}: only the llama architecture with plain RoPE can be converted")

    unfinished = args.output.with_name(args.output.name + ".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    describe_shape(writer, config)
    describe_vocabulary(writer, args.folder, args.pre_tokenizer)
    add_weights(writer, args.folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(args.output)


if __name__ == "__main__":
    main()
