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
from statistics import median
from urllib.request import ProxyHandler, build_opener

PROMPT_TOKENS = 512


def generate(url: str, prompt: list[int], tokens: int) -> int:
    """Streams a greedy answer, and returns its tokens. To spare the client, only usage is parsed."""
    request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    body = json.dumps(request | {"stream_options": {"include_usage": True}}).encode()
    with build_opener(ProxyHandler({})).open(f"{url}/completions", body) as response:
        last = json.loads(response.read().split(b"\n\ndata: ")[-2])
    if "error" in last:
        raise SystemExit(f"serving: {last['error']['message']}")
    return int(last["usage"]["completion_tokens"])


def rate(url: str, streams: int, tokens: int) -> float:
    prompts = [random.choices(range(256), k=PROMPT_TOKENS) for _ in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(generate, [url] * streams, prompts, [1] * streams))
        start = time.perf_counter()
        total = sum(pool.map(generate, [url] * streams, prompts, [tokens] * streams))
    return total / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", help="up to and including /v1")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32], metavar="N", help="(1 and 32)")
    parser.add_argument("-n", "--tokens", type=int, default=128, help="in each answer (%(default)d)")
    parser.add_argument("-r", "--rounds", type=int, default=5, help="after one warm-up (%(default)d)")
    args = parser.parse_args()
    for streams in args.streams:
        rates = [rate(args.url, streams, args.tokens) for _ in range(1 + args.rounds)][1:]
        print(f"{streams} at once: {median(rates):,.1f} tok/s")


if __name__ == "__main__":
    main()
