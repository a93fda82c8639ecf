//! The first half of a SwiGLU network.

use super::projection::{Epilogue, Prologue, WIDE};
use crate::Result;
use crate::backend::gpu::parts::Part;
use crate::backend::gpu::plan::Fuser;
use crate::graph::NodeId;

pub(in crate::backend::gpu) fn fuse(fuser: &mut Fuser, gate: NodeId, up: NodeId) -> Result<Prologue> {
    let hidden = Prologue::plain(WIDE, fuser.graph[gate].width);
    let (input, pieces) = fuser.products(&[gate, up])?;
    let input = fuser.input(input)?;
    // Rows can alternate only within one format.
    if pieces[0].matrix.format() != pieces[1].matrix.format() {
        let stack = fuser.stack(pieces)?;
        let epilogue = Epilogue::store(WIDE, &stack);
        fuser.project("gate_up", input, stack, epilogue);
        return Ok(hidden.gated());
    }
    let part = fuser.part(Part { pieces, interleaved: true })?;
    let stack = fuser.stack_of(&[part]);
    let epilogue = Epilogue::swiglu(WIDE, &stack);
    fuser.project("gate_up", input, stack, epilogue);
    Ok(hidden)
}
