//! The builtin functions that compute values. Those that stand for one instruction are in `intrinsics`.

use super::value::{Ty, Val};
use super::{Elaborator, MAX_VECTOR, Result, intrinsics};
use crate::ir::{Binary, Op, Scalar, Unary};

const UNARY: [(&str, Unary); 14] = [
    ("abs", Unary::Abs),
    ("floor", Unary::Floor),
    ("ceil", Unary::Ceil),
    ("round", Unary::Round),
    ("sqrt", Unary::Sqrt),
    ("rsqrt", Unary::Rsqrt),
    ("reciprocal", Unary::Reciprocal),
    ("exp2", Unary::Exp2),
    ("log2", Unary::Log2),
    ("sin", Unary::Sin),
    ("cos", Unary::Cos),
    ("tanh", Unary::Tanh),
    ("count_ones", Unary::CountOnes),
    ("leading_zeros", Unary::LeadingZeros),
];

/// How each of the others is called.
const USAGE: [&str; 21] = [
    "min(a, b) or min(values)",
    "max(a, b) or max(values)",
    "sum(values)",
    "fma(a, b, c)",
    "where(condition, yes, no)",
    "len(vector or view)",
    "flatten(vector)",
    "type_of(value)",
    "size_of(type)",
    "require(condition, \"message\")",
    "dot(a, b)",
    "dot_t(a, b)",
    "transpose(tile)",
    "rowsum(tile)",
    "rowmax(tile)",
    "rowmin(tile)",
    "cumsum(values) or cumsum(tile, axis)",
    "gather(source, indices) or gather(source, rows, columns)",
    "print(\"text with {}\", values..)",
    "assert(condition) or assert(condition, \"message\")",
    "iota(length) or iota(rows, columns, axis)",
];

