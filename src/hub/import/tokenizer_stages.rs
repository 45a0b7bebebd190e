//! The stages around the model in `tokenizer.json`. Each must be one that a GGUF's keys can name.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::gguf::Metadata;

const QWEN_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// The pre-tokenizers that split by one pattern: the name in a GGUF, the pattern, and whether that name implies
/// `ignore_merges`.
const SPLITTERS: [(&str, &str, bool); 4] = [
    ("qwen2", QWEN_PATTERN, false),
    ("llama-bpe", LLAMA3_PATTERN, true),
    ("smaug-bpe", LLAMA3_PATTERN, false),
    ("tekken", TEKKEN_PATTERN, true),
];

#[derive(Deserialize)]
pub struct Stages {
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

/// The texts of the special tokens that the post-processor adds. A pair of texts is `first A last separator B last`.
#[derive(Clone, Copy, Default)]
pub struct Affixes<'a> {
    pub first: Option<&'a str>,
    pub last: Option<&'a str>,
    pub separator: Option<&'a str>,
}

impl Stages {
    pub fn affixes(&self) -> Result<Affixes<'_>> {
        let mut adding =
            steps(&self.post_processor, "processors").iter().filter(|step| step["type"] != "ByteLevel");
        let affixes = match (adding.next(), adding.next()) {
            (None, _) => Some(Affixes::default()),
            (Some(step), None) => affixes_of(step),
            _ => None,
        };
        affixes.ok_or_else(|| unknown("post_processor", &self.post_processor))
    }

    /// `tokens` are the texts of the vocabulary.
    pub fn write_for_bpe<'a>(
        &self,
        mut tokens: impl Iterator<Item = &'a String>,
        ignores_merges: bool,
        metadata: &mut Metadata,
    ) -> Result<()> {
        let is_byte_level = |step: &Value| step["type"] == "ByteLevel" && step["add_prefix_space"] == false;
        let is_gpt2 = |step: &Value| is_byte_level(step) && step["use_regex"] != false;
        let splits_digits = |step: &Value| step["type"] == "Digits" && step["individual_digits"] == true;
        let splitter_of = |step: &Value| {
            let splits_by =
                |pattern: &str| step["pattern"]["Regex"] == pattern && step["behavior"] == "Isolated";
            SPLITTERS
                .into_iter()
                .find(|&(_, pattern, ignores)| splits_by(pattern) && ignores == ignores_merges)
        };
        // If no token joins a digit to another character, splitting off each digit changes no result. llama.cpp's
        // converter, which recognizes a pre-tokenizer by its results, then writes `refact`, and so does this.
        let mut joins_digits =
            || tokens.any(|text| text.len() > 1 && text.contains(|c: char| c.is_ascii_digit()));
        let name = match steps(&self.pre_tokenizer, "pretokenizers") {
            [first, second] if is_byte_level(second) && !is_gpt2(second) => {
                splitter_of(first).map(|(name, ..)| name)
            }
            _ if ignores_merges => None,
            [first, second] if splits_digits(first) && is_gpt2(second) => Some("refact"),
            [only] if is_gpt2(only) => Some(if joins_digits() { "gpt-2" } else { "refact" }),
            _ => None,
        };
        let Some(name) = name else {
            let stage = format!("pre_tokenizer, with ignore_merges = {ignores_merges},");
            return Err(unknown(&stage, &self.pre_tokenizer));
        };
        // The name `qwen2` implies NFC.
        if !(self.normalizer.is_null() || (name == "qwen2" && self.normalizer["type"] == "NFC")) {
            return Err(unknown("normalizer", &self.normalizer));
        }
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", name);
        metadata.set("tokenizer.ggml.add_space_prefix", false);
        Ok(())
    }

    /// For SentencePiece's BPE, which writes a space as `▁` and does not split a text into words. Older files say so in
    /// the normalizer, and newer ones in the pre-tokenizer.
    pub fn write_for_sentence_piece(&self, metadata: &mut Metadata) -> Result<()> {
        let prepend = json!({ "type": "Prepend", "prepend": "▁" });
        let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
        let normalizers = steps(&self.normalizer, "normalizers");
        let adds_space = match (normalizers, steps(&self.pre_tokenizer, "pretokenizers")) {
            ([first, second], []) if *first == prepend && *second == replace => true,
            ([only], []) if *only == replace => false,
            ([], [only]) if is_metaspace(only) && only["split"] == false => adds_space(only),
            (_, []) => return Err(unknown("normalizer", &self.normalizer)),
            _ => return Err(unknown("pre_tokenizer", &self.pre_tokenizer)),
        };
        metadata.set("tokenizer.ggml.model", "llama");
        metadata.set("tokenizer.ggml.pre", "default");
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space);
        Ok(())
    }

    /// With `lowercases`, all text is first put in lower case.
    pub fn write_for_word_piece(&self, lowercases: bool, metadata: &mut Metadata) -> Result<()> {
        let normalizer = &self.normalizer;
        let is_usual = ["clean_text", "handle_chinese_chars"].iter().all(|key| normalizer[key] != false);
        if normalizer["type"] != "BertNormalizer" || !is_usual {
            return Err(unknown("normalizer", normalizer));
        }
        if self.pre_tokenizer["type"] != "BertPreTokenizer" {
            return Err(unknown("pre_tokenizer", &self.pre_tokenizer));
        }
        let is_uncased = normalizer["lowercase"] != false;
        metadata.set("tokenizer.ggml.model", "bert");
        metadata.set("tokenizer.ggml.normalizer.lowercase", is_uncased || lowercases);
        metadata.set(
            "tokenizer.ggml.normalizer.strip_accents",
            normalizer["strip_accents"].as_bool().unwrap_or(is_uncased),
        );
        Ok(())
    }

    pub fn write_for_unigram(&self, metadata: &mut Metadata) -> Result<()> {
        let mut removes_whitespace = false;
        for step in steps(&self.normalizer, "normalizers") {
            match step["type"].as_str() {
                Some("Precompiled") => {
                    let text = step["precompiled_charsmap"].as_str().unwrap_or_default();
                    let bytes = BASE64_STANDARD.decode(text).map_err(|_| unknown("normalizer", step))?;
                    metadata.set("tokenizer.ggml.precompiled_charsmap", bytes.as_slice());
                }
                Some("Replace") if step["pattern"]["Regex"] == " {2,}" => removes_whitespace = true,
                Some("Strip") => removes_whitespace = true,
                _ => return Err(unknown("normalizer", step)),
            }
        }
        let metaspace = match steps(&self.pre_tokenizer, "pretokenizers") {
            [only] if is_metaspace(only) => only,
            [first, second] if first["type"] == "WhitespaceSplit" && is_metaspace(second) => {
                removes_whitespace = true;
                second
            }
            _ => return Err(unknown("pre_tokenizer", &self.pre_tokenizer)),
        };
        metadata.set("tokenizer.ggml.model", "t5");
        metadata.set("tokenizer.ggml.add_space_prefix", adds_space(metaspace));
        metadata.set("tokenizer.ggml.remove_extra_whitespaces", removes_whitespace);
        Ok(())
    }
}

