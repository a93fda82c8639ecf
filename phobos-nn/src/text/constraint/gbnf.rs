//! Translates llama.cpp's GBNF to Lark, with the same language.
//!
//! GBNF has no lexer, while llguidance's takes the longest match and never goes back. So a grammar without recursion
//! becomes one terminal, which is fast, and any other has a lexeme for each character.

use std::collections::HashMap;

use crate::{Error, Result};

/// With each pair of brackets as a rule. The compiler recurses through them.
const MAX_RULES: usize = 16_384;
/// On one item, as in `a+?`. Each nests it deeper.
const MAX_REPEATS: usize = 8;
/// Stands before a rule's number until the case of the names, which makes them terminals or not, is known.
const RULE: char = '@';

pub(super) fn to_lark(source: &str) -> Result<String> {
    let mut reader = Reader { rest: source, rules: Vec::new(), numbers: HashMap::new() };
    reader.read().map_err(|cause| {
        let line = 1 + source[..source.len() - reader.rest.len()].matches('\n').count();
        Error::InvalidArgument(format!("the GBNF grammar is wrong at line {line}: {cause}"))
    })?;
    let root = reader.number("root").unwrap_or(usize::MAX);
    let undefined = reader.numbers.iter().filter(|&(_, &number)| reader.rules[number].expansion.is_empty());
    if let Some(name) = undefined.map(|(name, _)| name).min().or((root == usize::MAX).then_some(&"root")) {
        return Err(Error::InvalidArgument(format!("the GBNF grammar has no rule `{name}`")));
    }
    let rules =
        reader.rules.iter().enumerate().map(|(number, rule)| format!("{RULE}{number}: {}\n", rule.expansion));
    let lark = format!("start: {RULE}{root}\n") + &rules.collect::<String>();
    Ok(lark.replace(RULE, if is_recursive(&reader.rules) { "r" } else { "R" }))
}

#[derive(Default)]
struct Rule {
    expansion: String,
    uses: Vec<usize>,
}

/// Takes away the rules that no other uses. Those of a cycle stay.
fn is_recursive(rules: &[Rule]) -> bool {
    let mut users = vec![0usize; rules.len()];
    rules.iter().flat_map(|rule| &rule.uses).for_each(|&used| users[used] += 1);
    let mut unused: Vec<usize> = (0..rules.len()).filter(|&rule| users[rule] == 0).collect();
    while let Some(rule) = unused.pop() {
        for &used in &rules[rule].uses {
            users[used] -= 1;
            unused.extend((users[used] == 0).then_some(used));
        }
    }
    users.iter().any(|&count| count > 0)
}

/// A rule or a pair of brackets that is being read.
struct Open {
    number: usize,
    rule: Rule,
    /// Where the last item starts in the expansion, unless the present alternative has none.
    last_item: Option<usize>,
}

impl Open {
    fn new(number: usize) -> Open {
        Open { number, rule: Rule::default(), last_item: None }
    }

    fn push(&mut self, item: &str) {
        self.last_item = Some(self.rule.expansion.len());
        self.rule.expansion.extend([item, " "]);
    }

    fn push_rule(&mut self, number: usize) {
        self.rule.uses.push(number);
        self.push(&format!("{RULE}{number}"));
    }

    fn end_alternative(&mut self) {
        if self.last_item.take().is_none() {
            self.rule.expansion += "\"\"";
        }
    }
}

struct Reader<'a> {
    rest: &'a str,
    rules: Vec<Rule>,
    numbers: HashMap<&'a str, usize>,
}

type Read<T> = Result<T, String>;

