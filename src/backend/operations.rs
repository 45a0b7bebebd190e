//! What each operation is told.

use super::{Cache, Columns, Gated, LineShape, Matrix, MatrixShape, Routing, Rows, Vector};
use crate::ledger::Item;
use crate::settings::CacheTypes;
pub use preheat_cpu::{Activation, Binary, RopePairing};

/// The positions in a page, which is the unit of a KV cache.
pub const PAGE: usize = 128;

/// An RMS norm, of each run of as many values as there are weights.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: Vector,
    pub epsilon: f32,
}

/// What becomes of each value.
#[derive(Clone, Copy, Debug)]
pub enum Map {
    Scale(f32),
    /// `cap * tanh(value / cap)`.
    SoftCap(f32),
    /// A factor times the sigmoid.
    Sigmoid(f32),
    Silu,
    Softplus,
    Exp,
    /// The root of the magnitude, which is at least [`Map::LEAST_ROOT`], with the sign.
    SignedRoot,
    /// Times its column's weight.
    Weigh(Vector),
}

impl Map {
    pub const LEAST_ROOT: f32 = 1e-3;
}

/// The most residual streams of a model.
pub const MAX_STREAMS: usize = 8;

/// Turns a row of projections into the weights of a hyper-connection, after a scale for each of its parts and a bias.
///
/// Those for gathering the streams are a sigmoid plus `epsilon`. If the row goes on, those for scattering are twice a
/// sigmoid, and the square is a softmax of each row, whose columns and rows are then brought to a sum of 1 in turn.
#[derive(Clone, Copy, Debug)]
pub struct Balance {
    pub streams: usize,
    pub scales: [f32; 3],
    pub biases: Vector,
    pub iterations: usize,
    pub epsilon: f32,
}

/// Where a run of floats starts.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Scratch(Rows),
    /// So many floats into a cache.
    Cached(Cache, usize),
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether each value is the start of its key, and so is not stored.
    pub values_in_keys: bool,
}

impl AttentionShape {
    /// Heads that all share one key, whose start is the value.
    pub fn of_one_key(heads: usize, key_width: usize, value_width: usize) -> Self {
        Self { heads, kv_heads: 1, key_width, value_width, values_in_keys: true }
    }
}

/// A gated delta net. Value head `h` uses the queries and keys of head `h % key_heads`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The tokens that the convolution sees, up to [`Self::MAX_TAPS`].
    pub taps: usize,
}

impl DeltaShape {
    pub const MAX_TAPS: usize = 8;

    /// A token's queries, keys and values.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }
}

/// One unit of a [`Cache`].
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    /// The keys and values of [`PAGE`] positions.
    Page(AttentionShape, CacheTypes),
    /// All that a delta net remembers of one sequence.
    State(DeltaShape),
    Lines(LineShape),
    Floats(usize),
}

/// Heads for the rotary embedding.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    /// A row for each head of each token.
    pub heads: Rows,
    /// What the start of each head goes through first.
    pub norm: Option<Norm>,
    /// The first value that turns.
    pub offset: usize,
}

/// An operation that will be run, so that the device can size its own scratch.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Projection {
        matrix: MatrixShape,
        tokens: usize,
    },
    /// A dense network, or the experts of a layer.
    FeedForward {
        matrices: Gated<MatrixShape>,
        tokens: usize,
    },
    Attention {
        shape: AttentionShape,
        tokens: usize,
    },
    /// With or without picking.
    Lines {
        shape: AttentionShape,
        tokens: usize,
    },
    DeltaNet(DeltaShape),
    /// So much at once, to or from the host. A card without this need has no work.
    Transfer {
        floats: usize,
    },
}

/// `output = matrix * input * scale + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: Matrix,
    pub scale: f32,
    pub bias: Option<Vector>,
    pub output: Rows,
}

/// Which pages of a cache hold a sequence's positions.
#[derive(Clone, Copy, Debug)]
pub enum Pages {
    /// These in turn, and then the first again.
    Ring { first: usize, count: usize },
    /// One row of their numbers, each as the bits of a float.
    Listed(Rows),
}

impl Pages {
    /// The row of their numbers, or none of `otherwise`.
    pub(super) fn list(self, otherwise: Rows) -> Rows {
        if let Self::Listed(rows) = self { rows } else { otherwise.take(0) }
    }

    /// Where a sequence's page is, given what is in that row.
    pub(super) fn page(self, index: usize, listed: &[u32]) -> usize {
        match self {
            Self::Ring { first, count } => first + index % count,
            Self::Listed(_) => listed[index] as usize,
        }
    }
}

/// Causal attention for consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Attend {
    pub shape: AttentionShape,
    pub scale: f32,
    pub cache: Cache,
    pub pages: Pages,
    /// The positions that a token sees, with its own.
    pub window: usize,
    /// For each head: a score that takes its share of the softmax and has no value.
    pub sinks: Option<Vector>,
    /// The position of the first key.
    pub position: usize,
    pub keys: Rows,
    pub values: Rows,
    /// For the last tokens of `keys`: as many as are wanted, which may be none.
    pub queries: Rows,
    pub output: Rows,
}

/// A gated delta net on consecutive tokens of one sequence.
///
/// The inputs go through a causal convolution and SiLU, and queries and keys are brought to a length of 1. Then,
/// for each token, a head's matrix decays by `exp(rate * softplus(step + bias))`, moves by `sigmoid(strength)`
/// towards giving the value for the key, and is read with the query over the root of its width.
#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub shape: DeltaShape,
    pub cache: Cache,
    pub sequence: usize,
    /// Whether these are the sequence's first tokens, so that the state starts from zero.
    pub is_start: bool,
    /// A row of channels for each tap, the oldest first.
    pub taps: Vector,
    /// The rates and the biases. Without them, `steps` are the decays themselves: one for each value of each head's
    /// key, and so for each row of its matrix.
    pub step_weights: Option<[Vector; 2]>,
    pub epsilon: f32,
    pub inputs: Rows,
    pub steps: Rows,
    pub strengths: Rows,
    /// Room for as much as `inputs`.
    pub convolved: Rows,
    pub output: Rows,
}

/// What a layer's experts have in common.
#[derive(Clone, Copy)]
pub struct ExpertForm {
    pub matrices: Gated<MatrixShape>,
    pub activation: Activation,
    /// Those of all the experts, one after another, on the device at work.
    pub biases: Option<Gated<Vector>>,
}

/// One routed layer's experts at work on the CPU.
#[derive(Clone, Copy)]
pub struct ExpertBatch<'a> {
    pub form: ExpertForm,
    pub routing: &'a Routing,
    pub input: Rows,
    /// A row for each choice, in the order of the routing's groups.
    pub outputs: Rows,
}

/// An expert that is leased in host memory.
#[derive(Clone, Copy, Default)]
pub struct ExpertWork<'a> {
    /// An index into the routing's groups.
    pub group: usize,
    pub bytes: Gated<&'a [u8]>,
}

/// The way in which units of a cache are copied, with the host's bytes.
pub enum Exchange<'a> {
    Save(&'a mut [u8]),
    Restore(&'a [u8]),
}

impl Unit {
    pub fn item(self) -> Item {
        match self {
            Self::Page(..) | Self::Lines(_) => Item::KvCache,
            Self::State(_) | Self::Floats(_) => Item::RecurrentState,
        }
    }
}

impl Columns {
    /// Whether these can be blended into `to`: they have as many rows, and as many columns or one for all.
    pub(super) fn fit(self, to: Self) -> bool {
        self.rows.count == to.rows.count && (self.width == to.width || self.width == 1)
    }
}
