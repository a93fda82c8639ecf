//! The forward pass of a [`Tiny`] model as a textbook has it, in f64, sharing no code with the engine.

use std::path::Path;

use phobos_gguf::ModelFile;
use phobos_testkit::tiny::{EPSILON, ROPE_BASE, Tiny};

type Rows = Vec<Vec<f64>>;

pub fn logits(tiny: &Tiny, path: &Path, tokens: &[u32]) -> Vec<f32> {
    let file = ModelFile::open(path).unwrap();
    let read = |name: &str| -> Rows {
        let tensor = file.tensor(&format!("{name}.weight")).unwrap();
        tensor.to_f32().chunks(tensor.cols()).map(|row| row.iter().map(|&w| w.into()).collect()).collect()
    };
    let embedding = read("token_embd");
    let mut x: Rows = tokens.iter().map(|&token| embedding[token as usize].clone()).collect();
    for layer in 0..tiny.layers {
        let weight = |name: &str| read(&format!("blk.{layer}.{name}"));
        let normed = norm(&x, &weight("attn_norm")[0]);
        let [q, k, v] = ["attn_q", "attn_k", "attn_v"].map(|name| project(&normed, &weight(name)));
        let attended = attend(tiny, &rotate(tiny, q), &rotate(tiny, k), &v);
        x = combine(&x, &project(&attended, &weight("attn_output")), |a, b| a + b);
        let normed = norm(&x, &weight("ffn_norm")[0]);
        let [gate, up] = ["ffn_gate", "ffn_up"].map(|name| project(&normed, &weight(name)));
        let hidden = combine(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
        x = combine(&x, &project(&hidden, &weight("ffn_down")), |a, b| a + b);
    }
    let head = if tiny.tied { embedding } else { read("output") };
    project(&norm(&x, &read("output_norm")[0]), &head).concat().iter().map(|&logit| logit as f32).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn project(x: &Rows, weight: &Rows) -> Rows {
    x.iter().map(|x| weight.iter().map(|w| dot(x, w)).collect()).collect()
}

fn combine(a: &Rows, b: &Rows, op: fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| op(a, b)).collect()).collect()
}

fn norm(x: &Rows, gain: &[f64]) -> Rows {
    let row = |x: &Vec<f64>| {
        let rms = (dot(x, x) / x.len() as f64 + f64::from(EPSILON)).sqrt();
        x.iter().zip(gain).map(|(x, gain)| x / rms * gain).collect()
    };
    x.iter().map(row).collect()
}

fn rotate(tiny: &Tiny, mut x: Rows) -> Rows {
    let rotated = tiny.rotated.unwrap_or(tiny.head_size);
    for (position, row) in x.iter_mut().enumerate() {
        for head in row.chunks_mut(tiny.head_size) {
            for i in (0..rotated).step_by(2) {
                let angle = position as f64 * f64::from(ROPE_BASE).powf(-(i as f64) / rotated as f64);
                let (a, b, (sin, cos)) = (head[i], head[i + 1], angle.sin_cos());
                (head[i], head[i + 1]) = (a * cos - b * sin, a * sin + b * cos);
            }
        }
    }
    x
}

fn attend(tiny: &Tiny, q: &Rows, k: &Rows, v: &Rows) -> Rows {
    let size = tiny.head_size;
    let mut result = vec![Vec::new(); q.len()];
    for (position, row) in result.iter_mut().enumerate() {
        for (head, query) in q[position].chunks(size).enumerate() {
            let at = head / (tiny.heads / tiny.kv_heads) * size;
            let score = |key: &Vec<f64>| (dot(query, &key[at..]) / (size as f64).sqrt()).exp();
            let weights: Vec<f64> = k[..=position].iter().map(score).collect();
            let total: f64 = weights.iter().sum();
            row.extend(
                (at..at + size).map(|i| weights.iter().zip(v).map(|(w, v)| w * v[i]).sum::<f64>() / total),
            );
        }
    }
    result
}
