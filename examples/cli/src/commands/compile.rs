use std::path::PathBuf;

use anyhow::Result;
use phobos_codegen::{Compiler, Emit};
use phobos_ir::Chip;

use crate::files;
use crate::options::KernelSource;
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Compile {
    #[command(flatten)]
    source: KernelSource,
    /// sm_75, sm_80, sm_86, sm_89, sm_90 or sm_120
    #[arg(long, default_value_t = Chip::SM_75)]
    chip: Chip,
    /// What to write
    #[arg(long, value_name = "FORM", default_value = "ptx", ignore_case = true)]
    emit: Form,
    /// Where to write it [default: standard output]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    Ptx,
    Ir,
    Mlir,
    Contract,
}

impl Compile {
    pub fn run(self) -> Result<()> {
        let form = match self.emit {
            Form::Ptx => Emit::Ptx,
            Form::Ir => Emit::Ir,
            Form::Mlir => Emit::Mlir,
            Form::Contract => Emit::Contract,
        };
        let text = Compiler::new().emit(&self.source.request(), self.chip, form)?;
        match &self.output {
            Some(path) => files::write(path, text.as_bytes()),
            None => print(text),
        }
    }
}
