//! The CPU's gated delta net, and the state that a sequence carries through one.

use std::sync::Arc;

use bytemuck::cast_slice;
use phobos_gguf::Format;

use super::kernels::{Kernels, Rows};
use super::team::{Lent, Team};
use crate::graph::{DeltaNet, DeltaShape};
use crate::{Result, host};

/// Some consecutive rows of what moves a state. See `Op::DeltaNet`.
#[derive(Clone, Default)]
pub(super) struct Inputs<Values> {
    pub mixed: Values,
    pub beta: Values,
    pub alpha: Values,
}

impl<Values: AsRef<[f32]>> Inputs<Values> {
    pub fn rows(&self, shape: DeltaShape, rows: std::ops::Range<usize>) -> Inputs<&[f32]> {
        let range = |width: usize| rows.start * width..rows.end * width;
        Inputs {
            mixed: &self.mixed.as_ref()[range(shape.channels())],
            beta: &self.beta.as_ref()[range(shape.value_heads)],
            alpha: &self.alpha.as_ref()[range(shape.value_heads)],
        }
    }
}

/// One sequence's state in one layer.
#[derive(Clone)]
pub(super) struct State {
    net: Arc<DeltaNet>,
    /// The convolution's weights, as `[tap][channel]`.
    taps: Arc<[f32]>,
    /// `[value head][key][value]`.
    matrices: Vec<f32>,
    /// The `taps - 1` rows of `mixed` before the next, oldest first.
    history: Vec<f32>,
    /// The last pass's drafts, which are run again if they are kept.
    drafts: Inputs<Vec<f32>>,
}

impl State {
    pub fn new(net: &Arc<DeltaNet>) -> Option<State> {
        let shape = net.shape;
        let tap = |tap: usize| net.convolution.iter().skip(tap).step_by(shape.taps).copied();
        Some(State {
            net: net.clone(),
            taps: (0..shape.taps).flat_map(tap).collect(),
            matrices: bytemuck::try_zeroed_vec(shape.value_width() * shape.size).ok()?,
            history: vec![0.0; (shape.taps - 1) * shape.channels()],
            drafts: Inputs::default(),
        })
    }

    pub fn bytes(&mut self) -> [&mut [u8]; 2] {
        [&mut self.matrices, &mut self.history].map(|values| bytemuck::cast_slice_mut(values))
    }

    /// Of the same layer.
    pub fn copy_from(&mut self, other: &State) {
        self.matrices.copy_from_slice(&other.matrices);
        self.history.copy_from_slice(&other.history);
        self.drafts.clone_from(&other.drafts);
    }

    pub fn clear(&mut self) {
        self.matrices.fill(0.0);
        self.history.fill(0.0);
    }

    /// Gives every row's result before its norm and gate, and takes in all rows but the last `drafts`.
    pub fn run(
        &mut self,
        team: &mut Team,
        kernels: Kernels,
        inputs: Inputs<&[f32]>,
        drafts: usize,
        output: &mut [f32],
    ) -> Result<()> {
        let shape = self.net.shape;
        let rows = output.len() / shape.value_width();
        let (settled, drafted) = output.split_at_mut((rows - drafts) * shape.value_width());
        self.advance(team, kernels, inputs.rows(shape, 0..rows - drafts), settled)?;
        let rest = inputs.rows(shape, rows - drafts..rows);
        self.drafts = Inputs { mixed: rest.mixed.into(), beta: rest.beta.into(), alpha: rest.alpha.into() };
        if drafts == 0 {
            return Ok(());
        }
        host::require_host_memory(size_of_val(&self.matrices[..]) as u64, "a recurrent state")?;
        self.clone().advance(team, kernels, rest, drafted)
    }

    pub fn keep_drafts(&mut self, team: &mut Team, kernels: Kernels, count: usize) -> Result<()> {
        let (shape, drafts) = (self.net.shape, std::mem::take(&mut self.drafts));
        self.advance(team, kernels, drafts.rows(shape, 0..count), &mut vec![0.0; count * shape.value_width()])
    }

    /// Each item is one value head, for all rows.
    fn advance(
        &mut self,
        team: &mut Team,
        kernels: Kernels,
        inputs: Inputs<&[f32]>,
        output: &mut [f32],
    ) -> Result<()> {
        let net = &*self.net;
        let DeltaShape { key_heads, value_heads, size, taps } = net.shape;
        let (rows, channels) = (inputs.beta.len() / value_heads, net.shape.channels());
        // One head of `[queries | keys | values]`, with its SiLU. The history comes before the first row.
        let convolve = |row: usize, head: usize, output: &mut [f32]| {
            let taps = (0..taps).map(|tap| {
                let values = match (row + tap).checked_sub(taps - 1) {
                    Some(row) => &inputs.mixed[row * channels..],
                    None => &self.history[(row + tap) * channels..],
                };
                [&self.taps[tap * channels..], values].map(|all| &all[head * size..][..size])
            });
            kernels.convolve(taps, output);
        };
        let normalize = |values: &mut [f32], length: f32| {
            kernels.scale(values, length / (kernels.dot(values, values) + net.epsilon).sqrt());
        };
        let output = Lent::new(output);
        team.for_each_row(&mut self.matrices, size * size, 1, |head, matrix, scratch| {
            let Some([probes, answers, change]) = scratch.carve([2 * size, 2 * size, size]) else { return };
            for row in 0..rows {
                let (key, query) = probes.split_at_mut(size);
                convolve(row, head % key_heads, query);
                convolve(row, key_heads + head % key_heads, key);
                convolve(row, 2 * key_heads + head, change);
                normalize(query, (size as f32).sqrt().recip());
                normalize(key, 1.0);
                let at = row * value_heads + head;
                let decay = (net.decay_rate[head] * softplus(inputs.alpha[at] + net.alpha_bias[head])).exp();
                let strength = (1.0 + (-inputs.beta[at]).exp()).recip();

                // One reading of the old matrix serves the key and the query.
                answers.fill(0.0);
                kernels.add_weighted(
                    probes,
                    size,
                    Rows { format: Format::F32, bytes: cast_slice(matrix) },
                    size,
                    answers,
                );
                let ((key, query), (recalled, answer)) = (probes.split_at(size), answers.split_at_mut(size));
                kernels.blend(change, strength, recalled, -strength * decay);
                kernels.blend(answer, decay, change, kernels.dot(key, query));
                kernels.decay_and_learn(matrix, decay, key, change);
                // SAFETY: each head is one item.
                unsafe { output.part(at * size, size) }.copy_from_slice(answer);
            }
        })?;
        let (length, fresh) = (self.history.len(), self.history.len().min(inputs.mixed.len()));
        self.history.copy_within(fresh.., 0);
        self.history[length - fresh..].copy_from_slice(&inputs.mixed[inputs.mixed.len() - fresh..]);
        Ok(())
    }
}

/// `ln(1 + e^x)`, with no overflow.
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
