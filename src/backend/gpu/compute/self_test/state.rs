//! The cases of delta nets, indexers and pooling.

use super::{Rig, sigmoid_of_one};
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
    let Rig { ones, output, spare: choices, .. } = *rig;
    let cache = rig.queue.slab + rig.space.take(Item::KvCache, 16 * 1024);
    let sigmoid = sigmoid_of_one();

    let call = DeltaArguments {
        inputs: ones,
        alphas: ones,
        betas: ones,
        weights: ones,
        rates: ones,
        dt_biases: ones,
        convolved: choices,
        output,
        tokens: 1,
        is_start: 1,
        ..Default::default()
    };
    delta_net::launch(rig.queue, DELTA, cache, call);
    rig.expect("delta nets", &[sigmoid * sigmoid / 2.0; 2])?;

    let layout =
        PageLayout::of_entries(EntryShape { shape: HEAD, types: CacheTypes::default(), per_page: PAGE });
    let entries = layout.entries(layout.ring(cache, 1));
    let pattern = backend::SparsePattern { window: None, block_size: 1, top_k: 2, block_entries: 1 };
    let call = AttendArguments {
        keys: ones,
        values: ones,
        local: entries,
        length: 3,
        new_tokens: 3,
        ..Default::default()
    };
    layout.append_entries(rig.queue, call);
    let top_k = TopKArguments {
        keys: entries,
        key_cache: layout.keys,
        pattern: pattern.into(),
        queries: ones,
        scores: output,
        selected: choices,
        heads: 2,
        position: 2,
        ..Default::default()
    };
    [SCORE_BLOCKS, TOP_K_BLOCKS].into_iter().for_each(|kernel| rig.queue.launch(kernel, [1; 3], 0, &top_k));
    rig.expect("indexers", &[16.0; 2])?;

    let pool = PoolArguments {
        values: ones,
        gates: ones,
        biases: ones,
        output,
        stride: 8,
        width: 8,
        block_size: 2,
        lead: 0,
    };
    rig.queue.launch(POOL, [1; 3], 0, &pool);
    rig.expect("pooling", &[1.0; 8])
}
