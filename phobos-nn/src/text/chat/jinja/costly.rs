//! The filters and methods that can take far more time or memory than MiniJinja's fuel charges for them.

use std::borrow::Cow;

use minijinja::value::{Rest, StringInput, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};
use minijinja_contrib::pycompat;

use super::guard::{MAX_TEXT_BYTES, plain_copy, too_much_text};

pub(super) fn install(environment: &mut Environment<'_>) {
    // Jinja has no such function, and it would write out every variable at once.
    environment.remove_global("debug");
    // Under `map`, nothing else pays for the lists that these two make.
    environment.add_filter("batch", |state: &State, items, count: usize, filler| {
        state.consume_fuel(count as u64).and_then(|()| filters::batch(state, items, count, filler))
    });
    environment.add_filter("slice", |state: &State, items, count: usize, filler| {
        state.consume_fuel(count as u64).and_then(|()| filters::slice(state, items, count, filler))
    });
    environment.add_filter("trim", |state: &State, text: StringInput, set: Option<Cow<str>>| {
        pay_to_strip(state, text.as_str(), set.as_deref()).map(|()| filters::trim(text, set))
    });
    environment.add_filter("format", |state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>| {
        let values: Vec<Value> = arguments.iter().map(|argument| Value::clone(argument)).collect();
        check_format(state, pattern.as_str().unwrap_or_default(), '%', &values)?;
        filters::format(state, pattern, arguments)
    });
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method) {
            (Some(pattern), "format") => check_format(state, pattern, '{', arguments)?,
            (Some(text), "strip" | "lstrip" | "rstrip") => {
                pay_to_strip(state, text, arguments.first().and_then(Value::as_str))?
            }
            _ => {}
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
}

/// Each character may be compared with all of the set, which is much quicker than a step.
fn pay_to_strip(state: &State, text: &str, set: Option<&str>) -> Result<(), Error> {
    state.consume_fuel(text.len() as u64 * set.map_or(0, str::len) as u64 / 256)
}

/// Each field, which starts with `mark`, might take all the arguments, and any number might be its width.
fn check_format(state: &State, pattern: &str, mark: char, arguments: &[Value]) -> Result<(), Error> {
    let arguments = plain_copy(state, &arguments.to_vec().into())?.to_string();
    let numbers = pattern.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let width = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
    let longest = width.saturating_add(arguments.len()).saturating_mul(pattern.matches(mark).count());
    if longest > MAX_TEXT_BYTES { Err(too_much_text()) } else { Ok(()) }
}
