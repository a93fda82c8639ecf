//! Puts the traces, and the files of `page/`, into one HTML file.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::{CompressionLevel, compress_to_vec_zlib};
use serde_json::{Value as Json, json};

const SCRIPTS: [&str; 10] = [
    include_str!("page/dom.js"),
    include_str!("page/source.js"),
    include_str!("page/timeline.js"),
    include_str!("page/tensors.js"),
    include_str!("page/shared.js"),
    include_str!("page/lanes.js"),
    include_str!("page/run.js"),
    include_str!("page/graph.js"),
    include_str!("page/compiler.js"),
    include_str!("page/main.js"),
];

/// `views` has the traces for each chip, by its name.
pub fn render(kernel: &str, inputs: &str, views: &[(String, Json)]) -> Result<String> {
    let chips = Vec::from_iter(views.iter().map(|(chip, view)| json!({"name": chip, "view": view})));
    let data = json!({"kernel": kernel, "inputs": inputs, "chips": chips});
    // Base64 also keeps whatever the source says from being read as markup.
    let packed = compress_to_vec_zlib(&serde_json::to_vec(&data)?, CompressionLevel::DefaultLevel as u8);
    Ok(include_str!("page/page.html")
        .replace("/* page.css */", include_str!("page/page.css"))
        .replace("/* scripts */", &SCRIPTS.join("\n"))
        .replace("<!-- traces -->", &BASE64_STANDARD.encode(packed)))
}
