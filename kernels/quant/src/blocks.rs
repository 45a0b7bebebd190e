//! The layout of each block, as scalar code.

use super::codebooks::*;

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
        let (scale, codes) = q8_0_block(block);
        out.extend(scale.to_le_bytes());
        out.extend(codes.map(|code| code as u8));
    }
}

/// The scale and the codes of up to 32 values. A NaN among them becomes the scale.
#[inline]
pub fn q8_0_block(values: &[f32]) -> (half::f16, [i8; 32]) {
    let scale =
        f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest))) / 127.0;
    let (inverse, mut codes) = (if scale == 0.0 { 0.0 } else { scale.recip() }, [0; 32]);
    // Halves round away from zero. `round` would be a call of the C library for each value.
    let round = |value: f32| (value + 0.5f32.next_down().copysign(value)) as i8;
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = round(value * inverse));
    (half::f16::from_f32(scale), codes)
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

fn u16_at(block: &[u8], offset: usize) -> usize {
    u16::from_le_bytes([block[offset], block[offset + 1]]).into()
}

fn u32_at(block: &[u8], offset: usize) -> usize {
    u16_at(block, offset) | u16_at(block, offset + 2) << 16
}

/// Sets each weight from its index.
fn each(out: &mut [f32], weight: impl Fn(usize) -> f32) {
    out.iter_mut().enumerate().for_each(|(index, out)| *out = weight(index));
}

/// Of a run whose first half is in the low nibbles of `bytes`, and whose second is in the high.
fn nibble(bytes: &[u8], index: usize) -> usize {
    usize::from(bytes[index % bytes.len()] >> (index / bytes.len() * 4)) & 15
}

/// Of 256 codes in 64 bytes: each 32 bytes hold four groups, the first in the lowest bits.
fn bit_pair(bytes: &[u8], index: usize) -> u8 {
    (bytes[index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2)) & 3
}

/// An f16 scale, then 16 bytes of nibbles that are 8 too high.
pub fn q4_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| (nibble(&block[2..], i) as f32 - 8.0) * half_at(block, 0));
}

/// An f16 scale, an f16 offset, and 16 bytes of nibbles.
pub fn q4_1(block: &[u8], out: &mut [f32]) {
    each(out, |i| nibble(&block[4..], i) as f32 * half_at(block, 0) + half_at(block, 2));
}

/// Four bytes of fifth bits, then 16 of nibbles.
fn five_bits(bytes: &[u8], index: usize) -> f32 {
    (nibble(&bytes[4..], index) | (u32_at(bytes, 0) >> index & 1) << 4) as f32
}

pub fn q5_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| (five_bits(&block[2..], i) - 16.0) * half_at(block, 0));
}

pub fn q5_1(block: &[u8], out: &mut [f32]) {
    each(out, |i| five_bits(&block[4..], i) * half_at(block, 0) + half_at(block, 2));
}

/// An f16 scale, then 128 bits that are its sign.
pub fn q1_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| if block[2 + i / 8] >> (i % 8) & 1 == 1 { half_at(block, 0) } else { -half_at(block, 0) });
}

/// An f16 scale, then 64 pairs of bits in order, which are 1 too high.
pub fn q2_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| (f32::from(block[2 + i / 4] >> (i % 4 * 2) & 3) - 1.0) * half_at(block, 0));
}

/// For each 16 weights a byte with a 4-bit scale and minimum, then 64 bytes of codes, and an f16 for each of the
/// scales and the minimums.
pub fn q2_k(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let (scale, minimum) = (f32::from(block[i / 16] & 15), f32::from(block[i / 16] >> 4));
        half_at(block, 80) * scale * f32::from(bit_pair(&block[16..], i)) - half_at(block, 82) * minimum
    });
}

/// Unpacks Q3_K's sixteen signed scales. Their low nibbles fill eight bytes, and their top pairs four.
#[inline(always)]
pub fn q3_k_scales(packed: [u8; 12]) -> [u8; 16] {
    let words = bytemuck::cast::<_, [u32; 3]>(packed).map(u32::from_le);
    let four = |index: usize| {
        let raised = (words[index % 2] >> (index / 2 * 4) & 0x0f0f_0f0f)
            | (words[2] >> (2 * index) & 0x0303_0303) << 4;
        // Each byte less 32. The top bits stop borrows between bytes.
        (((raised | 0x8080_8080) - 0x2020_2020) ^ 0x8080_8080).to_le()
    };
    bytemuck::cast([four(0), four(1), four(2), four(3)])
}

