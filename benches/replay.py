#!/usr/bin/env python3
"""Replay an agent's recorded requests to OpenAI endpoints, and write results.json and results.png.

  replay.py work.jsonl -e phobos=http://127.0.0.1:8080/v1 -e llama.cpp=http://127.0.0.1:8081/v1
  replay.py work.jsonl -e phobos=http://127.0.0.1:8080/v1 --squeeze 2GiB --during 5-9

`phobos serve --record FILE` makes a recording, and make_recordings.py writes three. It needs matplotlib.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import sys
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from agent import results
from agent.endpoint import Endpoint
from agent.recording import Recording, predecessors
from agent.results import Result, Round, Turn
from agent.squeeze import Squeeze
from engines import Failure
from report import write

UNITS = {"": 1, "b": 1, "mb": 10**6, "gb": 10**9, "mib": 2**20, "gib": 2**30}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def fresh_mark() -> str:
    """Digits, which make as many tokens whichever they are."""
    return f"{secrets.randbelow(10**9):09}. "


def window(args: argparse.Namespace, recording: Recording) -> range | None:
    """The numbers, from 1, of the requests that count as during the squeeze."""
    count = len(recording.requests)
    if args.during and args.during[-1] > count:
        raise Failure(f"--during ends at {args.during[-1]}, and {recording.name} has {count} requests")
    return args.during or (range(count // 3 + 1, count - count // 3 + 1) if args.squeeze else None)


def replay(args: argparse.Namespace, recording: Recording, endpoint: Endpoint) -> Round:
    mark, during, taken = fresh_mark(), window(args, recording), None
    requests = zip(recording.requests, predecessors(recording.requests), strict=True)
    turns: list[Turn] = []
    squeeze = args.squeeze and Squeeze(args.phobos, args.card, args.squeeze, args.leave)
    with squeeze.prepare() if squeeze else nullcontext() as rival:
        for number, (request, predecessor) in enumerate(requests, 1):
            if rival and during and number == during.start:
                taken = rival.take()
                if taken.bytes < args.squeeze:
                    note(f"the squeeze got only {taken.bytes >> 20:,} of {args.squeeze >> 20:,} MiB")
            if rival and during and number == during.stop:
                rival.release()
            try:
                answer = endpoint.ask(request.path, request.replayed(mark) | args.set)
            except Failure as failure:
                raise Failure(f"request {number}: {failure}") from failure
            seen = 0 if predecessor is None else turns[predecessor].answer.prompt_tokens
            phase = results.PHASES[(number >= during.start) + (number >= during.stop)] if during else None
            turns.append(Turn(answer, request.cap(), seen, phase))
    if untimed := sum(turn.answer.prompt_seconds is None for turn in turns):
        note(f"{untimed} of {len(turns)} answers hid when their first token came, and count in no rate")
    if any(turn.answer.reused is None for turn in turns):
        note(f"{endpoint.name} does not report cached tokens, so its reuse and prompt rate are unknown")
    return Round(turns, taken)


def take_turns(args: argparse.Namespace, recording: Recording, endpoints: list[Endpoint]) -> list[Result]:
    """Who starts alternates, since a card slows as it warms. An endpoint that fails stops no other."""
    entrants = [(endpoint, Result(recording.name, endpoint.name)) for endpoint in endpoints]
    for number in range(args.rounds):
        for endpoint, result in entrants[:: -1 if number % 2 else 1]:
            if result.failure:
                continue
            note(f"{recording.name}: round {number + 1} of {args.rounds} on {endpoint.name}")
            try:
                if number == 0 and not args.no_warm_up:
                    first = recording.requests[0]
                    endpoint.ask(first.path, first.replayed(fresh_mark()) | args.set)
                result.rounds.append(replay(args, recording, endpoint))
            except Failure as failure:
                result.failure = str(failure)
                note(f"{recording.name} on {endpoint.name}: {failure}")
    return [result for _, result in entrants]


def parse_arguments() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    def size(text: str) -> int:
        found = re.fullmatch(rf"(\d+(?:\.\d+)?) ?({'|'.join(UNITS)})", text.lower())
        if not found:
            raise ValueError(text)
        return int(float(found[1]) * UNITS[found[2]])

    def span(text: str) -> range:
        first, last = map(count, text.split("-"))
        if last < first:
            raise ValueError(text)
        return range(first, last + 1)

    def pair(text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name, value

    def setting(text: str) -> tuple[str, Any]:
        name, value = pair(text)
        return name, json.loads(value)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    pairs: dict[str, Any] = {"type": pair, "action": "append", "default": []}
    add("recordings", type=Path, nargs="+", metavar="RECORDING")
    add("-e", "--endpoint", **pairs, required=True, metavar="NAME=URL", help="several take turns")
    add("--model", **pairs, metavar="NAME=ID", help="an endpoint's model (the one that it lists)")
    add("--key", **pairs, metavar="NAME=VARIABLE", help="the variable that holds an endpoint's API key")
    add("--set", type=setting, action="append", default=[], metavar="FIELD=JSON", help="for every request")
    add("--rounds", type=count, default=3, metavar="N", help="(%(default)d)")
    add("--first", type=count, metavar="N", help="replay only the first N requests")
    add("--no-warm-up", action="store_true", help="do not send the first request once more, untimed")
    add("-o", "--output", type=Path, default=Path("target/replay"), metavar="DIR", help="(%(default)s)")
    add("--squeeze", type=size, metavar="SIZE", help="take this much of the card, such as 2GiB")
    add("--during", type=span, metavar="FROM-TO", help="the requests squeezed, from 1 (the middle third)")
    add("--leave", type=size, metavar="SIZE", help="first fill the card until only this much is free")
    add("--card", type=int, default=0, metavar="N", help="(%(default)d)")
    add("--phobos", default="target/release/phobos", help="the binary that squeezes (%(default)s)")
    args = parser.parse_args()

    args.set = dict(args.set)
    names = [name for name, _ in args.endpoint]
    if len(set(names)) < len(names) or len({path.stem for path in args.recordings}) < len(args.recordings):
        parser.error("results go by name, and two endpoints or recordings have the same")
    for _, url in args.endpoint:
        if not re.fullmatch(r"https?://[^/@\s]+(/[^?#\s]*)?", url):
            parser.error("an endpoint's URL is http[s]://HOST[:PORT][/PATH], with no password or query")
    for name, _ in args.model + args.key:
        if name not in names:
            parser.error(f"there is no endpoint {name}")
    for name, variable in args.key:
        if not re.fullmatch(r"[!-~]+", os.environ.get(variable, "").strip()):
            parser.error(f"--key {name}= names no environment variable that holds a key")
    if args.leave is not None and not args.squeeze:
        parser.error("--leave needs --squeeze")
    if args.squeeze:
        args.phobos = Path(shutil.which(args.phobos) or parser.error(f"there is no program {args.phobos}"))
        args.phobos = args.phobos.absolute()
    return args


def benchmark(args: argparse.Namespace) -> bool:
    recordings = []
    for path in args.recordings:
        recording = Recording.read(path)
        if recording.is_cut:
            note(f"{path}: the last line is cut off, and left out")
        recordings.append(replace(recording, requests=recording.requests[: args.first]))
        window(args, recordings[-1])
    keys = {name: os.environ[variable].strip() for name, variable in args.key}
    endpoints = [
        Endpoint(name, url, dict(args.model).get(name), keys.get(name)) for name, url in args.endpoint
    ]
    endpoints = [replace(endpoint, model=endpoint.model or endpoint.only_model()) for endpoint in endpoints]
    setup = {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "endpoints": {
            endpoint.name: {"url": endpoint.url, "model": endpoint.model} for endpoint in endpoints
        },
        "set": args.set,
        "squeeze_bytes": args.squeeze,
        "leave_bytes": args.leave,
    }

    args.output.mkdir(parents=True, exist_ok=True)
    done: list[Result] = []
    for recording in recordings:
        done += take_turns(args, recording, endpoints)
        write(args.output / "results.json", results.as_json(setup, done))
    print(results.table(done), flush=True)
    if any(result.rounds for result in done):
        title = f"Medians of {args.rounds} rounds" if args.rounds > 1 else "One round"
        title += f"; shaded, a squeeze of {args.squeeze >> 20:,} MiB" if args.squeeze else "; no squeeze"
        write(args.output / "results.png", results.plot(title, done))
    else:
        (args.output / "results.png").unlink(missing_ok=True)
    return not any(result.failure for result in done)


def main() -> None:
    try:
        sys.exit(0 if benchmark(parse_arguments()) else 1)
    except (Failure, OSError) as failure:
        sys.exit(f"replay: {failure}")


if __name__ == "__main__":
    main()
