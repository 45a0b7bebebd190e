//! Random weights for a tensor, seeded by its name. `scripts/record_logits.py` makes the same bytes.

use half::{bf16, f16};
use preheat::unstable::{TensorSpec, TensorType};

/// The offset of each f16 scale in a block, and the value that gives a block of random bytes a variance of 1.
fn block_scales(kind: TensorType) -> &'static [(usize, f64)] {
    match kind {
        TensorType::Q4_0 => &[(0, 1.0 / 4.6)],
        TensorType::Q8_0 => &[(0, 1.0 / 74.0)],
        TensorType::Q4_K => &[(0, 1.0 / 258.0), (2, 7.5 / 258.0)],
        TensorType::Q5_K => &[(0, 1.0 / 527.0), (2, 15.5 / 527.0)],
        TensorType::Q6_K => &[(208, 1.0 / 1367.0)],
        _ => panic!("add the scales of {kind} here and to record_logits.py"),
    }
}

pub fn fill(TensorSpec { name, kind, shape }: &TensorSpec) -> Vec<u8> {
    let weights = shape.iter().product::<u64>();
    if *kind == TensorType::I32 {
        // A hash-routing table. Each token gets consecutive experts among the first eight, wrapping around.
        let expert =
            |index: u64| (random_word(adler32(name), (index / shape[0]) as usize) % 8 + index % shape[0]) % 8;
        return (0..weights).flat_map(|index| (expert(index) as u32).to_le_bytes()).collect();
    }
    let (mean, deviation) = match weights > shape[0] && !name.ends_with(".ssm_a") {
        true => (0.0, 1.0 / (shape[0] as f64).sqrt()),
        false if name.ends_with(".weight") || name.ends_with(".scale") => (1.0, 0.25),
        false => (if name.ends_with(".ssm_a") { -0.5 } else { 0.0 }, 0.25),
    };
    let seed = adler32(name);
    let block_bytes = kind.block().1;
    let mut bytes = vec![0; kind.bytes_for(weights as usize)];
    for (index, block) in bytes.chunks_exact_mut(block_bytes).enumerate() {
        let value = || (mean + signed_unit(random_word(seed, index)) * 3f64.sqrt() * deviation) as f32;
        match kind {
            TensorType::F32 => block.copy_from_slice(&value().to_le_bytes()),
            TensorType::F16 => block.copy_from_slice(&f16::from_f32(value()).to_le_bytes()),
            TensorType::BF16 => block.copy_from_slice(&bf16::from_f32(value()).to_le_bytes()),
            _ => {
                let word = |offset| random_word(seed, index * block_bytes + offset);
                for (offset, byte) in block.iter_mut().enumerate() {
                    *byte = word(offset) as u8;
                }
                for &(offset, factor) in block_scales(*kind) {
                    let scale = (1.0 + signed_unit(word(0)) / 2.0) * deviation * factor;
                    block[offset..][..2].copy_from_slice(&f16::from_f32(scale as f32).to_le_bytes());
                }
            }
        }
    }
    bytes
}

fn adler32(name: &str) -> u64 {
    let (low, high) = name.bytes().fold((1, 0), |(low, high), byte| {
        let low = (low + u64::from(byte)) % 65521;
        (low, (high + low) % 65521)
    });
    high << 16 | low
}

/// SplitMix64.
fn random_word(seed: u64, index: usize) -> u64 {
    let word = (index as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(seed);
    let word = (word ^ (word >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ (word >> 31)
}

/// A number from -1 up to 1, from the word's top 24 bits.
fn signed_unit(word: u64) -> f64 {
    (word >> 40) as f64 / f64::from(1 << 23) - 1.0
}
