"""The three dialects, through OpenAI's Python client, which here checks every answer against its types."""

import json

import pytest
from conftest import CHAT, user

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}},
    "required": ["a"],
    "additionalProperties": False,
}
ADD = {"name": "add", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": ADD}]
MOOD = {"name": "mood", "schema": {"enum": ["calm"]}}


def chat(server, text="hi", **fields):
    return server.client.chat.completions.create(**{"model": "any", "messages": user(text), **fields})


def test_an_answer_is_the_same_streamed_and_whole(server):
    whole = chat(server, store=False, extra_body={"unheard_of": [1]})
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Hello world", "stop")
    assert (whole.model, whole.usage.completion_tokens) == ("scripted", 4)
    chunks = list(chat(server, stream=True))
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", "Hello", " wor", "ld", None]


def test_a_stream_with_two_calls_has_the_shape_that_clients_expect(server):
    request = {
        "model": "any",
        "messages": user("sum"),
        "tools": TOOLS,
        "stream_options": {"include_usage": True},
    }
    with server.client.chat.completions.stream(**request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        choice = stream.get_final_completion().choices[0]
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices == [] and chunks[-1].usage.completion_tokens_details.reasoning_tokens == 1
    assert chunks[-1].timings["predicted_ms"] > 0
    calls = choice.message.tool_calls
    assert [(call.index, call.function.arguments) for call in calls] == [(0, '{"a":1}'), (1, '{"a":2}')]
    assert calls[0].id != calls[1].id
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        "Adding.",
        "Sums.",
    )
    with server.open(CHAT, request | {"stream": True}) as response:
        assert response.read().endswith(b"\n\ndata: [DONE]\n\n")


def test_a_tool_round_trip_reuses_its_prefix_across_a_side_request(server):
    first = chat(server, tools=TOOLS)
    turn = first.choices[0].message
    chat(server, "a title, please")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in turn.tool_calls]
    second = chat(server, messages=[*user("hi"), turn, *results], tools=TOOLS)
    assert second.choices[0].message.content == "Done."
    # The two prompts part at the letter that names the script.
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "fields, calls",
    [
        ({"tool_choice": "none"}, 0),
        ({"parallel_tool_calls": False}, 1),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}, "seed": 1}, 1),
    ],
)
def test_the_choice_of_tools(server, fields, calls):
    tools = [
        {
            "type": "function",
            "function": ADD | {"parameters": SCHEMA | {"properties": {"a": {"enum": [1, 2]}}}},
        }
    ]
    assert (
        len(chat(server, tools=tools, max_tokens=400, **fields).choices[0].message.tool_calls or []) == calls
    )


def test_limits_stops_thinking_and_formats(server):
    def answer(**fields):
        choice = chat(server, **fields).choices[0]
        return choice.message.content, choice.finish_reason

    assert answer(max_completion_tokens=2) == ("Hello wor", "length")
    assert answer(stop="orl") == answer(stop=["x", "orl"]) == ("Hello w", "stop")
    assert answer(reasoning_effort="none") == answer(
        messages=[{"role": "developer", "content": "a"}, *user([{"type": "text", "text": "b"}])]
    )
    assert chat(server, reasoning_effort="high").choices[0].message.reasoning_content == "Let me see."
    assert (
        json.loads(answer(response_format={"type": "json_schema", "json_schema": MOOD}, temperature=0)[0])
        == "calm"
    )


def test_sampling_follows_the_request_and_else_the_flags(serve):
    server = serve("--temp", "1000", "--top-k", "0", "--top-p", "1", "--min-p", "0", "-n", "8")

    def texts(**fields):
        return [choice.message.content for choice in chat(server, n=2, **fields).choices]

    assert texts(temperature=0) == ["Hello world"] * 2
    assert texts(seed=-5) == texts(seed=-5) != texts(seed=6) and len(set(texts(seed=1))) == 2
    looping, penalised = (
        chat(server, "loop", temperature=0, presence_penalty=penalty) for penalty in [0, 100]
    )
    assert (
        looping.choices[0].finish_reason == "length"
        and penalised.choices[0].message.content != looping.choices[0].message.content
    )
    streamed = [
        (choice.index, choice.delta.role)
        for chunk in chat(server, n=2, stream=True)
        for choice in chunk.choices
    ]
    assert [index for index, role in streamed if role] == [0, 1]


