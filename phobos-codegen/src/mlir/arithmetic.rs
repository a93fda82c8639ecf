//! Arithmetic that LLVM understands, and so may fold and rearrange.

use phobos_ir::Scalar;
use phobos_ir::ir::{Binary, Compare, Inst, Op, Unary};

use super::Emitter;
use super::writer::{Register, bits_of, type_of};

/// Lets a multiply fuse with an add.
const CONTRACT: &str = " {fastmathFlags = #llvm.fastmath<contract>}";

impl Emitter<'_> {
    pub(super) fn arithmetic(&mut self, inst: &Inst, args: &[Register]) -> Option<Vec<Register>> {
        let result = self.kernel.values[*inst.results.first()?].ty;
        if result.shape.is_some() {
            return None;
        }
        let to = result.element;
        let from = inst.args.first().map_or(to, |&arg| self.scalar(arg));
        Some(vec![match (&inst.op, args) {
            (&Op::Const(bits), []) => {
                let bits = self.out.integer(bits_of(to), bits);
                self.out.decode(bits, to)
            }
            (&Op::Unary(op), &[x]) => self.unary(op, from, x)?,
            (&Op::Binary(op), &[a, b]) if from.is_float() => self.float_binary(op, from, a, b)?,
            (&Op::Binary(op), &[a, b]) => self.integer_binary(op, from, a, b),
            (Op::Fma, _) => self.out.intrinsic("fma", args, type_of(to)),
            (&Op::Compare(op), &[a, b]) => self.compare(op, from, a, b),
            (Op::Select, &[condition, a, b]) => {
                self.out.define(a.ty, format_args!("llvm.select {condition}, {a}, {b} : i1, {}", a.ty))
            }
            (Op::Convert, &[x]) => self.convert(x, from, to),
            (Op::Bitcast, &[x]) => {
                let bits = self.out.encode(x, from);
                self.out.decode(bits, to)
            }
            (Op::Pack, _) => self.pack(args, from, to),
            (Op::Unpack, &[x]) => return Some(self.unpack(x, from, to)),
            _ => return None,
        }])
    }

    fn unary(&mut self, op: Unary, ty: Scalar, x: Register) -> Option<Register> {
        let intrinsic = match op {
            Unary::Neg if ty.is_float() => {
                return Some(self.out.define(x.ty, format_args!("llvm.fneg {x} : {}", x.ty)));
            }
            Unary::Neg => {
                let zero = self.out.integer(x.ty, 0);
                return Some(self.out.binary("sub", zero, x));
            }
            Unary::Not => return Some(self.out.immediate("xor", x, -1)),
            Unary::Abs if ty.is_float() => "fabs",
            Unary::Abs if !ty.is_signed() => return Some(x),
            Unary::Abs | Unary::LeadingZeros => {
                // The flag would leave the result undefined for the least integer, or for zero.
                let flag = self.out.integer("i1", 0);
                return Some(self.out.intrinsic(
                    if op == Unary::Abs { "abs" } else { "ctlz" },
                    &[x, flag],
                    x.ty,
                ));
            }
            Unary::CountOnes => "ctpop",
            Unary::Floor => "floor",
            Unary::Ceil => "ceil",
            Unary::Round => "roundeven",
            Unary::Sqrt => "sqrt",
            _ => return None,
        };
        Some(self.out.intrinsic(intrinsic, &[x], x.ty))
    }

    fn float_binary(&mut self, op: Binary, ty: Scalar, a: Register, b: Register) -> Option<Register> {
        Some(match op {
            Binary::Add => self.out.flagged("fadd", a, b, CONTRACT),
            Binary::Sub => self.out.flagged("fsub", a, b, CONTRACT),
            Binary::Mul => self.out.flagged("fmul", a, b, CONTRACT),
            Binary::Div if ty == Scalar::F64 => self.out.binary("fdiv", a, b),
            Binary::Div => {
                let [a, b] = [a, b].map(|x| self.convert(x, ty, Scalar::F32));
                let quotient = self.divide(a, b);
                self.convert(quotient, Scalar::F32, ty)
            }
            Binary::Min => self.out.intrinsic("minnum", &[a, b], a.ty),
            Binary::Max => self.out.intrinsic("maxnum", &[a, b], a.ty),
            _ => return None,
        })
    }

    fn integer_binary(&mut self, op: Binary, ty: Scalar, a: Register, b: Register) -> Register {
        let by_sign = |signed, unsigned| if ty.is_signed() { signed } else { unsigned };
        let name = match op {
            Binary::Min => return self.out.intrinsic(by_sign("smin", "umin"), &[a, b], a.ty),
            Binary::Max => return self.out.intrinsic(by_sign("smax", "umax"), &[a, b], a.ty),
            Binary::Add => "add",
            Binary::Sub => "sub",
            Binary::Mul => "mul",
            Binary::Div => by_sign("sdiv", "udiv"),
            Binary::Rem => by_sign("srem", "urem"),
            Binary::And => "and",
            Binary::Or => "or",
            Binary::Xor => "xor",
            Binary::Shl => "shl",
            Binary::Shr => by_sign("ashr", "lshr"),
        };
        self.out.binary(name, a, b)
    }

    fn compare(&mut self, op: Compare, ty: Scalar, a: Register, b: Register) -> Register {
        let [float, signed, unsigned] = match op {
            Compare::Eq => ["oeq", "eq", "eq"],
            Compare::Ne => ["une", "ne", "ne"],
            Compare::Lt => ["olt", "slt", "ult"],
            Compare::Le => ["ole", "sle", "ule"],
            Compare::Gt => ["ogt", "sgt", "ugt"],
            Compare::Ge => ["oge", "sge", "uge"],
        };
        match ty {
            _ if ty.is_float() => self.out.compare("fcmp", float, a, b),
            _ => self.out.compare("icmp", if ty.is_signed() { signed } else { unsigned }, a, b),
        }
    }

    /// LLVM emulates the `bf16` conversions on a chip that has none.
    fn convert(&mut self, x: Register, from: Scalar, to: Scalar) -> Register {
        let op = match (from.is_float(), to.is_float()) {
            _ if from == to => return x,
            _ if to == Scalar::Bool => {
                let zero = self.out.define(x.ty, format_args!("llvm.mlir.zero : {}", x.ty));
                return self.compare(Compare::Ne, from, x, zero);
            }
            (true, true) if from.bytes() == to.bytes() => {
                let wide = self.convert(x, from, Scalar::F32);
                return self.convert(wide, Scalar::F32, to);
            }
            (true, true) if from.bytes() < to.bytes() => "fpext",
            (true, true) => "fptrunc",
            (true, false) => {
                let wide = self.convert(x, from, if from.bytes() < 4 { Scalar::F32 } else { from });
                return self.out.intrinsic(
                    if to.is_signed() { "fptosi.sat" } else { "fptoui.sat" },
                    &[wide],
                    type_of(to),
                );
            }
            (false, true) if from.is_signed() => "sitofp",
            (false, true) => "uitofp",
            (false, false) if from.bytes() > to.bytes() => "trunc",
            (false, false) if from.is_signed() => "sext",
            (false, false) => "zext",
        };
        self.out.cast(op, x, type_of(to))
    }

    fn pack(&mut self, parts: &[Register], part: Scalar, whole: Scalar) -> Register {
        if is_paired(part) {
            let vector = self.vector(parts);
            return self
                .out
                .define(type_of(whole), format_args!("llvm.bitcast {vector} to {}", type_of(whole)));
        }
        let mut bits = self.out.integer(bits_of(whole), 0);
        for (index, &value) in (0..).zip(parts) {
            let narrow = self.out.encode(value, part);
            let wide = self.out.cast("zext", narrow, bits.ty);
            let placed = self.out.immediate("shl", wide, index * 8 * part.bytes());
            bits = self.out.binary("or", bits, placed);
        }
        self.out.decode(bits, whole)
    }

    fn unpack(&mut self, value: Register, whole: Scalar, part: Scalar) -> Vec<Register> {
        let count = whole.bytes() / part.bytes();
        if is_paired(part) {
            let bitcast = format!("llvm.bitcast {value} : {} to", value.ty);
            return self.elements(&bitcast, type_of(part), count as usize);
        }
        let bits = self.out.encode(value, whole);
        let field = |index| {
            let shifted = self.out.immediate("lshr", bits, index * 8 * part.bytes());
            let narrow = self.out.cast("trunc", shifted, bits_of(part));
            self.out.decode(narrow, part)
        };
        (0..count).map(field).collect()
    }

    /// Gathers scalars of one type, and returns the vector as `name : type`.
    pub(super) fn vector(&mut self, elements: &[Register]) -> String {
        let ty = format!("vector<{}x{}>", elements.len(), elements[0].ty);
        let mut vector = self.out.define("", format_args!("llvm.mlir.poison : {ty}"));
        for (index, element) in elements.iter().enumerate() {
            let index = self.out.integer("i32", index);
            vector = self
                .out
                .define("", format_args!("llvm.insertelement {element}, {vector}[{index} : i32] : {ty}"));
        }
        format!("{vector} : {ty}")
    }

    /// Writes `op`, which lacks only its result type, and splits the vector that it gives.
    pub(super) fn elements(&mut self, op: &str, element: &'static str, count: usize) -> Vec<Register> {
        let ty = format!("vector<{count}x{element}>");
        let vector = self.out.define("", format_args!("{op} {ty}"));
        let extract = |index| {
            let index = self.out.integer("i32", index);
            self.out.define(element, format_args!("llvm.extractelement {vector}[{index} : i32] : {ty}"))
        };
        (0..count).map(extract).collect()
    }
}

/// Whether the chip has instructions for pairs of this type, which LLVM picks only for vectors.
fn is_paired(part: Scalar) -> bool {
    matches!(part, Scalar::F16 | Scalar::BF16)
}
