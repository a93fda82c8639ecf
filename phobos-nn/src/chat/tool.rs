//! A tool's definition, and the types that it gives to arguments.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use crate::error::require;
use crate::{Constraint, Error, GenerateOptions, Result};

/// How many parts of a schema are read to find one argument's type. References may go in circles.
const MAX_SCHEMAS: usize = 256;

/// Keywords that say nothing of which values are valid.
const ANNOTATIONS: [&str; 8] =
    ["$schema", "$defs", "definitions", "$comment", "title", "description", "default", "examples"];
const CHOICES: [&str; 3] = ["anyOf", "oneOf", "allOf"];

/// Whether the model calls a tool. To force a call needs the `constraints` feature.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It answers, and the tools are left out of its prompt.
    None,
    /// After any thinking, it writes one or more calls and nothing else.
    Required,
    /// After any thinking, it writes one call of the tool with this name.
    Named(String),
}

impl GenerateOptions {
    /// The tools that the model is told of.
    pub(super) fn offered_tools(&self) -> Result<&[Tool]> {
        let mut names = HashSet::new();
        for tool in &self.tools {
            require(names.insert(tool.name()), || format!("two tools are named `{}`", tool.name()))?;
        }
        match &self.tool_choice {
            ToolChoice::Auto => {}
            ToolChoice::None => return Ok(&[]),
            ToolChoice::Required => {
                require(!names.is_empty(), || "a call is required, but no tool is offered".into())?
            }
            ToolChoice::Named(name) => {
                require(names.contains(name.as_str()), || format!("the chosen tool `{name}` is not offered"))?
            }
        }
        Ok(&self.tools)
    }
}

/// How a value may be written in a form that puts no quotes around strings.
pub(super) enum Spelling {
    Text,
    OneOf(Vec<String>),
    Json(Constraint),
}

/// A function that the model may ask the program to run.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool(Arc<Json>);

impl Tool {
    /// Reads `{"name": .., "description": .., "parameters": ..}`, where the parameters are a JSON schema.
    /// It may be wrapped in `{"type": "function", "function": ..}`, as OpenAI's API has it.
    ///
    /// The model sees every key, in the order given. With `"strict": true` beside the name, calls are held to
    /// the schema, which needs the `constraints` feature.
    pub fn from_json(definition: &str) -> Result<Tool> {
        let json: Json = serde_json::from_str(definition.trim_start_matches('\u{FEFF}'))
            .map_err(|error| Error::InvalidArgument(format!("a tool's definition is not JSON: {error}")))?;
        let is_wrapped = json["function"].is_object();
        let tool =
            Tool(Arc::new(if is_wrapped { json } else { json!({"type": "function", "function": json}) }));
        require(is_name(tool.name()), || {
            format!("a tool needs a `name` with no space, quote or angle bracket, not {:?}", tool.name())
        })?;
        require(tool.parameters().is_object() || tool.parameters().is_null(), || {
            format!("the `parameters` of the tool `{}` are not a JSON object", tool.name())
        })?;
        Ok(tool)
    }

    /// What the model calls it by.
    pub fn name(&self) -> &str {
        self.0["function"]["name"].as_str().unwrap_or_default()
    }

    pub(super) fn definition(&self) -> &Json {
        &self.0
    }

    fn parameters(&self) -> &Json {
        &self.0["function"]["parameters"]
    }

    /// `schemas`, and those that they refer to or are a choice of.
    fn alternatives<'a>(&'a self, schemas: impl Iterator<Item = &'a Json>) -> Vec<&'a Json> {
        let mut found: Vec<&Json> = schemas.collect();
        for index in 0..MAX_SCHEMAS {
            let Some(&schema) = found.get(index) else { break };
            let path = schema["$ref"].as_str().and_then(|path| path.strip_prefix('#'));
            found.extend(path.and_then(|path| self.parameters().pointer(path)));
            let lists = CHOICES.into_iter().filter_map(|key| schema[key].as_array());
            found.extend(lists.flatten().take(MAX_SCHEMAS));
        }
        found.truncate(MAX_SCHEMAS);
        found
    }

    /// The JSON types that the schema allows an argument, or none if it does not say.
    fn types_of(&self, argument: &str) -> Vec<&str> {
        let objects = self.alternatives([self.parameters()].into_iter());
        let mut types = Vec::new();
        for schema in self.alternatives(objects.into_iter().map(|object| &object["properties"][argument])) {
            let named =
                schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            types.extend(named.iter().filter_map(Json::as_str).map(|name| match name {
                "integer" => "number",
                name => name,
            }));
            let values = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
            types.extend(values.map(type_of));
            types.extend((schema["nullable"] == true).then_some("null"));
        }
        types
    }
}

