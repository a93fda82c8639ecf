"""Choose tokens that keep a model clear of ties, and measure whether each of its parts matters."""

from collections.abc import Callable
from typing import Any

import torch
from tiny import Tiny
from torch.overrides import TorchFunctionMode

MIN_MARGIN = 0.15  # the last chosen expert's logit minus the best rejected one's


class Choices(TorchFunctionMode):  # type: ignore[misc]
    """Records the scores and the count of each top-k, which is how experts are chosen."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, torch.Tensor.topk) and result.indices.shape[-1] < args[0].shape[-1]:
            self.seen.append((args[0].flatten(end_dim=-2).clone(), result.indices.shape[-1]))
        return result


class HalfOperands(TorchFunctionMode):  # type: ignore[misc]
    """Rounds the operands of every matrix product to F16, as a GPU engine does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.nn.functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__):
            args = (args[0].half().float(), args[1].half().float(), *args[2:])
        return func(*args, **(kwargs or {}))


def margins(scores: torch.Tensor, count: int) -> torch.Tensor:
    """At each position, how far the last chosen score is above the best rejected one."""
    is_softmax = torch.allclose(scores.sum(-1), torch.tensor(1.0))
    ranked = (scores.log() if is_softmax else scores).sort(descending=True).values
    return ranked[:, count - 1] - ranked[:, count]


def choose_tokens(tiny: Tiny, count: int) -> torch.Tensor:
    """Draw ordinary ids, redrawing any that brings a choice close to a tie."""
    limit = min(tiny.tokenizer.added_tokens_decoder)
    tokens = torch.randint(limit, (count,))
    while True:
        with Choices() as choices:
            tiny.logits(tokens)
        close = [int(at) for seen in choices.seen for at in (margins(*seen) < MIN_MARGIN).nonzero()]
        if not close:
            break
        tokens[min(close)] = torch.randint(limit, (1,))
    for scores, chosen in choices.seen:
        used = scores.topk(chosen).indices.unique()
        assert len(used) == scores.shape[-1], "an expert is never used; try another seed"
    return tokens


def rounding_error(tiny: Tiny, tokens: torch.Tensor) -> float:
    """The relative L2 error at the worst position when products take F16 operands."""
    exact = tiny.logits(tokens)
    with HalfOperands():
        rounded = tiny.logits(tokens)
    return float(((rounded - exact).norm(dim=-1) / exact.norm(dim=-1)).max())


def tensor_changes(tiny: Tiny, tokens: torch.Tensor) -> dict[str, float]:
    """The relative L2 change of the logits when each tensor's elements are shifted by one place."""
    before, changes = tiny.logits(tokens), {}
    for key, weight in tiny.weights().items():
        original = weight.clone()
        weight.copy_(weight.roll(1))
        changes[key] = float((tiny.logits(tokens) - before).norm() / before.norm())
        weight.copy_(original)
    return changes
