//! Sparse attention. A token attends to its most recent positions, and to the top-k earlier blocks of positions
//! that an indexer selects for it.

use std::ops::Range;

use super::SequenceKernels;
use crate::backend::cache::SequenceCache;
use crate::backend::{Batch, PagedCache, Rows, Vector};

/// Which KV entries a token attends to: those of its local positions, and those of some complete blocks.
///
/// The methods take the length of the token's `context`, which is one more than its position.
#[derive(Clone, Copy, Debug)]
pub struct SparsePattern {
    /// The number of local positions. Without a window, they are those after the last block.
    pub window: Option<usize>,
    /// The positions in a block.
    pub block_size: usize,
    /// The most blocks that a token attends to. If its context has more, the indexer selects among them.
    pub top_k: usize,
    /// The KV entries of a block: one if it is compressed, and otherwise one for each position.
    pub block_entries: usize,
    /// The fewest local positions. A complete block that has any of them stays local.
    pub min_local: usize,
    /// Whether each KV head has a selection of its own. A token's row of selected blocks then has one after another.
    pub by_kv_head: bool,
}

impl SparsePattern {
    /// The `top_k` best of blocks that are not compressed, and the positions after the last complete one.
    pub fn blocks_of(block_size: usize, top_k: usize) -> Self {
        Self { window: None, block_size, top_k, block_entries: block_size, min_local: 0, by_kv_head: false }
    }

    /// A sliding window, and the `top_k` best of compressed blocks.
    pub fn compressed(window: Option<usize>, block_size: usize, top_k: usize) -> Self {
        Self { window, block_entries: 1, ..Self::blocks_of(block_size, top_k) }
    }

    /// The number of blocks that the token may select.
    pub fn blocks(self, context: usize) -> usize {
        context.saturating_sub(self.min_local) / self.block_size
    }

    /// The number of selections that a token has.
    pub fn selections(self, kv_heads: usize) -> usize {
        if self.by_kv_head { kv_heads } else { 1 }
    }

    pub fn local_positions(self, context: usize) -> Range<usize> {
        let count = self.window.unwrap_or(context - self.blocks(context) * self.block_size);
        context.saturating_sub(count)..context
    }

    /// The shortest context that has more than `top_k` blocks.
    pub fn selection_threshold(self) -> usize {
        self.top_k.saturating_add(1).saturating_mul(self.block_size).saturating_add(self.min_local)
    }

    pub fn needs_selection(self, context: usize) -> bool {
        context >= self.selection_threshold()
    }

    /// The number of entries that the token attends to, local ones and those of blocks together.
    pub fn entries(self, context: usize) -> usize {
        let blocks = self.blocks(context).min(self.top_k);
        self.local_positions(context).len() + blocks * self.block_entries
    }
}

/// The indexer's selection: for each token that needs one, its `top_k` best blocks in the order of their positions.
///
/// A key's score is the weighted sum, over the indexer's heads, of the ReLU of the query times the key. If each KV head
/// has its own selection, it has one of the indexer's heads, and the score is that head's plain product. A block has
/// the score of its best key. Of two equal scores, the earlier block wins.
#[derive(Clone, Copy, Debug)]
pub struct IndexerTopK {
    pub keys: PagedCache,
    /// The keys of each block, up to [`Self::MAX_BLOCK_KEYS`].
    pub block_keys: usize,
    pub pattern: SparsePattern,
    /// An earlier selection among larger blocks, with its pattern. Only the blocks within those, and the local ones of
    /// that pattern, are then *candidates* for this selection. They must be at least `top_k`.
    pub candidates: Option<(SparsePattern, Rows<u32>)>,
    /// The number of tokens in the batch. The other rows are for the last of them.
    pub tokens: usize,
    pub queries: Rows,
    /// A weight for each head. Without them, all are 1.
    pub weights: Option<Rows>,
    /// Room for the scores of [`Self::MAX_SELECTIONS`] selections.
    pub scores: Rows,
    pub selected: Rows<u32>,
}

