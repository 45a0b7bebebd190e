//! Handles to what a device holds: activations, weights and caches. A handle carries a shape, and no address.

use std::marker::PhantomData;
use std::ops::Range;

use preheat_quant::TensorType;

use super::Buffer;

/// Consecutive rows in a scratch buffer. They hold activations, unless `T` names another type, such as indices.
///
/// The same handle means the same place in the buffer on every device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rows<T = f32> {
    pub(super) buffer: Buffer,
    first: usize,
    pub count: usize,
    pub width: usize,
    element: PhantomData<T>,
}

/// A part of a scratch buffer without its type, for copies. It is measured in 32-bit words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub(super) buffer: Buffer,
    pub(super) start: usize,
    pub(super) words: usize,
}

impl Region {
    pub fn words(self) -> usize {
        self.words
    }

    /// Its first `words`.
    pub fn take(self, words: usize) -> Self {
        Self { words: words.min(self.words), ..self }
    }
}

impl<T: Copy> Rows<T> {
    /// The first rows of `buffer`. A device must be [told](super::Backend::scratch) of them before it uses them.
    pub fn new(buffer: Buffer, count: usize, width: usize) -> Self {
        Self { buffer, first: 0, count, width, element: PhantomData }
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.count);
        Self { first: self.first + rows.start, count: rows.len(), ..self }
    }

    /// The first `count` of these rows.
    pub fn take(self, count: usize) -> Self {
        self.slice(0..count)
    }

    /// The last `count` of these rows.
    pub fn last(self, count: usize) -> Self {
        self.slice(self.count - count..self.count)
    }

    /// The same values as narrower rows, such as one for each head.
    pub fn split(self, width: usize) -> Self {
        let parts = self.width / width;
        assert_eq!(parts * width, self.width);
        Self { first: self.first * parts, count: self.count * parts, width, ..self }
    }

    /// The same bits as rows of floats, for a copy.
    pub fn as_floats(self) -> Rows {
        let width = self.width * size_of::<T>() / size_of::<f32>();
        Rows { buffer: self.buffer, first: self.first, count: self.count, width, element: PhantomData }
    }

    /// The number of values in all the rows.
    pub fn length(self) -> usize {
        self.count * self.width
    }

    pub fn region(self) -> Region {
        const { assert!(size_of::<T>().is_multiple_of(size_of::<u32>())) };
        let row_words = self.width * size_of::<T>() / size_of::<u32>();
        Region { buffer: self.buffer, start: self.first * row_words, words: self.count * row_words }
    }
}

impl Rows {
    pub fn columns(self, columns: Range<usize>) -> Columns {
        assert!(columns.end <= self.width);
        Columns { rows: self, start: columns.start, width: columns.len() }
    }

    /// All columns.
    pub fn whole(self) -> Columns {
        self.columns(0..self.width)
    }
}

/// The same columns of each of some rows: a strided view.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub(super) rows: Rows,
    pub(super) start: usize,
    pub(super) width: usize,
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
    pub(super) id: usize,
    pub shape: MatrixShape,
}

impl Matrix {
    /// A matrix like this one with no rows: the `up` of an [ungated](Gated) network.
    pub fn without_rows(self) -> Self {
        Self { shape: MatrixShape { rows: 0, ..self.shape }, ..self }
    }
}

/// Norm weights or a bias on a device.
#[derive(Clone, Copy, Debug)]
pub struct Vector {
    pub(super) id: usize,
    pub(super) length: usize,
}

/// One layer's KV cache or recurrent state on a device, for all sequences. It is made of units of one size.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    pub(super) id: usize,
    pub unit_bytes: usize,
}

impl Cache {
    /// The size of one unit in 32-bit values.
    pub fn unit_words(self) -> usize {
        self.unit_bytes / size_of::<u32>()
    }
}

/// An RMS norm. If a row is longer than the weights, each part of their length is normalized by itself.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub weights: Vector,
    pub epsilon: f32,
}

/// A linear layer with the rows that it fills: `output = matrix * input * scale + bias`.
#[derive(Clone, Copy, Debug)]
pub struct Projection {
    pub matrix: Matrix,
    pub scale: f32,
    pub bias: Option<Vector>,
    pub output: Rows,
}

impl Projection {
    /// The same projection with a further scale.
    pub fn scaled(self, factor: f32) -> Self {
        Self { scale: self.scale * factor, ..self }
    }

    /// The same projection for a batch of `tokens`.
    pub fn take(self, tokens: usize) -> Self {
        Self { output: self.output.take(tokens), ..self }
    }
}

/// The three matrices of a gated feed-forward network: `down(activation(gate(x), up(x)))`.
///
/// An *ungated* network, such as BERT's, is `down(activation(gate(x)))`. Its `up` has no rows and no bytes, and counts
/// as 0 in an [activation](super::Activation::ungated) that adds 1 to it. So what its file calls `ffn_up` is `gate` here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gated<T> {
    pub gate: T,
    pub up: T,
    pub down: T,
}

impl Gated<MatrixShape> {
    pub fn is_ungated(self) -> bool {
        self.up.rows == 0
    }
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
