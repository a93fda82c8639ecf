//! A request that needs no files, for compiling later or elsewhere.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Program, Request, simplified};

/// A request with the text of all its files.
#[derive(Serialize, Deserialize)]
pub struct Recording {
    root: String,
    /// The kernel's name.
    pub kernel: String,
    settings: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stages: Vec<Recording>,
}

impl Recording {
    /// `program` is what `request` loaded.
    pub fn new(request: &Request, program: &Program) -> Self {
        Self {
            root: simplified(&request.root).display().to_string(),
            kernel: program.modules[0].file.kernels[program.kernel].name.text.clone(),
            settings: request.settings.clone(),
            files: program.sources.files().map(|(name, text)| (name.to_owned(), text.to_owned())).collect(),
            stages: request.stages.iter().zip(&program.stages).map(|(a, b)| Self::new(a, b)).collect(),
        }
    }

    /// A request for the same kernel, which reads no file.
    pub fn request(&self) -> Request {
        let request = Request { settings: self.settings.clone(), ..Request::file(&self.root) };
        let request = request.stages(self.stages.iter().map(Self::request));
        self.files
            .iter()
            .fold(request.kernel(&self.kernel), |request, (name, text)| request.with_file(name, text))
    }
}
