//! Single-threaded kernels, each written once over [`Simd`], and the choice of instruction set.

pub mod attention;
pub mod delta;
pub mod elementwise;
mod floats;
mod formats;
pub mod inputs;
mod matvec;
mod parameters;
mod peaks;
mod simd;
pub mod sparse_attention;
pub mod strips;
#[cfg(test)]
mod tests;
mod tiled;

use std::sync::LazyLock;

use attention::{Attention, Softmax};
use formats::{Format, with_format};
use inputs::{GROUP, Inputs, Span};
pub use peaks::REGISTER_PRODUCTS;
use sparse_attention::SparseAttention;
use strips::STRIP;

pub use parameters::{Activation, Binary, RopePairing, Unary};
use preheat_quant::TensorType;
use simd::Simd;

/// The most rows in one multiplication. It is a group of activations, so that a task which computes them can
/// also quantize them.
pub const TILE_ROWS: usize = GROUP;
/// One token's products with the rows of a multiplication.
pub type Tile = [f32; TILE_ROWS];

/// From this many tokens on, unpacking the weights once is cheaper than walking them for each token.
const TILED_TOKENS: usize = 4;

/// Whole rows of a matrix, as they lie in the file.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub kind: TensorType,
    pub width: usize,
    pub bytes: &'a [u8],
}

impl Weights<'_> {
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.kind.bytes_for(self.width)
    }

    #[inline]
    pub fn part(self, rows: &std::ops::Range<usize>) -> Self {
        let row_bytes = self.kind.bytes_for(self.width);
        Self { bytes: &self.bytes[rows.start * row_bytes..rows.end * row_bytes], ..self }
    }
}

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// Multiplies at most a tile of rows with each pick of `inputs`. What lies beyond the rows is arbitrary.
    fn multiply(&self, weights: Weights, inputs: Inputs, out: &mut [Tile]);
    /// Quantizes a row, and pads it with zeros to the end of `spans`.
    fn quantize(&self, values: &[f32], spans: &mut [Span]);
    /// # Safety
    /// `span` must be valid, and nothing else may use that group of it.
    unsafe fn quantize_group(&self, values: &Tile, span: *mut Span, group: usize);
    /// Joins each gate with its up, in the gate's place.
    fn activate(&self, how: Activation, gate: &mut [Tile], up: &[Tile]);
    fn binary(&self, how: Binary, from: &[f32], to: &mut [f32]);
    fn unary(&self, how: Unary, values: &mut [f32]);
    fn convolve(&self, out: &mut [f32], taps: &[(&[f32], &[f32])], length: Option<(f32, f32)>);
    fn advance_delta(
        &self,
        chunk: &delta::Chunk,
        state: &mut [f32],
        outputs: &mut [f32],
        workspace: &mut [f32],
    );
    /// Normalizes each run of `weights.len()` values.
    fn rms_norm(&self, values: &mut [f32], weights: &[f32], epsilon: f32);
    fn add_scaled(&self, sums: &mut [f32], values: &[f32], scale: f32);
    /// Turns the start of `values` by `angles`: the cosines, then the sines.
    fn rope(&self, values: &mut [f32], angles: &[f32], pairing: RopePairing);
    fn attend(&self, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]);
    fn sparse_attention(
        &self,
        work: &SparseAttention,
        outputs: &mut [f32],
        softmaxes: &mut [Softmax],
        workspace: &mut [f32],
    );
    fn indexer_scores(
        &self,
        work: &SparseAttention,
        weights: Option<&[f32]>,
        scores: &mut [[f32; STRIP]],
        workspace: &mut [f32],
    );
    /// Each source is values, gates and the gates' biases.
    fn pool(&self, out: &mut [f32], sources: &[[&[f32]; 3]]);
    /// These two only take time.
    fn read_all(&self, bytes: &[u8]);
    fn multiply_in_registers(&self);
}

