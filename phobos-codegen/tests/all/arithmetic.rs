//! Every arithmetic op on every type that has it. These kernels are built as IR, because the product
//! of ops and types is too large to write out as source.

use phobos_ir::ir::Binary::*;
use phobos_ir::ir::Unary::*;
use phobos_ir::ir::{Access, Address, Base, Builder, Compare, Context, Kernel, Op, Value};
use phobos_ir::{Chip, Scalar, Scalar::*};
use serde_json::json;

use crate::cases::Case;

pub const THREADS: usize = 256;
const ROWS: usize = 64;
const TYPES: [Scalar; 13] = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64];

/// A kernel with an input and an output tensor of each type, and a column of those for each thread.
struct Probe<'k> {
    ir: Builder<'k>,
    rows: Vec<((usize, usize), String)>,
}

impl Probe<'_> {
    fn cell(&mut self, tensor: usize, row: usize, ty: Scalar) -> Address {
        let (start, thread) = (self.ir.address(Base::Tensor(tensor)), self.ir.context(Context::Thread));
        let index = self.ir.binary_int(Add, thread, (row * THREADS) as i64);
        let stride = self.ir.int(I32, ty.bytes().into());
        self.ir.advance(start, index, stride)
    }

    fn input(&mut self, ty: Scalar, row: usize) -> Value {
        if ty == F16x2 {
            let halves = [0, 4].map(|half| self.input(F16, row + half));
            return self.ir.emit(Op::Pack, &halves, ty);
        }
        let from = self.cell(position(ty), row, ty);
        self.ir.load(from, ty, 1, ty.bytes(), Access::Plain)[0]
    }

    fn inputs<const N: usize>(&mut self, ty: Scalar) -> [Value; N] {
        std::array::from_fn(|row| self.input(ty, row))
    }

    fn output(&mut self, label: &str, value: Value) {
        let ty = self.ir.ty(value).element;
        if ty == F16x2 {
            return self.ir.reinterpret(&[value], F16).into_iter().for_each(|half| self.output(label, half));
        }
        let tensor = TYPES.len() + position(ty);
        let row = self.rows.iter().filter(|((used, _), _)| *used == tensor).count();
        let to = self.cell(tensor, row, ty);
        self.ir.store(to, &[value], ty.bytes(), Access::Plain);
        self.rows.push(((tensor, row), label.to_owned()));
    }

    fn check(&mut self, op: Op, args: &[Value], ty: Scalar) {
        let label = format!("{op:?} of {}", self.ir.ty(args[0]));
        let value = self.ir.emit(op, args, ty);
        self.output(&label, value);
    }
}

fn position(ty: Scalar) -> usize {
    TYPES.iter().position(|&known| known == ty).unwrap()
}

fn case(name: &str, chip: Chip, tolerance: f64, extremes: bool, fill: impl FnOnce(&mut Probe)) -> Case {
    let dims = json!([{"fixed": ROWS}, {"fixed": THREADS}]);
    let tensors = |side: &'static str| {
        let kind = json!({"tensor": {"dims": dims, "written": side == "out"}});
        TYPES.map(|ty| json!({"name": format!("{side}_{ty}"), "element": ty, "kind": kind}))
    };
    let parameters = [tensors("in"), tensors("out")].concat();
    let contract = json!({
        "name": name, "chip": chip, "parameters": parameters, "extents": [], "threads": THREADS,
        "shared_bytes": 0, "dependent": false, "grid": [{"fixed": 1}, {"fixed": 1}, {"fixed": 1}],
    });
    let mut kernel = Kernel {
        contract: serde_json::from_value(contract).unwrap(),
        attributes: Default::default(),
        body: Default::default(),
        values: Default::default(),
        locals: Default::default(),
        shared: Default::default(),
        labels: Default::default(),
        constants: Vec::new(),
        switches: Default::default(),
        tally: Default::default(),
        variables: Vec::new(),
        sources: Default::default(),
        span: Default::default(),
    };
    let mut probe = Probe { ir: Builder::new(&mut kernel), rows: Vec::new() };
    fill(&mut probe);
    let Probe { ir, rows } = probe;
    ir.finish();
    phobos_ir::passes::run(&mut kernel, chip).unwrap_or_else(|error| panic!("{name}: {}", error.message));
    Case { kernel, tolerance, extremes, rows }
}

