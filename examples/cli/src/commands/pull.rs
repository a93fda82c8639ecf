use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::hub::Purpose;
use crate::options::Store;
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Pull {
    /// A Hugging Face name: owner/name[:QUANT]
    model: PathBuf,
    #[command(flatten)]
    store: Store,
}

impl Pull {
    pub fn run(self) -> Result<()> {
        let path = self.store.locate_for(&self.model, Purpose::Pull)?;
        ensure!(path.exists(), "{}: neither a local path nor a name like owner/name[:QUANT]", path.display());
        print([path.as_os_str().as_encoded_bytes(), b"\n"].concat())
    }
}
