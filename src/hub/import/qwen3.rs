//! How the settings and tensors of the dense Qwen3 are named in transformers and in a GGUF. Its embedding models and
//! its rerankers have the class of its chat models.

use super::config::Config;
use super::convert::{Conversion, RowMap};
use super::decoder::{Attention, Decoder, EMBEDDING, OUTPUT};
use super::recipe::{Recipe, Subject};
use crate::error::{Result, fail};
use crate::gguf::{Metadata, Strings};
use crate::settings::Pooling;
use crate::text::RERANK_TEMPLATE_KEY;

const DEFAULT_HEAD_WIDTH: u32 = 128;
/// The prompt that the rerankers were trained with. Their repositories have it only in the model card.
const RERANK_TEMPLATE: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the \
    Query and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n\
    <Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n\
    <Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
/// A reranker's verdict is which of these tokens it would write next.
const LABELS: [&str; 2] = ["yes", "no"];

pub fn read(subject: &Subject, config: &mut Config, metadata: &mut Metadata) -> Result<Recipe> {
    let decoder = Decoder::read(config, Some(DEFAULT_HEAD_WIDTH))?;
    let Decoder { vocabulary_size, ties_embeddings, .. } = decoder;
    config.skip(&["sliding_window"]);
    decoder.write_metadata("qwen3", metadata);
    // Nothing but its name tells a reranker from a chat model.
    let ranks = subject.name.to_lowercase().contains("rerank");
    let headless_pooling = (subject.class == "Qwen3Model").then_some(Pooling::Last);
    let pooling = if ranks { Some(Pooling::Rank) } else { subject.modules.pooling.or(headless_pooling) };
    subject.modules.write_metadata("qwen3", pooling, metadata);

    let mut tensors = decoder.tensors(Attention::Normalized);
    if ranks {
        let [Some(yes), Some(no)] =
            LABELS.map(|text| subject.vocabulary.id_of(text).filter(|&id| id < vocabulary_size))
        else {
            fail!(Model, "its name is a reranker's, but its tokenizer lacks one of {LABELS:?}");
        };
        let source = if ties_embeddings { EMBEDDING } else { OUTPUT };
        let rows = RowMap::Pair([yes, no].map(u64::from));
        tensors.push(
            Conversion::new("cls.output", source, &decoder.table_shape()).with_rows(rows).unquantized(),
        );
        metadata.set("qwen3.classifier.output_labels", Strings::from_iter(LABELS));
        metadata.set(RERANK_TEMPLATE_KEY, RERANK_TEMPLATE);
    } else if pooling.is_none() {
        tensors.push(decoder.head());
    }
    let needs_output = pooling.is_none() || (ranks && !ties_embeddings);
    let unused: &[&str] = if needs_output { &[] } else { &[OUTPUT] };
    Ok(Recipe { vocabulary_size, tensors, prefixes: &["model."], unused, embeds: pooling.is_some() })
}
