//! Cuts a graph between two layers, for two backends to share.

use super::{Graph, Node, NodeId, Op, Segment, SegmentKind};

impl Graph {
    pub fn layers(&self) -> usize {
        self.segments.iter().filter(|segment| matches!(segment.kind, SegmentKind::Layer(_))).count()
    }

    /// The node that the first segment reads, in the second half of a cut.
    pub fn given(&self) -> NodeId {
        NodeId(self.segments[0].nodes.start - 1)
    }

    /// The graph up to its last `later` layers, whose logits are the residual there, and the graph from them on.
    pub fn cut(&self, later: usize) -> [Graph; 2] {
        let (mut first, mut second) = (self.clone(), self.clone());
        second.segments = first.segments.split_off(self.segments.len() - 1 - later);
        let (residual, end) = (second.given(), second.segments[0].nodes.start);
        first.nodes.truncate(end);
        let count = |is_it: fn(&Op) -> bool| first.nodes.iter().filter(|node| is_it(&node.op)).count();
        let (caches, states) =
            (count(|op| matches!(op, Op::Attention { .. })), count(|op| matches!(op, Op::DeltaNet { .. })));
        second.kv_layers = first.kv_layers.split_off(caches);
        second.state_layers = first.state_layers.split_off(states);
        first.nodes.push(Node { op: Op::Select { input: residual }, width: self[residual].width });
        first.segments.push(Segment { kind: SegmentKind::Head, nodes: end..end + 1 });

        for (index, node) in second.nodes.iter_mut().enumerate() {
            match &mut node.op {
                // No segment has these nodes. They stay, with no state, so that the others keep their numbers.
                op if index < end => *op = Op::Select { input: NodeId(index) },
                Op::Attention { layer, .. } => *layer -= caches,
                Op::DeltaNet { layer, .. } => *layer -= states,
                _ => {}
            }
        }
        [first, second]
    }
}
