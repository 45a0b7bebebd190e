//! The operations that a pass is made of.

use super::{
    Activation, Binary, Columns, Gated, Matrix, Norm, Projection, RopePairing, Rows, SequenceOp, TopLogits,
    Unary, Vector,
};

/// The most residual streams of a model with hyper-connections.
pub const MAX_STREAMS: usize = 8;

/// One operation on all tokens of a batch. Only a [`SequenceOp`] depends on the tokens' sequences and positions.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    RmsNorm(RmsNorm),
    /// A layer norm in place: each row less its mean goes through `norm`, and `bias` is added.
    LayerNorm {
        rows: Rows,
        norm: Norm,
        bias: Vector,
    },
    Add(Add),
    /// Combines `from` into `to`, element by element. If `from` has one column, it is broadcast.
    Binary {
        function: Binary,
        from: Columns,
        to: Columns,
    },
    /// Applies a function to each value, in place.
    Unary {
        function: Unary,
        rows: Rows,
    },
    /// Multiplies each row by `weights`, element by element and in place.
    MultiplyByVector {
        rows: Rows,
        weights: Vector,
    },
    Project(Project),
    /// Multiplies each head by a matrix of its own. `matrix` holds those of all `heads`, one after another, and
    /// `input` has a row for each head of each token. Each product fills the start of its row of `output`.
    ProjectHeads {
        input: Rows,
        matrix: Matrix,
        heads: usize,
        output: Rows,
    },
    FeedForward(FeedForward),
    Rope(Rope),
    Sinkhorn {
        parameters: Sinkhorn,
        rows: Rows,
    },
    /// Attention over the first `count` residual streams: a softmax of the sums of their values after `norm`. The
    /// `weights` of the other streams become 0.
    WeighStreams {
        streams: Rows,
        count: usize,
        norm: Norm,
        weights: Rows,
    },
    /// Adds up the residual streams, which lie side by side, each times its weight. Without weights, the result
    /// is their mean.
    GatherStreams {
        streams: Rows,
        weights: Option<Columns>,
        output: Rows,
    },
    /// Adds `update` to each residual stream, times that stream's weight. If a square matrix follows the weights,
    /// it first mixes the streams: its row `i` is what stream `i` gives to each.
    ScatterStreams {
        update: Rows,
        weights: Columns,
        streams: Rows,
    },
    TopLogits(TopLogits),
    Sequence(SequenceOp),
}

impl Op {
    /// What a timeline calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::RmsNorm(_) | Self::LayerNorm { .. } => "norm",
            Self::Project(_) | Self::ProjectHeads { .. } => "projection",
            Self::FeedForward(_) => "feed-forward",
            Self::Rope(_) => "RoPE",
            Self::Sinkhorn { .. }
            | Self::WeighStreams { .. }
            | Self::GatherStreams { .. }
            | Self::ScatterStreams { .. } => "hyper-connection",
            Self::Sequence(
                SequenceOp::Attention(_)
                | SequenceOp::ExpandedAttention(_)
                | SequenceOp::SparseAttention(_)
                | SequenceOp::Bidirectional(_),
            ) => "attention",
            Self::Sequence(SequenceOp::DeltaNet(_) | SequenceOp::RollBack(_)) => "delta net",
            Self::Sequence(SequenceOp::IndexerTopK(_)) => "indexer",
            Self::Sequence(SequenceOp::Compress(_)) => "compressor",
            _ => "elementwise",
        }
    }
}

/// `output` may be `input`.
#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    pub input: Rows,
    pub norm: Norm,
    pub output: Rows,
}

/// `sums += values * scale`. If `values` has several times as many rows as `sums`, each such part is added.
#[derive(Clone, Copy, Debug)]
pub struct Add {
    pub sums: Rows,
    pub values: Rows,
    pub scale: f32,
}

/// Several matrices times one input, which is quantized only once.
#[derive(Clone, Copy, Debug)]
pub struct Project {
    pub input: Rows,
    projections: [Projection; Self::MAX_MATRICES],
    count: usize,
}

impl Project {
    /// Enough for queries, keys, values and a gate.
    pub const MAX_MATRICES: usize = 4;

