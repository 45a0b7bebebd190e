//! preheat's CPU kernels. Each runs on one thread, and is written once for all instruction sets.
//!
//! [`choose`] returns the [`Kernels`] of one instruction set. They are a trait object, so no kernel is compiled again
//! in the crates that call them.

// The kernels index several arrays with one counter. The compiler unrolls such loops as it would iterator chains, and
// has far less code to optimize.
#![allow(clippy::needless_range_loop)]

pub mod amx;
pub mod attention;
pub mod bidirectional;
pub mod delta;
pub mod elementwise;
mod floats;
mod formats;
pub mod inputs;
pub mod latent;
mod matvec;
mod panels;
mod parameters;
mod peaks;
mod prefetch;
mod simd;
pub mod sparse_attention;
pub mod strips;
mod tiled;

use std::sync::LazyLock;

use attention::{Attention, Softmax};
use bidirectional::BidirectionalAttention;
use formats::{Format, with_format};
use half::f16;
use inputs::{GROUP, Inputs, Span};
use latent::Expansion;
pub use parameters::{Activation, ActivationKind, Binary, RopePairing, Unary, Window};
pub use peaks::REGISTER_PRODUCTS;
pub use prefetch::Ahead;
use preheat_quant::TensorType;
use simd::Simd;
use sparse_attention::SparseAttention;
use strips::STRIP;

/// The most rows of weights in one multiplication. Their products are one group of activations, so a task that computes
/// them can also quantize them.
pub const TILE_ROWS: usize = GROUP;
/// One token's products with the rows of a multiplication.
pub type Tile = [f32; TILE_ROWS];

/// Whole rows of a matrix, as they lie in the file.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    /// How the weights are stored.
    pub kind: TensorType,
    /// The number of weights in a row.
    pub width: usize,
    /// The rows, one after another.
    pub bytes: &'a [u8],
}

