//! A request's tools. Chat templates know functions alone, so each tool that the client runs becomes one.

use std::collections::{BTreeSet, HashMap, HashSet};

use phobos_nn::{GenerateOptions, Tool, ToolCall, ToolChoice};
use serde_json::{Map, Value, json};

use super::{Field, Result};
use crate::body::replace_lone_surrogates;
use crate::with::With;

/// The types of tool that OpenAI's own servers run. A date or `_preview` may follow.
const HOSTED: [&str; 7] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
];

/// The types of tool that the client runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Function,
    /// It takes free text, which is its function's `input`.
    Custom,
    LocalShell,
    Shell,
    ApplyPatch,
    ToolSearch,
}

/// What the client knows a tool by.
#[derive(PartialEq)]
pub struct Identity {
    pub kind: Kind,
    pub namespace: Option<String>,
    pub name: String,
}

/// The name of a tool's function. `functions` is the namespace of tools that have none.
pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | "functions") => name.into(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

/// The function that a choice of tool, or another reference to one, names.
fn referred(reference: &Field) -> Result<String> {
    match reference.get("type").required()? {
        kind @ ("function" | "custom") => {
            let tool = reference.unwrapped(kind);
            Ok(function_name(tool.get("namespace").optional()?, tool.get("name").required()?))
        }
        kind => Ok(kind.into()),
    }
}

/// A call's arguments as JSON text, which is how most clients send them.
pub fn arguments(field: &Field) -> String {
    let Some(text) = field.value.as_str() else { return field.value.to_string() };
    let mut bytes = text.as_bytes().to_vec();
    replace_lone_surrogates(&mut bytes);
    String::from_utf8(bytes).expect("only ASCII was replaced")
}

/// The arguments of a custom tool's function.
pub fn custom_arguments(input: &Field) -> Result<String> {
    Ok(json!({"input": input.text()?}).to_string())
}

/// The text that the model gave a custom tool, under whatever name if it is the only argument.
pub fn custom_input(call: &ToolCall) -> Option<String> {
    let arguments: Map<String, Value> = serde_json::from_str(&call.arguments).ok()?;
    let only = arguments.values().next().filter(|_| arguments.len() == 1);
    arguments.get("input").or(only)?.as_str().map(String::from)
}

fn function(description: &str, properties: Value, required: &[&str]) -> Value {
    // The name is set later, but a model expects it first.
    json!({"name": null, "description": description, "parameters": {"type": "object", "properties": properties, "required": required}})
}

/// The model is shown the tool's grammar. A regular expression is also enforced, since a schema can state it.
fn custom_function(tool: &Field) -> Result<Value> {
    let grammar = tool.get("format").unwrapped("grammar");
    let (syntax, definition) = (grammar.get("syntax").text()?, grammar.get("definition").text()?);
    let mut about = String::from("The tool's whole input, as plain text.");
    if !definition.is_empty() {
        about += &format!(" It must match this {syntax} grammar:\n{definition}");
    }
    let input = json!({"input": {"type": "string", "description": about}});
    let mut function = function(&tool.get("description").text()?, input, &["input"]);
    if syntax == "regex" {
        function["strict"] = true.into();
        function["parameters"]["additionalProperties"] = false.into();
        function["parameters"]["properties"]["input"]["pattern"] = format!("^(?:{definition})$").into();
    }
    Ok(function)
}

/// A tool's kind and its function's definition, or `None` if it is hosted.
fn translate(tool: &Field, kind: &str) -> Result<Option<(Kind, Value)>> {
    let (string, integer) = (json!({"type": "string"}), json!({"type": "integer"}));
    let strings = json!({"type": "array", "items": string});
    Ok(Some(match kind {
        "function" => {
            let members = tool.unwrapped("function").members()?;
            let shown = members
                .filter(|(key, field)| !["type", "defer_loading"].contains(key) && !field.value.is_null());
            (Kind::Function, shown.map(|(key, field)| (key, field.value.clone())).collect())
        }
        "custom" => (Kind::Custom, custom_function(&tool.unwrapped("custom"))?),
        "local_shell" => {
            let about =
                "Runs a program on the user's computer. `command` lists the program and its arguments.";
            let properties = json!({"command": strings, "working_directory": string, "timeout_ms": integer});
            (Kind::LocalShell, function(about, properties, &["command"]))
        }
        "shell" if tool.get("environment").get("type").text()?.starts_with("container") => return Ok(None),
        "shell" => {
            let about = "Runs shell commands on the user's computer, one after another.";
            (Kind::Shell, function(about, json!({"commands": strings, "timeout_ms": integer}), &["commands"]))
        }
        "apply_patch" => {
            let about = "Creates, updates or deletes a file. In `diff`, each line starts with `+` to add it, `-` to \
                         remove it or a space to keep it, and a line of `@@` starts each hunk of an update.";
            let operations = json!({"type": "string", "enum": ["create_file", "update_file", "delete_file"]});
            let properties = json!({"type": operations, "path": string, "diff": string});
            (Kind::ApplyPatch, function(about, properties, &["type", "path"]))
        }
        "tool_search" if tool.get("execution").value != "client" => return Ok(None),
        "tool_search" => {
            let parameters = tool.get("parameters").optional()?.unwrap_or(json!({"type": "object"}));
            (
                Kind::ToolSearch,
                json!({"name": null, "description": tool.get("description").text()?, "parameters": parameters}),
            )
        }
        _ if HOSTED.iter().any(|hosted| kind.starts_with(hosted)) => return Ok(None),
        _ => return Err(tool.get("type").unsupported()),
    }))
}

/// The tools that a request has declared so far.
#[derive(Default)]
pub struct Tools {
    /// By their functions' names, each with its place in the prompt.
    declared: HashMap<String, (usize, Identity, Tool)>,
    count: usize,
    hosted: BTreeSet<&'static str>,
}

impl Tools {
    /// Declares a `list` of tools, which replace those of earlier lists. Returns their functions' names.
    pub fn add(&mut self, list: &Field) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let first = self.count;
        for tool in list.items()? {
            if tool.get("type").value != "namespace" {
                names.extend(self.declare(&tool, None, "", first)?);
                continue;
            }
            let (namespace, mut about) = (tool.get("name").required()?, tool.get("description").text()?);
            for tool in tool.get("tools").items()? {
                names.extend(self.declare(&tool, Some(namespace), &std::mem::take(&mut about), first)?);
            }
        }
        Ok(names)
    }

    /// `about` is what the model is told of the namespace, and `first` is the place of the first tool of its list.
    fn declare(
        &mut self,
        tool: &Field,
        namespace: Option<&str>,
        about: &str,
        first: usize,
    ) -> Result<Option<String>> {
        let kind_name = tool.get("type").optional()?.unwrap_or("function");
        let Some((kind, mut function)) = translate(tool, kind_name)? else {
            // The log quotes nothing of a request.
            self.hosted.extend(
                HOSTED.into_iter().chain(["shell", "tool_search"]).find(|it| kind_name.starts_with(it)),
            );
            return Ok(None);
        };
        let name = match kind {
            Kind::Function | Kind::Custom => tool.unwrapped(kind_name).get("name").required()?,
            _ => kind_name,
        };
        let key = function_name(namespace, name);
        function["name"] = key.as_str().into();
        if !about.is_empty() {
            let (own, namespace) =
                (function["description"].as_str().unwrap_or_default(), namespace.unwrap_or_default());
            function["description"] =
                format!("{own}\n\nAbout all tools of {namespace}: {about}").trim_start().into();
        }
        let wrapped = json!({"type": "function", "function": function}).to_string();
        let function = Tool::from_json(&wrapped).map_err(|error| tool.invalid(error))?;

        let identity = Identity { kind, namespace: namespace.map(String::from), name: name.into() };
        let place = match self.declared.get(&key) {
            Some((place, earlier, _)) if *place < first && earlier.name == name => *place,
            Some(_) => return Err(tool.invalid(format!("two tools are named `{key}`"))),
            None => self.count,
        };
        self.count += 1;
        self.declared.insert(key.clone(), (place, identity, function));
        Ok(Some(key))
    }

    /// Applies a change in mid-conversation: `replace`, or `add` and `remove`.
    pub fn update(&mut self, change: &Field) -> Result<()> {
        if !change.get("replace").value.is_null() {
            self.declared.clear();
        }
        for reference in change.get("remove").items()? {
            if reference.get("type").value == "namespace" {
                let namespace = Some(reference.get("name").required()?);
                self.declared.retain(|_, (_, identity, _)| identity.namespace != namespace);
            } else {
                self.declared.remove(&referred(&reference)?);
            }
        }
        self.add(&change.any(&["replace", "add"])).map(drop)
    }

    /// Adds the tools to `options`, with the request's choice among them.
    pub fn offer(mut self, options: GenerateOptions, request: &Field) -> Result<(GenerateOptions, Offered)> {
        let mut choice = request.get("tool_choice");
        if choice.get("type").value == "allowed_tools" {
            let allowed = choice.unwrapped("allowed_tools");
            let names =
                allowed.get("tools").items()?.map(|tool| referred(&tool)).collect::<Result<HashSet<_>>>()?;
            self.declared.retain(|name, _| names.contains(name));
            choice = allowed.get("mode");
        }
        let choice = match choice.value.as_str() {
            _ if choice.is_empty() => ToolChoice::Auto,
            Some("auto") => ToolChoice::Auto,
            Some("none") => ToolChoice::None,
            Some("required" | "any") => ToolChoice::Required,
            Some(_) => return Err(choice.unsupported()),
            None => match referred(&choice)? {
                name if self.declared.contains_key(&name) => ToolChoice::Named(name),
                name => return Err(choice.invalid(format!("the tool `{name}` is not offered to the model"))),
            },
        };
        if !self.hosted.is_empty() {
            note!(
                "leaving out tools that only OpenAI's servers run: {}",
                Vec::from_iter(self.hosted).join(", ")
            );
        }

        let mut declared = Vec::from_iter(self.declared.into_values().filter(|_| choice != ToolChoice::None));
        declared.sort_by_key(|&(place, ..)| place);
        let (identities, functions): (Vec<_>, Vec<_>) =
            declared.into_iter().map(|(_, identity, tool)| (identity, tool)).unzip();
        let options = (functions.into_iter().fold(options, GenerateOptions::tool).tool_choice(choice))
            .with(request.get("parallel_tool_calls").optional()?, GenerateOptions::parallel_calls);
        Ok((options, Offered(identities)))
    }
}

/// The tools that the model was told of.
pub struct Offered(Vec<Identity>);

impl Offered {
    /// The tool that a call is for. A client's instructions name tools with no namespace, so the model may too.
    pub fn find(&self, call: &ToolCall) -> Option<&Identity> {
        let exact =
            self.0.iter().find(|tool| function_name(tool.namespace.as_deref(), &tool.name) == call.name);
        let mut namesakes = self.0.iter().filter(|tool| tool.name == call.name);
        exact.or_else(|| namesakes.next().filter(|_| namesakes.next().is_none()))
    }
}
