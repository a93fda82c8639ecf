#!/usr/bin/env python3
"""Measure decode through a running `phobos serve`, as `phobos bench` does without one.

  serving.py http://127.0.0.1:8080/v1 --streams 1 32

Each stream has a prompt of 512 random tokens. The prompts are first read into the server's cache, so the
timed requests only decode. The rate is the median over the rounds, of all streams together.
"""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from statistics import median
from typing import Any
from urllib.parse import SplitResult, urlsplit

PROMPT_TOKENS = 512


def usage_of(connection: HTTPConnection) -> Any:
    """Reads a streamed answer. To spare the client, only its last event is parsed."""
    with closing(connection):
        response = connection.getresponse()
        text = response.read()
    last = json.loads(text.split(b"\n\ndata: ")[-2] if response.status == 200 else text)
    if "error" in last:
        raise SystemExit(f"serving: {last['error']['message']}")
    return last["usage"]


def generate(url: SplitResult, prompts: list[list[int]], tokens: int) -> tuple[float, list[Any]]:
    """The seconds from the first request to the end of the last greedy answer, and each one's usage."""
    settings: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "stream": True}
    settings |= {"stream_options": {"include_usage": True}}
    bodies = [json.dumps({"prompt": prompt} | settings).encode() for prompt in prompts]
    connections = [HTTPConnection(url.netloc) for _ in prompts]
    for connection in connections:
        connection.connect()
    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", f"{url.path}/completions", body)
        usages = list(pool.map(usage_of, connections))
        return time.perf_counter() - start, usages


def rate(url: SplitResult, streams: int, tokens: int) -> float:
    prompts = [random.choices(range(256), k=PROMPT_TOKENS) for _ in range(streams)]
    generate(url, prompts, 1)
    seconds, usages = generate(url, prompts, tokens)
    if any(usage["prompt_tokens_details"]["cached_tokens"] < PROMPT_TOKENS - 1 for usage in usages):
        raise SystemExit(f"serving: the server did not keep {streams} prompts: raise its --sequences")
    return sum(int(usage["completion_tokens"]) for usage in usages) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", type=urlsplit, help="up to and including /v1")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32], metavar="N", help="(1 and 32)")
    parser.add_argument("-n", "--tokens", type=int, default=128, help="in each answer (%(default)d)")
    parser.add_argument("-r", "--rounds", type=int, default=11, help="after one warm-up (%(default)d)")
    args = parser.parse_args()
    for streams in args.streams:
        rates = [rate(args.url, streams, args.tokens) for _ in range(1 + args.rounds)][1:]
        print(f"{streams} at once: {median(rates):,.1f} tok/s")


if __name__ == "__main__":
    main()
