//! A chat in which the model may look into a shop's stock. It takes a model whose template has tools:
//! `cargo run --release -p phobos-example --bin tool -- MODEL "Do you have any rope?"`.

use std::io::{Write, stdout};

use anyhow::{Result, bail};
use phobos_nn::{GenerateOptions, Message, Model, Tool, ToolCall};
use serde_json::Value;

const STOCK: [(&str, u32); 3] = [("rope", 3), ("lantern", 1), ("apple", 40)];
const COUNT_STOCK: &str = r#"{
    "name": "count_stock",
    "description": "How many of an item the shop has",
    "parameters": {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
}"#;
/// A model may keep calling tools for ever.
const MAX_ROUNDS: usize = 8;

/// A mistake goes back to the model as the result, so that it can try again.
fn run(call: &ToolCall) -> String {
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    match (call.name.as_str(), arguments["item"].as_str()) {
        ("count_stock", Some(item)) => {
            let found = STOCK.iter().find(|(name, _)| name.eq_ignore_ascii_case(item));
            found.map_or(0, |&(_, count)| count).to_string()
        }
        _ => "error: the only tool is count_stock, and it takes an item".to_owned(),
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let [_, model, question] = &arguments[..] else { bail!("usage: tool MODEL QUESTION") };
    let mut session = Model::load(model)?.session();
    let options = GenerateOptions::new().tool(Tool::from_json(COUNT_STOCK)?).thinking(false);
    let mut messages = vec![Message::system("You keep a shop."), Message::user(question.to_string_lossy())];

    for _ in 0..MAX_ROUNDS {
        // The session reads only what is new in the conversation.
        let mut reply = session.chat(&messages, &options)?;
        for piece in &mut reply {
            write!(stdout(), "{}", piece?)?;
            stdout().flush()?;
        }
        let turn = reply.message();
        if turn.tool_calls.is_empty() {
            return Ok(writeln!(stdout())?);
        }
        messages.push(turn.clone());
        for call in &turn.tool_calls {
            let result = run(call);
            eprintln!("[{}({}) = {result}]", call.name, call.arguments);
            messages.push(Message::tool_result(&call.id, result));
        }
    }
    bail!("the model still calls tools after {MAX_ROUNDS} rounds")
}
