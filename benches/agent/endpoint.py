"""A client that times an OpenAI endpoint's streamed answers."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from engines import Failure

from agent.recording import RESPONSES

SILENCE_SECONDS = 900
"""A CPU can take this long over a prompt, and not every server sends keep-alives."""


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    reused: int | None
    written: int
    seconds: float
    prompt_seconds: float | None
    """Until the first token, if that moment is known."""
    timed_by: str | None


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    """What an OpenAI client takes as its base, such as http://127.0.0.1:8080/v1."""
    model: str | None = None
    key: str | None = field(default=None, repr=False)

    @contextmanager
    def open(self, path: str, body: Any = None) -> Iterator[HTTPResponse]:
        """Follows no redirect and no proxy, so the prompts and the key go only where the user said."""
        base = urlsplit(self.url)
        path = (base.path.rstrip("/") or "/v1") + path.removeprefix("/v1")
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connect = HTTPSConnection if base.scheme == "https" else HTTPConnection
        where = f"{base.scheme}://{base.netloc}{path}"
        try:
            with closing(connect(base.netloc, timeout=SILENCE_SECONDS)) as connection:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                response = connection.getresponse()
                if response.status != 200:
                    said = response.read(1000).decode(errors="replace").strip()
                    raise Failure(f"{where} answered {response.status}: {said}")
                yield response
        except (OSError, HTTPException) as error:
            raise Failure(f"{where}: {error}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Failure(f"{where} does not answer in OpenAI's form: {error!r}") from error

    def only_model(self) -> str:
        with self.open("/v1/models") as response:
            models = [str(model["id"]) for model in json.load(response)["data"]]
        if len(models) != 1:
            raise Failure(f"{self.name} has {len(models)} models: choose with --model {self.name}=ID")
        return models[0]

    def ask(self, path: str, body: dict[str, Any]) -> Answer:
        start = time.perf_counter()
        pieces: list[tuple[float, bool]] = []
        usage = timings = None
        with self.open(path, body | {"model": self.model}) as response:
            for event in events(response):
                whole = event.get("response") or event
                if whole.get("error") or event.get("type") == "error":
                    raise Failure(f"the stream ended in an error: {json.dumps(whole.get('error') or event)}")
                pieces += [(time.perf_counter() - start, is_call) for is_call in pieces_of(event)]
                usage, timings = whole.get("usage") or usage, event.get("timings") or timings
            seconds = time.perf_counter() - start
            if usage is None:
                raise Failure("the stream ended without its usage")
            read, written = ("input", "output") if path == RESPONSES else ("prompt", "completion")
            reused = (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens")
            return Answer(
                int(usage[f"{read}_tokens"]),
                None if reused is None else int(reused),
                int(usage[f"{written}_tokens"]),
                seconds,
                *first_token(pieces, timings, seconds),
            )


def events(response: HTTPResponse) -> Iterator[Any]:
    """Of a stream of server-sent events."""
    data: list[bytes] = []
    for line in response:
        if line.startswith(b"data:"):
            data.append(line.removeprefix(b"data:").strip())
        elif data and not line.strip():
            if data == [b"[DONE]"]:
                return
            yield json.loads(b"\n".join(data))
            data = []


def pieces_of(event: Any) -> Iterator[bool]:
    """For each piece of output in an event, whether it is of a call. A role may precede any work."""
    if event.get("type", "").endswith(".delta") and event.get("delta"):
        yield "_call" in event["type"]
    for choice in event.get("choices") or []:
        delta = choice.get("delta") or choice
        if any(delta.get(name) for name in ["text", "content", "reasoning_content", "reasoning"]):
            yield False
        if delta.get("tool_calls"):
            yield True


def first_token(
    pieces: list[tuple[float, bool]], timings: Any, end: float
) -> tuple[float | None, str | None]:
    """When it was written, and by whose clock. Servers hold a call back, so its arrival says nothing."""
    if len(pieces) > 1 and not pieces[0][1]:
        return pieces[0][0], "client"
    if timings and 0 <= timings.get("predicted_ms", -1) < end * 1000:
        return end - timings["predicted_ms"] / 1000, "server"
    return None, None
