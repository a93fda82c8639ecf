//! Rewrites a JSON schema, as zod and pydantic write them, into an equal one that llguidance takes.

use serde_json::{Map, Value as Json};

use crate::Result;
use crate::error::require;

/// In one schema. Any of an object's optional properties may come next, which the parser's limits must allow for.
pub(super) const MAX_PROPERTIES: usize = 5000;

/// The formats that llguidance keeps by itself. To JSON Schema, one that a validator does not know is an annotation.
const NATIVE_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// How zod's patterns for these formats start. They look ahead, which no grammar can, and [`format_pattern`] is narrower.
const ZOD_PATTERNS: [(&str, &str); 3] = [
    ("duration", r"^P(?:(\d+W)|(?!.*W)"),
    ("email", r"^(?!\.)(?!.*\.\.)"),
    ("hostname", r"^(?=.{1,253}\.?$)"),
];

/// A pattern that only strings of this format match, as do all usual ones.
pub(crate) fn format_pattern(format: &str) -> Option<String> {
    const DATE: &str =
        "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    const TIME: &str =
        r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
    const SPAN: &str = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    const HEX: &str = "[0-9A-Fa-f]";
    let groups = |most: usize| {
        if most == 0 { String::new() } else { format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{}}})?", most - 1) }
    };
    let pattern = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            format!("P([0-9]+W|{SPAN}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({SPAN})?)")
        }
        "email" => format!(r"[A-Za-z0-9_+-]+(['.][A-Za-z0-9_+-]+)*@({LABEL}\.)+[A-Za-z]{{2,}}"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => (0..8).fold(format!("{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}"), |pattern, before| {
            format!("{pattern}|{}::{}", groups(before), groups(7 - before))
        }),
        "uri" => {
            let part = format!("([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*");
            format!("[A-Za-z][A-Za-z0-9+.-]*:{part}(#{part})?")
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        _ => {
            let version: u8 =
                format.strip_prefix("uuid")?.parse().ok().filter(|version| (1..=8).contains(version))?;
            format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-[89ABab]{HEX}{{3}}-{HEX}{{12}}")
        }
    };
    Some(format!("^({pattern})$"))
}

/// A Lark expression for the strings in which a schema's `pattern` finds a match. It uses the terminal `ANY`.
pub(crate) fn search_terminal(pattern: &str) -> String {
    let (mut branches, mut depth, mut in_class) = (vec![String::new()], 0usize, false);
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        if character == '|' && depth == 0 && !in_class {
            branches.push(String::new());
            continue;
        }
        let branch = branches.last_mut().expect("there is one from the start");
        match character {
            // JavaScript's classes are ASCII, and it has no anchor in an escape.
            '\\' => match characters.next().unwrap_or('\\') {
                'd' => *branch += "[0-9]",
                'D' => *branch += "[^0-9]",
                'w' => *branch += "[0-9A-Za-z_]",
                'W' => *branch += "[^0-9A-Za-z_]",
                '$' => *branch += r"\x24",
                other => branch.extend(['\\', other]),
            },
            '/' | '\n' => *branch += &format!(r"\x{:02x}", character as u8),
            _ => branch.push(character),
        }
        match character {
            '[' | ']' => in_class = character == '[',
            '(' if !in_class => depth += 1,
            ')' if !in_class => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    let terminal = |branch: &String| {
        let (before, branch) = branch.strip_prefix('^').map_or(("ANY", &branch[..]), |rest| ("", rest));
        let (branch, after) = branch.strip_suffix('$').map_or((branch, "ANY"), |rest| (rest, ""));
        format!("{before} /(?:{branch})/ {after}")
    };
    format!("({})", branches.iter().map(terminal).collect::<Vec<_>>().join(" | "))
}

/// What `schema` refers to in `whole`, or else itself.
pub(crate) fn resolve<'a>(schema: &'a Json, whole: &'a Json) -> &'a Json {
    schema["$ref"].as_str().and_then(|path| whole.pointer(path.strip_prefix('#')?)).unwrap_or(schema)
}

pub(crate) fn prefix_references(schema: &mut Json, prefix: &str) {
    visit(schema, &mut |schema| {
        if let Some(Json::String(path)) = schema.get_mut("$ref")
            && path.starts_with('#')
        {
            path.replace_range(..1, prefix);
        }
    });
}

pub(super) fn normalized(whole: &Json) -> Result<Json> {
    let (mut schema, mut properties) = (whole.clone(), 0);
    visit(&mut schema, &mut |schema| {
        drop_idle_keywords(schema);
        rewrite_format(schema);
        // The tag of each choice makes it the only one that fits, which llguidance cannot see through references.
        if schema.contains_key("discriminator")
            && !schema.contains_key("anyOf")
            && let Some(choices) = schema.shift_remove("oneOf")
        {
            schema.insert("anyOf".into(), choices);
        }
        rewrite_property_names(schema, whole);
        properties += schema.get("properties").and_then(Json::as_object).map_or(0, Map::len);
    });
    require(properties <= MAX_PROPERTIES, || {
        format!("a schema may have {MAX_PROPERTIES} properties, and this has {properties}")
    })?;
    Ok(schema)
}

/// Calls `change` on each schema in `schema`, the inner ones first. Names and values that look like keywords are none.
fn visit(schema: &mut Json, change: &mut impl FnMut(&mut Map<String, Json>)) {
    let Json::Object(keywords) = schema else { return };
    for (keyword, value) in keywords.iter_mut() {
        let inner: Vec<&mut Json> = match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Json::Object(named)) => {
                named.values_mut().collect()
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Json::Array(listed)) => {
                listed.iter_mut().collect()
            }
            ("items" | "additionalItems" | "additionalProperties" | "propertyNames", one) => vec![one],
            _ => continue,
        };
        for schema in inner {
            // zod's spelling of a value that cannot be there.
            if schema.get("not").is_some_and(allows_all) {
                *schema = false.into();
            }
            visit(schema, change);
        }
    }
    change(keywords);
}

