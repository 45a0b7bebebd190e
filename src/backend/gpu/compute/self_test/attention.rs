//! The cases of RoPE and attention.

use super::{FLOATS, Rig};
use crate::backend::gpu::compute::attention::{AttentionPlan, PageLayout};
use crate::backend::gpu::compute::kernels::*;
use crate::backend::{self, AttentionShape, EntryShape, PAGE};
use crate::error::Result;
use crate::ledger::Item;
use crate::settings::{CacheType, CacheTypes};

/// A further token is then cut into segments.
const DEPTH: usize = PAGE + 1;
const HEAD: AttentionShape =
    AttentionShape { heads: 1, kv_heads: 1, key_width: 8, value_width: 8, values_in_keys: false };

pub fn test(rig: &mut Rig) -> Result<()> {
    let Rig { ones, output, spare: choices, .. } = *rig;
    let mut attention = AttentionPlan::default();
    let layout = PageLayout::new(HEAD, CacheTypes { keys: CacheType::F16, values: CacheType::Q8_0 });
    let cache = rig.queue.slab + rig.space.take(Item::KvCache, 2 * layout.bytes as u64);
    attention.add_cache(2);
    attention.reserve(HEAD, DEPTH);
    attention.commit(&mut rig.space);

    rig.queue.fill(output, 2.5f32.to_bits(), 2);
    let heads =
        [RopeHeads { values: output, count: 1, width: 2, ..Default::default() }, RopeHeads::default()];
    rig.queue.launch(ROPE, [1; 3], 0, &RopeArguments { heads, angles: ones, pairs: 1, adjacent: 0 });
    rig.expect("RoPE", &[0.0, 5.0])?;

    for (position, tokens) in [(0, DEPTH), (DEPTH, 1)] {
        let call = AttendArguments {
            queries: ones,
            keys: ones,
            values: ones,
            output,
            pages: layout.ring(cache, 2),
            length: (position + tokens) as u32,
            window: NO_WINDOW,
            new_tokens: tokens as u32,
            tokens: tokens as u32,
            scale: 1.0,
            ..Default::default()
        };
        rig.queue.stream()?.set_words(output, 0, FLOATS)?;
        attention.attend(rig.queue, &layout, call);
        rig.expect("attention", &[1.0; FLOATS][..tokens * HEAD.value_width])?;
    }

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
    rig.queue.fill(choices, 0, 1);
    rig.queue.fill(choices + size_of::<u32>() as u64, 1, 1);
    let call = AttendArguments {
        queries: ones,
        sinks: ones,
        output,
        blocks: entries,
        selected: choices,
        tokens: 1,
        scale: 0.125,
        ..call
    };
    attention.attend_sparse(rig.queue, &layout, pattern, call);
    rig.expect("sparse attention", &[2.0 / 3.0; HEAD.value_width])
}