impl<'a> Weights<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.kind.bytes_for(self.width)
    }

    /// The bytes of this row and of all that follow it.
    #[inline]
    pub fn bytes_from(self, row: usize) -> &'a [u8] {
        &self.bytes[row * self.kind.bytes_for(self.width)..]
    }

    /// The matrix that consists of these rows.
    #[inline]
    pub fn part(self, rows: &std::ops::Range<usize>) -> Self {
        let row_bytes = self.kind.bytes_for(self.width);
        Self { bytes: &self.bytes[rows.start * row_bytes..rows.end * row_bytes], ..self }
    }
}

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    /// The name of the instruction set, as [`choose`] takes it.
    fn name(&self) -> &'static str;
    /// Multiplies at most [`TILE_ROWS`] rows with each selected row of `inputs`, and writes one tile for each. If there
    /// are fewer rows, the rest of each tile is arbitrary.
    ///
    /// Meanwhile it prefetches about as many bytes of `ahead`.
    fn multiply(&self, weights: Weights, inputs: Inputs, out: &mut [Tile], ahead: Ahead);
    /// Quantizes a row of activations, and pads it with zeros to the end of `spans`.
    fn quantize(&self, values: &[f32], spans: &mut [Span]);
    /// Quantizes each tile into the same group of one span, and leaves the other groups alone. Those spans start at
    /// `spans`, and lie `stride` apart.
    ///
    /// # Safety
    /// The spans must be valid, and nothing else may use that group of them.
    unsafe fn quantize_tiles(&self, tiles: &[Tile], spans: *mut Span, stride: usize, group: usize);
    /// Copies the first `width` values of each tile to one row. Those rows start at `rows`, and lie `stride` apart.
    ///
    /// # Safety
    /// The rows must be valid for `width` values, which nothing else may use.
    unsafe fn store_tiles(&self, tiles: &[Tile], rows: *mut f32, stride: usize, width: usize);
    /// Applies a gated activation to the gate and up projections, and writes the result over `gate`. Without `up`, that
    /// is 0.
    fn activate(&self, how: Activation, gate: &mut [Tile], up: Option<&[Tile]>);
    /// Adds `bias` to the start of each tile.
    fn add_bias(&self, tiles: &mut [Tile], bias: &[f32]);
    /// Combines each value of `to` with the same value of `from`, or with its only value.
    fn binary(&self, how: Binary, from: &[f32], to: &mut [f32]);
    /// Applies a function to each value.
    fn unary(&self, how: Unary, values: &mut [f32]);
    /// Computes one token of a depthwise convolution, followed by SiLU. Each tap is a row of inputs and a row of
    /// weights.
    ///
    /// With `length`, which is a target L2 norm and an epsilon, the result is then normalized to that norm.
    fn convolve(&self, out: &mut [f32], taps: &[(&[f32], &[f32])], length: Option<(f32, f32)>);
    /// Runs the gated delta rule or Mamba-2's over a chunk of tokens: see [`delta`]. It updates `state`, and writes a
    /// row of `outputs` for each token, padded to whole strips. `workspace` has [`delta::workspace_floats`] values.
    fn advance_delta(
        &self,
        chunk: &delta::Chunk,
        state: &mut [f32],
        outputs: &mut [f32],
        workspace: &mut [f32],
    );
    /// Applies RMS normalization to each run of `weights.len()` values.
    fn rms_norm(&self, values: &mut [f32], weights: &[f32], epsilon: f32);
    /// Applies layer normalization to one row.
    fn layer_norm(&self, row: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32);
    /// Adds `scale` times each value to the same element of `sums`.
    fn add_scaled(&self, sums: &mut [f32], values: &[f32], scale: f32);
    /// Applies RoPE to the first `angles.len()` values of a head. `angles` holds the cosines and then the sines.
    fn rope(&self, values: &mut [f32], angles: &[f32], pairing: RopePairing);
    /// Computes attention over a range of positions. For each query it writes a [`Softmax`], and a row of `outputs`
    /// that is [`padded_value_width`](attention::Head::padded_value_width) wide and not yet divided by the softmax's
    /// sum.
    fn attend(&self, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]);
    /// Expands a block of a latent cache into one head's block of keys and values. `workspace` has
    /// [`Expansion::workspace_floats`] values.
    fn expand_latents(
        &self,
        expansion: &Expansion,
        latents: &[f16],
        block: &mut [f16],
        workspace: &mut [f32],
    );
    /// Computes attention without a mask or a cache, and writes each query's result to its row of `outputs`.
    /// `workspace` has [`bidirectional::workspace_floats`] values.
    fn attend_bidirectionally(
        &self,
        work: &BidirectionalAttention,
        outputs: &mut [&mut [f32]],
        workspace: &mut [f32],
    );
    /// Like [`attend`](Self::attend), but over selected entries of the cache. `workspace` has
    /// [`sparse_attention::workspace_floats`] values.
    fn sparse_attention(
        &self,
        work: &SparseAttention,
        outputs: &mut [f32],
        softmaxes: &mut [Softmax],
        workspace: &mut [f32],
    );
    /// Computes an indexer's scores of up to [`STRIP`] keys for each token. The queries are each token's heads in turn.
    /// A score is the sum over the heads of the ReLU of query times key, each multiplied by its weight if there are
    /// any.
    fn indexer_scores(
        &self,
        work: &SparseAttention,
        weights: Option<&[f32]>,
        scores: &mut [[f32; STRIP]],
        workspace: &mut [f32],
    );
    /// Pools rows, each of which is given as values, gates and the gates' biases. In each column, the values are
    /// averaged under a softmax of their gates plus biases.
    fn pool(&self, out: &mut [f32], sources: &[[&[f32]; 3]]);
    /// Reads the bytes and does nothing with them, to measure the bandwidth of memory. It reads so many parts of them side
    /// by side, which keeps more loads in flight than one stream does.
    fn read_all(&self, bytes: &[u8], streams: usize);
    /// Multiplies [`REGISTER_PRODUCTS`] pairs of bytes in registers, to measure the peak rate of arithmetic.
    fn multiply_in_registers(&self);
    /// The same for floats, which attention multiplies.
    fn multiply_floats_in_registers(&self);
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        if self.has_amx() { amx::NAME } else { S::NAME }
    }

    fn multiply(&self, weights: Weights, inputs: Inputs, out: &mut [Tile], ahead: Ahead) {
        assert!(weights.width == inputs.width && out.len() == inputs.row_indices.len());
        macro_rules! multiply {
            ($format:ty) => {
                multiply_quantized::<S, $format>(*self, weights, inputs, out, ahead)
            };
        }
        match weights.kind {
            TensorType::F32 | TensorType::F16 | TensorType::BF16 => {
                floats::multiply(self.base(), weights, inputs, out, ahead)
            }
            kind => with_format!(kind, multiply),
        }
    }

    fn quantize(&self, values: &[f32], spans: &mut [Span]) {
        inputs::quantize(self.base(), values, spans);
    }

    unsafe fn quantize_tiles(&self, tiles: &[Tile], spans: *mut Span, stride: usize, group: usize) {
        // SAFETY: the caller gives the same guarantee that this function needs.
        unsafe { inputs::quantize_tiles(self.base(), tiles, spans, stride, group) };
    }

    unsafe fn store_tiles(&self, tiles: &[Tile], rows: *mut f32, stride: usize, width: usize) {
        // SAFETY: the caller gives the same guarantee that this function needs.
        unsafe { elementwise::store_tiles(self.base(), tiles, rows, stride, width) };
    }

    fn activate(&self, how: Activation, gate: &mut [Tile], up: Option<&[Tile]>) {
        elementwise::activate(self.base(), how, gate, up);
    }

    fn add_bias(&self, tiles: &mut [Tile], bias: &[f32]) {
        elementwise::add_bias(self.base(), tiles, bias);
    }

    fn layer_norm(&self, row: &mut [f32], weights: &[f32], biases: &[f32], epsilon: f32) {
        elementwise::layer_norm(self.base(), row, weights, biases, epsilon);
    }

    fn attend_bidirectionally(
        &self,
        work: &BidirectionalAttention,
        outputs: &mut [&mut [f32]],
        workspace: &mut [f32],
    ) {
        bidirectional::attend(self.base(), work, outputs, workspace);
    }

    fn binary(&self, how: Binary, from: &[f32], to: &mut [f32]) {
        elementwise::binary(self.base(), how, from, to);
    }

    fn unary(&self, how: Unary, values: &mut [f32]) {
        elementwise::unary(self.base(), how, values);
    }

    fn convolve(&self, out: &mut [f32], taps: &[(&[f32], &[f32])], length: Option<(f32, f32)>) {
        elementwise::convolve(self.base(), out, taps, length);
    }

    fn advance_delta(
        &self,
        chunk: &delta::Chunk,
        state: &mut [f32],
        outputs: &mut [f32],
        workspace: &mut [f32],
    ) {
        delta::advance(self.base(), chunk, state, outputs, workspace);
    }

    fn rms_norm(&self, values: &mut [f32], weights: &[f32], epsilon: f32) {
        elementwise::rms_norm(self.base(), values, weights, epsilon);
    }

    fn add_scaled(&self, sums: &mut [f32], values: &[f32], scale: f32) {
        elementwise::add_scaled(self.base(), sums, values, scale);
    }

    fn rope(&self, values: &mut [f32], angles: &[f32], pairing: RopePairing) {
        elementwise::rope(self.base(), values, angles, pairing);
    }

    fn attend(&self, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]) {
        attention::attend(self.base(), work, outputs, softmaxes);
    }

    fn expand_latents(
        &self,
        expansion: &Expansion,
        latents: &[f16],
        block: &mut [f16],
        workspace: &mut [f32],
    ) {
        latent::expand(self.base(), expansion, latents, block, workspace);
    }

    fn sparse_attention(
        &self,
        work: &SparseAttention,
        outputs: &mut [f32],
        softmaxes: &mut [Softmax],
        workspace: &mut [f32],
    ) {
        sparse_attention::attend(self.base(), work, outputs, softmaxes, workspace);
    }

    fn indexer_scores(
        &self,
        work: &SparseAttention,
        weights: Option<&[f32]>,
        scores: &mut [[f32; STRIP]],
        workspace: &mut [f32],
    ) {
        sparse_attention::indexer_scores(self.base(), work, weights, scores, workspace);
    }

    fn pool(&self, out: &mut [f32], sources: &[[&[f32]; 3]]) {
        elementwise::pool(self.base(), out, sources);
    }

    fn read_all(&self, bytes: &[u8], streams: usize) {
        peaks::read_all(self.base(), bytes, streams);
    }

    fn multiply_in_registers(&self) {
        peaks::multiply_in_registers(*self);
    }

    fn multiply_floats_in_registers(&self) {
        peaks::multiply_floats_in_registers(self.base());
    }
}

