"""The Node clients of OpenAI, Vercel and LangChain, and the coding agents Codex and pi."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT
from scripted import END, FORMS, call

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


@pytest.mark.parametrize("client", ["openai", "ai-sdk", "langchain"])
def test_a_client(server, client):
    script = (Path(__file__).parent / f"clients/{client}.mjs").read_text()
    node("--input-type=module", "--eval", script, client, server.url, cwd=MODULES.parent)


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


# Nothing but the model's server is contacted: plugins and apps would be fetched.
CODEX_CONFIG = """
model_provider = "phobos"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}

[model_providers.phobos]
name = "Phobos"
base_url = "{url}"
request_max_retries = 0
stream_max_retries = 0

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
shell_snapshot = false
"""


@pytest.mark.parametrize(
    "model, tool, arguments, kind, result",
    [
        ("any", "exec_command", {"cmd": "cat notes.txt"}, "function_call_output", "under the mat"),
        ("any", "goals__get_goal", {}, "function_call_output", '"goal'),
        # Codex offers other types of tool to the models that it knows by name.
        ("gpt-5.5", "tool_search", {"query": "goal"}, "tool_search_output", "get_goal"),
        (None, "exec", {"input": "text(6 * 70707)"}, "custom_tool_call_output", "424242"),
    ],
)
def test_codex_makes_a_tool_round_trip(serve, tmp_path, model, tool, arguments, kind, result):
    # Of Codex's 40 kB, the model reads the tools' names alone, and it calls one only if that is among them.
    template = FORMS + (
        "{% set names = tools | map(attribute='function.name') | list %}{{ names | join(' ') }}"
        f"{{{{ 'C' if messages[-1].role == 'user' and '{tool}' in names else 'D' }}}}"
    )
    scripts = {"C": ["<think>Look.</think>", *call(tool, **arguments), END], "D": ["Done.", END]}
    server = serve("--record", tmp_path / "r.jsonl", scripts=scripts, template=template)
    home, work = tmp_path / "home", tmp_path / "work"
    home.mkdir()
    work.mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))
    (work / "notes.txt").write_text("The key is under the mat.")
    command = [
        MODULES / ".bin/codex",
        "exec",
        "--skip-git-repo-check",
        *(["-m", model] if model else []),
        "Look.",
    ]
    assert node(*command, cwd=work, HOME=home, CODEX_HOME=home).strip() == "Done."
    _, _, answering = map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines())
    last = answering["body"]["input"][-1]
    # Where Codex's sandbox cannot start, its complaint is the tool's result, and makes the same round trip.
    results = [result, "bwrap"] if tool == "exec_command" else [result]
    assert last["type"] == kind and any(text in json.dumps(last) for text in results), last
