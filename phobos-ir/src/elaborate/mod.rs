//! Checks a kernel's types and builds its tile IR, in one walk over the syntax tree.
//!
//! The walk is an interpreter. Whatever is known at compile time (numbers, types, functions, modules)
//! is computed on the spot; anything else emits IR and stands for the resulting value. Functions are
//! inlined, a branch on a constant is taken, and vectors and records dissolve into scalars. Generic code
//! is therefore checked for each use, and a branch that is not taken may name what the chip lacks.

mod arithmetic;
mod bounds;
mod builtins;
mod calls;
mod choices;
mod control;
mod debugging;
mod expressions;
mod hopper;
mod intrinsics;
mod names;
mod overwrites;
mod ranks;
mod signature;
mod statements;
mod tables;
mod tiles;
mod types;
mod value;
mod variables;
mod views;

use std::collections::{HashMap, HashSet};

pub(crate) use self::choices::Configuration;
use self::value::Val;
use crate::ir::{self, Builder};
use crate::passes::size::MAX_VALUES;
use crate::program::Program;
use crate::syntax::ast;
use crate::{Chip, Contract, Diagnostic, Span};

type Result<T> = std::result::Result<T, Diagnostic>;

/// Limits that stop a runaway unroll or recursion, far above what a real kernel needs.
const MAX_STEPS: usize = 2_000_000;
const MAX_DEPTH: usize = 2048;
const MAX_VECTOR: usize = 65_536;

pub(crate) fn kernel(program: &Program, source: &ast::Kernel, chip: Chip) -> Result<ir::Kernel> {
    let (kernel, ()) = elaborate(program, source, chip, |elaborator| {
        let scope = elaborator.signature(source)?;
        elaborator.block(&source.body, scope).map(drop)
    })?;
    tables::refuse_writes(&kernel)?;
    Ok(kernel)
}

pub(crate) fn configurations(
    program: &Program,
    source: &ast::Kernel,
    chip: Chip,
) -> Result<Vec<Configuration>> {
    Ok(elaborate(program, source, chip, |elaborator| elaborator.configurations(source))?.1)
}

fn elaborate<'p, T>(
    program: &'p Program,
    source: &'p ast::Kernel,
    chip: Chip,
    work: impl FnOnce(&mut Elaborator<'p, '_>) -> Result<T>,
) -> Result<(ir::Kernel, T)> {
    let mut kernel = ir::Kernel {
        contract: Contract {
            name: source.name.text.clone(),
            chip,
            parameters: Vec::new(),
            extents: Vec::new(),
            tensor_maps: Vec::new(),
            threads: 0,
            shared_bytes: 0,
            dependent: false,
            cooperative: false,
            persistent: false,
            grid_barrier: false,
            grid: None,
        },
        attributes: ir::Attributes::default(),
        body: Vec::new(),
        values: ir::Arena::default(),
        locals: ir::Arena::default(),
        shared: ir::Arena::default(),
        labels: ir::Arena::default(),
        constants: Vec::new(),
        switches: program.switches,
        tally: ir::Tally::default(),
        variables: Vec::new(),
        sources: program.sources.clone(),
        span: source.name.span,
    };
    let mut elaborator = Elaborator {
        program,
        ir: Builder::new(&mut kernel),
        globals: HashMap::new(),
        tabulated: HashMap::new(),
        variables: variables::Variables::default(),
        accesses: overwrites::Accesses::default(),
        ranks: ranks::Ranks::default(),
        unsigned_sums: HashSet::new(),
        frame: control::Frame::default(),
        steps: 0,
        depth: 0,
    };
    let result = work(&mut elaborator)?;
    log::debug!("checked kernel `{}` in {} of {MAX_STEPS} steps", source.name.text, elaborator.steps);
    elaborator.ir.finish();
    Ok((kernel, result))
}

struct Elaborator<'p, 'k> {
    program: &'p Program,
    ir: Builder<'k>,
    /// Constants by module and item. `None` marks one that is being computed.
    globals: HashMap<(usize, usize), Option<Val<'p>>>,
    /// The vectors that have become constants in memory, by address. Each is held so that this stays its own.
    tabulated: HashMap<*const Val<'p>, (Val<'p>, usize)>,
    variables: variables::Variables,
    accesses: overwrites::Accesses,
    ranks: ranks::Ranks,
    /// The `i32` sums of `u8` or `u16`, which may become unsigned with no cast.
    unsigned_sums: HashSet<ir::Value>,
    frame: control::Frame<'p>,
    steps: usize,
    depth: usize,
}

impl Elaborator<'_, '_> {
    /// An error at the construct being elaborated.
    fn fail<T>(&self, message: impl Into<String>) -> Result<T> {
        Err(Diagnostic::new(self.ir.span, message))
    }

    fn spend(&mut self, steps: usize) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS || self.ir.kernel.values.len() > MAX_VALUES {
            return self.fail(format!(
                "the kernel is too large once unrolled and inlined: the limits are {MAX_VALUES} values and \
                 {MAX_STEPS} compile-time steps"
            ));
        }
        Ok(())
    }

    fn is_standard(&self, span: Span) -> bool {
        self.program.modules[span.file as usize].standard
    }

    /// Does `work` one level deeper, with `span` as the place of its errors and instructions. Those of the
    /// standard library are placed at the call.
    fn at<T>(&mut self, span: Span, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = self.ir.span;
        if !self.is_standard(span) {
            self.ir.span = span;
        }
        self.spend(1)?;
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return self.fail(format!("calls and expressions nest more than {MAX_DEPTH} deep here"));
        }
        let result = work(self);
        self.depth -= 1;
        self.ir.span = outer;
        result
    }

    /// Does `work` for each part of a vector or record.
    fn each<A, B>(
        &mut self,
        parts: impl IntoIterator<Item = A>,
        mut work: impl FnMut(&mut Self, A) -> Result<B>,
    ) -> Result<Vec<B>> {
        parts.into_iter().map(|part| self.at(self.ir.span, |this| work(this, part))).collect()
    }
}
