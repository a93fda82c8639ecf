//! Turns each arithmetic op into routines.
//!
//! Routines exist for 32- and 64-bit types. A narrower value is widened into a scratch register,
//! computed on as its carrier type, and narrowed again.

use super::lanes::*;
use super::program::{Requirement, Step};
use crate::ir::Scalar::{self, *};
use crate::ir::{Binary, Compare, Op, Unary};

/// The first registers of every warp: room for three wide arguments and a result.
pub(super) const SCRATCH_SLOTS: Slot = 8;
const SCRATCH_RESULT: Slot = 6;

/// A value, as the steps see it.
#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub slot: Slot,
    pub ty: Scalar,
    pub constant: Option<u64>,
}

impl Operand {
    pub fn scratch(ty: Scalar) -> Operand {
        Operand { slot: SCRATCH_RESULT, ty, constant: None }
    }
}

/// The registers that a value of this type takes.
pub(super) fn words(ty: Scalar) -> u32 {
    ty.bytes().div_ceil(4)
}

fn carrier(ty: Scalar) -> Scalar {
    match ty {
        I8 | I16 => I32,
        Bool | U8 | U16 => U32,
        F16 | BF16 => F32,
        _ => ty,
    }
}

/// Evaluates `$routine` with `$alias` naming the Rust type of `$ty`, if that is among those listed.
macro_rules! typed {
    ($ty:expr, $alias:ident in [$($name:ident $rust:ty),*], $routine:expr) => {
        match $ty {
            $($name => {
                type $alias = $rust;
                $routine
            })*
            _ => return None,
        }
    };
    ($ty:expr, $alias:ident in integers, $routine:expr) => {
        typed!($ty, $alias in [I32 i32, U32 u32, I64 i64, U64 u64], $routine)
    };
    ($ty:expr, $alias:ident in numbers, $routine:expr) => {
        typed!($ty, $alias in [I32 i32, U32 u32, I64 i64, U64 u64, F32 f32, F64 f64], $routine)
    };
}

pub(super) struct Arithmetic<'a>(pub &'a mut Vec<Step>);

