"""The programs that compare.py runs: the two engines, and nvidia-smi."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

SEQUENCE_DEPTH = 512
"""The prompt that each of several sequences has read."""
MICRO_BATCHES = (512, 2048, 4096)
"""llama.cpp reads a long prompt with each of these, and the fastest counts."""
IDLE_PERCENT = 5
IDLE_WAIT_SECONDS = 15


class Failure(Exception):
    """A measurement cannot be made."""


def run(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Failure(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode != 0:
        said = (done.stderr or done.stdout).strip()[-1000:]
        raise Failure(f"`{' '.join(words)}` exited with {done.returncode}:\n{said}")
    return done.stdout


def listed(values: Sequence[object]) -> str:
    return ",".join(map(str, values))


@dataclass(frozen=True)
class Test:
    """One of `prompt` and `generated` is 0."""

    prompt: int
    generated: int
    sequences: int = 1
    depth: int = 0

    @staticmethod
    def named(name: str) -> "Test":
        """Reads a name as `phobos bench --tests` does: pp512, tg128, tg128@16384 or tg128x4."""
        found = re.fullmatch(r"(?:pp([1-9]\d*)|tg([1-9]\d*)(?:x([1-9]\d*))?)(?:@(\d+))?", name.lower())
        if not found:
            raise ValueError(name)
        sequences = int(found[3] or 1)
        return Test(
            int(found[1] or 0), int(found[2] or 0), sequences, int(found[4] or usual_depth(sequences))
        )

    def __str__(self) -> str:
        return (
            (f"pp{self.prompt}" if self.prompt else f"tg{self.generated}")
            + (f"x{self.sequences}" if self.sequences > 1 else "")
            + (f"@{self.depth}" if self.depth != usual_depth(self.sequences) else "")
        )

    def is_plain_decode(self) -> bool:
        """Whether the weights are nearly all that it reads, so that their roofline applies."""
        return (self.prompt, self.sequences, self.depth) == (0, 1, 0)


def usual_depth(sequences: int) -> int:
    return SEQUENCE_DEPTH if sequences > 1 else 0


Rates = dict[Test, list[float]]


def test_of(row: Any) -> Test:
    return Test(row["n_prompt"], row["n_gen"], row.get("n_seqs", 1), row["n_depth"])


class Card:
    def __init__(self, name: str) -> None:
        """Hides all other cards from both engines, since llama.cpp would spread a model over them."""
        self.id = name
        self.id = os.environ["CUDA_VISIBLE_DEVICES"] = self.query("uuid")

    def query(self, field: str) -> str:
        return run("nvidia-smi", "-i", self.id, f"--query-gpu={field}", "--format=csv,noheader").strip()

    def describe(self) -> dict[str, str]:
        fields = {"device": "name", "driver": "driver_version", "power_limit": "power.limit"}
        return {name: self.query(field) for name, field in fields.items()}

    def wait_until_idle(self) -> None:
        """The reading lags by up to a second, so our own last run shows in it at first."""
        deadline = time.monotonic() + IDLE_WAIT_SECONDS
        while True:
            load = self.query("utilization.gpu").removesuffix(" %")
            if not load.isdigit():
                raise Failure(f"cannot tell whether the card is idle: its utilisation reads {load}")
            if int(load) <= IDLE_PERCENT:
                return
            if time.monotonic() > deadline:
                raise Failure(f"the card is not idle: something else keeps it {load}% busy")
            time.sleep(0.1)


@dataclass(frozen=True)
class Phobos:
    program: Path
    device: str
    threads: list[str]

    def version(self) -> str:
        return run(self.program, "--version").strip()

    def inspect(self, model: Path) -> tuple[str, int]:
        """The model's architecture, and the weight bytes that one token reads."""
        text = run(self.program, "inspect", model.absolute())
        architecture = re.search(r'^ +general\.architecture +"(.*)"', text, re.MULTILINE)
        read = re.search(r"^One token reads ([\d,]+) bytes", text, re.MULTILINE)
        if not architecture or not read:
            raise Failure(text.strip().splitlines()[-1])
        return architecture[1], int(read[1].replace(",", ""))

    def read_bandwidth(self) -> float:
        """In GB a second."""
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "read.json")
            run(
                self.program,
                "kbench",
                "--device",
                self.device,
                "--only",
                "read",
                "--no-tune",
                "--json",
                result,
            )
            return float(json.loads(result.read_bytes())[0]["rate"])

    def measure(self, model: Path, tests: Sequence[Test], repetitions: int) -> Rates:
        flags = ["--device", self.device, *self.threads, "--tests", listed(tests), "-r", repetitions]
        rows = json.loads(run(self.program, "bench", "-m", model.absolute(), *flags, "-o", "json"))
        return {test_of(row): row["samples_ts"] for row in rows}


class LlamaBench:
    def __init__(self, program: Path, on_card: bool, threads: list[str]) -> None:
        self.program, self.on_card = program, on_card
        self.flags = ["-ngl", "999" if on_card else "0", "-fa", "1", *threads]
        self.version = "unknown"

    def measure(self, model: Path, tests: Sequence[Test], repetitions: int) -> Rates:
        """llama-bench runs every combination of its flags, so unlike tests need a process of their own."""
        rates: Rates = {}
        groups: dict[tuple[int, bool], list[Test]] = {}
        for test in tests:
            if test.sequences > 1:
                rates[test] = self.measure_together(model, test, repetitions)
            else:
                groups.setdefault((test.depth, test.prompt > MICRO_BATCHES[0]), []).append(test)
        for (depth, is_long), group in groups.items():
            lengths = [
                "-p",
                listed([test.prompt for test in group]),
                "-n",
                listed([test.generated for test in group]),
            ]
            batches = ["-b", MICRO_BATCHES[-1], "-ub", listed(MICRO_BATCHES)] if is_long else []
            flags = [*self.flags, *lengths, *batches, "-d", depth, "-r", repetitions, "-o", "json"]
            rows = json.loads(run(self.program, "-m", model.absolute(), *flags))
            if self.on_card and not rows[0]["gpu_info"]:
                raise Failure(f"{self.program} does not use the card: its backends are {rows[0]['backends']}")
            self.version = (
                f"{rows[0]['build_commit']} (build {rows[0]['build_number']}, {rows[0]['backends']})"
            )
            for test in group:
                rates[test] = max((row["samples_ts"] for row in rows if test_of(row) == test), key=median)
        return rates

    def measure_together(self, model: Path, test: Test, repetitions: int) -> list[float]:
        """By the llama-batched-bench beside llama-bench. The first run is the warm-up."""
        program = self.program.with_name(self.program.name.replace("llama-bench", "llama-batched-bench"))
        context = test.sequences * (test.depth + test.generated)
        runs = [
            "-npp",
            test.depth,
            "-ntg",
            test.generated,
            "-npl",
            listed([test.sequences] * (repetitions + 1)),
        ]
        text = run(
            program, "-m", model.absolute(), *self.flags, "-c", context, *runs, "--output-format", "jsonl"
        )
        rates = [json.loads(line)["speed_tg"] for line in text.splitlines() if line.startswith("{")][1:]
        if not rates:
            raise Failure(f"{program} printed no rate for {test}")
        return rates
