//! The tokenizer, built from a GGUF file's own vocabulary. Its ids equal those of the model's maker.
//!
//! A text is split at its special tokens, normalized if the maker does that, and split into words by the
//! pre-tokenizer. Each word is converted to the vocabulary's alphabet, its characters are merged, and each symbol that
//! remains is looked up in the vocabulary. The encoders' tokenizers, [`word_piece`] and [`unigram`], cut words instead.

mod alphabet;
mod charsmap;
mod index;
mod long_word;
mod merge;
mod normalizer;
mod pre_tokenizer;
mod special;
#[cfg(test)]
mod tests;
mod unigram;
mod vocabulary;
mod word_piece;

use std::sync::OnceLock;

use alphabet::Alphabet;
use index::StringIndex;
use long_word::{BytePairs, MAX_PIECE_BYTES};
use merge::Merger;
use pre_tokenizer::{PreTokenizer, Splitter};
pub use special::Special;
use special::{Fragment, SpecialTokenFinder};
use unigram::Unigram;
use vocabulary::{TOKENS_KEY, TokenType, Vocabulary, read_list, read_per_token};
use word_piece::WordPiece;

use crate::error::{Result, fail};
use crate::gguf::{Array, Metadata, Strings, Value};
use crate::size::{GIB, MIB, Size};

/// A reranker that is a chat model has its prompt under this key, with `{query}` and `{document}` in it.
pub const RERANK_TEMPLATE_KEY: &str = "tokenizer.chat_template.rerank";
/// The number of tokens at which sentence-transformers cuts the model's texts. It is preheat's own key.
pub const TRUNCATION_KEY: &str = "sentence_transformers.max_seq_length";
const MERGES_KEY: &str = "tokenizer.ggml.merges";

/// The ids of a text can take several times its size.
const MAX_TEXT: Size = Size(GIB);

/// The ids of BOS and EOS in a SentencePiece vocabulary whose file does not name them.
const SENTENCE_PIECE_BOS_AND_EOS: (u32, u32) = (1, 2);

/// What `tokenizer.ggml.model` and `tokenizer.ggml.pre` name.
enum Kind {
    ByteLevel(PreTokenizer),
    Gemma4,
    SentencePiece,
    WordPiece,
    Unigram,
}

impl Kind {
    fn of(metadata: &Metadata) -> Result<Self> {
        Ok(match metadata.require("tokenizer.ggml.model")? {
            "gpt2" => {
                Self::ByteLevel(PreTokenizer::named(pre_tokenizer_name(metadata)?.unwrap_or("default"))?)
            }
            "gemma4" => Self::Gemma4,
            "llama" => Self::SentencePiece,
            "bert" => Self::WordPiece,
            "t5" => Self::Unigram,
            other => fail!(
                Model,
                "the model's tokenizer (tokenizer.ggml.model) is {other:?}, and preheat implements only \
                 \"gpt2\", \"llama\", \"gemma4\", \"bert\" and \"t5\""
            ),
        })
    }
}

/// As in llama.cpp, an empty name counts as none.
fn pre_tokenizer_name(metadata: &Metadata) -> Result<Option<&str>> {
    Ok(metadata.get::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty()))
}

/// Decides which adjacent symbols are merged, and in what order.
enum Algorithm {
    /// Merges the pairs that `merges` lists as `LEFT RIGHT`, in the order of that list, and only within a word.
    /// Without a list, it merges any two symbols that together are an ordinary token, the lowest id first.
    Bpe { merges: Option<StringIndex>, splitters: Vec<Splitter>, normalizes: bool, ignore_merges: bool },
    /// Merges any two symbols that together are a token, the token with the highest score first. `ranks` has each
    /// token's place in that order.
    SentencePiece { ranks: Vec<u32>, add_space_prefix: bool },
}

/// How the text between special tokens becomes ids.
enum Segmenter {
    Merging(Algorithm),
    WordPiece(WordPiece),
    Unigram(Unigram),
}

/// The special tokens around a text that is embedded. A pair of texts is `first A last separator B last`.
#[derive(Clone, Copy)]
pub struct Affixes {
    /// BOS, or BERT's `[CLS]`.
    pub first: Option<u32>,
    /// EOS, or BERT's `[SEP]`.
    pub last: Option<u32>,
    /// XLM-RoBERTa's second EOS.
    pub separator: Option<u32>,
}

/// Turns text into token ids, and ids into bytes.
pub struct Tokenizer {
    vocabulary: Vocabulary,
    special_tokens: SpecialTokenFinder,
    alphabet: Alphabet,
    segmenter: Segmenter,
    affixes: Affixes,
    /// It is made when the first very long word needs it.
    byte_pairs: OnceLock<BytePairs>,
}