impl Arithmetic<'_> {
    /// Appends the steps of `op`, or gives `None` if it does not take such operands.
    pub fn lower(&mut self, op: &Op, args: &[Operand], results: &[Operand]) -> Option<()> {
        let to = *results.first()?;
        match (op, args) {
            (&Op::Unary(op), &[a]) if a.ty == F16x2 => {
                let routine = match op {
                    Unary::Neg => lanewise!(|a: u32| a ^ 0x8000_8000),
                    Unary::Abs => lanewise!(|a: u32| a & 0x7fff_7fff),
                    _ => return None,
                };
                self.emit(routine, &[to.slot, a.slot]);
            }
            (&Op::Unary(op), &[a]) => self.carried(unary(op, carrier(a.ty))?, args, to),
            (&Op::Binary(op), &[a, b]) => self.binary(op, a, b, to)?,
            (Op::Fma, &[_, _, _]) => self.carried(fma(to.ty)?, args, to),
            (&Op::Compare(op), &[a, b]) => {
                let (a, b) = if matches!(op, Compare::Gt | Compare::Ge) { (b, a) } else { (a, b) };
                let slots = [to.slot, self.widen(a, 0), self.widen(b, 1)];
                self.emit(compare(op, carrier(a.ty))?, &slots);
            }
            (Op::Select, &[condition, yes, no]) => {
                for word in 0..words(to.ty) {
                    let routine = lanewise!(|pick: bool, yes: u32, no: u32| if pick { yes } else { no });
                    self.emit(routine, &[to.slot + word, condition.slot, yes.slot + word, no.slot + word]);
                }
            }
            (Op::Convert, &[a]) => self.convert(a, to)?,
            (Op::Bitcast | Op::Opaque, &[a]) => self.copy(a, to),
            (Op::Pack, parts) => {
                for (part, bit) in parts.iter().zip((0..).step_by(8 * parts.first()?.ty.bytes() as usize)) {
                    let word = to.slot + bit / 32;
                    if bit % 32 == 0 {
                        self.copy(*part, Operand { slot: word, ..*part });
                    } else {
                        let insert = lanewise!(|low: u32, part: u32; bit| low | part.wrapping_shl(bit));
                        self.emit(insert, &[word, word, part.slot, bit % 32]);
                    }
                }
            }
            (Op::Unpack, &[whole]) => {
                for (part, bit) in results.iter().zip((0..).step_by(8 * to.ty.bytes() as usize)) {
                    self.extract(whole.slot + bit / 32, bit % 32, *part);
                }
            }
            (Op::Permute, &[a, b, Operand { constant: Some(selector), .. }]) => {
                let routine = lanewise!(|a: u32, b: u32; selector| permute(a, b, selector));
                self.emit(routine, &[to.slot, a.slot, b.slot, selector as u32]);
            }
            (Op::Permute, &[_, _, _]) => {
                self.carried(lanewise!(|a: u32, b: u32, selector: u32| permute(a, b, selector)), args, to);
            }
            (&Op::Logic3(table), &[a, b, c]) => {
                let routine = lanewise!(|a: u32, b: u32, c: u32; table| logic3(a, b, c, table));
                self.emit(routine, &[to.slot, a.slot, b.slot, c.slot, table.into()]);
            }
            (Op::Dot4(signed), &[_, _, _]) => {
                let routine = match signed {
                    [true, true] => lanewise!(|a: u32, b: u32, c: i32| dot4(a, b, c, [true, true])),
                    [true, false] => lanewise!(|a: u32, b: u32, c: i32| dot4(a, b, c, [true, false])),
                    [false, true] => lanewise!(|a: u32, b: u32, c: i32| dot4(a, b, c, [false, true])),
                    [false, false] => lanewise!(|a: u32, b: u32, c: i32| dot4(a, b, c, [false, false])),
                };
                self.carried(routine, args, to);
            }
            _ => return None,
        }
        Some(())
    }

    pub fn copy(&mut self, from: Operand, to: Operand) {
        for word in 0..words(to.ty) {
            self.0.push(Step::Copy { to: to.slot + word, from: from.slot + word });
        }
    }

    fn emit(&mut self, routine: Routine, given: &[u32]) {
        let mut operands = Operands::default();
        operands[..given.len()].copy_from_slice(given);
        self.0.push(Step::Compute(routine, operands));
    }

    fn extract(&mut self, from: Slot, bit: u32, to: Operand) {
        let routine = lanewise!(|a: u32; bit, mask| a.wrapping_shr(bit) & mask);
        self.emit(routine, &[to.slot, from, bit, to.ty.mask() as u32]);
    }

    /// Where the op's argument of this index is held as its carrier type.
    fn widen(&mut self, value: Operand, index: u32) -> Slot {
        let routine: Routine = match value.ty {
            I8 => lanewise!(|a: u32| i32::from(a as i8)),
            I16 => lanewise!(|a: u32| i32::from(a as i16)),
            BF16 => lanewise!(|a: u32| a << 16),
            F16 => |file, &[to, a, ..]| f32::write(file, to, widen_f16(&file[a as usize], 0)),
            _ => return value.slot,
        };
        self.emit(routine, &[2 * index, value.slot]);
        2 * index
    }

    /// Gives `to` the value that `from` holds as `to`'s carrier type.
    fn narrow(&mut self, from: Slot, to: Operand) {
        let routine: Routine = match to.ty {
            Bool | I8 | U8 | I16 | U16 => return self.extract(from, 0, to),
            BF16 => lanewise!(|a: f32| narrow_bf16(a)),
            F16 => |file, &[to, a, ..]| file[to as usize] = narrow_f16(&f32::read(file, a)),
            _ if from == to.slot => return,
            _ => return self.copy(Operand { slot: from, ..to }, to),
        };
        self.emit(routine, &[to.slot, from]);
    }

    /// Runs a routine of the carrier types.
    fn carried(&mut self, routine: Routine, args: &[Operand], to: Operand) {
        let mut slots = vec![to.slot];
        slots.extend(args.iter().zip(0..).map(|(&arg, index)| self.widen(arg, index)));
        self.emit(routine, &slots);
        self.narrow(to.slot, to);
    }

    fn binary(&mut self, op: Binary, a: Operand, b: Operand, to: Operand) -> Option<()> {
        let requirement = match op {
            Binary::Div | Binary::Rem if a.ty.is_integer() => Some(Requirement::Divisor),
            Binary::Shl | Binary::Shr => Some(Requirement::Shift { width: 8 * a.ty.bytes() as u8 }),
            _ => None,
        };
        if let Some(requirement) = requirement {
            match b.constant.filter(|&bits| requirement.admits(bits)) {
                None => self.0.push(Step::Require { requirement, value: b.slot, ty: b.ty }),
                Some(bits) => {
                    if let Some((routine, shift)) = as_shift(op, carrier(a.ty), b.ty.integer(bits)) {
                        let operands = [to.slot, self.widen(a, 0), shift];
                        self.emit(routine, &operands);
                        self.narrow(to.slot, to);
                        return Some(());
                    }
                }
            }
        }
        self.carried(binary(op, carrier(a.ty))?, &[a, b], to);
        Some(())
    }

    fn convert(&mut self, value: Operand, to: Operand) -> Option<()> {
        let (mut slot, from) = (self.widen(value, 0), carrier(value.ty));
        if to.ty == Bool {
            self.emit(typed!(from, T in numbers, lanewise!(|a: T| a != T::default())), &[to.slot, slot]);
            return Some(());
        }
        if matches!(to.ty, F16 | BF16) && from != F32 && value.ty.bytes() > 2 {
            self.emit(cast(from, F64)?, &[0, slot]);
            self.emit(lanewise!(|a: f64| round_to_odd(a)), &[0, 0]);
            slot = 0;
        } else if from.is_float() && to.ty.is_integer() && to.ty.bytes() < 4 {
            let (least, most) = to.ty.limits();
            self.emit(cast(from, I32)?, &[0, slot]);
            let clamp = lanewise!(|a: i32; least, most| a.max(least as i32).min(most as i32));
            self.emit(clamp, &[0, 0, least as u32, most as u32]);
            slot = 0;
        } else if from != carrier(to.ty) {
            self.emit(cast(from, carrier(to.ty))?, &[to.slot, slot]);
            slot = to.slot;
        }
        self.narrow(slot, to);
        Some(())
    }
}

