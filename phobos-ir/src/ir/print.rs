//! The IR as text, for people and for snapshots. Nothing reads it back.
//!
//! Constants appear where they are used, and the other values are numbered in order of appearance,
//! so the text depends on what a kernel does and not on how it was built.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Display, Formatter, Write};

use super::*;
use crate::{Dim, ParameterKind};

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.print(f).map(drop)
    }
}

/// What a printed line came from: its place in the source, and the instruction if the line starts one.
pub(crate) type Origin<'k> = (Span, Option<&'k Inst>);

impl Kernel {
    /// Writes the text, and gives the origin of each of its lines.
    pub(crate) fn print(&self, f: &mut dyn Write) -> Result<Vec<Origin<'_>>, fmt::Error> {
        let contract = &self.contract;
        let size = |dim: &Dim| match *dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Extent(index) => contract.extents[index].name.clone(),
        };
        let parameters = contract.parameters.iter().map(|parameter| match &parameter.kind {
            ParameterKind::Scalar => format!("{}: {}", parameter.name, parameter.element),
            ParameterKind::Tensor { dims, row_stride, .. } => {
                let stride =
                    row_stride.as_ref().map_or(String::new(), |dim| format!(" stride {}", size(dim)));
                format!(
                    "{}: tensor<{}>[{}]{stride}",
                    parameter.name,
                    parameter.element,
                    list(dims.iter().map(size))
                )
            }
            ParameterKind::Table { dims, .. } => {
                format!("{}: table<{}>[{}]", parameter.name, parameter.element, list(dims.iter().map(size)))
            }
        });
        let (name, parameters) = (&contract.name, list(parameters));
        writeln!(f, "kernel {name}({parameters}) on {}, {} threads {{", contract.chip, contract.threads)?;

        let mut printer = Printer { kernel: self, numbers: HashMap::new(), origins: vec![(self.span, None)] };
        let mut used = BTreeSet::new();
        walk(&self.body, &mut |inst| used.extend(inst.op.buffers()));
        for buffer in used {
            let SharedInfo { bytes, offset, span, .. } = self.shared[buffer];
            printer.origins.push((span, None));
            writeln!(f, "  shared {}: {bytes} bytes at {offset}", printer.base(Base::Shared(buffer)))?;
        }
        printer.block(f, &self.body, 1)?;
        printer.origins.push((self.span, None));
        writeln!(f, "}}").map(|()| printer.origins)
    }
}

struct Printer<'k> {
    kernel: &'k Kernel,
    numbers: HashMap<Value, usize>,
    origins: Vec<Origin<'k>>,
}