impl Tokenizer {
    /// Builds the tokenizer that the `tokenizer.ggml.*` keys describe.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self> {
        let add_bos_token = metadata.get::<bool>("tokenizer.ggml.add_bos_token")?;
        match Kind::of(metadata)? {
            Kind::ByteLevel(pre_tokenizer) => {
                if pre_tokenizer_name(metadata)?.is_none() {
                    tracing::warn!(
                        "the model names no pre-tokenizer, which may harm its answers; convert it again"
                    );
                }
                let algorithm = Algorithm::bpe(metadata, &pre_tokenizer)?;
                let wants_bos = add_bos_token.unwrap_or(pre_tokenizer.adds_bos);
                Self::new(metadata, Alphabet::ByteLevel, algorithm, wants_bos)
            }
            Kind::Gemma4 => {
                let algorithm = Algorithm::bpe(metadata, &PreTokenizer::gemma4())?;
                // Gemma 4 needs BOS, although its first files said that it does not.
                Self::new(metadata, Alphabet::SentencePiece, algorithm, true)
            }
            Kind::SentencePiece => {
                let algorithm = Algorithm::sentence_piece(metadata)?;
                Self::new(metadata, Alphabet::SentencePiece, algorithm, add_bos_token.unwrap_or(true))
            }
            Kind::WordPiece => {
                let mut vocabulary = Vocabulary::read(metadata, Alphabet::SentencePiece, None)?;
                let segmenter = Segmenter::WordPiece(WordPiece::new(metadata, &vocabulary)?);
                // BERT always has these two, whatever the file's switches say. The misspelled key is GGUF's own.
                vocabulary.bos = vocabulary.id("[CLS]").or(vocabulary.bos);
                let last = vocabulary.id_from_key(metadata, "seperator")?.or(vocabulary.id("[SEP]"));
                let affixes = Affixes { first: vocabulary.bos, last, separator: None };
                Ok(Self::from_parts(vocabulary, Alphabet::SentencePiece, segmenter, affixes))
            }
            Kind::Unigram => {
                let vocabulary = Vocabulary::read(metadata, Alphabet::SentencePiece, None)?;
                let segmenter = Segmenter::Unigram(Unigram::new(metadata, &vocabulary)?);
                // Older files of XLM-RoBERTa lack some of the switches, all of which are on for it.
                let affixes = Affixes::read(metadata, &vocabulary, add_bos_token.unwrap_or(true), true)?;
                Ok(Self::from_parts(vocabulary, Alphabet::SentencePiece, segmenter, affixes))
            }
        }
    }

    /// Refuses a tokenizer or a pre-tokenizer that is not implemented, without building anything.
    #[cfg(feature = "hub")]
    pub fn check_names(metadata: &Metadata) -> Result<()> {
        Kind::of(metadata).map(drop)
    }

    fn new(metadata: &Metadata, alphabet: Alphabet, algorithm: Algorithm, wants_bos: bool) -> Result<Self> {
        let default_ids = match algorithm {
            Algorithm::Bpe { .. } => None,
            Algorithm::SentencePiece { .. } => Some(SENTENCE_PIECE_BOS_AND_EOS),
        };
        let vocabulary = Vocabulary::read(metadata, alphabet, default_ids)?;
        let affixes = Affixes::read(metadata, &vocabulary, wants_bos, false)?;
        Ok(Self::from_parts(vocabulary, alphabet, Segmenter::Merging(algorithm), affixes))
    }

    fn from_parts(
        vocabulary: Vocabulary,
        alphabet: Alphabet,
        segmenter: Segmenter,
        affixes: Affixes,
    ) -> Self {
        let special_tokens = SpecialTokenFinder::new(&vocabulary);
        Self { vocabulary, special_tokens, alphabet, segmenter, affixes, byte_pairs: OnceLock::new() }
    }

    /// The ids of `text`, with no BOS added.
    pub fn encode(&self, text: &str, special: Special) -> Result<Vec<u32>> {
        let size = Size(text.len() as u64);
        if size.0 > MAX_TEXT.0 {
            fail!(Input, "the text has {size}, and at most {MAX_TEXT} can be tokenized at once; split it");
        }
        let mut encoder = Encoder::default();
        for fragment in self.special_tokens.split(&self.vocabulary, text, special) {
            let text = match fragment {
                Fragment::Text(text) => text,
                Fragment::Token(id) => {
                    encoder.ids.push(id);
                    continue;
                }
            };
            match &self.segmenter {
                Segmenter::Merging(algorithm @ Algorithm::Bpe { splitters, normalizes, .. }) => {
                    let text = if *normalizes { normalizer::to_nfc(text) } else { text.into() };
                    pre_tokenizer::split(splitters, &text, &mut |word| {
                        encoder.add_word(self, algorithm, word)
                    });
                }
                Segmenter::Merging(algorithm) => encoder.add_word(self, algorithm, text),
                Segmenter::WordPiece(word_piece) => {
                    word_piece.encode(&self.vocabulary, text, &mut encoder.ids)
                }
                Segmenter::Unigram(unigram) => unigram.encode(&self.vocabulary, text, &mut encoder.ids),
            }
        }
        if encoder.dropped_bytes > 0 {
            let count = encoder.dropped_bytes;
            tracing::warn!("left out {count} bytes of the text for which the model has no token");
        }
        Ok(encoder.ids)
    }

    /// The ids of a whole prompt: control tokens are parsed, and a model that wants BOS gets exactly one,
    /// whether or not the text starts with it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode(text, Special::Parse)?;
        if let Some(bos) = self.affixes.first {
            let leading_bos_count = ids.iter().take_while(|&&id| id == bos).count();
            ids.splice(..leading_bos_count, [bos]);
        }
        Ok(ids)
    }

    /// The token for the beginning of a sequence, if there is one.
    pub fn bos(&self) -> Option<u32> {
        self.vocabulary.bos
    }

    /// Whether a sequence must start with [`Self::bos`], which then exists.
    pub fn adds_bos(&self) -> bool {
        self.affixes.first.is_some()
    }

    /// The special tokens that the model expects around a text that it embeds.
    pub fn affixes(&self) -> Affixes {
        self.affixes
    }

    /// The end-of-generation (EOG) tokens, such as EOS and EOT, in ascending order.
    pub fn end_tokens(&self) -> &[u32] {
        &self.vocabulary.eog
    }

    /// The tokens that the file says must never be generated, such as Gemma 4's image and audio markers.
    pub fn suppressed_tokens(&self) -> &[u32] {
        &self.vocabulary.suppressed
    }

    /// The bytes that a token decodes to, which may be only part of a character. They are empty for a control token,
    /// and for an id beyond the vocabulary.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.vocabulary.pieces.get(id as usize).unwrap_or_default()
    }

    /// Like [`Self::piece`], but a control token gives its text, such as `<|im_end|>`.
    pub fn piece_with_special(&self, id: u32) -> &[u8] {
        if self.is_control(id) { self.vocabulary.texts.get(id) } else { self.piece(id) }
    }

    /// Whether this is a control token, such as `<|im_end|>`, which decodes to nothing.
    pub fn is_control(&self, id: u32) -> bool {
        self.vocabulary.types.get(id as usize) == Some(&TokenType::Control)
    }

    /// How many tokens there are. A model may have more logits than this.
    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.vocabulary.types.len()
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
        String::from_utf8_lossy(self.vocabulary.texts.get(id)).into_owned()
    }
}

