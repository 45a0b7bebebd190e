//! The cases of RoPE and attention.

use std::ops::Range;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Rig, dot, download, test_both_paths};
use crate::backend::gpu::compute::attention::{AttentionPlan, PageLayout};
use crate::backend::gpu::compute::kernels::*;
use crate::backend::{self, AttentionShape, EntryShape, PAGE};
use crate::error::Result;
use crate::ledger::Item;
use crate::settings::{CacheType, CacheTypes};

/// It is deep enough to be cut into segments.
const DEPTH: usize = PAGE + 1;
const WIDTH: usize = 16;
const HEAD: AttentionShape =
    AttentionShape { heads: 1, kv_heads: 1, key_width: WIDTH, value_width: WIDTH, values_in_keys: false };
/// Each of these numbers of queries takes a kernel with another height of tile.
const QUERIES: [usize; 3] = [1, 17, 33];
/// The error allowed for values below 1. Rounding them to 8 bits costs a fifth of this.
const TOLERANCE: f32 = 0.02;

pub fn test(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, .. } = *rig;
    rig.fill(output, 2.5, 2)?;
    let queries = RopeHeads {
        source: output,
        values: output,
        count: 1,
        width: 2,
        source_stride: 2,
        ..Default::default()
    };
    let rotation = Rotation { angles: ones, pairs: 1, adjacent: 0 };
    rig.queue
        .rope(&RopeArguments { heads: [queries, RopeHeads::default()], rotation, ..Default::default() }, 1);
    rig.expect("RoPE", &[0.0, 5.0])?;

    let mut plan = AttentionPlan::default();
    plan.add_cache(2);
    plan.reserve(HEAD, QUERIES[2]);
    plan.commit(&mut rig.space);
    let free_space = rig.space.end;
    test_dense(rig, &plan, CacheTypes { keys: CacheType::F16, values: CacheType::Q8_0 }, &QUERIES)?;
    rig.space.end = free_space;
    test_dense(rig, &plan, CacheTypes { keys: CacheType::Q4_0, values: CacheType::BF16 }, &QUERIES[..1])?;
    test_hadamard(rig)?;
    test_sparse(rig, &plan)
}

/// The output at `position`, which sees the tokens in `seen`. A token's key is its own row, its value is the next row,
/// and its query the one after.
fn reference(rows: &[f32], position: usize, seen: Range<usize>) -> [f32; WIDTH] {
    let row = |index: usize| &rows[index * WIDTH..][..WIDTH];
    let weights: Vec<f32> = seen.clone().map(|key| dot(row(position + 2), row(key)).exp()).collect();
    let total: f32 = weights.iter().sum();
    std::array::from_fn(|column| {
        weights.iter().zip(seen.start + 1..).map(|(weight, index)| weight / total * row(index)[column]).sum()
    })
}

/// The rows that [`reference`] needs for so many tokens.
fn random_rows(tokens: usize) -> Vec<f32> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    (0..(tokens + 2) * WIDTH).map(|_| random.random_range(-1.0..1.0)).collect()
}

fn are_close(expected: impl Iterator<Item = f32>, found: Vec<f32>) -> bool {
    expected.zip(found).all(|(expected, found)| (found - expected).abs() <= TOLERANCE)
}

/// Two inputs share a batch, and neither may see the other.
pub fn test_bidirectional(rig: &mut Rig) -> Result<()> {
    const INPUTS: [Range<usize>; 2] = [0..5, 5..24];
    let tokens = INPUTS[1].end;
    let mut plan = AttentionPlan::default();
    plan.reserve_bidirectional(HEAD, tokens);
    plan.commit(&mut rig.space);
    let rows = random_rows(tokens);
    let start = rig.upload(&rows)?;
    let [keys, values, queries] = [0, 1, 2].map(|row| start + (row * WIDTH * size_of::<f32>()) as u64);
    let runs = INPUTS.map(|rows| RunPlace {
        first_row: rows.start as u32,
        tokens: rows.len() as u32,
        ..Default::default()
    });
    let batch = BatchView { runs: rig.upload(&runs)?, count: runs.len() as u32, unused: 0 };
    let call = AttendArguments {
        queries,
        output: rig.output,
        batch,
        tokens: tokens as u32,
        scale: 1.0,
        ..Default::default()
    };
    test_both_paths(rig.queue, "bidirectional attention", |queue| {
        queue.stream()?.set_words(rig.output, f32::NAN.to_bits(), tokens * WIDTH)?;
        plan.attend_bidirectionally(queue, HEAD, [keys, values], call);
        let found = download(queue, rig.uploader, rig.output, tokens * WIDTH)?;
        let tokens =
            INPUTS.into_iter().flat_map(|input| input.clone().map(move |token| (token, input.clone())));
        Ok(are_close(tokens.flat_map(|(token, input)| reference(&rows, token, input)), found))
    })
}

