//! What a projection reads, and what `kernels/linear/prologue.ph` does to it as it is loaded.

use super::transform::Hadamard;
use crate::backend::gpu::calls::{Arguments, Buffer, Place};
use crate::backend::gpu::kernels::Variant;

#[derive(Clone)]
pub(in crate::backend::gpu) struct Norm {
    pub gain: Place,
    pub epsilon: f32,
}

/// A branch's result that has yet to be normalised and added to the residual.
#[derive(Clone)]
pub(in crate::backend::gpu) struct Branch {
    pub values: Buffer,
    pub norm: Norm,
    /// Takes the sum. Other blocks still read the old residual, so this is another buffer.
    pub residual: Buffer,
}

#[derive(Clone)]
pub(in crate::backend::gpu) struct Prologue {
    pub buffer: Buffer,
    pub width: usize,
    pub branch: Option<Branch>,
    pub norm: Option<Norm>,
    /// Comes after the norm.
    pub hadamard: Option<Hadamard>,
    /// The buffer holds gate and up, which have yet to be combined.
    gated: bool,
}

impl Prologue {
    pub fn plain(buffer: Buffer, width: usize) -> Prologue {
        Prologue { buffer, width, branch: None, norm: None, hadamard: None, gated: false }
    }

    pub fn gated(self) -> Prologue {
        Prologue { gated: true, ..self }
    }

    pub fn configure(&self, variant: Variant) -> Variant {
        let variant = variant.set("INPUTS", self.width).set("ADDS_BRANCH", self.branch.is_some());
        let variant = variant.set("NORMED", self.norm.is_some()).set("GATED", self.gated);
        self.hadamard.iter().fold(variant, |variant, hadamard| hadamard.configure(variant))
    }

    pub fn arguments(&self) -> Arguments {
        self.arguments_for(self.buffer.rows(if self.gated { 2 * self.width } else { self.width }))
    }

    /// For an input whose rows are not those of the call.
    pub fn arguments_for(&self, values: Place) -> Arguments {
        let mut arguments = Arguments::new().tensor("prologue.values", values);
        arguments.tensors.extend(self.hadamard.as_ref().map(|hadamard| ("signs", hadamard.signs.clone())));
        let branch_norm = self.branch.as_ref().map(|branch| &branch.norm);
        for (norm, gain, epsilon) in [
            (self.norm.as_ref(), "prologue.gain", "prologue.epsilon"),
            (branch_norm, "prologue.branch_gain", "prologue.branch_epsilon"),
        ] {
            arguments.tensors.extend(norm.map(|norm| (gain, norm.gain.clone())));
            arguments = arguments.scalar(epsilon, norm.map_or(0.0, |norm| norm.epsilon));
        }
        match &self.branch {
            Some(branch) => (arguments.tensor("prologue.branch", branch.values.rows(self.width)))
                .tensor("prologue.new_residual", branch.residual.rows(self.width)),
            None => arguments,
        }
    }
}
