//! What shapes a reply's prompt and its text.

use std::collections::HashSet;

use super::chat::{Tool, ToolChoice};
use super::constraint::Constraint;
use crate::Result;
use crate::error::require;

/// The setters of [`GenerateOptions`](crate::GenerateOptions) say what each field means.
#[derive(Clone, Debug)]
pub(crate) struct TextOptions {
    pub stops: Vec<String>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub parallel_calls: bool,
    /// Names and JSON texts, for the chat template. The last of a name counts.
    pub variables: Vec<(String, String)>,
    pub constraint: Option<Constraint>,
    /// Whether to note which tokens spell the answer, for log-probabilities.
    pub aligns_tokens: bool,
}

impl Default for TextOptions {
    fn default() -> Self {
        TextOptions {
            stops: Vec::new(),
            tools: Vec::new(),
            tool_choice: ToolChoice::Auto,
            parallel_calls: true,
            variables: Vec::new(),
            constraint: None,
            aligns_tokens: false,
        }
    }
}

impl TextOptions {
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
