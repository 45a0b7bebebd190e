//! Where a model's own blocks end, and its multi-token prediction (MTP, or *nextn*) blocks begin.
//!
//! `block_count` and `nextn_predict_layers` do not settle that. llama.cpp's converter counts the MTP blocks in both.
//! Some files keep those counts after the blocks were stripped. Others, such as the first ones of DeepSeek-V4-Flash,
//! set `nextn_predict_layers` although they neither hold nor count such a block. So the tensors decide: a block that
//! has tensors, and none of them under `nextn.`, is one of the model's own.

use std::collections::BTreeSet;

use super::{Gguf, Tensor};
use crate::error::{Result, fail};

impl Gguf {
    /// The blocks that have `nextn.` tensors.
    pub(crate) fn nextn_blocks(&self) -> BTreeSet<usize> {
        self.tensors.iter().filter(|tensor| tensor.is_nextn()).filter_map(Tensor::block).collect()
    }

    /// Whether its first MTP block is in its files, and not only counted.
    pub(crate) fn has_mtp_block(&self) -> Result<bool> {
        Ok(self.first_draft_block()?.is_some_and(|block| self.nextn_blocks().contains(&block)))
    }

    /// The index of the first MTP block, if the model has or counts any. Those blocks come last, and only speculative
    /// decoding runs them.
    pub(crate) fn first_draft_block(&self) -> Result<Option<usize>> {
        let Some(architecture) = self.metadata.get::<&str>("general.architecture")? else { return Ok(None) };
        let key = format!("{architecture}.nextn_predict_layers");
        let stated = self.metadata.get::<usize>(&key)?.unwrap_or(0);
        let nextn_blocks = self.nextn_blocks();
        if stated == 0 && nextn_blocks.is_empty() {
            return Ok(None);
        }
        let block_count = self.metadata.require::<usize>(&format!("{architecture}.block_count"))?;
        let most_drafts = stated.max(nextn_blocks.range(..block_count).count());
        if most_drafts >= block_count {
            fail!(Model, "the model's {key} leaves none of its blocks; convert it again");
        }
        let blocks = self.tensors.iter().filter_map(Tensor::block);
        let last_own = blocks.filter(|block| *block < block_count && !nextn_blocks.contains(block)).max();
        let first = last_own.map_or(0, |last| last + 1).max(block_count - most_drafts);
        Ok((first < block_count || nextn_blocks.contains(&first)).then_some(first))
    }
}
