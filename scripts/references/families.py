"""What is particular to each kind of tiny model: its class, its weights, and its converter's needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from specs import Json

Draw = Callable[[torch.Tensor], torch.Tensor]  # from standard normal noise to a weight of the same shape


def matrix(gain: float) -> Draw:
    return lambda noise: gain / math.sqrt(noise.shape[-1]) * noise


def around(mean: float) -> Draw:
    return lambda noise: mean * (1 + 0.25 * noise)


def spread(deviation: float) -> Draw:
    return lambda noise: deviation * noise


def ladder(low: float, high: float) -> Draw:
    return lambda noise: torch.linspace(low, high, len(noise))[torch.randperm(len(noise))] + 0.2 * noise


@dataclass(frozen=True)
class Family:
    model_class: str
    # From the options of a text model to those of `model_class`.
    configure: Callable[[Json], Json] = dict
    converter_flags: tuple[str, ...] = ()
    # A pattern for the names of the norms that multiply by 1 + weight.
    offset_norms: str = "^$"


def with_vision(text: Json) -> Json:
    """Add the smallest vision tower, which the converter drops."""
    width, is_tied = text["hidden_size"], text["tie_word_embeddings"]
    tower = dict(depth=1, hidden_size=32, num_heads=2, intermediate_size=32, out_hidden_size=width)
    return dict(text_config=text, vision_config=tower, tie_word_embeddings=is_tied)


# A tensor takes the first whose pattern is found in its name. They are scaled so that attention scores and
# logits have a standard deviation of about 2.
DRAWS = {
    "A_log$": ladder(-3.5, 0.5),  # From heads that remember past a chunk to heads that soon forget.
    "dt_bias$": ladder(-2, 0.5),
    "bias$": spread(0.5),
    r"[qk]_(layer)?norm\.weight$": around(1.35),
    r"[nN]orm\w*\.weight$": around(1.0),
    "embed_tokens|lm_head": matrix(1.95),
    "[qk]_proj": matrix(1.35),
    r"mlp\.gate\.": matrix(1.5),
    "o_proj": matrix(0.7),
    "": matrix(1.0),
}
UNTIED_DRAWS = {"embed_tokens": spread(0.5)}

QWEN35 = Family(
    "Qwen3_5ForCausalLM", converter_flags=("--no-mtp",), offset_norms=r"^(?!.*linear_attn).*norm\.weight$"
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM"),
    "qwen3": Family("Qwen3ForCausalLM"),
    "qwen3moe": Family("Qwen3MoeForCausalLM"),
    "qwen35": QWEN35,
    "qwen35-fused": QWEN35,
    "qwen35moe": replace(QWEN35, model_class="Qwen3_5MoeForCausalLM"),
    "glm4": Family("Glm4vForConditionalGeneration", configure=with_vision),
}