/// The ops that must give the simulator's bits.
fn exact(probe: &mut Probe, ty: Scalar) {
    let [a, b, c] = probe.inputs(ty);
    let (unary, binary): (&[_], &[_]) = match ty {
        Bool => (&[Not], &[And, Or, Xor]),
        F16x2 => (&[Neg, Abs], &[Add, Sub, Mul]),
        F32 => (&[Neg, Abs, Floor, Ceil, Round, Sqrt], &[Add, Sub, Mul, Min, Max]),
        F16 | BF16 | F64 => (&[Neg, Abs], &[Add, Sub, Mul, Min, Max]),
        I32 | U32 => (&[Neg, Abs, Not, CountOnes, LeadingZeros], &[Add, Sub, Mul, Min, Max, And, Or, Xor]),
        _ => (&[Neg, Abs, Not], &[Add, Sub, Mul, Min, Max, And, Or, Xor]),
    };
    unary.iter().for_each(|&op| probe.check(Op::Unary(op), &[a], ty));
    binary.iter().for_each(|&op| probe.check(Op::Binary(op), &[a, b], ty));
    let condition = probe.input(Bool, 3);
    probe.check(Op::Select, &[condition, a, b], ty);
    if ty.is_float() {
        probe.check(Op::Fma, &[a, b, c], ty);
    }
    if ty.is_integer() {
        let shift = probe.ir.binary_int(And, b, (8 * ty.bytes() - 1).into());
        // Neither 0 nor -1.
        let even = probe.ir.binary_int(And, b, -2);
        let divisor = probe.ir.binary_int(Or, even, 2);
        let eight = probe.ir.int(ty, 8);
        for (op, by) in
            [(Shl, shift), (Shr, shift), (Div, divisor), (Rem, divisor), (Div, eight), (Rem, eight)]
        {
            probe.check(Op::Binary(op), &[a, by], ty);
        }
    }
    if ty != F16x2 {
        for op in [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le, Compare::Gt, Compare::Ge] {
            probe.check(Op::Compare(op), &[a, b], Bool);
        }
        // A wide integer reaches a 16-bit float by way of `f32` on some chips, and so rounds twice.
        let rounds_once = |to: &Scalar| !(ty.is_integer() && ty.bytes() >= 4 && *to == BF16);
        TYPES.into_iter().filter(rounds_once).for_each(|to| probe.check(Op::Convert, &[a], to));
    }
}

fn bits(probe: &mut Probe) {
    for (part, whole) in [
        (U8, U16),
        (I8, U32),
        (U8, U64),
        (I16, I32),
        (U16, U64),
        (F16, U32),
        (BF16, U32),
        (F16, U64),
        (F32, U64),
    ] {
        let count = (whole.bytes() / part.bytes()) as usize;
        let parts: Vec<_> = (0..count).map(|row| probe.input(part, row)).collect();
        probe.check(Op::Pack, &parts, whole);
        let joined = probe.input(whole, 0);
        for value in probe.ir.reinterpret(&[joined], part) {
            probe.output(&format!("Unpack of {whole}"), value);
        }
    }
    for (from, to) in [(I8, U8), (F16, I16), (BF16, U16), (F32, I32), (F64, U64), (F16x2, U32)] {
        let [value] = probe.inputs(from);
        probe.check(Op::Bitcast, &[value], to);
    }
    let ([a, b, c], [sum], [x, y]) = (probe.inputs(U32), probe.inputs(I32), probe.inputs(F32));
    probe.check(Op::Permute, &[a, b, c], U32);
    [0xea, 0x96, 0x1b].into_iter().for_each(|table| probe.check(Op::Logic3(table), &[a, b, c], U32));
    for signed in [[false, false], [false, true], [true, false], [true, true]] {
        probe.check(Op::Dot4(signed), &[a, b, sum], I32);
    }
    for narrow in [F16, BF16] {
        let pair = [x, y].map(|value| probe.ir.convert(value, narrow));
        probe.check(Op::Pack, &pair, U32);
    }
    for (rounding, to) in [(Round, I8), (Round, I32), (Floor, U8), (Ceil, I16)] {
        let rounded = probe.ir.emit(Op::Unary(rounding), &[x], F32);
        probe.check(Op::Convert, &[rounded], to);
    }
}

fn approximations(probe: &mut Probe) {
    let [x] = probe.inputs(F32);
    [Exp2, Log2, Rsqrt, Reciprocal, Sin, Cos]
        .into_iter()
        .for_each(|op| probe.check(Op::Unary(op), &[x], F32));
    for ty in [F32, F64] {
        let pair: [_; 2] = probe.inputs(ty);
        probe.check(Op::Binary(Div), &pair, ty);
    }
}

fn coarse_approximations(probe: &mut Probe) {
    let [x] = probe.inputs(F32);
    probe.check(Op::Unary(Tanh), &[x], F32);
    for ty in [F16, BF16] {
        let pair: [_; 2] = probe.inputs(ty);
        probe.check(Op::Binary(Div), &pair, ty);
    }
    for ty in [I32, U32, I64, U64] {
        let [wide] = probe.inputs(ty);
        probe.check(Op::Convert, &[wide], BF16);
    }
}

pub fn cases(chip: Chip) -> Vec<Case> {
    let of_type = |ty: Scalar| case(&format!("arithmetic_{ty}"), chip, 0.0, true, |probe| exact(probe, ty));
    let others = [
        case("bits", chip, 0.0, false, bits),
        // The PTX manual's bounds are near 2^-20 for these, and 2^-11 for `tanh`. A `bf16` has 8 bits.
        case("approximations", chip, 1e-5, false, approximations),
        case("coarse_approximations", chip, 1.0 / 128.0, false, coarse_approximations),
    ];
    TYPES.into_iter().chain([F16x2]).map(of_type).chain(others).collect()
}