impl<'k> Printer<'k> {
    fn block(&mut self, f: &mut dyn Write, block: &'k [Inst], depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for inst in block.iter().filter(|inst| !matches!(inst.op, Op::Const(_))) {
            self.origins.push((inst.span, Some(inst)));
            f.write_str(&indent)?;
            if let Some(&first) = inst.results.first() {
                let results = list(inst.results.iter().map(|&result| self.value(result)));
                write!(f, "{results}: {} = ", self.kernel.values[first].ty)?;
            }
            f.write_str(&self.op(&inst.op))?;
            if !inst.args.is_empty() {
                write!(f, " {}", list(inst.args.iter().map(|&arg| self.value(arg))))?;
            }
            for (index, inner) in inst.blocks.iter().enumerate() {
                if index == 0 || !inner.is_empty() {
                    f.write_str(if index == 0 { " {\n" } else { " else {\n" })?;
                    self.block(f, inner, depth + 1)?;
                    self.origins.push((inst.span, None));
                    write!(f, "{indent}}}")?;
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }

    fn value(&mut self, value: Value) -> String {
        let ValueInfo { ty: Type { element, .. }, constant, .. } = self.kernel.values[value];
        let next = self.numbers.len();
        match (constant, element) {
            (None, _) => format!("v{}", self.numbers.entry(value).or_insert(next)),
            (Some(bits), Scalar::Bool) => (bits != 0).to_string(),
            (Some(bits), Scalar::F16x2) => format!("{bits:#010x}"),
            (Some(bits), Scalar::F64) => format!("{:?}", element.float(bits)),
            (Some(bits), _) if element.is_float() => format!("{:?}", element.float(bits) as f32),
            (Some(bits), _) => element.integer(bits).to_string(),
        }
    }

    fn local(&self, local: Local) -> String {
        format!("{}.{}", self.kernel.locals[local].name, local.index())
    }

    fn base(&self, base: Base) -> String {
        match base {
            Base::Tensor(index) => self.kernel.contract.tensor_name(index).to_owned(),
            Base::Entry(index) => format!("*{}", self.kernel.contract.parameters[index].name),
            Base::Anywhere => "*".to_owned(),
            Base::Constant(index) => format!("constant{index}"),
            Base::Shared(buffer) => format!("@{}.{}", self.kernel.shared[buffer].name, buffer.index()),
        }
    }

    /// An op's name in snake case, with its settings in angle brackets.
    fn op(&self, op: &Op) -> String {
        let places = op.places().map(|Place { base, displacement }| match displacement {
            0 => self.base(base),
            _ => format!("{}{displacement:+}", self.base(base)),
        });
        let mut settings: Vec<String> = places.collect();
        let flag = |on: bool, name: &str| on.then(|| name.to_owned());
        match op {
            Op::Unary(inner) => return snake_case(inner),
            Op::Binary(inner) => return snake_case(inner),
            Op::Compare(inner) => return snake_case(inner),
            Op::Parameter(index) => settings.push(self.kernel.contract.parameters[*index].name.clone()),
            Op::Extent(index) => settings.push(self.kernel.contract.extents[*index].name.clone()),
            Op::Context(what) => settings.push(snake_case(what)),
            Op::Logic3(table) => settings.push(format!("{table:#04x}")),
            Op::Dot4(signed) => settings.extend(signed.map(|is| if is { "i8" } else { "u8" }.to_owned())),
            Op::Get(local) | Op::Set(local) => settings.push(self.local(*local)),
            Op::Load(_, access) | Op::Store(_, access) if *access != Access::Plain => {
                settings.push(snake_case(access))
            }
            Op::Atomic(_, kind, order) => settings.extend([snake_case(kind), snake_case(order)]),
            Op::Shuffle(kind) => settings.push(snake_case(kind)),
            Op::Barrier { id, threads } => settings.extend([id.to_string(), format!("{threads} threads")]),
            Op::CopyAsync { bytes, .. } => settings.push(format!("{bytes} bytes")),
            Op::CopyWait(pending) | Op::WgmmaWait { pending, .. } => settings.push(pending.to_string()),
            Op::CopyBulk { evict_first, .. } => settings.extend(flag(*evict_first, "evict_first")),
            Op::LoadMatrix { transposed, .. } | Op::Dot { transposed } => {
                settings.extend(flag(*transposed, "transposed"))
            }
            Op::StoreMatrix { transposed, .. } => settings.extend(flag(*transposed, "transposed")),
            Op::LoadBox { from: map, .. } | Op::StoreBox { to: map, .. } => {
                let map = &self.kernel.contract.tensor_maps[map.index];
                settings.push(format!("{}{:?}", self.base(Base::Tensor(map.tensor)), map.lengths));
                settings.extend(flag(map.swizzled, "swizzled"));
            }
            Op::StoreBoxWait(pending) => settings.push(pending.to_string()),
            Op::Mma(element) => settings.push(element.to_string()),
            Op::Wgmma { element, a, b, alone, .. } => {
                settings.push(element.to_string());
                settings.extend(a.iter().chain([b]).map(|matrix| match matrix.major {
                    Major::K => format!("k-major {}", matrix.row_bytes),
                    Major::Mn { panel_bytes } => format!("mn-major {} by {panel_bytes}", matrix.row_bytes),
                }));
                settings.extend(flag(*alone, "alone"));
            }
            Op::SetRegisters { count, increase } => {
                settings.push(format!("{} to {count}", if *increase { "up" } else { "down" }))
            }
            Op::Scope(label) | Op::Loop(label) | Op::Break(label) | Op::Continue(label) => {
                settings.push(format!("{label:?}"))
            }
            Op::For { label, unroll } => {
                settings.push(format!("{label:?}"));
                settings.extend(unroll.map(|times| format!("unroll {times}")));
            }
            Op::TileLoad(view) | Op::TileStore(view) => {
                settings.extend(flag(view.masked[0], "masked rows"));
                settings.extend(flag(view.masked[1], "masked columns"));
            }
            Op::Touch(uses) => settings
                .extend(uses.iter().map(|it| format!("{} {}", snake_case(&it.usage), self.base(it.base)))),
            Op::Print(texts) => settings.push(format!("{:?}", texts.join("{}"))),
            Op::Fail(message) => settings.push(format!("{message:?}")),
            Op::Iota(axis) => settings.push(format!("axis {axis}")),
            Op::Reduce(how, axis) => settings.extend([snake_case(how), format!("axis {axis}")]),
            _ => {}
        }
        settings.extend(op.accumulators().iter().map(|&local| self.local(local)));
        let name = op.name();
        if settings.is_empty() { name } else { format!("{name}<{}>", settings.join(", ")) }
    }
}

impl Op {
    /// The name under which the op is printed.
    pub fn name(&self) -> String {
        snake_case(self).chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn snake_case(item: &impl fmt::Debug) -> String {
    let mut text = String::new();
    for letter in format!("{item:?}").chars() {
        if letter.is_uppercase() && text.ends_with(char::is_alphanumeric) {
            text.push('_');
        }
        text.push(letter.to_ascii_lowercase());
    }
    text
}
