//! Llama, Mistral and Qwen2, which differ little from one another.

use super::config::Config;
use super::decoder::{Attention, Decoder};
use super::recipe::{Recipe, Subject};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

pub fn read(subject: &Subject, config: &mut Config, metadata: &mut Metadata) -> Result<Recipe> {
    let mut decoder = Decoder::read(config, None)?;
    config.require_default("rope_interleaved", false)?;
    // The architecture `llama` has no window, so the context ends where a window would first hide a token.
    if subject.class == "MistralForCausalLM"
        && let Some(window) = config.count("sliding_window", u32::MAX)?
    {
        decoder.context_length = decoder.context_length.min(window);
    }
    config.skip(&["is_llama_config", "pretraining_tp", "sliding_window"]);
    decoder.write_metadata("llama", metadata);
    metadata.set("llama.vocab_size", decoder.vocabulary_size);
    metadata.set("llama.rope.dimension_count", decoder.head_width);
    recipe(subject, &decoder, Attention::Permuted)
}

pub fn read_qwen2(subject: &Subject, config: &mut Config, metadata: &mut Metadata) -> Result<Recipe> {
    let decoder = Decoder::read(config, None)?;
    config.require_default("use_mrope", false)?;
    config.skip(&["sliding_window"]);
    decoder.write_metadata("qwen2", metadata);
    recipe(subject, &decoder, Attention::Biased)
}

fn recipe(subject: &Subject, decoder: &Decoder, attention: Attention) -> Result<Recipe> {
    if subject.modules.pooling.is_some() {
        fail!(Model, "it is an embedding model, and preheat imports {} only to generate", subject.class);
    }
    let mut tensors = decoder.tensors(attention);
    tensors.push(decoder.head());
    let vocabulary_size = decoder.vocabulary_size;
    Ok(Recipe { vocabulary_size, tensors, prefixes: &["model."], unused: &[], embeds: false })
}
