"""The store of responses, and the types of tool beside functions."""

import json

import pytest
from conftest import CHAT, MIRROR, RESPONSES, asking, user, wait_until
from scripted import END, FORMS, call

ADD = {
    "type": "function",
    "name": "add",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
GRAMMAR = {"syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": {"type": "grammar", **GRAMMAR}}
CRM = {"type": "namespace", "name": "mcp__crm__", "description": "Customers.", "tools": [ADD, PATCH]}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds.",
    "parameters": {"type": "object"},
}


def names(shown):
    return [tool["function"]["name"] for tool in shown["tools"] or []]


def test_references_and_a_previous_response_give_the_prompt_of_the_whole_conversation(serve, tmp_path):
    server, settings = serve("--record", tmp_path / "r.jsonl"), {"tools": [ADD], "instructions": "Now."}
    first = server.events(RESPONSES, {"input": "sum", "tools": [ADD], "instructions": "Then."})[-1][
        "response"
    ]
    results = [
        {"type": "function_call_output", "call_id": it["call_id"], "output": "3"}
        for it in first["output"][2:]
    ]
    whole = server.answer(RESPONSES, settings | {"input": [*user("sum"), *first["output"], *results]})
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    del references[0]["type"]
    for fields in [
        {"input": [*user("sum"), *references, *results]},
        {"input": results, "previous_response_id": first["id"]},
    ]:
        second = server.answer(RESPONSES, settings | fields)
        assert second["output"][0]["content"][0]["text"] == "Done."
        assert second["usage"]["input_tokens_details"]["cached_tokens"] == whole["usage"]["input_tokens"] - 1
        assert second["usage"]["input_tokens"] == whole["usage"]["input_tokens"]
    assert second["previous_response_id"] == first["id"] and second["store"]

    server.answer(RESPONSES, {"input": "thanks", "previous_response_id": second["id"]})
    recorded = json.loads((tmp_path / "r.jsonl").read_text().splitlines()[-1])["body"]
    assert list(recorded) == ["input"] and len(recorded["input"]) == 9
    assert recorded["input"][0]["content"] == "sum" and recorded["input"][-2]["content"][0]["text"] == "Done."


def test_the_store_drops_what_was_used_longest_ago_and_keeps_only_what_it_may(serve):
    def has(server, response):
        body = {"input": "hi", "previous_response_id": response["id"], "store": False}
        with server.open(RESPONSES, body) as answer:
            return answer.status == 200

    server = serve("--store", "8KiB")
    used, unused = (server.answer(RESPONSES, {"input": "hi"}) for _ in range(2))
    for _ in range(10):
        latest = server.answer(RESPONSES, {"input": "hi"})
        assert has(server, used)
    huge, private = (
        server.answer(RESPONSES, body) for body in [{"input": "a" * 5000}, {"input": "a", "store": False}]
    )
    assert [has(server, it) for it in [latest, used, unused, huge, private]] == [
        True,
        True,
        False,
        False,
        False,
    ]
    assert server.refusal(RESPONSES, {"input": [{"id": private["output"][0]["id"]}]})[0] == 404
    assert serve("--store", "0").answer(RESPONSES, {"input": "hi"})["store"] is False


def test_an_answer_that_the_client_stopped_can_be_referred_to(server):
    with server.open(RESPONSES, {"input": "loop", "stream": True}) as response:
        delta = next(line for line in response if b'"delta"' in line)
    wait_until(lambda: server.metric("requests_running") == 0)
    reference = {"type": "item_reference", "id": json.loads(delta[6:])["item_id"]}
    body = {"input": [reference, *user("hi")], "truncation": "auto"}

    def is_answered():
        with server.open(RESPONSES, body) as response:
            return response.status == 200

    wait_until(is_answered)


def test_truncation_drops_the_oldest_turns(serve):
    server = serve("--ctx", "128")
    turns = [*user("a" * 200), {"role": "assistant", "content": "b"}, *user("hi")]
    assert server.refusal(RESPONSES, {"input": turns})[1]["code"] == "context_length_exceeded"
    assert server.text(RESPONSES, input=turns, truncation="auto") == "Hello world"


def test_hosted_tools_are_left_out_with_a_line_in_the_log(serve, chat_route):
    server = serve(template=MIRROR)
    hosted = [
        {"type": kind} for kind in ["web_search", "web_search_preview", "image_generation", "tool_search"]
    ]
    assert names(server.shown(chat_route, asking(chat_route) | {"tools": [ADD, *hosted]})) == ["add"]
    assert "run: image_generation, tool_search, web_search\n" in server.log.read_text()
    chosen = asking(chat_route) | {"tools": hosted, "tool_choice": hosted[0]}
    assert server.refusal(chat_route, chosen)[1]["param"] == "tool_choice"


