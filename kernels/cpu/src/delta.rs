//! The gated delta rule for one head, a *chunk* of tokens at a time.
//!
//! The state `S` is strips of value columns. A chunk reads it once for all its keys and queries, works out each
//! token's update `u` from those reads and from the products of the chunk's own keys, and then writes it once:
//!
//! ```text
//! u[t] = strength[t] * (v[t] - decay(..=t) * k[t] S - sum over s < t of decay(s + 1..=t) * (k[t] . k[s]) * u[s])
//! o[t] = decay(..=t) * q[t] S + sum over s <= t of decay(s + 1..=t) * (q[t] . k[s]) * u[s]
//! ```
//!
//! Where each row of the state has its own decay, that goes into the keys and queries before they are multiplied.

use super::elementwise::dot;
use super::strips::{FLOATS, Product, STRIP};
use crate::simd::Simd;

/// The work within a chunk grows with its square, and at this length is a sixth of the work on the state.
pub const CHUNK: usize = 16;

pub struct Chunk<'a> {
    pub key_width: usize,
    pub value_width: usize,
    /// A token's query, key and value start at its index times `stride`.
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub stride: usize,
    /// For each token: what the state is multiplied by, and the strength of its update.
    pub gates: &'a [(f32, f32)],
    /// What each row of the state is multiplied by as well, and the stride of those from token to token.
    pub row_decays: Option<(&'a [f32], usize)>,
}

/// The floats that [`advance`] needs to work in.
pub fn workspace_floats(key_width: usize) -> usize {
    3 * CHUNK * (key_width + STRIP) + (CHUNK + 1) * key_width
}

/// Writes each token's output, as a row of whole strips.
#[inline(always)]
pub fn advance<S: Simd>(
    simd: S,
    chunk: &Chunk,
    state: &mut [f32],
    outputs: &mut [f32],
    workspace: &mut [f32],
) {
    let Chunk { key_width: width, value_width, stride, gates, .. } = *chunk;
    let (tokens, output_width) = (gates.len(), value_width.next_multiple_of(STRIP));
    let (reads, rest) = workspace.split_at_mut(2 * CHUNK * STRIP);
    let (updates, rest) = rest.split_at_mut(CHUNK * STRIP);
    let (left, rest) = rest.split_at_mut(2 * CHUNK * width);
    // The decay of each row of the old state, and then each key with its rows' decay since.
    let (faded, columns) = rest.split_at_mut((CHUNK + 1) * width);
    faded[..width].fill(1.0);
    let updates = updates.as_chunks_mut::<STRIP>().0;

    // `since[s]` is the decay from after token `s` up to the present one, and `decays[t]` that of the old state.
    let (mut since, mut decays, mut decay) = ([1.0; CHUNK], [0.0; CHUNK], 1.0);
    let mut overlaps = [[(0.0, 0.0); CHUNK]; CHUNK];
    for (token, &(factor, _)) in gates.iter().enumerate() {
        let (query, key) =
            (&chunk.queries[token * stride..][..width], &chunk.keys[token * stride..][..width]);
        left[token * width..][..width].copy_from_slice(key);
        left[(tokens + token) * width..][..width].copy_from_slice(query);
        if let Some((factors, step)) = chunk.row_decays {
            for row in faded.chunks_exact_mut(width).take(token + 1) {
                row.iter_mut()
                    .zip(&factors[token * step..])
                    .for_each(|(cell, by)| *cell = flushed(*cell * by));
            }
            for row in [token, tokens + token] {
                left[row * width..][..width].iter_mut().zip(&*faded).for_each(|(cell, by)| *cell *= by);
            }
        }
        faded[(token + 1) * width..][..width].copy_from_slice(key);
        since[..token].iter_mut().for_each(|since| *since = flushed(*since * factor));
        decay = flushed(decay * factor);
        decays[token] = decay;
        for (earlier, overlap) in overlaps[token][..=token].iter_mut().enumerate() {
            let other = &faded[(earlier + 1) * width..][..width];
            *overlap = (since[earlier] * dot(simd, key, other), since[earlier] * dot(simd, query, other));
        }
    }
    for (token, key) in faded.chunks_exact(width).skip(1).enumerate().take(tokens) {
        for (cells, value) in columns.chunks_exact_mut(tokens).zip(key) {
            cells[token] = value * since[token];
        }
    }

    for (first, strip) in (0..value_width).step_by(STRIP).zip(state.chunks_exact_mut(width * STRIP)) {
        let product = Product {
            rows: 2 * tokens,
            left,
            left_width: width,
            strip: bytemuck::cast_slice(strip),
            depth: width,
            ahead: 0,
            keep: None,
        };
        product.add_to::<S, FLOATS>(simd, reads, STRIP);
        let (reads, columns_here) = (reads.as_chunks::<STRIP>().0, STRIP.min(value_width - first));
        for (token, &(_, strength)) in gates.iter().enumerate() {
            let (mut update, mut output) = ([0.0; STRIP], [0.0; STRIP]);
            update[..columns_here].copy_from_slice(&chunk.values[token * stride + first..][..columns_here]);
            add_scaled(&mut update, &reads[token], -decays[token]);
            add_scaled(&mut output, &reads[tokens + token], decays[token]);
            for (earlier, &(with_key, with_query)) in updates.iter().zip(&overlaps[token][..token]) {
                add_scaled(&mut update, earlier, -with_key);
                add_scaled(&mut output, earlier, with_query);
            }
            update.iter_mut().for_each(|value| *value *= strength);
            add_scaled(&mut output, &update, overlaps[token][token].1);
            updates[token] = update;
            outputs[token * output_width + first..][..STRIP].copy_from_slice(&output);
        }
        if chunk.row_decays.is_some() {
            for (line, &factor) in strip.chunks_exact_mut(STRIP).zip(&*faded) {
                line.iter_mut().for_each(|cell| *cell = flushed(*cell * factor));
            }
        }
        let product = Product {
            rows: width,
            left: columns,
            left_width: tokens,
            strip: bytemuck::cast_slice(&updates[..tokens]),
            depth: tokens,
            ahead: 0,
            keep: Some(decay),
        };
        product.add_to::<S, FLOATS>(simd, strip, STRIP);
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32; STRIP], values: &[f32; STRIP], scale: f32) {
    for column in 0..STRIP {
        sums[column] += values[column] * scale;
    }
}

/// A decay that leaves nothing is 0, since products with a tiny one would be subnormal, and very slow.
#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay.abs() < 1e-20 { 0.0 } else { decay }
}