pub(super) fn usage_among(usages: &[&'static str], name: &str) -> Option<&'static str> {
    usages
        .iter()
        .copied()
        .find(|usage| usage.strip_prefix(name).is_some_and(|rest| rest.starts_with(['(', '<'])))
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let usages = USAGE.iter().chain(&intrinsics::USAGE);
    UNARY.iter().map(|&(name, _)| name).chain(usages.filter_map(|usage| usage.split(['(', '<']).next()))
}

pub(super) fn exists(name: &str) -> bool {
    UNARY.iter().any(|(known, _)| *known == name)
        || [&USAGE[..], &intrinsics::USAGE].iter().any(|all| usage_among(all, name).is_some())
}

impl<'p> Elaborator<'p, '_> {
    /// `places` have not been read, since some builtins want an address or a variable.
    pub(super) fn builtin(
        &mut self,
        name: &str,
        option: Option<&str>,
        places: &[Val<'p>],
    ) -> Result<Val<'p>> {
        if usage_among(&intrinsics::USAGE, name).is_some() {
            return self.intrinsic(name, option, places);
        }
        if let Some(option) = option {
            return self.fail(format!("`{name}` has no option `{option}`"));
        }
        let args = self.each(places, Self::read)?;
        if let (Some(&(_, op)), [operand]) = (UNARY.iter().find(|(known, _)| *known == name), args.as_slice())
        {
            return self.unary(op, operand);
        }
        let combiner = match name.trim_start_matches("row") {
            "min" => Binary::Min,
            "max" => Binary::Max,
            _ => Binary::Add,
        };
        match (name, args.as_slice()) {
            ("min" | "max", [a, b]) => self.binary(combiner, a, b),
            ("min" | "max", [values]) => self.reduce(combiner, values),
            ("sum", [values]) => self.summing(values, |this, terms| this.reduce(combiner, terms)),
            ("fma", [_, _, _]) => self.fma(&args),
            ("where", [condition, yes, no]) => self.select(condition, yes, no),
            ("len", [Val::Vec(items)]) => Ok(Val::Int(items.len() as i128)),
            ("len", [Val::View(view)]) => Ok(self.number(view.axes[0].length)),
            ("len", [Val::Table(views)]) => Ok(self.number(views[0].axes[0].length)),
            ("flatten", [Val::Vec(items)]) => {
                let inner = |item: &Val<'p>| {
                    if let Val::Vec(inner) = item { inner.to_vec() } else { vec![item.clone()] }
                };
                let flat: Vec<_> = items.iter().flat_map(inner).take(MAX_VECTOR + 1).collect();
                self.spend(flat.len())?;
                self.count(&Val::Int(flat.len() as i128), 1, MAX_VECTOR).map(|_| Val::Vec(flat.into()))
            }
            ("type_of", [value]) => self.operand(value).map(|value| Val::Type(self.type_of(&value))),
            ("size_of", [Val::Type(ty)]) => match ty.flattened() {
                (Ty::Run(leaf), count) if leaf.shape.is_none() => {
                    Ok(Val::Int(i128::from(leaf.element.bytes()) * count as i128))
                }
                _ => self.fail(format!("`{ty}` has no size")),
            },
            ("require", [condition, Val::Text(message)]) => match self.condition(condition)? {
                Ok(true) => Ok(Val::Nothing),
                Ok(false) => self.fail(*message),
                Err(_) => self.fail("`require` needs a condition that is known at compile time"),
            },
            ("dot" | "dot_t", [a, b]) => self.dot(a, b, name == "dot_t"),
            ("transpose", [tile]) => self.transpose(tile),
            ("rowmax" | "rowmin", [tile]) => self.reduce_tile(combiner, tile, &[1]).map(Val::Run),
            ("rowsum", [tile]) => {
                let tile = Val::Run(self.tile(tile)?.0);
                self.summing(&tile, |this, terms| this.reduce_tile(combiner, terms, &[1]).map(Val::Run))
            }
            ("cumsum", [values]) => self.summing(values, |this, terms| this.cumsum(terms, 0)),
            ("cumsum", [tile, axis]) => {
                self.summing(tile, |this, terms| this.cumsum(terms, this.count(axis, 0, 1)?))
            }
            ("gather", [source, indices @ ..]) if (1..=2).contains(&indices.len()) => {
                self.gather(source, indices)
            }
            ("print", [Val::Text(format), values @ ..]) => self.print(format, values),
            ("assert", [condition]) => self.assert(condition, None),
            ("assert", [condition, Val::Text(message)]) => self.assert(condition, Some(message)),
            ("iota", _) => self.iota(&args),
            _ => self.fail(format!(
                "the call is {}",
                usage_among(&USAGE, name).map_or(format!("{name}(x)"), str::to_owned)
            )),
        }
    }

    /// Adds up `values` by `sum`. Integers of 8 and 16 bits are summed in `i32`, as `dot` sums them.
    pub(super) fn summing(
        &mut self,
        values: &Val<'p>,
        sum: impl FnOnce(&mut Self, &Val<'p>) -> Result<Val<'p>>,
    ) -> Result<Val<'p>> {
        let values = self.operand(values)?;
        let element = match self.type_of(&values).flattened().0 {
            Ty::Run(ty) if ty.element.is_integer() && ty.element.bytes() < 4 => ty.element,
            _ => return sum(self, &values),
        };
        let terms = self.cast(&values, Scalar::I32)?;
        let sums = sum(self, &terms)?;
        for leaf in self.leaves(&sums)? {
            if let (Val::Run(total), false) = (leaf, element.is_signed()) {
                self.unsigned_sums.insert(total);
            }
        }
        Ok(sums)
    }

    /// Combines a thread's vector, pair by pair, or a whole tile.
    pub(super) fn reduce(&mut self, op: Binary, values: &Val<'p>) -> Result<Val<'p>> {
        let values = self.operand(values)?;
        if self.is_tile(&values) {
            let tile = self.reduce_tile(op, &values, &[1, 0])?;
            return Ok(Val::Run(self.ir.emit(Op::TileScalar, &[tile], self.ir.ty(tile).element)));
        }
        let mut level = self.leaves(&values)?;
        while level.len() > 1 {
            level = self.each(level.chunks(2), |this, pair| match pair {
                [a, b] => this.binary(op, a, b),
                _ => Ok(pair[0].clone()),
            })?;
        }
        level.pop().map_or_else(|| self.mismatch("a vector or a tile", &values), Ok)
    }
}