fn cast(from: Scalar, to: Scalar) -> Option<Routine> {
    Some(typed!(from, T in numbers, typed!(to, U in numbers, lanewise!(|a: T| a as U))))
}

/// The chip's approximations take denormals for zero, going in and coming out.
fn flushing(function: fn(f32) -> f32, value: f32) -> f32 {
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    flush(function(flush(value)))
}

fn unary(op: Unary, ty: Scalar) -> Option<Routine> {
    use Unary::*;
    Some(match (op, ty) {
        (Neg, F32 | F64) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| -a)),
        (Abs, F32 | F64) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| a.abs())),
        (Neg, _) => typed!(ty, T in integers, lanewise!(|a: T| a.wrapping_neg())),
        (Abs, U32 | U64) => cast(ty, ty)?,
        (Abs, _) => typed!(ty, T in [I32 i32, I64 i64], lanewise!(|a: T| a.wrapping_abs())),
        (Not, _) => typed!(ty, T in integers, lanewise!(|a: T| !a)),
        (CountOnes, I32 | U32) => lanewise!(|a: u32| a.count_ones()),
        (LeadingZeros, I32 | U32) => lanewise!(|a: u32| a.leading_zeros()),
        (Floor, _) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| a.floor())),
        (Ceil, _) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| a.ceil())),
        (Round, _) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| a.round_ties_even())),
        (Sqrt, _) => typed!(ty, T in [F32 f32, F64 f64], lanewise!(|a: T| a.sqrt())),
        (Exp2, F32) => lanewise!(|a: f32| flushing(f32::exp2, a)),
        (Log2, F32) => lanewise!(|a: f32| flushing(f32::log2, a)),
        (Rsqrt, F32) => lanewise!(|a: f32| flushing(|a| a.sqrt().recip(), a)),
        (Reciprocal, F32) => lanewise!(|a: f32| flushing(f32::recip, a)),
        (Sin, F32) => lanewise!(|a: f32| flushing(f32::sin, a)),
        (Cos, F32) => lanewise!(|a: f32| flushing(f32::cos, a)),
        (Tanh, F32) => lanewise!(|a: f32| a.tanh()),
        _ => return None,
    })
}

