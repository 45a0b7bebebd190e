//! Turns RoPE and attention into launches.

use super::PageLayout;
use crate::backend::gpu::compute::Gpu;
use crate::backend::gpu::compute::kernels::{self, ROPE, RopeArguments, WARP};
use crate::backend::{Batch, Op, PagedCache, Paging, Rope, RopeHeads, RopePairing, SequenceOp};

impl Gpu {
    /// If `ops` start with RoPE or attention, launches that with whatever it can take over from the operations
    /// that follow. Returns how many operations it has dealt with.
    pub(in crate::backend::gpu::compute) fn launch_attention(
        &mut self,
        ops: &[Op],
        batch: &Batch,
    ) -> Option<usize> {
        match &ops[0] {
            Op::Rope(op) => self.launch_rope(op),
            Op::Sequence(op @ (SequenceOp::Attention(_) | SequenceOp::SparseAttention(_))) => {
                op.run(batch, self)
            }
            _ => return None,
        }
        Some(1)
    }

    /// How kernels find the pages of any sequence in `cache`.
    pub(in crate::backend::gpu::compute) fn paged_cache(
        &self,
        PagedCache { cache, paging }: PagedCache,
    ) -> (PageLayout, kernels::PagedCache) {
        let (offset, Some(layout)) = self.caches[cache.id] else {
            unreachable!("attention has a cache of pages")
        };
        let start = self.address(offset);
        let cache = match paging {
            Paging::Rings { pages } => kernels::PagedCache { has_rings: 1, ..layout.pool(start, pages) },
            Paging::Pool { pages, tables } => kernels::PagedCache {
                tables: tables.map_or(0, |tables| self.rows(tables)),
                table_length: tables.map_or(0, |tables| tables.width as u32),
                ..layout.pool(start, pages)
            },
        };
        (layout, cache)
    }

    fn launch_rope(&mut self, &Rope { heads, angles, pairing }: &Rope) {
        let heads = heads.map(|RopeHeads { rows, norm, offset }| kernels::RopeHeads {
            values: self.rows(rows),
            norm: norm.map(|norm| self.norm(norm)).unwrap_or_default(),
            count: (rows.count / angles.count) as u32,
            width: rows.width as u32,
            offset: offset as u32,
            unused: 0,
        });
        let arguments = RopeArguments {
            heads,
            angles: self.rows(angles),
            pairs: angles.width as u32 / 2,
            adjacent: (pairing == RopePairing::Adjacent).into(),
        };
        // Each head has a warp.
        let blocks = ((heads[0].count + heads[1].count) as usize).div_ceil(ROPE.threads / WARP);
        self.queue().launch(ROPE, [angles.count, blocks, 1], 0, &arguments);
    }
}