def test_every_tool_that_the_client_runs_reaches_the_model(serve):
    server = serve(template=MIRROR)
    tools = [PATCH, CRM, SEARCH, *({"type": kind} for kind in ["local_shell", "shell", "apply_patch"])]
    shown = server.shown(RESPONSES, {"input": "hi", "tools": tools})
    assert (
        names(shown)
        == "patch mcp__crm__add mcp__crm__patch tool_search local_shell shell apply_patch".split()
    )
    assert "start: /.+/" in shown["tools"][0]["function"]["parameters"]["properties"]["input"]["description"]
    assert "Customers." in shown["tools"][1]["function"]["description"]

    items = [
        {"type": "additional_tools", "role": "developer", "tools": [ADD, PATCH]},
        *user("hi"),
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "crm"}},
        {"type": "tool_search_output", "call_id": "1", "execution": "client", "tools": [CRM]},
        {
            "type": "configuration_update",
            "tools": {"remove": [{"type": "custom", "name": "patch"}], "add": [ADD]},
        },
    ]
    shown = server.shown(RESPONSES, {"input": items, "tools": [SEARCH]})
    assert names(shown) == ["tool_search", "add", "mcp__crm__add", "mcp__crm__patch"]
    assert "mcp__crm__add" in shown["messages"][-1]["content"]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "add"}]}
    assert names(server.shown(RESPONSES, {"input": items, "tool_choice": allowed})) == ["add"]
    assert server.refusal(RESPONSES, {"input": "hi", "tools": [ADD, ADD]})[1]["param"] == "tools[1]"


@pytest.mark.parametrize(
    "tool, name, arguments, item, output",
    [
        (
            PATCH,
            "patch",
            {"input": "*** a\n+1"},
            {"type": "custom_tool_call", "name": "patch", "input": "*** a\n+1"},
            "ok",
        ),
        (
            CRM,
            "mcp__crm__add",
            {"a": 1},
            {"type": "function_call", "namespace": "mcp__crm__", "name": "add"},
            "ok",
        ),
        (
            CRM,
            "mcp__crm__patch",
            {"input": "7"},
            {"type": "custom_tool_call", "namespace": "mcp__crm__", "input": "7"},
            "ok",
        ),
        (
            {"type": "local_shell"},
            "local_shell",
            {"command": ["ls", "-l"]},
            {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
            "ok",
        ),
        ({"type": "shell"}, "shell", {"commands": ["ls"]}, {"type": "shell_call"}, [{"stdout": "ok"}]),
        (
            {"type": "apply_patch"},
            "apply_patch",
            {"type": "delete_file", "path": "a"},
            {"type": "apply_patch_call", "operation": {"type": "delete_file", "path": "a"}},
            "ok",
        ),
        ({"type": "local_shell"}, "local_shell", {"command": "ls"}, {"type": "function_call"}, "ok"),
    ],
)
def test_a_call_has_its_tools_form_and_returns_to_the_model_as_written(
    serve, tool, name, arguments, item, output
):
    written = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()
    }
    template = "{% if messages[-1].role == 'tool' %}" + MIRROR + "{% endif %}A"
    server = serve(scripts={"A": [*call(name, **written), END]}, template=template)
    request = {"model": "any", "input": "hi", "tools": [tool]}
    events = list(server.client.responses.create(**request, stream=True))
    (made,) = events[-1].response.to_dict()["output"]
    assert made.items() >= item.items() and events[-2].item.to_dict() == made

    result = {"type": made["type"] + "_output", "call_id": made["call_id"], "output": output}
    _, turn, answered = server.shown(RESPONSES, request | {"input": [*user("hi"), made, result]})["messages"]
    assert turn["tool_calls"][0]["function"] == {"name": name, "arguments": arguments}
    assert answered["tool_call_id"] == turn["tool_calls"][0]["id"] and "ok" in answered["content"]


def test_a_custom_tools_regular_expression_is_enforced(serve):
    opening, closing = (
        "<tool_call>\n<function=pin>\n<parameter=input>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    )
    server = serve(scripts={"A": [opening, "no", END], "7": [closing, END]}, template=FORMS + "A")
    tool = {
        "type": "custom",
        "name": "pin",
        "format": {"type": "grammar", "syntax": "regex", "definition": "[4]7"},
    }
    (made,) = server.answer(RESPONSES, {"input": "hi", "tools": [tool], "temperature": 0, "max_tokens": 99})[
        "output"
    ]
    assert made["input"] == "47"


def test_a_call_may_leave_out_its_namespace(serve):
    server = serve(scripts={"A": [*call("add", a=1), END]}, template=FORMS + "A")
    (made,) = server.answer(RESPONSES, {"input": "hi", "tools": [CRM]})["output"]
    assert (made["namespace"], made["name"]) == ("mcp__crm__", "add")


def test_chats_have_custom_tools_too(serve):
    template = "{% if messages[-1].role == 'tool' %}" + MIRROR + "{% endif %}A"
    server = serve(scripts={"A": [*call("patch", input="+1"), END]}, template=template)
    tools = [
        {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    ]
    turn = (
        server.client.chat.completions.create(model="any", messages=user("hi"), tools=tools)
        .choices[0]
        .message
    )
    assert turn.tool_calls[0].custom.input == "+1"
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "ok"}
    shown = server.shown(CHAT, {"messages": [*user("hi"), turn.to_dict(), result], "tools": tools})
    assert shown["messages"][1]["tool_calls"][0]["function"] == {
        "name": "patch",
        "arguments": {"input": "+1"},
    }
    assert "start: /.+/" in json.dumps(shown["tools"])
