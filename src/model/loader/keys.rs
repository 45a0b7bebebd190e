//! An architecture's metadata. It remembers what was asked for, so that no key goes unnoticed.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::error::{Result, fail};
use crate::gguf::{FromValue, Metadata};

/// Above any real width, count of heads or count of layers, and low enough that products cannot overflow.
pub const MAX_SIZE: usize = 1 << 20;

/// These say what the tensors say too, are read elsewhere, or have no effect on text.
const HARMLESS: &str = "context_length vocab_size feed_forward_length expert_feed_forward_length \
    expert_shared_feed_forward_length expert_count expert_used_count expert_shared_count leading_dense_block_count \
    interleave_moe_layer_step moe_every_n_layers nextn_predict_layers tensor_data_layout rope.scaling.finetuned rope.dimension_sections n_deepstack_layers \
    deepstack_mapping attention.layer_norm_epsilon attention.recurrent_layers full_attention_interval \
    embedding_length_out pooling_type classifier.output_labels attention.indexer.index_share_mtp";
/// Keys that begin with one of these are about images or sound. Text has one position in all sections of M-RoPE.
const MULTIMODAL_PREFIXES: &str = "vision. vision_ audio. mm. image_token_ ple.image_token_ spatial_merge_size \
    mrope_ rope.mrope_";
/// Any other key that nothing asked for is refused if its name has one of these, unless it is 0 or false.
const SIGNIFICANT_WORDS: &str = "attention attn rope expert moe ssm norm scal clamp softcap window residual glu activation \
    hidden_act hyper conv per_layer shared parallel router gate bias";

pub struct Keys<'a> {
    metadata: &'a Metadata,
    pub architecture: &'a str,
    first_draft_block: Option<usize>,
    asked: RefCell<HashSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata, first_draft_block: Option<usize>) -> Result<Self> {
        Ok(Self {
            metadata,
            architecture: metadata.require("general.architecture")?,
            first_draft_block,
            asked: RefCell::default(),
        })
    }

    fn key(&self, name: &str) -> String {
        let key = format!("{}.{name}", self.architecture);
        self.asked.borrow_mut().insert(key.clone());
        key
    }

    /// The value of `ARCHITECTURE.name`.
    pub fn optional<T: FromValue<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.metadata.get(&self.key(name))
    }

    pub fn required<T: FromValue<'a>>(&self, name: &str) -> Result<T> {
        self.metadata.require(&self.key(name))
    }

    /// A factor for which 0 means none, as it does in llama.cpp.
    pub fn factor(&self, name: &str) -> Result<Option<f32>> {
        Ok(self.optional(name)?.filter(|&factor| factor != 0.0))
    }

    /// A width or a count. Without a `default` the key must be there.
    pub fn size(&self, name: &str, default: Option<usize>) -> Result<usize> {
        self.checked(name, self.optional(name)?.or(default).map_or_else(|| self.required(name), Ok)?)
    }

    /// The same for a key that may be a list, with an entry for each block.
    pub fn size_in(&self, block: usize, name: &str, default: Option<usize>) -> Result<usize> {
        match self.entry(block, name)? {
            Some(size) => self.checked(name, size),
            None => self.size(name, default),
        }
    }

    /// A block's entry, if the key is a list of this type.
    pub fn entry<T: Copy + for<'any> FromValue<'any>>(&self, block: usize, name: &str) -> Result<Option<T>> {
        match self.optional::<Vec<T>>(name).ok().flatten() {
            // A list may leave out the MTP block, which is then like the last of the model's own.
            Some(list) if self.first_draft_block == Some(block) && list.len() == block => {
                Ok(list.last().copied())
            }
            Some(list) if block >= list.len() => {
                self.refuse(name, format_args!("has no entry for block {block}"))
            }
            list => Ok(list.map(|list| list[block])),
        }
    }

    /// A block's entry, if the key is a list of flags. Some converters write those as numbers.
    pub fn flag(&self, block: usize, name: &str) -> Result<Option<bool>> {
        let number = self.entry::<usize>(block, name)?;
        Ok(self.entry(block, name)?.or(number.map(|number| number != 0)))
    }

    fn checked(&self, name: &str, size: usize) -> Result<usize> {
        match size {
            1..=MAX_SIZE => Ok(size),
            _ => self.refuse(name, format_args!("is {size} but must be from 1 to {MAX_SIZE}")),
        }
    }

    /// Fails because a key has a value that no real model has. `why` completes the sentence that starts with the key.
    pub fn refuse<T>(&self, name: &str, why: impl std::fmt::Display) -> Result<T> {
        fail!(Model, "the model's {} {why}; convert it again", self.key(name))
    }

    /// Fails if a key that nothing asked for may change the result. Returns the other unknown ones.
    pub fn check_all_asked(&self) -> Result<Vec<String>> {
        let asked = self.asked.borrow();
        let mut unknown = Vec::new();
        for (key, value) in self.metadata.iter().filter(|(key, _)| !asked.contains(*key)) {
            let Some(name) = key.strip_prefix(self.architecture).and_then(|rest| rest.strip_prefix('.'))
            else {
                continue;
            };
            let is_off = f32::from_value(value) == Some(0.0) || bool::from_value(value) == Some(false);
            let is_multimodal = MULTIMODAL_PREFIXES.split_whitespace().any(|prefix| name.starts_with(prefix));
            if is_off || is_multimodal || HARMLESS.split_whitespace().any(|harmless| harmless == name) {
                continue;
            } else if SIGNIFICANT_WORDS.split_whitespace().any(|word| name.contains(word)) {
                fail!(
                    Model,
                    "the model sets {key:?} to {value}, which preheat does not implement; use another model"
                );
            }
            unknown.push(key.to_owned());
        }
        Ok(unknown)
    }
}
