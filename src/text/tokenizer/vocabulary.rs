//! The tokens of a file: their spelling, their kind, and which of them start and end a text.

use super::alphabet::{Alphabet, byte_of_token};
use super::index::Index;
use crate::error::{Result, fail};
use crate::gguf::{FromValue, Metadata, Strings};

pub const TOKENS_KEY: &str = "tokenizer.ggml.tokens";

/// The most tokens or merges that a file may have. The largest vocabularies have about 260,000 tokens.
const MAX_ENTRIES: usize = 1 << 24;

/// Files name one or two end tokens, where models use more. These are the ones that llama.cpp knows.
#[rustfmt::skip]
const END_TEXTS: &[&str] = &[
    "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<end_of_turn>",
    "<end_of_utterance>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>",
    "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// The markers for filling in code: the name in the key, whether it ends a text, and its usual spellings.
#[rustfmt::skip]
const FILL_MARKERS: &[(&str, bool, &[&str])] = &[
    ("fim_pre", false, &["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>",
        "<|code_prefix|>", "<|prefix|>"]),
    ("fim_suf", false, &["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>",
        "<|code_suffix|>", "<|suffix|>"]),
    ("fim_mid", false, &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>",
        "<|code_middle|>", "<|middle|>"]),
    ("fim_pad", true, &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", true, &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", true, &["<|file_sep|>"]),
];

/// gpt-oss and DeepSeek frame the parts of a reply with these, so a reader of the reply must see them.
const FRAME_TEXTS: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "｜DSML｜"];

/// How a token is found in text, and how it is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Made by merging, and spelled in the alphabet.
    Normal,
    /// Found by its text if the caller allows it, and never shown.
    Control,
    /// Always found by its text, and shown as it is.
    UserDefined,
    /// One byte, spelled as in `<0x0A>`.
    Byte,
    /// Padding.
    Unused,
}

impl Kind {
    fn from_file(token_type: u32) -> Self {
        match token_type {
            1 => Self::Normal,
            2 | 3 => Self::Control,
            4 => Self::UserDefined,
            6 => Self::Byte,
            _ => Self::Unused,
        }
    }
}

pub struct Vocabulary {
    pub spellings: Index,
    pub kinds: Vec<Kind>,
    /// What each token shows.
    pub pieces: Strings,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// In ascending order.
    pub ends: Vec<u32>,
    pub suppressed: Vec<u32>,
}

impl Vocabulary {
    /// `usual_ids` are BOS and EOS for a file that does not name them.
    pub fn read(metadata: &Metadata, alphabet: Alphabet, usual_ids: Option<(u32, u32)>) -> Result<Self> {
        let tokens = read_list(metadata, TOKENS_KEY)?;
        let types = read_per_token(metadata, "tokenizer.ggml.token_type", tokens.len(), 1)?;
        let suppressed = metadata.get::<Vec<i64>>("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        let suppressed =
            suppressed.into_iter().filter(|id| (0..tokens.len() as i64).contains(id)).map(|id| id as u32);
        let mut vocabulary = Self {
            spellings: Index::new(tokens),
            kinds: types.into_iter().map(Kind::from_file).collect(),
            pieces: Strings::default(),
            bos: None,
            eos: None,
            ends: Vec::new(),
            suppressed: suppressed.collect(),
        };
        let (bos, eos) = usual_ids.filter(|&(bos, eos)| (bos.max(eos) as usize) < tokens.len()).unzip();
        vocabulary.bos = vocabulary.named_id(metadata, "bos")?.or(bos);
        vocabulary.eos = vocabulary.named_id(metadata, "eos")?.or(eos);
        vocabulary.find_ends(metadata)?;
        vocabulary.correct_shown_tokens();

        let mut piece = Vec::new();
        for (spelling, kind) in tokens.iter().zip(&vocabulary.kinds) {
            piece.clear();
            match kind {
                Kind::Normal => alphabet.read(spelling, &mut piece),
                Kind::UserDefined => piece.extend_from_slice(spelling),
                Kind::Byte => piece.extend(byte_of_token(spelling)),
                Kind::Control | Kind::Unused => {}
            }
            vocabulary.pieces.push(&piece);
        }
        Ok(vocabulary)
    }

    fn id(&self, spelling: &str) -> Option<u32> {
        self.spellings.find(spelling.as_bytes())
    }

    /// The token that the file names for a role. Converters write an id out of range to say that there is none.
    fn named_id(&self, metadata: &Metadata, role: &str) -> Result<Option<u32>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let Some(id) = metadata.get::<i64>(&key)? else { return Ok(None) };
        let valid = u32::try_from(id).ok().filter(|&id| (id as usize) < self.kinds.len());
        if valid.is_none() {
            tracing::warn!("ignoring {key}: there is no token {id} among {}", self.kinds.len());
        }
        Ok(valid)
    }

