"""Fields as the clients of OpenAI, llama.cpp and vLLM send them: each is honoured or refused."""

import json

import pytest
from conftest import CHAT, COMPLETIONS, MIRROR, RESPONSES, asking, user
from scripted import END, FORMS, SCRIPTS

CALM = {"enum": ["calm"]}
# The first token that the scripts add, after the bytes and the control tokens.
HELLO = 261
FLAT = ["--temp", "1000", "--top-p", "1", "--min-p", "0", "-n", "8"]


def conversation(route, messages):
    return {"messages" if route == CHAT else "input": messages}


def prompt_tokens(server, route, body):
    usage = server.answer(route, body | {"max_tokens": 1})["usage"]
    return usage.get("prompt_tokens", usage.get("input_tokens"))


def test_values_that_ask_for_nothing_are_taken(server, route):
    unset = {
        **{"max_tokens": -1, "n_predict": -2, "max_output_tokens": -1, "top_k": -1, "seed": -1, "n": 1.0},
        **{
            "logit_bias": [],
            "stop": "",
            "grammar": "",
            "response_format": {},
            "tools": [],
            "stop_token_ids": [],
        },
        **{
            "typical_p": 1,
            "tfs_z": 1.0,
            "mirostat": 0,
            "mirostat_tau": 5,
            "dry_multiplier": 0.0,
            "dry_base": 1.75,
        },
        **{
            "xtc_probability": 0,
            "top_n_sigma": -1,
            "dynatemp_range": 0,
            "min_keep": 0,
            "n_probs": 0,
            "lora": [],
        },
        **{"ignore_eos": False, "min_tokens": 0, "echo": False, "best_of": 1, "skip_special_tokens": True},
        **{
            "cache_prompt": True,
            "id_slot": -1,
            "priority": 0,
            "repeat_last_n": -1,
            "structured_outputs": None,
        },
        "samplers": [
            "penalties",
            "dry",
            "top_n_sigma",
            "top_k",
            "typ_p",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ],
    }
    assert server.text(route, **unset) == "Hello world"


def test_aliases_are_honoured(server, route):
    for name in ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"]:
        assert server.text(route, **{name: 2.0}) == "Hello wor"
    assert server.text(route, max_completion_tokens=-1, max_tokens=1, priority=5) == "Hello"
    assert server.text(route, stop_sequences=["orl"]) == "Hello w"
    for bias in [{"33": 100}, [[33, 100]], {"!": 100}, [["!", 60], [33.0, 60]]]:
        assert server.text(route, logit_bias=bias, max_tokens=3) == "!!!"
    assert server.text(route, logit_bias=[[HELLO, False], [33, 20]], max_tokens=1) == "!"


def test_ignore_eos_runs_to_the_limit(server):
    answer = server.answer(COMPLETIONS, {"prompt": "A", "ignore_eos": True, "max_tokens": 9})
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (9, "length")


def test_the_window_of_penalties_and_the_list_of_samplers(server):
    def looping(**fields):
        return server.text(
            COMPLETIONS, prompt="L", max_tokens=6, temperature=0, presence_penalty=100, **fields
        )

    unpenalised = " againL" * 3
    assert looping(repeat_last_n=1) == looping(samplers=["top_k", "temperature"]) == unpenalised
    assert looping(repeat_last_n=-1) == looping() != unpenalised