/// 32 bytes of third bits, 64 of pairs, the packed scales and an f16 scale. Codes are 4 too high.
pub fn q3_k(block: &[u8], out: &mut [f32]) {
    let scales = q3_k_scales(std::array::from_fn(|i| block[96 + i]));
    each(out, |i| {
        let code = bit_pair(&block[32..], i) | (block[i % 32] >> (i / 32) & 1) << 2;
        half_at(block, 108) * f32::from(scales[i / 16] as i8) * (f32::from(code) - 4.0)
    });
}

/// Runs of 32, 16 and 4 bytes, then an f16 scale. A byte is a fraction of 256 with up to five ternary digits, and
/// a run gives all its first digits, then all its second.
pub fn tq1_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let (start, length, at) = match i {
            ..160 => (0, 32, i),
            160..240 => (32, 16, i - 160),
            _ => (48, 4, i - 240),
        };
        let fraction = block[start + at % length].wrapping_mul(3u8.pow((at / length) as u32));
        (f32::from((u16::from(fraction) * 3) >> 8) - 1.0) * half_at(block, 52)
    });
}

/// 64 bytes of pairs that are 1 too high, then an f16 scale.
pub fn tq2_0(block: &[u8], out: &mut [f32]) {
    each(out, |i| (f32::from(bit_pair(block, i)) - 1.0) * half_at(block, 64));
}

/// Half of each E8M0 scale, since [`FP4_VALUES`] are doubled.
static MXFP4_SCALES: [f32; 256] = {
    let (mut scales, mut code) = ([0.0; 256], 0);
    while code < 256 {
        scales[code as usize] = f32::from_bits(if code < 2 { 1 << (21 + code) } else { (code - 1) << 23 });
        code += 1;
    }
    scales
};

/// The same for unsigned E4M3. Its NaN counts as 0.
pub static NVFP4_SCALES: [f32; 256] = {
    let (mut scales, mut code) = ([0.0; 256], 0);
    while code < 256 {
        let (exponent, fraction) = (code >> 3 & 15, code & 7);
        let steps = if exponent == 0 { fraction } else { (8 + fraction) << (exponent - 1) };
        scales[code] = if code == 0x7f { 0.0 } else { steps as f32 / 1024.0 };
        code += 1;
    }
    scales
};

/// A byte of scale, then 16 of nibbles.
pub fn mxfp4(block: &[u8], out: &mut [f32]) {
    each(out, |i| f32::from(FP4_VALUES[nibble(&block[1..], i)]) * MXFP4_SCALES[usize::from(block[0])]);
}

/// For each 16 of its 64 weights a byte of scale, then for each 8 bytes of nibbles.
pub fn nvfp4(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        f32::from(FP4_VALUES[nibble(&block[4 + i / 16 * 8..][..8], i % 16)])
            * NVFP4_SCALES[usize::from(block[i / 16])]
    });
}

/// An f16 scale, then 16 bytes of nibbles.
pub fn iq4_nl(block: &[u8], out: &mut [f32]) {
    each(out, |i| half_at(block, 0) * f32::from(IQ4_VALUES[nibble(&block[2..], i)]));
}

/// An f16 scale; for each group, the top pair and then the low nibble of a scale that is 32 too high; nibbles.
pub fn iq4_xs(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let group = i / 32;
        let scale = (u32_at(block, 4) >> (4 * group) & 15) | (u16_at(block, 2) >> (2 * group) & 3) << 4;
        half_at(block, 0)
            * (scale as f32 - 32.0)
            * f32::from(IQ4_VALUES[nibble(&block[8 + 16 * group..][..16], i % 32)])
    });
}

/// Eight sign bits from seven: the last makes their count even.
pub const fn with_parity(signs: usize) -> usize {
    (signs & 127) | ((signs & 127).count_ones() as usize & 1) << 7
}

/// A weight of an IQ2 or IQ3 type. Its scale is `unit` times an odd number.
fn signed(unit: f32, scale: usize, magnitude: u8, signs: usize, index: usize) -> f32 {
    unit * (2 * (scale & 15) + 1) as f32
        * f32::from(magnitude)
        * if signs >> (index % 8) & 1 == 1 { -1.0 } else { 1.0 }
}

fn iq2_weight(block: &[u8], scale: usize, entry: [u8; 8], signs: usize, index: usize) -> f32 {
    signed(half_at(block, 0) / 8.0, scale, IQ2_MAGNITUDES[usize::from(entry[index % 8])], signs, index)
}

