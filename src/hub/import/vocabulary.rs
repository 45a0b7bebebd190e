//! Turns a tokenizer and its chat template into a GGUF's `tokenizer.*` keys.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::recipe::Recipe;
use super::tokenizer_stages::{Affixes, Stages};
use crate::error::{Result, fail};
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

/// What a WordPiece token begins with if it continues a word.
const CONTINUATION: &str = "##";

/// The discriminants are the values in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, PartialEq)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

/// The files that describe a tokenizer.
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
    model: Model,
    #[serde(default)]
    added_tokens: Vec<NumberedToken>,
    #[serde(flatten)]
    stages: Stages,
}

/// Older files do not name their kind of model, so its fields tell it: only BPE has merges, and only Unigram scores.
#[derive(Deserialize)]
struct Model {
    vocab: Vocab,
    merges: Option<Vec<Merge>>,
    unk_id: Option<u32>,
    unk_token: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Vocab {
    Ids(HashMap<String, u32>),
    Scores(Vec<(String, f32)>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    /// The two symbols, with a space between them.
    fn text(&self) -> String {
        match self {
            Self::Joined(pair) => pair.clone(),
            Self::Pair(left, right) => format!("{left} {right}"),
        }
    }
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
#[derive(Default, Deserialize)]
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
    /// Sets the keys, and refuses what they cannot express. With `lowercases`, all text is first put in lower case.
    pub fn write_metadata(
        &self,
        recipe: &Recipe,
        lowercases: bool,
        config: &mut Config,
        metadata: &mut Metadata,
    ) -> Result<()> {
        let Tokenizer { model, stages, .. } = &self.tokenizer;
        let size = recipe.vocabulary_size;
        let affixes = stages.affixes()?;
        let mut tokens = self.tokens(size)?;
        self.write_special_ids(&tokens, affixes, config, metadata)?;
        // A model that embeds gets its special tokens from the post-processor alone.
        if !recipe.embeds {
            self.write_switches(metadata)?;
        }
        if let Some(feature) = self.unsupported_feature(lowercases) {
            fail!(Model, "its tokenizer uses {feature}, which the import cannot carry over");
        }
        match (&model.vocab, &model.merges) {
            (Vocab::Ids(ids), Some(merges)) if model.byte_fallback => {
                metadata.set("tokenizer.ggml.scores", scores_of(merges, ids, tokens.len()).as_slice());
                stages.write_for_sentence_piece(metadata)?;
            }
            (Vocab::Ids(ids), Some(merges)) => {
                metadata.set("tokenizer.ggml.merges", Strings::from_iter(merges.iter().map(Merge::text)));
                stages.write_for_bpe(ids.keys(), model.ignore_merges, metadata)?;
            }
            (Vocab::Ids(_), None) => {
                for (text, _) in tokens.iter_mut().filter(|(_, kind)| *kind == TokenType::Normal) {
                    *text = text.strip_prefix(CONTINUATION).map_or_else(|| format!("▁{text}"), String::from);
                }
                stages.write_for_word_piece(lowercases, metadata)?;
            }
            (Vocab::Scores(pieces), _) => {
                let mut scores: Vec<f32> = pieces.iter().map(|&(_, score)| score).collect();
                scores.resize(tokens.len(), 0.0);
                metadata.set("tokenizer.ggml.scores", scores.as_slice());
                stages.write_for_unigram(metadata)?;
            }
        }
        metadata.set("tokenizer.ggml.tokens", Strings::from_iter(tokens.iter().map(|(text, _)| text)));
        let types: Vec<i32> = tokens.iter().map(|&(_, token_type)| token_type as i32).collect();
        metadata.set("tokenizer.ggml.token_type", types.as_slice());
        if !recipe.embeds {
            self.write_templates(metadata);
        }
        Ok(())
    }

    /// The id of an ordinary token of a BPE or WordPiece vocabulary.
    pub fn id_of(&self, text: &str) -> Option<u32> {
        match &self.tokenizer.model.vocab {
            Vocab::Ids(ids) => ids.get(text).copied(),
            Vocab::Scores(_) => None,
        }
    }

    fn write_special_ids(
        &self,
        tokens: &[(String, TokenType)],
        affixes: Affixes,
        config: &mut Config,
        metadata: &mut Metadata,
    ) -> Result<()> {
        let model = &self.tokenizer.model;
        let id_of = |text: &str| tokens.iter().position(|token| token.0 == text);
        for (role, affix) in [("bos", affixes.first), ("eos", affixes.last), ("sep", affixes.separator)] {
            if let Some(text) = affix.filter(|text| id_of(text).is_none()) {
                fail!(Model, "its tokenizer adds {text:?} to a text, but has no such token");
            }
            if role != "sep" || affixes.last.is_some() {
                metadata.set(&format!("tokenizer.ggml.add_{role}_token"), affix.is_some());
            }
        }
        // `tokenizer.json` and `tokenizer_config.json` give a special token by its text, and `config.json` by its id.
        // They win in that order.
        for (source, key) in SPECIAL_TOKENS {
            let in_use = match source {
                "bos" => affixes.first.and_then(id_of),
                "eos" => affixes.last.and_then(id_of),
                "sep" => affixes.separator.or(affixes.last).and_then(id_of),
                "unk" => model.unk_id.map(|id| id as usize).or(model.unk_token.as_deref().and_then(id_of)),
                _ => None,
            };
            let by_id = take_token_id(config, source, tokens.len())?;
            let entry = self.tokenizer_config.others.get(&format!("{source}_token"));
            let text = entry.and_then(|entry| entry.as_str().or(entry["content"].as_str()));
            if let Some(id) = in_use.or(text.and_then(id_of)).or(by_id) {
                metadata.set(&format!("tokenizer.ggml.{key}_token_id"), id as u32);
            }
        }
        Ok(())
    }

    /// Whether BOS and EOS are added to a text, if `tokenizer_config.json` says so. As in llama.cpp's converter, that
    /// wins over the post-processor.
    fn write_switches(&self, metadata: &mut Metadata) -> Result<()> {
        for role in ["bos", "eos"] {
            let switch = format!("add_{role}_token");
            let Some(adds) = self.tokenizer_config.others.get(&switch).and_then(Value::as_bool) else {
                continue;
            };
            if adds && metadata.get::<u32>(&format!("tokenizer.ggml.{role}_token_id"))?.is_none() {
                fail!(Model, "its tokenizer has {switch}, but no {role}_token");
            }
            metadata.set(&format!("tokenizer.ggml.{switch}"), adds);
        }
        Ok(())
    }

    fn added_tokens(&self) -> impl Iterator<Item = (u32, &AddedToken)> {
        let listed = self.tokenizer.added_tokens.iter().map(|added| (added.id, &added.token));
        listed.chain(self.tokenizer_config.added_tokens_decoder.iter().map(|(&id, token)| (id, token)))
    }

    /// The name of the first feature of the tokenizer that the GGUF's keys would lose, if it uses any.
    fn unsupported_feature(&self, lowercases: bool) -> Option<&'static str> {
        let model = &self.tokenizer.model;
        let is_bpe = model.merges.is_some();
        let is_word_piece = !is_bpe && matches!(model.vocab, Vocab::Ids(_));
        let prefix = model.continuing_subword_prefix.as_deref().unwrap_or_default();
        let has_suffix = model.end_of_word_suffix.as_ref().is_some_and(|suffix| !suffix.is_empty());
        // The other models drop the white space beside a special token anyway.
        let strips =
            |(_, token): (_, &AddedToken)| is_bpe && (token.lstrip || token.rstrip) || token.single_word;
        let is_byte_level = is_bpe && !model.byte_fallback;
        let adds_space =
            self.tokenizer_config.others.get("add_prefix_space").is_some_and(|value| value == true);
        let features = [
            ("byte_fallback", model.byte_fallback && !is_bpe),
            ("ignore_merges", model.ignore_merges && !is_byte_level),
            ("add_prefix_space", adds_space && is_byte_level),
            (
                "a word prefix or suffix",
                has_suffix || prefix != if is_word_piece { CONTINUATION } else { "" },
            ),
            ("lstrip, rstrip or single_word on a token", self.added_tokens().any(strips)),
            ("do_lower_case", lowercases && !is_word_piece),
        ];
        features.into_iter().find_map(|(name, is_used)| is_used.then_some(name))
    }

    /// Every token, in the order of the ids. Rows of the embedding that have no token get placeholders.
    fn tokens(&self, size: u32) -> Result<Vec<(String, TokenType)>> {
        let model = &self.tokenizer.model;
        let learned: Vec<(u32, &String)> = match &model.vocab {
            Vocab::Ids(ids) => ids.iter().map(|(text, &id)| (id, text)).collect(),
            Vocab::Scores(pieces) => (0..).zip(pieces.iter().map(|(text, _)| text)).collect(),
        };
        let learned = learned.into_iter().map(|(id, text)| {
            let is_byte = model.byte_fallback && text.len() == "<0x0A>".len() && text.starts_with("<0x");
            (id, text, if is_byte { TokenType::Byte } else { TokenType::Normal })
        });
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
            let is_unknown =
                model.unk_id == Some(id) || (model.byte_fallback && model.unk_token.as_ref() == Some(text));
            *token = (text.clone(), if is_unknown { TokenType::Unknown } else { kind });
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

/// Takes the id that `config.json` gives the token of this `role`, among `count` tokens. Of a list, it is the first.
fn take_token_id(config: &mut Config, role: &str, count: usize) -> Result<Option<usize>> {
    let read = |value: &Value| {
        let id = value.get(0).unwrap_or(value).as_i64()?;
        let known = usize::try_from(id).ok().filter(|&id| id < count);
        // Fine-tuned models often pad with -1, or with a token that was never added.
        (known.is_some() || role == "pad").then_some(known)
    };
    Ok(config.take(&format!("{role}_token_id"), "the id of a token", read)?.flatten())
}

/// The scores of `count` tokens, under which SentencePiece merges in the order of `merges`: the earlier a token is
/// first made, the higher its score.
fn scores_of(merges: &[Merge], ids: &HashMap<String, u32>, count: usize) -> Vec<f32> {
    let mut scores = vec![-(merges.len() as f32); count];
    for (rank, merge) in merges.iter().enumerate().rev() {
        if let Some(&id) = ids.get(&merge.text().replacen(' ', "", 1)) {
            scores[id as usize] = -(rank as f32);
        }
    }
    scores
}
