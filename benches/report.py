"""The results of compare.py, as a table, CSV, JSON and a plot."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median, stdev
from typing import Any

from engines import Failure, Test
from matplotlib.axes import Axes
from matplotlib.figure import Figure

VERSION = 1
ENGINES = {"phobos": ("Phobos", "#c8501e"), "llama_cpp": ("llama.cpp", "#4a6f95")}


@dataclass(frozen=True)
class Rate:
    """In tokens a second."""

    median: float
    mean: float
    standard_error: float | None
    share_of_roofline: float | None
    rounds: list[list[float]]

    @staticmethod
    def of(rounds: list[list[float]], roofline: float | None) -> "Rate":
        """The runs of one round share a process and a moment, so several rounds count as one sample each."""
        runs = [rate for rates in rounds for rate in rates]
        samples = [fmean(rates) for rates in rounds] if len(rounds) > 1 else runs
        error = stdev(samples) / len(samples) ** 0.5 if len(samples) > 1 else None
        return Rate(median(runs), fmean(runs), error, median(runs) / roofline if roofline else None, rounds)


@dataclass(frozen=True)
class Row:
    test: str
    phobos: Rate
    llama_cpp: Rate | None
    ratio: float | None
    """Of the medians."""


@dataclass(frozen=True)
class Result:
    """One model's rows, and all that they were measured with."""

    model: str
    bytes_per_token: int
    recorded_as: str | None
    """Its name in the recorded baseline, if llama.cpp's rates are from there."""
    is_headline: bool
    setup: dict[str, Any]
    rows: list[Row]


def read(path: Path) -> list[Result]:
    def row(fields: Any) -> Row:
        return Row(**fields | {engine: fields[engine] and Rate(**fields[engine]) for engine in ENGINES})

    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']}, not {VERSION}")
        return [Result(**fields | {"rows": list(map(row, fields["rows"]))}) for fields in stored["results"]]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Failure(f"cannot read earlier results from {path}: {error}") from error


def geometric_means(results: Sequence[Result]) -> dict[str, tuple[float, int]]:
    """By test, over the headline models: the mean ratio and their number. Two packings of one count once."""
    ratios: dict[str, dict[str, float]] = {}
    for result in results:
        for row in result.rows:
            if row.ratio and result.is_headline:
                ratios.setdefault(row.test, {}).setdefault(result.recorded_as or result.model, row.ratio)
    return {test: (geometric_mean(of.values()), len(of)) for test, of in ratios.items() if len(of) > 1}


def cell(row: Row | None) -> str:
    if row is None:
        return ""
    notes = [f"{row.ratio:.2f}x"] if row.ratio else []
    notes += [f"{row.phobos.share_of_roofline:.0%}"] if row.phobos.share_of_roofline else []
    return f"{row.phobos.median:,.0f}" + (f" ({', '.join(notes)})" if notes else "")


def table(results: Sequence[Result]) -> str:
    tests = list(dict.fromkeys(row.test for result in results for row in result.rows))
    lines = [["Model", *tests], ["---", *["--:"] * len(tests)]]
    for result in results:
        rows = {row.test: row for row in result.rows}
        name = result.model.replace("|", "\\|").replace("<", "&lt;")
        lines.append([name, *(cell(rows.get(test)) for test in tests)])
    if means := {test: f"{mean:.2f}x of {count}" for test, (mean, count) in geometric_means(results).items()}:
        lines.append(["Geometric mean", *(means.get(test, "") for test in tests)])
    legend = "Phobos's median tokens a second (the ratio to llama.cpp, the share of roofline)."
    versions = dict.fromkeys(f"llama.cpp: {result.setup['llama_cpp']}." for result in results)
    return "\n".join([*("| " + " | ".join(line) + " |" for line in lines), "", legend, *versions])


def as_csv(results: Sequence[Result]) -> bytes:
    def guarded(value: object) -> object:
        """A spreadsheet would run a file's name that starts like a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    figures = ["median", "mean", "standard_error", "share_of_roofline"]
    lines = [
        {"model": result.model, "test": row.test, "ratio": row.ratio}
        | {f"{e}_{name}": getattr(getattr(row, e), name, None) for e in ENGINES for name in figures}
        | {"bytes_per_token": result.bytes_per_token, "recorded_as": result.recorded_as}
        | result.setup
        for result in results
        for row in result.rows
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for line in lines for name in line)))
    writer.writeheader()
    writer.writerows({name: guarded(value) for name, value in line.items()} for line in lines)
    return text.getvalue().encode()


def draw(axes: Axes, rows: Sequence[Row]) -> None:
    """A pair of bars for each test, with standard errors. Each is labelled with any share of roofline."""
    for offset, (engine, (label, colour)) in zip([-0.2, 0.2], ENGINES.items(), strict=True):
        rates = {place + offset: rate for place, row in enumerate(rows) if (rate := getattr(row, engine))}
        if rates:
            means = [rate.mean for rate in rates.values()]
            errors = [rate.standard_error or 0 for rate in rates.values()]
            yerr = errors if any(errors) else None
            bars = axes.bar(list(rates), means, 0.4, yerr=yerr, label=label, color=colour, capsize=2)
            shares = [
                f"{rate.share_of_roofline:.0%}" if rate.share_of_roofline else "" for rate in rates.values()
            ]
            axes.bar_label(bars, shares, padding=2, fontsize=8)
    axes.set_xticks(
        range(len(rows)), [row.test + (f"\n{row.ratio:.2f}x" if row.ratio else "") for row in rows]
    )
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Sequence[Result]) -> bytes:
    """A line of panels for each model. Their rates differ too much in size to share one axis."""

    def kind(row: Row) -> str:
        test = Test.named(row.test)
        return "Prompt" if test.prompt else "Several sequences, in all" if test.sequences > 1 else "Decode"

    kinds = dict.fromkeys(kind(row) for result in results for row in result.rows)
    widths = [1 + max(sum(kind(row) == name for row in result.rows) for result in results) for name in kinds]
    figure = Figure(figsize=(max(9, 0.9 * sum(widths)), 1 + 2.6 * len(results)), layout="constrained")
    grid = figure.subplots(len(results), len(kinds), squeeze=False, width_ratios=widths)
    for result, panels in zip(results, grid, strict=True):
        for name, axes in zip(kinds, panels, strict=True):
            rows = [row for row in result.rows if kind(row) == name]
            axes.set_visible(bool(rows))
            axes.set_title(
                f"{result.model}\n{name}" if axes is panels[0] else name,
                loc="left",
                size=10,
                parse_math=False,
            )
            draw(axes, rows)
        panels[0].set_ylabel("tokens a second")
    entries = {
        label: bars
        for axes in figure.axes
        for bars, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=2, frameon=False)
    setups = dict.fromkeys(f"{r.setup['device']}; llama.cpp: {r.setup['llama_cpp']}" for r in results)
    title = ["Means and standard errors; percentages are shares of roofline", *setups]
    figure.suptitle("\n".join(title), size=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def as_json(results: Sequence[Result]) -> bytes:
    means = {
        test: {"ratio": mean, "models": count} for test, (mean, count) in geometric_means(results).items()
    }
    stored = {"version": VERSION, "geometric_means": means, "results": list(map(asdict, results))}
    return json.dumps(stored, indent=1).encode() + b"\n"


def write(path: Path, contents: bytes) -> None:
    unfinished = path.with_name(path.name + ".part")
    unfinished.write_bytes(contents)
    unfinished.replace(path)
