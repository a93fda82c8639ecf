//! ptxas must take the engine's kernels. Their values are checked through the public API, in `tests/`.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use phobos_codegen::{Compiler, Emit};
use phobos_gguf::{Format, ModelFile};
use phobos_ir::Chip;
use phobos_testkit::needs;
use phobos_testkit::tiny::Tiny;

use super::persistent;
use super::plan::Plan;
use crate::arch;

fn assemble_all(tiny: &Tiny, chip: Chip) {
    let Some(ptxas) = needs::ptxas() else { return };
    let graph = arch::build(&ModelFile::open(tiny.save()).unwrap()).unwrap();
    let [plan, offloading] = [false, true].map(|offloads| Plan::new(&graph, offloads).unwrap());
    let variants: HashSet<_> = plan.variants(chip).into_iter().chain(offloading.variants(chip)).collect();
    let folder = tempfile::tempdir().unwrap();
    let alone = variants.into_iter().map(|variant| (format!("{variant:?}"), variant.request()));
    let fused = persistent::requests(&plan, chip);
    assert!(!fused.is_empty(), "decode cannot be fused for {chip}");
    for (name, request) in alone.chain(fused.into_iter().map(|request| ("persistent".into(), request))) {
        let ptx = Compiler::new().cache_dir("").emit(&request, chip, Emit::Ptx);
        fs::write(folder.path().join("k.ptx"), ptx.unwrap_or_else(|error| panic!("{error}"))).unwrap();
        let output = Command::new(&ptxas)
            .args(["-v", "-arch", chip.ptx_target().0, "k.ptx"])
            .current_dir(&folder)
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        // Notes C7500 and up say that `wgmma` was serialised.
        let clean = output.status.success() && !report.contains("warning") && !report.contains("(C75");
        assert!(clean, "{name} for {chip}:\n{report}");
    }
}

/// A layer in `format`, but for its values, its last matrix and its embedding.
fn mixed(format: Format, [values, down, embedding]: [Format; 3]) -> Tiny {
    let formats = vec![("attn_v", values), ("ffn_down", down), ("token_embd", embedding)];
    Tiny { layers: 1, width: 512, format, formats, ..Tiny::default() }
}

#[test]
fn the_kernels_assemble_for_the_oldest_chip_and_the_richest() {
    let tiny = mixed(Format::Q4_K, [Format::Q6_K, Format::Q8_0, Format::BF16]);
    [Chip::SM_75, Chip::SM_90].into_iter().for_each(|chip| assemble_all(&tiny, chip));
}

#[test]
#[ignore = "slow: assembles about 1,000 kernels"]
fn the_kernels_of_every_format_assemble_for_every_chip() {
    for chip in Chip::all() {
        assemble_all(&mixed(Format::Q4_K, [Format::Q6_K, Format::Q8_0, Format::Q6_K]), chip);
        assemble_all(&mixed(Format::BF16, [Format::F16, Format::F32, Format::F16]), chip);
        let formats = vec![("down_exps", Format::Q6_K), ("_exps", Format::Q4_K)];
        assemble_all(&Tiny { width: 512, format: Format::Q8_0, formats, ..Tiny::of("qwen35moe") }, chip);
    }
    for &format in Format::ALL {
        assemble_all(&mixed(format, [format; 3]), Chip::SM_90);
    }
}