def test_what_cannot_be_honoured_is_refused_by_name(server, route):
    for name, value in {
        **{"typical_p": 0.9, "mirostat": 2, "dry_multiplier": 0.8, "xtc_probability": 0.5, "top_n_sigma": 1},
        **{"dynatemp_range": 0.5, "lora": [{"id": 0, "scale": 1}], "samplers": ["temperature", "top_p"]},
        **{
            "min_tokens": 5,
            "bad_words": ["a"],
            "allowed_token_ids": [1],
            "use_beam_search": True,
            "best_of": 2,
        },
        **{"include_stop_str_in_output": True, "skip_special_tokens": False, "truncate_prompt_tokens": 9},
        **{
            "chat_template": "a",
            "prompt_logprobs": 0,
            "reasoning_format": "none",
            "thinking_token_budget": 0,
        },
        **{
            "functions": [{"name": "f"}],
            "web_search_options": {},
            "priority": -1,
            "max_tokens": 1.5,
            "echo": True,
        },
    }.items():
        status, error = server.refusal(route, asking(route) | {name: value})
        assert (status, error["param"]) == (400, name) and name in error["message"]
    for fields, param in [
        ({"stop_token_ids": [65]}, "stop_token_ids[0]"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"json_schema": CALM, "guided_regex": "a"}, "guided_regex"),
    ]:
        assert server.refusal(route, asking(route) | fields)[1]["param"] == param


def test_every_spelling_of_a_constraint_is_enforced(serve, route):
    server = serve(template="A")
    gbnf = 'root ::= quote "calm" quote\nquote ::= ["]'
    for fields in [
        {"grammar": gbnf},
        {"grammar": '%llguidance {}\nstart: /"calm"/'},
        {"json_schema": CALM},
        {"response_format": {"type": "json_object", "schema": CALM}},
        {"response_format": {"type": "json_object"}, "json_schema": CALM},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CALM}}},
        {"guided_json": json.dumps(CALM)},
        *(
            fields
            for name, value in {
                "json": CALM,
                "regex": '"calm"',
                "choice": ['"calm"'],
                "grammar": gbnf,
            }.items()
            for fields in [{f"guided_{name}": value}, {"structured_outputs": {name: value}}]
        ),
    ]:
        assert server.text(route, temperature=0, max_tokens=99, **fields).strip() == '"calm"', fields
    assert server.text(route, guided_choice=["a.*|(é) /"]) == "a.*|(é) /"
    assert server.text(route, structured_outputs={"json_object": True}, max_tokens=1).startswith("{")


def test_every_key_of_chat_template_kwargs_is_a_variable(serve, chat_route):
    template = (
        "{% for m in messages %}{{ m.reasoning_content if preserve_thinking else '' }}"
        "{{ m.content }}{% endfor %}"
    )
    server = serve(template=template)
    turn = [{"role": "assistant", "content": "ok", "reasoning_content": "0123456789"}]
    if chat_route == RESPONSES:
        turn.insert(0, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "0123456789"}]})
    body = conversation(chat_route, [*user("hi"), *turn, *user("hi")])
    assert prompt_tokens(server, chat_route, body) == 6
    assert (
        prompt_tokens(server, chat_route, body | {"chat_template_kwargs": {"preserve_thinking": True}}) == 16
    )


def test_the_template_gets_a_messages_name(serve):
    message = {"role": "user", "content": "hi", "name": "Ada"}
    assert serve(template=MIRROR).shown(CHAT, {"messages": [message]})["messages"] == [message]


def test_the_template_gets_the_effort_or_the_nearest_that_it_takes(serve, chat_route):
    server = serve(
        template="{% set effort = reasoning_effort | default('xhigh') %}"
        "{% if effort not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('no such effort') }}{% endif %}"
        "{{ {'low': 'A', 'medium': 'D', 'xhigh': 'L'}[effort] }}"
    )
    for effort, text in [("low", "Hello"), ("minimal", "Hello"), ("medium", "Done."), ("max", " again")]:
        for fields in [{"reasoning_effort": effort}, {"reasoning": {"effort": effort}}]:
            assert server.text(chat_route, max_tokens=1, **fields) == text


def test_switches_for_thinking(serve, chat_route):
    server = serve("--thinking", "on")
    assert server.text(chat_route) == "Seen."
    for off in [{"think": False}, {"thinking": {"type": "disabled"}}, {"reasoning": {"enabled": False}}]:
        assert server.text(chat_route, **off) == "Hello world"
    assert "Let me" not in json.dumps(
        server.answer(chat_route, asking(chat_route) | {"include_reasoning": False})
    )


