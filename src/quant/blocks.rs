//! The layout of each block, as scalar code.

fn half_at(block: &[u8], offset: usize) -> f32 {
    half::f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

pub fn f32(block: &[u8], out: &mut [f32]) {
    out[0] = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
}

pub fn f16(block: &[u8], out: &mut [f32]) {
    out[0] = half_at(block, 0);
}

pub fn bf16(block: &[u8], out: &mut [f32]) {
    out[0] = half::bf16::from_le_bytes([block[0], block[1]]).to_f32();
}

/// An f16 scale, then 32 signed bytes.
pub fn q8_0(block: &[u8], out: &mut [f32]) {
    let scale = half_at(block, 0);
    for (weight, &code) in out.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(code as i8);
    }
}

/// Appends `values`, a whole number of blocks of 32, to `out` as Q8_0.
pub fn quantize_q8_0(values: &[f32], out: &mut Vec<u8>) {
    let (blocks, rest) = values.as_chunks::<32>();
    assert!(rest.is_empty(), "Q8_0 holds whole blocks of 32");
    for block in blocks {
        let scale = block.iter().fold(0.0, |largest: f32, value| largest.max(value.abs())) / 127.0;
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        out.extend(half::f16::from_f32(scale).to_le_bytes());
        out.extend(block.iter().map(|value| (value * inverse).round() as i8 as u8));
    }
}

/// Unpacks the twelve bytes in which Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums.
///
/// The first four of each fill the low bits of bytes 0..4 and 4..8. The last four have their low nibbles in
/// bytes 8..12 and their top two bits in the spare bits of the first eight bytes. Each result holds one
/// value a byte, the first in the lowest.
#[inline(always)]
pub fn k_scales_and_minimums(packed: [u8; 12]) -> (u64, u64) {
    let [scales, minimums, nibbles] = bytemuck::cast::<_, [u32; 3]>(packed).map(u32::from_le);
    let join = |first: u32, nibbles: u32| {
        let last = (nibbles & 0x0f0f_0f0f) | ((first >> 2) & 0x3030_3030);
        u64::from(first & 0x3f3f_3f3f) | u64::from(last) << 32
    };
    (join(scales, nibbles), join(minimums, nibbles >> 4))
}

/// What Q4_K and Q5_K share: an f16 scale for the scales, one for the minimums, the packed twelve bytes, and
/// at the end 128 bytes of which each 32 hold two groups, one in the low nibbles and one in the high.
fn k_with_minimums(block: &[u8], fifth_bit: impl Fn(usize, usize) -> u8, out: &mut [f32]) {
    let (scales, minimums) = k_scales_and_minimums(std::array::from_fn(|i| block[4 + i]));
    let nibbles = &block[block.len() - 128..];
    for (group, weights) in out.chunks_exact_mut(32).enumerate() {
        let scale = half_at(block, 0) * f32::from(scales.to_le_bytes()[group]);
        let minimum = half_at(block, 2) * f32::from(minimums.to_le_bytes()[group]);
        for (i, weight) in weights.iter_mut().enumerate() {
            let low = (nibbles[group / 2 * 32 + i] >> (group % 2 * 4)) & 15;
            *weight = scale * f32::from(low | fifth_bit(group, i) << 4) - minimum;
        }
    }
}

pub fn q4_k(block: &[u8], out: &mut [f32]) {
    k_with_minimums(block, |_, _| 0, out);
}

/// Q4_K with 32 more bytes before the nibbles: bit `g` of byte `i` tops weight `i` of group `g`.
pub fn q5_k(block: &[u8], out: &mut [f32]) {
    k_with_minimums(block, |group, i| (block[16 + i] >> group) & 1, out);
}

/// 128 bytes of low nibbles, 64 of top bit pairs, 16 signed scales (one for 16 weights) and an f16 scale.
/// Each half of the block has its own half of the nibbles and of the pairs.
pub fn q6_k(block: &[u8], out: &mut [f32]) {
    for (index, weight) in out.iter_mut().enumerate() {
        let (half, quarter, i) = (index / 128, index / 32 % 4, index % 32);
        let low = (block[half * 64 + quarter % 2 * 32 + i] >> (quarter / 2 * 4)) & 15;
        let top = (block[128 + half * 32 + i] >> (quarter * 2)) & 3;
        let scale = half_at(block, 208) * f32::from(block[192 + index / 16] as i8);
        *weight = scale * f32::from((low | top << 4) as i8 - 32);
    }
}
