//! The turns of a conversation.

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole conversation.
    System,
    /// The person who talks to the model.
    User,
    /// The model, in an earlier turn.
    Assistant,
    /// The result of a tool.
    Tool,
    /// OpenAI's newer name for [`Role::System`], which is what the model sees.
    Developer,
}

impl Role {
    pub(super) fn is_system(self) -> bool {
        matches!(self, Role::System | Role::Developer)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

/// One turn of a conversation. All its text is plain text, even where it spells a control marker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    /// Who wrote it.
    pub role: Role,
    /// Which of several speakers of that role it was. Few templates show it.
    pub name: Option<String>,
    /// What they wrote.
    pub content: String,
    /// What the assistant thought first. Most templates show it only until the user's next turn.
    pub reasoning: String,
    /// The tools that the assistant called.
    pub tool_calls: Vec<ToolCall>,
    /// The call whose result this is.
    pub tool_call_id: Option<String>,
}

impl Message {
    /// A message with any role.
    pub fn new(role: Role, content: impl Into<String>) -> Message {
        let content = content.into();
        Message {
            role,
            name: None,
            content,
            reasoning: String::new(),
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new(Role::User, content)
    }

    /// What the model answered earlier. [`Reply::message`](crate::Reply::message) gives its whole turn.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new(Role::Assistant, content)
    }

    /// What a tool returned to the call with this [`id`](ToolCall::id).
    pub fn tool_result(id: impl Into<String>, content: impl Into<String>) -> Message {
        Message { tool_call_id: Some(id.into()), ..Message::new(Role::Tool, content) }
    }
}

/// The model's request to run a tool. Check its name and arguments as you would any input: the model may
/// invent a tool, or break the schema of one that is not [strict](crate::Tool::from_json).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolCall {
    /// Ties the call to its [result](Message::tool_result).
    pub id: String,
    /// The tool's name, which the model may have invented.
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    /// A call in a conversation that was stored elsewhere. Arguments that are no JSON object, such as those
    /// of a call that was cut off, reach the model as `{}`.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: impl Into<String>) -> ToolCall {
        ToolCall { id: id.into(), name: name.into(), arguments: arguments.into() }
    }
}
