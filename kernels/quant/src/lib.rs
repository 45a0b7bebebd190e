//! The formats that tensors are stored in, with a plain scalar decoding of each.
//!
//! The decoders here are the reference for the vector kernels, and serve where speed does not matter:
//! norm weights and embedding rows.

mod blocks;
mod cache;
pub mod codebooks;
pub mod samples;

use std::fmt;

pub use blocks::{
    NVFP4_SCALES, iq1_m_unit, k_scales_and_minimums, q3_k_scales, q8_0_block, quantize_q8_0, with_parity,
};
pub use cache::{CacheType, CacheTypes};

macro_rules! tensor_types {
    ($($name:ident = $id:literal, $weights:literal in $bytes:literal;)+) => {
        /// How a tensor's values are stored. The numbers are GGUF's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[allow(non_camel_case_types, missing_docs, clippy::upper_case_acronyms)]
        pub enum TensorType {
            $($name = $id,)+
        }

        impl TensorType {
            /// Every type whose size is known, whether or not it can be computed with.
            pub const ALL: &[Self] = &[$(Self::$name,)+];

            /// The number of weights in one block, and the block's size in bytes.
            #[inline]
            pub const fn block(self) -> (usize, usize) {
                match self {
                    $(Self::$name => ($weights, $bytes),)+
                }
            }
        }
    };
}

tensor_types! {
    F32 = 0, 1 in 4;
    F16 = 1, 1 in 2;
    Q4_0 = 2, 32 in 18;
    Q4_1 = 3, 32 in 20;
    Q5_0 = 6, 32 in 22;
    Q5_1 = 7, 32 in 24;
    Q8_0 = 8, 32 in 34;
    Q8_1 = 9, 32 in 36;
    Q2_K = 10, 256 in 84;
    Q3_K = 11, 256 in 110;
    Q4_K = 12, 256 in 144;
    Q5_K = 13, 256 in 176;
    Q6_K = 14, 256 in 210;
    Q8_K = 15, 256 in 292;
    IQ2_XXS = 16, 256 in 66;
    IQ2_XS = 17, 256 in 74;
    IQ3_XXS = 18, 256 in 98;
    IQ1_S = 19, 256 in 50;
    IQ4_NL = 20, 32 in 18;
    IQ3_S = 21, 256 in 110;
    IQ2_S = 22, 256 in 82;
    IQ4_XS = 23, 256 in 136;
    I8 = 24, 1 in 1;
    I16 = 25, 1 in 2;
    I32 = 26, 1 in 4;
    I64 = 27, 1 in 8;
    F64 = 28, 1 in 8;
    IQ1_M = 29, 256 in 56;
    BF16 = 30, 1 in 2;
    TQ1_0 = 34, 256 in 54;
    TQ2_0 = 35, 256 in 66;
    MXFP4 = 39, 32 in 17;
    NVFP4 = 40, 64 in 36;
    Q1_0 = 41, 128 in 18;
    Q2_0 = 42, 64 in 18;
}

/// Decodes the bytes of one block into its weights.
type Decoder = fn(&[u8], &mut [f32]);

impl TensorType {
    /// The type with this GGUF number.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&kind| kind as u32 == id)
    }

    /// Whether values come in blocks that share a scale.
    pub const fn is_quantized(self) -> bool {
        self.block().0 > 1
    }

    /// The size in bytes of `weights` values, which must be a whole number of blocks.
    #[inline]
    pub const fn bytes_for(self, weights: usize) -> usize {
        let (block_weights, block_bytes) = self.block();
        weights / block_weights * block_bytes
    }

    /// Whether preheat can compute with this type.
    pub fn is_supported(self) -> bool {
        self.decoder().is_some()
    }

    /// Every type that preheat can compute with.
    pub fn supported() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|kind| kind.is_supported())
    }

    fn decoder(self) -> Option<Decoder> {
        Some(match self {
            Self::F32 => blocks::f32,
            Self::F16 => blocks::f16,
            Self::BF16 => blocks::bf16,
            Self::Q8_0 => blocks::q8_0,
            Self::Q4_K => blocks::q4_k,
            Self::Q5_K => blocks::q5_k,
            Self::Q6_K => blocks::q6_k,
            Self::Q1_0 => blocks::q1_0,
            Self::Q2_0 => blocks::q2_0,
            Self::Q4_0 => blocks::q4_0,
            Self::Q4_1 => blocks::q4_1,
            Self::Q5_0 => blocks::q5_0,
            Self::Q5_1 => blocks::q5_1,
            Self::Q2_K => blocks::q2_k,
            Self::Q3_K => blocks::q3_k,
            Self::TQ1_0 => blocks::tq1_0,
            Self::TQ2_0 => blocks::tq2_0,
            Self::MXFP4 => blocks::mxfp4,
            Self::NVFP4 => blocks::nvfp4,
            Self::IQ1_S => blocks::iq1_s,
            Self::IQ1_M => blocks::iq1_m,
            Self::IQ2_XXS => blocks::iq2_xxs,
            Self::IQ2_XS => blocks::iq2_xs,
            Self::IQ2_S => blocks::iq2_s,
            Self::IQ3_XXS => blocks::iq3_xxs,
            Self::IQ3_S => blocks::iq3_s,
            Self::IQ4_NL => blocks::iq4_nl,
            Self::IQ4_XS => blocks::iq4_xs,
            _ => return None,
        })
    }

    /// Makes random blocks that hold `count` weights, and returns their bytes and their decoded weights.
    ///
    /// A block is drawn again until its weights are finite, and neither tiny nor huge.
    pub fn random_blocks(self, count: usize, random: &mut impl rand::Rng) -> (Vec<u8>, Vec<f32>) {
        let (block_weights, block_bytes) = self.block();
        let mut bytes = vec![0; self.bytes_for(count)];
        let mut weights = vec![0.0; count];
        for (block, weights) in bytes.chunks_mut(block_bytes).zip(weights.chunks_mut(block_weights)) {
            while !(0.1..100.0).contains(&weights.iter().map(|weight: &f32| weight.abs()).sum::<f32>()) {
                random.fill_bytes(block);
                self.dequantize(block, weights);
            }
        }
        (bytes, weights)
    }

    /// Decodes `bytes` into `out`.
    ///
    /// # Panics
    /// If the type is not [supported](Self::is_supported), or the two lengths disagree.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        let decode = self.decoder().expect("unsupported types are refused at load");
        let (block_weights, block_bytes) = self.block();
        assert_eq!(bytes.len() * block_weights, out.len() * block_bytes);
        for (block, weights) in bytes.chunks_exact(block_bytes).zip(out.chunks_exact_mut(block_weights)) {
            decode(block, weights);
        }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}"))
    }
}
