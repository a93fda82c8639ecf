#!/usr/bin/env python3
"""Draw the README's plot, docs/images/headline.svg, from the first table of docs/benchmarks.md."""

import io
import re
from itertools import takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from report import ENGINES, write

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {"tg128": "Decode", "pp512": "Prompt of 512 tokens"}


def headline_rows() -> list[dict[str, str]]:
    lines = (DOCS / "benchmarks.md").read_text("utf-8").splitlines()
    header, *rows = (line.strip("| ").split(" | ") for line in lines if line.startswith("| "))
    headline = takewhile(lambda row: not row[0].startswith("Geometric mean"), rows)
    return [dict(zip(header, row, strict=True)) for row in headline]


def main() -> None:
    rows = headline_rows()
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (test, title) in zip(panels, PANELS.items(), strict=True):
        rates, ratios = zip(*(re.findall(r"[\d,.]+", row[test]) for row in rows), strict=True)
        bars = axes.barh([row["Model"] for row in rows], list(map(float, ratios)), color=ENGINES["phobos"][1])
        axes.bar_label(bars, [f"{rate} tok/s" for rate in rates], padding=3, fontsize=8)
        axes.axvline(1, color=ENGINES["llama_cpp"][1])
        axes.set_title(f"{title}, in times llama.cpp", loc="left", size=10)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.3, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    image = io.BytesIO()
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "phobos", "svg.fonttype": "none"}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    write(DOCS / "images/headline.svg", image.getvalue())


if __name__ == "__main__":
    main()
