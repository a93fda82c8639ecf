//! Jinja set up as transformers sets it up, since that is what chat templates are written for.

use std::fmt::Write;
use std::thread;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::markers::ESCAPE;

/// The work that one rendering may do: hundreds of times what a real template needs for a full context.
const FUEL: u64 = 50_000_000;
/// Above the 128 to which JSON is parsed, so that any tool or call can be written again.
const MAX_JSON_DEPTH: usize = 160;
const MAX_JSON_INDENT: usize = 64;
/// MiniJinja limits the nesting of brackets and blocks, but recurses along any chain, such as `a + b + c`.
/// Real templates have under 1,000 links in all.
const MAX_LINKS: usize = 8192;
const LINKS: [&str; 15] = ["+", "-", "*", "/", "%", "~", "|", ".", "[", "(", "and", "or", "not", "if", "is"];
/// Room for a chain of them all. Untouched pages cost nothing.
const STACK_BYTES: usize = 128 << 20;

const NAME: &str = "template";

pub(super) struct Template(Environment<'static>);

impl Template {
    pub fn parse(source: &str) -> Result<Template, Error> {
        if LINKS.iter().flat_map(|link| source.matches(link)).nth(MAX_LINKS).is_some() {
            return Err(invalid(format!("it is over the limit of {MAX_LINKS} operators")));
        }
        thread::scope(|scope| {
            let parser = thread::Builder::new().name("phobos-template".into()).stack_size(STACK_BYTES);
            let parsing = parser.spawn_scoped(scope, || Template::compile(source));
            let parsing = parsing.map_err(|cause| invalid(format!("cannot start a thread: {cause}")))?;
            parsing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn compile(source: &str) -> Result<Template, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_filter("string", python_str);
        // Templates ask this of `tools`, and in Python `None` is not iterable.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now())
                .map_err(|error| invalid(error.to_string()))
        });
        // Jinja reads every line ending as a newline.
        let source = source.replace("\r\n", "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source))?;
        Ok(Template(environment))
    }

    pub fn render(&self, variables: Value) -> Result<String, Error> {
        self.0.get_template(NAME)?.render(variables)
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// `{% generation %}` only marks the assistant's text for training. Another block takes its place, so that
/// the whitespace around it is treated the same.
fn without_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let tag = rest.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some("generation") => rest.replacen("generation", "if true", 1),
            Some("endgeneration") => rest.replacen("endgeneration", "endif", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// Python's `str`. It differs from MiniJinja's in giving very large and very small floats an exponent.
fn python_str(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    let Some(float) = f64::try_from(value.clone()).ok().filter(|_| is_float) else {
        return value.to_string();
    };
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    if indent > Some(MAX_JSON_INDENT) {
        return Err(invalid("the indent of tojson is too large"));
    }
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let mut json = Json { text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    json.value(value, 0)?;
    Ok(json.text)
}

struct Json {
    text: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Json {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_JSON_DEPTH => return Err(invalid("the value is nested too deeply for tojson")),
            ValueKind::None => self.text.push_str("null"),
            ValueKind::Bool => write!(self.text, "{}", value.is_true())?,
            ValueKind::Number => self.text.push_str(&python_str(value)),
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            kind => return Err(invalid(format!("tojson cannot write a value of type {kind}"))),
        }
        Ok(())
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> Result<(), Error> {
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Vec<Value> = collection.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.text.push_str(&self.colon);
                self.value(&collection.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' && character != ESCAPE {
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .try_for_each(|unit| write!(self.text, "\\u{unit:04x}"))?;
            } else {
                self.text.push(character);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str) -> Result<String, Error> {
        Template::parse(source)?.render(Value::from(()))
    }

    #[test]
    fn tojson_writes_what_python_writes() {
        let value = r#"{% set v = {"z": "a<b & 'é😀'\n", "a": [1, 2.0, none, true, {}]} %}"#;
        for (call, expected) in [
            ("tojson", r#"{"z": "a<b & 'é😀'\n", "a": [1, 2.0, null, true, {}]}"#),
            (
                "tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':'))",
                r#"{"a":[1,2.0,null,true,{}],"z":"a<b & '\u00e9\ud83d\ude00'\n"}"#,
            ),
            (
                "tojson(indent=1, ensure_ascii=False)",
                "{\n \"z\": \"a<b & 'é😀'\\n\",\n \"a\": [\n  1,\n  2.0,\n  null,\n  true,\n  {}\n ]\n}",
            ),
        ] {
            assert_eq!(render(&format!("{value}{{{{ v | {call} }}}}")).unwrap(), expected);
        }
    }

    #[test]
    fn whitespace_and_generation_blocks_follow_transformers() {
        let source = "  {% if true %}\r\na\r\n  {%- generation %}\n{{ ' b '.strip() }}{% endgeneration %}{% endif %}\n";
        assert_eq!(render(source).unwrap(), "ab");
    }

    #[test]
    fn none_is_not_iterable() {
        assert_eq!(render("{{ none is iterable }} {{ [] is iterable }}").unwrap(), "False True");
    }

    #[test]
    fn the_date_is_available() {
        assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() >= 2024);
    }

    #[test]
    fn long_chains_and_deep_nesting_overflow_no_stack() {
        let check = || {
            for (start, link, end) in [
                ("{{ 1", "+1", " }}"),
                ("{{ ", "not ", "a }}"),
                ("{{ a", "|string", " }}"),
                ("{% if a %}", "{% elif a %}", "{% endif %}"),
            ] {
                let chain = |length: usize| render(&[start, &link.repeat(length), end].concat());
                chain(MAX_LINKS / 4).unwrap();
                assert!(chain(100_000).unwrap_err().to_string().contains("8192 operators"));
            }
            render(&format!("{{{{ {}1 }}}}", "-".repeat(MAX_LINKS))).unwrap();
            for source in [
                "{{ ".to_owned() + &"(".repeat(1000),
                "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
            ] {
                assert!(render(&source).unwrap_err().to_string().contains("recursion"));
            }
        };
        thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
    }

    #[test]
    fn an_endless_template_runs_out_of_fuel() {
        let mut template =
            Template::parse("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
                .unwrap();
        assert_eq!(template.0.fuel(), Some(FUEL));
        template.0.set_fuel(Some(FUEL / 100));
        assert_eq!(template.render(Value::from(())).unwrap_err().kind(), ErrorKind::OutOfFuel);
    }
}
