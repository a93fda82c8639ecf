// Flash attention in which a query sees only the keys up to its own position.
import "attention_f16.ph"

@autotune(BM in [128, 64], BN in [if chip.wgmma { 128 } else { 64 }, 32, 64])
@launch(2 * BM)
@grid(ceil_div(S, BM), H)
@tensorcore
@dynshared
kernel causal(Q: tensor<f16>[H, S, D], K: tensor<f16>[H, S, D], V: tensor<f16>[H, S, D], O: tensor<f16>[H, S, D]) {
  let head = ctx.block.y
  // The last queries take longest, so they start first.
  let top = (ctx.blocks.x - 1 - ctx.block.x) * BM
  O[head, top :+ BM, :] = attend(Q[head], K[head], V[head], top, BM, BN, causal = true)
}
