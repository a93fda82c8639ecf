//! The form that an answer must have, as OpenAI, llama.cpp and vLLM ask for it.

use phobos_nn::Constraint;
use serde_json::Value;

use super::{Field, Result};

const ANY_OBJECT: &str = r#"{"type": "object"}"#;

/// `format` is the request's `response_format`, or what its dialect has for that.
pub fn read(request: &Field, format: Field) -> Result<Option<Constraint>> {
    let outputs = request.get("structured_outputs");
    for (name, field) in outputs.members()? {
        let is_read =
            ["json", "json_object", "regex", "choice", "grammar", "disable_fallback"].contains(&name);
        if !is_read && field.value != false {
            field.forbid()?;
        }
    }
    let mut wants_object = outputs.get("json_object").optional()?.unwrap_or(false);
    let mut schemas = vec![request.get("json_schema"), request.get("guided_json"), outputs.get("json")];
    match format.get("type").optional()? {
        None if !format.is_empty() => return Err(format.invalid("it needs a `type`")),
        None | Some("text") => {}
        Some("json_object") => {
            wants_object = true;
            schemas.extend(Some(format.get("schema")).filter(|schema| !schema.is_empty()));
        }
        Some("json_schema") => {
            let schema = format.unwrapped("json_schema").get("schema");
            schema.required::<Value>()?;
            schemas.push(schema);
        }
        Some(_) => return Err(format.get("type").unsupported()),
    }

    // The schema `{}` asks for any JSON, while an empty grammar or list asks for nothing.
    let schemas = schemas.into_iter().filter(|schema| !schema.is_empty() || schema.value.is_object());
    let others: [(Field, Reader); 7] = [
        (request.get("grammar"), grammar),
        (request.get("guided_grammar"), grammar),
        (outputs.get("grammar"), grammar),
        (request.get("guided_regex"), regex),
        (outputs.get("regex"), regex),
        (request.get("guided_choice"), choice),
        (outputs.get("choice"), choice),
    ];
    let others = others.into_iter().filter(|(field, _)| !field.is_empty());
    let mut found = None;
    for (field, reader) in schemas.map(|field| (field, schema as Reader)).chain(others) {
        let constraint = reader(&field)?.map_err(|error| field.invalid(error))?;
        if *found.get_or_insert_with(|| constraint.clone()) != constraint {
            return Err(field.invalid("another field already constrains the answer"));
        }
    }
    Ok(found.or(wants_object.then(|| Constraint::json_schema(ANY_OBJECT)).transpose()?))
}

type Reader = fn(&Field) -> Result<phobos_nn::Result<Constraint>>;

/// vLLM also takes the schema's text.
fn schema(field: &Field) -> Result<phobos_nn::Result<Constraint>> {
    Ok(Constraint::json_schema(&field.value.as_str().map_or_else(|| field.value.to_string(), String::from)))
}

/// Both llama.cpp and vLLM take Lark as well as GBNF.
fn grammar(field: &Field) -> Result<phobos_nn::Result<Constraint>> {
    let text: &str = field.required()?;
    let is_lark = text.starts_with("%llguidance") || !text.contains("::=");
    Ok(if is_lark { Constraint::grammar(text) } else { Constraint::gbnf(text) })
}

fn regex(field: &Field) -> Result<phobos_nn::Result<Constraint>> {
    Ok(Constraint::regex(field.required()?))
}

fn choice(field: &Field) -> Result<phobos_nn::Result<Constraint>> {
    let escape = |c: char| if c.is_alphanumeric() { c.into() } else { format!(r"\x{{{:x}}}", u32::from(c)) };
    let texts: Vec<&str> = field.required()?;
    let patterns = Vec::from_iter(texts.iter().map(|text| text.chars().map(escape).collect::<String>()));
    Ok(Constraint::regex(&patterns.join("|")))
}
