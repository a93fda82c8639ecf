"""OpenAI's Node client, and the coding agent pi."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT

MODULES = ROOT / "target/tools/node/node_modules"
pytestmark = pytest.mark.skipif(not MODULES.exists(), reason="Node is not installed")


def node(*arguments, cwd, **environment):
    environment["PATH"] = os.environ["PATH"]
    done = subprocess.run(
        ["node", *arguments],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_official_client(server):
    script = Path(__file__).with_name("client.mjs").read_text()
    node("--input-type=module", "--eval", script, "client.mjs", server.url, cwd=MODULES.parent)


@pytest.mark.parametrize("api", ["openai-completions", "openai-responses"])
def test_an_agent_reads_a_file(serve, tmp_path, api):
    server = serve("--record", tmp_path / "r.jsonl")
    provider = {
        "baseUrl": server.url,
        "api": api,
        "apiKey": "key",
        "models": [{"id": "any", "reasoning": True}],
    }
    (tmp_path / "models.json").write_text(json.dumps({"providers": {"phobos": provider}}))
    (tmp_path / "notes.txt").write_text("The key is under the mat.")
    command = [
        MODULES / ".bin/pi",
        "--offline",
        "--provider",
        "phobos",
        "--model",
        "any",
        "-p",
        "Read my notes.",
    ]
    assert node(*command, cwd=tmp_path, HOME=tmp_path, PI_CODING_AGENT_DIR=tmp_path).strip() == "Done."
    _, asking, answering = (tmp_path / "r.jsonl").read_text().splitlines()
    assert "under the mat" in answering and "under the mat" not in asking
    assert server.metric("cached_tokens") == json.loads(asking)["prompt_tokens"] - 1
