//! The shapes of KV caches and recurrent states, and how a sequence finds its pages.

use super::{Cache, Rows, Run};
use crate::ledger::Item;
use crate::settings::CacheTypes;

/// The positions in a page, which is the unit of a KV cache.
pub const PAGE: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct AttentionShape {
    pub heads: usize,
    /// It divides `heads`.
    pub kv_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether each value is the start of its key, and so is not stored.
    pub values_in_keys: bool,
}

impl AttentionShape {
    /// Multi-query attention in which the start of the one key is also the value, as in latent attention.
    pub fn multi_query(heads: usize, key_width: usize, value_width: usize) -> Self {
        Self { heads, kv_heads: 1, key_width, value_width, values_in_keys: true }
    }
}

/// A page of the KV cache of sparse attention. Since that reads scattered positions, the keys and values of a
/// position, or of a compressed block of positions, lie together as one entry.
#[derive(Clone, Copy, Debug)]
pub struct EntryShape {
    pub shape: AttentionShape,
    pub types: CacheTypes,
    /// The entries in a page.
    pub per_page: usize,
}

/// A gated delta net, or Mamba-2. Equally many value heads share the queries and keys of each key head.
#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The length of the convolution's kernel, up to [`Self::MAX_TAPS`].
    pub taps: usize,
}

impl DeltaShape {
    pub const MAX_TAPS: usize = 8;

    /// The width of a token's queries, keys and values together.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_width + self.value_heads * self.value_width
    }
}

/// What one unit of a [`Cache`] holds.
#[derive(Clone, Copy, Debug)]
pub enum CacheUnit {
    /// The keys and values of [`PAGE`] positions, for dense attention.
    Page(AttentionShape, CacheTypes),
    /// The same for sparse attention.
    Entries(EntryShape),
    /// A delta net's state of one sequence.
    State(DeltaShape),
    /// So many 32-bit values of one sequence.
    Words(usize),
}

impl CacheUnit {
    /// The line of the plan that counts it.
    pub fn item(self) -> Item {
        match self {
            Self::Page(..) | Self::Entries(_) => Item::KvCache,
            Self::State(_) | Self::Words(_) => Item::RecurrentState,
        }
    }
}

/// How the pages of a KV cache are shared out among the sequences.
#[derive(Clone, Copy, Debug)]
pub enum Paging {
    /// All sequences draw on one pool. `tables` has a row of page numbers for each, if runs bring page tables.
    Pool { pages: usize, tables: Option<Rows<u32>> },
    /// For a sliding window, each sequence has a ring of so many pages.
    Rings { pages: usize },
}

/// One layer's KV cache for all sequences.
#[derive(Clone, Copy, Debug)]
pub struct PagedCache {
    pub cache: Cache,
    pub paging: Paging,
}

impl PagedCache {
    /// The most tokens to store before attending. A ring has room for one page of them beside its window.
    pub(super) fn max_tokens(self) -> usize {
        match self.paging {
            Paging::Pool { .. } => usize::MAX,
            Paging::Rings { .. } => PAGE,
        }
    }

    pub(super) fn of(self, run: &Run) -> SequenceCache {
        let pages = match self.paging {
            Paging::Rings { pages } => Pages::Ring { first: run.sequence * pages, count: pages },
            Paging::Pool { tables: Some(tables), .. } if !run.pages.is_empty() => {
                Pages::Table(tables.slice(run.sequence..run.sequence + 1))
            }
            Paging::Pool { pages, .. } => Pages::Ring { first: 0, count: pages },
        };
        SequenceCache { cache: self.cache, pages }
    }
}

/// One sequence's part of a KV cache.
#[derive(Clone, Copy, Debug)]
pub struct SequenceCache {
    pub cache: Cache,
    pub pages: Pages,
}

/// Which pages of a cache hold a sequence's positions.
#[derive(Clone, Copy, Debug)]
pub enum Pages {
    /// These pages in turn, and then the first again.
    Ring { first: usize, count: usize },
    /// The pages that this one row lists.
    Table(Rows<u32>),
}

/// The direction in which units of a cache are copied, with the host's bytes.
pub enum Exchange<'a> {
    Save(&'a mut [u8]),
    Restore(&'a [u8]),
}
