//! Joins a model and an MTP block that lies in a file of its own, which llama.cpp's converter names `mtp-*.gguf`.
//!
//! That file becomes one more shard. It also has copies of the embedding and the output matrix, for which the model's
//! own stand in.

use super::{Array, Gguf, Tensor, Value};
use crate::error::{Result, fail};

/// In DeepSeek-V4's sidecar, the tensors with this prefix are not copies of the model's: they end the MTP block.
const OWN_CONNECTION: &str = "output_hc_";

impl Gguf {
    /// Replaces the model's MTP blocks, if it has any, by the first one of `head`.
    pub(crate) fn take_mtp_block(&mut self, head: Self) -> Result<()> {
        let block = self.check_head(&head)?;
        self.lengthen_lists(&head, block);
        let own_blocks = self.nextn_blocks();
        self.tensors.retain(|tensor| !tensor.block().is_some_and(|block| own_blocks.contains(&block)));

        let first_shard = self.shards.len();
        let connection = format!("blk.{block}.nextn.hc_head_");
        let names_connection = head.tensors.iter().any(|tensor| tensor.name.starts_with(&connection));
        for mut tensor in head.tensors {
            if let Some(part) = tensor.name.strip_prefix(OWN_CONNECTION).filter(|_| !names_connection) {
                tensor.name = format!("{connection}{part}");
            }
            if tensor.block() == Some(block) {
                tensor.extent.shard += first_shard;
                self.tensors.push(tensor);
            }
        }
        self.shards.extend(head.shards);
        self.by_name =
            self.tensors.iter().zip(0..).map(|(tensor, index)| (tensor.name.clone(), index)).collect();
        Ok(())
    }

    /// Fails unless `head` has an MTP block that follows this model's last block. Returns its index.
    fn check_head(&self, head: &Self) -> Result<usize> {
        let name = head.path().display();
        let Some(&block) = head.nextn_blocks().first() else {
            fail!(Input, "{name} has no MTP block that preheat runs; give the model's own mtp-*.gguf");
        };
        let own_blocks = self.nextn_blocks();
        let blocks =
            self.tensors.iter().filter_map(Tensor::block).filter(|block| !own_blocks.contains(block));
        let model = self.describe(blocks.max().map_or(0, |last| last.saturating_add(1)))?;
        let intended = head.describe(block)?;
        if intended != model {
            fail!(
                Input,
                "{name} is the MTP head of {intended}, but this is {model}; give the model's own mtp-*.gguf"
            );
        }
        Ok(block)
    }

    /// What a model and its MTP block must agree in.
    fn describe(&self, blocks: usize) -> Result<String> {
        let architecture: &str = self.metadata.require("general.architecture")?;
        let width: usize = self.metadata.require(&format!("{architecture}.embedding_length"))?;
        Ok(format!("a {architecture} with {blocks} blocks of width {width}"))
    }

    /// Gives each list that has an entry for each of the model's `blocks` the MTP block's entry from `head`.
    fn lengthen_lists(&mut self, head: &Self, blocks: usize) {
        let mut lengthened = Vec::new();
        for (key, own) in self.metadata.iter().filter(|(key, _)| !key.starts_with("tokenizer.")) {
            if let Value::Array(list @ Array::Numbers(kind, entries)) = own
                && let Some((_, longer)) = head.metadata.iter().find(|(other, _)| *other == key)
                && let Value::Array(Array::Numbers(other_kind, more)) = longer
                && list.len() == blocks
                && kind == other_kind
                && more.starts_with(entries)
            {
                lengthened.push((key.to_owned(), longer.clone()));
            }
        }
        for (key, list) in lengthened {
            self.metadata.set(&key, list);
        }
    }
}
