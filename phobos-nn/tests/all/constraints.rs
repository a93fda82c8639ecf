//! Answers and calls that are held to a form, from a model that writes at random.

use std::sync::atomic::{AtomicBool, Ordering};

use phobos_nn::{Constraint, Error, FinishReason, GenerateOptions, Message, Model, Tool, ToolChoice};
use serde_json::{Value as Json, json};

use crate::parrot::parrot;
use crate::tiny::{CHATML, FIRST_WORD, Tiny, save};
use crate::{cpu, is_alone};

/// What a template says when it teaches the JSON, XML, GLM and Llama forms.
const FORMS: [&str; 4] = [
    "<tool_call>",
    "<tool_call><function=f><parameter=p>",
    "<tool_call><arg_key>",
    "ipython \"parameters\":",
];
const CONTROL_TAGS: [&str; 3] = ["<think>", "</think>", "<tool_call>"];
/// The vocabulary has each many times, so that free text soon ends.
const CLOSERS: [&str; 8] = ["\"", "}", "]", ">", "</parameter>", "</arg_key>", "</arg_value>", "k>\n\n"];

/// Its template has `sign` in a comment, and writes `opening` at the start of the assistant's turn.
fn babbler(sign: &str, opening: &str) -> Model {
    let common =
        CLOSERS.iter().chain(&CONTROL_TAGS).chain(&["<function=", "</thin", "{"]).flat_map(|word| [word; 12]);
    let tiny = Tiny { layers: 1, width: 8, hidden: 8, head_size: 2, ..Tiny::default() };
    let tiny = Tiny { words: common.map(|word| word.as_bytes().to_vec()).collect(), ..tiny };
    let is_control = |id: usize| match id.checked_sub(FIRST_WORD as usize) {
        Some(word) => CONTROL_TAGS.iter().any(|tag| tag.as_bytes() == tiny.words[word]),
        None => id >= 256,
    };
    let types: Vec<i32> = (0..tiny.vocab_size()).map(|id| if is_control(id) { 3 } else { 1 }).collect();
    let mut writer = tiny.writer();
    writer.set("tokenizer.ggml.token_type", types);
    writer.set("tokenizer.chat_template", format!("{{# {sign} #}}{CHATML}{opening}").as_str());
    Model::load_with(save(&writer), &cpu().threads(1).context(2048)).unwrap()
}

/// A dozen turns that the model ended by itself.
#[track_caller]
fn turns(model: &Model, options: GenerateOptions) -> Vec<Message> {
    let options = options.temperature(100.0).top_k(0).top_p(1.0).min_p(0.0).max_tokens(1500);
    let turn = |seed| {
        let (mut session, options) = (model.session(), options.clone().seed(seed).speculate(seed % 2 == 0));
        let mut reply = session.chat(&[Message::user("u")], &options).unwrap();
        reply.text().unwrap();
        (reply.finish_reason() != Some(FinishReason::Length)).then(|| reply.message().clone())
    };
    let turns: Vec<Message> = (0..30).filter_map(turn).take(12).collect();
    assert_eq!(turns.len(), 12);
    turns
}

fn held_to(constraint: phobos_nn::Result<Constraint>) -> GenerateOptions {
    GenerateOptions::new().constraint(constraint.unwrap())
}

fn tool(name: &str, is_strict: bool, parameters: &Json) -> Tool {
    Tool::from_json(&json!({"name": name, "strict": is_strict, "parameters": parameters}).to_string())
        .unwrap()
}

fn refusal(model: &Model, options: &GenerateOptions) -> String {
    match model.session().chat(&[Message::user("u")], options).unwrap_err() {
        Error::InvalidArgument(message) => message,
        error => panic!("{error:?}"),
    }
}

fn order() -> Json {
    json!({"type": "object", "additionalProperties": false, "required": ["name", "count", "size", "at"],
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
    "properties": {
        "name": {"type": "string", "description": "Any"},
        "count": {"$ref": "#/$defs/digit"},
        "size": {"anyOf": [{"enum": ["S", "SM"]}, {"type": "null"}]},
        "at": {"type": "array", "items": {"$ref": "#/properties/count"}, "minItems": 2, "maxItems": 2},
        "gift": {"type": "boolean"},
    }})
}

#[track_caller]
fn assert_is_order(text: &str) {
    let order: Json = serde_json::from_str(text).unwrap();
    let is_digit = |value: &Json| value.as_u64().is_some_and(|number| number < 10);
    assert!(order["name"].is_string() && is_digit(&order["count"]), "{text}");
    assert!([json!("S"), json!("SM"), Json::Null].contains(order.get("size").unwrap()), "{text}");
    assert!(order["at"].as_array().unwrap().iter().map(is_digit).eq([true; 2]), "{text}");
    assert_eq!(order.as_object().unwrap().len(), 4 + usize::from(order["gift"].is_boolean()), "{text}");
}