def test_a_prefilled_answer_is_continued(server, chat_route):
    def text(start, **fields):
        messages = [*user("hi"), {"role": "assistant", "content": "It is D"} | start]
        return server.text(chat_route, **conversation(chat_route, messages), **fields)

    assert text({}) == text({}, continue_final_message=True, add_generation_prompt=False) == "Done."
    assert text({}, continue_final_message=False) == text({}, add_generation_prompt=True) == "Hello world"
    assert server.refusal(chat_route, asking(chat_route) | {"continue_final_message": True})[0] == 400
    if chat_route == RESPONSES:
        parts = {"content": [{"type": "output_text", "text": "It is D"}]}
        assert text(parts) == text({"status": "completed"}) == "Hello world"
        assert text(parts | {"status": "incomplete"}) == text(parts, continue_final_message=True) == "Done."


def test_sampling_comes_from_the_request_then_a_flag_then_the_file(serve, route):
    def count(server, **fields):
        return len({server.text(route, **fields) for _ in range(6)})

    keys = {"general.sampling.top_k": 1}
    by_file, by_flag = serve(*FLAT, keys=keys), serve(*FLAT, "--top-k", "0", keys=keys)
    assert count(by_file) == count(by_flag, top_k=1) == 1
    assert count(by_flag) == count(by_file, top_k=-1) == count(by_flag, seed=-1) == 6


def test_half_a_surrogate_pair_is_a_replacement_character(serve, server):
    text = "\ude00\ud83d \U0001f600 \\ud83d \ud83d\U0001f600 \ud83d"
    mended = "\ufffd\ufffd \U0001f600 \\ud83d \ufffd\U0001f600 \ufffd"
    arguments = json.dumps({"a": text})
    turn = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": arguments}}],
    }
    item = {"type": "function_call", "call_id": "1", "name": "f", "arguments": arguments}
    mirror = serve(template=MIRROR)
    for route, last in [(CHAT, turn), (RESPONSES, item)]:
        question, answer = mirror.shown(route, conversation(route, [*user(text), last]))["messages"]
        assert question["content"] == answer["tool_calls"][0]["function"]["arguments"]["a"] == mended
    assert prompt_tokens(server, COMPLETIONS, {"prompt": text}) == len(mended.encode())


def listed(route, answer):
    """The tokens that an answer or a chunk has log-probabilities for."""
    if route == RESPONSES:
        parts = [item["content"][0] for item in answer.get("output", []) if item["type"] == "message"]
        deltas = [answer] if answer.get("type") == "response.output_text.delta" else []
        return [entry["token"] for holder in parts + deltas for entry in holder["logprobs"]]
    logprobs = answer["choices"][0]["logprobs"] or {"content": []}
    return [entry["token"] for entry in logprobs["content"]] if route == CHAT else logprobs["tokens"]


@pytest.mark.parametrize(
    "fields, tokens",
    [
        ({}, ["Hello", " wor", "ld"]),
        ({"stop": "orl"}, ["Hello", " w"]),
        ({"enable_thinking": True}, ["Seen."]),
        ({"tools": [{"type": "function", "name": "add"}]}, ["Adding."]),
    ],
)
def test_log_probabilities_are_those_of_the_answer(server, chat_route, fields, tokens):
    body = asking(chat_route) | fields | {"top_logprobs": 1}
    assert listed(chat_route, server.answer(chat_route, body)) == tokens
    assert [
        token for event in server.events(chat_route, body) for token in listed(chat_route, event)
    ] == tokens


def test_offsets_count_the_characters_of_the_text(serve):
    script = ["<|im_start|>", "é", b"\xe2\x82", b"\xac!", "\n", END]
    server, body = serve(scripts=SCRIPTS | {"A": script}, template=FORMS), {"prompt": "A", "logprobs": 0}
    (choice,) = server.answer(COMPLETIONS, body)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("é€!\n", [0, 1, 1, 3])
    chunks = [event["choices"][0]["logprobs"] for event in server.events(COMPLETIONS, body)]
    assert [offset for chunk in chunks for offset in chunk["text_offset"]] == [0, 1, 1, 3]
