use std::path::PathBuf;

use anyhow::Result;
use phobos_gguf::{ModelFile, Tokenizer};

use crate::files;
use crate::hub::Purpose;
use crate::options::{MODEL_HELP, Store};
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Tokenize {
    #[arg(short, long, help = MODEL_HELP)]
    model: PathBuf,
    /// The text [default: standard input]
    file: Option<PathBuf>,
    #[command(flatten)]
    store: Store,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let tokenizer =
            Tokenizer::new(&ModelFile::open(self.store.locate_for(&self.model, Purpose::Read)?)?)?;
        let text = files::read_text(self.file.as_deref().filter(|path| *path != "-"))?;
        let ids = tokenizer.encode_within(text, usize::MAX)?;
        print(serde_json::to_string(&ids)? + "\n")
    }
}
