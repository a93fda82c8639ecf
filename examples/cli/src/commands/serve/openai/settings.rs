//! The settings that the dialects share.

use phobos_nn::{Constraint, GenerateOptions, Role, Tool, ToolChoice};
use serde_json::{Value, json};

use super::{Field, Result, Server};
use crate::commands::serve::worker::{Job, Prompt};
use crate::options::With;

const MOST_CHOICES: usize = 128;
pub const MOST_ALTERNATIVES: usize = 20;

/// A job with the request's sampling, where it has any, over the server's.
pub fn job(request: &Field, server: &Server, prompts: Vec<Prompt>, most_tokens: Field) -> Result<Job> {
    request.get("logit_bias").only(json!({}))?;
    let number = |name| request.get(name).optional();
    let repeat_penalty = request.get("repeat_penalty").or(request.get("repetition_penalty"));
    // Some clients turn top-k off with -1.
    let top_k = request.get("top_k").optional()?.map(|k: i64| k.max(0) as usize);
    let options = (server.defaults.clone().with(most_tokens.optional()?, GenerateOptions::max_tokens))
        .with(number("temperature")?, GenerateOptions::temperature)
        .with(top_k, GenerateOptions::top_k)
        .with(number("top_p")?, GenerateOptions::top_p)
        .with(number("min_p")?, GenerateOptions::min_p)
        .with(repeat_penalty.optional()?, GenerateOptions::repeat_penalty)
        .with(number("frequency_penalty")?, GenerateOptions::frequency_penalty)
        .with(number("presence_penalty")?, GenerateOptions::presence_penalty);
    let stop = request.get("stop");
    let stops: Vec<&str> =
        if stop.value.is_string() { vec![stop.required()?] } else { stop.optional()?.unwrap_or_default() };
    let choices = request.get("n").number_up_to(1, (MOST_CHOICES / prompts.len()).max(1))?.unwrap_or(1);
    Ok(Job {
        prompts,
        choices,
        options: stops.into_iter().filter(|stop| !stop.is_empty()).fold(options, GenerateOptions::stop),
        seed: request.get("seed").optional()?.map(|seed: i128| seed as u64).or(server.seed),
    })
}

pub fn role(field: &Field) -> Result<Role> {
    Ok(match field.required()? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(field.unsupported()),
    })
}

/// Chats wrap a tool's function, a choice's name and a format's schema in an object, and responses do not.
fn unwrapped<'a>(field: &Field<'a>, name: &str) -> Field<'a> {
    field.get(name).or(field.clone())
}

/// Adds the tools, the thinking that `effort` asks for, and the `format` of the answer.
pub fn of_chat(
    mut options: GenerateOptions,
    request: &Field,
    effort: Field,
    format: Field,
) -> Result<GenerateOptions> {
    for tool in request.get("tools").items()? {
        tool.get("type").only(json!("function"))?;
        let mut function: serde_json::Map<String, Value> = unwrapped(&tool, "function").required()?;
        function.retain(|key, value| key != "type" && !value.is_null());
        let definition = json!({"type": "function", "function": function});
        options =
            options.tool(Tool::from_json(&definition.to_string()).map_err(|error| tool.invalid(error))?);
    }
    let choice = request.get("tool_choice");
    let choice = match choice.value.as_str() {
        None if choice.value["type"] == "function" => {
            ToolChoice::Named(unwrapped(&choice, "function").get("name").required()?)
        }
        None if choice.value.is_null() => ToolChoice::Auto,
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        _ => return Err(choice.unsupported()),
    };

    let schema = match format.get("type").optional()? {
        None if !format.value.is_null() => return Err(format.invalid("it needs a `type`")),
        None | Some("text") => None,
        Some("json_object") => Some(json!({"type": "object"})),
        Some("json_schema") => Some(unwrapped(&format, "json_schema").get("schema").required()?),
        Some(_) => return Err(format.get("type").unsupported()),
    };
    let constraint = schema
        .map(|schema| Constraint::json_schema(&schema.to_string()).map_err(|error| format.invalid(error)));

    let switch =
        request.get("chat_template_kwargs").get("enable_thinking").or(request.get("enable_thinking"));
    let thinking = switch.optional()?.or(effort.optional()?.map(|effort: &str| effort != "none"));
    Ok((options.tool_choice(choice).with(thinking, GenerateOptions::thinking))
        .with(request.get("parallel_tool_calls").optional()?, GenerateOptions::parallel_calls)
        .with(constraint.transpose()?, GenerateOptions::constraint))
}