/// [`IndexerTopK`] for consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct TopKCall {
    pub keys: SequenceCache,
    pub block_keys: usize,
    pub pattern: SparsePattern,
    pub candidates: Option<(SparsePattern, Rows<u32>)>,
    /// The position of the first query.
    pub position: usize,
    pub queries: Rows,
    pub weights: Option<Rows>,
    pub scores: Rows,
    pub selected: Rows<u32>,
}

impl IndexerTopK {
    /// The most selections whose scores are held at once.
    pub const MAX_SELECTIONS: usize = 32;
    /// One thread block of a card scores all keys of a block.
    pub const MAX_BLOCK_KEYS: usize = 256;

    /// The number of selections that each token has.
    pub fn selections(&self) -> usize {
        self.selected.width / self.pattern.top_k
    }

    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        for piece in
            batch.pieces(0..self.tokens, self.queries.count, Self::MAX_SELECTIONS / self.selections())
        {
            let rows = piece.outputs.clone();
            if rows.is_empty() || !self.pattern.needs_selection(piece.end()) {
                continue;
            }
            device.select_top_k(&TopKCall {
                keys: self.keys.of(piece.run),
                block_keys: self.block_keys,
                pattern: self.pattern,
                candidates: self
                    .candidates
                    .filter(|(pattern, _)| pattern.needs_selection(piece.end()))
                    .map(|(pattern, selected)| (pattern, selected.slice(rows.clone()))),
                position: piece.end() - rows.len(),
                queries: self.queries.slice(rows.clone()),
                weights: self.weights.map(|weights| weights.slice(rows.clone())),
                scores: self.scores.take(rows.len() * self.selections()),
                selected: self.selected.slice(rows),
            });
        }
    }
}

/// Appends keys and values to the local KV cache, and attends to the entries of the pattern.
#[derive(Clone, Copy, Debug)]
pub struct SparseAttention {
    pub scale: f32,
    pub pattern: SparsePattern,
    /// It has an entry for each position.
    pub local: PagedCache,
    /// It has the blocks' entries. It is `local`, unless the blocks are compressed.
    pub blocks: PagedCache,
    /// The indexer's selection for each query, if any token of the batch needs one.
    pub selected: Option<Rows<u32>>,
    pub sinks: Option<Vector>,
    /// The batch's token that the first row of `keys` belongs to.
    pub first_token: usize,
    pub keys: Rows,
    pub values: Rows,
    /// The queries of the last tokens of `keys`: as many as need an output, which may be none.
    pub queries: Rows,
    pub output: Rows,
}

/// [`SparseAttention`] for consecutive tokens of one sequence, whose entries have been stored.
#[derive(Clone, Copy, Debug)]
pub struct SparseAttentionCall {
    pub scale: f32,
    pub pattern: SparsePattern,
    /// The two caches differ at most in the number of entries in a page.
    pub local: SequenceCache,
    pub blocks: SequenceCache,
    pub selected: Option<Rows<u32>>,
    pub sinks: Option<Vector>,
    /// The position of the first query.
    pub position: usize,
    pub queries: Rows,
    pub output: Rows,
}

impl SparseAttention {
    pub(super) fn run(&self, batch: &Batch, device: &mut impl SequenceKernels) {
        let tokens = self.first_token..self.first_token + self.keys.count;
        for piece in batch.pieces(tokens, self.queries.count, self.local.max_tokens()) {
            let local = self.local.of(piece.run);
            let keys = self.keys.slice(piece.rows.clone());
            let values = self.values.slice(piece.rows.clone());
            device.store_entries(local, piece.position, keys, values);

            let rows = piece.outputs.clone();
            if rows.is_empty() {
                continue;
            }
            let selected = self.selected.filter(|_| self.pattern.needs_selection(piece.end()));
            device.attend_sparsely(&SparseAttentionCall {
                scale: self.scale,
                pattern: self.pattern,
                local,
                blocks: self.blocks.of(piece.run),
                selected: selected.map(|selected| selected.slice(rows.clone())),
                sinks: self.sinks,
                position: piece.end() - rows.len(),
                queries: self.queries.slice(rows.clone()),
                output: self.output.slice(rows),
            });
        }
    }
}
