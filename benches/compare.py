#!/usr/bin/env python3
"""Race Phobos against llama.cpp, and write results.csv, results.json and results.png.

  compare.py model.gguf --llama-bench ~/llama.cpp/build/bin/llama-bench
  compare.py --table *.gguf

The engines take turns in rounds, on an idle card. Without --llama-bench, llama.cpp's rates are the recorded
ones of baseline.json, which hold only on a card whose memory is as fast. It needs matplotlib.
"""

import argparse
import json
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import report
from engines import Card, Failure, LlamaBench, Phobos, Rates, Test
from report import Rate, Result, Row

SWEEP = "tg32,tg64,tg128,tg256,tg512,tg1024,tg2048,pp128,pp512,pp4096"
TABLE = "tg128,pp128,pp512,pp4096,tg128@16384,tg128x4,tg128x32"
BASELINE = json.loads(Path(__file__).with_name("baseline.json").read_bytes())
BANDWIDTH_TOLERANCE = 0.07
SIZE_TOLERANCE = 0.005
"""A file is a recorded model if it has its architecture, and a token reads as many bytes to within this."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def recorded_model(architecture: str, bytes_per_token: int) -> Any:
    for entry in BASELINE["models"]:
        sizes = entry["bytes_per_token"].values() if entry["architecture"] == architecture else []
        if any(abs(bytes_per_token / size - 1) < SIZE_TOLERANCE for size in sizes):
            return entry
    return None


@dataclass(frozen=True)
class Race:
    args: argparse.Namespace
    card: Card | None
    phobos: Phobos
    llama_bench: LlamaBench | None
    bandwidth: float | None
    """What rooflines are reckoned from, in GB a second."""
    uses_baseline: bool
    setup: dict[str, Any]

    @staticmethod
    def prepare(args: argparse.Namespace) -> "Race":
        card = None if args.cpu else Card(args.gpu)
        threads = ["-t", str(args.threads)] if args.threads else []
        phobos = Phobos(args.phobos, "cuda" if card else "cpu", threads)
        llama_bench = LlamaBench(args.llama_bench, card is not None, threads) if args.llama_bench else None
        setup: dict[str, Any] = card.describe() if card else {"device": f"CPU ({platform.machine()})"}
        variables = sorted(item for item in os.environ.items() if item[0].startswith("PHOBOS_"))
        setup |= {
            "phobos": phobos.version(),
            "variables": " ".join(f"{name}={value}" for name, value in variables),
            "threads": args.threads,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        }
        if card is None:
            return Race(args, card, phobos, llama_bench, None, False, setup)

        card.wait_until_idle()
        setup["read_gb_per_s"] = bandwidth = phobos.read_bandwidth()
        note(f"{setup['device']} reads {bandwidth:,.0f} GB/s")
        recorded = BASELINE["read_gb_per_s"]
        uses_baseline = not llama_bench and abs(bandwidth / recorded - 1) <= BANDWIDTH_TOLERANCE
        if uses_baseline:
            note(f"llama.cpp's rates are recorded ones, from an {BASELINE['device']} at {recorded:,} GB/s")
            bandwidth = recorded
        elif not llama_bench:
            note(f"that is over {BANDWIDTH_TOLERANCE:.0%} from the recorded card's {recorded:,} GB/s")
            note("so Phobos runs alone: give --llama-bench to compare")
        setup["roofline_gb_per_s"] = bandwidth
        return Race(args, card, phobos, llama_bench, bandwidth, uses_baseline, setup)

    def take_turns(self, model: Path, tests: list[Test]) -> list[list[Rates]]:
        """Each engine's rounds, Phobos's first. Who starts alternates, since a card slows as it warms."""
        engines: list[Phobos | LlamaBench] = [self.phobos, *([self.llama_bench] if self.llama_bench else [])]
        rounds: list[list[Rates]] = [[] for _ in engines]
        for number in range(self.args.rounds):
            note(f"{model.name}: round {number + 1} of {self.args.rounds}")
            for engine, done in list(zip(engines, rounds, strict=True))[:: -1 if number % 2 else 1]:
                if self.card:
                    self.card.wait_until_idle()
                done.append(engine.measure(model, tests, self.args.repetitions))
        return rounds

    def run(self, model: Path) -> Result:
        architecture, bytes_per_token = self.phobos.inspect(model)
        entry = recorded_model(architecture, bytes_per_token) if self.uses_baseline else None
        recorded = entry["rates"] if entry else {}
        tests = [test for test in self.args.tests if not (self.args.table and entry) or str(test) in recorded]
        ours, *theirs = self.take_turns(model, tests)

        def row(test: Test) -> Row:
            def rate(rounds: list[list[float]], size: int) -> Rate:
                bandwidth = self.bandwidth if test.is_plain_decode() else None
                return Rate.of(rounds, bandwidth * 1e9 / size if bandwidth else None)

            phobos, llama_cpp = rate([rates[test] for rates in ours], bytes_per_token), None
            if theirs:
                llama_cpp = rate([rates[test] for rates in theirs[0]], bytes_per_token)
            elif entry and str(test) in recorded:
                llama_cpp = rate([[recorded[str(test)]]], entry["bytes_per_token"][entry["mix"]])
            return Row(str(test), phobos, llama_cpp, phobos.median / llama_cpp.median if llama_cpp else None)

        if self.llama_bench:
            version = self.llama_bench.version
        elif entry:
            version = f"recorded, commit {BASELINE['commit']} on an {BASELINE['device']}"
        else:
            version = "not run, and not recorded for this model and device"
        name, is_headline = (f"{entry['name']} {entry['mix']}", entry["headline"]) if entry else (None, True)
        setup = self.setup | {"llama_cpp": version}
        return Result(model.name, bytes_per_token, name, is_headline, setup, list(map(row, tests)))


def parse_arguments() -> argparse.Namespace:
    def tests(names: str) -> list[Test]:
        return list(dict.fromkeys(map(Test.named, names.split(","))))

    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    def program(name: str) -> Path:
        if found := shutil.which(name):
            return Path(found).absolute()
        raise argparse.ArgumentTypeError(f"there is no program {name}")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL", help="a GGUF file")
    add("--phobos", type=program, default="target/release/phobos", help="the binary (%(default)s)")
    add("--llama-bench", type=program, help="llama.cpp's; llama-batched-bench is taken from beside it")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--tests", type=tests, default=SWEEP, metavar="TEST,..", help="(%(default)s)")
    choice.add_argument("--table", action="store_true", help=f"{TABLE}; for a recorded model, those recorded")
    add("--rounds", type=count, metavar="N", help="(5, and 1 for --table without --llama-bench)")
    add("-r", "--repetitions", type=count, default=3, metavar="N", help="timed runs in a round (%(default)d)")
    add("-o", "--output", type=Path, default=Path("target/comparison"), metavar="DIR", help="(%(default)s)")
    add("--add", action="store_true", help="keep the other models that are already in DIR/results.json")
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    add("--gpu", default=first, metavar="ID", help="the card, as nvidia-smi names it (%(default)s)")
    add("--cpu", action="store_true", help="race on the CPU instead")
    add("-t", "--threads", type=count, metavar="N", help="for both engines")
    args = parser.parse_args()
    args.tests = tests(TABLE) if args.table else args.tests
    args.rounds = args.rounds or (1 if args.table and not args.llama_bench else 5)
    if len({model.name for model in args.models}) < len(args.models):
        parser.error("results go by file name, and two models have the same")
    return args


def compare(args: argparse.Namespace) -> bool:
    """A model that fails stops no other, and each one's results are saved as soon as they are known."""
    args.output.mkdir(parents=True, exist_ok=True)
    stored = args.output / "results.json"
    results = {result.model: result for result in report.read(stored)} if args.add and stored.exists() else {}
    race, all_ran = Race.prepare(args), True
    for model in args.models:
        try:
            result = results[model.name] = race.run(model)
        except Failure as failure:
            note(f"{model}: {failure}")
            all_ran = False
            continue
        note(f"{model.name}: " + "  ".join(f"{row.test} {report.cell(row)}" for row in result.rows))
        report.write(stored, report.as_json(list(results.values())))
        report.write(stored.with_suffix(".csv"), report.as_csv(list(results.values())))
    if results:
        print(report.table(list(results.values())), flush=True)
        report.write(stored.with_suffix(".png"), report.plot(list(results.values())))
    return all_ran


def main() -> None:
    try:
        sys.exit(0 if compare(parse_arguments()) else 1)
    except (Failure, OSError) as failure:
        sys.exit(f"compare: {failure}")


if __name__ == "__main__":
    main()