#[test]
fn an_answer_keeps_to_a_schema_a_regex_or_a_grammar() {
    let model = babbler("", "");
    for turn in turns(&model, held_to(Constraint::json_schema(&format!("\u{FEFF}{}", order())))) {
        assert_is_order(&turn.content);
    }
    // The tags that are control tokens would not be shown, so they cannot count.
    for turn in turns(&model, held_to(Constraint::regex("[é😀]/[<>a-z_]{11}"))) {
        assert!(turn.content.starts_with(['é', '😀']) && turn.content.chars().count() == 13, "{turn:?}");
    }
    for turn in turns(&model, held_to(Constraint::grammar("start: \"(\" start \")\" | \"x\"\r\n"))) {
        let depth = turn.content.len() / 2;
        assert_eq!(turn.content, format!("{}x{}", "(".repeat(depth), ")".repeat(depth)));
    }
    let mut session = model.session();
    assert_eq!(session.complete("raw", &held_to(Constraint::regex("a{3}"))).unwrap().text().unwrap(), "aaa");
}

#[test]
fn thinking_is_free_and_only_the_answer_is_held() {
    for (opening, thinks) in [("<think>\n", true), ("", true), ("<think></think>", false)] {
        let turns = turns(&babbler("<think>", opening), held_to(Constraint::regex("yes|no")));
        assert!(turns.iter().all(|turn| ["yes", "no"].contains(&&*turn.content)), "{turns:?}");
        assert_eq!(turns.iter().any(|turn| turn.reasoning.len() > 3), thinks, "{opening}");
    }
    // A token may close the thinking and start the answer.
    let model = Model::load_with(save(&parrot(&["Hm", "</think>\nye", "s"])), &cpu()).unwrap();
    let mut session = model.session();
    let mut reply = session.chat(&[Message::user("u")], &held_to(Constraint::regex("yes|no"))).unwrap();
    assert_eq!((reply.text().unwrap().as_str(), reply.usage().generated_tokens), ("yes", 4));
}

#[test]
fn a_call_is_forced_and_a_strict_one_keeps_its_schema_in_every_form() {
    for form in FORMS {
        let model = babbler(form, "<think>");
        let offer = |choice| {
            let tools = [
                tool("order", true, &order()),
                tool("order_any", false, &order()),
                tool("now", true, &Json::Null),
            ];
            tools.into_iter().fold(GenerateOptions::new().tool_choice(choice), GenerateOptions::tool)
        };
        let required = turns(&model, offer(ToolChoice::Required));
        assert!(
            required.iter().all(|turn| turn.content.is_empty() && !turn.tool_calls.is_empty()),
            "{required:?}"
        );
        for call in required.iter().flat_map(|turn| &turn.tool_calls) {
            match call.name.as_str() {
                "order" => assert_is_order(&call.arguments),
                "now" => assert_eq!(call.arguments, "{}"),
                name => assert_eq!(name, "order_any"),
            }
        }
        for turn in turns(&model, offer(ToolChoice::Named("order".into()))) {
            assert_eq!((turn.tool_calls.len(), turn.content.as_str()), (1, ""), "{turn:?}");
            assert_is_order(&turn.tool_calls[0].arguments);
        }
    }
}

#[test]
fn a_model_that_is_free_to_answer_still_calls_a_strict_tool_rightly() {
    for form in FORMS {
        let (model, offer) = (babbler(form, ""), GenerateOptions::new().tool(tool("order", true, &order())));
        let prose = turns(&model, offer.clone().parallel_calls(false));
        assert!(prose.iter().any(|turn| !turn.content.is_empty()), "{form}");
        let held = turns(&model, offer.constraint(Constraint::json_schema(&order().to_string()).unwrap()));
        let answers: Vec<_> = held.iter().filter(|turn| turn.tool_calls.is_empty()).collect();
        answers.iter().for_each(|turn| assert_is_order(&turn.content));
        // Chance does not spell the start of a call that has no tag.
        assert!(!answers.is_empty() && (answers.len() < held.len() || form == FORMS[3]), "{form}: {held:?}");
        prose
            .iter()
            .chain(&held)
            .flat_map(|turn| &turn.tool_calls)
            .for_each(|call| assert_is_order(&call.arguments));
    }
}

