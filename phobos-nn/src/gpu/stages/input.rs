//! What a projection reads, and what `input.ph` does to it on the way in.

use super::transform::Basis;
use crate::gpu::calls::{Arguments, Buffer, Place};
use crate::gpu::kernels::Variant;

#[derive(Clone)]
pub(in crate::gpu) struct Norm {
    pub gain: Place,
    pub epsilon: f32,
}

/// A branch's result that has yet to be normalised and added to the residual.
#[derive(Clone)]
pub(in crate::gpu) struct Update {
    pub values: Buffer,
    pub norm: Norm,
    /// Takes the sum. Other blocks still read the old residual, so this is another buffer.
    pub residual: Buffer,
}

#[derive(Clone)]
pub(in crate::gpu) struct Input {
    pub buffer: Buffer,
    pub width: usize,
    pub update: Option<Update>,
    pub norm: Option<Norm>,
    /// The rotation that comes last.
    pub basis: Option<Basis>,
    /// The buffer holds gate and up, which have yet to be combined.
    gated: bool,
}

impl Input {
    pub fn plain(buffer: Buffer, width: usize) -> Input {
        Input { buffer, width, update: None, norm: None, basis: None, gated: false }
    }

    pub fn gated(self) -> Input {
        Input { gated: true, ..self }
    }

    pub fn configure(&self, variant: Variant) -> Variant {
        let variant = variant.set("INPUTS", self.width).set("UPDATED", self.update.is_some());
        let variant = variant.set("NORMED", self.norm.is_some()).set("GATED", self.gated);
        self.basis.iter().fold(variant, |variant, basis| basis.configure(variant))
    }

    pub fn arguments(&self) -> Arguments {
        let values = self.buffer.rows(if self.gated { 2 * self.width } else { self.width });
        let mut arguments = Arguments::new().tensor("input.values", values);
        arguments.tensors.extend(self.basis.as_ref().map(|basis| ("signs", basis.signs.clone())));
        let update_norm = self.update.as_ref().map(|update| &update.norm);
        for (norm, gain, epsilon) in [
            (self.norm.as_ref(), "input.gain", "input.epsilon"),
            (update_norm, "input.update_gain", "input.update_epsilon"),
        ] {
            arguments.tensors.extend(norm.map(|norm| (gain, norm.gain.clone())));
            arguments = arguments.scalar(epsilon, norm.map_or(0.0, |norm| norm.epsilon));
        }
        match &self.update {
            Some(update) => (arguments.tensor("input.update", update.values.rows(self.width)))
                .tensor("input.updated", update.residual.rows(self.width)),
            None => arguments,
        }
    }
}
