//! Calls: inlining functions, building records, and casts.

use super::control::{Exit, Flow, Frame};
use super::ranks::Rank;
use super::value::{Scope, Ty, Val};
use super::{Elaborator, Result};
use crate::Span;
use crate::ir::{Op, Scalar, Type};
use crate::syntax::ast::{self, Argument, CallOption, Expr};

pub(super) const COLLECTIVES: [&str; 7] = ["sum", "max", "min", "any", "all", "argmax", "cumsum"];

impl<'p> Elaborator<'p, '_> {
    pub(super) fn call(
        &mut self,
        callee: &'p Expr,
        option: Option<&'p CallOption>,
        arguments: &'p [Argument],
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let sums_over_threads = matches!(option, Some(CallOption::Over(_)))
            && matches!(&callee.kind, ast::ExprKind::Name(name) if name == "sum" || name == "cumsum");
        let (callee, word) = match option {
            Some(CallOption::Over(group)) => (self.collective(callee, group)?, None),
            Some(CallOption::Word(word)) => (self.eval(callee, scope)?, Some(word.text.as_str())),
            None => (self.eval(callee, scope)?, None),
        };
        if let Val::Type(Ty::Meta("any")) = callee {
            return self
                .fail("`any` is a collective: write `any<over ctx.lane>(x)` or `any<over ctx.thread>(x)`");
        }
        if word.is_some() && !matches!(callee, Val::Builtin(_)) {
            return self.fail("only a builtin takes an option between `<` and `>`");
        }
        if let Val::Type(Ty::Record(record, module)) = callee {
            return self.construct(record, module, arguments, scope);
        }
        let mut places = Vec::new();
        for (position, Argument { name, value }) in arguments.iter().enumerate() {
            let parameter = if let Val::Function(function, _) = callee {
                function.parameters.get(position)
            } else {
                None
            };
            if let Some(name) =
                name.as_ref().filter(|name| parameter.is_none_or(|p| p.name.text != name.text))
            {
                return self.at(name.span, |this| {
                    this.fail(format!("the parameter in this position is not `{}`", name.text))
                });
            }
            let by_reference = matches!(callee, Val::Builtin(_)) || parameter.is_some_and(|p| p.by_reference);
            places.push((
                if by_reference { self.place(value, scope)? } else { self.eval(value, scope)? },
                value.span,
            ));
        }
        match (callee, places.as_slice()) {
            (Val::Function(function, captured), [(value, span)]) if sums_over_threads => {
                self.summing(value, |this, terms| this.inline(function, captured, &[(terms.clone(), *span)]))
            }
            (Val::Function(function, captured), _) => {
                let result = self.inline(function, captured, &places)?;
                // The standard library takes a tile of one axis as a row, and gives it back as it came.
                let args: Vec<_> = places.into_iter().map(|(place, _)| place).collect();
                if self.is_standard(function.name.span) && self.rank_of(&args) == Rank::One {
                    self.set_rank(&result, Rank::One);
                }
                Ok(result)
            }
            (Val::Builtin(name), _) => {
                self.builtin(name, word, &places.into_iter().map(|(place, _)| place).collect::<Vec<_>>())
            }
            (Val::Type(Ty::Run(Type { element, shape: None })), [(value, _)]) => self.cast(value, element),
            (Val::Type(ty), [(value, _)]) => self.coerce(value, &ty),
            (Val::Type(_), _) => self.fail("a cast takes one argument"),
            (other, _) => self.mismatch("a function", &other),
        }
    }

    /// Calls the function of the prelude that does a builtin's work.
    pub(super) fn call_prelude(&mut self, name: &str, args: &[Val<'p>]) -> Result<Val<'p>> {
        let Some(Val::Function(function, scope)) = self.item(self.program.prelude, name)? else {
            return self.fail(format!("the prelude lacks `{name}`"));
        };
        let args: Vec<_> = args.iter().map(|arg| (arg.clone(), self.ir.span)).collect();
        self.inline(function, scope, &args)
    }

    /// `sum<over ctx.lane>` is the prelude's `sum_over_lanes`, and so on.
    fn collective(&mut self, callee: &Expr, group: &ast::Name) -> Result<Val<'p>> {
        let found = match &callee.kind {
            ast::ExprKind::Name(name) if COLLECTIVES.contains(&name.as_str()) => {
                self.item(self.program.prelude, &format!("{name}_over_{}s", group.text))?
            }
            _ => None,
        };
        found.map_or_else(
            || {
                self.fail(format!(
                    "{} go over `ctx.lane` or `ctx.thread`; nothing else does",
                    COLLECTIVES.join(", ")
                ))
            },
            Ok,
        )
    }

    pub(super) fn cast(&mut self, value: &Val<'p>, to: Scalar) -> Result<Val<'p>> {
        let value = self.operand(value)?;
        self.elementwise(&[value], &mut |this, args| {
            Ok(Val::Run(match args[0] {
                Val::Int(number) if to.is_integer() => this.ir.constant(to, number as u64),
                Val::Float(number) => {
                    let exact = this.ir.float(Scalar::F64, number);
                    this.ir.convert(exact, to)
                }
                _ => {
                    let value = this.materialize(&args[0])?;
                    this.ir.convert(value, to)
                }
            }))
        })
    }

    fn construct(
        &mut self,
        record: &'p ast::Record,
        module: usize,
        arguments: &'p [Argument],
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let named = |at: usize| {
            arguments[at].name.as_ref().is_none_or(|name| name.text == record.fields[at].name.text)
        };
        if arguments.len() != record.fields.len() || !(0..arguments.len()).all(named) {
            let fields: Vec<&str> = record.fields.iter().map(|field| field.name.text.as_str()).collect();
            return self.fail(format!("`{}` takes, in order: {}", record.name.text, fields.join(", ")));
        }
        let mut declared = Scope::of_module(module);
        let fields = self.each(record.fields.iter().zip(arguments), |this, (field, argument)| {
            let value = this.eval(&argument.value, scope)?;
            this.at(argument.value.span, |this| this.fit(&value, &field.ty, &mut Vec::new(), &mut declared))
        })?;
        Ok(Val::Record(record, fields.into()))
    }

    fn inline(
        &mut self,
        function: &'p ast::Function,
        mut scope: Scope<'p>,
        arguments: &[(Val<'p>, Span)],
    ) -> Result<Val<'p>> {
        let name = &function.name.text;
        if arguments.len() != function.parameters.len() {
            let names: Vec<&str> = function.parameters.iter().map(|it| it.name.text.as_str()).collect();
            return self.fail(format!(
                "the call is {name}({}), but this one gives {}",
                names.join(", "),
                arguments.len()
            ));
        }
        let mut generics: Vec<_> = function.generics.iter().collect();
        for (parameter, (argument, span)) in function.parameters.iter().zip(arguments) {
            let value = self.at(*span, |this| {
                if !parameter.by_reference {
                    return this.fit(argument, &parameter.ty, &mut generics, &mut scope);
                }
                // Only the check is wanted. The reads that it takes are dead code.
                let present = this.read(argument)?;
                let fitted = this.fit(&present, &parameter.ty, &mut generics, &mut scope)?;
                if !this.type_of(&fitted).same(&this.type_of(&present)) {
                    return this.mismatch(&this.describe(&fitted), &present);
                }
                Ok(argument.clone())
            })?;
            scope.bind(&parameter.name.text, value);
        }

        let (label, call) = (self.ir.label(), self.ir.span);
        let exit =
            Exit { label, declared: function.result.as_ref().map(|ty| (ty, scope.clone())), result: None };
        let caller = std::mem::replace(&mut self.frame, Frame { exit: Some(exit), ..Frame::default() });
        let inlined = self.escapable(label, |this| match this.block(&function.body, scope)? {
            Flow::Continues if function.result.is_some() => this.at(function.name.span, |this| {
                this.fail(format!("`{name}` can end without returning its result"))
            }),
            flow => Ok(flow),
        });
        let result = std::mem::replace(&mut self.frame, caller).exit.and_then(|exit| exit.result);
        inlined.map_err(|mut diagnostic| {
            diagnostic.calls.extend((!self.is_standard(function.name.span)).then_some(call));
            diagnostic
        })?;
        self.read(&result.unwrap_or(Val::Nothing))
    }

    pub(super) fn return_statement(&mut self, value: Option<&'p Expr>, scope: &Scope<'p>) -> Result<Flow> {
        let value = value.map(|value| self.eval(value, scope)).transpose()?;
        let Some(Exit { label, declared, result }) = &self.frame.exit else {
            return if value.is_some() {
                self.fail("a kernel returns nothing; store the result in a tensor")
            } else {
                Ok(self.jump(Op::Return))
            };
        };
        let (label, earlier) = (*label, result.clone());
        let value = match (value, declared.clone()) {
            (Some(value), Some((ty, mut declared))) => {
                self.fit(&value, ty, &mut Vec::new(), &mut declared)?
            }
            (None, None) => return Ok(self.jump(Op::Break(label))),
            (Some(_), None) => return self.fail("this function declares no result; add `-> type`"),
            (None, Some(_)) => return self.fail("this function must return a result"),
        };
        let certain = self.frame.nesting == 0 && self.frame.breaks.is_empty();
        let result = match earlier {
            Some(carrier) => self.write(&carrier, &value).map(|()| carrier)?,
            None if certain => value,
            None => self.carrier(&value)?,
        };
        if let Some(exit) = &mut self.frame.exit {
            exit.result = Some(result);
        }
        Ok(self.jump(Op::Break(label)))
    }

    /// A variable that takes `value` out of the run-time branch that made it.
    pub(super) fn carrier(&mut self, value: &Val<'p>) -> Result<Val<'p>> {
        let value = self.operand(value)?;
        if self.any_leaf(&value, |_, leaf| matches!(leaf, Val::View(_) | Val::Function(..)))? {
            return self.fail("a view or a function cannot be chosen at run time");
        }
        self.variable("result", &value)
    }
}