impl Affixes {
    /// `by_default` says whether EOS and the separator are added if the file does not say.
    fn read(metadata: &Metadata, vocabulary: &Vocabulary, adds_bos: bool, by_default: bool) -> Result<Self> {
        let adds = |role: &str| metadata.get(&format!("tokenizer.ggml.add_{role}_token"));
        let adds_eos = adds("eos")?.unwrap_or(by_default);
        let separator = match adds("sep")?.unwrap_or(by_default) {
            true => vocabulary.id_from_key(metadata, "seperator")?.or(vocabulary.eos),
            false => None,
        };
        Ok(Self {
            first: vocabulary.bos.filter(|_| adds_bos),
            last: vocabulary.eos.filter(|_| adds_eos),
            separator,
        })
    }
}

impl Algorithm {
    fn bpe(metadata: &Metadata, pre_tokenizer: &PreTokenizer) -> Result<Self> {
        let merges = if pre_tokenizer.merges_by_id {
            None
        } else {
            Some(StringIndex::new(read_list(metadata, MERGES_KEY)?))
        };
        Ok(Self::Bpe {
            merges,
            splitters: pre_tokenizer.compile()?,
            normalizes: pre_tokenizer.normalizes,
            ignore_merges: pre_tokenizer.ignore_merges,
        })
    }

    fn sentence_piece(metadata: &Metadata) -> Result<Self> {
        let count = read_list(metadata, TOKENS_KEY)?.len();
        let scores: Vec<f32> = read_per_token(metadata, "tokenizer.ggml.scores", count, 0.0)?;
        let mut descending = scores.clone();
        descending.sort_unstable_by(|a, b| b.total_cmp(a));
        // A token's rank is the number of higher scores. So equal scores get equal ranks, and the leftmost pair wins.
        let ranks = scores.iter().map(|score| descending.partition_point(|other| other > score) as u32);
        let add_space_prefix = metadata.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self::SentencePiece { ranks: ranks.collect(), add_space_prefix })
    }
}

