//! Replies as events, with the output cut at every byte.

use serde_json::{Value as Json, json};

use super::{Parser, Tool, forms};
use crate::text::events::EventStream;
use crate::{Event, GenerateOptions};

const EDIT: &str = r##"{"name": "edit", "parameters": {"type": "object",
    "$defs": {"place": {"type": "object"}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}, {"$ref": "#/$defs/loop"}]}},
    "properties": {
        "text": {"type": "string"}, "code": {"type": "string"}, "count": {"type": ["integer", "null"]},
        "where": {"anyOf": [{"type": "object"}, {"type": "null"}]}, "near": {"$ref": "#/$defs/place"},
        "names": {"type": "array"}, "ratio": {"type": "number"}, "version": {"type": ["integer", "string"]},
        "force": {"type": "boolean"}, "level": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"}}}}"##;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Json,
    Xml,
    Glm,
    MiniCpm,
    Llama,
    Glm0414,
}

const DESCRIPTIONS: [&forms::Form; 6] =
    [&forms::JSON, &forms::XML, &forms::GLM, &forms::MINICPM, &forms::LLAMA, &forms::GLM_0414];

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
        let parser = Parser::new(
            self.prompt,
            true,
            Some(DESCRIPTIONS[self.form as usize]),
            &[Tool::from_json(EDIT).unwrap()],
        );
        EventStream::new(
            parser,
            &self.stop.into_iter().fold(GenerateOptions::new().logprobs(0), GenerateOptions::stop).text,
        )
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
        let tiled = stream
            .answer_tokens()
            .iter()
            .try_fold(0, |at, token| (token.bytes.start == at).then_some(token.bytes.end));
        assert_eq!(tiled, Some(message.content.len()));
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
        Form::Glm0414 => format!("edit\n{object}"),
        Form::Xml => {
            let parameters = each(|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"));
            format!("<tool_call>\n<function=edit>\n{parameters}</function>\n</tool_call>")
        }
        Form::Glm => {
            let pairs =
                each(|key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"));
            format!("<tool_call>edit\n{pairs}</tool_call>")
        }
        Form::MiniCpm => {
            let parameters = each(|key, value| match value.contains(['<', '&', '\n']) {
                true => format!("<param name=\"{key}\"><![CDATA[{value}]]></param>"),
                false => format!("<param name=\"{key}\">{value}</param>"),
            });
            format!("<function name=\"edit\">{parameters}</function>")
        }
    }
}

const TAGGED: [Form; 4] = [Form::Json, Form::Xml, Form::Glm, Form::MiniCpm];
const UNQUOTED: [Form; 3] = [Form::Xml, Form::Glm, Form::MiniCpm];
const ALL: [Form; 6] = [Form::Json, Form::Xml, Form::Glm, Form::MiniCpm, Form::Llama, Form::Glm0414];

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
        ("unknown", "(1)", json!("(1)")),
        ("version", "2", json!(2)),
        ("version", "1.10", json!("1.10")),
        ("code", "['red']", json!("['red']")),
    ] {
        for of in UNQUOTED {
            form(of).check(&call(of, &[(key, text)]), json!(["", "", [["edit", {key: value}]]]));
        }
    }
}

