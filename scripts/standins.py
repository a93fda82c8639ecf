#!/usr/bin/env python3
"""Check a device on every stand-in: a file with a real model's shapes and formats, and random weights.

Cut to four layers, each must pass gate.py's `oracle`, and fail it with one expert dropped. Whole, each must
give finite logits. The files are deleted as it goes. Exits with 1 if any check fails.

  standins.py --phobos target/release/phobos WRITER
  standins.py --part cut WRITER bonsai2-27b/PTQ1_0 qwen3
"""

import argparse
import mmap
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gate import Check, Failure, Model

CUT_LAYERS = 4
FIT_IN_7_GIB = ["qwen38-27b/UD-IQ1_M", "bonsai2-27b/PTQ1_0"]


@dataclass(frozen=True)
class StandIn:
    name: str
    mix: str
    size: int

    def __str__(self) -> str:
        return f"{self.name}/{self.mix}"


class Room:
    """Bytes that jobs share, on the disk and on the card alike. A job larger than all of it runs alone."""

    def __init__(self, size: float) -> None:
        self.size, self.used, self.changed = size, 0, threading.Condition()

    @contextmanager
    def take(self, size: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: self.used == 0 or self.used + size <= self.size)
            self.used += size
        try:
            yield
        finally:
            with self.changed:
                self.used -= size
                self.changed.notify_all()


def write(args: argparse.Namespace, *arguments: str | Path) -> str:
    return subprocess.check_output([sys.executable, args.writer, *arguments], encoding="utf-8")


@contextmanager
def written(standin: StandIn, args: argparse.Namespace, *flags: str) -> Iterator[Model]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write(args, standin.name, path, "--mix", standin.mix, *flags)
        yield Model(args.phobos, str(path), [])


def drop_an_expert(path: str) -> None:
    """Lowers `expert_used_count` in place, so that each token loses the expert that matters least to it."""
    key = b".expert_used_count" + struct.pack("<I", 4)  # the tag of a u32
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        data[data.find(key) + len(key)] -= 1


def cut(standin: StandIn, args: argparse.Namespace) -> Iterator[Check]:
    with written(standin, args, "--layers", str(CUT_LAYERS)) as model:
        expected = model.oracle(model.random_tokens(args.tokens, seed=1))
        for route, batch in [("one batch", None), ("token by token", 1)]:
            yield expected.check(route, model.score(expected.tokens, args.device, batch))
        if expected.margins is not None:
            drop_an_expert(model.path)
            passed, line = expected.check("less one expert", model.score(expected.tokens, args.device, None))
            yield not passed, f"{line}; this one must be out of bounds"


def whole(standin: StandIn, args: argparse.Namespace) -> Iterator[Check]:
    with written(standin, args) as model:
        # One pass of a prompt, and one of decode.
        logits = model.score(model.random_tokens(33, seed=1), args.device, batch=32)
        yield bool(np.isfinite(logits).all() and logits.std() > 0), f"logits of deviation {logits.std():.2f}"
        if str(standin) in FIT_IN_7_GIB:
            run = ["--vram", "7GiB", "--no-offload", "-p", "0", "-d", "2040", "-n", "8", "-r", "1"]
            model.command("bench", "-m", model.path, "--device", args.device, *run)
            yield True, "2,048 tokens within 7 GiB"


PARTS: dict[str, Callable[[StandIn, argparse.Namespace], Iterator[Check]]] = {"cut": cut, "whole": whole}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("writer", type=Path, help="synth_gguf.py, which writes the stand-ins")
    parser.add_argument("only", nargs="*", default=[""], help="beginnings of NAME/MIX (default: all)")
    parser.add_argument("--phobos", type=Path, default=Path("target/release/phobos"), help="the binary")
    parser.add_argument("--device", default="cuda", help="the device under test (%(default)s)")
    parser.add_argument("--part", choices=PARTS, help="make only this part of the checks")
    parser.add_argument("--tokens", type=int, default=80, help="compared with the CPU (%(default)d)")
    parser.add_argument("--jobs", type=int, default=6, help="stand-ins at a time (%(default)d)")
    parser.add_argument("--room", type=float, default=48, help="GB of them at a time (%(default)g)")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    rows = [line.split() for line in write(args, "--list").splitlines()[1:]]
    standins = [StandIn(name, mix, int(size.replace(",", ""))) for name, mix, _, size, *_ in rows]
    standins = [each for each in standins if str(each).startswith(tuple(args.only))]
    room, start, results = Room(args.room * 1e9), time.monotonic(), []

    def report(job: str, passed: bool, line: str) -> None:
        results.append(passed)
        verdict = "ok    " if passed else "FAILED"
        print(f"{verdict} {time.monotonic() - start:4.0f} s  {job}: {line}\n", end="", flush=True)

    def run(standin: StandIn) -> None:
        for part in [args.part] if args.part else PARTS:
            # Four layers with the embedding and the head are under a third of any large model.
            with room.take(standin.size if part == "whole" else standin.size // 3):
                try:
                    for passed, line in PARTS[part](standin, args):
                        report(f"{standin}, {part}", passed, line)
                except (Failure, subprocess.CalledProcessError) as failure:
                    report(f"{standin}, {part}", False, str(failure))

    with ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(run, sorted(standins, key=lambda standin: -standin.size)))
    print(f"standins: {sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
