//! Turns a byte-level BPE tokenizer and its chat template into a GGUF's `tokenizer.*` keys.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use crate::error::{Error, Result, fail};
use crate::gguf::{Metadata, Strings};

/// Each special token's name in transformers and in a GGUF. The misspelled "seperator" is GGUF's own.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
];

/// The discriminants are the values in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
}

/// The files that write_metadata a tokenizer.
pub struct Sources {
    /// `tokenizer.json`.
    pub tokenizer: Tokenizer,
    /// `tokenizer_config.json`.
    pub tokenizer_config: TokenizerConfig,
    /// `chat_template.jinja`.
    pub template: Option<String>,
}

/// The parts of `tokenizer.json` that the import reads.
#[derive(Deserialize)]
pub struct Tokenizer {
    model: BpeModel,
    #[serde(default)]
    added_tokens: Vec<NumberedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct BpeModel {
    vocab: HashMap<String, u32>,
    merges: Vec<Merge>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
struct NumberedToken {
    id: u32,
    #[serde(flatten)]
    token: AddedToken,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// The parts of `tokenizer_config.json` that the import reads.
#[derive(Deserialize)]
pub struct TokenizerConfig {
    #[serde(default)]
    added_tokens_decoder: BTreeMap<u32, AddedToken>,
    chat_template: Option<Templates>,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

impl Sources {
    /// Sets the keys for a vocabulary of `size` tokens, and refuses what they cannot express.
    pub fn write_metadata(&self, size: u32, config: &mut Config, metadata: &mut Metadata) -> Result<()> {
        if let Some(feature) = self.unsupported_feature() {
            fail!(Model, "its tokenizer uses {feature}, which the import cannot carry over");
        }
        let tokens = self.tokens(size)?;
        let merges = self.tokenizer.model.merges.iter().map(|merge| match merge {
            Merge::Joined(pair) => pair.clone(),
            Merge::Pair(left, right) => format!("{left} {right}"),
        });
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", self.tokenizer.pre_tokenizer_name()?);
        metadata.set("tokenizer.ggml.tokens", Strings::from_iter(tokens.iter().map(|(text, _)| text)));
        let types: Vec<i32> = tokens.iter().map(|&(_, token_type)| token_type as i32).collect();
        metadata.set("tokenizer.ggml.token_type", types.as_slice());
        metadata.set("tokenizer.ggml.merges", Strings::from_iter(merges));
        for key in ["add_bos_token", "add_eos_token", "add_space_prefix"] {
            metadata.set(&format!("tokenizer.ggml.{key}"), false);
        }
        // `tokenizer_config.json` gives a special token by its text, and `config.json` by its id. The text wins.
        for (source, key) in SPECIAL_TOKENS {
            let read_id = |id: &Value| id.as_u64().filter(|&id| id < size.into()).map(|id| id as usize);
            let by_id = config.take(&format!("{source}_token_id"), "the id of one token", read_id)?;
            let entry = self.tokenizer_config.others.get(&format!("{source}_token"));
            let text = entry.and_then(|entry| entry.as_str().or(entry["content"].as_str()));
            let by_text = text.and_then(|text| tokens.iter().position(|token| token.0 == text));
            if let Some(id) = by_text.or(by_id) {
                metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
            }
        }
        self.write_templates(metadata);
        Ok(())
    }

    fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        let listed = self.tokenizer.added_tokens.iter().map(|added| (added.id, &added.token));
        listed.chain(self.tokenizer_config.added_tokens_decoder.iter().map(|(&id, token)| (id, token)))
    }

    /// The name of the first feature of the tokenizer that the GGUF's keys would lose, if it uses any.
    fn unsupported_feature(&self) -> Option<&'static str> {
        let Tokenizer { model, normalizer, post_processor, .. } = &self.tokenizer;
        let is_set = |key| self.tokenizer_config.others.get(key).is_some_and(|value| value == true);
        let adds_nothing = |step: &Value| {
            step["type"] == "ByteLevel"
                || step["single"].as_array().is_some_and(|template| template.len() == 1)
        };
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        let strips = |(_, token): (_, &AddedToken)| token.lstrip || token.rstrip || token.single_word;
        let features = [
            ("a normalizer", !normalizer.is_null()),
            (
                "a post_processor that adds tokens",
                !steps(post_processor, "processors").iter().all(adds_nothing),
            ),
            ("byte_fallback", model.byte_fallback),
            ("ignore_merges", model.ignore_merges),
            ("a word prefix or suffix", affixes.into_iter().flatten().any(|affix| !affix.is_empty())),
            ("lstrip, rstrip or single_word on a token", self.added_tokens().any(strips)),
        ];
        let switches = ["add_bos_token", "add_eos_token", "add_prefix_space"].map(|key| (key, is_set(key)));
        features.into_iter().chain(switches).find_map(|(name, is_used)| is_used.then_some(name))
    }

    /// Every token, in the order of the ids. Rows of the embedding that have no token get placeholders.
    fn tokens(&self, size: u32) -> Result<Vec<(String, TokenType)>> {
        let learned = self.tokenizer.model.vocab.iter().map(|(text, &id)| (id, text, TokenType::Normal));
        let added = self.added_tokens().map(|(id, AddedToken { content, special, .. })| {
            // Publishers often forget to mark their role markers as special.
            let is_control = *special || (content.starts_with("<|") && content.ends_with("|>"));
            (id, content, if is_control { TokenType::Control } else { TokenType::UserDefined })
        });
        let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), TokenType::Unused)).collect();
        for (id, text, kind) in learned.chain(added) {
            let Some(token) = tokens.get_mut(id as usize) else {
                fail!(Model, "the token {text:?} has the id {id}, but vocab_size is {size}");
            };
            *token = (text.clone(), kind);
        }
        Ok(tokens)
    }

    fn write_templates(&self, metadata: &mut Metadata) {
        const KEY: &str = "tokenizer.chat_template";
        match (&self.tokenizer_config.chat_template, &self.template) {
            // As in transformers, the separate file wins.
            (_, Some(template)) | (Some(Templates::One(template)), None) => {
                metadata.set(KEY, template.as_str());
            }
            (Some(Templates::Named(templates)), None) => {
                let mut names = Strings::default();
                for NamedTemplate { name, template } in templates {
                    if name == "default" {
                        metadata.set(KEY, template.as_str());
                    } else {
                        metadata.set(&format!("{KEY}.{name}"), template.as_str());
                        names.push(name.as_bytes());
                    }
                }
                metadata.set("tokenizer.chat_templates", names);
            }
            (None, None) => tracing::warn!("found no chat template to import"),
        }
    }
}

