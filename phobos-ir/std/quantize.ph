// Symmetric quantisation to int8: a value is its code, from -127 to 127, times a scale.

record Quantized { codes: any, scale: any }

// `peak` is the largest magnitude among the values that share a scale.
fn quantize_below(x: any, peak: any) -> Quantized {
  return Quantized(codes = i8(round(x * where(peak > 0.0, 127.0 / peak, 0.0))), scale = peak * (1.0 / 127.0))
}

// One scale for a thread's vector, or for a whole tile.
fn quantize<T>(x: T) -> Quantized { return quantize_below(x, max(abs(x))) }

// A scale for each row, as [rows, 1].
fn quantize_rows<ROWS, COLUMNS>(x: tile<f32>[ROWS, COLUMNS]) -> Quantized {
  return quantize_below(x, rowmax(abs(x)))
}

fn dequantize(quantized: Quantized) -> any { return f32(quantized.codes) * quantized.scale }
