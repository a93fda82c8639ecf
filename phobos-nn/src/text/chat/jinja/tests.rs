use std::thread;

use super::*;

fn render(source: &str) -> Result<String, Error> {
    Template::parse(source).unwrap()?.render(Value::from(()))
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
    let source =
        "  {% if true %}\r\na\r\n  {%- generation %}\n{{ ' b '.strip() }}{% endgeneration %}{% endif %}\n";
    assert_eq!(render(source).unwrap(), "ab");
}

#[test]
fn a_template_may_be_saved_by_any_editor() {
    let source = "\u{FEFF}{#\u{A0}it's #}{{\u{A0}'a\u{A0}\\'}}'\u{2003}}}\u{A0}\r{%\u{A0}if\u{A0}true\u{A0}%}b{% endif %}\r\n";
    assert_eq!(render(source).unwrap(), "a\u{A0}'}}\u{A0}\nb");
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
        for source in
            ["{{ ".to_owned() + &"(".repeat(1000), "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into()]
        {
            assert!(render(&source).unwrap_err().to_string().contains("recursion"));
        }
    };
    thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

/// Sets `ns.a` to `first`, and then to `next` again and again.
fn growing(first: &str, next: &str) -> String {
    format!(
        "{{% set ns = namespace(a={first}) %}}{{% for i in range(9999) %}}{{% set ns.a = {next} %}}{{% endfor %}}\
         {{{{ ns.a }}}}"
    )
}

#[test]
fn no_template_takes_the_host_down() {
    let cases = [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".into(), "fuel"),
        (growing("[]", "[ns.a]"), "160 deep"),
        (growing("{}", "{'a': ns.a}"), "160 deep"),
        (growing("{}", "dict(a=ns.a)"), "160 deep"),
        (growing("[1]", "ns.a | batch(1)"), "160 deep"),
        (growing("[1]", "[ns.a, ns.a]"), "fuel"),
        (growing("(1,)", "(ns.a, ns.a)"), "fuel"),
        (growing("'x'", "ns.a ~ ns.a"), "16 MiB"),
        (growing("1", "ns"), "cannot be kept"),
        (growing("1", "loop"), "cannot be kept"),
        (growing("1", "namespace(a=ns)"), "cannot be kept"),
        (growing("1", "loop.changed(loop)"), "cannot be kept"),
        ("{% set a = [1] %}".to_owned() + &"{% set a = [a, a] %}".repeat(60) + "{{ {a: 1} }}", "fuel"),
        ("{% set n = namespace() %}{% set n.a = 'x' * 9000000 %}{% set n.b = n.a %}".into(), "16 MiB"),
        ("{{ ['x' * 1000000] * 9999 }}".into(), "16 MiB"),
        ("{{ ([[1] * 99000000] * 99000000) ~ '' }}".into(), "fuel"),
        ("{{ ([[1]] * 999) | map('batch', 9999999, 1) | length }}".into(), "fuel"),
        ("{{ ([[1]] * 999) | map('slice', 999999) | length }}".into(), "fuel"),
        ("{{ range(9999) | tojson(separators=('x' * 1000000, '')) }}".into(), "16 MiB"),
        ("{{ '{:}<99999999999}'.format(1) }}".into(), "16 MiB"),
        ("{{ ('{0}' * 9999).format('x' * 999999) }}".into(), "16 MiB"),
        ("{{ ('%(a)s' * 9999) | format({'a': 'x' * 999999}) }}".into(), "16 MiB"),
        ("{{ ('a' * 999999).strip('b' * 999999 ~ 'a') }}".into(), "fuel"),
        ("{{ ('a' * 999999) | trim('b' * 999999 ~ 'a') }}".into(), "fuel"),
        ("{{ strftime_now('%255Y' * 9999) }}".into(), "1024 bytes"),
        ("{% include 'template' %}".into(), "not found"),
        ("{% block a %}{{ self.a() }}{% endblock %}".into(), "not found"),
    ];
    let check = move || {
        for (source, cause) in cases {
            let mut template = Template::parse(&source).unwrap().unwrap();
            // Less fuel gives the same refusals sooner.
            template.runtime.set_fuel(template.runtime.fuel().map(|fuel| fuel / 4));
            let error = template.render(Value::from(())).map(|text| text.len()).unwrap_err().to_string();
            assert!(error.contains(cause), "{source}: {error}");
        }
        // Each slice would hold the one before it.
        assert_eq!(render(&growing("[1]", "ns.a[:]")).unwrap(), "[1]");
    };
    thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn the_guards_change_no_result() {
    for (source, expected) in [
        (
            "{{ 2 ** 3 * 2 }} {{ '=' * 3 }} {{ 7 // 2 * -2 }} {{ [1] * 2 }} 2 * 3 {{ '*' }}",
            "16 === -6 [1, 1] 2 * 3 *",
        ),
        ("{% macro f(a, b) %}{{ a * b }}{% endmacro %}{{ f(*[2, 3]) }}{{ f(2, *[4]) }}", "68"),
        ("{% set a = 1 %}{{ (a, [a], {'z': a, 'b': (a,)}) }}", "(1, [1], {'z': 1, 'b': (1,)})"),
        (
            "{% macro f(n) %}{{ n.a }}{% endmacro %}{% set n = namespace() %}{% set n.a = 2 %}{{ f(n=n) }}",
            "2",
        ),
        ("{% for a in [1, 1, 2] if a %}{{ loop.changed(a, 0) }}{% endfor %}", "TrueFalseTrue"),
        ("{% for a in [[[]], []] recursive %}({{ loop(a) ~ '' }}){% endfor %}", "(())()"),
        (
            "{% for g in [{'a': 1}, {'a': 1}] | groupby('a') %}{{ g.grouper }}{{ g.list | length }}{% endfor %}",
            "12",
        ),
        (
            "{{ '{}{a:>3}'.format(1, a=2) }} {{ '%s%3d' | format('a', 1) }} {{ '-a-' | trim('-') }}",
            "1  2 a  1 a",
        ),
        ("{{ [1, 2, 3] | batch(2, 0) | list }}{{ [1, 2] | slice(2) | list }}", "[[1, 2], [3, 0]][[1], [2]]"),
    ] {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn a_refusal_names_the_line() {
    let error = render("{% set n = namespace() %}\n\n{% set n.a = n %}\n{{ n }}").unwrap_err();
    assert_eq!(error.line(), Some(3));
}
