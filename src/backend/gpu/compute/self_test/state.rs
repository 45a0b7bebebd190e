//! The cases of delta nets, Mamba-2, indexers and pooling.

use super::{FLOATS, Rig, sigmoid_of_one};
use crate::backend::gpu::compute::attention::PageLayout;
use crate::backend::gpu::compute::delta_net;
use crate::backend::gpu::compute::kernels::*;
use crate::backend::{self, AttentionShape, DeltaShape, EntryShape, PAGE};
use crate::error::Result;
use crate::ledger::Item;
use crate::settings::CacheTypes;

const DELTA: DeltaShape = DeltaShape { key_heads: 1, value_heads: 1, key_width: 4, value_width: 2, taps: 2 };
const HEAD: AttentionShape =
    AttentionShape { heads: 1, kv_heads: 1, key_width: 8, value_width: 8, values_in_keys: false };

pub fn test(rig: &mut Rig) -> Result<()> {
    test_recurrences(rig)?;
    test_indexer(rig)
}

fn test_recurrences(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, .. } = *rig;
    let rows = |width: usize| Strided { start: ones, stride: width as u32, width: width as u32 };
    let net = DeltaNet {
        inputs: rows(DELTA.channels()),
        alphas: rows(1),
        betas: rows(1),
        weights: ones,
        rates: ones,
        dt_biases: ones,
        states: rig.queue.slab + rig.space.floats(delta_net::state_floats(DELTA)),
        output,
        group_size: 1,
        ..delta_net::net_of(DELTA)
    };
    test_first_token(rig, "delta nets", net, sigmoid_of_one().powi(2) / 2.0)?;

    // With the biases, the convolution's sums and the argument of the time step are both 2.
    let convolved = 2.0 / (1.0 + (-2f32).exp());
    let step = 2f32.exp().ln_1p();
    let expected = convolved + DELTA.key_width as f32 * convolved.powi(3) * step;
    test_first_token(rig, "Mamba-2", DeltaNet { conv_biases: ones, skips: ones, ..net }, expected)
}

/// Runs a sequence's first token through each form of a recurrence.
fn test_first_token(rig: &mut Rig, subject: &str, net: DeltaNet, expected: f32) -> Result<()> {
    let Rig { output, spare: records, .. } = *rig;
    let expected = [expected; DELTA.value_width];
    let batch = rig.batch(0, 1)?;
    let readers = rig.upload(&[0u32])?;
    rig.queue.delta_steps(&DeltaStepArguments { net, batch, readers, longest_run: 1, ..Default::default() });
    rig.expect(subject, &expected)?;

    if !rig.queue.card.has(DELTA_SCAN) {
        return Ok(());
    }
    rig.fill(output, f32::NAN, expected.len())?;
    rig.queue.delta_chunks(net, RunPlace { tokens: 1, ..Default::default() }, records, FLOATS);
    rig.expect(&format!("chunked {subject}"), &expected)
}

fn test_indexer(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, spare: selected, .. } = *rig;
    let layout =
        PageLayout::of_entries(EntryShape { shape: HEAD, types: CacheTypes::default(), per_page: PAGE });
    let cache = layout.pool(rig.queue.slab + rig.space.take(Item::KvCache, layout.bytes as u64), 1);
    let history = History { rows: ones, rings: ones, length: 1, width: 8 };
    let compress = CompressArguments {
        batch: rig.batch(0, 3)?,
        values: history,
        gates: history,
        biases: ones,
        keys: RopeHeads {
            source: output,
            values: output,
            count: 1,
            width: 8,
            source_stride: 8,
            ..Default::default()
        },
        cache,
        key_cache: layout.keys,
        block_size: 1,
        ..Default::default()
    };
    rig.queue.launch(COMPRESS, [3, 1, 1], 0, &compress);
    rig.expect("pooling", &[1.0; 3 * 8])?;

    let top_k = TopKArguments {
        batch: compress.batch,
        keys: cache,
        key_cache: layout.keys,
        pattern: backend::SparsePattern::blocks_of(1, 2).into(),
        queries: ones,
        scores: output,
        selected,
        heads: 2,
        first_token: 2,
        ..Default::default()
    };
    [SCORE_BLOCKS, TOP_K_BLOCKS].into_iter().for_each(|kernel| rig.queue.launch(kernel, [1; 3], 0, &top_k));
    rig.expect("indexers", &[16.0; 3])
}