/// Holding calls to the schema.
impl Tool {
    pub(super) fn is_strict(&self) -> bool {
        self.0["function"]["strict"] == true
    }

    pub(super) fn label(&self) -> String {
        format!("the strict tool `{}`", self.name())
    }

    /// On all arguments, as one JSON object.
    pub(super) fn constraint(&self) -> Result<Constraint> {
        let mut schema = self.parameters().clone();
        if schema.is_null() {
            schema["additionalProperties"] = false.into();
        }
        schema["type"] = "object".into();
        Constraint::json_schema(&schema.to_string())
    }

    /// Each argument's name, whether it is required, and how it may be written.
    pub(super) fn spellings(&self) -> Result<Vec<(&str, bool, Spelling)>> {
        let schema = self.parameters();
        self.require_only(schema, &["type", "properties", "required", "additionalProperties"])?;
        let is_required =
            |key: &str| schema["required"].as_array().is_some_and(|keys| keys.contains(&key.into()));
        let properties = schema["properties"].as_object().into_iter().flatten();
        properties
            .map(|(key, schema)| Ok((key.as_str(), is_required(key), self.spelling(key, schema)?)))
            .collect()
    }

    fn spelling(&self, argument: &str, schema: &Json) -> Result<Spelling> {
        let types = self.types_of(argument);
        if !types.is_empty() && !types.contains(&"string") {
            // References start from the whole schema, so that goes along.
            let mut alone = json!({"allOf": [schema], "$defs": {"whole": self.parameters()}});
            prefix_references(&mut alone, "#/$defs/whole");
            return Constraint::json_schema(&alone.to_string()).map(Spelling::Json);
        }
        let (mut words, mut is_free) = (Vec::new(), false);
        for schema in self.alternatives([schema].into_iter()) {
            self.require_only(schema, &["type", "nullable", "enum", "const", "anyOf", "$ref"])?;
            let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
            let count = words.len();
            words.extend(listed.chain((schema["type"] == "null").then_some(&Json::Null)));
            is_free |= words.len() == count && schema.get("anyOf").or(schema.get("$ref")).is_none();
        }
        let spell = |word: &Json| word.as_str().map_or_else(|| word.to_string(), String::from);
        Ok(if is_free || words.is_empty() {
            Spelling::Text
        } else {
            Spelling::OneOf(words.into_iter().map(spell).collect())
        })
    }

    fn require_only(&self, schema: &Json, known: &[&str]) -> Result<()> {
        let mut keywords = schema.as_object().into_iter().flat_map(|schema| schema.keys());
        keywords.try_for_each(|keyword| {
            require(known.iter().chain(&ANNOTATIONS).any(|known| known == keyword), || {
                format!(
                    "{} cannot be enforced: this model's form of calls has no way to keep `{keyword}`",
                    self.label()
                )
            })
        })
    }
}

fn prefix_references(schema: &mut Json, prefix: &str) {
    if let Some(Json::String(path)) = schema.get_mut("$ref")
        && path.starts_with('#')
    {
        path.replace_range(..1, prefix);
    }
    match schema {
        Json::Object(entries) => entries.values_mut().for_each(|value| prefix_references(value, prefix)),
        Json::Array(items) => items.iter_mut().for_each(|item| prefix_references(item, prefix)),
        _ => {}
    }
}

/// Whether every form of call can spell `name`, of a tool.
pub(super) fn is_name(name: &str) -> bool {
    !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control() || "<>\"\\".contains(c))
}

fn type_of(value: &Json) -> &str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

/// The value of an argument that was written with no quotes, where only the schema tells `3` from `"3"`.
/// What fits no type of the schema stays a string, for the program to refuse.
pub(super) fn typed(tool: Option<&Tool>, argument: &str, text: &str) -> Json {
    // Templates print these as Python does, so models have learnt both spellings.
    let parsed = serde_json::from_str(match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        text => text,
    });
    let types = tool.map(|tool| tool.types_of(argument)).unwrap_or_default();
    let fits = |value: &Json| !value.is_string() && (types.is_empty() || types.contains(&type_of(value)));
    parsed.ok().filter(fits).unwrap_or_else(|| text.into())
}
