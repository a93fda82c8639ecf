"""Servers on loopback, with the scripted model."""

import http.client
import json
import os
import re
import subprocess
import time
from pathlib import Path

import openai
import pytest
import scripted

ROOT = Path(__file__).parents[4]
PHOBOS = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/phobos"
CHAT = "/v1/chat/completions"


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Endpoint:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key="key",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def open(self, path, body=None, method=None, **headers):
        """The response, with its body still to be read. Closing it hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        # The response keeps the socket open for itself.
        connection.sock.close()
        return response

    def refusal(self, path, body=None, **headers):
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)["error"]


class Server(Endpoint):
    def __init__(self, model, log, flags):
        self.log = log
        command = [
            PHOBOS,
            "serve",
            "-m",
            model,
            "--listen",
            "127.0.0.1:0",
            "--device",
            "cpu",
            "-t",
            "1",
            *flags,
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PHOBOS_")}
        with open(log, "w") as file:
            self.process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)

        def port():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"127.0.0.1:(\d+)/v1", log.read_text())

        super().__init__(int(wait_until(port)[1]))

    def metric(self, name):
        with self.open("/metrics", Authorization="Bearer key") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"phobos_{name}"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "scripted.gguf"
    scripted.write(path)
    return path


@pytest.fixture
def serve(model, tmp_path):
    servers = []

    def start(*flags):
        servers.append(Server(model, tmp_path / f"{len(servers)}.log", flags))
        return servers[-1]

    yield start
    for server in servers:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def server(serve):
    return serve()
