//! What chats and responses tell the chat template, beside their messages and tools.

use phobos_nn::{GenerateOptions, Role};

use super::{Field, Result};
use crate::with::With;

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

/// The request's level of reasoning, which each dialect spells in its own way.
pub fn effort<'a>(request: &Field<'a>) -> Field<'a> {
    request.get("reasoning_effort").or(request.get("reasoning").get("effort"))
}

/// Whether the model thinks, as Qwen's, Ollama's, OpenRouter's and DeepSeek's APIs say it.
fn thinking(request: &Field) -> Result<Option<bool>> {
    let (reasoning, thinking) = (request.get("reasoning"), request.get("thinking"));
    for (name, field) in reasoning.members()?.chain(thinking.members()?) {
        if matches!(name, "max_tokens" | "budget_tokens") {
            field.forbid()?;
        }
    }
    let kind = thinking.get("type").optional()?.map(|kind: &str| kind != "disabled");
    let switch = (request.get("chat_template_kwargs").get("enable_thinking"))
        .or(request.any(&["enable_thinking", "think"]))
        .or(reasoning.get("enabled"));
    Ok(switch.optional()?.or(kind))
}

pub fn read(options: GenerateOptions, request: &Field, effort: Field) -> Result<GenerateOptions> {
    let effort = effort.optional()?.filter(|effort: &&str| !effort.is_empty());
    let options = (options.with(effort, GenerateOptions::reasoning_effort))
        .with(thinking(request)?.or(effort.map(|effort| effort != "none")), GenerateOptions::thinking)
        .with(request.get("continue_final_message").optional()?, GenerateOptions::continue_final_message)
        .with(request.get("add_generation_prompt").optional()?, GenerateOptions::add_generation_prompt);
    let verbosity = request.get("verbosity").or(request.get("text").get("verbosity"));
    let named = [("verbosity", verbosity), ("documents", request.get("documents"))];
    let variables = named.into_iter().chain(request.get("chat_template_kwargs").members()?);
    let given = variables.filter(|(_, field)| !field.value.is_null());
    Ok(given
        .fold(options, |options, (name, field)| options.template_variable(name, &field.value.to_string())))
}