fn binary(op: Binary, ty: Scalar) -> Option<Routine> {
    use Binary::*;
    Some(match (op, ty) {
        (Add, F16x2) => |file, operands| on_pairs(file, operands, 2, |a, b, _| a + b),
        (Sub, F16x2) => |file, operands| on_pairs(file, operands, 2, |a, b, _| a - b),
        (Mul, F16x2) => |file, operands| on_pairs(file, operands, 2, |a, b, _| a * b),
        (Min, _) => typed!(ty, T in numbers, lanewise!(|a: T, b: T| a.min(b))),
        (Max, _) => typed!(ty, T in numbers, lanewise!(|a: T, b: T| a.max(b))),
        (_, F32 | F64) => typed!(ty, T in [F32 f32, F64 f64], match op {
            Add => lanewise!(|a: T, b: T| a + b),
            Sub => lanewise!(|a: T, b: T| a - b),
            Mul => lanewise!(|a: T, b: T| a * b),
            Div => lanewise!(|a: T, b: T| a / b),
            _ => return None,
        }),
        _ => typed!(ty, T in integers, match op {
            Add => lanewise!(|a: T, b: T| a.wrapping_add(b)),
            Sub => lanewise!(|a: T, b: T| a.wrapping_sub(b)),
            Mul => lanewise!(|a: T, b: T| a.wrapping_mul(b)),
            Div => lanewise!(|a: T, b: T| a.checked_div(b).unwrap_or(a)),
            Rem => lanewise!(|a: T, b: T| a.checked_rem(b).unwrap_or(0)),
            And => lanewise!(|a: T, b: T| a & b),
            Or => lanewise!(|a: T, b: T| a | b),
            Xor => lanewise!(|a: T, b: T| a ^ b),
            Shl => lanewise!(|a: T, by: u32| a.wrapping_shl(by)),
            Shr => lanewise!(|a: T, by: u32| a.wrapping_shr(by)),
            Min | Max => return None,
        }),
    })
}

/// A shift by a constant or a division by a power of two, in the form that vectorises, with its immediate.
fn as_shift(op: Binary, ty: Scalar, constant: i128) -> Option<(Routine, u32)> {
    let shift = match op {
        Binary::Shl | Binary::Shr => constant as u32,
        _ if constant > 0 && constant.count_ones() == 1 => constant.trailing_zeros(),
        _ => return None,
    };
    #[inline(always)]
    fn quotient(a: i32, by: u32) -> i32 {
        a.wrapping_add((a >> 31) & !(-1i32).wrapping_shl(by)).wrapping_shr(by)
    }
    let routine = match (op, ty) {
        (Binary::Shl, _) => typed!(ty, T in integers, lanewise!(|a: T; by| a.wrapping_shl(by))),
        (Binary::Shr, _) | (Binary::Div, U32 | U64) => {
            typed!(ty, T in integers, lanewise!(|a: T; by| a.wrapping_shr(by)))
        }
        (Binary::Rem, U32) => lanewise!(|a: u32; by| a & !u32::MAX.wrapping_shl(by)),
        (Binary::Div, I32) => lanewise!(|a: i32; by| quotient(a, by)),
        (Binary::Rem, I32) => lanewise!(|a: i32; by| a.wrapping_sub(quotient(a, by).wrapping_shl(by))),
        _ => return None,
    };
    Some((routine, shift))
}

fn fma(ty: Scalar) -> Option<Routine> {
    Some(match ty {
        F16 => lanewise!(|a: f32, b: f32, c: f32| fma_of_f16(a, b, c)),
        F16x2 => |file, operands| on_pairs(file, operands, 3, fma_of_f16),
        BF16 => lanewise!(|a: f32, b: f32, c: f32| fma_of_bf16(a, b, c)),
        F32 => fma_f32,
        F64 => lanewise!(|a: f64, b: f64, c: f64| a.mul_add(b, c)),
        _ => return None,
    })
}

/// `Gt` and `Ge` expect their operands swapped.
fn compare(op: Compare, ty: Scalar) -> Option<Routine> {
    Some(typed!(ty, T in numbers, match op {
        Compare::Eq => lanewise!(|a: T, b: T| a == b),
        Compare::Ne => lanewise!(|a: T, b: T| a != b),
        Compare::Lt | Compare::Gt => lanewise!(|a: T, b: T| a < b),
        Compare::Le | Compare::Ge => lanewise!(|a: T, b: T| a <= b),
    }))
}
