#!/usr/bin/env python3
"""Measure decode through a running `phobos serve`, as `phobos bench` does without one.

  serving.py http://127.0.0.1:8080/v1 --streams 1 32

Each stream has a prompt of 512 random tokens. The prompts are first read into the server's cache, so the
timed requests only decode. The rate is the median over the rounds, of all streams together.
"""

import argparse
import json
import random
import re
import time
from contextlib import ExitStack
from selectors import EVENT_READ, DefaultSelector
from socket import create_connection
from statistics import median
from typing import Any
from urllib.parse import SplitResult, urlsplit

PROMPT_TOKENS = 512


def request(url: SplitResult, prompt: list[int], tokens: int) -> bytes:
    settings = {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"prompt": prompt, "max_tokens": tokens} | settings)
    head = f"POST {url.path}/completions HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def exchange(url: SplitResult, requests: list[bytes]) -> tuple[float, list[bytearray]]:
    """The seconds from the first request to the end of the last response, and the responses.

    They are parsed only afterwards, so that the time is the server's and not Python's.
    """
    responses = [bytearray() for _ in requests]
    with ExitStack() as stack:
        selector = stack.enter_context(DefaultSelector())
        sockets = [stack.enter_context(create_connection((url.hostname, url.port or 80))) for _ in requests]
        for index, socket in enumerate(sockets):
            selector.register(socket, EVENT_READ, index)
        start = time.perf_counter()
        for socket, text in zip(sockets, requests, strict=True):
            socket.sendall(text)
        while selector.get_map():
            for ready, _ in selector.select():
                if piece := sockets[ready.data].recv(1 << 16):
                    responses[ready.data] += piece
                else:
                    selector.unregister(ready.fileobj)
        return time.perf_counter() - start, responses


def usage_of(response: bytearray) -> Any:
    # An event is one line, and a refusal is one object.
    last = json.loads(re.findall(rb"(?m)^(?:data: )?(\{.*)", response)[-1])
    if "error" in last:
        raise SystemExit(f"serving: {last['error']['message']}")
    return last["usage"]


def generate(url: SplitResult, prompts: list[list[int]], tokens: int) -> tuple[float, list[Any]]:
    """The seconds that greedy answers take together, and each one's usage."""
    seconds, responses = exchange(url, [request(url, prompt, tokens) for prompt in prompts])
    return seconds, list(map(usage_of, responses))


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
        print(f"{streams} at once: {median(rates):,.1f} tok/s ({min(rates):,.1f} to {max(rates):,.1f})")


if __name__ == "__main__":
    main()
