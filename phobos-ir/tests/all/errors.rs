//! What the compiler says about source that is wrong, or hostile.

use phobos_ir::{Chip, Request};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::sim::source;

fn refusal(request: Request) -> String {
    request.lower(Chip::SM_75).expect_err("this should not compile").to_string()
}

fn kernel(body: &str) -> String {
    format!("kernel k(x: tensor<f32>[N], n: i32) {{\n{body}\n}}")
}

#[test]
fn an_error_shows_the_cause_the_line_and_a_caret() {
    let message = refusal(source(&kernel("  x[0] = 1.0 + missing")));
    let lines: Vec<&str> = message.lines().collect();
    assert!(lines[0].starts_with("`missing` is not defined") && lines[1] == " --> test.ph:2:16", "{message}");
    assert_eq!(lines[3..], ["2 |   x[0] = 1.0 + missing", "  |                ^^^^^^^"]);
}

#[test]
fn an_error_in_a_function_shows_the_call() {
    let request = source(&format!("import \"lib.ph\"\n{}", kernel("half(n)")));
    let message = refusal(request.with_file("lib.ph", "fn half<T>(v: T) -> T { return v * 0.5 }"));
    assert!(
        message.contains("lib.ph:1:") && message.contains("test.ph:3:1") && message.contains("called here"),
        "{message}"
    );
}

/// `mistakes.txt` has a title, a program and its message for each.
#[test]
fn wrong_programs_match_their_snapshots() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/all/mistakes.txt");
    let snapshot = std::fs::read_to_string(path).unwrap().replace('\r', "");
    let entries: Vec<&str> = snapshot.split("=== ").skip(1).collect();
    let anew = |entry: &&str| {
        let (title, rest) = entry.split_once('\n').unwrap();
        let (text, _) = rest.split_once("\n---\n").unwrap();
        format!("{title}\n{text}\n---\n{}\n\n", refusal(source(text)))
    };
    let fresh: Vec<String> = entries.iter().map(anew).collect();
    if std::env::var_os("PHOBOS_TEST_BLESS").is_some() {
        return std::fs::write(path, format!("=== {}", fresh.join("=== "))).unwrap();
    }
    assert!(entries.len() >= 30);
    for (entry, fresh) in entries.iter().zip(&fresh) {
        assert!(entry == fresh, "if this is right, set PHOBOS_TEST_BLESS:\n{fresh}");
    }
}

#[test]
fn each_mistake_is_named() {
    for (body, cause) in [
        ("let a = (1", "expected `)`"),
        ("let a = 12abc", "`12abc` is not a number"),
        ("let a = 1 let b = 2", "expected a new line or `;`"),
        ("x[0] = n", "expected `f32`, found `i32`"),
        ("let a = n + u32(n)", "cannot combine `i32` with `u32`"),
        ("let a = u8(n) + 256", "256 does not fit in `u8`"),
        ("let a = 1; a = 2", "declare it with `var`"),
        ("let a = [1, 2][2]", "from 0 to 1, found 2"),
        ("let a = [n, n] + [n, n, n]", "different lengths, 2 and 3"),
        ("let a = n / 0", "divides by zero"),
        ("let a = n << 32", "cannot be shifted by 32"),
        ("let a = n as f16", "sizes differ"),
        ("var a = x[0 :+ n]", "known at compile time"),
        ("for<unroll> i in range(0, n) { }", "known at compile time"),
        ("const c = n", "not known at compile time"),
        ("if n { }", "expected `bool`, found `i32`"),
        ("break", "outside any loop"),
        ("fn f() -> i32 { if n > 0 { return 1 } }; f()", "can end without returning"),
        ("fn f(t: tensor<f16>[_]) { }; f(x)", "expected `tensor<f16>[_]`, found `tensor<f32>[_]`"),
        ("let a = ctx.block.w", "has no member `w`"),
        ("let a = shuffle(n)", "the call is shuffle(value, lane)"),
        ("let a = dot(tile<f32>[4, 8](0.0), tile<f32>[4, 8](0.0))", "differ: 8 and 4"),
        ("let a = gather(x[ctx.warp :+ 8], iota(8))", "the same in every thread"),
        ("require(ctx.warps == 1, \"one warp only\")", "one warp only"),
    ] {
        let message = refusal(source(&kernel(body)));
        assert!(
            message.contains(cause) && message.contains('^'),
            "expected `{cause}` for `{body}` in:\n{message}"
        );
    }
}

#[test]
fn a_wrong_file_or_request_is_named() {
    let plain = kernel("");
    for (request, cause) in [
        (source(&format!("@fast\n{plain}")), "unknown attribute @fast"),
        (source(&format!("@launch(48)\n{plain}")), "no multiple of 32"),
        (source(&format!("import \"absent.ph\"\n{plain}")), "cannot read absent.ph"),
        (source(&format!("const A = B; const B = A\n@launch(A)\n{plain}")), "depends on itself"),
        (source(&format!("param P\n@launch(P)\n{plain}")), "must be set"),
        (source(&format!("param BM = 1\n{plain}")).set("bm", 2), "cannot set bm: its settings are BM"),
        (source(&format!("{plain}\nkernel other() {{}}")), "choose one of k, other"),
        (source(&plain).kernel("j"), "no kernel `j`, only k"),
        (source(""), "test.ph: it holds no kernel"),
        (Request::file("absent.ph"), "cannot read absent.ph"),
    ] {
        let message = refusal(request);
        assert!(message.contains(cause), "expected `{cause}` in:\n{message}");
    }
}

