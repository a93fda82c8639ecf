"""What one client's requests leave in the server reaches no other client."""

import subprocess

import pytest
from conftest import PHOBOS, RESPONSES, asking

OWNER = {"Authorization": "Bearer key"}
# The headers and fields of requests that each differ from the owner's in one way.
STRANGERS = [
    ({"Authorization": "Bearer second"}, {}),
    ({"Authorization": "Bearer third"}, {}),
    (OWNER | {"source": "127.0.0.2"}, {}),
    (OWNER | {"source": "127.0.0.3", "X_Forwarded_For": "127.0.0.1"}, {}),
    (OWNER | {"X_Forwarded_For": "127.0.0.2"}, {}),
    (OWNER | {"X_Real_Ip": "127.0.0.2"}, {}),
    (OWNER, {"cache_salt": "a"}),
    (OWNER, {"cache_salt": "b"}),
]


@pytest.fixture
def server(serve, tmp_path):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n third \r\n")
    return serve("--api-key", "key", "--api-key", "second", "--api-key-file", tmp_path / "keys")


def test_prefixes_are_shared_only_within_a_key_an_address_and_a_salt(server, route):
    def cached(headers, fields):
        usage = server.answer(route, asking(route, "My PIN is 9817. " * 20) | fields, **headers)["usage"]
        return usage.get("prompt_tokens_details", usage.get("input_tokens_details"))["cached_tokens"]

    clients = [(OWNER, {}), *STRANGERS]
    assert [cached(*client) for client in clients] == [0] * len(clients)
    assert all(cached(*client) >= 320 for client in clients)
    assert cached(OWNER, {"cache_prompt": False}) == cached(OWNER, {"cache_prompt": False}) == 0


def test_stored_responses_are_too(server):
    first = server.answer(RESPONSES, {"input": "My PIN is 9817"}, **OWNER)
    for body, refusal in [
        ({"previous_response_id": first["id"], "input": "hi"}, (400, "previous_response_not_found")),
        ({"input": [{"type": "item_reference", "id": first["output"][0]["id"]}]}, (404, "item_not_found")),
    ]:
        for headers, fields in STRANGERS:
            status, error = server.refusal(RESPONSES, body | fields, **headers)
            assert (status, error["code"]) == refusal
        assert server.answer(RESPONSES, body, **OWNER)["status"] == "completed"


def test_a_file_of_keys_lets_no_one_else_in(server, model, tmp_path):
    for key in ["", "# ours", "fourth"]:
        assert server.refusal("/v1/models", Authorization=f"Bearer {key}")[0] == 401
    (tmp_path / "none").write_text("# to do\n")
    command = [PHOBOS, "serve", "-m", model, "--listen", "127.0.0.1:0", "--api-key-file", tmp_path / "none"]
    done = subprocess.run(command, capture_output=True, timeout=120)
    assert done.returncode == 1 and b"none: the file has no API key" in done.stderr
