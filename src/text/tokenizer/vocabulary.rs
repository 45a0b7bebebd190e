//! A model's tokens: their texts, their types, and which of them are BOS, EOS and the other end-of-generation (EOG)
//! tokens.

use super::alphabet::{Alphabet, byte_of_token};
use super::index::StringIndex;
use crate::error::{Result, fail};
use crate::gguf::{FromValue, Metadata, Strings};

pub const TOKENS_KEY: &str = "tokenizer.ggml.tokens";

/// The most tokens or merges that a file may have. The largest vocabularies have about 260,000 tokens.
const MAX_ENTRIES: usize = 1 << 24;

/// A file names only one or two EOG tokens, but models use more. These are recognized by text, most as in llama.cpp.
#[rustfmt::skip]
const EOG_TEXTS: &[&str] = &[
    "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<end_of_turn>",
    "<end_of_utterance>", "<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>",
    "<|eom_id|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>",
    "<｜end▁of▁sentence｜>", "<|eot|>", "<|end_of_msg|>",
];

/// The tokens that end generation only in some families. Each family is known by a token that only it has.
const FAMILY_EOG_TEXTS: &[(&str, &[&str])] = &[
    // GLM ends its turn by opening the next one, and older files name only one of the two tokens that do so.
    ("[gMASK]", &["<|user|>", "<|observation|>"]),
    // Llama 4 ends a message with this if it awaits a tool's result.
    ("<|header_start|>", &["<|eom|>"]),
    // These close a past turn in the templates of ERNIE 4.5 and of Laguna.
    ("<|begin_of_sentence|>", &["<|end_of_sentence|>"]),
    ("〈|EOS|〉", &["</assistant>"]),
];

/// The fill-in-the-middle (FIM) tokens. Each has its role as in `tokenizer.ggml.ROLE_token_id`, whether it ends
/// generation, and the texts by which it is found if the file lacks that key.
#[rustfmt::skip]
const FIM_TOKENS: &[(&str, bool, &[&str])] = &[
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

/// gpt-oss and DeepSeek mark the parts of a reply with these. They are made visible even if the file says that they
/// are control tokens, so that the reply's parser sees them.
const REPLY_MARKERS: &[&str] = &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "｜DSML｜"];

/// A token's type, which decides how it is matched in a text and what it decodes to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenType {
    /// It results from merging, and its text is in the vocabulary's [`Alphabet`].
    Normal,
    /// It is matched as a whole string if the caller parses special tokens, and it decodes to nothing.
    Control,
    /// It is always matched as a whole string, and it decodes to that string.
    UserDefined,
    /// It stands for one byte, and its text is like `<0x0A>`.
    Byte,
    /// It only pads the vocabulary, and decodes to nothing.
    Unused,
}

impl TokenType {
    /// Reads a value of `tokenizer.ggml.token_type`. The unknown token, type 2, is treated as a control token.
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
    /// Each token's text, as the file stores it.
    pub texts: StringIndex,
    pub types: Vec<TokenType>,
    /// The bytes that each token decodes to.
    pub pieces: Strings,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// The end-of-generation tokens, in ascending order.
    pub eog: Vec<u32>,
    /// The tokens that must never be generated.
    pub suppressed: Vec<u32>,
}

impl Vocabulary {
    /// `default_ids` are BOS and EOS for a file that does not name them.
    pub fn read(metadata: &Metadata, alphabet: Alphabet, default_ids: Option<(u32, u32)>) -> Result<Self> {
        let tokens = read_list(metadata, TOKENS_KEY)?;
        let types = read_per_token(metadata, "tokenizer.ggml.token_type", tokens.len(), 1)?;
        let mut suppressed = metadata.get::<Vec<i64>>("tokenizer.ggml.suppress_tokens")?.unwrap_or_default();
        suppressed.retain(|id| (0..tokens.len() as i64).contains(id));
        let mut vocabulary = Self {
            texts: StringIndex::new(tokens),
            types: types.into_iter().map(TokenType::from_file).collect(),
            pieces: Strings::default(),
            bos: None,
            eos: None,
            eog: Vec::new(),
            suppressed: suppressed.into_iter().map(|id| id as u32).collect(),
        };
        vocabulary.bos = vocabulary.id_from_key(metadata, "bos")?;
        vocabulary.eos = vocabulary.id_from_key(metadata, "eos")?;
        if let Some((bos, eos)) = default_ids
            && (bos.max(eos) as usize) < tokens.len()
        {
            vocabulary.bos.get_or_insert(bos);
            vocabulary.eos.get_or_insert(eos);
        }
        vocabulary.find_eog_tokens(metadata)?;
        vocabulary.make_reply_markers_visible();

        let mut piece = Vec::new();
        for (text, token_type) in tokens.iter().zip(&vocabulary.types) {
            piece.clear();
            match token_type {
                TokenType::Normal => alphabet.decode(text, &mut piece),
                TokenType::UserDefined => piece.extend_from_slice(text),
                TokenType::Byte => piece.extend(byte_of_token(text)),
                TokenType::Control | TokenType::Unused => {}
            }
            vocabulary.pieces.push(&piece);
        }
        Ok(vocabulary)
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.texts.find(text.as_bytes())
    }

