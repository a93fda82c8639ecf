use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use phobos_gguf::{ModelFile, Tokenizer};
use phobos_nn::ModelInfo;

use crate::hub::Purpose;
use crate::options::{MODEL_HELP, Sizing, Store};
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Inspect {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    #[command(flatten)]
    store: Store,
    #[command(flatten)]
    sizing: Sizing,
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        let path = self.store.locate_for(&self.model, Purpose::Read)?;
        let file = ModelFile::open(&path)?;
        let mut out = String::new();
        describe_file(&file, &mut out)?;
        // What the file holds is worth seeing even if the model cannot run.
        if let Err(error) = self.describe_memory(&path, &file, &mut out) {
            writeln!(out, "\nThis model cannot run: {error}")?;
        }
        print(out)
    }

    fn describe_memory(&self, path: &Path, file: &ModelFile, out: &mut String) -> Result<()> {
        let info = ModelInfo::read(path, &self.sizing.options())?;
        Tokenizer::new(file)?;
        writeln!(out, "\nMemory, before activations and the driver's own")?;
        writeln!(
            out,
            "  weights   {} ({} parameters)",
            HumanBytes(info.weight_bytes),
            HumanCount(info.parameters)
        )?;
        writeln!(
            out,
            "  KV cache  {} ({} tokens)",
            HumanBytes(info.kv_cache_bytes),
            HumanCount(info.context as u64)
        )?;
        if info.state_bytes > 0 {
            writeln!(out, "  state     {} (recurrent, for each session)", HumanBytes(info.state_bytes))?;
        }
        let total = (info.weight_bytes + info.state_bytes).saturating_add(info.kv_cache_bytes);
        writeln!(out, "  total     {}", HumanBytes(total))?;
        writeln!(out, "\nOne token reads {} bytes of the weights", HumanCount(info.weight_bytes_per_token))?;
        Ok(())
    }
}

/// Names are escaped, since a file may put a terminal's control codes in them.
fn describe_file(file: &ModelFile, out: &mut String) -> Result<()> {
    writeln!(out, "Metadata")?;
    for (key, value) in file.metadata() {
        writeln!(out, "  {:<44} {value}", key.escape_debug().to_string())?;
    }

    writeln!(out, "\nTensors")?;
    let mut totals = BTreeMap::<_, (usize, u64)>::new();
    for tensor in file.tensors() {
        let (name, bytes) = (tensor.name().escape_debug().to_string(), tensor.byte_len() as u64);
        let shape = tensor.shape().iter().map(usize::to_string).collect::<Vec<_>>().join(" x ");
        writeln!(
            out,
            "  {name:<32} {:<7} {shape:<20} {:>11}",
            tensor.format(),
            HumanBytes(bytes).to_string()
        )?;
        let total = totals.entry(tensor.format()).or_default();
        *total = (total.0 + 1, total.1 + bytes);
    }

    writeln!(out, "\nFormats")?;
    for (format, (count, bytes)) in totals {
        writeln!(out, "  {format:<7} {count:>5} tensors {:>11}", HumanBytes(bytes).to_string())?;
    }
    Ok(())
}
