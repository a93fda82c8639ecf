//! What source means: each case computes numbers in the simulator.

use phobos_ir::{Chip, Request};

use crate::sim::{Bench, source};

/// What one thread of `body` leaves in `out`, after `items`. `n` is 3, but not known at compile time.
#[track_caller]
fn check(items: &str, body: &str, expected: &[i32]) {
    let text = format!(
        "{items}\n@launch(32) kernel k(x: tensor<i32>[_], out: tensor<i32>[_]) {{
           if ctx.thread != 0 {{ return }}
           let n = x[0]
           {body}
         }}"
    );
    assert_eq!(run(source(&text), expected.len()), expected, "{body}");
}

fn run(request: Request, count: usize) -> Vec<i32> {
    Bench::new(Chip::SM_75).compute(request, &[bytemuck::cast_slice(&[3, 10, 20, 30])], count)
}

#[test]
fn operators_mean_the_same_at_compile_time_and_at_run_time() {
    let all = "[1 + 2 * N, -7 / N, -7 % N, 1 << N + 1, -16 >> N, N & 1 | 4 ^ 5, ~N, i32(N & 1 == 1), min(N, 2), abs(-N)]";
    for n in ["3", "n", "i32(3)"] {
        check("", &format!("out[0 :+ 10] = {}", all.replace('N', n)), &[7, -2, -1, 16, -2, 1, -4, 1, 2, 3]);
    }
}

#[test]
fn casts_convert_and_as_keeps_the_bits() {
    let body = "out[0 :+ 6] = [i32(f32(n) * -0.9), i32(u8(n + 254)), i32(i8(n + 252)), f32(n) as i32,
                  i32(((n << 8) as vec<u8, 4>)[1]), f16([1.0, f32(n)]) as i32]";
    check("", body, &[-2, 1, -1, 0x4040_0000, 3, 0x4200_3c00]);
}

#[test]
fn the_right_side_of_a_logical_operator_runs_only_if_needed() {
    let body = "var calls = 0
                fn counted() -> bool { calls += 1; return true }
                out[0] = i32(n > 100 && x[n + 100] == 0)
                out[1] = i32(n == 3 || 1 / (n - 3) == 0)
                out[2] = i32(n < 0 && counted()) + i32(n > 0 && counted())
                out[3] = calls";
    check("", body, &[0, 1, 1, 1]);
}

#[test]
fn loops_jump_alike_whether_or_not_they_are_unrolled() {
    for unroll in ["", "<unroll>", "<unroll 2>"] {
        let body = format!(
            "var total = 0
             for{unroll} i in range(1, 20, 2) {{
               if i == n {{ continue }}
               for{unroll} j in range(0, 4) {{ if j == n {{ break }}; total += 100 }}
               if i > 2 * n {{ break }}
               total += i
             }}
             out[0] = total
             while total > 0 {{ total -= 500 }}
             out[1] = total"
        );
        check("", &body, &[906, -94]);
    }
}

#[test]
fn a_variable_is_read_afresh_after_whatever_may_have_written_it() {
    let body = "var a = 1; var b = 1; var c = 1
                if n == 3 { a = 2 } else { b = 2 }
                for i in range(0, n) { out[3 + i] = c; c *= 2 }
                out[0 :+ 3] = [a, b, c]";
    check("", body, &[2, 1, 8, 1, 2, 4]);
}

#[test]
fn functions_return_early_and_work_on_references() {
    let items = "fn root(x: i32) -> i32 {
                   for<unroll> i in range(0, 8) { if i * i >= x { return i } }
                   return -1
                 }
                 fn swap<T>(var a: T, var b: T) { let old = a; a = b; b = old }
                 fn power(x: i32, n: int) -> i32 { return if n == 0 { 1 } else { x * power(x, n - 1) } }";
    let body = "var v = [n, 7]
                swap(v[0], v[1])
                out[0 :+ 4] = [root(n * 5), root(n * 100), power(n, 4), v[0]]
                out[4] = 9
                swap(out[4], v[1])
                out[5] = v[1]";
    check(items, body, &[4, -1, 81, 7, 3, 9]);
}

