//! From a response's list of items to a conversation.

use axum::http::StatusCode;
use phobos_nn::{Message, Role, ToolCall};
use serde_json::{Value, json};

use crate::body::{MAX_BODY_BYTES, too_large};
use crate::error::ApiError;
use crate::guard::Scope;
use crate::openai::tools::{self, Tools};
use crate::openai::{Field, Result, template};
use crate::store::{Lru, Store};

/// What hosted tools have left in a conversation that began on OpenAI's servers. The answers say what came of them.
const HOSTED_ITEMS: [&str; 6] = [
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
];

/// If the request refers to anything stored, its whole conversation as a list of items.
pub fn expand(request: &Field, store: &Store, scope: Scope) -> Result<Option<Vec<Value>>> {
    let (previous, input) = (request.get("previous_response_id"), request.get("input"));
    let is_reference = |item: &Value| match item["type"].as_str() {
        Some(kind) => kind == "item_reference",
        None => item["role"].is_null() && item["id"].is_string(),
    };
    if previous.is_empty() && !input.value.as_array().is_some_and(|items| items.iter().any(is_reference)) {
        return Ok(None);
    }

    let mut bytes = 0;
    let mut fetch = |lru: &Lru, id: &Field, status, code| -> Result<Value> {
        let Some(text) = lru.get(scope, id.required()?) else {
            let cause = "this server has nothing with that id for this API key, address and `cache_salt`. It keeps \
                         only recent responses, and none across a restart: send the whole conversation";
            return Err(ApiError { status, code, ..id.invalid(cause) });
        };
        bytes += text.len();
        if bytes > MAX_BODY_BYTES {
            return Err(too_large());
        }
        serde_json::from_str(&text).map_err(|error| id.invalid(error))
    };
    let mut items = Vec::new();
    if !previous.is_empty()
        && let Value::Array(earlier) =
            fetch(&store.conversations, &previous, StatusCode::BAD_REQUEST, "previous_response_not_found")?
    {
        items = earlier;
    }
    if input.value.is_string() {
        items.push(json!({"role": "user", "content": input.value}));
        return Ok(Some(items));
    }
    for item in input.items()? {
        items.push(match is_reference(item.value) {
            true => fetch(&store.items, &item.get("id"), StatusCode::NOT_FOUND, "item_not_found")?,
            false => item.value.clone(),
        });
    }
    Ok(Some(items))
}

/// A request's messages, with the settings that its items may change.
pub struct Conversation<'a> {
    pub messages: Vec<Message>,
    pub tools: Tools,
    pub effort: Field<'a>,
    pub format: Field<'a>,
    /// Whether the last item is the start of an answer: one that was cut off, or that the client wrote itself.
    pub is_prefilled: bool,
}

impl<'a> Conversation<'a> {
    pub fn read(request: &Field<'a>) -> Result<Conversation<'a>> {
        let mut conversation = Conversation {
            messages: Vec::from_iter(request.get("instructions").optional::<&str>()?.map(Message::system)),
            tools: Tools::default(),
            effort: template::effort(request),
            format: request.get("text").get("format").or(request.get("response_format")),
            is_prefilled: false,
        };
        conversation.tools.add(&request.get("tools"))?;
        let input = request.get("input");
        match input.value.as_str() {
            Some(text) => conversation.messages.push(Message::user(text)),
            None => input.items()?.try_for_each(|item| conversation.add(&item))?,
        }
        if conversation.messages.is_empty() {
            Err(input.invalid("it is missing or empty"))
        } else {
            Ok(conversation)
        }
    }

    /// The assistant's turn that an item belongs to. Reasoning, text and calls are items of their own, in that order.
    fn turn(&mut self, goes_on: impl Fn(&Message) -> bool) -> &mut Message {
        if !self.messages.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
            self.messages.push(Message::assistant(""));
        }
        self.messages.last_mut().expect("there is one by now")
    }

    fn add_call(&mut self, item: &Field, name: &str, arguments: String) -> Result<()> {
        let name = tools::function_name(item.get("namespace").optional()?, name);
        let call = ToolCall::new(item.any(&["call_id", "id"]).text()?, name, arguments);
        self.turn(|_| true).tool_calls.push(call);
        Ok(())
    }

    fn add_result(&mut self, item: &Field, text: String) -> Result<()> {
        self.messages.push(Message::tool_result(item.any(&["call_id", "id"]).text()?, text));
        Ok(())
    }

    fn add(&mut self, item: &Field<'a>) -> Result<()> {
        let text = |name| item.get(name).text();
        let name = || item.get("name").required();
        let is_hosted = item.get("execution").value == "server";
        let was_prefilled = std::mem::take(&mut self.is_prefilled);
        match item.get("type").optional()?.unwrap_or("message") {
            "message" => match template::role(&item.get("role"))? {
                Role::Assistant => {
                    // The model's own output has a list of parts.
                    let is_written = item.get("content").value.is_string();
                    let continues = was_prefilled && !is_written;
                    self.turn(|turn| continues || turn.content.is_empty()).content += &text("content")?;
                    self.is_prefilled =
                        item.get("status").optional()?.map_or(is_written, |it: &str| it != "completed");
                }
                role => self.messages.push(Message::new(role, text("content")?)),
            },
            // Codex's agents write to each other in these.
            "agent_message" => self.messages.push(Message::user(text("content")?)),
            "reasoning" => {
                let reasoning = Some(text("content")?).filter(|text| !text.is_empty());
                let reasoning = reasoning.map_or_else(|| text("summary"), Ok)?;
                if !reasoning.is_empty() {
                    self.turn(|_| false).reasoning = reasoning;
                }
            }

            "function_call" => self.add_call(item, name()?, tools::arguments(&item.get("arguments")))?,
            "custom_tool_call" => {
                self.add_call(item, name()?, tools::custom_arguments(&item.get("input"))?)?
            }
            kind @ ("local_shell_call" | "shell_call") => {
                // Without what the model did not write.
                let action =
                    item.get("action").members()?.filter(|(key, field)| *key != "type" && !field.is_empty());
                let arguments = Value::from_iter(action.map(|(key, field)| (key, field.value.clone())));
                self.add_call(item, kind.trim_end_matches("_call"), arguments.to_string())?;
            }
            "apply_patch_call" => {
                self.add_call(item, "apply_patch", item.get("operation").value.to_string())?
            }
            "tool_search_call" if is_hosted => {}
            "tool_search_call" => {
                self.add_call(item, "tool_search", tools::arguments(&item.get("arguments")))?
            }

            "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" => {
                self.add_result(item, text("output")?)?
            }
            "shell_call_output" => self.add_result(item, item.get("output").value.to_string())?,
            "apply_patch_call_output" => {
                self.add_result(item, format!("{}\n{}", text("status")?, text("output")?).trim_end().into())?
            }
            "tool_search_output" => {
                let found = self.tools.add(&item.get("tools"))?;
                if !is_hosted {
                    self.add_result(item, json!({"loaded_tools": found}).to_string())?;
                }
            }

            "additional_tools" => _ = self.tools.add(&item.get("tools"))?,
            "configuration_update" => {
                self.effort = item.get("reasoning").get("effort").or(self.effort.clone());
                self.format = item.get("text").get("format").or(self.format.clone());
                self.tools.update(&item.get("tools"))?;
            }
            kind if HOSTED_ITEMS.contains(&kind) => {}
            _ => return Err(item.get("type").unsupported()),
        }
        Ok(())
    }
}