def test_log_probabilities(server):
    entries = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["Hello", " wor", "ld"]
    assert all(
        entry.logprob == entry.top_logprobs[0].logprob > -0.01 > entry.top_logprobs[1].logprob
        for entry in entries
    )
    streamed = [
        chunk.choices[0].logprobs for chunk in chat(server, logprobs=True, top_logprobs=2, stream=True)
    ]
    assert [entry for each in streamed if each for entry in each.content] == entries


def test_completions(server):
    def complete(prompt, **fields):
        return server.client.completions.create(model="any", prompt=prompt, **fields)

    assert [choice.text for choice in complete(["A", "D"], n=2).choices] == ["Hello world"] * 2 + [
        "Done."
    ] * 2
    assert complete([1, ord("D")]).choices[0].text == "Done."
    assert complete("def ", suffix="():").choices[0].text == "middle"
    assert complete("A", logprobs=1).choices[0].logprobs.text_offset == [0, 5, 9]
    # The client's types lack the null `finish_reason` that OpenAI itself streams.
    server.client._strict_response_validation = False
    assert "".join(chunk.choices[0].text for chunk in complete("A", stream=True)) == "Hello world"


def test_responses_make_a_tool_round_trip(server):
    request = {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function", **ADD}]}
    with server.client.responses.stream(input="sum", **request) as stream:
        numbers = [event.sequence_number for event in stream]
        first = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.output_text, first.output[3].arguments) == (
        "Sums.",
        "Adding.",
        '{"a":2}',
    )

    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "3"} for item in first.output[2:]
    ]
    second = server.client.responses.create(input=[*user("sum"), *first.output, *results], **request)
    assert (second.status, second.output_text) == ("completed", "Done.")

    # As a chat, the same conversation is the same prompt.
    calls = [
        {"id": item.call_id, "type": "function", "function": {"name": "add", "arguments": item.arguments}}
        for item in first.output[2:]
    ]
    turn = {"role": "assistant", "reasoning_content": "Sums.", "content": "Adding.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in calls]
    same = chat(
        server,
        messages=[{"role": "system", "content": "Be brief."}, *user("sum"), turn, *results],
        tools=TOOLS,
    )
    assert (
        same.usage.prompt_tokens
        == same.usage.prompt_tokens_details.cached_tokens + 1
        == second.usage.input_tokens
    )


def test_responses_may_be_cut_or_constrained(server):
    cut = server.client.responses.create(model="any", input="hi", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == (
        "incomplete",
        "max_output_tokens",
        "Hello wor",
    )
    mood = server.client.responses.create(
        model="any", input="hi", text={"format": {"type": "json_schema", **MOOD}}, temperature=0
    )
    assert json.loads(mood.output_text) == "calm"


def test_the_context_is_listed_under_three_names(serve):
    server = serve("--ctx", "1000", "--name", "a/b")
    (model,) = server.client.models.list()
    assert (model.context_length, model.max_model_len, model.meta["n_ctx"]) == (1000,) * 3
    assert server.client.models.retrieve("a/b") == model


def test_a_prompt_past_the_context_is_refused_before_any_stream(serve):
    server = serve("--ctx", "100")
    assert (
        server.client.completions.create(model="any", prompt="A" * 100).choices[0].finish_reason == "length"
    )
    status, error = server.refusal("/v1/completions", {"prompt": "A" * 101, "stream": True})
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert all(part in error["message"] for part in ["exceeds the available context size", "101", "100"])
    for path, body in [(CHAT, {"messages": user("a" * 100)}), ("/v1/responses", {"input": "a" * 100})]:
        assert server.refusal(path, body | {"stream": True})[1]["code"] == "context_length_exceeded"


def test_a_refusal_names_its_field(server):
    image = user([{"type": "image_url", "image_url": {}}])
    for path, fields, param in [
        (CHAT, {"messages": image}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{"role": "robot"}]}, "messages[0].role"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"logit_bias": {"9999": 5}}, "logit_bias.9999"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"max_tokens": "many"}, "max_tokens"),
        (CHAT, {"tools": [{"type": "computer"}]}, "tools[0].type"),
        (CHAT, {"tool_choice": "sometimes"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
        ("/v1/completions", {"echo": True}, "echo"),
        ("/v1/completions", {"prompt": None}, "prompt"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ]:
        status, error = server.refusal(
            path,
            {
                "messages": user("hi"),
                "prompt": "A" if path.endswith("v1/completions") else None,
                "input": "hi",
            }
            | fields,
        )
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
        assert param in error["message"]
    assert "temperature" in server.refusal(CHAT, {"messages": user("hi"), "temperature": -1})[1]["message"]
    assert (server.refusal("/chat")[0], server.refusal(CHAT)[0]) == (404, 405)
