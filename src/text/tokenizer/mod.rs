//! The tokenizer, built from a GGUF file's own vocabulary. Its ids equal llama.cpp's.
//!
//! Text is cut at special tokens, then into words. A word is spelled in the vocabulary's alphabet, its
//! characters are merged, and each symbol that remains is looked up.

mod alphabet;
mod index;
mod merge;
mod special;
#[cfg(test)]
mod tests;
mod vocabulary;
mod words;

use alphabet::Alphabet;
use index::Index;
use merge::Merger;
pub use special::Special;
use special::{Fragment, SpecialFinder};
use vocabulary::{Kind, TOKENS_KEY, Vocabulary, read_list, read_per_token};
use words::{Cutter, Family};

use crate::error::{Result, fail};
use crate::gguf::{Array, Metadata, Strings, Value};
use crate::size::{GIB, MIB, Size};

const MERGES_KEY: &str = "tokenizer.ggml.merges";

/// Spelling at most triples a text, and offsets into it are 32 bits wide.
const MAX_TEXT: Size = Size(GIB);

/// Which neighbours are merged, and in what order.
enum Rules {
    /// Those in a list of `LEFT RIGHT` lines, in its order, and only within a word.
    Bpe { merges: Index, cutters: Vec<Cutter>, whole_words: bool },
    /// Any two that spell a token, the one with the highest score first.
    SentencePiece { ranks: Vec<u32>, space_prefix: bool },
}

/// Turns text into token ids, and ids into bytes.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    specials: SpecialFinder,
    alphabet: Alphabet,
    rules: Rules,
    adds_bos: bool,
}

impl Tokenizer {
    /// Builds the tokenizer that the `tokenizer.ggml.*` keys describe.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let says_bos = metadata.get::<bool>("tokenizer.ggml.add_bos_token")?;
        let (alphabet, rules, usual_ids, adds_bos) = match metadata.require("tokenizer.ggml.model")? {
            "gpt2" => {
                let name = metadata.get("tokenizer.ggml.pre")?.unwrap_or_else(|| {
                    tracing::warn!(
                        "the model names no pre-tokenizer, which may harm its answers; convert it again"
                    );
                    "default"
                });
                let family = Family::named(name)?;
                (Alphabet::Bytes, Rules::bpe(metadata, &family)?, None, says_bos.unwrap_or(family.adds_bos))
            }
            // Gemma 4 needs BOS, although its first files said that it does not.
            "gemma4" => (Alphabet::Characters, Rules::bpe(metadata, &Family::gemma4())?, None, true),
            "llama" => (
                Alphabet::Characters,
                Rules::sentence_piece(metadata)?,
                Some((1, 2)),
                says_bos.unwrap_or(true),
            ),
            other => fail!(
                Model,
                "the model's tokenizer (tokenizer.ggml.model) is {other:?}, and preheat implements only \
                 \"gpt2\", \"llama\" and \"gemma4\""
            ),
        };
        let vocabulary = Vocabulary::read(metadata, alphabet, usual_ids)?;
        let adds_bos = adds_bos && vocabulary.bos.is_some();
        Ok(Self { specials: SpecialFinder::new(&vocabulary), vocabulary, alphabet, rules, adds_bos })
    }

    /// The ids of `text`, with no BOS added.
    pub fn encode(&self, text: &str, special: Special) -> Result<Vec<u32>> {
        let size = Size(text.len() as u64);
        if size.0 > MAX_TEXT.0 {
            fail!(Input, "the text has {size}, and at most {MAX_TEXT} can be tokenized at once; split it");
        }
        let mut encoder = Encoder::default();
        for fragment in self.specials.split(&self.vocabulary, text, special) {
            match (fragment, &self.rules) {
                (Fragment::Token(id), _) => encoder.ids.push(id),
                (Fragment::Text(text), Rules::Bpe { cutters, .. }) => {
                    words::cut(cutters, text, &mut |word| encoder.add_word(self, word));
                }
                (Fragment::Text(text), Rules::SentencePiece { .. }) => encoder.add_word(self, text),
            }
        }
        if encoder.lost_bytes > 0 {
            let count = encoder.lost_bytes;
            tracing::warn!("left out {count} bytes of the text for which the model has no token");
        }
        Ok(encoder.ids)
    }

    /// The ids of a whole prompt: control tokens are parsed, and a model that wants BOS gets exactly one,
    /// whether or not the text starts with it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, Special::Parse)?;
        if let Some(bos) = self.bos().filter(|_| self.adds_bos) {
            let written = ids.iter().take_while(|&&id| id == bos).count();
            ids.splice(..written, [bos]);
        }
        Ok(ids)
    }

    /// The token for the beginning of a sequence, if there is one.
    pub fn bos(&self) -> Option<u32> {
        self.vocabulary.bos
    }

    /// Whether a sequence must start with [`Self::bos`], which then exists.
    pub fn adds_bos(&self) -> bool {
        self.adds_bos
    }

    /// The tokens at which generation stops, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocabulary.ends
    }

    /// The tokens that the file says must never be generated, such as Gemma 4's marks for images and sound.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.vocabulary.suppressed
    }

    /// The bytes to show for a token, which may be part of a character. Empty for a control token, and for
    /// an id beyond the vocabulary.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.vocabulary.pieces.get(id as usize).unwrap_or_default()
    }

    // TRANSITIONAL
    pub fn spelling(&self, id: u32) -> &[u8] {
        self.piece_with_special(id)
    }

    /// Like [`Self::piece`], but a control token gives its text, such as `<|im_end|>`.
    pub fn piece_with_special(&self, id: u32) -> &[u8] {
        if self.is_control(id) { self.vocabulary.spellings.get(id) } else { self.piece(id) }
    }

    /// Whether a token is a mark that is never shown.
    pub fn is_control(&self, id: u32) -> bool {
        self.vocabulary.kinds.get(id as usize) == Some(&Kind::Control)
    }

    /// How many tokens there are. A model may have more logits than this.
    pub fn len(&self) -> usize {
        self.vocabulary.kinds.len()
    }

    /// The text of the BOS token, for a template to write. It is empty if there is no such token.
    pub(super) fn bos_text(&self) -> String {
        self.text_or_empty(self.vocabulary.bos)
    }

    /// The text of the EOS token, for a template to write. It is empty if there is no such token.
    pub(super) fn eos_text(&self) -> String {
        self.text_or_empty(self.vocabulary.eos)
    }

    fn text_or_empty(&self, id: Option<u32>) -> String {
        let Some(id) = id else { return String::new() };
        String::from_utf8_lossy(self.vocabulary.spellings.get(id)).into_owned()
    }
}