impl Tokenizer {
    /// The value for `tokenizer.ggml.pre`.
    fn pre_tokenizer_name(&self) -> Result<&'static str> {
        let is_gpt2 = |step: &Value| {
            step["type"] == "ByteLevel" && step["add_prefix_space"] == false && step["use_regex"] != false
        };
        let splits_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
        // If no token joins a digit to another character, splitting off each digit changes no result. llama.cpp's
        // converter, which recognizes a pre-tokenizer by its results, then writes `refact`, and so does this.
        let joins_digits = || {
            self.model.vocab.keys().any(|text| text.len() > 1 && text.contains(|c: char| c.is_ascii_digit()))
        };
        match steps(&self.pre_tokenizer, "pretokenizers") {
            [first, second] if splits_digits(first) && is_gpt2(second) => Ok("refact"),
            [only] if is_gpt2(only) => Ok(if joins_digits() { "gpt-2" } else { "refact" }),
            _ => Err(Error::Model(format!("its pre_tokenizer is unknown: {}", self.pre_tokenizer))),
        }
    }
}

/// The steps of a pre-tokenizer or post-processor. In `tokenizer.json` it is null, a single step, or a `Sequence`
/// that lists its steps under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match &stage[key] {
        Value::Array(steps) => steps,
        _ if stage.is_null() => &[],
        _ => std::slice::from_ref(stage),
    }
}
