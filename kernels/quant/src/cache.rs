//! The formats of a KV cache.
//!
//! Each value is stored as a *code*. In a quantized type, the 32 codes of a *group* share an f16 scale.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::q8_0_block;

const GROUP: usize = 32;

/// How the KV cache stores a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// A half-precision float.
    #[default]
    F16,
    /// A signed byte, with an f16 scale for each 32 values.
    Q8_0,
    /// The upper half of a float.
    BF16,
    /// Four bits that count from -8, with an f16 scale for each 32 values.
    Q4_0,
}

impl CacheType {
    /// Every cache type.
    pub const ALL: [Self; 4] = [Self::F16, Self::Q8_0, Self::BF16, Self::Q4_0];

    /// The type that llama.cpp calls `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    /// The name that llama.cpp gives this type.
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
            Self::BF16 => "bf16",
            Self::Q4_0 => "q4_0",
        }
    }

    /// The size of one value, without any scale.
    #[inline(always)]
    pub fn code_bits(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 16,
            Self::Q8_0 => 8,
            Self::Q4_0 => 4,
        }
    }

    /// Whether each 32 values share a scale.
    #[inline(always)]
    pub fn is_quantized(self) -> bool {
        self.code_bits() < 16
    }

    /// The size in bytes of an even number of codes, without their scales.
    #[inline(always)]
    pub fn code_bytes(self, codes: usize) -> usize {
        codes * self.code_bits() / 8
    }

    /// The size in bytes of this many values, rounded up to whole blocks.
    #[inline(always)]
    pub fn bytes_for(self, values: usize) -> usize {
        match self.is_quantized() {
            true => values.div_ceil(GROUP) * (self.code_bytes(GROUP) + size_of::<f16>()),
            false => self.code_bytes(values),
        }
    }

    /// Rounds up to 32 values as llama.cpp does. Returns their scale, which is 1 for floats, and their codes.
    #[inline]
    pub fn encode(self, values: &[f32]) -> (f16, [u16; GROUP]) {
        let mut codes = [0; GROUP];
        let used = &mut codes[..values.len()];
        match self {
            Self::F16 => used.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
            Self::BF16 => used.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
            Self::Q8_0 => {
                let (scale, quants) = q8_0_block(values);
                return (scale, quants.map(|quant| u16::from(quant as u8)));
            }
            Self::Q4_0 => {
                // The first value of the largest magnitude gets the code 0. A NaN counts as the largest.
                let extreme = values.iter().rev().max_by_key(|value| value.abs().to_bits());
                let scale = extreme.map_or(0.0, |extreme| extreme / -8.0);
                let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
                for (code, value) in used.iter_mut().zip(values) {
                    *code = ((value * inverse + 8.5) as u16).min(15);
                }
                return (f16::from_f32(scale), codes);
            }
        }
        (f16::ONE, codes)
    }

    /// The value of a code, before it is multiplied by its scale.
    #[inline]
    pub fn decode(self, code: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(code).to_f32(),
            Self::BF16 => bf16::from_bits(code).to_f32(),
            Self::Q8_0 => f32::from(code as i8),
            Self::Q4_0 => f32::from(code) - 8.0,
        }
    }

    /// Takes `bytes` as an array of codes, and writes `codes` at every `step`-th index from `first` on. Of two codes
    /// in a byte, the earlier has the low bits.
    #[inline]
    pub fn write_codes(self, bytes: &mut [u8], first: usize, step: usize, codes: &[u16]) {
        let places = codes.iter().enumerate().map(|(index, &code)| (first + index * step, code));
        match self.code_bits() {
            16 if step == 1 => {
                bytes[2 * first..][..size_of_val(codes)].copy_from_slice(bytemuck::cast_slice(codes));
            }
            16 => places.for_each(|(at, code)| bytes.as_chunks_mut().0[at] = code.to_le_bytes()),
            8 => places.for_each(|(at, code)| bytes[at] = code as u8),
            _ => places.for_each(|(at, code)| {
                let shift = at % 2 * 4;
                bytes[at / 2] = bytes[at / 2] & (0xf0 >> shift) | (code as u8) << shift;
            }),
        }
    }

    /// Reads what [`write_codes`](Self::write_codes) has written.
    pub fn read_codes(self, bytes: &[u8], first: usize, step: usize, codes: &mut [u16]) {
        for (index, code) in codes.iter_mut().enumerate() {
            let at = first + index * step;
            *code = match self.code_bits() {
                16 => u16::from_le_bytes(bytes.as_chunks().0[at]),
                8 => bytes[at].into(),
                _ => ((bytes[at / 2] >> (at % 2 * 4)) & 15).into(),
            };
        }
    }
}

/// The types of both halves of a KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheTypes {
    /// How keys are stored.
    pub keys: CacheType,
    /// How values are stored.
    pub values: CacheType,
}

impl CacheTypes {
    /// The widest head that gets a Hadamard transform.
    pub const MAX_HADAMARD_WIDTH: usize = 512;

    /// How many neighbouring columns of a key, and of a value, a Hadamard transform mixes before they are stored. It
    /// is 1 where there is none.
    ///
    /// The transform spreads a few large columns over all, without which four bits would lose most of the others.
    /// The orders are llama.cpp's.
    #[inline]
    pub fn hadamard_orders(self, key_width: usize, value_width: usize, values_in_keys: bool) -> [usize; 2] {
        const SMALLEST: usize = 64;
        let order = |kind, width: usize, order: usize| {
            let fits = width.is_multiple_of(SMALLEST) && width <= Self::MAX_HADAMARD_WIDTH;
            if kind == CacheType::Q4_0 && fits && !values_in_keys { order } else { 1 }
        };
        [
            order(self.keys, key_width, key_width & key_width.wrapping_neg()),
            order(self.values, value_width, SMALLEST),
        ]
    }
}
