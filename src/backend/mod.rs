//! The narrow set of operations that layers are written over, and the devices that implement it.
//!
//! A layer holds only handles. Operations are ordered as in a stream and cannot fail; a device reports a
//! failure at the next call that returns data to the host.

pub mod cpu;
pub mod cuda;
mod devices;
mod routing;
mod scratch;

use std::ops::Range;

pub use devices::{BreakEven, Device, Devices};
pub use routing::{Routing, RoutingRule, Site};

use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;
use crate::quant::TensorType;
use crate::settings::CacheTypes;

/// The most experts in one call of [`cpu::Cpu::run_experts`].
pub const MAX_WAVE: usize = 32;

/// Rows of f32 activations in a device's scratch memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    buffer: usize,
    first: usize,
    pub count: usize,
    pub width: usize,
}

impl Rows {
    /// Some of these rows.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.count);
        Self { first: self.first + rows.start, count: rows.len(), ..self }
    }

    /// The first `count` of these rows.
    pub fn take(self, count: usize) -> Self {
        self.slice(0..count)
    }
}

/// A matrix that turns `width` inputs into `rows` outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    pub kind: TensorType,
    pub width: usize,
    pub rows: usize,
}

impl MatrixShape {
    pub fn bytes(self) -> u64 {
        self.kind.bytes_for(self.width) as u64 * self.rows as u64
    }
}

/// A dense matrix on a device.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    id: usize,
    pub shape: MatrixShape,
}

/// Norm weights or a bias on a device.
#[derive(Clone, Copy, Debug)]
pub struct Vector {
    id: usize,
    length: usize,
}

/// An RMS norm, of each run of as many values as there are weights.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: Vector,
    pub epsilon: f32,
}

/// One layer's keys and values for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct KvCache {
    id: usize,
}

/// The three matrices of a gated feed-forward network: `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gated<T> {
    pub gate: T,
    pub up: T,
    pub down: T,
}

impl<T> Gated<T> {
    pub fn from_array([gate, up, down]: [T; 3]) -> Self {
        Self { gate, up, down }
    }

    pub fn into_array(self) -> [T; 3] {
        [self.gate, self.up, self.down]
    }

    pub fn map<U>(self, change: impl FnMut(T) -> U) -> Gated<U> {
        Gated::from_array(self.into_array().map(change))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
}

/// Which two values of a head turn together under the rotary embedding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n/2`.
    Halves,
}

/// Heads for the rotary embedding, with the norm that each goes through first.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub heads: Rows,
    pub norm: Option<Norm>,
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

/// Causal attention for consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Attend {
    pub shape: AttentionShape,
    pub scale: f32,
    pub cache: KvCache,
    /// The position of the first key.
    pub position: usize,
    pub keys: Rows,
    pub values: Rows,
    /// For the last tokens of `keys`: as many as are wanted.
    pub queries: Rows,
    pub output: Rows,
}

/// One routed layer's experts at work on the CPU.
#[derive(Clone, Copy)]
pub struct ExpertBatch<'a> {
    pub matrices: Gated<MatrixShape>,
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

/// A device. It is told what it will hold and do, then [committed](Self::commit), and after that it never
/// allocates.
pub trait Backend: Send {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix;
    fn vector(
        &mut self,
        ledger: &mut Ledger,
        kind: TensorType,
        length: usize,
        extent: Extent,
    ) -> Result<Vector>;
    /// Scratch rows. Those with one name share their memory, which grows to the largest.
    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows;
    fn kv_cache(
        &mut self,
        ledger: &mut Ledger,
        shape: AttentionShape,
        types: CacheTypes,
        context: usize,
    ) -> Result<KvCache>;
    fn reserve(&mut self, need: Need);
    fn commit(&mut self, ledger: &mut Ledger) -> Result<()>;

    /// Lets the host fill `rows`.
    fn write(&mut self, rows: Rows, fill: &mut dyn FnMut(&mut [f32]) -> Result<()>) -> Result<()>;
    fn read(&mut self, rows: Rows) -> Result<&[f32]>;

    fn set(&mut self, rows: Rows, values: &[f32]) -> Result<()> {
        self.write(rows, &mut |cells| {
            cells.copy_from_slice(values);
            Ok(())
        })
    }

    /// `output` may be `input`.
    fn rms_norm(&mut self, input: Rows, norm: Norm, output: Rows);
    /// `values` may have several times as many rows as `sums`, and each such run is added.
    fn add_scaled(&mut self, sums: Rows, values: Rows, scale: f32);
    /// Several matrices times one input.
    fn project(&mut self, input: Rows, projections: &[Projection]);
    /// Turns the start of each query and key by its token's row of `angles`: the cosines, then the sines.
    fn rotate(&mut self, turns: [Turn; 2], head_width: usize, angles: Rows, pairing: Pairing);
    /// Appends the keys and values to the cache, and attends.
    fn attend(&mut self, attend: &Attend);
    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, output: Rows);
}
