//! A part of a request that knows where it is, so that a refusal can name it.

use std::fmt::Display;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use super::{ApiError, Result};

/// One that is absent is null.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Field<'a> {
        Field { value, path: String::new() }
    }

    pub fn get(&self, name: &str) -> Field<'a> {
        let dot = if self.path.is_empty() { "" } else { "." };
        Field { value: &self.value[name], path: format!("{}{dot}{name}", self.path) }
    }

    /// Itself, unless it is absent.
    pub fn or(self, other: Field<'a>) -> Field<'a> {
        if self.value.is_null() && !other.value.is_null() { other } else { self }
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        Option::deserialize(self.value).map_err(|error| self.invalid(error))
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.invalid("it is missing"))
    }

    pub fn number_up_to(&self, least: usize, most: usize) -> Result<Option<usize>> {
        match self.optional()? {
            Some(number) if !(least..=most).contains(&number) => {
                Err(self.invalid(format!("it must be from {least} to {most}")))
            }
            number => Ok(number),
        }
    }

    /// None if it is absent.
    pub fn items(&self) -> Result<impl Iterator<Item = Field<'a>> + use<'a>> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Array(items) => items,
            _ => return Err(self.invalid("it must be a list")),
        };
        let path = self.path.clone();
        Ok(items
            .iter()
            .enumerate()
            .map(move |(index, value)| Field { value, path: format!("{path}[{index}]") }))
    }

    /// A string, or a list of parts that are all text.
    pub fn text(&self) -> Result<String> {
        if !self.value.is_array() {
            return Ok(self.optional()?.unwrap_or_default());
        }
        let text = |part: Field<'a>| match part.get("type").required()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                part.get("text").required()
            }
            "refusal" => part.get("refusal").required(),
            _ => Err(part.get("type").unsupported()),
        };
        Ok(self.items()?.map(text).collect::<Result<Vec<&str>>>()?.join("\n"))
    }

    /// Refuses it unless it is absent or has a value that asks for nothing.
    pub fn only(&self, harmless: Value) -> Result<()> {
        if self.value.is_null() || *self.value == harmless { Ok(()) } else { Err(self.unsupported()) }
    }

    pub fn invalid(&self, cause: impl Display) -> ApiError {
        self.refuse("invalid_value", format!("`{}` is not valid: {cause}", self.path))
    }

    pub fn unsupported(&self) -> ApiError {
        self.refuse(
            "unsupported_value",
            format!("`{}` is not supported with the value {:.80}", self.path, self.value.to_string()),
        )
    }

    fn refuse(&self, code: &'static str, message: String) -> ApiError {
        ApiError { param: Some(self.path.clone()), ..ApiError::new(StatusCode::BAD_REQUEST, code, message) }
    }
}
