//! The compute graph: a pass as a list of nodes, recorded once for a shape of batch and then replayed.
//!
//! Nothing in it depends on the batch's tokens, sequences or positions, so every decoded token replays the same
//! graph. Consecutive operations of one device form one node, which that device is given in one call.

use std::ops::Range;

use super::Head;
use crate::backend::{Device, Emit, Op, Region, Rows};
use crate::moe::MoeOp;

/// All that a graph depends on, beside the length of the context.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tokens: usize,
    /// How many of the last tokens need an output.
    pub outputs: usize,
    pub layers: Range<usize>,
    pub head: Option<Head>,
    /// Whether it is a pass of warmup, which also runs what a usual pass can leave out.
    pub is_warmup: bool,
    /// Whether all tokens are of one sequence.
    pub is_one_run: bool,
}

#[derive(Clone, Debug)]
pub enum Node {
    /// A range of [`Graph::ops`].
    Ops {
        device: Device,
        ops: Range<usize>,
    },
    Transfer {
        region: Region,
        from: Device,
        to: Device,
    },
    Moe(MoeOp),
    /// The host reads rows of a table from the model's file, for the layer with this index.
    Lookup {
        layer: usize,
        rows: Rows,
    },
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    ops: Vec<Op>,
    /// It is `None` until a pass has been recorded.
    shape: Option<Shape>,
    /// The lengths of the longest context in a batch for which the recording holds.
    valid_contexts: Range<usize>,
    /// While it records: that length in the batch at hand, and the device and layer that operations go to.
    context: usize,
    device: Device,
    layer: usize,
    /// While it only measures a pass: the nodes and operations so far, which are not stored.
    measured: Option<Size>,
}

/// The room that a graph needs.
#[derive(Clone, Copy, Default)]
pub struct Size {
    nodes: usize,
    ops: usize,
    /// The most 32-bit values that a transfer or a lookup moves.
    pub transfer_words: usize,
}

impl Size {
    pub fn bytes(self) -> u64 {
        (self.nodes * size_of::<Node>() + self.ops * size_of::<Op>()) as u64
    }
}

impl Graph {
    /// Measures the pass that `record` makes at the longest context.
    pub fn measure(record: impl FnOnce(&mut Self)) -> Size {
        let mut graph = Self { context: usize::MAX - 1, measured: Some(Size::default()), ..Self::default() };
        record(&mut graph);
        let size = graph.measured.unwrap_or_default();
        // Each other node may be followed by one of operations, and so may the start.
        Size { nodes: 2 * size.nodes + 1, ..size }
    }

    /// A graph that records passes up to this size without allocating.
    pub fn with_capacity(size: Size) -> Self {
        Self { nodes: Vec::with_capacity(size.nodes), ops: Vec::with_capacity(size.ops), ..Self::default() }
    }

