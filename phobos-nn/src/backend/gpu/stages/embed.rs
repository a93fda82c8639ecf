//! The start of the residual.

use super::Stage;
use crate::Result;
use crate::backend::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::backend::gpu::kernels::Variant;
use crate::backend::gpu::parts::Part;
use crate::backend::gpu::plan::Fuser;
use crate::graph::WeightId;

struct Embed {
    variant: Variant,
    arguments: Arguments,
}

pub(in crate::backend::gpu) fn fuse(fuser: &mut Fuser, table: WeightId, to: Buffer) -> Result<()> {
    let matrix = &fuser.graph[table];
    let part = fuser.part(Part { pieces: vec![fuser.piece(table)], interleaved: false })?;
    fuser.embedding = Some((table, part));
    fuser.push(Embed {
        variant: Variant::of("io/embed").format("FORMAT", matrix.format()).set("WIDTH", matrix.cols()),
        arguments: (Arguments::new().tensor("table", Place::Part(part)))
            .tensor("residual", to.rows(matrix.cols())),
    });
    Ok(())
}

impl Stage for Embed {
    fn call(&self, calls: &mut Calls) {
        calls.call("embed", self.variant.clone(), calls.shape.rows, self.arguments.clone(), Grid::Declared);
    }
}