fn multiply_quantized<S: Simd, F: Format>(
    simd: S,
    weights: Weights,
    inputs: Inputs,
    out: &mut [Tile],
    ahead: Ahead,
) {
    if out.len() >= tiled::fewest_tokens::<S, F>() {
        tiled::multiply::<S, F>(simd, weights, inputs, out, ahead);
    } else {
        matvec::multiply::<S, F>(simd, weights, inputs, out, ahead);
    }
}

/// The kernels of every instruction set that this CPU has, the fastest last.
pub static AVAILABLE: LazyLock<Vec<Box<dyn Kernels>>> = LazyLock::new(|| {
    let mut sets: Vec<Box<dyn Kernels>> = vec![Box::new(simd::scalar::Scalar)];
    #[cfg(target_arch = "x86_64")]
    {
        sets.extend(simd::avx2::Avx2::<false>::detect().map(|simd| Box::new(simd) as _));
        sets.extend(simd::avx2::Avx2::<true>::detect().map(|simd| Box::new(simd) as _));
        sets.extend(simd::avx512::Avx512::detect().map(|simd| Box::new(simd) as _));
    }
    #[cfg(target_arch = "aarch64")]
    sets.extend(simd::neon::Neon::detect().map(|simd| Box::new(simd) as _));
    sets
});

/// The kernels of the instruction set with this name, in any letter case, or `None` if the CPU lacks it. Without a
/// name, it chooses the fastest.
pub fn choose(name: Option<&str>) -> Option<&'static dyn Kernels> {
    let is_wanted = |set: &&dyn Kernels| name.is_none_or(|name| name.eq_ignore_ascii_case(set.name()));
    AVAILABLE.iter().map(Box::as_ref).rfind(is_wanted)
}