/// The result and the scratch space of one call of [`Tokenizer::encode`].
#[derive(Default)]
struct Encoder {
    ids: Vec<u32>,
    /// How many bytes of the text have no token.
    dropped_bytes: usize,
    /// The current word, in the vocabulary's alphabet.
    word: String,
    /// A pair of symbols, written as in the list of merges.
    merge_key: Vec<u8>,
    merger: Merger,
}

impl Encoder {
    fn add_word(&mut self, tokenizer: &Tokenizer, algorithm: &Algorithm, mut word: &str) {
        let Tokenizer { vocabulary, alphabet, .. } = tokenizer;
        self.word.clear();
        if let Algorithm::SentencePiece { add_space_prefix: true, .. } = algorithm {
            alphabet.encode(" ", &mut self.word);
        }
        while !word.is_empty() {
            let (piece, rest) = word.split_at(word.floor_char_boundary(MAX_PIECE_BYTES));
            alphabet.encode(piece, &mut self.word);
            word = rest;
            while self.word.len() > MAX_PIECE_BYTES {
                let pairs = tokenizer.byte_pairs.get_or_init(|| {
                    BytePairs::new((0..tokenizer.len() as u32).map(|id| vocabulary.texts.get(id)))
                });
                let cut = long_word::find_cut(&self.word, |at| !pairs.may_span(self.word.as_bytes(), at));
                self.merge(tokenizer, algorithm, cut);
                self.word.drain(..cut);
            }
        }

        // Gemma 4 has tokens for runs of newlines that its merges never produce, so those are looked up whole too.
        // No other BPE word starts with `\n`, because the byte-level alphabet writes it as another character.
        if let Algorithm::Bpe { ignore_merges, .. } = algorithm
            && (*ignore_merges || self.word.starts_with('\n'))
            && let Some(id) = vocabulary.texts.find(self.word.as_bytes())
        {
            self.ids.push(id);
            return;
        }
        self.merge(tokenizer, algorithm, self.word.len());
    }

    /// Adds the ids of the current word's first `length` bytes.
    fn merge(&mut self, tokenizer: &Tokenizer, algorithm: &Algorithm, length: usize) {
        let Tokenizer { vocabulary, alphabet, .. } = tokenizer;
        let key = &mut self.merge_key;
        let rank = |bigram: &[u8], left_length: usize| match algorithm {
            Algorithm::Bpe { merges: None, .. } => {
                vocabulary.texts.find(bigram).filter(|&id| vocabulary.types[id as usize] == TokenType::Normal)
            }
            Algorithm::Bpe { merges: Some(merges), .. } => {
                key.clear();
                key.extend_from_slice(&bigram[..left_length]);
                key.push(b' ');
                key.extend_from_slice(&bigram[left_length..]);
                merges.find(key)
            }
            Algorithm::SentencePiece { ranks, .. } => {
                vocabulary.texts.find(bigram).map(|id| ranks[id as usize])
            }
        };
        for symbol in self.merger.merge(&self.word[..length], rank) {
            match (vocabulary.texts.find(symbol), alphabet) {
                (Some(id), _) => self.ids.push(id),
                (None, Alphabet::ByteLevel) => self.dropped_bytes += 1,
                // This is SentencePiece's byte fallback.
                (None, Alphabet::SentencePiece) => {
                    for byte in symbol {
                        match vocabulary.texts.find(format!("<0x{byte:02X}>").as_bytes()) {
                            Some(id) => self.ids.push(id),
                            None => self.dropped_bytes += 1,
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
    /// A token's type and rank, and the temporary lists of types and scores from which those are made.
    const BYTES_PER_TOKEN: usize = 16;

    let is_unigram = matches!(Kind::of(metadata), Ok(Kind::Unigram));
    let list_bytes =
        |list: &Strings| list.iter().map(|string| string.len() + size_of::<usize>()).sum::<usize>();
    let key_bytes = |(key, value): (&str, &Value)| match value {
        // There are three copies of the tokens: in the metadata, in the index, and decoded as pieces. The merges are
        // only in the first two.
        Value::Array(Array::Strings(list)) => match key {
            TOKENS_KEY => {
                3 * list_bytes(list) + StringIndex::table_bytes(list.len()) + BYTES_PER_TOKEN * list.len()
            }
            MERGES_KEY => 2 * list_bytes(list) + StringIndex::table_bytes(list.len()),
            _ => list_bytes(list),
        },
        // Unigram keeps a copy of its scores and of its normalizer.
        Value::Array(Array::Numbers(_, bytes)) => bytes.len() * if is_unigram { 2 } else { 1 },
        Value::String(text) => text.len(),
        Value::Array(Array::Arrays(_)) | Value::Number(_) => 0,
    };
    let bytes: usize = metadata.iter().filter(|(key, _)| key.starts_with("tokenizer.")).map(key_bytes).sum();
    FIXED_BYTES + bytes as u64
}
