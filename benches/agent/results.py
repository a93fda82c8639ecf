"""The results of replay.py, as a table, JSON and a plot."""

import io
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from agent.endpoint import Answer
from agent.squeeze import Taken

VERSION = 1
PHASES = ("before", "during", "after")
COLOURS = ("#c8501e", "#4a6f95", "#5b8c51", "#8a5fa0")

Figures = dict[str, float | None]


def middle(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(count or 0 for count in counts)


def rate(spans: Sequence[tuple[int, float]]) -> float | None:
    seconds = sum(seconds for _, seconds in spans)
    return sum(tokens for tokens, _ in spans) / seconds if seconds > 0 else None


@dataclass(frozen=True)
class Turn:
    """One request of one replay."""

    answer: Answer
    cap: int
    seen: int
    """The prompt of the earlier request that this one continues, in tokens."""
    phase: str | None

    def recomputed(self) -> int | None:
        return None if self.answer.reused is None else self.answer.prompt_tokens - self.answer.reused

    def reread(self) -> int | None:
        return None if self.answer.reused is None else max(0, self.seen - self.answer.reused)


def figures(turns: Sequence[Turn]) -> Figures:
    """Sums, and rates as tokens over time, so that a long request weighs more."""
    prompts, decodes = [], []
    for turn in turns:
        answer = turn.answer
        if answer.prompt_seconds is not None:
            if (recomputed := turn.recomputed()) is not None:
                prompts.append((recomputed, answer.prompt_seconds))
            if answer.written > 1:
                decodes.append((answer.written - 1, answer.seconds - answer.prompt_seconds))
    return {
        "seconds": sum(turn.answer.seconds for turn in turns),
        "written": sum(turn.answer.written for turn in turns),
        "prompt_tokens": sum(turn.answer.prompt_tokens for turn in turns),
        "reused": total([turn.answer.reused for turn in turns]),
        "recomputed": total([turn.recomputed() for turn in turns]),
        "reread": total([turn.reread() for turn in turns]),
        "prompt_rate": rate(prompts),
        "decode_rate": rate(decodes),
    }


@dataclass(frozen=True)
class Round:
    turns: list[Turn]
    taken: Taken | None


@dataclass
class Result:
    """One recording on one endpoint."""

    recording: str
    endpoint: str
    rounds: list[Round] = field(default_factory=list)
    failure: str | None = None

    def medians(self, select: Callable[[list[Turn]], list[Turn]]) -> Figures:
        """Over the rounds. Empty if no request is selected."""
        each = [figures(turns) for done in self.rounds if (turns := select(done.turns))]
        return {name: middle(one[name] for one in each) for name in each[0]} if each else {}

    def phases(self) -> dict[str, Figures]:
        def of(phase: str) -> Figures:
            return self.medians(lambda turns: [turn for turn in turns if turn.phase == phase])

        return {"all": self.medians(list)} | {phase: found for phase in PHASES if (found := of(phase))}

    def requests(self) -> list[Figures]:
        def of(index: int) -> Figures:
            return self.medians(lambda turns: [turns[index]])

        return [of(index) for done in self.rounds[:1] for index in range(len(done.turns))]


def table(results: Sequence[Result]) -> str:
    columns = {
        "seconds": ("Seconds", 1),
        "written": ("Written", 0),
        "reused": ("Reused", 0),
        "recomputed": ("Recomputed", 0),
        "reread": ("Reread", 0),
        "prompt_rate": ("Prompt", 0),
        "decode_rate": ("Decode", 1),
    }
    lines = [["Recording", "Endpoint", "Requests", *(title for title, _ in columns.values())]]
    lines.append(["---"] * 3 + ["--:"] * len(columns))
    for result in results:
        names = [
            name.replace("|", "\\|").replace("<", "&lt;") for name in [result.recording, result.endpoint]
        ]
        for phase, found in result.phases().items():
            cells = [
                "" if found.get(name) is None else f"{found[name]:,.{digits}f}"
                for name, (_, digits) in columns.items()
            ]
            lines.append([*names, "all (failed)" if result.failure and phase == "all" else phase, *cells])
    legend = "Medians over the finished rounds. Prompt and Decode are tokens a second, and the rest tokens."
    return "\n".join([*("| " + " | ".join(line) + " |" for line in lines), "", legend])


def as_json(setup: dict[str, Any], results: Sequence[Result]) -> bytes:
    def request(turn: Turn) -> dict[str, Any]:
        return {"phase": turn.phase, "cap": turn.cap} | asdict(turn.answer) | figures([turn])

    def stored(result: Result) -> dict[str, Any]:
        rounds = [
            {"taken": done.taken and asdict(done.taken), "requests": list(map(request, done.turns))}
            for done in result.rounds
        ]
        return vars(result) | {"medians": result.phases(), "rounds": rounds}

    whole = {"version": VERSION, "setup": setup, "results": list(map(stored, results))}
    return json.dumps(whole, indent=1).encode() + b"\n"


def draw(axes: Axes, result: Result, name: str, **style: Any) -> None:
    values = [request[name] for request in result.requests()]
    heights = [float("nan") if value is None else value for value in values]
    axes.plot(range(1, len(values) + 1), heights, **style)


def plot(title: str, results: Sequence[Result]) -> bytes:
    """A line of panels for each recording, with a point for each request."""
    panels = {
        "recomputed": "Tokens recomputed (dotted: whole prompt)",
        "seconds": "Seconds",
        "prompt_rate": "Prompt, tokens a second",
        "decode_rate": "Decode, tokens a second",
    }
    results = [result for result in results if result.rounds]
    recordings = list(dict.fromkeys(result.recording for result in results))
    endpoints = list(dict.fromkeys(result.endpoint for result in results))
    figure = Figure(figsize=(14, 1 + 2.8 * len(recordings)), layout="constrained")
    grid = figure.subplots(len(recordings), len(panels), squeeze=False)
    lines = {}
    for result in results:
        place, row = endpoints.index(result.endpoint), grid[recordings.index(result.recording)]
        # Hollow markers of different shapes, since two endpoints often recompute just the same.
        style = {"color": COLOURS[place % len(COLOURS)], "fillstyle": "none", "linewidth": 1.2}
        draw(row[0], result, "prompt_tokens", linestyle=":", **style)
        for name, axes in zip(panels, row, strict=True):
            draw(axes, result, name, marker="os^D"[place % 4], markersize=5, **style)
        lines[result.endpoint] = row[0].lines[-1]
    for recording, row in zip(recordings, grid, strict=True):
        turns = next(result for result in results if result.recording == recording).rounds[0].turns
        during = [number for number, turn in enumerate(turns, 1) if turn.phase == "during"]
        row[0].set_ylabel(recording, weight="bold", parse_math=False)
        for label, axes in zip(panels.values(), row, strict=True):
            if during:
                axes.axvspan(during[0] - 0.5, during[-1] + 0.5, color="0.92", zorder=0)
            axes.set_title(label, loc="left", size=10)
            axes.set(xlabel="request", xlim=(0.5, len(turns) + 0.5), ylim=(0, axes.get_ylim()[1] * 1.05))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(title, size=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