impl<'a> Reader<'a> {
    fn read(&mut self) -> Read<()> {
        let mut open: Vec<Open> = Vec::new();
        loop {
            self.skip_space();
            let name = self.name();
            self.skip_space();
            let is_end = name.is_empty() && self.rest.is_empty();
            if is_end || !name.is_empty() && self.skip("::=") {
                if open.len() > 1 {
                    return Err("a `(` is not closed".into());
                }
                open.pop().into_iter().for_each(|rule| self.close(rule));
                if is_end {
                    return Ok(());
                }
                open.push(Open::new(self.number(name)?));
                continue;
            }
            let depth = open.len();
            let current = open.last_mut().ok_or("a rule must start with a name and `::=`")?;
            if !name.is_empty() {
                current.push_rule(self.number(name)?);
                continue;
            }
            match self.next()? {
                '"' => current.push(&self.literal()?),
                '[' => current.push(&self.class()?),
                '.' => current.push("/(?s:.)/"),
                '|' => {
                    current.end_alternative();
                    current.rule.expansion += "| ";
                }
                '(' => {
                    let number = self.new_rule()?;
                    current.push_rule(number);
                    open.push(Open::new(number));
                }
                ')' if depth > 1 => open.pop().into_iter().for_each(|group| self.close(group)),
                sign @ ('*' | '+' | '?' | '{') => {
                    let repeat = if sign == '{' { self.bounds()? } else { sign.into() };
                    let start = current.last_item.ok_or(format!("nothing stands before `{sign}`"))?;
                    let item = current.rule.expansion.split_off(start);
                    if item.starts_with(&"(".repeat(MAX_REPEATS)) {
                        return Err(format!(
                            "an item is over the limit of {MAX_REPEATS} signs of repetition"
                        ));
                    }
                    current.push(&format!("({item}){repeat}"));
                }
                '<' | '!' => return Err("tokens, such as `<[1000]>`, are not supported".into()),
                other => return Err(format!("`{other}` is unexpected")),
            }
        }
    }

    fn close(&mut self, mut open: Open) {
        open.end_alternative();
        self.rules[open.number] = open.rule;
    }

    fn new_rule(&mut self) -> Read<usize> {
        if self.rules.len() == MAX_RULES {
            return Err(format!("it is over the limit of {MAX_RULES} rules and groups"));
        }
        self.rules.push(Rule::default());
        Ok(self.rules.len() - 1)
    }

    fn number(&mut self, name: &'a str) -> Read<usize> {
        let number = self.numbers.get(name).copied().map_or_else(|| self.new_rule(), Ok)?;
        self.numbers.insert(name, number);
        Ok(number)
    }

    fn skip(&mut self, start: &str) -> bool {
        self.rest.strip_prefix(start).map(|rest| self.rest = rest).is_some()
    }

    fn skip_space(&mut self) {
        self.rest = self.rest.trim_start();
        while self.skip("#") {
            self.rest = self.rest.trim_start_matches(|c| !matches!(c, '\n' | '\r')).trim_start();
        }
    }

    fn name(&mut self) -> &'a str {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "-_".contains(c));
        let name = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        name
    }

    fn next(&mut self) -> Read<char> {
        let character = self.rest.chars().next().ok_or("it ends too soon")?;
        self.rest = &self.rest[character.len_utf8()..];
        Ok(character)
    }

    /// A character of a literal or a class, as a regular expression spells it.
    fn character(&mut self) -> Read<String> {
        let mut character = self.next()?;
        if character == '\\' {
            character = match self.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                mark @ ('x' | 'u' | 'U') => {
                    let count = if mark == 'x' {
                        2
                    } else if mark == 'u' {
                        4
                    } else {
                        8
                    };
                    let code = self
                        .rest
                        .get(..count)
                        .and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
                    let character =
                        code.ok_or(format!("`\\{mark}` needs {count} hexadecimal digits of a character"))?;
                    self.rest = &self.rest[count..];
                    character
                }
                sign if sign.is_ascii_punctuation() => sign,
                other => return Err(format!("`\\{other}` is no escape")),
            };
        }
        Ok(format!(r"\x{{{:x}}}", u32::from(character)))
    }

    fn literal(&mut self) -> Read<String> {
        let mut characters = String::new();
        while !self.skip("\"") {
            characters += &format!("/{}/ ", self.character()?);
        }
        Ok(if characters.is_empty() { "\"\"".into() } else { characters })
    }

    fn class(&mut self) -> Read<String> {
        let mut class = String::from(if self.skip("^") { "/[^" } else { "/[" });
        while !self.skip("]") {
            class += &self.character()?;
            if !self.rest.starts_with("-]") && self.skip("-") {
                class += &format!("-{}", self.character()?);
            }
        }
        // `[^]` is any character.
        Ok(if class == "/[^" { "/(?s:.)/".into() } else { class + "]/" })
    }

    fn bounds(&mut self) -> Read<String> {
        let wrong = "`{` needs one or two numbers and `}`";
        let (inside, rest) = self.rest.split_once('}').ok_or(wrong)?;
        let (min, max) = inside.split_once(',').unwrap_or((inside, inside));
        let number = |text: &str, absent: i32| {
            if text.trim().is_empty() { Some(absent) } else { text.trim().parse().ok() }
        };
        let (min, max) = number(min, 0).zip(number(max, i32::MAX)).ok_or(wrong)?;
        self.rest = rest;
        Ok(if max == i32::MAX { format!("{{{min},}}") } else { format!("{{{min},{max}}}") })
    }
}
