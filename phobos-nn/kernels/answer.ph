// Ends a pass: gives its tokens to the host, and keeps them for the next pass, which may be queued already.

import "ranks.ph"

const NO_TOKEN = 0xffffffff

@launch(64)
@grid(1)
kernel answer(
  best: tensor<u64>[ANSWERS],
  failed: tensor<u32>[1],
  turn: tensor<i32>[1],
  chosen: tensor<u32>[_],
  // For each turn, `failed` and then the tokens.
  outbox: tensor<u32>[2, _],
) {
  wait_for_previous()
  let side = turn[0]
  for at in range(ctx.thread, ANSWERS, ctx.threads) {
    let rank = best[at]
    // The next pass runs whatever happened here, so it needs some token.
    chosen[at] = where(is_finite(rank), token_of(rank), 0)
    outbox[side, 1 + at] = where(is_finite(rank), token_of(rank), NO_TOKEN)
  }
  barrier()
  if ctx.thread == 0 {
    outbox[side, 0] = failed[0]
    turn[0] = 1 - side
  }
}