#[test]
fn a_call_with_no_tag_and_an_answer_may_start_alike() {
    let options =
        held_to(Constraint::json_schema(r#"{"required": ["name"]}"#)).tool(tool("now", true, &Json::Null));
    for (rest, calls) in [([" \"now\", \"param", "eters\": {}}"], 1), ([" \"Bo\", ", "\"age\": 3}"], 0)] {
        let said = ["{\"", "name\":", rest[0], rest[1]];
        let mut writer = parrot(&said);
        writer.set("tokenizer.chat_template", format!("{{# {} #}}{CHATML}", FORMS[3]).as_str());
        let mut session = Model::load_with(save(&writer), &cpu()).unwrap().session();
        let mut reply = session.chat(&[Message::user("u")], &options).unwrap();
        assert_eq!(reply.text().unwrap(), if calls == 0 { said.concat() } else { String::new() });
        assert_eq!(reply.message().tool_calls.len(), calls);
    }
}

#[test]
fn smollm2_answers_within_a_schema() {
    let Some(folder) = std::env::var_os("PHOBOS_TEST_MODEL") else {
        return eprintln!("skipped: PHOBOS_TEST_MODEL does not name the SmolLM2-135M-Instruct folder");
    };
    let schema = json!({"type": "object", "properties": {"capital": {"type": "string", "maxLength": 20}},
        "required": ["capital"], "additionalProperties": false});
    let options = held_to(Constraint::json_schema(&schema.to_string())).temperature(0.0).max_tokens(40);
    let mut session = Model::load_with(folder, &cpu()).unwrap().session();
    let answer = session.chat(&[Message::user("What is the capital of France?")], &options).unwrap().text();
    assert_eq!(serde_json::from_str::<Json>(&answer.unwrap()).unwrap(), json!({"capital": "Paris"}));
}

#[test]
fn a_schema_fails_a_request_only_if_it_is_strict_and_then_by_name() {
    let of = |value: Json| json!({"type": "object", "properties": {"a": value}});
    let usual = [
        json!({"type": "object", "properties": {}}),
        of(json!({"type": "string", "maxLength": 100_000})),
        of(json!({"type": "string", "pattern": "[a-z]+\\d"})),
    ];
    let unique = of(json!({"type": "array", "uniqueItems": true}));
    let forced = |is_strict: bool, schema: &Json| {
        let options =
            GenerateOptions::new().tool(tool("fine", true, &order())).tool(tool("odd", is_strict, schema));
        options.tool_choice(ToolChoice::Required).max_tokens(3)
    };
    for (form, has_quotes) in FORMS.into_iter().zip([true, false, false, true]) {
        let model = babbler(form, "");
        let start =
            |options| _ = model.session().chat(&[Message::user("u")], &options).unwrap().text().unwrap();
        usual.iter().chain([&unique]).for_each(|schema| start(forced(false, schema)));
        usual[..if has_quotes { 3 } else { 1 }].iter().for_each(|schema| start(forced(true, schema)));
        let refused = [(&unique, "uniqueItems"), (&usual[1], "maxLength"), (&usual[2], "pattern")];
        for (schema, keyword) in &refused[..if has_quotes { 1 } else { 3 }] {
            let message = refusal(&model, &forced(true, schema));
            assert!(message.contains("`odd`") && message.contains(keyword), "{message}");
        }
    }
}

#[test]
fn a_bad_constraint_is_refused_with_its_cause() {
    let model = babbler("", "");
    for (constraint, cause) in [
        (Constraint::regex("(a"), "unclosed group"),
        (Constraint::grammar("start: absent"), "absent"),
        (Constraint::json_schema(r#"{"not": {}}"#), "not"),
        (Constraint::json_schema(r#"{"$ref": "elsewhere.json"}"#), "elsewhere.json"),
    ] {
        let message = refusal(&model, &held_to(constraint));
        assert!(message.starts_with("the constraint cannot") && message.contains(cause), "{message}");
    }
    for source in ["{", "[]", &"[".repeat(1000), &format!("{{}}{}", " ".repeat(1 << 20))] {
        assert!(matches!(Constraint::json_schema(source), Err(Error::InvalidArgument(_))));
    }
}

#[test]
fn the_longest_chains_of_rules_overflow_no_stack() {
    let link = |at: usize| (at.to_string(), json!({"$ref": format!("#/$defs/{}", at + 1)}));
    let links: Json = (0..8500).map(link).chain([("8500".into(), json!({"const": 1}))]).collect();
    let chain = |name: char| {
        let links: String = (0..19_000).map(|at| format!("{name}{at}:{name}{}\n", at + 1)).collect();
        Constraint::grammar(&format!("start: {name}0\n{links}{name}19000: \"1\""))
    };
    let constraints = [
        Constraint::json_schema(&json!({"$ref": "#/$defs/0", "$defs": links}).to_string()),
        chain('A'),
        chain('a'),
    ];
    let model = babbler("", "");
    let answer = move || {
        for constraint in constraints {
            match model.session().complete("a", &held_to(constraint)).and_then(|mut reply| reply.text()) {
                Ok(text) => assert_eq!(text.trim(), "1"),
                Err(error) => assert!(matches!(error, Error::InvalidArgument(_)), "{error}"),
            }
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(answer).unwrap().join().unwrap();
}

#[test]
fn the_hosts_panic_hook_survives() {
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    if is_alone() {
        std::panic::set_hook(Box::new(|_| WAS_CALLED.store(true, Ordering::Relaxed)));
        turns(&babbler("", ""), held_to(Constraint::regex("a")));
        assert!(
            std::panic::catch_unwind(|| panic!("the host's")).is_err() && WAS_CALLED.load(Ordering::Relaxed)
        );
    }
}
