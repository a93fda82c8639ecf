//! A gated delta net, with the projection that feeds it.

use super::Stage;
use super::projection::{Epilogue, MIXER_OUTPUT, Prologue, WIDE};
use crate::Result;
use crate::backend::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::backend::gpu::kernels::Variant;
use crate::backend::gpu::plan::{Fuser, unfusable};
use crate::backend::kernel_constants::delta_net::{CHUNK, CHUNK_MATRICES, ROW_FACTORS};
use crate::graph::{DeltaShape, NodeId, Op};

const HEAD_SIZES: [usize; 3] = [32, 64, 128];
/// The convolution's window lies in registers.
const MAX_TAPS: usize = 8;
/// The most value dimensions that a block of `prefill_scan.ph` takes.
const SLICE: usize = 64;

struct Delta {
    shape: DeltaShape,
    /// The width of the projection, and where the channels, gate, beta and alpha start in it.
    projected: usize,
    offsets: Vec<usize>,
    arguments: Arguments,
}

pub(in crate::backend::gpu) fn fuse(fuser: &mut Fuser, node: NodeId) -> Result<Prologue> {
    let graph = fuser.graph;
    let Op::DeltaNet { mixed, gate, beta, alpha, layer, ref net } = graph[node].op else {
        return unfusable("this model's delta net");
    };
    let shape = net.shape;
    if !HEAD_SIZES.contains(&shape.size) {
        return unfusable(format!("a delta net with heads of {}: they take {HEAD_SIZES:?}", shape.size));
    }
    if !(2..=MAX_TAPS).contains(&shape.taps) {
        return unfusable(format!("a convolution of length {}: they take 2 to {MAX_TAPS}", shape.taps));
    }
    if graph.state_layers.iter().any(|&other| other != shape) {
        return unfusable("delta nets of different shapes in one model");
    }

    let (input, pieces) = fuser.products(&[mixed, gate, beta, alpha])?;
    let (input, stack) = (fuser.input(input)?, fuser.stack(pieces)?);
    let (projected, offsets) = (stack.outputs(), stack.offsets.clone());
    let epilogue = Epilogue::store(WIDE, &stack);
    fuser.project("delta_in", input, stack, epilogue);

    let by_tap = (0..shape.taps).flat_map(|tap| net.convolution.iter().skip(tap).step_by(shape.taps));
    let rates = net.decay_rate.iter().zip(&*net.alpha_bias).map(|(&rate, &bias)| [rate, bias]);
    let arguments = (Arguments::new().tensor("net.projected", WIDE.rows(projected)))
        .tensor("net.taps", fuser.constant(&by_tap.copied().collect::<Vec<_>>()))
        .tensor("net.rates", fuser.constant(&rates.collect::<Vec<_>>()))
        .tensor("net.gain", fuser.constant(&net.gain))
        .scalar("net.epsilon", net.epsilon)
        .scalar("net.layer", layer as i32)
        .extent("LAYERS", graph.state_layers.len());
    fuser.push(Delta { shape, projected, offsets, arguments });
    Ok(Prologue::plain(MIXER_OUTPUT, shape.value_width()))
}

impl Delta {
    fn variant(&self, file: &'static str) -> Variant {
        let DeltaShape { key_heads, value_heads, size, taps } = self.shape;
        let variant = (Variant::of(file).set("KEY_HEADS", key_heads).set("VALUE_HEADS", value_heads))
            .set("HEAD_DIM", size)
            .set("TAPS", taps)
            .set("PROJECTED", self.projected);
        let names = ["CHANNELS_AT", "GATE_AT", "BETA_AT", "ALPHA_AT"].into_iter();
        names.zip(&self.offsets).fold(variant, |variant, (name, offset)| variant.set(name, offset))
    }
}

impl Stage for Delta {
    fn call(&self, calls: &mut Calls) {
        let (pass, heads) = (calls.shape, self.shape.value_heads);
        let output = Arguments::new().tensor("output", MIXER_OUTPUT.rows(self.shape.value_width()));
        if pass.decode_rows > 0 {
            let arguments = self.arguments.clone().and(&output).extent("SEQUENCES", pass.decode_rows);
            let grid = Grid::Blocks([calls.multiprocessors.max(heads * pass.decode_rows), 1]);
            calls.call("delta", self.variant("delta_net/decode"), pass.decode_rows, arguments, grid);
        }
        if pass.prefills > 0 {
            let halves = |name, width: usize| Place::Rows(Buffer(name), width * size_of::<half::f16>());
            let net = self.arguments.clone().extent("SEQUENCES", pass.decode_rows + pass.prefills);
            let chunks = Arguments::new().extent("CHUNKS", pass.chunks);
            let prepared = (Arguments::new()
                .tensor("prepared.qkv", halves("delta qkv", self.shape.channels())))
            .tensor("prepared.columns", halves("delta columns", heads * CHUNK_MATRICES * CHUNK))
            .tensor("prepared.factors", Buffer("delta factors").rows(heads * ROW_FACTORS));
            let slice = SLICE.min(self.shape.size);
            let slices = Grid::Blocks([self.shape.value_width() / slice, pass.prefills]);
            for (variant, [first, second], grid) in [
                (self.variant("delta_net/prefill_prepare"), [&chunks, &prepared], Grid::Declared),
                (self.variant("delta_net/prefill_scan").set("WIDTH", slice), [&prepared, &output], slices),
                (self.variant("delta_net/prefill_finish"), [&chunks, &output], Grid::Declared),
            ] {
                calls.call("delta", variant, pass.rows, net.clone().and(first).and(second), grid);
            }
        }
    }
}
