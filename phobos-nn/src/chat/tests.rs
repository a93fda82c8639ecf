//! Replies as events, with the output cut at every byte.

use serde_json::{Value as Json, json};

use super::calls::Form;
use super::{Parser, Tool};
use crate::Event;
use crate::events::EventStream;

const EDIT: &str = r##"{"name": "edit", "parameters": {"type": "object",
    "$defs": {"place": {"type": "object"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]}},
    "properties": {
        "text": {"type": "string"}, "code": {"type": "string"}, "count": {"type": ["integer", "null"]},
        "where": {"anyOf": [{"type": "object"}, {"type": "null"}]}, "near": {"$ref": "#/$defs/place"},
        "force": {"type": "boolean"}, "level": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}}}}"##;

/// How a reply comes about.
#[derive(Clone, Copy)]
struct Setting {
    form: Form,
    prompt: &'static str,
    is_whole: bool,
    stop: Option<&'static str>,
}

fn form(form: Form) -> Setting {
    Setting { form, prompt: "assistant\n", is_whole: true, stop: None }
}

fn in_thinking(of: Form) -> Setting {
    Setting { prompt: "assistant\n<think>\n", ..form(of) }
}

impl Setting {
    fn stream(self) -> EventStream {
        let parser = Parser::new(self.prompt, true, Some(self.form), &[Tool::from_json(EDIT).unwrap()]);
        EventStream::new(parser, self.stop.into_iter().map(String::from).collect(), true)
    }

    /// `[reasoning, answer, [[name, arguments], ..]]`.
    fn read<'a>(self, tokens: impl Iterator<Item = &'a [u8]>) -> Json {
        let mut stream = self.stream();
        tokens.for_each(|token| stream.push(token, false));
        stream.end(self.is_whole);
        while let Some(event) = stream.take() {
            assert!(!matches!(event, Event::Text(text) | Event::Reasoning(text) if text.is_empty()));
        }
        let message = stream.message();
        let arguments = |text: &str| serde_json::from_str::<Json>(text).unwrap();
        let calls = message.tool_calls.iter().map(|call| json!([call.name, arguments(&call.arguments)]));
        json!([message.reasoning, message.content, calls.collect::<Json>()])
    }

    #[track_caller]
    fn check(self, output: &str, expected: Json) {
        let bytes = output.as_bytes();
        assert_eq!(self.read(bytes.chunks(1)), expected, "{output:?}, byte by byte");
        for cut in 0..=bytes.len() {
            assert_eq!(
                self.read([&bytes[..cut], &bytes[cut..]].into_iter()),
                expected,
                "{output:?}, cut at {cut}"
            );
        }
    }
}

