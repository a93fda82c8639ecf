//! Keeps the values that a template builds from taking the host down.
//!
//! MiniJinja's fuel bounds a template's steps and most of its allocations, but not the shape of its values. Printing,
//! hashing or dropping one that is deep, holds itself or shares its parts would overflow the stack or never end. So a
//! check follows each instruction that can build a container. It leaves a plain tree, of limited depth and text, whose
//! items have all been paid for.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use minijinja::machinery::{self, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{ObjectRepr, Tuple};
use minijinja::{Environment, Error, State, Value};

use super::invalid;

/// Above the 128 to which JSON is parsed, so that any tool or call can be written again.
pub(super) const MAX_DEPTH: usize = 160;
/// About four million tokens.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 20;
/// Fuel pays too little for some steps, such as comparing two trees.
const MAX_TIME: Duration = Duration::from_secs(10);

// No template can spell these names, and so none can replace the checks.
const BUILT: &str = "a built value";
const ASSIGNED: &str = "an assigned value";

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_function(BUILT, check_built);
    environment.add_function(ASSIGNED, check_assigned);
}

/// Writes `a * b` as `a * 1|int * b`, which is no constant. The compiler would repeat a constant list with no limit.
pub(super) fn without_constant_products(source: &str, syntax: SyntaxConfig) -> String {
    let (mut text, mut done, mut starts_argument) = (String::new(), 0, false);
    for (token, span) in machinery::tokenize(source, false, syntax).map_while(Result::ok) {
        if matches!(token, Token::Mul) && !starts_argument {
            text.extend([&source[done..span.end_offset as usize], " 1|int *"]);
            done = span.end_offset as usize;
        }
        starts_argument = matches!(token, Token::ParenOpen | Token::Comma);
    }
    text + &source[done..]
}

/// `code` with its checks. They go after its end and are reached by jumps, so that its own addresses stay valid.
pub(super) fn guarded<'s>(code: &Instructions<'s>) -> Instructions<'s> {
    let mut guarded = Instructions::new(code.name(), code.source());
    let originals = || (0..).map_while(|at| Some((at, code.get(at)?, code.get_line(at).unwrap_or(0) as u16)));
    originals().for_each(|(_, instruction, line)| _ = guarded.add_with_line(instruction.clone(), line));
    // An address past the end stops the program.
    let mut end = guarded.add(Instruction::Jump(u32::MAX));
    for (at, instruction, line) in originals() {
        let Some(steps) = with_check(instruction) else { continue };
        *guarded.get_mut(at).expect("it was copied") = Instruction::Jump(end + 1);
        for step in steps.into_iter().chain([Instruction::Jump(at + 1)]) {
            end = guarded.add_with_line(step, line);
        }
    }
    guarded
}

fn with_check<'s>(instruction: &Instruction<'s>) -> Option<Vec<Instruction<'s>>> {
    use Instruction::*;
    let (itself, built) = (instruction.clone(), CallFunction(BUILT, Some(1)));
    Some(match *instruction {
        SetAttr(name) => vec![Swap, LoadConst(name.into()), CallFunction(ASSIGNED, Some(2)), Swap, itself],
        // A loop keeps the arguments of `changed`, among which it could be itself.
        CallMethod(name @ "changed", Some(count)) => {
            vec![BuildTuple(Some(usize::from(count) - 1)), built, CallMethod(name, Some(2))]
        }
        BuildList(_) | BuildTuple(_) | BuildMap(_) | Slice | Add | Mul | ApplyFilter(..)
        | CallFunction(..) | CallMethod(..) | CallObject(_) => vec![itself, built],
        // These build nothing, but take long enough that the clock must be read.
        Eq | Ne | Lt | Lte | Gt | Gte | In | CompareAndPreserve(_) | PerformTest(..) => vec![itself, built],
        GetItem => vec![itself, LoadConst(Value::UNDEFINED), built, DiscardTop],
        _ => return None,
    })
}

/// What a rendering has used so far.
struct Usage {
    started: Instant,
    /// By the name of a namespace's attribute, the most text that it has held. No namespace has more than their sum.
    attribute_bytes: HashMap<String, usize>,
    total_bytes: usize,
}

fn usage<'a>(state: &'a mut State) -> &'a mut Usage {
    state.get_or_insert_extension_with(|| Usage {
        started: Instant::now(),
        attribute_bytes: HashMap::new(),
        total_bytes: 0,
    })
}

fn check_built(state: &mut State, value: Value) -> Result<Value, Error> {
    if usage(state).started.elapsed() > MAX_TIME {
        return Err(invalid(format!("it ran for more than the limit of {MAX_TIME:?}")));
    }
    let copy = plain_copy(state, &value)?;
    Ok(if has_identity(&value) { value } else { copy })
}

fn check_assigned(state: &mut State, value: Value, name: String) -> Result<Value, Error> {
    let mut copier = Copier { state, text_bytes: 0 };
    let (copy, text_bytes) = (copier.copy(&value, 1)?, copier.text_bytes);
    let usage = usage(state);
    let most = usage.attribute_bytes.entry(name).or_default();
    usage.total_bytes += text_bytes.saturating_sub(*most);
    *most = text_bytes.max(*most);
    if usage.total_bytes > MAX_TEXT_BYTES { Err(too_much_text()) } else { Ok(copy) }
}

/// MiniJinja keeps its types to itself.
fn is_one_of(value: &Value, types: &[&str]) -> bool {
    value.as_object().is_some_and(|object| types.iter().any(|name| object.type_name().ends_with(name)))
}

/// These cannot be copied, and the first two change after they have been checked.
fn has_identity(value: &Value) -> bool {
    is_one_of(value, &["::Namespace", "::Loop", "::Macro"])
}

pub(super) fn too_much_text() -> Error {
    invalid(format!("a value is over the limit of {} MiB of text", MAX_TEXT_BYTES >> 20))
}

/// A lazy value, such as a slice, holds more than it shows. This copy does not, and is within the limits.
pub(super) fn plain_copy(state: &State, value: &Value) -> Result<Value, Error> {
    Copier { state, text_bytes: 0 }.copy(value, 0)
}

struct Copier<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    text_bytes: usize,
}

impl Copier<'_, '_, '_> {
    fn copy(&mut self, value: &Value, depth: usize) -> Result<Value, Error> {
        self.state.consume_fuel(1)?;
        self.text_bytes += value.as_bytes().map_or(0, <[u8]>::len);
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(too_much_text());
        }
        let Some(object) = value.as_object().filter(|object| object.repr() != ObjectRepr::Plain) else {
            return Ok(value.clone());
        };
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value is nested over the limit of {MAX_DEPTH} deep")));
        }
        if depth > 0 && has_identity(value) {
            return Err(invalid("a namespace, loop or macro cannot be kept in another value"));
        }

        let mut copy = |item: Value| self.copy(&item, depth + 1);
        if object.repr() == ObjectRepr::Map {
            let pairs = object.try_iter_pairs().into_iter().flatten();
            let pairs = pairs.map(|(key, item)| Ok((copy(key)?, copy(item)?)));
            return pairs.collect::<Result<Vec<_>, Error>>().map(Value::from_pairs);
        }
        let items = value.try_iter()?.map(copy).collect::<Result<Vec<_>, _>>()?;
        Ok(match value {
            // What `groupby` gives has attributes too, and hides nothing.
            group if is_one_of(group, &["::GroupTuple"]) => group.clone(),
            tuple if tuple.is_tuple() => Tuple::from(items).into(),
            _ => items.into(),
        })
    }
}
