//! A file's rotary position embedding, with every kind of scaling folded into its frequencies.

use std::f64::consts::TAU;
use std::sync::Arc;

use super::Source;
use crate::Result;
use crate::graph::{Pairing, Rope};

/// Llama 3.1's scaling: a divisor for each pair, which no key announces.
const DIVISORS: &str = "rope_freqs.weight";

const MANY_TURNS: f64 = 32.0;
const FEW_TURNS: f64 = 1.0;
/// Converters write these settings, and llama.cpp ignores them in the architectures here.
const FIXED_IN_YARN: [(&str, f64); 4] =
    [("beta_fast", MANY_TURNS), ("beta_slow", FEW_TURNS), ("ext_factor", 1.0), ("attn_factor", 1.0)];

pub(super) fn read(source: &Source, head_size: usize, pairing: Pairing) -> Result<Arc<Rope>> {
    let rotated = source.size_or("rope.dimension_count", head_size)?;
    let fits = rotated.is_multiple_of(2) && rotated <= head_size;
    let pairs = source.check("rope.dimension_count", rotated, fits, "even, and at most the head size")? / 2;
    let base = f64::from(source.positive_or("rope.freq_base", 10_000.0)?);
    let divisors =
        if source.has(DIVISORS) { source.tensor(DIVISORS, &[pairs])?.to_f32() } else { vec![1.0; pairs] };
    if !divisors.iter().all(|divisor| *divisor > 0.0) {
        return Err(source.invalid(format!("tensor `{DIVISORS}` holds a value that is not positive")));
    }

    // A factor with no type means linear scaling, and a factor of 0 means none.
    let factor_key =
        ["rope.scaling.factor", "rope.scale_linear"].into_iter().find(|name| !source.is_zero(name));
    let factor = f64::from(factor_key.map_or(Ok(1.0), |name| source.positive(name))?);
    let mut magnitude = f64::from(source.positive_or("rope.scaling.attn_factor", 1.0)?);
    // How much of each pair's frequency is divided by the factor.
    let shares = match source.optional("rope.scaling.type")?.unwrap_or("linear") {
        "none" => vec![0.0; pairs],
        "linear" => vec![1.0; pairs],
        "yarn" => {
            magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
            yarn_shares(source, base, pairs)?
        }
        other => return Err(source.unsupported(&format!("the RoPE scaling `{other}`"))),
    };
    let frequency = |pair: usize| {
        let unscaled = base.powf(-(pair as f64) / pairs as f64) / f64::from(divisors[pair]);
        (unscaled * (1.0 - shares[pair] + shares[pair] / factor)) as f32
    };
    let inverse_frequencies = (0..pairs).map(frequency).collect();
    Ok(Arc::new(Rope { head_size, pairing, inverse_frequencies, magnitude: magnitude as f32 }))
}

/// YaRN keeps the pairs that turn often within the original context, stretches those that hardly turn, and
/// blends the ones between.
fn yarn_shares(source: &Source, base: f64, pairs: usize) -> Result<Vec<f64>> {
    for (name, usual) in FIXED_IN_YARN {
        let name = format!("rope.scaling.yarn_{name}");
        if let Some(value) = source.optional::<f64>(&name)?.filter(|value| *value != usual) {
            log::warn!("`{name}` is {value}, but Phobos takes it to be {usual}, as llama.cpp does");
        }
    }
    let context = source.size_or("rope.scaling.original_context_length", source.size("context_length")?)?;
    let pair_that_turns = |times: f64| pairs as f64 * (context as f64 / (times * TAU)).ln() / base.ln();
    let first = pair_that_turns(MANY_TURNS).floor().max(0.0);
    let last = pair_that_turns(FEW_TURNS).ceil().min((2 * pairs - 1) as f64);
    Ok((0..pairs).map(|pair| ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0)).collect())
}
