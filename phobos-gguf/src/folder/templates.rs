//! A folder's chat templates, as `tokenizer.chat_template` and `tokenizer.chat_template.NAME`.

use std::collections::BTreeMap;
use std::io::ErrorKind;

use serde_json::Value as Json;

use super::Folder;
use crate::model_file::Metadata;
use crate::{Error, Result};

const DEFAULT: &str = "default";
const NAMED: &str = "additional_chat_templates";

/// `settings` is `tokenizer_config.json`. A template in a file of its own wins, as in `transformers`.
pub(super) fn describe(folder: &Folder<'_>, settings: &Json, metadata: &mut Metadata) -> Result<()> {
    let legacy: Json = folder.optional_json("chat_template.json")?.unwrap_or_default();
    let mut templates = BTreeMap::new();
    let mut add = |name: &str, template: &str| {
        templates.insert(name.replace(|char: char| !char.is_ascii_alphanumeric(), "_"), template.to_owned());
    };
    for (name, template) in [&legacy, settings].into_iter().flat_map(|json| listed(&json["chat_template"])) {
        add(name, template);
    }
    for (name, file) in template_files(folder)? {
        if let Some(template) = folder.text(&file)? {
            add(&name, &template.replace("\r\n", "\n"));
        }
    }

    if let Some(template) = templates.remove(DEFAULT) {
        metadata.insert("tokenizer.chat_template".into(), template.into());
    }
    if !templates.is_empty() {
        metadata.insert("tokenizer.chat_templates".into(), Vec::from_iter(templates.keys().cloned()).into());
    }
    let keyed =
        |(name, template): (String, String)| (format!("tokenizer.chat_template.{name}"), template.into());
    metadata.extend(templates.into_iter().map(keyed));
    Ok(())
}

/// The names and templates in a `chat_template` field, which is one template, a list or a map.
fn listed(field: &Json) -> Vec<(&str, &str)> {
    match field {
        Json::String(template) => vec![(DEFAULT, template)],
        Json::Array(list) => {
            list.iter().filter_map(|entry| entry["name"].as_str().zip(entry["template"].as_str())).collect()
        }
        Json::Object(map) => map.iter().filter_map(|(name, text)| Some((&**name, text.as_str()?))).collect(),
        _ => Vec::new(),
    }
}

/// Each template's name, and its file within the folder.
fn template_files(folder: &Folder<'_>) -> Result<Vec<(String, String)>> {
    let mut files = vec![(DEFAULT.to_owned(), "chat_template.jinja".to_owned())];
    let path = folder.path(NAMED);
    let entries = match path.read_dir() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(files),
        entries => entries.map_err(|cause| Error::io(&path, cause))?,
    };
    for entry in entries {
        let file = entry.map_err(|cause| Error::io(&path, cause))?.file_name();
        // macOS leaves a binary `._NAME` beside each file that it copies.
        let name =
            file.to_str().filter(|file| !file.starts_with('.')).and_then(|file| file.strip_suffix(".jinja"));
        files.extend(name.map(|name| (name.to_owned(), format!("{NAMED}/{name}.jinja"))));
    }
    Ok(files)
}
