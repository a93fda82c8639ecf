"""A GGUF model whose weights make it follow a script. The prompt's last token says which."""

import gguf
import numpy as np

END = "<|im_end|>"
CONTROLS = ["<|im_start|>", END, "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
COUNTING = [f" {number}," for number in range(30)]


def call(name, **arguments):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return [f"<tool_call>\n<function={name}>\n", f"{body}</function>\n</tool_call>"]


SCRIPTS = {
    "A": ["Hello", " wor", "ld", END],
    "T": ["<think>Let me", " see.</think>", "Seen.", END],
    "C": ["<think>Sums.</think>", "Adding.", *call("add", a=1), "\n", *call("add", a=2), END],
    "R": [*call("read", path="notes.txt"), END],
    "D": ["Done.", END],
    "N": [*COUNTING, END],
    "M": ['{"mood":"calm"}', END],
    "L": [" again", "L"],
    "<|fim_middle|>": ["middle", END],
}

# How a template shows that its model thinks, and in which form it calls tools.
FORMS = "{# <think> <tool_call><function=f><parameter=p> #}"
TEMPLATE = (
    FORMS
    + """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}
{%- set last = messages[-1] %}<|im_start|>assistant
{%- if last.role == 'tool' %}D
{%- elif tools %}{{ 'R' if tools[0].function.name == 'read' else 'C' }}
{%- elif last.content.startswith('loop') %}L
{%- elif last.content.startswith('mood') %}M
{%- elif last.content.startswith('count') %}N
{%- else %}{{ 'T' if enable_thinking else 'A' }}{% endif %}"""
)


def write(path, scripts=SCRIPTS, template=TEMPLATE, markers=None, eos=END, keys=None):
    """Each token that has a successor is a direction of its own, which the head turns into that successor.

    `markers` adds tokens or changes their types: 1 is normal, 3 control and 4 user-defined.
    `keys` adds metadata.
    """
    spelling = gguf.vocab.bytes_to_unicode()
    markers = dict.fromkeys(CONTROLS, 3) | (markers or {})
    tokens = [spelling[byte] for byte in range(256)] + list(markers)
    successors = {}
    for start, script in scripts.items():
        previous = tokens.index(start if start in markers else spelling[ord(start)])
        for word in script:
            is_new = word not in (*markers, *scripts)
            if is_new:
                tokens.append(
                    "".join(spelling[byte] for byte in (word if isinstance(word, bytes) else word.encode()))
                )
            token = len(tokens) - 1 if is_new else tokens.index(word)
            successors[previous], previous = token, token
    width = 64
    embedding, head = np.zeros((2, len(tokens), width), np.float32)
    embedding[:, 0], head[tokens.index(eos), 0] = 1, 10
    for direction, (token, successor) in enumerate(successors.items(), 1):
        embedding[token], head[successor, direction] = np.eye(width)[direction], 10

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(65536)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([markers.get(token, 1) for token in tokens])
    writer.add_eos_token_id(tokens.index(eos))
    writer.add_chat_template(template)
    for key, value in (keys or {}).items():
        (writer.add_int32 if isinstance(value, int) else writer.add_float32)(key, value)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, width), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
