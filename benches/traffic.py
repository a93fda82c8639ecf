#!/usr/bin/env python3
"""Measure a running `phobos serve` under mixed traffic, in which prompts arrive while others are answered.

  traffic.py http://127.0.0.1:8080/v1

Each client sends its next request when its last has ended. A prompt has 512 to 1,536 random tokens, and its
answer 128 to 384. The rate is of the answers' tokens, from the first request to the last event. A refusal
ends the run.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from urllib.parse import SplitResult, urlsplit

from serving import generate

PROMPT_TOKENS = (512, 1536)
ANSWER_TOKENS = (128, 384)


def rate(url: SplitResult, clients: int, requests: int, seed: int) -> float:
    # The lengths follow from the seed. The tokens are new each time, so that no prompt is cached.
    lengths = random.Random(seed)
    prompts = [random.choices(range(256), k=lengths.randint(*PROMPT_TOKENS)) for _ in range(requests)]
    answers = [lengths.randint(*ANSWER_TOKENS) for _ in range(requests)]

    def ask(prompt: list[int], tokens: int) -> int:
        _, [usage] = generate(url, [prompt], tokens)
        return int(usage["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        written = sum(pool.map(ask, prompts, answers))
    return written / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", type=urlsplit, help="up to and including /v1")
    parser.add_argument("--clients", type=int, default=32, metavar="N", help="(%(default)d)")
    parser.add_argument("--requests", type=int, default=96, metavar="N", help="in each round (%(default)d)")
    parser.add_argument("-r", "--rounds", type=int, default=3, help="with no warm-up (%(default)d)")
    args = parser.parse_args()
    rates = [rate(args.url, args.clients, args.requests, seed) for seed in range(args.rounds)]
    print(f"{args.clients} clients: {median(rates):,.0f} tok/s ({', '.join(f'{it:,.0f}' for it in rates)})")


if __name__ == "__main__":
    main()
