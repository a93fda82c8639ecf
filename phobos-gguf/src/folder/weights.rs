//! The safetensors files: GGUF's names, shapes and row order for their tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::config::Config;
use super::{Folder, check_json_memory};
use crate::bytes::Bytes;
use crate::tensor::no_memory;
use crate::{Error, Format, Result, Tensor, Watch};

const INDEX: &str = "model.safetensors.index.json";

const MODEL_MODULES: &[(&str, &str)] =
    &[("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];

const LAYER_MODULES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn read(folder: &Folder<'_>, config: &Config) -> Result<(Vec<Tensor>, Watch)> {
    let files: BTreeSet<String> = match folder.optional_json::<Index>(INDEX)? {
        Some(index) => index.weight_map.into_values().collect(),
        None => ["model.safetensors".into()].into(),
    };
    let (mut tensors, mut watches) = (Vec::new(), Vec::new());
    for name in files {
        if Path::new(&name).file_name() != Some(name.as_ref()) {
            return Err(Error::invalid(
                &folder.path(INDEX),
                format!("the shard {name:?} is outside the folder"),
            ));
        }
        watches.push(read_file(&folder.path(&name), config, &mut tensors)?);
    }
    Ok((tensors, Watch::join(watches.iter())))
}

fn read_file(path: &Path, config: &Config, tensors: &mut Vec<Tensor>) -> Result<Watch> {
    let (file, guard) = Watch::map(path)?;
    if let Some((len, rest)) = file.split_first_chunk()
        && let Some(json) = rest.get(..u64::from_le_bytes(*len) as usize)
    {
        check_json_memory(path, json)?;
    }
    let damaged = |cause: &dyn std::fmt::Display| {
        Error::invalid(path, format!("the safetensors file is damaged or cut off: {cause}"))
    };
    let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|cause| damaged(&cause))?;
    let mut entries: Vec<_> = header.tensors().into_iter().collect();
    entries.sort_by_key(|(_, info)| info.data_offsets);

    for (source_name, info) in entries {
        // Older checkpoints store RoPE's frequencies, and some store a tied head a second time.
        if source_name.ends_with(".rotary_emb.inv_freq")
            || config.tie_word_embeddings && source_name == "lm_head.weight"
        {
            continue;
        }
        let unsupported = |cause: &str| Error::unsupported(path, format!("tensor `{source_name}`: {cause}"));
        let format = match info.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::BF16,
            other => {
                return Err(unsupported(&format!(
                    "the format {other} is not supported (supported: F32, F16, BF16)"
                )));
            }
        };
        let name = gguf_name(&source_name)
            .ok_or_else(|| unsupported("the llama architecture has no such tensor"))?;
        let (start, end) = info.data_offsets;
        let bytes = file
            .slice(size_of::<u64>() + header_len + start, end - start)
            .ok_or_else(|| damaged(&source_name))?;
        let shape: Vec<usize> = info.shape.iter().rev().copied().collect();
        tensors.push(convert(&name, &shape, format, bytes, config).map_err(|cause| cause.in_file(path))?);
    }
    Ok(guard.0.clone())
}

fn gguf_name(name: &str) -> Option<String> {
    let lookup =
        |table: &[(&str, &'static str)], module: &str| Some(table.iter().find(|row| row.0 == module)?.1);
    let (module, suffix) = name.rsplit_once('.').filter(|(_, suffix)| ["weight", "bias"].contains(suffix))?;
    Some(match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, module)) => {
            format!("blk.{}.{}.{suffix}", layer.parse::<u32>().ok()?, lookup(LAYER_MODULES, module)?)
        }
        None => format!("{}.{suffix}", lookup(MODEL_MODULES, module)?),
    })
}

fn convert(name: &str, shape: &[usize], format: Format, bytes: Bytes, config: &Config) -> Result<Tensor> {
    let mut tensor = Tensor::from_bytes(name, shape, format, bytes)?;
    if name.contains(".attn_q.") {
        tensor = pair_rows(tensor, config.num_attention_heads as usize, config.head_size() as usize)?;
    } else if name.contains(".attn_k.") {
        tensor = pair_rows(tensor, config.kv_heads() as usize, config.head_size() as usize)?;
    }
    // GGUF keeps norms and biases in F32.
    if shape.len() == 1 { tensor.quantize(Format::F32) } else { Ok(tensor) }
}

/// Interleaves the two halves of each head, so that RoPE's pair `(i, i + size / 2)` becomes `(2i, 2i + 1)`.
/// The copy waits until the weights are read, which keeps opening quick.
fn pair_rows(tensor: Tensor, heads: usize, head_size: usize) -> Result<Tensor> {
    let outputs = tensor.shape()[tensor.shape().len() - 1];
    if heads.checked_mul(head_size) != Some(outputs) {
        let cause = format!("it has {outputs} rows, but config.json gives {heads} heads of {head_size}");
        return Err(Error::Tensor { name: tensor.name().into(), cause });
    }
    let source = tensor.clone();
    let row_bytes = tensor.byte_len() / outputs;
    let bytes = Bytes::lazy(tensor.byte_len(), move |out| {
        for (row, out) in out.chunks_exact_mut(row_bytes).enumerate() {
            let i = row % head_size;
            let from = row - i + i / 2 + i % 2 * (head_size / 2);
            out.copy_from_slice(&source.bytes()[from * row_bytes..][..row_bytes]);
        }
    });
    let bytes = bytes.ok_or_else(|| no_memory(tensor.name(), tensor.byte_len()))?;
    Tensor::from_bytes(tensor.name(), tensor.shape(), tensor.format(), bytes)
}