    /// Marks the first of these spellings that is a token as a control token, which converters often fail to.
    fn find_control(&mut self, spellings: &[&str]) -> Option<u32> {
        let id = spellings.iter().find_map(|spelling| self.id(spelling))?;
        self.kinds[id as usize] = Kind::Control;
        Some(id)
    }

    fn find_ends(&mut self, metadata: &Metadata) -> Result<()> {
        let mut ends: Vec<u32> = END_TEXTS.iter().filter_map(|text| self.find_control(&[text])).collect();
        ends.extend(
            [self.eos, self.named_id(metadata, "eot")?, self.named_id(metadata, "eom")?].iter().flatten(),
        );
        // GLM ends its turn by opening the next, and older files name only one of these. In other families
        // `<|user|>` is no end.
        if self.id("[gMASK]").is_some() {
            ends.extend(["<|user|>", "<|observation|>"].iter().filter_map(|text| self.find_control(&[text])));
        }
        for &(role, ends_text, spellings) in FILL_MARKERS {
            let id = self.named_id(metadata, role)?.or_else(|| self.find_control(spellings));
            ends.extend(id.filter(|_| ends_text));
        }
        ends.sort_unstable();
        ends.dedup();
        self.ends = ends;
        Ok(())
    }

    /// Some families use as part of a reply what is a control token or an end elsewhere.
    fn correct_shown_tokens(&mut self) {
        let has_any = |texts: &[&str]| texts.iter().any(|text| self.id(text).is_some());
        let mut shown: Vec<_> = FRAME_TEXTS.iter().map(|&text| (text, Kind::UserDefined)).collect();
        if has_any(&["<|call|>", "<|calls|>"]) && has_any(&["<|return|>", "<|flush|>"]) {
            // In gpt-oss it closes the reasoning, and the answer follows.
            shown.push(("<|end|>", Kind::UserDefined));
        }
        if has_any(&["<|tool_response>"]) {
            // In Gemma 4 it is an HTML tag.
            shown.push(("</s>", Kind::Normal));
        }
        for (text, kind) in shown {
            if let Some(id) = self.id(text) {
                self.kinds[id as usize] = kind;
                self.ends.retain(|&end| end != id);
            }
        }
    }
}

/// The tokens or the merges.
pub fn read_list<'a>(metadata: &'a Metadata, key: &str) -> Result<&'a Strings> {
    let list: &Strings = metadata.require(key)?;
    if list.len() > MAX_ENTRIES {
        fail!(
            Model,
            "the model's {key} has {} entries, over the limit of {MAX_ENTRIES}; convert it again",
            list.len()
        );
    }
    Ok(list)
}

/// One number for each of `count` tokens: from the file, or else `usual`.
pub fn read_per_token<T>(metadata: &Metadata, key: &str, count: usize, usual: T) -> Result<Vec<T>>
where
    T: Clone + for<'any> FromValue<'any>,
{
    let mut values = metadata.get::<Vec<T>>(key)?.unwrap_or_else(|| vec![usual; count]);
    if values.len() < count {
        fail!(Model, "the model's {key} has {} entries for {count} tokens; convert it again", values.len());
    }
    values.truncate(count);
    Ok(values)
}