#[test]
fn closures_and_records_carry_state() {
    let items = "record Counter { next: fn, step: int }
                 record Pair { low: i32, high: vec<i32, 2> }
                 fn counter(step: int) -> Counter {
                   var count = 0
                   fn next() -> i32 { count += step; return count }
                   return Counter(next, step = step)
                 }";
    let body = "let a = counter(2); let b = counter(5)
                for i in range(0, n) { a.next() }
                var pair = Pair(a.next(), 0)
                if n > 0 { pair.high[1] = b.next() + b.step }
                out[0 :+ 3] = flatten([pair.low, pair.high])";
    check(items, body, &[8, 0, 10]);
}

#[test]
fn vectors_slice_broadcast_and_reduce() {
    let items = "fn last<T, N>(v: vec<T, N>) -> T { return v[N - 1] }";
    let body = "let grid = [[10 * row + column for column in range(0, 3)] for row in range(0, 2)] * n
                out[0 :+ 2] = grid[:, 1]
                out[2 :+ 2] = (grid + [100, 200])[1, 1:]
                out[4 :+ 4] = [sum(grid), last(x[1 :+ 3]), grid[n - 2, n - 1], len(x)]
                out[8 :+ 2] = i32(fma(f16(grid[0, 1 : 3]), f16(n), 0.5) * 2)";
    check(items, body, &[3, 33, 233, 236, 108, 30, 36, 4, 19, 37]);
}

#[test]
fn collectives_span_the_warp_or_the_block() {
    let text = "@launch(96) kernel k(x: tensor<i32>[_], out: tensor<i32>[_]) {
                  let v = ctx.thread * 7 % 50
                  let all = [sum<over ctx.lane>(ctx.lane), sum<over ctx.thread>(ctx.thread), argmax<over ctx.lane>(v),
                    argmax<over ctx.thread>(v), i32(any<over ctx.thread>(v == 0)), i32(all<over ctx.lane>(v > 5)),
                    i32(shuffle(i64(v) << 33, 1) >> 33), i32(shuffle_xor(f16(v), 1))]
                  if ctx.thread == 95 { out[0 :+ 8] = all }
                }";
    assert_eq!(run(source(text), 8), [496, 4560, 0, 7, 1, 0, 5, 8]);
}

#[test]
fn settings_choose_numbers_types_and_modules() {
    let text = "import \"lib/a.ph\" as a
                param M = a
                param T = i32
                @autotune(N in [2, 8]) @launch(32)
                kernel k(x: tensor<i32>[_], out: tensor<i32>[_]) { out[0] = M.apply(N) + size_of(T) }";
    let request = source(text)
        .with_file("lib/a.ph", "import \"../base.ph\"\nfn apply(n: int) -> int { return BASE * n }")
        .with_file("b.ph", "fn apply(n: int) -> int { return -n }")
        .with_file("base.ph", "param BASE = 100");
    assert_eq!(run(request.clone(), 1), [204]);
    assert_eq!(run(request.clone().set("BASE", 10).set("N", 8).set("T", "f16"), 1), [82]);
    assert_eq!(run(request.set("M", "b.ph"), 1), [2]);
}

#[test]
fn a_file_saved_on_windows_compiles_the_same() {
    let text =
        "// note\n@launch(32)\nkernel k(x: tensor<i32>[_], out: tensor<i32>[_]) {\n\tout[0] = x[1] // é\n}\n";
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("模型 é.PH");
    std::fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(run(Request::file(path), 1), [10]);
}

#[test]
fn the_contract_has_each_extent_once_and_the_fields_of_records() {
    let text = "record Pair { a: tensor<f32>[N, 4], gain: f32 }
                @aligned(N = 8) @grid(ceil_div(N, 8), M)
                kernel k(pair: Pair, b: tensor<f16>[M, N]) { b[0, 0] = pair.a[0, 0] * pair.gain }";
    let contract = source(text).lower(Chip::SM_80).unwrap().contract;
    assert_eq!(
        contract.parameters.iter().map(|p| p.name.as_str()).collect::<Vec<_>>(),
        ["pair.a", "pair.gain", "b"]
    );
    assert_eq!(
        contract.extents.iter().map(|e| (e.name.as_str(), e.multiple_of)).collect::<Vec<_>>(),
        [("N", 8), ("M", 1)]
    );
    assert!(contract.grid.is_some());
}