/// The transform of a constant is all in the first column.
fn test_hadamard(rig: &mut Rig) -> Result<()> {
    const ORDER: usize = 64;
    rig.fill(rig.output, 0.5, 2 * ORDER)?;
    let rows = HadamardRows { values: rig.output, floats: 2 * ORDER as u32, order: ORDER as u32 };
    rig.queue.hadamard([HadamardRows::default(), rows, HadamardRows::default()]);
    let expected: [f32; 2 * ORDER] =
        std::array::from_fn(|column| if column % ORDER == 0 { 4.0 } else { 0.0 });
    rig.expect("the Hadamard transform", &expected)
}

fn test_dense(rig: &mut Rig, plan: &AttentionPlan, types: CacheTypes, query_counts: &[usize]) -> Result<()> {
    // The rows are rounded as keys, since the tolerance does not cover four bits.
    let mut rows = random_rows(DEPTH);
    for row in rows.chunks_mut(WIDTH) {
        let (scale, codes) = types.keys.encode(row);
        row.iter_mut().zip(codes).for_each(|(value, code)| *value = scale.to_f32() * types.keys.decode(code));
    }
    let start = rig.upload(&rows)?;
    let row = |index: usize| start + (index * WIDTH * size_of::<f32>()) as u64;
    let layout = PageLayout::new(HEAD, types);
    let cache = layout.pool(rig.queue.slab + rig.space.take(Item::KvCache, 2 * layout.bytes as u64), 2);
    let batch = rig.batch(0, DEPTH as u32)?;
    let append = AppendArguments { keys: row(0), values: row(1), batch, cache, ..Default::default() };
    rig.queue.append(&layout.for_append(append), DEPTH);

    test_both_paths(rig.queue, "attention", |queue| {
        for &tokens in query_counts {
            let first = DEPTH - tokens;
            let call = AttendArguments {
                queries: row(first + 2),
                output: rig.output,
                batch,
                cache,
                window: NO_WINDOW,
                first_token: first as u32,
                tokens: tokens as u32,
                scale: 1.0,
                ..Default::default()
            };
            queue.stream()?.set_words(rig.output, f32::NAN.to_bits(), tokens * WIDTH)?;
            plan.attend(queue, layout.for_attention(call));
            let found = download(queue, rig.uploader, rig.output, tokens * WIDTH)?;
            let expected = (first..DEPTH).flat_map(|position| reference(&rows, position, 0..position + 1));
            if !are_close(expected, found) {
                return Ok(false);
            }
        }
        Ok(true)
    })
}

fn test_sparse(rig: &mut Rig, plan: &AttentionPlan) -> Result<()> {
    let Rig { ones, output, .. } = *rig;
    let layout =
        PageLayout::of_entries(EntryShape { shape: HEAD, types: CacheTypes::default(), per_page: 4 });
    let cache = layout.pool(rig.queue.slab + rig.space.take(Item::KvCache, layout.bytes as u64), 1);
    let batch = rig.batch(0, 3)?;
    let append =
        AppendArguments { keys: ones, values: ones, batch, cache, is_sparse: 1, ..Default::default() };
    rig.queue.append(&layout.for_append(append), 3);
    let call = AttendArguments {
        queries: ones,
        sinks: ones,
        output,
        batch,
        cache,
        blocks: cache,
        pattern: backend::SparsePattern::blocks_of(1, 2).into(),
        selected: rig.upload(&[0u32, 1])?,
        window: NO_WINDOW,
        is_sparse: 1,
        first_token: 2,
        tokens: 1,
        scale: 1.0 / WIDTH as f32,
        ..Default::default()
    };
    plan.attend(rig.queue, layout.for_attention(call));
    rig.expect("sparse attention", &[2.0 / 3.0; WIDTH])
}
