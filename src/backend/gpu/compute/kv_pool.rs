//! A card's share of the pool of KV pages.
//!
//! The layers' caches are interleaved, so that a page of all of them is one run of bytes. The pages that no sequence
//! has reached are then one run too, which experts can use however large they are.

use super::Gpu;
use super::kernels::ALIGNMENT;
use crate::backend::{Cache, CacheUnit};
use crate::ledger::{Item, PagePool};

#[derive(Default)]
pub struct KvPool {
    size: PagePool,
    /// The ids of its caches, in ascending order.
    caches: Vec<usize>,
}

impl Gpu {
    /// Declares a layer's cache in the pool. All of those have the same number of pages.
    pub fn pooled_cache(&mut self, unit: CacheUnit, pages: usize) -> Cache {
        let (unit_bytes, layout) = self.lay_out_unit(unit, pages);
        let id = self.caches.len();
        let pool = &mut self.kv_pool;
        // Until the pool has its place in the slab, the cache's offset is that within a page.
        self.caches.push((pool.size.page_bytes, layout));
        pool.caches.push(id);

        let padding_bytes = (unit_bytes as u64).wrapping_neg() % ALIGNMENT;
        let page_bytes = pool.size.page_bytes.saturating_add(unit_bytes as u64 + padding_bytes);
        pool.size = PagePool { pages, page_bytes };
        self.space.ledger.count(unit.item(), (pages as u64).saturating_mul(unit_bytes as u64));
        self.space.ledger.count(Item::Padding, pages as u64 * padding_bytes);
        self.space.ledger.page_pool = pool.size;
        if page_bytes > u64::from(u32::MAX) {
            self.limit.get_or_insert_with(|| "KV pages of less than 4 GiB on a card".into());
        }
        Cache { id, unit_bytes }
    }

    /// The bytes from one unit of a cache to the next.
    pub(super) fn unit_stride(&self, cache: Cache) -> usize {
        let is_pooled = self.kv_pool.caches.binary_search(&cache.id).is_ok();
        if is_pooled { self.kv_pool.size.page_bytes as usize } else { cache.unit_bytes }
    }

    /// Gives the pool its place in the slab, directly before the experts' slots.
    pub(super) fn commit_pool_and_slots(&mut self) {
        let start = self.space.end;
        for &id in &self.kv_pool.caches {
            self.caches[id].0 = self.caches[id].0.saturating_add(start);
        }
        self.space.end = start.saturating_add(self.kv_pool.size.bytes());
        self.experts.commit_slots(&mut self.space, start);
    }
}
