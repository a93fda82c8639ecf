"""The sizes of the tiny models. `families.py` says how each name is built."""

from typing import Any

Json = dict[str, Any]

# Short names for use in a shape; any other key goes to the transformers config as it is.
CONFIG_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "tied": "tie_word_embeddings",
    "rope": "rope_parameters",
    "experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "expert_ffn": "moe_intermediate_size",
    "shared_ffn": "shared_expert_intermediate_size",
    "interval": "full_attention_interval",
    "delta_k_heads": "linear_num_key_heads",
    "delta_v_heads": "linear_num_value_heads",
    "delta_k_dim": "linear_key_head_dim",
    "delta_v_dim": "linear_value_head_dim",
}

TOKENS = 80
VOCAB_SIZE = 384

# A model's seed comes from its place here, so a new one goes last.
# fmt: off
SHAPES: dict[str, Json] = {
    # The short original context makes the RoPE scaling matter within 80 positions.
    "llama": dict(
        layers=2, hidden=256, heads=4, kv_heads=2, head_dim=64, ffn=192, tied=False, rms_norm_eps=1e-5,
        rope=dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0,
                  high_freq_factor=4.0, original_max_position_embeddings=64)),
    "qwen2": dict(
        layers=2, hidden=192, heads=3, kv_heads=1, ffn=256, tied=True,
        rope=dict(rope_theta=1e6)),
    "qwen3": dict(
        layers=2, hidden=128, heads=4, kv_heads=2, head_dim=128, ffn=256, tied=True,
        rope=dict(rope_theta=1e6)),
    "qwen3moe": dict(
        layers=2, hidden=128, heads=4, kv_heads=1, head_dim=64, ffn=256, tied=False,
        rope=dict(rope_theta=1e6), experts=8, top_k=3, expert_ffn=64, norm_topk_prob=True),
    "qwen35": dict(
        layers=4, interval=4, hidden=128, heads=2, kv_heads=1, head_dim=128, ffn=128, tied=True,
        delta_k_heads=2, delta_v_heads=4, delta_k_dim=128, delta_v_dim=128,
        rope=dict(rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[6, 5, 5])),
    "qwen35-fused": dict(
        layers=2, interval=2, hidden=128, heads=2, kv_heads=1, head_dim=64, ffn=128, tied=True,
        delta_k_heads=2, delta_v_heads=6, delta_k_dim=64, delta_v_dim=64,
        rope=dict(rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[3, 3, 2])),
    "qwen35moe": dict(
        layers=2, interval=2, hidden=128, heads=4, kv_heads=2, head_dim=128, tied=False,
        delta_k_heads=2, delta_v_heads=4, delta_k_dim=128, delta_v_dim=128,
        experts=8, top_k=2, expert_ffn=64, shared_ffn=128,
        rope=dict(rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[6, 5, 5])),
    "glm4": dict(
        layers=2, hidden=256, heads=2, kv_heads=1, ffn=192, tied=False,
        rope=dict(rope_theta=5e5, partial_rotary_factor=0.5, mrope_section=[8, 12, 12])),
}
# fmt: on

CHATS: list[list[Json]] = [
    [{"role": "user", "content": "Why is the sky blue? Explain it simply."}],
    [{"role": "user", "content": "Salut ! 😊 Que faut-il visiter à Paris cet été ? 🗼🥐"}],
    [{"role": "user", "content": "Write a Python function that checks whether a number is prime."}],
]
