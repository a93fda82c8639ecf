//! `print`, which gives the text that a card's `printf` does.

use super::lanes::lanes_of;
use super::program::Effect;
use super::queue::lock;
use super::warp::Turn;

/// A card's buffer is finite too.
const MAX_PRINTED_BYTES: usize = 1 << 20;

impl Turn<'_, '_> {
    pub fn print(&self, effect: &Effect, texts: &[String]) {
        let mut printed = lock(&self.grid.program.printed);
        for lane in lanes_of(self.warp.active) {
            if printed.len() >= MAX_PRINTED_BYTES {
                return;
            }
            let mut values = effect.args.iter().zip(&effect.arg_types).map(|(&slot, &ty)| {
                let bits = self.warp.bits(slot, ty, lane);
                if ty.is_float() { six_digits(ty.float(bits)) } else { ty.integer(bits).to_string() }
            });
            for text in texts {
                printed.push_str(text);
                printed.extend(values.next());
            }
            printed.push('\n');
        }
    }
}

/// C's `%g`.
fn six_digits(number: f64) -> String {
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{number:.5e}");
    match scientific.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        None => scientific.to_lowercase(),
        Some((_, power @ -4..6)) => trimmed(&format!("{number:.*}", (5 - power) as usize)),
        Some((digits, power)) => format!("{}e{power:+03}", trimmed(digits)),
    }
}