impl Rules {
    fn bpe(metadata: &Metadata, family: &Family) -> Result<Self> {
        let merges = Index::new(read_list(metadata, MERGES_KEY)?);
        Ok(Self::Bpe { merges, cutters: family.compile()?, whole_words: family.whole_words })
    }

    fn sentence_piece(metadata: &Metadata) -> Result<Self> {
        let count = read_list(metadata, TOKENS_KEY)?.len();
        let scores: Vec<f32> = read_per_token(metadata, "tokenizer.ggml.scores", count, 0.0)?;
        let mut descending = scores.clone();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        // A rank counts the better scores, so equal scores tie and the leftmost pair wins.
        let ranks = scores.iter().map(|score| descending.partition_point(|other| other > score) as u32);
        let space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self::SentencePiece { ranks: ranks.collect(), space_prefix })
    }
}

/// The result and the scratch space of one call of [`Tokenizer::encode`].
#[derive(Default)]
struct Encoder {
    ids: Vec<u32>,
    lost_bytes: usize,
    spelling: String,
    merge_line: Vec<u8>,
    merger: Merger,
}

impl Encoder {
    fn add_word(&mut self, tokenizer: &Tokenizer, word: &str) {
        let Tokenizer { vocabulary: Vocabulary { spellings, .. }, alphabet, rules, .. } = tokenizer;
        self.spelling.clear();
        if let Rules::SentencePiece { space_prefix: true, .. } = rules {
            alphabet.spell(" ", &mut self.spelling);
        }
        alphabet.spell(word, &mut self.spelling);

        // Gemma's runs of line ends are tokens that its merges do not reach. Other BPE spells them otherwise.
        if let Rules::Bpe { whole_words, .. } = rules
            && (*whole_words || self.spelling.starts_with('\n'))
            && let Some(id) = spellings.find(self.spelling.as_bytes())
        {
            return self.ids.push(id);
        }

        let line = &mut self.merge_line;
        let rank = |pair: &[u8], middle: usize| match rules {
            Rules::Bpe { merges, .. } => {
                line.clear();
                [&pair[..middle], b" ", &pair[middle..]].iter().for_each(|part| line.extend_from_slice(part));
                merges.find(line)
            }
            Rules::SentencePiece { ranks, .. } => spellings.find(pair).map(|id| ranks[id as usize]),
        };
        for symbol in self.merger.merge(&self.spelling, rank) {
            match (spellings.find(symbol), alphabet) {
                (Some(id), _) => self.ids.push(id),
                (None, Alphabet::Bytes) => self.lost_bytes += 1,
                (None, Alphabet::Characters) => {
                    for byte in symbol {
                        match spellings.find(format!("<0x{byte:02X}>").as_bytes()) {
                            Some(id) => self.ids.push(id),
                            None => self.lost_bytes += 1,
                        }
                    }
                }
            }
        }
    }
}

/// An upper estimate of the resident memory that the `tokenizer.*` keys and a [`Tokenizer`] built from them
/// take at their peak. The scratch space for a text, which grows with it, is not included.
pub fn memory_bytes(metadata: &Metadata) -> u64 {
    /// The compiled patterns, their caches, and the code and Unicode tables that are paged in for them.
    const FIXED_BYTES: u64 = 5 * MIB;
    /// A token's kind and rank, and the numbers from which those are made.
    const BYTES_PER_TOKEN: usize = 16;

    let list_bytes =
        |list: &Strings| list.iter().map(|string| string.len() + size_of::<usize>()).sum::<usize>();
    let key_bytes = |(key, value): (&str, &Value)| match value {
        // The tokens are held as the metadata, the index and the pieces; the merges as the first two.
        Value::Array(Array::Strings(list)) => match key {
            TOKENS_KEY => {
                3 * list_bytes(list) + Index::table_bytes(list.len()) + BYTES_PER_TOKEN * list.len()
            }
            MERGES_KEY => 2 * list_bytes(list) + Index::table_bytes(list.len()),
            _ => list_bytes(list),
        },
        Value::Array(Array::Numbers(_, bytes)) => bytes.len(),
        Value::String(text) => text.len(),
        Value::Array(Array::Arrays(_)) | Value::Number(_) => 0,
    };
    let bytes: usize = metadata.iter().filter(|(key, _)| key.starts_with("tokenizer.")).map(key_bytes).sum();
    FIXED_BYTES + bytes as u64
}