#[test]
fn runaway_source_is_refused_even_on_a_small_stack() {
    let cases = [
        (kernel(&format!("let a = {}1", "(".repeat(100_000))), "nests more than"),
        (kernel(&format!("let a = n{}", " + n".repeat(100_000))), "nests more than"),
        (kernel(&format!("let a = n{}", " as i32".repeat(100_000))), "nests more than"),
        (kernel(&"if n > 0 {".repeat(100_000)), "nests more than"),
        (format!("fn f() {{ f() }}\n{}", kernel("f()")), "nest more than"),
        (kernel("for<unroll> i in range(0, 4000000000) { }"), "unrolls more than"),
        (kernel("for<unroll> i in range(0, 60000) { for<unroll> j in range(0, 60000) { } }"), "too large"),
        (kernel(&format!("let a = [n, n]\n{}", "let a = [a, a]\n".repeat(60))), "too large"),
        (kernel("var a: vec<f32, 60000, 60000> = 0.0"), "at most 65536"),
        (kernel("for<unroll> i in range(0, 60000) { x[i :+ 65536] += 1.0 }"), "too large"),
        (kernel("for<unroll> i in range(0, 2000) { x[i :+ 65536] += 1.0 }"), "too large"),
        (
            kernel(
                "let A = x as tensor<f32>[n, n]; for<unroll> i in range(0, 2000) { A[0 :+ 64, 0 :+ 64] = dot(A[0 :+ 64, i :+ 32], A[i :+ 32, 0 :+ 64]) }",
            ),
            "too large",
        ),
        (
            kernel(&format!(
                "{} x[i] = sum<over ctx.lane>(x[0]) {}",
                "for<unroll 1024> i in range(0, n) {".repeat(4),
                "}".repeat(4)
            )),
            "too large",
        ),
        (
            kernel("for<unroll> i in range(0, 10000) { shared s: tensor<u8>[1]; s[0] = 1 }"),
            "buffers in shared memory",
        ),
        (
            kernel(
                "for<unroll> i in range(0, 60000) { const T: tensor<i32>[60000] = [i + j for j in range(0, 60000)] }",
            ),
            "too large",
        ),
        (
            kernel(
                "var v: vec<f32, 60000> = 0.0; for<unroll> i in range(0, 60000) { if n > i { v += 1.0 } }",
            ),
            "too large",
        ),
        (kernel(&"x[0] += 1.0\n".repeat(150_000)), "too large"),
        (kernel(&"x[0] += 1.0\n".repeat(200_000)), "limit of 2 MiB"),
    ];
    let check = move || {
        for (text, cause) in cases {
            let message = refusal(source(&text));
            assert!(message.contains(cause), "expected `{cause}` in:\n{message:.300}");
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(check).unwrap().join().unwrap();
}

const SAMPLE: &str = "record R { a : i32 , b : vec < f16 , 2 > } fn f < T , N > ( v : vec < T , N > , var r : R ) -> T { \
    r . a += N ; return v [ 0 ] } @ launch ( 64 ) @ grid ( M / 2 ) kernel k ( x : tensor < f32 > [ M , 64 ] , n : i32 ) { \
    shared s : tensor < f32 > [ 64 ] ; var r = R ( n , 0.0 ) ; var t = x [ 0 :+ 16 , : ] ; \
    for < unroll > i in range ( 0 , 2 ) { if n > i && x [ i , 0 ] < 1.0 { break } ; \
    s [ ctx . thread ] = f ( x [ ctx . lane , 0 :+ 4 ] , r ) + t [ 1 , ctx . lane ] } ; \
    x [ 0 :+ 16 , 0 :+ 16 ] = dot_t ( t , t ) * sum < over ctx . lane > ( f32 ( r . b as i32 ) ) }";

proptest! {
    #![proptest_config(Config { cases: 1500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn damaged_source_never_crashes_the_compiler(edits in prop::collection::vec(any::<[prop::sample::Index; 2]>(), 1..3)) {
        let words: Vec<&str> = SAMPLE.split(' ').collect();
        let mut damaged = words.clone();
        for [at, with] in edits {
            // A word gives way to one of its own kind, so that most cases get past the parser.
            let is_name = |word: &str| word.starts_with(char::is_alphanumeric);
            let at = at.index(words.len());
            let alike: Vec<&str> = words.iter().copied().filter(|word| is_name(word) == is_name(words[at])).collect();
            damaged[at] = alike[with.index(alike.len())];
        }
        if let Err(error) = source(&damaged.join(" ")).lower(Chip::SM_80) {
            let is_ours = ["bug in", "internal compiler"].iter().any(|words| error.to_string().contains(words));
            prop_assert!(!is_ours, "{error}\n{}", damaged.join(" "));
        }
    }
}
