//! The narrow set of operations that layers are written over, and the devices that implement it.
//!
//! A layer holds only handles. Operations are ordered as in a stream and cannot fail; a device reports a
//! failure at the next call that returns data to the host.

pub mod cpu;
mod devices;
pub mod gpu;
mod operations;
mod picking;
mod routing;
mod scratch;

use std::ops::Range;

pub use devices::{BreakEven, Device, Devices};
pub use operations::*;
pub use picking::{AttendPicked, LineShape, Lines, Pick, Pool, Sight};
pub use routing::{Group, Routing, RoutingRule, Scoring, Site};

use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::Ledger;
use preheat_quant::TensorType;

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

    /// The same values as narrower rows, such as one for each head.
    pub fn split(self, width: usize) -> Self {
        let parts = self.width / width;
        assert_eq!(parts * width, self.width);
        Self { first: self.first * parts, count: self.count * parts, width, ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Columns {
        assert!(columns.end <= self.width);
        Columns { rows: self, start: columns.start, width: columns.len() }
    }

    pub fn whole(self) -> Columns {
        self.columns(0..self.width)
    }
}

/// The same part of each of some rows.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    rows: Rows,
    start: usize,
    width: usize,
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

/// What one layer remembers of all sequences: units of one size.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    id: usize,
    pub unit_bytes: usize,
}

/// The three matrices of a gated feed-forward network: `down(activation(gate(x), up(x)))`.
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

    pub fn zip<U>(self, other: Gated<U>) -> Gated<(T, U)> {
        Gated { gate: (self.gate, other.gate), up: (self.up, other.up), down: (self.down, other.down) }
    }
}

/// A device. It is told what it will hold and do, then [committed](Self::commit), and after that it never
/// allocates.
pub trait Backend: Send {
    fn matrix(&mut self, shape: MatrixShape, extent: Extent) -> Matrix;
    /// A matrix that is not in the file as it is. Here and below, a dry set-up gives no values.
    fn made_matrix(&mut self, ledger: &mut Ledger, shape: MatrixShape, bytes: Vec<u8>) -> Matrix;
    fn vector(&mut self, ledger: &mut Ledger, length: usize, values: Vec<f32>) -> Vector;
    /// Scratch rows. Those with one name share their memory, which grows to the largest.
    fn scratch(&mut self, name: &'static str, count: usize, width: usize) -> Rows;
    fn cache(&mut self, ledger: &mut Ledger, unit: Unit, units: usize) -> Result<Cache>;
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
    /// The same in place, of each row less its mean, and with a bias.
    fn layer_norm(&mut self, rows: Rows, norm: Norm, bias: Vector);
    /// `values` may have several times as many rows as `sums`, and each such run is added.
    fn add_scaled(&mut self, sums: Rows, values: Rows, scale: f32);
    /// Several matrices times one input.
    fn project(&mut self, input: Rows, projections: &[Projection]);
    /// `matrix` is a matrix for each of `heads`, one after another, and the rows of `input` go to them in turn.
    /// Each product fills the start of its row of `output`.
    fn project_heads(&mut self, input: Rows, matrix: Matrix, heads: usize, output: Rows);
    fn binary(&mut self, how: Binary, from: Columns, to: Columns);
    fn map(&mut self, how: Map, rows: Rows);
    /// Turns each query and key by its token's row of `angles`: the cosines, then the sines.
    fn rope(&mut self, turns: [Turn; 2], angles: Rows, pairing: RopePairing);
    /// Appends the keys and values to the cache, and attends.
    fn attend(&mut self, attend: &Attend);
    /// A row of keys and of values becomes a line, from `first` on.
    fn store_lines(&mut self, lines: Lines, first: usize, keys: Rows, values: Rows);
    fn pick(&mut self, call: &Pick);
    fn attend_picked(&mut self, call: &AttendPicked);
    fn pool(&mut self, call: &Pool);
    fn delta_net(&mut self, call: &DeltaNet);
    fn balance(&mut self, how: &Balance, rows: Rows);
    /// Adds up the streams, which lie side by side, each times its weight. Without weights it is their mean.
    fn gather_streams(&mut self, streams: Rows, weights: Option<Columns>, output: Rows);
    /// Adds `update` to each stream, times its weight. If a square of weights follows those, the streams are first
    /// mixed by it: a row is what one stream gives to each.
    fn scatter_streams(&mut self, update: Rows, weights: Columns, streams: Rows);
    /// One of the two is in a cache, and the other is not in the same.
    fn copy(&mut self, from: Place, to: Place, floats: usize);
    fn feed_forward(&mut self, input: Rows, matrices: Gated<Matrix>, activation: Activation, output: Rows);
    /// Copies whole units of a cache from `first` on, after all earlier operations.
    fn exchange(&mut self, cache: Cache, first: usize, bytes: Exchange) -> Result<()>;
}