    pub fn new(input: Rows, projections: &[Projection]) -> Self {
        let mut all = [projections[0]; Self::MAX_MATRICES];
        all[..projections.len()].copy_from_slice(projections);
        Self { input, projections: all, count: projections.len() }
    }

    pub fn projections(&self) -> &[Projection] {
        &self.projections[..self.count]
    }
}

/// A dense feed-forward network.
#[derive(Clone, Copy, Debug)]
pub struct FeedForward {
    pub input: Rows,
    pub matrices: Gated<Matrix>,
    /// Only an [ungated](Gated) network has biases.
    pub biases: Gated<Option<Vector>>,
    pub activation: Activation,
    pub output: Rows,
}

/// The rotary position embedding (RoPE), in place, of queries and keys together.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// Either may have no rows.
    pub heads: [RopeHeads; 2],
    /// A row for each token: the cosines, then the sines.
    pub angles: Rows,
    pub pairing: RopePairing,
}

/// The queries or the keys that RoPE rotates.
#[derive(Clone, Copy, Debug)]
pub struct RopeHeads {
    /// A row for each head of each token.
    pub rows: Rows,
    /// A norm that the start of each head goes through first.
    pub norm: Option<Norm>,
    /// The first value of a head that is rotated.
    pub offset: usize,
}

/// Turns each row of projections into the weights of a manifold-constrained hyper-connection (mHC), in place.
///
/// A row has up to three parts, each of which first gets its own scale and the biases. The weights for gathering
/// the streams become a sigmoid plus `epsilon`, and those for scattering become twice a sigmoid. The square matrix
/// that mixes the streams gets a softmax of each row, and Sinkhorn's iterations then make it doubly stochastic.
#[derive(Clone, Copy, Debug)]
pub struct Sinkhorn {
    pub streams: usize,
    pub scales: [f32; 3],
    pub biases: Vector,
    pub iterations: usize,
    pub epsilon: f32,
}

/// Whatever takes operations: a graph, which records them, or a device, which runs them at once.
///
/// The provided methods are shorthand for the commonest operations.
pub trait Emit {
    fn emit(&mut self, op: Op);

    fn rms_norm(&mut self, input: Rows, norm: Norm, output: Rows) {
        self.emit(Op::RmsNorm(RmsNorm { input, norm, output }));
    }

    fn add_scaled(&mut self, sums: Rows, values: Rows, scale: f32) {
        self.emit(Op::Add(Add { sums, values, scale }));
    }

    fn binary(&mut self, function: Binary, from: Columns, to: Columns) {
        assert!(from.rows.count == to.rows.count && (from.width == to.width || from.width == 1));
        self.emit(Op::Binary { function, from, to });
    }

    fn copy(&mut self, from: Columns, to: Columns) {
        self.binary(Binary::Copy, from, to);
    }

    fn unary(&mut self, function: Unary, rows: Rows) {
        self.emit(Op::Unary { function, rows });
    }

    fn multiply_by_vector(&mut self, rows: Rows, weights: Vector) {
        self.emit(Op::MultiplyByVector { rows, weights });
    }

    fn project(&mut self, input: Rows, projections: &[Projection]) {
        self.emit(Op::Project(Project::new(input, projections)));
    }

    fn project_heads(&mut self, input: Rows, matrix: Matrix, heads: usize, output: Rows) {
        self.emit(Op::ProjectHeads { input, matrix, heads, output });
    }

    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, activation: Activation, output: Rows) {
        self.emit(Op::FeedForward(FeedForward {
            input,
            matrices,
            biases: Gated::default(),
            activation,
            output,
        }));
    }

    /// RoPE of one set of heads. It emits nothing if they have neither a norm nor values to rotate.
    fn rope_one(&mut self, heads: RopeHeads, angles: Rows, pairing: RopePairing) {
        if heads.norm.is_some() || angles.width > 0 {
            let none = RopeHeads { rows: heads.rows.take(0), ..heads };
            self.emit(Op::Rope(Rope { heads: [heads, none], angles, pairing }));
        }
    }
}
