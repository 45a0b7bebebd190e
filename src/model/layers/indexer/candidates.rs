//! An indexer in two levels. One block's indexer also selects *groups* of consecutive blocks, each by its best block.
//! Later indexers score only the blocks of those groups and of the newest one, so their cost stops growing with the
//! context.

use crate::backend::{Buffer, Emit, IndexerTopK, Op, Rows, SequenceOp, SparsePattern};
use crate::error::Result;
use crate::model::Loader;
use crate::model::graph::Graph;
use crate::model::loader::Carried;

const SOURCE_KEY: &str = "attention.indexer.candidate_source_layer";
const GROUPS_KEY: &str = "attention.indexer.candidate_top_k_blocks";
const SIZE_KEY: &str = "attention.indexer.candidate_block_size";

pub struct Candidates {
    /// Its blocks are the groups.
    pattern: SparsePattern,
    groups: Rows<u32>,
    /// It is `None` in the block that selects them.
    carried: Option<Carried>,
}

impl Candidates {
    /// It is `None` if the indexer of this block, which has the pattern `own`, has nothing to do with candidates.
    pub fn load(loader: &mut Loader, block: usize, own: SparsePattern) -> Result<Option<Self>> {
        let Some(source) = Self::source(loader)? else { return Ok(None) };
        let group_blocks = loader.keys.size(SIZE_KEY, None)?;
        // The metadata counts the newest group, which may have just one block. With too few candidates for a whole
        // selection, llama.cpp fills that with arbitrary blocks. Here the next best groups become candidates.
        let top_k =
            (loader.keys.size(GROUPS_KEY, None)? - 1).max((own.top_k - 1).div_ceil(group_blocks)).max(1);
        if group_blocks > IndexerTopK::MAX_BLOCK_KEYS {
            return loader
                .keys
                .refuse(SIZE_KEY, format_args!("is above the limit of {}", IndexerTopK::MAX_BLOCK_KEYS));
        }
        if block < source {
            return Ok(None);
        }
        let ratio = |block| loader.keys.entry::<usize>(block, "attention.compress_ratios");
        let has_source_ratio = ratio(source)? == Some(own.block_size);
        let groups = loader.scratch(Buffer::Candidates, top_k);
        let carried = loader.pick_up(groups);
        if !has_source_ratio || carried.is_none() && block > source {
            let why = "must be a block with an indexer, and with the compression ratio of all later indexers";
            return loader.keys.refuse(SOURCE_KEY, why);
        }
        loader.leave(groups);
        let block_size = group_blocks * own.block_size;
        let pattern =
            SparsePattern { min_local: own.block_size, ..SparsePattern::blocks_of(block_size, top_k) };
        Ok(Some(Self { pattern, groups, carried }))
    }

    /// The block that selects the groups. The metadata has -1 for none.
    fn source(loader: &Loader) -> Result<Option<usize>> {
        Ok(loader.keys.optional::<i64>(SOURCE_KEY)?.and_then(|source| source.try_into().ok()))
    }

    /// Selects or fetches the groups, and returns them if the selection `op` is to keep within them.
    pub fn record(&self, graph: &mut Graph, op: IndexerTopK) -> Option<(SparsePattern, Rows<u32>)> {
        let Self { pattern, groups, ref carried } = *self;
        if !graph.context_reaches(pattern.selection_threshold()) {
            return None;
        }
        let selected = groups.take(op.tokens).last(op.selected.count);
        if let Some(carried) = carried {
            carried.fetch(graph, op.tokens);
            return Some((pattern, selected));
        }
        let block_keys = pattern.block_size / op.pattern.block_size;
        graph.emit(Op::Sequence(SequenceOp::IndexerTopK(IndexerTopK {
            block_keys,
            pattern,
            selected,
            ..op
        })));
        // This block selects among all blocks. But its `top_k` best lie within its `top_k` best groups.
        (pattern.top_k >= op.pattern.top_k).then_some((pattern, selected))
    }
}
