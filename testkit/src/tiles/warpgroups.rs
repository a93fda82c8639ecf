//! Products in the shapes that `wgmma` takes, by each route that their operands have to it.

use phobos_ir::Scalar::{self, BF16, F16, F32};

use super::case::{Case, Tensor};
use super::examples::inner;

/// `C = A B`, where either operand may lie transposed in memory.
const PRODUCT: &str =
    "param BM; param BN; param BK; param T; param THREADS; param ALIGN; param TA; param TB; param DEPTH
    @launch(THREADS)
    @grid(ceil_div(M, BM), ceil_div(N, BN))
    @aligned(AC = ALIGN, BC = ALIGN)
    @pipeline(DEPTH)
    @tensorcore(f16)
    @dynshared
    kernel product(A: tensor<T>[AR, AC], B: tensor<T>[BR, BC], C: tensor<f32>[M, N], depth: i32) {
      let top = ctx.block.x * BM
      let left = ctx.block.y * BN
      var total: tile<f32>[BM, BN] = 1.0
      for k in range(0, depth, BK) {
        let a = if TA { transpose(A[k :+ BK, top :+ BM]) } else { A[top :+ BM, k :+ BK] }
        total += if TB { dot_t(a, B[left :+ BN, k :+ BK]) } else { dot(a, B[k :+ BK, left :+ BN]) }
      }
      C[top :+ BM, left :+ BN] = total
    }";

/// A tile's rows, columns and depth; threads; and buffers.
type Tiling = ([usize; 3], usize, usize);

fn product(element: Scalar, [m, n, k]: [usize; 3], tiling: Tiling, turned: [bool; 2]) -> Case {
    let ([bm, bn, bk], threads, buffers) = tiling;
    let (a, b) = (Tensor::random(element, &[m, k], 1), Tensor::random(element, &[k, n], 2));
    let c = Tensor::matrix(F32, m, n, |i, j| 1.0 + inner(a.row(i), |k| b.at(k, j)));
    let [a, b] = [(a, turned[0]), (b, turned[1])].map(|(x, turned)| match turned {
        true => Tensor::matrix(element, x.shape[1], x.shape[0], |i, j| x.at(j, i)),
        false => x,
    });
    let align = if (a.shape[1] | b.shape[1]) % 8 == 0 { 8 } else { 1 };
    let case = Case::new("product", PRODUCT).set("BM", bm).set("BN", bn).set("BK", bk).set("T", element);
    let case = case.set("THREADS", threads).set("DEPTH", buffers).set("ALIGN", align);
    // One round runs even if the tensors are empty.
    case.set("TA", turned[0]).set("TB", turned[1]).input(&a).input(&b).output(c).scalar(k.max(1) as i32)
}

pub fn operand_routes() -> Vec<Case> {
    vec![
        // By TMA: each order in memory, each swizzle, and each way to share the sums.
        product(F16, [72, 72, 328], ([64, 64, 64], 128, 2), [false, false]),
        product(BF16, [136, 24, 168], ([128, 24, 32], 128, 3), [false, true]),
        product(F16, [128, 88, 72], ([128, 80, 16], 256, 4), [true, false]),
        product(F16, [64, 256, 136], ([64, 256, 128], 256, 2), [true, true]),
        product(F16, [64, 128, 96], ([64, 128, 48], 256, 3), [false, false]),
        product(F16, [192, 40, 48], ([192, 32, 16], 128, 2), [false, false]),
        product(F16, [64, 16, 48], ([64, 16, 16], 128, 8), [false, false]),
        product(F16, [8, 8, 0], ([64, 8, 16], 128, 2), [false, false]),
        // By `cp.async` or narrower loads, through registers, and with no pipeline.
        product(F16, [65, 66, 100], ([64, 64, 32], 128, 3), [false, false]),
        product(F16, [65, 67, 99], ([64, 128, 32], 128, 2), [true, false]),
        product(F32, [72, 136, 168], ([64, 128, 32], 256, 2), [false, false]),
        product(F32, [67, 33, 21], ([64, 32, 32], 128, 2), [true, true]),
        product(F32, [64, 128, 264], ([64, 128, 128], 128, 2), [false, true]),
        product(F16, [64, 64, 72], ([64, 64, 32], 128, 1), [false, true]),
    ]
}

/// A loop that is entered again finds its ring as it left it, however many rounds it ran.
pub fn nested_loops() -> Vec<Case> {
    let kernel = "param T; param HALVE
    @grid(1)
    @tensorcore(f16)
    @dynshared
    kernel prefixes(A: tensor<T>[G, H, 64, 96], B: tensor<T>[96, 32], C: tensor<f16>[G, H, 64, 32]) {
      for g in range(0, G) {
        for h in range(0, H) {
          var total: tile<f32>[64, 32] = 0.0
          var squares: tile<f32>[64, 32] = 0.0
          for k in range(0, (g * H + h) * 16, 16) {
            var a = A[g, h, :, k :+ 16]
            total += dot(a, B[k :+ 16, :])
            if HALVE { squares += 0.5 * dot(a, B[0 :+ 16, :]) } else { squares += dot(a, B[k :+ 16, :]) }
          }
          C[g, h, :, :] = total + squares
        }
      }
    }";
    let case = |(element, halve): (Scalar, bool)| {
        let (a, b) = (Tensor::random(element, &[2, 3, 64, 96], 1), Tensor::random(element, &[96, 32], 2));
        let c = Tensor::matrix(F16, 6 * 64, 32, |i, j| {
            let second = |k: usize| if halve { 0.5 * b.at(k % 16, j) } else { b.at(k, j) };
            inner(&a.row(i)[..i / 64 * 16], |k| b.at(k, j) + second(k))
        });
        let case = Case::new("prefixes", kernel).set("T", element).set("HALVE", halve);
        case.input(&a).input(&b).output(c.reshaped(&[2, 3, 64, 32]))
    };
    [(F16, false), (F16, true), (F32, false)].map(case).into()
}
