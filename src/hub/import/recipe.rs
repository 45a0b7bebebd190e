//! What an architecture's file tells the import, and the choice of that file.

use preheat_quant::TensorType;

use super::config::Config;
use super::convert::Conversion;
use super::sentence_transformers::Modules;
use super::vocabulary::Sources;
use super::{bert, granite, llama, nomic, qwen3};
use crate::error::{Result, fail};
use crate::gguf::Metadata;

// These limits are far above any real model's sizes, and low enough that no tensor's size overflows.
pub const MAX_LAYERS: u32 = 1 << 12;
pub const MAX_WIDTH: u32 = 1 << 20;
pub const MAX_VOCABULARY: u32 = 1 << 22;

/// Moves an architecture's settings from the configuration to the metadata, and refuses what a GGUF cannot express.
type Read = fn(&Subject, &mut Config, &mut Metadata) -> Result<Recipe>;

/// The classes of transformers that can be imported.
const CLASSES: [(&str, Read); 14] = [
    ("GraniteMoeForCausalLM", granite::read),
    ("LlamaForCausalLM", llama::read),
    ("MistralForCausalLM", llama::read),
    ("Qwen2ForCausalLM", llama::read_qwen2),
    ("Qwen3ForCausalLM", qwen3::read),
    ("Qwen3Model", qwen3::read),
    ("BertModel", bert::read),
    ("BertForMaskedLM", bert::read),
    ("BertForSequenceClassification", bert::read),
    ("XLMRobertaModel", bert::read),
    ("XLMRobertaForMaskedLM", bert::read),
    ("XLMRobertaForSequenceClassification", bert::read),
    ("CamembertModel", bert::read),
    ("NomicBertModel", nomic::read),
];

/// What is known of a repository beside its `config.json`.
pub struct Subject<'a> {
    /// The repository's name, without its owner.
    pub name: &'a str,
    pub class: &'a str,
    pub modules: &'a Modules,
    pub vocabulary: &'a Sources,
}

/// How a checkpoint becomes a GGUF.
pub struct Recipe {
    /// The rows of the embedding, which may be more than the tokenizer has tokens.
    pub vocabulary_size: u32,
    pub tensors: Vec<Conversion>,
    /// The checkpoint's names may begin with one of these, which the tensors' sources leave out.
    pub prefixes: &'static [&'static str],
    /// The tensors whose names begin with one of these are left out, since they cannot change the result.
    pub unused: &'static [&'static str],
    /// Whether the model embeds or ranks.
    pub embeds: bool,
}

impl Recipe {
    /// The types that the matrices may get, the default first. A model that embeds is small, and its vectors must match
    /// those that were stored by other programs, so it is not quantized unless that is asked for.
    pub fn quants(&self) -> &'static [TensorType] {
        use TensorType::{BF16, F16, F32, Q8_0};
        if self.embeds { &[F16, Q8_0, F32] } else { &[Q8_0, BF16, F16] }
    }

    /// The name by which the tensors' sources know one of the checkpoint's, or `None` if it is left out.
    pub fn rename(&self, name: &str) -> Option<String> {
        let name = self.prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        // Old versions of transformers saved RoPE's frequencies, which follow from the settings.
        if name.ends_with(".rotary_emb.inv_freq") || self.unused.iter().any(|start| name.starts_with(start)) {
            return None;
        }
        // The first BERTs have TensorFlow's names for the parts of a layer norm.
        Some(name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias"))
    }
}

/// Takes the model's class from its configuration, and returns it with the function that reads the rest.
pub fn find(config: &mut Config) -> Result<(&'static str, Read)> {
    let class = config.take("architectures", "a list of names", |list| list[0].as_str().map(String::from))?;
    if let Some(&found) = CLASSES.iter().find(|(known, _)| class.as_deref() == Some(known)) {
        return Ok(found);
    }
    let class = class.as_deref().unwrap_or("an unnamed architecture").escape_debug();
    let known = CLASSES.map(|(known, _)| known).join(", ");
    fail!(Model, "it has only safetensors, of {class}, and preheat imports only {known}")
}

/// Names the architecture, and sets these of its keys.
pub fn set_architecture(
    metadata: &mut Metadata,
    architecture: &str,
    counts: &[(&str, u32)],
    floats: &[(&str, f32)],
) {
    metadata.set("general.architecture", architecture);
    for &(key, count) in counts {
        metadata.set(&format!("{architecture}.{key}"), count);
    }
    for &(key, float) in floats {
        metadata.set(&format!("{architecture}.{key}"), float);
    }
}
