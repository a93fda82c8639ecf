//! Settings that no reference model has, against llama.cpp. `scripts/record_variants.py` records its logits.

use std::path::Path;

use phobos_gguf::{ModelFile, Tensor, Value, Writer};
use phobos_nn::{LoadOptions, Model};
use phobos_testkit::reference;
use phobos_testkit::tiny::save;
use safetensors::SafeTensors;
use serde_json::{Map, Value as Json};

use crate::oracle::Expected;
use crate::{TOLERANCE, assert_close, cpu, data, gpus};

fn changed(path: &Path, variant: &Json) -> Writer {
    let (file, mut writer) = (ModelFile::open(path).unwrap(), Writer::new());
    let prefix = format!("{}.", file.architecture().unwrap());
    let names = |list: &str| variant[list].as_array().into_iter().flatten().filter_map(Json::as_str);
    let is_kept = |name: &str| names("remove").all(|removed| removed != name.trim_start_matches(&prefix));
    for (key, value) in file.metadata().filter(|(key, _)| is_kept(key)) {
        writer.set(key, value.clone());
    }
    for tensor in file.tensors().iter().filter(|tensor| is_kept(tensor.name())) {
        writer.add(tensor.clone());
    }
    for (name, value) in variant["set"].as_object().into_iter().flatten() {
        let value: Value = match value.as_f64() {
            Some(number) if value.is_u64() => (number as u32).into(),
            Some(number) => (number as f32).into(),
            None => value.as_str().unwrap().into(),
        };
        writer.set(&format!("{prefix}{name}"), value);
    }
    for name in names("bias") {
        let outputs = file.tensor(&format!("{name}.weight")).unwrap().rows();
        let bias: Vec<f32> = (0..outputs).map(|index| (index as f32).sin()).collect();
        writer.add(Tensor::from_f32(&format!("{name}.bias"), &[outputs], &bias).unwrap());
    }
    writer
}

#[test]
fn scaled_rope_and_biases_give_the_logits_of_llama_cpp() {
    let [variants, recorded] =
        ["variants.json", "variants.safetensors"].map(|name| std::fs::read(data(name)).unwrap());
    let recorded = SafeTensors::deserialize(&recorded).unwrap();
    for (name, variant) in serde_json::from_slice::<Map<_, _>>(&variants).unwrap() {
        let source = reference(&format!("{}.gguf", variant["model"].as_str().unwrap()));
        let (path, tokens) = (
            save(&changed(&source, &variant)),
            Expected::read(&source.with_extension("ref.safetensors")).tokens,
        );
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(recorded.tensor(&name).unwrap().data());
        // Most variants change only the table of frequencies, which the CPU is enough to check.
        let gpu = gpus().pop().filter(|_| variant["gpu"] == true).map(|gpu| LoadOptions::new().device(gpu));
        for options in [cpu()].into_iter().chain(gpu) {
            let model = Model::load_with(&path, &options.clone().context(tokens.len())).unwrap();
            let (mut session, width) = (model.session(), model.info().vocab_size);
            let (prompt, last) = tokens.split_at(tokens.len() - expected.len() / width);
            session.feed(prompt).unwrap();
            assert_close(
                &session.score(last, 1).unwrap(),
                &expected,
                width,
                TOLERANCE,
                &format!("{name}, {options:?}"),
            );
        }
    }
}
