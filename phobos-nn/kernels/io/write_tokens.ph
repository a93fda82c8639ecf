// The last kernel of a pass: writes its tokens to pinned host memory, and to `last_tokens` for the next pass, which may
// be queued already.

import "../sampling/argmax_key.ph"
import "constants.ph"

@launch(64)
@grid(1)
kernel write_tokens(
  best: tensor<u64>[OUTPUTS],
  failed: tensor<u32>[1],
  next_buffer: tensor<i32>[1],
  last_tokens: tensor<u32>[_],
  // Double-buffered. Each buffer has `failed` and then the tokens.
  host_tokens: tensor<u32>[2, _],
) {
  wait_for_previous()
  let buffer = next_buffer[0]
  for at in range(ctx.thread, OUTPUTS, ctx.threads) {
    let key = best[at]
    // The next pass runs even if these logits were not finite, so it needs a valid token.
    last_tokens[at] = where(is_finite(key), token_of(key), 0)
    host_tokens[buffer, 1 + at] = where(is_finite(key), token_of(key), NO_TOKEN)
  }
  barrier()
  if ctx.thread == 0 {
    host_tokens[buffer, 0] = failed[0]
    next_buffer[0] = 1 - buffer
  }
}