    /// Has `record` make a new pass, unless the last one holds for this shape and this longest context.
    pub fn prepare(&mut self, shape: &Shape, context: usize, record: impl FnOnce(&mut Self)) {
        if self.shape.as_ref() == Some(shape) && self.valid_contexts.contains(&context) {
            return;
        }
        self.nodes.clear();
        self.ops.clear();
        self.valid_contexts = 0..usize::MAX;
        self.context = context;
        self.shape = Some(shape.clone());
        record(self);
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The shortest context for which the recording holds.
    pub fn shortest_context(&self) -> usize {
        self.valid_contexts.start
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    /// Whether some sequence of the batch reaches this length. The graph is recorded again when the answer changes.
    pub fn context_reaches(&mut self, length: usize) -> bool {
        let reaches = self.context >= length;
        let valid = &mut self.valid_contexts;
        if reaches {
            valid.start = valid.start.max(length);
        } else {
            valid.end = valid.end.min(length);
        }
        reaches
    }

    /// Whether all tokens are of one sequence. A pass that is only measured counts as having several.
    pub fn is_one_run(&self) -> bool {
        self.shape.as_ref().is_some_and(|shape| shape.is_one_run)
    }

    /// The device that the next operations go to.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Sends the next operations to `device`.
    pub fn set_device(&mut self, device: Device) {
        if let Some(size) = &mut self.measured {
            size.nodes += usize::from(device != self.device);
        }
        self.device = device;
    }

    /// Says which layer records next.
    pub fn set_layer(&mut self, layer: usize) {
        self.layer = layer;
    }

    /// Copies `rows` from another device to the present one.
    pub fn fetch<T: Copy>(&mut self, rows: Rows<T>, from: Device) {
        if from != self.device {
            self.push(Node::Transfer { region: rows.region(), from, to: self.device });
        }
    }

    /// Copies `rows` to `device`, and sends the next operations there.
    pub fn move_to(&mut self, device: Device, rows: Rows) {
        let from = self.device;
        self.set_device(device);
        self.fetch(rows, from);
    }

    pub fn apply_experts(&mut self, op: MoeOp) {
        self.push(Node::Moe(op));
    }

    /// Has the present layer fill `rows` from its lookup table.
    pub fn look_up(&mut self, rows: Rows) {
        self.push(Node::Lookup { layer: self.layer, rows });
    }

    fn push(&mut self, node: Node) {
        let Some(size) = &mut self.measured else { return self.nodes.push(node) };
        size.nodes += 1;
        size.transfer_words = size.transfer_words.max(match node {
            Node::Transfer { region, .. } => region.words(),
            Node::Lookup { rows, .. } => rows.length(),
            Node::Ops { .. } | Node::Moe(_) => 0,
        });
    }
}

impl Emit for Graph {
    fn emit(&mut self, op: Op) {
        if let Some(size) = &mut self.measured {
            size.ops += 1;
            return;
        }
        self.ops.push(op);
        let end = self.ops.len();
        match self.nodes.last_mut() {
            Some(Node::Ops { device, ops }) if *device == self.device => ops.end = end,
            _ => self.nodes.push(Node::Ops { device: self.device, ops: end - 1..end }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{Buffer, Unary};

    const DECODE: Shape =
        Shape { tokens: 1, outputs: 1, layers: 0..2, head: None, is_warmup: false, is_one_run: true };

    /// Two operations on the CPU and one on a card, with one more there from a context of 100.
    fn record(graph: &mut Graph) {
        let rows = Rows::new(Buffer::Residual, 1, 8);
        graph.set_device(Device::Cpu);
        graph.unary(Unary::Silu, rows);
        graph.unary(Unary::Exp, rows);
        graph.move_to(Device::Gpu(0), rows);
        graph.unary(Unary::Silu, rows);
        if graph.context_reaches(100) {
            graph.unary(Unary::Exp, rows);
        }
    }

    #[test]
    fn a_pass_is_recorded_again_only_for_another_shape_or_across_a_threshold() {
        let prefill = Shape { tokens: 2, ..DECODE };
        let mut graph = Graph::default();
        for (shape, context, expects_recording, ops) in [
            (&DECODE, 1, true, 3),
            (&DECODE, 99, false, 3),
            (&DECODE, 100, true, 4),
            (&DECODE, 5000, false, 4),
            (&prefill, 5000, true, 4),
            (&prefill, 99, true, 3),
        ] {
            let mut was_recorded = false;
            graph.prepare(shape, context, |graph| {
                was_recorded = true;
                record(graph);
            });
            assert_eq!((was_recorded, graph.ops().len()), (expects_recording, ops), "{shape:?} at {context}");
        }
    }

    #[test]
    fn consecutive_operations_of_a_device_are_one_node_and_fit_the_measured_room() {
        let size = Graph::measure(record);
        let mut graph = Graph::with_capacity(size);
        graph.prepare(&DECODE, 100, record);
        assert!(matches!(
            graph.nodes(),
            [
                Node::Ops { device: Device::Cpu, ops: Range { start: 0, end: 2 } },
                Node::Transfer { from: Device::Cpu, to: Device::Gpu(0), .. },
                Node::Ops { device: Device::Gpu(0), ops: Range { start: 2, end: 4 } },
            ]
        ));
        assert!(size.ops == 4 && size.nodes >= 3);
    }
}
