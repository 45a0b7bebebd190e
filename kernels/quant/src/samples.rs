//! Seeded weights of every supported type, for tests.

use half::{bf16, f16};
use rand::Rng;

use super::TensorType;

/// Each type that can be computed with, and the offsets of the f16 scales in its block. Every other byte of a
/// quantized block may have any value. An entry here puts a type through all the tests of the kernels.
const TYPES: &[(TensorType, &[usize])] = &[
    (TensorType::F32, &[]),
    (TensorType::F16, &[]),
    (TensorType::BF16, &[]),
    (TensorType::Q8_0, &[0]),
    (TensorType::Q4_K, &[0, 2]),
    (TensorType::Q5_K, &[0, 2]),
    (TensorType::Q6_K, &[208]),
    (TensorType::Q1_0, &[0]),
    (TensorType::Q2_0, &[0]),
    (TensorType::Q4_0, &[0]),
    (TensorType::Q4_1, &[0, 2]),
    (TensorType::Q5_0, &[0]),
    (TensorType::Q5_1, &[0, 2]),
    (TensorType::Q2_K, &[80, 82]),
    (TensorType::Q3_K, &[108]),
    (TensorType::TQ1_0, &[52]),
    (TensorType::TQ2_0, &[64]),
    (TensorType::MXFP4, &[]),
    (TensorType::NVFP4, &[]),
    (TensorType::IQ1_S, &[0]),
    (TensorType::IQ1_M, &[]),
    (TensorType::IQ2_XXS, &[0]),
    (TensorType::IQ2_XS, &[0]),
    (TensorType::IQ2_S, &[0]),
    (TensorType::IQ3_XXS, &[0]),
    (TensorType::IQ3_S, &[0]),
    (TensorType::IQ4_NL, &[0]),
    (TensorType::IQ4_XS, &[0]),
];

/// Every type for which samples can be made.
pub fn types() -> impl Iterator<Item = TensorType> {
    TYPES.iter().map(|entry| entry.0)
}

/// Random values between -1 and 1.
pub fn floats(count: usize, random: &mut impl Rng) -> Vec<f32> {
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

/// The bytes of `count` weights, with random quants, and with small scales of either sign.
pub fn weights(kind: TensorType, count: usize, random: &mut impl Rng) -> Vec<u8> {
    let mut bytes = vec![0; kind.bytes_for(count)];
    random.fill_bytes(&mut bytes);
    let largest = if kind.is_quantized() { 1e-3 } else { 1.0 };
    set_scales(kind, &mut bytes, || random.random_range(-largest..largest));
    bytes
}

/// Overwrites every scale in `bytes`, which is whole blocks, with the next result of `scale`. In F32, F16 and BF16
/// the value itself is overwritten.
pub fn set_scales(kind: TensorType, bytes: &mut [u8], mut scale: impl FnMut() -> f32) {
    let (_, offsets) = TYPES.iter().find(|entry| entry.0 == kind).expect("the type is listed");
    for block in bytes.chunks_exact_mut(kind.block().1) {
        match kind {
            TensorType::F32 => block.copy_from_slice(&scale().to_le_bytes()),
            TensorType::F16 => block.copy_from_slice(&f16::from_f32(scale()).to_le_bytes()),
            TensorType::BF16 => block.copy_from_slice(&bf16::from_f32(scale()).to_le_bytes()),
            // The scales of the two FP4 types cannot be negative or NaN, so they are clamped to a usual range.
            TensorType::MXFP4 => block[0] = ((scale().to_bits() >> 23) as u8).clamp(100, 150),
            TensorType::NVFP4 => {
                for byte in &mut block[..4] {
                    *byte = (scale().abs() * 3e4).min(126.0) as u8;
                }
            }
            TensorType::IQ1_M => {
                let bits = f16::from_f32(scale()).to_bits();
                // The f16 is spread over the top nibbles of the block's last four 16-bit words.
                for nibble in 0..4 {
                    let byte = &mut block[49 + 2 * nibble];
                    *byte = *byte & 15 | ((bits >> (4 * nibble)) as u8) << 4;
                }
            }
            _ => {
                for &offset in *offsets {
                    block[offset..][..2].copy_from_slice(&f16::from_f32(scale()).to_le_bytes());
                }
            }
        }
    }
}

/// The weights that `bytes` holds.
pub fn decoded(kind: TensorType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / kind.block().1 * kind.block().0];
    kind.dequantize(bytes, &mut values);
    values
}
