//! Sparse attention against the reference of dense attention, and the indexer's scores against sums in f64.

use half::f16;
use preheat_cpu::attention::{BLOCK, MAX_QUERIES, Softmax};
use preheat_cpu::sparse_attention::{SparseAttention, workspace_floats};
use preheat_cpu::strips::STRIP;
use preheat_quant::samples::floats;
use preheat_quant::{CacheType, CacheTypes};

use crate::attention::{Case, normalized};
use crate::{Expected, UNWRITTEN, check, dot, norm, random};

/// An entry of the cache for each position of the case.
fn entries_of(case: &Case) -> Vec<Vec<f16>> {
    let mut entries = vec![vec![f16::ZERO; case.head.entry_length()]; case.positions.end];
    for (position, entry) in entries.iter_mut().enumerate() {
        case.head.store_entry(entry, case.key(position), case.value(position));
    }
    entries
}

#[test]
fn sparse_attention_agrees_with_a_softmax_over_the_same_positions() {
    for kind in CacheType::ALL {
        for (widths, rows, positions, values_in_keys) in [
            ((32, 32), 1, 0..1, false),
            ((40, 24), 7, 3..BLOCK + 9, false),
            ((128, 64), 3, 0..BLOCK + 1, false),
            ((72, 64), 13, 0..2 * BLOCK + STRIP + 1, true),
        ] {
            let mut case = Case::new(widths, rows, positions.clone());
            case.ends.fill(positions.end);
            case.head.values_in_keys = values_in_keys;
            case.set_types(CacheTypes { keys: kind, values: kind });
            let head = case.head;
            let entries = entries_of(&case);
            let entry_at = &|position: usize| &entries[position][..];
            let work = SparseAttention { head, entry_at, entries: positions, queries: &case.queries };
            check(format_args!("{head:?}, {rows} rows"), &case.expected(), |set| {
                let mut outputs = vec![UNWRITTEN; rows * head.padded_value_width()];
                let mut softmaxes = vec![Softmax { largest: UNWRITTEN, sum: UNWRITTEN }; rows];
                let mut workspace = vec![f32::NAN; workspace_floats(head.key_width)];
                set.sparse_attention(&work, &mut outputs, &mut softmaxes, &mut workspace);
                normalized(head, &outputs, &softmaxes)
            });
        }
    }
}

#[test]
fn an_indexer_sums_the_positive_scores_of_each_tokens_heads() {
    const WIDTH: usize = 40;
    for (tokens, heads, keys) in [(1, 1, 1), (3, 5, 19), (2, MAX_QUERIES - 3, STRIP)] {
        let case = Case::new((WIDTH, WIDTH), tokens * heads, 0..keys);
        let entries = entries_of(&case);
        let entry_at = &|position: usize| &entries[position][..];
        let work = SparseAttention { head: case.head, entry_at, entries: 0..keys, queries: &case.queries };
        let head_weights = floats(tokens * heads, &mut random());
        for weights in [None, Some(&head_weights[..])] {
            let mut expected = Vec::new();
            for token in 0..tokens {
                for key in (0..keys).map(|position| case.key(position)) {
                    let mut score = Expected { value: 0.0, tolerance: 0.0 };
                    for row in token * heads..(token + 1) * heads {
                        let query = &case.queries[row * WIDTH..][..WIDTH];
                        let weight = weights.map_or(1.0, |weights| f64::from(weights[row]));
                        score.value += weight * dot(query, key).max(0.0);
                        score.tolerance += 1e-6 * norm(query) * norm(key);
                    }
                    expected.push(score);
                }
            }
            check(format_args!("{tokens} tokens of {heads} heads, {keys} keys"), &expected, |set| {
                let mut scores = vec![[UNWRITTEN; STRIP]; tokens];
                let mut workspace = vec![f32::NAN; workspace_floats(WIDTH)];
                set.indexer_scores(&work, weights, &mut scores, &mut workspace);
                scores.iter().flat_map(|scores| &scores[..keys]).copied().collect()
            });
        }
    }
}
