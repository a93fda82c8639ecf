//! Finds what a name or a member stands for.

use super::calls::COLLECTIVES;
use super::value::{Scope, Ty, Val};
use super::{Elaborator, Result, builtins};
use crate::Feature;
use crate::ir::{Context, LANES, Scalar};
use crate::passes::fusion;
use crate::program::{STANDARD_LIBRARY, Setting};
use crate::syntax::ast::Item;
use crate::syntax::hints;

const META_TYPES: [&str; 5] = ["int", "type", "fn", "module", "any"];

impl<'p> Elaborator<'p, '_> {
    pub(super) fn lookup(&mut self, name: &'p str, scope: &Scope<'p>) -> Result<Val<'p>> {
        let found = self.find(name, scope)?;
        found.map_or_else(|| self.fail(format!("`{name}` is not defined{}", self.advice(name, scope))), Ok)
    }

    /// What may have been meant by a name that is not defined.
    fn advice(&self, name: &str, scope: &Scope<'p>) -> String {
        if COLLECTIVES.contains(&name) {
            return format!(" by itself; write `{name}<over ctx.lane>(x)` or `{name}<over ctx.thread>(x)`");
        }
        let heads = [format!("\nfn {name}("), format!("\nfn {name}<"), format!("\nrecord {name} ")];
        if let Some((file, _)) =
            STANDARD_LIBRARY.iter().find(|(_, text)| heads.iter().any(|head| text.contains(head)))
        {
            return format!("; add `import \"{file}\"`");
        }
        let modules = &self.program.modules;
        let visible = modules[scope.module].imports.iter().chain([&scope.module, &self.program.prelude]);
        let items = visible.flat_map(|&module| modules[module].items.keys().map(String::as_str));
        let builtin =
            builtins::names().chain(Scalar::NAMEABLE.map(Scalar::name)).chain(["ctx", "chip", "INFINITY"]);
        hints::foreign(name)
            .or_else(|| hints::near(name, scope.bindings().map(|(bound, _)| bound)))
            .or_else(|| hints::near(name, items))
            .or_else(|| hints::near(name, builtin))
            .unwrap_or_else(|| "; declare it with `let` or `var`, in this block or one around it".to_owned())
    }

    /// Looks in the scope, the file, its imports, the prelude and the builtins, in that order.
    pub(super) fn find(&mut self, name: &'p str, scope: &Scope<'p>) -> Result<Option<Val<'p>>> {
        let mut passed = 0;
        let local = scope.bindings().inspect(|_| passed += 1).find(|(bound, _)| *bound == name);
        self.spend(passed / 16)?;
        if let Some((_, value)) = local {
            return Ok(Some(value.clone()));
        }
        if let Some(item) = self.item(scope.module, name)? {
            return Ok(Some(item));
        }
        let program = self.program;
        let module = &program.modules[scope.module];
        let mut offered = None;
        for (import, &imported) in module.file.imports.iter().zip(&module.imports) {
            if import.alias.as_ref().is_some_and(|alias| alias.text == name) {
                return Ok(Some(Val::Module(imported)));
            }
            let offers = import.alias.is_none() && program.modules[imported].items.contains_key(name);
            if offers && offered.replace(imported).is_some_and(|other| other != imported) {
                return self.fail(format!("two imports define `{name}`; import one of them with `as`"));
            }
        }
        Ok(self.item(offered.unwrap_or(program.prelude), name)?.or_else(|| predefined(name)))
    }

    /// One of a module's own items.
    pub(super) fn item(&mut self, module: usize, name: &str) -> Result<Option<Val<'p>>> {
        let program = self.program;
        let Some(&place) = program.modules[module].items.get(name) else { return Ok(None) };
        let scope = Scope::of_module(module);
        let key = (module, place);
        match self.globals.get(&key) {
            Some(Some(known)) => return Ok(Some(known.clone())),
            Some(None) => return self.fail(format!("`{name}` depends on itself")),
            None => self.globals.insert(key, None),
        };
        let value = match &program.modules[module].file.items[place] {
            Item::Function(function) => Val::Function(function, scope),
            Item::Record(record) => Val::Type(Ty::Record(record, module)),
            Item::Const(binding) => self.constant(binding, &scope)?,
            Item::Param { name, default } => match (self.setting(&name.text), default) {
                (Some(value), _) => value,
                (None, Some(default)) => self.eval(default, &scope)?,
                (None, None) => {
                    return self.fail(format!(
                        "`{0}` has no default, so it must be set, as by `--set {0}=..`",
                        name.text
                    ));
                }
            },
        };
        // An IR value is visible only in the block that made it, so a typed constant is made anew each time.
        if self.any_leaf(&value, |_, leaf| matches!(leaf, Val::Run(_)))? {
            self.globals.remove(&key);
        } else {
            self.globals.insert(key, Some(value.clone()));
        }
        Ok(Some(value))
    }

    pub(super) fn setting(&self, name: &str) -> Option<Val<'p>> {
        Some(match *self.program.settings.get(name)? {
            Setting::Int(value) => Val::Int(value),
            Setting::Float(value) => Val::Float(value),
            Setting::Bool(value) => Val::Bool(value),
            Setting::Type(ty) => Val::Type(Ty::Run(ty.into())),
            Setting::Module(module) => Val::Module(module),
        })
    }

    pub(super) fn member(&mut self, owner: &Val<'p>, name: &str) -> Result<Val<'p>> {
        let found = match owner {
            Val::Module(module) => self.item(*module, name)?,
            Val::Record(record, fields) => {
                record.fields.iter().position(|field| field.name.text == name).map(|at| fields[at].clone())
            }
            Val::Namespace("chip") => self.chip_member(name),
            Val::Namespace(path) => self.context_member(path, name)?,
            _ => None,
        };
        found.map_or_else(
            || {
                self.fail(format!(
                    "{} has no member `{name}`{}",
                    self.describe(owner),
                    self.members(owner, name)
                ))
            },
            Ok,
        )
    }

    /// What may have been meant by a member that `owner` lacks.
    fn members(&self, owner: &Val<'p>, name: &str) -> String {
        let known: Vec<&str> = match owner {
            Val::Module(module) => {
                self.program.modules[*module].file.items.iter().map(|it| &*it.name().text).collect()
            }
            Val::Record(record, _) => record.fields.iter().map(|field| &*field.name.text).collect(),
            Val::Namespace("chip") => Feature::NAMED
                .iter()
                .map(|it| it.0)
                .chain(["block_shared_bytes", "sm_shared_bytes"])
                .collect(),
            Val::Namespace("ctx") => {
                vec!["block", "blocks", "thread", "threads", "warp", "warps", "lane", "lanes"]
            }
            Val::Namespace(_) => vec!["x", "y", "z"],
            Val::View(view) if !view.axes.is_empty() => {
                return "; a tensor's dimensions are named in its type, and `len` gives the first".to_owned();
            }
            _ => return "; there are no methods, so write `f(x)` for `x.f()`".to_owned(),
        };
        hints::near(name, known.iter().copied()).unwrap_or_else(|| format!("; it has {}", known.join(", ")))
    }

    fn chip_member(&self, name: &str) -> Option<Val<'p>> {
        let chip = self.ir.chip();
        let withheld = |feature| self.program.switches.stage && fusion::WITHHELD.contains(feature);
        match name {
            "block_shared_bytes" => Some(Val::Int(chip.block_shared_bytes().into())),
            "sm_shared_bytes" => Some(Val::Int(chip.sm_shared_bytes().into())),
            _ => Feature::NAMED
                .iter()
                .find(|(known, _)| *known == name)
                .map(|(_, feature)| Val::Bool(chip.has(*feature) && !withheld(feature))),
        }
    }

    fn context_member(&mut self, path: &str, name: &str) -> Result<Option<Val<'p>>> {
        let threads = self.ir.kernel.contract.threads;
        let axis = ["x", "y", "z"].iter().position(|&axis| axis == name);
        let what = match (path, name, axis) {
            ("ctx", "threads" | "warps", _) if threads == 0 => {
                return self.fail("@launch cannot depend on its own size");
            }
            ("ctx", "threads", _) => return Ok(Some(Val::Int(threads.into()))),
            ("ctx", "warps", _) => return Ok(Some(Val::Int((threads / LANES).into()))),
            ("ctx", "lanes", _) => return Ok(Some(Val::Int(LANES.into()))),
            ("ctx", "block", _) => return Ok(Some(Val::Namespace("ctx.block"))),
            ("ctx", "blocks", _) => return Ok(Some(Val::Namespace("ctx.blocks"))),
            ("ctx", "thread", _) => Context::Thread,
            ("ctx", "warp", _) => Context::Warp,
            ("ctx", "lane", _) => Context::Lane,
            ("ctx.block", _, Some(axis)) => Context::Block(axis),
            ("ctx.blocks", _, Some(axis)) => Context::Blocks(axis),
            _ => return Ok(None),
        };
        Ok(Some(Val::Run(self.ir.context(what))))
    }
}

fn predefined(name: &str) -> Option<Val<'_>> {
    let scalar =
        Scalar::NAMEABLE.into_iter().find(|ty| ty.name() == name).map(|ty| Val::Type(Ty::Run(ty.into())));
    scalar
        .or_else(|| ["ctx", "chip"].into_iter().find(|&space| space == name).map(Val::Namespace))
        .or_else(|| builtins::exists(name).then_some(Val::Builtin(name)))
        .or_else(|| meta_type(name).map(Val::Type))
        .or_else(|| (name == "INFINITY").then_some(Val::Float(f64::INFINITY)))
}

fn meta_type(name: &str) -> Option<Ty<'static>> {
    META_TYPES.into_iter().find(|&meta| meta == name).map(Ty::Meta)
}
