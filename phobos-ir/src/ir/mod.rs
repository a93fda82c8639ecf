//! One IR at two levels.
//!
//! A kernel is a tree of blocks of instructions. Values are SSA and scoped by that tree; whatever
//! changes, or leaves a block, goes through a [`Local`]. Tile IR has values of tile type beside
//! per-thread scalars. Thread IR is the same structure once the passes have lowered the tiles away.
//! Source-level vectors and records never reach the IR: they are so many scalars.

mod arena;
mod builder;
mod fold;
mod ops;
mod print;
mod query;
mod report;
mod types;
mod verify;

use std::sync::Arc;

pub use arena::{Arena, Handle, Label, Local, Shared, Value};
pub use builder::{Address, Builder};
pub use ops::*;
pub use report::Tally;
pub use types::{Scalar, Shape, Type};
pub use verify::{Level, verify};

use crate::layout::Layout;
use crate::{Contract, Sources, Span};

/// Threads in a warp.
pub const LANES: u32 = 32;

pub type Block = Vec<Inst>;

/// [`Op`] says what each operation takes as `args`, gives as `results` and holds as `blocks`.
#[derive(Clone, Debug)]
pub struct Inst {
    pub op: Op,
    pub args: Vec<Value>,
    pub results: Vec<Value>,
    pub blocks: Vec<Block>,
    pub span: Span,
}

#[derive(Clone, Copy, Debug)]
pub struct ValueInfo {
    pub ty: Type,
    /// The bits of a scalar that is known at compile time.
    pub constant: Option<u64>,
    /// An integer is known to be a multiple of two to this power.
    pub zero_bits: u8,
}

#[derive(Clone, Debug)]
pub struct LocalInfo {
    pub name: String,
    pub ty: Type,
    /// Set for a tile that lane code indexes: it lives in this buffer, row-major and unpadded.
    pub home: Option<Shared>,
}

#[derive(Clone, Debug)]
pub struct SharedInfo {
    pub name: String,
    pub bytes: u32,
    pub alignment: u32,
    /// Where the buffer starts in the block's shared memory, which is aligned to 1024. A pass sets it.
    pub offset: u32,
    pub span: Span,
}

/// Where a name of the source is held, so that a trace can show it. No pass keeps a value alive for this.
#[derive(Clone, Debug)]
pub struct Variable {
    pub(crate) name: String,
    /// Its declaration. Code that is inlined or unrolled gives several variables with one span.
    pub(crate) span: Span,
    /// One for each item of a vector. A tile has one until it is lowered, and then one for each register.
    pub(crate) holders: Vec<Holder>,
    pub(crate) layout: Option<Layout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Holder {
    Value(Value),
    Local(Local),
}

/// A read-only tensor in global memory, which is part of the kernel's code.
#[derive(Clone, Debug, PartialEq)]
pub struct Constant {
    pub element: Scalar,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// How a request wants its kernel compiled. None of it changes the values that the kernel computes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Switches {
    pub line_info: bool,
    pub no_pipelining: bool,
    pub no_barrier_elision: bool,
    pub no_shared_reuse: bool,
    /// It will be a stage of a fused kernel.
    pub stage: bool,
}

/// What a kernel's attributes ask for, beyond its [`Contract`].
#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub min_blocks: Option<u32>,
    pub max_registers: Option<u32>,
    /// If `dot` uses tensor cores, the type that they take `f32` operands in. They read an `f32` as TF32.
    pub tensor_cores: Option<Scalar>,
    /// Buffers of a pipelined loop: 1 is off, and `None` leaves the choice to the compiler.
    pub pipeline_depth: Option<u32>,
    /// Whether the kernel may have more than 48 KiB of shared memory.
    pub large_shared: bool,
}

#[derive(Clone, Debug)]
pub struct Kernel {
    /// The passes fill in `shared_bytes`, `dependent` and which tensors are written.
    pub contract: Contract,
    pub attributes: Attributes,
    pub body: Block,
    pub values: Arena<Value, ValueInfo>,
    pub locals: Arena<Local, LocalInfo>,
    pub shared: Arena<Shared, SharedInfo>,
    pub labels: Arena<Label, ()>,
    pub constants: Vec<Constant>,
    pub switches: Switches,
    pub tally: Tally,
    /// Empty without `line_info`.
    pub variables: Vec<Variable>,
    pub sources: Arc<Sources>,
    /// The kernel's name in its source.
    pub span: Span,
}

/// Visits every instruction of `block` and of the blocks inside it, parents first.
pub fn walk<'a>(block: &'a [Inst], visit: &mut impl FnMut(&'a Inst)) {
    for inst in block {
        visit(inst);
        inst.blocks.iter().for_each(|inner| walk(inner, visit));
    }
}
