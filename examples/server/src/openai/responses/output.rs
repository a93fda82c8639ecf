//! The items of a response's output.

use phobos_nn::{Model, ToolCall};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::json::{self, Extended};
use crate::openai::tools::{self, Identity, Kind};
use crate::openai::{logprobs_json, new_id};
use crate::worker::Scored;

pub enum Item {
    Text(Text),
    Call(Value),
}

/// A message or reasoning, each of which is an item with one part.
pub struct Text {
    pub id: String,
    pub is_reasoning: bool,
    pub status: &'static str,
    pub text: String,
    pub scored: Vec<Scored>,
}

impl Item {
    pub fn id(&self) -> &str {
        match self {
            Item::Text(text) => &text.id,
            Item::Call(call) => call["id"].as_str().unwrap_or_default(),
        }
    }

    /// With log-probabilities if there is a `speller` for their tokens.
    pub fn json(&self, speller: Option<&Model>) -> Box<RawValue> {
        match self {
            Item::Text(text) => text.item(&[text.part(speller)]),
            Item::Call(call) => json::raw(call),
        }
    }
}

impl Text {
    pub fn new(is_reasoning: bool) -> Text {
        let id = new_id(if is_reasoning { "rs_" } else { "msg_" });
        Text { id, is_reasoning, status: "in_progress", text: String::new(), scored: Vec::new() }
    }

    pub fn kind(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    pub fn part(&self, speller: Option<&Model>) -> Box<RawValue> {
        let mut part = json!({"type": self.kind(), "text": self.text});
        if !self.is_reasoning {
            part["annotations"] = json!([]);
        }
        match speller.filter(|_| !self.is_reasoning) {
            Some(model) => json::raw(Extended(part, "logprobs", logprobs_json(model, &self.scored))),
            None => json::raw(part),
        }
    }

    pub fn item(&self, parts: &[Box<RawValue>]) -> Box<RawValue> {
        let members = match self.is_reasoning {
            true => json!({"type": "reasoning", "id": self.id, "status": self.status, "summary": []}),
            false => json!({"type": "message", "id": self.id, "status": self.status, "role": "assistant"}),
        };
        json::raw(Extended(members, "content", parts))
    }
}

/// A call in the form that its `tool` has. Where the arguments do not fit that form it is a function's call, which a
/// client answers with an error that the model can read.
pub fn call_item(call: &ToolCall, tool: Option<&Identity>) -> Value {
    let name = tool.map_or(&call.name, |tool| &tool.name);
    let (prefix, mut item) = tool.and_then(|tool| typed_call(call, tool)).unwrap_or_else(|| {
        ("fc_", json!({"type": "function_call", "name": name, "arguments": call.arguments}))
    });
    if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
        item["namespace"] = namespace.into();
    }
    (item["id"], item["call_id"], item["status"]) =
        (new_id(prefix).into(), call.id.as_str().into(), "completed".into());
    item
}

/// With the prefix of its id.
fn typed_call(call: &ToolCall, tool: &Identity) -> Option<(&'static str, Value)> {
    let arguments: Value = serde_json::from_str(&call.arguments).ok()?;
    let strings = |name| arguments[name].as_array().filter(|items| items.iter().all(Value::is_string));
    let timeout = arguments["timeout_ms"].as_u64();
    Some(match tool.kind {
        Kind::Function => return None,
        Kind::Custom => (
            "ctc_",
            json!({"type": "custom_tool_call", "name": tool.name, "input": tools::custom_input(call)?}),
        ),
        Kind::LocalShell => {
            let mut action = json!({"type": "exec", "command": strings("command")?, "env": {}});
            if let Some(directory) = arguments["working_directory"].as_str() {
                action["working_directory"] = directory.into();
            }
            if let Some(timeout) = timeout {
                action["timeout_ms"] = timeout.into();
            }
            ("lsh_", json!({"type": "local_shell_call", "action": action}))
        }
        Kind::Shell => {
            let action =
                json!({"commands": strings("commands")?, "timeout_ms": timeout, "max_output_length": null});
            ("sh_", json!({"type": "shell_call", "action": action}))
        }
        Kind::ApplyPatch => {
            let mut operation = json!({"type": arguments["type"], "path": arguments["path"].as_str()?});
            match arguments["type"].as_str()? {
                "create_file" | "update_file" => operation["diff"] = arguments["diff"].as_str()?.into(),
                "delete_file" => {}
                _ => return None,
            }
            ("apc_", json!({"type": "apply_patch_call", "operation": operation}))
        }
        Kind::ToolSearch => {
            ("tsc_", json!({"type": "tool_search_call", "execution": "client", "arguments": arguments}))
        }
    })
}
