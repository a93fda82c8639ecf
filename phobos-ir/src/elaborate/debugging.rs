//! `print` and `assert`.

use super::control::Flow;
use super::value::Val;
use super::{Elaborator, Result};
use crate::ir::{Binary, Op, Scalar, Value};

/// The most that the driver's `printf` takes.
const MAX_PRINTED: usize = 32;

/// A line in the making: one text more than it has values.
struct Line {
    texts: Vec<String>,
    values: Vec<Value>,
}

impl Line {
    fn push(&mut self, text: &str) {
        self.texts[self.values.len()].push_str(text);
    }
}

impl<'p> Elaborator<'p, '_> {
    pub(super) fn print(&mut self, format: &str, args: &[Val<'p>]) -> Result<Val<'p>> {
        self.spend(format.len())?;
        let holes = format.matches("{}").count();
        if holes != args.len() {
            return self.fail(format!(
                "each value needs a `{{}}` in the text, which has {holes} for {}",
                args.len()
            ));
        }
        let mut line = Line { texts: vec![String::new()], values: Vec::new() };
        for (position, text) in format.split("{}").enumerate() {
            line.push(text);
            args.get(position).map_or(Ok(()), |value| self.print_value(value, &mut line))?;
        }
        self.ir.effect(Op::Print(line.texts), &line.values);
        Ok(Val::Nothing)
    }

    fn print_value(&mut self, value: &Val<'p>, line: &mut Line) -> Result<()> {
        match value {
            Val::View(view) => self.load_run(view, None).and_then(|run| self.print_value(&run, line))?,
            Val::Vec(items) => {
                for (position, item) in items.iter().enumerate() {
                    line.push(if position == 0 { "[" } else { ", " });
                    self.at(self.ir.span, |this| this.print_value(item, line))?;
                }
                line.push("]");
            }
            _ if self.is_tile(value) => {
                return self.fail(
                    "`print` is run by each thread, so it takes no tile; give it `t[row, :]` of a `var t`",
                );
            }
            _ if line.values.len() == MAX_PRINTED => {
                return self.fail(format!("one `print` takes at most {MAX_PRINTED} numbers"));
            }
            _ => {
                let scalar = self.materialize(value)?;
                let wide = match self.ir.ty(scalar).element {
                    element if element.is_float() => Scalar::F64,
                    element if element.is_signed() => Scalar::I64,
                    _ => Scalar::U64,
                };
                line.values.push(self.ir.convert(scalar, wide));
                line.texts.push(String::new());
            }
        }
        Ok(())
    }

    /// Every item of a vector or tile must be true.
    pub(super) fn assert(&mut self, condition: &Val<'p>, message: Option<&str>) -> Result<Val<'p>> {
        let message = message.unwrap_or("the condition is false");
        self.spend(message.len())?;
        let counts = self.select(condition, &Val::Int(1), &Val::Int(0))?;
        let least = self.reduce(Binary::Min, &counts)?;
        let holds = self.materialize(&least)?;
        let holds = self.ir.convert(holds, Scalar::Bool);
        self.branch(holds, |this, holds| {
            if !holds {
                this.ir.effect(Op::Fail(message.to_owned()), &[]);
            }
            Ok(Flow::Continues)
        })?;
        Ok(Val::Nothing)
    }
}
