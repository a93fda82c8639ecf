//! Evaluates operations whose arguments are known at compile time.

use super::{Binary, Compare, Op, Scalar, Unary};

/// The bits of `op`'s one result, or `None` if it is left for run time.
pub(super) fn evaluate(op: &Op, args: &[(Scalar, u64)], result: Scalar) -> Option<u64> {
    let bits = match (op, args) {
        (Op::Bitcast, &[(_, bits)]) => bits,
        (Op::Pack, parts) => parts.iter().rev().fold(0, |all, &(ty, bits)| all << (8 * ty.bytes()) | bits),
        (Op::Convert, &[(from, bits)]) => convert(from, bits, result),
        (Op::Unary(Unary::Not), &[(_, bits)]) => !bits,
        (Op::Unary(Unary::Neg), &[(ty, bits)]) if ty.is_integer() => bits.wrapping_neg(),
        (&Op::Binary(op), &[(ty, a), (_, b)]) if !ty.is_float() => {
            let in_range = !matches!(op, Binary::Shl | Binary::Shr) || b < u64::from(8 * ty.bytes());
            op.on_integers(ty.integer(a), ty.integer(b)).filter(|_| in_range)? as u64
        }
        (&Op::Compare(op), &[(ty, a), (_, b)]) if !ty.is_float() => {
            op.holds(ty.integer(a), ty.integer(b)).into()
        }
        _ => return None,
    };
    Some(bits & result.mask())
}

fn convert(from: Scalar, bits: u64, to: Scalar) -> u64 {
    match (from.is_float(), to) {
        (true, Scalar::Bool) => (from.float(bits) != 0.0).into(),
        (false, Scalar::Bool) => (bits != 0).into(),
        (true, _) if to.is_float() => to.float_bits(from.float(bits)),
        (true, _) => {
            let (least, most) = to.limits();
            (from.float(bits) as i128).clamp(least, most) as u64
        }
        (false, _) if to.is_float() => to.float_bits(from.integer(bits) as f64),
        (false, _) => from.integer(bits) as u64,
    }
}

impl Scalar {
    /// The least and greatest value of an integer type.
    pub(crate) fn limits(self) -> (i128, i128) {
        let most = i128::from(self.mask());
        if self.is_signed() { (-(most / 2) - 1, most / 2) } else { (0, most) }
    }
}

impl Binary {
    /// The exact result, or `None` if there is none or it overflows.
    pub(crate) fn on_integers(self, a: i128, b: i128) -> Option<i128> {
        let shift = || u32::try_from(b).ok().filter(|&bits| bits < 127);
        match self {
            Binary::Add => a.checked_add(b),
            Binary::Sub => a.checked_sub(b),
            Binary::Mul => a.checked_mul(b),
            Binary::Div => a.checked_div(b),
            Binary::Rem => a.checked_rem(b),
            Binary::Min => Some(a.min(b)),
            Binary::Max => Some(a.max(b)),
            Binary::And => Some(a & b),
            Binary::Or => Some(a | b),
            Binary::Xor => Some(a ^ b),
            Binary::Shl => a.checked_mul(1 << shift()?),
            Binary::Shr => Some(a >> shift()?),
        }
    }
}

impl Compare {
    pub(crate) fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Compare::Eq => a == b,
            Compare::Ne => a != b,
            Compare::Lt => a < b,
            Compare::Le => a <= b,
            Compare::Gt => a > b,
            Compare::Ge => a >= b,
        }
    }
}
