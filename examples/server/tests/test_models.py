"""What real models write, and what their files and their clients' schemas hold."""

import json
from datetime import datetime

import pytest
from conftest import CHAT, COMPLETIONS, RESPONSES, asking
from scripted import END, FORMS, call

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>A"
)
STRING = {"type": "string"}


def function(name, strict=None, **properties):
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


WRITE = function("write", path=STRING, text=STRING)


def calls(server, route, tool, **fields):
    answer = server.answer(route, asking(route) | {"tools": [tool]} | fields)
    if route == CHAT:
        made = [each["function"] for each in answer["choices"][0]["message"].get("tool_calls", [])]
    else:
        made = [item for item in answer["output"] if item["type"] == "function_call"]
    return [json.loads(each["arguments"]) for each in made]


def unclosed(value, *words):
    return [word.replace(f"{value}\n</parameter>\n", f"{value}\n") for word in words]


FIRST, SECOND = {"path": "a.txt", "text": "hello"}, {"path": "b.txt", "text": "bye"}
QUOTING = {"path": "a", "text": "ends with </parameter> or </tool_call> here"}


@pytest.mark.parametrize(
    "words, expected",
    [
        (unclosed("hello", *call("write", **FIRST), "\n", *call("write", **SECOND)), [FIRST, SECOND]),
        (unclosed("hello", *call("write", **FIRST)), [FIRST]),
        (unclosed("a.txt", *call("write", **FIRST)), [FIRST]),
        (call("write", **QUOTING), [QUOTING]),
    ],
)
def test_a_dropped_closing_tag_joins_nothing(serve, words, expected):
    server = serve(scripts={"A": [*words, END]}, template=FORMS + TURNS)
    for route in [CHAT, RESPONSES]:
        for choice in ["auto", "required"]:
            assert calls(server, route, WRITE, tool_choice=choice, temperature=0, max_tokens=50) == expected


def test_a_list_in_pythons_spelling_is_a_list(serve, chat_route):
    server = serve(scripts={"A": [*call("tag", names="['red', 'blue']"), END]}, template=FORMS + TURNS)
    assert calls(server, chat_route, function("tag", names={"type": "array", "items": STRING})) == [
        {"names": ["red", "blue"]}
    ]


def test_calls_in_minicpms_form(serve, chat_route):
    template = (
        """{{ tools | tojson }} <function name="f"><param name="p"><![CDATA[v]]></param></function>""" + TURNS
    )
    words = [
        "<function",
        ' name="write">',
        "<param",
        ' name="path">a</param><param name="text"><![CDATA[1 < 2]]>',
    ]
    server = serve(
        scripts={"A": [*words, "</param></function>", END]},
        template=template,
        markers={"<function": 3, "<param": 3},
    )
    assert calls(server, chat_route, WRITE) == [{"path": "a", "text": "1 < 2"}]


@pytest.mark.parametrize("marker, kind", [(END, 4), (END, 1), ("<|observation|>", 3), ("<|user|>", 3)])
def test_an_end_marker_is_known_by_its_text(serve, marker, kind):
    eos = "<|endoftext|>"
    markers = {eos: 3, "<|observation|>": 3, "<|user|>": 3, marker: kind}
    server = serve(scripts={"A": ["Yes.", marker, "\nmore"]}, template=TURNS, markers=markers, eos=eos)
    assert [server.text(route) for route in [CHAT, COMPLETIONS, RESPONSES]] == ["Yes."] * 3
    assert server.answer(CHAT, asking(CHAT))["usage"]["prompt_tokens"] == len("user\nhi\nA") + 3


def test_a_stop_string_may_spell_a_control_token(serve, route):
    server = serve(scripts={"A": ["Hi.", "<|im_start|>", "user", "\nWhat", END]}, template=TURNS)
    for fields in [{"stop": ["<|im_start|>"]}, {"stop": "<|im_start|>user"}, {"stop_token_ids": [256]}]:
        assert server.text(route, **fields) == "Hi."
    assert server.text(route, stop="<|im_start|>system") == "Hi.user\nWhat"


def test_schemas_that_zod_and_pydantic_write(serve, chat_route):
    said = call("book", when="2027-01-02T03:04:05Z", note="x")
    server = serve(
        scripts={"A": [*said, END], "D": ['{"a": 1}', END]}, template=FORMS + "{{ 'A' if tools else 'D' }}"
    )
    record = {"type": "object", "propertyNames": STRING, "additionalProperties": {"type": "number"}}
    assert (
        server.text(chat_route, response_format={"type": "json_schema", "json_schema": {"schema": record}})
        == '{"a": 1}'
    )
    tool = function("book", True, when=STRING | {"format": "date-time"}, note=STRING | {"minLength": 1})
    (made,) = calls(server, chat_route, tool, max_tokens=200)
    assert datetime.strptime(made["when"], "%Y-%m-%dT%H:%M:%SZ").year == 2027 and made["note"] == "x"


def test_a_schema_with_501_optional_properties_works(serve, route):
    server = serve(scripts={"A": ['{"p7": 1', ', "p500": 2}', END]}, template=TURNS)
    schema = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(501)}}
    assert json.loads(server.text(route, json_schema=schema | {"additionalProperties": False})) == {
        "p7": 1,
        "p500": 2,
    }


def test_templates_as_people_save_them(serve):
    assert serve(template="{{\u00a0messages[0].content }}A").text(CHAT) == "Hello world"
    for template in [" ", "{# nothing #}"]:
        status, error = serve(template=template).refusal(CHAT, asking(CHAT))
        assert (status, error["code"]) == (400, "chat_template")