    /// The same, unless the token is a special one.
    pub fn ordinary_id(&self, text: &str) -> Option<u32> {
        self.id(text).filter(|&id| self.types[id as usize] == TokenType::Normal)
    }

    /// The token that the file names for a role. Converters write an id out of range to say that there is none.
    pub fn id_from_key(&self, metadata: &Metadata, role: &str) -> Result<Option<u32>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let Some(id) = metadata.get::<i64>(&key)? else { return Ok(None) };
        let valid = u32::try_from(id).ok().filter(|&id| (id as usize) < self.types.len());
        if valid.is_none() {
            tracing::warn!("ignoring {key}: there is no token {id} among {}", self.types.len());
        }
        Ok(valid)
    }

    /// Finds the first of `texts` that is a token, and makes it a control token, which converters often fail to do.
    fn mark_as_control(&mut self, texts: &[&str]) -> Option<u32> {
        let id = texts.iter().find_map(|text| self.id(text))?;
        self.types[id as usize] = TokenType::Control;
        Some(id)
    }

    fn find_eog_tokens(&mut self, metadata: &Metadata) -> Result<()> {
        let mut eog: Vec<u32> = EOG_TEXTS.iter().filter_map(|text| self.mark_as_control(&[text])).collect();
        eog.extend(self.eos);
        eog.extend(self.id_from_key(metadata, "eot")?);
        eog.extend(self.id_from_key(metadata, "eom")?);
        // To Qwen and Gemma, `</s>` is an HTML tag.
        let is_special = |&id: &u32| self.types[id as usize] == TokenType::Control || self.eos == Some(id);
        if self.id("</s>").filter(is_special).is_some() {
            eog.extend(self.mark_as_control(&["</s>"]));
        }
        for (family, texts) in FAMILY_EOG_TEXTS {
            if self.id(family).is_some() {
                eog.extend(texts.iter().filter_map(|text| self.mark_as_control(&[text])));
            }
        }
        for &(role, is_eog, texts) in FIM_TOKENS {
            let id = self.id_from_key(metadata, role)?.or_else(|| self.mark_as_control(texts));
            if is_eog {
                eog.extend(id);
            }
        }
        eog.sort_unstable();
        eog.dedup();
        self.eog = eog;
        Ok(())
    }

    /// Some families write, in the middle of a reply, what is a control token or an EOG token in other families.
    fn make_reply_markers_visible(&mut self) {
        for text in REPLY_MARKERS {
            self.make_visible(text, TokenType::UserDefined);
        }
        // In gpt-oss, `<|end|>` closes the reasoning, and the answer follows.
        if self.has_any(&["<|call|>", "<|calls|>"]) && self.has_any(&["<|return|>", "<|flush|>"]) {
            self.make_visible("<|end|>", TokenType::UserDefined);
        }
        // In Gemma 4, `</s>` is an HTML tag.
        if self.has_any(&["<|tool_response>"]) {
            self.make_visible("</s>", TokenType::Normal);
        }
    }

    fn has_any(&self, texts: &[&str]) -> bool {
        texts.iter().any(|text| self.id(text).is_some())
    }

    /// If `text` is a token, gives it this type and takes it out of the EOG tokens.
    fn make_visible(&mut self, text: &str, token_type: TokenType) {
        if let Some(id) = self.id(text) {
            self.types[id as usize] = token_type;
            self.eog.retain(|&other| other != id);
        }
    }
}

/// Reads the list of tokens or of merges, and checks its length.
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

/// Reads a list with one number for each of `count` tokens. If the key is absent, every token gets `default`.
pub fn read_per_token<T>(metadata: &Metadata, key: &str, count: usize, default: T) -> Result<Vec<T>>
where
    T: Clone + for<'any> FromValue<'any>,
{
    let mut values = metadata.get::<Vec<T>>(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() < count {
        fail!(Model, "the model's {key} has {} entries for {count} tokens; convert it again", values.len());
    }
    values.truncate(count);
    Ok(values)
}