#[test]
fn a_call_that_is_cut_off_stays_text() {
    for of in ALL {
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
        let call = call(of, &[("text", "t")]);
        form(of).check(&call[..call.rfind("</").unwrap()], expected.clone());
    }
    form(Form::Xml).check(&call(Form::Xml, &[("text", "t")]).replace('\n', "\r\n"), expected.clone());
    form(Form::MiniCpm)
        .check("<function  name='edit'>\n <param name='text'>t</param>\n</function>", expected.clone());
    form(Form::Json)
        .check("<tool_call>{'name': 'edit', 'arguments': {'text': 't',}}</tool_call>", expected.clone());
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

/// `text` without each of its closing tags in turn.
fn with_a_tag_dropped(text: &str) -> impl Iterator<Item = String> {
    let tags = text
        .match_indices("</")
        .chain(text.match_indices("]]>"))
        .filter(|(at, _)| !text[*at..].starts_with("</arg_key"));
    tags.map(|(at, _)| [&text[..at], text[at..].split_once('>').unwrap().1].concat())
}

/// Dropping a tag that had a line to itself drops the line.
fn tidied(text: &str) -> String {
    text.replace("\n\n", "\n")
}

#[test]
fn one_dropped_closing_tag_changes_no_call() {
    for (of, text) in TAGGED.into_iter().flat_map(|of| [(of, "hello"), (of, "a < b")]) {
        let (first, second) =
            (call(of, &[("code", "a.txt"), ("text", text)]), call(of, &[("code", "b.txt"), ("text", "b&e")]));
        let calls = [
            json!(["edit", {"code": "a.txt", "text": text}]),
            json!(["edit", {"code": "b.txt", "text": "b&e"}]),
        ];
        for damaged in with_a_tag_dropped(&first).map(|text| tidied(&text)) {
            form(of).check(&damaged, json!(["", "", calls[..1]]));
            form(of).check(&format!("{damaged}\n{second}"), json!(["", "", calls]));
            form(of).check(&format!("{second}\n{damaged}"), json!(["", "", [calls[1], calls[0]]]));
            in_thinking(of).check(&format!("a\n{damaged}\n{second}"), json!(["a", "", calls]));
        }
    }
    let unclosed = "<tool_call>\n<function=edit>\n<parameter=text>\nhello\n</function>\n</tool_call>";
    let calls = [json!(["edit", {"text": "hello"}]), json!(["edit", {}])];
    form(Form::Xml).check(&format!("{unclosed}\nDone."), json!(["", "Done.", calls[..1]]));
    form(Form::Xml).check(&format!("{unclosed}\nAnd:{}", call(Form::Xml, &[])), json!(["", "And:", calls]));
}

#[test]
fn no_damage_to_one_call_gives_it_the_arguments_of_the_next() {
    for of in TAGGED {
        let (first, second) = (
            call(of, &[("code", "a.txt"), ("text", "he<llo")]),
            call(of, &[("code", "b.txt"), ("text", "b&e")]),
        );
        let cut_short = (0..first.len()).map(|length| first[..length].to_owned());
        let twice = with_a_tag_dropped(&first).flat_map(|text| with_a_tag_dropped(&text).collect::<Vec<_>>());
        for damaged in cut_short.chain(twice) {
            let text = format!("{damaged}\n{second}");
            let read = form(of).read(text.as_bytes().chunks(1));
            let (last, others) = read[2].as_array().unwrap().split_last().unwrap_or_else(|| panic!("{text}"));
            assert_eq!(last, &json!(["edit", {"code": "b.txt", "text": "b&e"}]), "{text}");
            assert!(!json!(others).to_string().contains("b.txt") && others.len() < 2, "{text}");
        }
    }
}

#[test]
fn a_quoted_tag_ends_no_value() {
    for of in TAGGED {
        for text in [
            "ends with </parameter> or </tool_call> here",
            "see <parameter=code> and <function=edit> or <tool_call>name</tool_call>.",
            "a\n<parameter=other>\nb\n<parameter=text>\nc",
            "a\n</function>\n</tool_call>\nb",
            "</parameter> </function> and </param> ]]> <![CDATA[ x",
        ] {
            form(of).check(
                &call(of, &[("text", text), ("code", "c")]),
                json!(["", "", [["edit", {"text": text, "code": "c"}]]]),
            );
        }
    }
    for of in UNQUOTED {
        let quoted = json!([call(of, &[("code", "c")])]);
        let output = call(of, &[("names", "@")]).replace('@', &quoted.to_string());
        form(of).check(&output, json!(["", "", [["edit", {"names": quoted}]]]));
        let calls = json!([["edit", {"names": "['a"}], ["edit", {"names": ["b"]}]]);
        form(of).check(
            &(call(of, &[("names", "['a")]) + &call(of, &[("names", "['b']")])),
            json!(["", "", calls]),
        );
    }
    let inner = call(Form::MiniCpm, &[("code", "c")]);
    form(Form::MiniCpm)
        .check(&call(Form::MiniCpm, &[("text", &inner)]), json!(["", "", [["edit", {"text": inner}]]]));
    let split = call(Form::MiniCpm, &[("text", "a]]]]><![CDATA[>b")]);
    form(Form::MiniCpm).check(&split, json!(["", "", [["edit", {"text": "a]]>b"}]]]));
}

fn arguments_of(of: Form, output: &str) -> String {
    let mut stream = form(of).stream();
    output.bytes().for_each(|byte| stream.push(&[byte], false));
    stream.end(true);
    let Some(Event::ToolCall(call)) = stream.take() else { panic!("{output}") };
    call.arguments
}

#[test]
fn values_keep_their_digits_and_may_be_spelled_as_in_python() {
    for (key, written, json) in [
        ("count", "123456789012345678901234567890123456789012", "123456789012345678901234567890123456789012"),
        ("ratio", "1.10", "1.10"),
        ("ratio", "-1e400", "-1e400"),
        (
            "names",
            "['red', \"it's\", 'a\\'b\\n\\x41\\d', (1.50, None, True),]",
            r#"["red","it's","a'b\nA\\d",[1.50,null,true]]"#,
        ),
        ("near", "{'a': {1: '\\ud83d\\ude00\\ud83d'}}", "{\"a\":{\"1\":\"😀\u{FFFD}\"}}"),
        ("code", "1.10", "\"1.10\""),
    ] {
        for of in ALL {
            // In the forms with quotes, this is the value as a string, and then as itself.
            let quoted = call(of, &[(key, written)]);
            let bare = call(of, &[(key, "@")]).replace("\"@\"", written).replace('@', written);
            for output in [quoted, bare] {
                assert_eq!(arguments_of(of, &output), format!("{{\"{key}\":{json}}}"), "{output}");
            }
        }
    }
}

#[test]
fn calls_that_are_turns_start_with_a_name() {
    let (setting, call) = (form(Form::Glm0414), call(Form::Glm0414, &[("text", "t")]));
    let read = json!(["edit", {"text": "t"}]);
    setting.check(&format!("{call}<|assistant|>{call}"), json!(["", "", [read, read]]));
    setting.check(&format!("\nWait.<|assistant|>{call}"), json!(["", "Wait.", [read]]));
    setting.check("\nedit it\n{}", json!(["", "edit it\n{}", []]));
}

#[test]
fn a_new_form_takes_only_a_description() {
    static FORM: forms::Form =
        forms::Form { wrapper: ["[CALL]", ""], after_name: "[ARGS]", starts_bare: false, ..forms::GLM_0414 };
    let parser = Parser::new("", false, Some(&FORM), &[Tool::from_json(EDIT).unwrap()]);
    let mut stream = EventStream::new(parser, &GenerateOptions::new().text);
    r#"[a][CALL]edit[ARGS]{"count": 1}"#.bytes().for_each(|byte| stream.push(&[byte], false));
    assert!(
        std::iter::from_fn(|| stream.take()).last().is_some_and(|event| matches!(event, Event::ToolCall(_)))
    );
    assert_eq!(
        (&*stream.message().content, &*stream.message().tool_calls[0].arguments),
        ("[a]", r#"{"count":1}"#)
    );
}

/// A parser that read its text again at each token would take hours.
#[test]
fn long_replies_are_read_a_byte_at_a_time() {
    for of in ALL {
        let call = call(of, &[("text", "@")]);
        let (start, _) = call.split_once('@').unwrap();
        for filler in [
            " ",
            "a",
            "</tool_call></function></parameter>x",
            "<tool_call>{'",
            "<![CDATA[",
            "\n<parameter=",
            start,
            &call,
        ] {
            let text = filler.repeat(100_000 / filler.len());
            for output in
                [format!("{start}{text}"), format!("{start}</parameter></arg_value></param>{text}x"), text]
            {
                assert_eq!(
                    form(of).read(output.as_bytes().chunks(1)),
                    form(of).read([output.as_bytes()].into_iter())
                );
            }
        }
    }
}

#[test]
fn a_stop_string_may_spell_a_control_token_in_the_answer() {
    for (stop, expected) in [
        ("<|im_start|>", "a\n"),
        ("\n<|im_start|>user", "a"),
        ("<|im_", "a\n"),
        ("|>us", "a\n"),
        ("<|im_start|>system", "a\nuser b"),
    ] {
        for parsed in [true, false] {
            let plain = || EventStream::new(None, &GenerateOptions::new().stop(stop).text);
            let mut stream = if parsed {
                Setting { stop: Some(stop), ..in_thinking(Form::Xml) }.stream()
            } else {
                plain()
            };
            let thinking = ["<|im_start|>", "user", "</think>"].into_iter().filter(|_| parsed);
            for token in thinking.chain(["a\n", "<|im_start|>", "user", " b"]) {
                stream.push(token.as_bytes(), token.starts_with('<'));
            }
            assert_eq!(stream.stopped(), !expected.ends_with('b'), "{stop}");
            stream.end(true);
            while stream.take().is_some() {}
            assert_eq!(stream.message().content, expected, "{stop}");
        }
    }
}
