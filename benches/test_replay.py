#!/usr/bin/env python3
"""Tests replay.py against a mock endpoint on loopback and a mock `phobos rival`."""

import contextlib
import io
import json
import os
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import make_recordings
import replay
from agent.endpoint import Answer, first_token
from agent.recording import CHAT, COMPLETIONS, RESPONSES, Recording, Request, predecessors
from agent.results import Turn, figures
from engines import Failure

RIVAL = """
import sys
def log(text):
    with open(sys.argv[0] + ".log", "a") as file:
        print(text, file=file)
log(" ".join(sys.argv[1:]))
print("ready", flush=True)
if sys.stdin.readline():
    log("take")
    print(sys.argv[3], 0.25, flush=True)
    sys.stdin.read()
    log("release")
    print("released", flush=True)
"""


def chat(*texts: str, written: int = 4) -> Request:
    return Request(CHAT, {"messages": [{"role": "user", "content": text} for text in texts]}, 1, written)


WORK = Recording("work", [chat("aaaa"), chat("é", written=2), chat("aaaa", "bb"), chat("aaaa", "bb", "c")])


class Mock(BaseHTTPRequestHandler):
    """A character is a token. The first part of the path says how it behaves."""

    log: Path
    prompts: list[tuple[str, str]]

    def log_message(self, *_: Any) -> None:
        pass

    def reply(self, status: int, text: str) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self) -> None:
        self.reply(200, '{"data": [{"id": "mock"}]}')

    def do_POST(self) -> None:
        kind, body = self.path.split("/")[1], json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.log.open("a") as log:
            print(kind, file=log)
        if self.headers["Authorization"] != ("Bearer sesame" if kind == "locked" else None):
            return self.reply(401, '{"error": {"message": "wrong key"}}')
        assert body["stream"] and body["model"] == "mock"
        prompt = body.get("prompt") or body.get("input") or "".join(m["content"] for m in body["messages"])
        earlier = [text for owner, text in self.prompts if owner == kind != "forgetful"]
        # Whole marks only: two of them may start alike.
        reused = max([len(text) for text in earlier if prompt.startswith(text)], default=0)
        self.prompts.append((kind, prompt))

        events: list[Any]
        if self.path.endswith("/responses"):
            count, read, written = body["max_output_tokens"], "input", "output"
            events = [{"type": "response.output_text.delta", "delta": "x"}] * count
        else:
            count, read, written = body["max_tokens"], "prompt", "completion"
            piece = {"delta": {"content": "x"}} if "messages" in body else {"text": "x"}
            events = [{"choices": [{"delta": {"role": "assistant"}}]}] + [{"choices": [piece]}] * count
        usage = {f"{read}_tokens": len(prompt), f"{written}_tokens": count}
        end = {
            "usage": usage
            | ({} if kind == "terse" else {f"{read}_tokens_details": {"cached_tokens": reused}})
        }
        endings = {"cut": [], "failing": [{"error": {"message": "out of memory"}}]}
        events += endings.get(kind, [{"response": end} if read == "input" else end])
        self.reply(200, ": wait\r\n\r\n" + "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events))


class Tests(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.file, self.rival = self.folder / "work.jsonl", self.folder / "phobos"
        self.file.write_bytes(WORK.as_lines())
        self.rival.write_text(f"#!{sys.executable}\n{RIVAL}")
        self.rival.chmod(0o755)
        Mock.log, Mock.prompts = self.folder / "phobos.log", []

    def run_replay(self, kinds: str, flags: str, draws: bool = False) -> dict[str, Any]:
        """Each endpoint's results."""
        with HTTPServer(("127.0.0.1", 0), Mock) as server, contextlib.ExitStack() as stack:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            words = ["replay", str(self.file), "-o", str(self.folder), "--phobos", str(self.rival)]
            words += [f"-e{kind}=http://127.0.0.1:{server.server_port}/{kind}/v1" for kind in kinds.split()]
            stack.enter_context(patch("sys.argv", words + flags.split()))
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            if not draws:
                stack.enter_context(patch("agent.results.plot", return_value=b""))
            self.all_ran = replay.benchmark(replay.parse_arguments())
        stored = json.loads((self.folder / "results.json").read_bytes())
        return {result["endpoint"]: result for result in stored["results"]}

    def test_endpoints_alternate_and_each_round_starts_cold(self) -> None:
        results = self.run_replay("a forgetful", "--rounds 2", draws=True)
        self.assertTrue(self.all_ran)
        self.assertEqual(Mock.log.read_text().split(), ["a"] * 5 + ["forgetful"] * 9 + ["a"] * 4)
        for kind, recomputed, reread in [("a", [15, 12, 2, 1], 0), ("forgetful", [15, 12, 17, 18], 32)]:
            for done in results[kind]["rounds"]:
                self.assertEqual([request["recomputed"] for request in done["requests"]], recomputed)
            whole = results[kind]["medians"]["all"]
            self.assertEqual((whole["written"], whole["reused"], whole["reread"]), (14, 32 - reread, reread))
        self.assertEqual((self.folder / "results.png").read_bytes()[1:4], b"PNG")

    def test_the_squeeze_spans_its_requests(self) -> None:
        result = self.run_replay("a", "--rounds 1 --squeeze 2GiB --leave 1MB --card 3 --during 2-3")["a"]
        order = "a,rival 3 2147483648,rival 3 0 1000000,a,take,a,a,release,a"
        self.assertEqual(Mock.log.read_text().splitlines(), order.split(","))
        self.assertEqual(result["rounds"][0]["taken"], {"bytes": 2**31, "slowest_return_seconds": 0.25})
        written = {phase: found["written"] for phase, found in result["medians"].items()}
        self.assertEqual(written, {"all": 14, "before": 4, "during": 6, "after": 4})

    def test_a_rival_that_dies_fails_the_replay(self) -> None:
        self.rival.write_text("#!/bin/sh\necho ready\nexit 3\n")
        self.assertIn("exited with 3", self.run_replay("a", "--squeeze 1GiB")["a"]["failure"])

    def test_a_failure_stops_no_other_endpoint(self) -> None:
        results = self.run_replay("cut failing locked terse", "--rounds 1 --no-warm-up")
        self.assertFalse(self.all_ran)
        for kind, cause in [("cut", "without its usage"), ("failing", "out of memory"), ("locked", "401")]:
            self.assertRegex(results[kind]["failure"], f"request 1: .*{cause}")
        whole = results["terse"]["medians"]["all"]
        self.assertEqual((whole["written"], whole["reused"], whole["prompt_rate"]), (14, None, None))

    def test_a_key_goes_to_its_endpoint_alone(self) -> None:
        with patch.dict(os.environ, KEY="sesame"):
            self.run_replay("locked a", "--rounds 1 --key locked=KEY")
        self.assertTrue(self.all_ran)
        self.assertNotIn("sesame", (self.folder / "results.json").read_text())

    def test_the_other_paths(self) -> None:
        requests = [
            Request(COMPLETIONS, {"prompt": "a", "n": 2}, 1, 5),
            Request(RESPONSES, {"input": "ab"}, 2, 7),
        ]
        self.file.write_bytes(Recording("", requests).as_lines())
        done = self.run_replay("a", "--rounds 1")["a"]["rounds"][0]["requests"]
        found = [(request["written"], request["recomputed"], request["timed_by"]) for request in done]
        self.assertEqual(found, [(3, 12, "client"), (7, 1, "client")])

    def test_the_mark_leads_both_tools_and_messages(self) -> None:
        def body(text: str) -> dict[str, Any]:
            tools = [{"type": "function", "function": {"description": text}}]
            return {"tools": tools, "messages": [{"content": [{"text": text}]}, {"content": "b"}]}

        sent = Request(CHAT, body("a") | {"max_tokens": 9, "max_completion_tokens": 9}, 1, 0).replayed("1. ")
        added = {"max_completion_tokens": 1, "stream": True, "stream_options": {"include_usage": True}}
        self.assertEqual(sent, body("1. a") | added)

    def test_rates_leave_out_a_call_that_was_held_back(self) -> None:
        self.assertEqual(first_token([(1, False), (4, True)], None, 4), (1, "client"))
        self.assertEqual(first_token([(3, True), (4, True)], {"predicted_ms": 2500}, 4), (1.5, "server"))
        self.assertEqual(first_token([(3, True), (4, True)], None, 4), (None, None))
        answers = [
            Answer(100, 0, 11, 3, 2, ""),
            Answer(150, 100, 21, 3, 1, ""),
            Answer(999, 0, 99, 9, None, None),
        ]
        found = figures([Turn(answer, 0, 0, None) for answer in answers])
        self.assertEqual((found["seconds"], found["prompt_rate"], found["decode_rate"]), (15, 50, 10))

    def test_files_as_users_leave_them(self) -> None:
        clean = WORK.as_lines().replace(b"\\u00e9", "é".encode())
        cut = clean + '{"path": "é'.encode()[:-1]
        for contents in [b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"), clean.strip(), clean + b"\n", cut]:
            self.file.write_bytes(contents)
            self.assertEqual(Recording.read(self.file), Recording("work", WORK.requests, contents == cut))
        for contents, cause in [
            (b"", "is no recording"),
            (clean.replace(b'"version": 1', b'"version": 2'), "has version 2"),
            (clean.splitlines()[0], "holds no request"),
            (cut + b"\n" + clean.splitlines()[1], "line 6"),
            (clean.replace(b"messages", b"letters"), "line 2: 'messages' is missing"),
            (clean.replace(b"/v1/chat", b"/chat"), "line 2: the path"),
        ]:
            self.file.write_bytes(contents)
            with self.assertRaisesRegex(Failure, f"work.jsonl.*{cause}"):
                Recording.read(self.file)

    def test_shipped_recordings_continue_across_side_requests(self) -> None:
        for recording in [make_recordings.fix(), make_recordings.feature(), make_recordings.thinking()]:
            self.file.write_bytes(recording.as_lines())
            requests = Recording.read(self.file).requests
            main = [index for index, request in enumerate(requests) if "tools" in request.body]
            self.assertLess(len(main), len(requests))
            self.assertEqual([predecessors(requests)[index] for index in main], [None, *main[:-1]])


if __name__ == "__main__":
    unittest.main()