fn allows_all(schema: &Json) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

fn drop_idle_keywords(schema: &mut Map<String, Json>) {
    schema.retain(|keyword, value| match keyword.as_str() {
        "uniqueItems" | "not" => *value != false,
        "unevaluatedProperties"
        | "unevaluatedItems"
        | "dependencies"
        | "dependentRequired"
        | "dependentSchemas" => !allows_all(value),
        "minProperties" => *value != 0,
        _ => true,
    });
}

fn rewrite_format(schema: &mut Map<String, Json>) {
    let Some(format) = schema.get("format").and_then(Json::as_str).map(String::from) else { return };
    let pattern = schema.get("pattern").and_then(Json::as_str);
    let is_native = NATIVE_FORMATS.contains(&format.as_str());
    let is_zods = |pattern: &str| {
        ZOD_PATTERNS.iter().any(|&(name, start)| name == format && pattern.starts_with(start))
    };
    let is_replaced = pattern.map_or(!is_native, is_zods);
    if let Some(pattern) = format_pattern(&format).filter(|_| is_replaced) {
        schema.insert("pattern".into(), pattern.into());
    }
    if is_replaced || !is_native {
        schema.shift_remove("format");
    }
}

/// Says the same with `properties` or `patternProperties`, where it can.
fn rewrite_property_names(schema: &mut Map<String, Json>, whole: &Json) {
    let Some(names) = schema.get("propertyNames").map(|names| resolve(names, whole)) else { return };
    let is_understood = *names != false
        && ["not", "anyOf", "oneOf", "allOf", "if", "$ref"]
            .iter()
            .all(|keyword| names.get(keyword).is_none());
    let listed = names["enum"].as_array().cloned().or_else(|| Some(vec![names.get("const")?.clone()]));
    let pattern =
        names["pattern"].as_str().map(String::from).or_else(|| format_pattern(names["format"].as_str()?));
    let length = match ["minLength", "maxLength"].map(|keyword| names[keyword].as_u64()) {
        [None | Some(0), None] => None,
        [min, max] => Some(format!(
            r"^[\s\S]{{{},{}}}$",
            min.unwrap_or(0),
            max.map(|max| max.to_string()).unwrap_or_default()
        )),
    };
    let is_record =
        ["properties", "patternProperties"].iter().all(|&keyword| schema.get(keyword).is_none_or(allows_all));
    let (keyword, keys) = match (listed, pattern, length) {
        _ if !is_understood => return,
        (None, None, None) => return drop(schema.shift_remove("propertyNames")),
        (Some(keys), None, None) if is_record => {
            ("properties", keys.iter().filter_map(Json::as_str).map(String::from).collect())
        }
        (None, Some(pattern), None) | (None, None, Some(pattern)) if is_record => {
            ("patternProperties", vec![pattern])
        }
        _ => return,
    };
    let values = schema.insert("additionalProperties".into(), false.into()).unwrap_or(true.into());
    schema.insert(keyword.into(), keys.into_iter().map(|key: String| (key, values.clone())).collect());
    schema.shift_remove("propertyNames");
}