/// A call of `edit` as the form's template writes it.
fn call(form: Form, arguments: &[(&str, &str)]) -> String {
    let each = |write: fn(&str, &str) -> String| {
        arguments.iter().map(|(key, value)| write(key, value)).collect::<String>()
    };
    let object: Json = arguments.iter().copied().collect();
    match form {
        Form::Json => format!("<tool_call>\n{}\n</tool_call>", json!({"name": "edit", "arguments": object})),
        Form::Llama => json!({"name": "edit", "parameters": object}).to_string(),
        Form::Xml => {
            let parameters = each(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
            format!("<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>")
        }
        Form::Glm => {
            let pairs =
                each(|key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"));
            format!("<tool_call>edit\n{pairs}</tool_call>")
        }
    }
}

const TAGGED: [Form; 3] = [Form::Json, Form::Xml, Form::Glm];

#[test]
fn thinking_is_separated_however_it_is_laid_out() {
    let (fresh, open) = (form(Form::Json), in_thinking(Form::Json));
    open.check("a</think>b", json!(["a", "b", []]));
    open.check("é < 1\n\n2\n</think>\n\n  b <think>\n", json!(["é < 1\n\n2", "  b <think>\n", []]));
    open.check("never closed </thi", json!(["never closed </thi", "", []]));
    fresh.check("\n<think>\na\n</think>\n\nb", json!(["a", "b", []]));
    fresh.check("<think></think>\nb", json!(["", "b", []]));
    fresh.check("<thin air <é", json!(["", "<thin air <é", []]));
    fresh.check("<thi", json!(["", "<thi", []]));
}

#[test]
fn calls_follow_thinking_and_text_in_every_form() {
    for of in TAGGED {
        let (first, second) = (call(of, &[("text", "é")]), call(of, &[]));
        let calls = json!([["edit", {"text": "é"}], ["edit", {}]]);
        in_thinking(of).check(&format!("a</think>b{first}{second}"), json!(["a", "b", calls]));
        form(of).check(&format!("b\n\n{first}\n{second}\n"), json!(["", "b", calls]));
        form(of).check(&format!("b\n{first}\nc{second}"), json!(["", "b\nc", calls]));
    }
    let bare = call(Form::Llama, &[("text", "}")]);
    form(Form::Llama).check(&format!("\n{bare}\n"), json!(["", "", [["edit", {"text": "}"}]]]));
}

#[test]
fn a_call_arrives_with_its_closing_tag() {
    for of in TAGGED {
        let mut stream = form(of).stream();
        stream.push(format!("b{}", call(of, &[])).as_bytes(), false);
        assert_eq!(stream.take(), Some(Event::Text("b".into())));
        assert!(matches!(stream.take(), Some(Event::ToolCall(call)) if call.arguments == "{}"));
    }
}

#[test]
fn a_call_in_thinking_counts_only_if_the_turn_ends_there() {
    for of in TAGGED {
        let call = call(of, &[("code", "c"), ("text", "t")]);
        in_thinking(of)
            .check(&format!("a\n{call}\n"), json!(["a", "", [["edit", {"code": "c", "text": "t"}]]]));
        let quoted = format!("a {call} or <tool_call>?");
        in_thinking(of).check(&format!("{quoted}</think>b"), json!([quoted, "b", []]));
        Setting { is_whole: false, ..in_thinking(of) }.check(&call, json!([call, "", []]));
    }
}

#[test]
fn a_value_keeps_its_white_space_and_may_hold_tags() {
    let tags = "a</tool_call> </function> </parameter>. </arg_value>. <tool_call></think>";
    for of in TAGGED {
        for text in ["  x = 1\n", "\n\n", "", "\"quoted\"", tags] {
            let expected = json!(["", "", [["edit", {"text": text, "code": "c"}]]]);
            form(of).check(&call(of, &[("text", text), ("code", "c")]), expected);
        }
    }
}

#[test]
fn an_unquoted_value_gets_its_type_from_the_schema() {
    for (key, text, value) in [
        ("code", "007", json!("007")),
        ("code", "7", json!("7")),
        ("code", "{\"a\": null}", json!("{\"a\": null}")),
        ("count", "3", json!(3)),
        ("count", "None", json!(null)),
        ("count", "many", json!("many")),
        ("where", "{\"line\": 3}", json!({"line": 3})),
        ("near", "{}", json!({})),
        ("near", "3", json!("3")),
        ("force", "True", json!(true)),
        ("level", "2", json!("2")),
        ("loop", "2", json!(2)),
        ("unknown", "[1]", json!([1])),
    ] {
        for of in [Form::Xml, Form::Glm] {
            form(of).check(&call(of, &[(key, text)]), json!(["", "", [["edit", {key: value}]]]));
        }
    }
}

#[test]
fn a_call_that_is_cut_off_stays_text() {
    for of in [Form::Json, Form::Xml, Form::Glm, Form::Llama] {
        let call = call(of, &[("text", "abc")]);
        for cut in 1..call.len() {
            let read = Setting { is_whole: false, ..form(of) }.read([&call.as_bytes()[..cut]].into_iter());
            assert_eq!(read, json!(["", call[..cut], []]));
        }
    }
}

#[test]
fn a_malformed_call_stays_text_and_spoils_no_other() {
    for (of, broken) in [
        (Form::Json, "<tool_call>{\"name\": \"edit\", \"arguments\": {}</tool_call>"),
        (Form::Json, "<tool_call>{\"name\": \"edit\", \"arguments\": 3}</tool_call>"),
        (Form::Xml, "<tool_call><function=edit>oops</function></tool_call>"),
        (Form::Glm, "<tool_call>two words</tool_call>"),
    ] {
        form(of).check(&format!("{broken}\n{}", call(of, &[])), json!(["", broken, [["edit", {}]]]));
    }
    form(Form::Glm).check("the <tool_call> tag", json!(["", "the <tool_call> tag", []]));
    for answer in ["{\"name\": \"Ada\"}", "{\"born\": 1815}", "{"] {
        form(Form::Llama).check(answer, json!(["", answer, []]));
    }
}

#[test]
fn the_slips_that_models_make_are_forgiven() {
    let expected = json!(["", "", [["edit", {"text": "t"}]]]);
    for of in TAGGED {
        form(of).check(call(of, &[("text", "t")]).strip_suffix("</tool_call>").unwrap(), expected.clone());
    }
    form(Form::Xml).check(&call(Form::Xml, &[("text", "t")])["<tool_call>".len()..], expected.clone());
    form(Form::Json)
        .check(r#"<tool_call>{"arguments": "{\"text\": \"t\"}", "name": "edit"}</tool_call>"#, expected);
}

#[test]
fn a_stop_string_cuts_the_answer_alone() {
    let setting = Setting { stop: Some("\n"), ..in_thinking(Form::Xml) };
    let call = call(Form::Xml, &[]);
    setting.check(&format!("a\nb\n</think>\n\nc\nd{call}"), json!(["a\nb", "c", []]));
    setting.check(&format!("</think>\n\n{call}"), json!(["", "", [["edit", {}]]]));
}

#[test]
fn tags_that_are_control_tokens_are_read_and_other_control_tokens_are_not() {
    let mut stream = in_thinking(Form::Json).stream();
    for (token, is_control) in [("a", false), ("</think>", true), ("<|pad|>", true), ("b", false)] {
        stream.push(token.as_bytes(), is_control);
    }
    let events: Vec<Event> = std::iter::from_fn(|| stream.take()).collect();
    assert_eq!(events, [Event::Reasoning("a".into()), Event::Text("b".into())]);
}
