//! The gated delta rule for one head, a *chunk* of tokens at a time.
//!
//! The state `S` has a row for each dimension of a key, and is stored as [strips](crate::strips) of value columns. A
//! chunk multiplies it once with all its keys and queries, works out each token's update `u` from those products and
//! from the dot products of the chunk's own keys, and then writes it once:
//!
//! ```text
//! u[t] = beta[t] * (v[t] - decay(..=t) * k[t] S - sum over s < t of decay(s + 1..=t) * (k[t] . k[s]) * u[s])
//! o[t] = decay(..=t) * q[t] S + sum over s <= t of decay(s + 1..=t) * (q[t] . k[s]) * u[s]
//! ```
//!
//! Where each row of the state has its own decay, that goes into the keys and queries before they are multiplied.
//!
//! Mamba-2 has the same form with `u[t] = beta[t] * v[t]`, so its keys are not multiplied with the state or with each
//! other. It adds a multiple of `v[t]` to `o[t]`.

use crate::elementwise::dot;
use crate::simd::{Simd, compiled};
use crate::strips::{F32, Product, STRIP};

/// The most tokens in a chunk. The work within a chunk grows with the square of its length, and at this length is a
/// sixth of the work on the state.
pub const CHUNK: usize = 16;

/// One head's inputs for up to [`CHUNK`] tokens.
pub struct Chunk<'a> {
    /// The number of values in a key, and in a query.
    pub key_width: usize,
    /// The number of values in a value vector.
    pub value_width: usize,
    /// The tokens' queries.
    pub queries: &'a [f32],
    /// The tokens' keys.
    pub keys: &'a [f32],
    /// The tokens' values.
    pub values: &'a [f32],
    /// A token's query, key and value start at its index times this.
    pub stride: usize,
    /// For each token: the decay that the state is multiplied by, and beta, the strength of its update.
    pub gates: &'a [(f32, f32)],
    /// A further decay for each row of the state, and the stride of those from one token to the next.
    pub row_decays: Option<(&'a [f32], usize)>,
    /// Makes the rule that of Mamba-2, whose output has each value times this weight added to it.
    pub skip: Option<f32>,
}

/// The number of floats in the delta rule's workspace.
pub fn workspace_floats(key_width: usize) -> usize {
    3 * CHUNK * (key_width + STRIP) + (CHUNK + 1) * key_width
}

pub(crate) fn advance<S: Simd>(
    simd: S,
    chunk: &Chunk,
    state: &mut [f32],
    outputs: &mut [f32],
    workspace: &mut [f32],
) {
    compiled!(simd, advance_chunk(simd, chunk, state, outputs, workspace));
}

