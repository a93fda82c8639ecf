//! Parsing templates, schemas and tools under a limit on the address space.

use phobos_nn::{Error, GenerateOptions, Message, Model, Tool, ToolCall};
use phobos_testkit::tiny::CHATML;

use crate::chat::with_template;
use crate::is_alone;

/// Leaves the process so many MiB to map, or with `None` lifts the limit.
fn leave(spare: Option<u64>) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let used =
        status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap()
            << 10;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the system fills that structure, and then reads it.
    unsafe {
        libc::getrlimit(libc::RLIMIT_AS, &mut limit);
        limit.rlim_cur = spare.map_or(limit.rlim_max, |spare| used + (spare << 20));
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
    }
}

fn answer(model: &Model, options: GenerateOptions) -> phobos_nn::Result<String> {
    model.session().chat(&[Message::user("u")], &options.max_tokens(4))?.text()
}

#[test]
fn a_template_takes_the_stack_that_it_needs_and_is_parsed_again_if_there_was_none() {
    if is_alone() {
        leave(Some(60));
        let [usual, long] =
            [0, 8000].map(|links| with_template(&format!("{CHATML}{}", ".".repeat(links)), false));
        answer(&usual, GenerateOptions::new()).unwrap();
        assert!(matches!(long.chat_tokens(&[Message::user("u")]), Err(Error::OutOfHostMemory { .. })));
        leave(None);
        assert!(long.chat_tokens(&[Message::user("u")]).unwrap().len() > 8000);
    }
}

#[test]
fn json_whose_values_would_not_fit_is_refused_before_it_is_parsed() {
    if is_alone() {
        let (model, json) =
            (with_template(CHATML, false), format!(r#"{{"name": "f", "a": [{}0]}}"#, "0,".repeat(4 << 20)));
        let mut turn = Message::assistant("");
        turn.tool_calls.push(ToolCall::new("1", "f", &json));
        leave(Some(100));
        for error in [
            Tool::from_json(&json).unwrap_err(),
            answer(&model, GenerateOptions::new().template_variable("a", &json)).unwrap_err(),
            model.chat_tokens(&[turn]).unwrap_err(),
        ] {
            assert!(matches!(error, Error::OutOfHostMemory { .. }), "{error}");
        }
    }
}

#[test]
#[cfg(feature = "constraints")]
fn schemas_take_turns_at_the_stacks_and_one_that_found_none_works_later() {
    if is_alone() {
        let model = with_template(CHATML, false);
        let answer = |padding: usize| {
            let schema = format!(r#"{{"const": 1, "description": "{}"}}"#, " ".repeat(padding));
            answer(&model, GenerateOptions::new().constraint(phobos_nn::Constraint::json_schema(&schema)?))
        };
        leave(Some(100));
        assert!(matches!(answer(250_000), Err(Error::OutOfHostMemory { .. })));
        leave(Some(4000));
        let start = std::sync::Barrier::new(32);
        std::thread::scope(|scope| {
            for client in 0..32 {
                let start = &start;
                scope.spawn(move || {
                    start.wait();
                    assert_eq!(answer(client * 8000).unwrap().trim(), "1");
                });
            }
        });
    }
}