/// Compiles an expression for the instruction set.
macro_rules! compiled {
    ($simd:expr, $kernel:expr) => {
        $simd.run(
            #[inline(always)]
            || $kernel,
        )
    };
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn multiply(&self, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
        let simd = *self;
        assert!(weights.width == inputs.width && out.len() == inputs.picks.len());
        debug_assert!(weights.rows() <= TILE_ROWS);
        macro_rules! multiply {
            ($format:ty) => {
                multiply_quantized::<S, $format>(simd, weights, inputs, out)
            };
        }
        match weights.kind {
            TensorType::F32 => {
                compiled!(simd, floats::multiply::<S, { floats::F32 }>(simd, weights, inputs, out))
            }
            TensorType::F16 => {
                compiled!(simd, floats::multiply::<S, { floats::F16 }>(simd, weights, inputs, out))
            }
            TensorType::BF16 if out.len() >= TILED_TOKENS && simd.has_bf16_pairs() => {
                compiled!(simd, floats::multiply::<S, { floats::BF16_PAIRS }>(simd, weights, inputs, out))
            }
            TensorType::BF16 => {
                compiled!(simd, floats::multiply::<S, { floats::BF16 }>(simd, weights, inputs, out))
            }
            kind => with_format!(kind, multiply),
        }
    }

    fn quantize(&self, values: &[f32], spans: &mut [Span]) {
        compiled!(self, inputs::quantize(*self, values, spans));
    }

    unsafe fn quantize_group(&self, values: &Tile, span: *mut Span, group: usize) {
        // SAFETY: the caller's promise is the same.
        compiled!(self, unsafe { inputs::quantize_group(*self, values, span, group) });
    }

    fn binary(&self, how: Binary, from: &[f32], to: &mut [f32]) {
        compiled!(self, elementwise::binary(*self, how, from, to));
    }

    fn unary(&self, how: Unary, values: &mut [f32]) {
        compiled!(self, elementwise::unary(*self, how, values));
    }

    fn convolve(&self, out: &mut [f32], taps: &[(&[f32], &[f32])], length: Option<(f32, f32)>) {
        compiled!(self, elementwise::convolve(*self, out, taps, length));
    }

    fn advance_delta(
        &self,
        chunk: &delta::Chunk,
        state: &mut [f32],
        outputs: &mut [f32],
        workspace: &mut [f32],
    ) {
        compiled!(self, delta::advance(*self, chunk, state, outputs, workspace));
    }

    fn activate(&self, how: Activation, gate: &mut [Tile], up: &[Tile]) {
        compiled!(
            self,
            for (gate, up) in gate.iter_mut().zip(up) {
                elementwise::activate(*self, how, gate, up);
            }
        );
    }

    fn rms_norm(&self, values: &mut [f32], weights: &[f32], epsilon: f32) {
        compiled!(self, elementwise::rms_norm(*self, values, weights, epsilon));
    }

    fn add_scaled(&self, sums: &mut [f32], values: &[f32], scale: f32) {
        compiled!(self, elementwise::add_scaled(sums, values, scale));
    }

    fn rope(&self, values: &mut [f32], angles: &[f32], pairing: RopePairing) {
        compiled!(self, elementwise::rope(values, angles, pairing));
    }

    fn attend(&self, work: &Attention, outputs: &mut [f32], softmaxes: &mut [Softmax]) {
        compiled!(self, attention::attend(*self, work, outputs, softmaxes));
    }

    fn sparse_attention(
        &self,
        work: &SparseAttention,
        outputs: &mut [f32],
        softmaxes: &mut [Softmax],
        workspace: &mut [f32],
    ) {
        compiled!(self, sparse_attention::attend(*self, work, outputs, softmaxes, workspace));
    }

    fn indexer_scores(
        &self,
        work: &SparseAttention,
        weights: Option<&[f32]>,
        scores: &mut [[f32; STRIP]],
        workspace: &mut [f32],
    ) {
        compiled!(self, sparse_attention::score(*self, work, weights, scores, workspace));
    }

    fn pool(&self, out: &mut [f32], sources: &[[&[f32]; 3]]) {
        compiled!(self, elementwise::pool(*self, out, sources));
    }

    fn read_all(&self, bytes: &[u8]) {
        compiled!(self, peaks::read_all(*self, bytes));
    }

    fn multiply_in_registers(&self) {
        compiled!(self, peaks::multiply_in_registers(*self));
    }
}

fn multiply_quantized<S: Simd, F: Format>(simd: S, weights: Weights, inputs: Inputs, out: &mut [Tile]) {
    if out.len() >= TILED_TOKENS {
        return tiled::multiply::<S, F>(simd, weights, inputs, out);
    }
    for (pick, out) in (0..).step_by(2).zip(out.chunks_mut(2)) {
        match out.len() {
            1 => compiled!(simd, matvec::multiply::<S, F, 1>(simd, weights, [inputs.spans_of(pick)], out)),
            _ => compiled!(
                simd,
                matvec::multiply::<S, F, 2>(
                    simd,
                    weights,
                    [inputs.spans_of(pick), inputs.spans_of(pick + 1)],
                    out
                )
            ),
        }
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

/// The instruction set with this name if the CPU has it, or without a name the fastest.
pub fn choose(name: Option<&str>) -> Option<&'static dyn Kernels> {
    let is_wanted = |set: &&dyn Kernels| name.is_none_or(|name| name.eq_ignore_ascii_case(set.name()));
    AVAILABLE.iter().map(Box::as_ref).rfind(is_wanted)
}
