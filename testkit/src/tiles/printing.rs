//! Kernels that print and assert, with what they say on any device.

pub const SOURCE: &str = r#"@launch(64) @grid(1)
kernel talk(n: i32) {
  let x = f32(n)
  assert(iota(100) < 100 + n)
  if ctx.thread == 33 {
    print("thread {}: 100% of {}, größe {}", ctx.thread, [n, -n], n > 0)
    print("{} {} {}", i8(-n), u64(-n), i64(n) << 40)
    print("{} {} {} {}", x / 7.0, f16(x), f64(x) * 1e10, [[x * 1e-5, x * 1e-4], [x * 333333.3, x * 1e5]])
    print("{} {}", x * 0.0, -x * INFINITY)
  }
  if ctx.thread == 40 { assert(n < 5, "n is small") }
}"#;

/// For `n` = 3.
pub const PRINTED: &str = "thread 33: 100% of [3, -3], größe 1
-3 18446744073709551613 3298534883328
0.428571 3 3e+10 [[3e-05, 0.0003], [1e+06, 300000]]
0 -inf
";
