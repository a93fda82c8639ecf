"""The files that `phobos serve --record` writes, and what a replay sends for each request in them."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from engines import Failure

FORMAT, VERSION = "phobos-recording", 1
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
PROMPT_FIELDS = {CHAT: "messages", COMPLETIONS: "prompt", RESPONSES: "input"}


@dataclass(frozen=True)
class Request:
    path: str
    body: dict[str, Any]
    prompt_tokens: int
    completion_tokens: int

    @staticmethod
    def parse(fields: Any) -> "Request":
        request = Request(*(fields[name] for name in ["path", "body", "prompt_tokens", "completion_tokens"]))
        if request.path not in PROMPT_FIELDS:
            raise ValueError(f"the path {request.path!r} is not one of {', '.join(PROMPT_FIELDS)}")
        if not all(type(n) is int and n >= 0 for n in [request.prompt_tokens, request.completion_tokens]):
            raise ValueError("a count of tokens is not a whole number")
        if not isinstance(request.body[PROMPT_FIELDS[request.path]], str | list):
            raise ValueError(f"`{PROMPT_FIELDS[request.path]}` is neither text nor a list")
        if request.body.get("previous_response_id"):
            raise ValueError("`previous_response_id` names an answer that no other server has")
        request.replayed("")
        return request

    def cap(self) -> int:
        """The recorded count is over all `n` answers, and the cap is on each."""
        return max(1, -(-self.completion_tokens // int(self.body.get("n") or 1)))

    def replayed(self, mark: str) -> dict[str, Any]:
        """The body, streamed and capped. `mark` keeps a server from reusing what another replay left."""
        body: dict[str, Any] = copy.deepcopy(self.body) | {"stream": True}
        if self.path == RESPONSES:
            body["max_output_tokens"] = self.cap()
        else:
            body["stream_options"] = {"include_usage": True}
            cap = "max_completion_tokens" if body.get("max_completion_tokens") else "max_tokens"
            body.pop("max_tokens", None)
            body[cap] = self.cap()

        # Some templates open with the tools, and some with the first message.
        for tool in [tool for tool in body.get("tools") or [] if tool.get("type") == "function"][:1]:
            function = tool.get("function", tool)
            function["description"] = mark + (function.get("description") or "")
        opening = "instructions" if body.get("instructions") else PROMPT_FIELDS[self.path]
        body[opening] = marked(body[opening], mark)
        return body

    def steps(self) -> list[bytes]:
        """A digest of the conversation up to each of its messages."""
        prompt = self.body[PROMPT_FIELDS[self.path]]
        digest = hashlib.sha256(json.dumps([self.body.get("tools"), self.body.get("instructions")]).encode())
        steps = []
        for message in prompt if isinstance(prompt, list) else [prompt]:
            digest.update(json.dumps(message).encode())
            steps.append(digest.digest())
        return steps


def marked(prompt: Any, mark: str) -> Any:
    """With `mark` before its first text, however deep in messages and their parts that is."""
    match prompt:
        case str():
            return mark + prompt
        case [first, *rest]:
            return [marked(first, mark), *rest]
        case {"content": content}:
            return prompt | {"content": marked(content, mark)}
        case {"text": text}:
            return prompt | {"text": marked(text, mark)}
    return prompt


@dataclass(frozen=True)
class Recording:
    name: str
    requests: list[Request]
    is_cut: bool = False
    """Whether an unfinished last line was left out."""

    @staticmethod
    def read(path: Path) -> "Recording":
        # As bytes, since the cut may fall inside a character. json.loads takes a BOM off them.
        lines = path.read_bytes().splitlines(keepends=True)
        filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
        try:
            header = json.loads(filled[0][1])
            if header["format"] != FORMAT:
                raise ValueError
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise Failure(f"{path} is no recording: its first line lacks the format {FORMAT}") from error
        if header.get("version") != VERSION:
            raise Failure(f"{path} has version {header.get('version')!r}, and only version {VERSION} is read")

        requests, is_cut = [], False
        for number, line in filled[1:]:
            try:
                requests.append(Request.parse(json.loads(line)))
            except KeyError as error:
                raise Failure(f"{path}, line {number}: {error} is missing") from error
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError | UnicodeError) and not line.endswith(b"\n")
                if not is_cut or number < len(lines):
                    raise Failure(f"{path}, line {number}: {error}") from error
        if not requests:
            raise Failure(f"{path} holds no request")
        return Recording(path.stem, requests, is_cut)

    def as_lines(self) -> bytes:
        lines = [{"format": FORMAT, "version": VERSION}, *map(asdict, self.requests)]
        return "".join(json.dumps(line) + "\n" for line in lines).encode()


def predecessors(requests: Sequence[Request]) -> list[int | None]:
    """For each request, the index of the longest earlier one whose tools and messages it starts with."""
    ends: dict[bytes, int] = {}
    found = []
    for index, request in enumerate(requests):
        steps = request.steps()
        found.append(next((ends[step] for step in reversed(steps) if step in ends), None))
        ends |= dict.fromkeys(steps[-1:], index)
    return found