fn is_metaspace(step: &Value) -> bool {
    step["type"] == "Metaspace" && step["replacement"] == "▁"
}

/// Whether a `Metaspace` puts a space before the text.
fn adds_space(metaspace: &Value) -> bool {
    metaspace["add_prefix_space"] != false && metaspace["prepend_scheme"] != "never"
}

fn affixes_of(processor: &Value) -> Option<Affixes<'_>> {
    let last = processor["sep"][0].as_str();
    let berts = Affixes { first: processor["cls"][0].as_str(), last, separator: None };
    match processor["type"].as_str()? {
        "BertProcessing" => return Some(berts),
        "RobertaProcessing" => return Some(Affixes { separator: last, ..berts }),
        _ => {}
    }
    let (first, last) = match template(&processor["single"])[..] {
        [None] => (None, None),
        [first @ Some(_), None] => (first, None),
        [None, last @ Some(_)] => (None, last),
        [first @ Some(_), None, last @ Some(_)] => (first, last),
        _ => return None,
    };
    let separator = match template(&processor["pair"])[..] {
        [.., None, Some(_), separator @ Some(_), None, _] => separator,
        _ => None,
    };
    Some(Affixes { first, last, separator })
}

/// The items of a post-processor's template: the text of a special token, or `None` for the place of an input.
fn template(items: &Value) -> Vec<Option<&str>> {
    items.as_array().into_iter().flatten().map(|item| item["SpecialToken"]["id"].as_str()).collect()
}

fn unknown(name: &str, stage: &Value) -> Error {
    // A normalizer may hold a whole table.
    let start: String = stage.to_string().chars().take(400).collect();
    Error::Model(format!("its {name} is unknown: {start}"))
}

/// The steps of a stage. In `tokenizer.json` it is null, a single step, or a `Sequence`
/// that lists its steps under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match &stage[key] {
        Value::Array(steps) => steps,
        _ if stage.is_null() => &[],
        _ => std::slice::from_ref(stage),
    }
}
