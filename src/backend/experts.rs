//! What a device is told in order to run routed experts.

use super::{Activation, Gated, MatrixShape, Routing, Rows, Vector};

/// The most experts in a wave, which is a set of experts that are in memory together and run in one call.
pub const MAX_WAVE: usize = 32;

/// What a layer's experts have in common.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    pub matrices: Gated<MatrixShape>,
    pub activation: Activation,
    /// Whether the router's weight multiplies an expert's input, as in Llama 4, and not its output. The output is
    /// linear in the up projection, so that is the same as weighing both the gate projection and the output.
    pub weighs_input: bool,
    pub vectors: ExpertVectors,
}

/// What each expert has beside its matrices, on the device that runs them. The experts' parts follow each other.
#[derive(Clone, Copy, Default)]
pub struct ExpertVectors {
    pub biases: Option<Gated<Vector>>,
    /// The two factors of the gate and up projections, which apply after the biases.
    pub scales: Option<Vector>,
}

/// The CPU's part of one routed layer, for one batch.
#[derive(Clone, Copy)]
pub struct ExpertBatch<'a> {
    pub shape: ExpertShape,
    pub routing: &'a Routing,
    pub input: Rows,
    /// It has a row for each choice, in the order of the routing's groups.
    pub outputs: Rows,
}

/// Which of an expert's matrices to multiply now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Whole,
    /// The down matrix is still being read. The expert is alone in its wave, and in the next, which has the other stage.
    GateAndUp,
    Down,
}

/// An expert that is leased in host memory.
#[derive(Clone, Copy, Default)]
pub struct ExpertWork<'a> {
    /// An index into the routing's groups.
    pub group: usize,
    pub bytes: Gated<&'a [u8]>,
    pub stage: Stage,
}