/// An f16 scale. Then for each group four entries, and a word of four times seven signs and a scale.
pub fn iq2_xxs(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let (start, run) = (2 + i / 32 * 8, i / 8 % 4);
        let (entry, word) = (IQ2_XXS[usize::from(block[start + run])], u32_at(block, start + 4));
        iq2_weight(block, word >> 28, entry, with_parity(word >> (7 * run)), i)
    });
}

/// An f16 scale, 32 times a 9-bit entry with seven signs, and a nibble of scale for each 16 weights.
pub fn iq2_xs(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let (run, scale) = (u16_at(block, 2 + i / 8 * 2), nibble(&block[66 + i / 32..][..1], i / 16 % 2));
        iq2_weight(block, scale, IQ2_XS[run & 511], with_parity(run >> 9), i)
    });
}

/// An f16 scale, the low bytes of 32 entries, 32 bytes of signs, the entries' top pairs, and IQ2_XS's scales.
pub fn iq2_s(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let entry =
            usize::from(block[2 + i / 8]) | (usize::from(block[66 + i / 32]) >> (i / 8 % 4 * 2) & 3) << 8;
        iq2_weight(
            block,
            nibble(&block[74 + i / 32..][..1], i / 16 % 2),
            IQ2_S[entry],
            block[34 + i / 8].into(),
            i,
        )
    });
}

/// An f16 scale, 64 entries of four weights, and for each group a word as in IQ2_XXS.
pub fn iq3_xxs(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let (level, word) = (IQ3_XXS[usize::from(block[2 + i / 4])][i % 4], u32_at(block, 66 + i / 32 * 4));
        signed(
            half_at(block, 0) / 4.0,
            word >> 28,
            IQ3_XXS_MAGNITUDES[usize::from(level)],
            with_parity(word >> (i / 8 % 4 * 7)),
            i,
        )
    });
}

/// An f16 scale, the low bytes of 64 entries, their ninth bits, 32 bytes of signs, and a nibble for each group.
pub fn iq3_s(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let entry = usize::from(block[2 + i / 4]) | (usize::from(block[66 + i / 32]) >> (i / 4 % 8) & 1) << 8;
        let magnitude = IQ3_S_MAGNITUDES[usize::from(IQ3_S[entry][i % 4])];
        signed(half_at(block, 0), u32_at(block, 106) >> (i / 32 * 4), magnitude, block[74 + i / 8].into(), i)
    });
}

/// A weight of an IQ1 type: its entry's value, moved an eighth up or down, times an odd number of `unit`.
fn iq1_weight(unit: f32, scale: usize, low: u8, top: usize, is_down: bool, index: usize) -> f32 {
    let value = f32::from(IQ1[usize::from(low) | (top & 7) << 8][index % 8]) - 1.0;
    unit * (2 * (scale & 7) + 1) as f32 * (value + if is_down { -0.125 } else { 0.125 })
}

/// An f16 scale and the low bytes of 32 entries. Then for each group: their top three bits, three bits of scale
/// and the direction of the move.
pub fn iq1_s(block: &[u8], out: &mut [f32]) {
    each(out, |i| {
        let word = u16_at(block, 34 + i / 32 * 2);
        iq1_weight(
            half_at(block, 0),
            word >> 12,
            block[2 + i / 8],
            word >> (i / 8 % 4 * 3),
            word >> 15 == 1,
            i,
        )
    });
}

/// The f16 whose nibbles top the four 16-bit words of IQ1_M's scales.
#[inline(always)]
pub const fn iq1_m_unit(scales: u64) -> u16 {
    ((scales >> 12 & 0xf) | (scales >> 24 & 0xf0) | (scales >> 36 & 0xf00) | (scales >> 48 & 0xf000)) as u16
}

/// The low bytes of 32 entries; for each a nibble with its top three bits and its direction; and four words of
/// four 3-bit scales, one for each 16 weights.
pub fn iq1_m(block: &[u8], out: &mut [f32]) {
    let unit =
        half::f16::from_bits(iq1_m_unit(u64::from_le_bytes(std::array::from_fn(|i| block[48 + i])))).to_f32();
    each(out, |i| {
        let (top, scale) = (
            nibble(&block[32 + i / 16..][..1], i / 8 % 2),
            u16_at(block, 48 + i / 64 * 2) >> (i / 16 % 4 * 3),
        );
        iq1_weight(unit, scale, block[i / 8], top, top >= 8, i)
    });
}