#[inline(always)]
fn advance_chunk<S: Simd>(
    simd: S,
    chunk: &Chunk,
    state: &mut [f32],
    outputs: &mut [f32],
    workspace: &mut [f32],
) {
    let Chunk { key_width: width, value_width, stride, gates, skip, .. } = *chunk;
    let tokens = gates.len();
    // The state is multiplied with the keys, if the rule needs that, and then with the queries.
    let first_query = if skip.is_none() { tokens } else { 0 };
    let output_width = value_width.next_multiple_of(STRIP);
    let (reads, rest) = workspace.split_at_mut(2 * CHUNK * STRIP);
    let (updates, rest) = rest.split_at_mut(CHUNK * STRIP);
    let (left, rest) = rest.split_at_mut(2 * CHUNK * width);
    // The first row of `decayed` is how far each row of the old state has decayed. The others are the chunk's keys,
    // each multiplied by the row decays of the tokens after it.
    let (decayed, columns) = rest.split_at_mut((CHUNK + 1) * width);
    decayed[..width].fill(1.0);
    let updates = updates.as_chunks_mut::<STRIP>().0;

    // `since[s]` is the decay from after token `s` up to the present one, and `decays[t]` that of the old state.
    let mut since = [1.0; CHUNK];
    let mut decays = [0.0; CHUNK];
    let mut decay = 1.0;
    // `dots[t][s]` is the decayed dot product of key `s` with key `t`, and with query `t`.
    let mut dots = [[(0.0, 0.0); CHUNK]; CHUNK];
    for (token, &(factor, _)) in gates.iter().enumerate() {
        let query = &chunk.queries[token * stride..][..width];
        let key = &chunk.keys[token * stride..][..width];
        let own_rows = &[(first_query + token, query), (token, key)][..1 + usize::from(skip.is_none())];
        for &(row, values) in own_rows {
            left[row * width..][..width].copy_from_slice(values);
        }
        if let Some((factors, step)) = chunk.row_decays {
            for row in decayed.chunks_exact_mut(width).take(token + 1) {
                for (value, factor) in row.iter_mut().zip(&factors[token * step..]) {
                    *value = flushed(*value * factor);
                }
            }
            for &(row, _) in own_rows {
                for (value, factor) in left[row * width..][..width].iter_mut().zip(&*decayed) {
                    *value *= factor;
                }
            }
        }
        decayed[(token + 1) * width..][..width].copy_from_slice(key);
        for since in &mut since[..token] {
            *since = flushed(*since * factor);
        }
        decay = flushed(decay * factor);
        decays[token] = decay;
        for (earlier, pair) in dots[token][..=token].iter_mut().enumerate() {
            let other = &decayed[(earlier + 1) * width..][..width];
            let with_key = if skip.is_none() { dot(simd, key, other) } else { 0.0 };
            *pair = (since[earlier] * with_key, since[earlier] * dot(simd, query, other));
        }
    }
    for (token, key) in decayed.chunks_exact(width).skip(1).enumerate().take(tokens) {
        for (row, value) in columns.chunks_exact_mut(tokens).zip(key) {
            row[token] = value * since[token];
        }
    }

    for (first, strip) in (0..value_width).step_by(STRIP).zip(state.chunks_exact_mut(width * STRIP)) {
        let product = Product {
            rows: first_query + tokens,
            left,
            left_width: width,
            strip: bytemuck::cast_slice(strip),
            depth: width,
            prefetch_offset: 0,
            beta: None,
        };
        product.add_floats_to(simd, reads, STRIP);
        let reads = reads.as_chunks::<STRIP>().0;
        let columns_here = STRIP.min(value_width - first);
        for (token, &(_, beta)) in gates.iter().enumerate() {
            let mut update = [0.0; STRIP];
            let mut output = [0.0; STRIP];
            update[..columns_here].copy_from_slice(&chunk.values[token * stride + first..][..columns_here]);
            add_scaled(&mut output, &reads[first_query + token], decays[token]);
            match skip {
                Some(skip) => add_scaled(&mut output, &update, skip),
                None => add_scaled(&mut update, &reads[token], -decays[token]),
            }
            for (earlier, &(with_key, with_query)) in updates.iter().zip(&dots[token][..token]) {
                if skip.is_none() {
                    add_scaled(&mut update, earlier, -with_key);
                }
                add_scaled(&mut output, earlier, with_query);
            }
            for value in &mut update {
                *value *= beta;
            }
            add_scaled(&mut output, &update, dots[token][token].1);
            updates[token] = update;
            outputs[token * output_width + first..][..STRIP].copy_from_slice(&output);
        }
        if chunk.row_decays.is_some() {
            for (row, &factor) in strip.chunks_exact_mut(STRIP).zip(&*decayed) {
                for value in row {
                    *value = flushed(*value * factor);
                }
            }
        }
        let product = Product {
            rows: width,
            left: columns,
            left_width: tokens,
            strip: bytemuck::cast_slice(&updates[..tokens]),
            depth: tokens,
            prefetch_offset: 0,
            beta: Some(decay),
        };
        // This one is inlined, because in decode its depth is 1 and the code around the inner loop takes the time.
        product.add_to::<S, F32>(simd, strip, STRIP);
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32; STRIP], values: &[f32; STRIP], scale: f32) {
    for column in 0..STRIP {
        sums[column] += values[column] * scale;
    }
}

/// Flushes a tiny value to 0, because products with it would be subnormal, and very slow.
#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay.abs() < 1e-20 { 0.0 } else { decay }
}
