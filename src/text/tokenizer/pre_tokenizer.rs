//! Pre-tokenizers, which split a text into words. BPE never merges across the boundary of a word.
//!
//! A GGUF file only names its pre-tokenizer, so the patterns are here. They split as llama.cpp's do, but are written
//! for a regex engine without look-ahead or backtracking, which takes linear time and cannot fail on any text.

use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::error::{Error, Result, fail};

/// Stands for the usual `\s+(?!\S)|\s+`, which matches a run of whitespace but leaves its last character to a word
/// that follows. [`Splitter::next_match`] does that look-ahead by hand.
const WHITESPACE: &str = r"\s+";

const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";
/// The single space or punctuation character that may be attached to the front of a word.
const WORD_PREFIX: &str = r"[^\r\n\pL\pN]?";
const NEWLINES: &str = r"\s*[\r\n]+";
const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?\pL+| ?\pN+| ?[^\s\pL\pN]+";
/// The Han characters, which Kimi's tokenizer keeps apart from other letters.
const KIMI_HAN: &str = concat!(
    r"[\u{3400}-\u{4DBF}\u{4E00}-\u{9FFF}\u{F900}-\u{FAFF}",
    r"\u{20000}-\u{2A6DF}\u{2A700}-\u{2EBEF}\u{2F800}-\u{2FA1F}]",
);
const DEEPSEEK_CJK: &str = r"[\u{800}-\u{9FA5}\u{AC00}-\u{D7FF}--\s]+";
/// A word of letters that have upper and lower case, which DeepSeek's first tokenizer lists range by range.
const DEEPSEEK_CASED: &str = concat!(
    r"\s?[A-Za-z\u{B5}\u{C0}-\u{D6}\u{D8}-\u{F6}\u{F8}-\u{1BA}\u{1BC}-\u{1BF}\u{1C4}-\u{293}",
    r"\u{295}-\u{2AF}\u{370}-\u{373}\u{376}\u{377}\u{37B}-\u{37D}\u{37F}\u{386}\u{388}-\u{38A}\u{38C}",
    r"\u{38E}-\u{3A1}\u{3A3}-\u{3F5}\u{3F7}-\u{481}\u{48A}-\u{52F}\u{531}-\u{556}\u{10A0}-\u{10C5}",
    r"\u{13A0}-\u{13F5}\u{13F8}-\u{13FD}\u{1C90}-\u{1CBA}\u{1CBD}-\u{1CBF}\u{1D00}-\u{1D2B}",
    r"\u{1D6B}-\u{1D77}\u{1D79}-\u{1D9A}\u{1E00}-\u{1F15}\u{1F18}-\u{1F1D}\u{1F20}-\u{1F45}",
    r"\u{1F48}-\u{1F4D}\u{1F50}-\u{1F57}\u{1F59}\u{1F5B}\u{1F5D}\u{1F5F}-\u{1F7D}\u{1F80}-\u{1FB4}",
    r"\u{1FB6}-\u{1FBC}\u{1FBE}\u{1FC2}-\u{1FC4}\u{1FC6}-\u{1FCC}\u{1FD0}-\u{1FD3}\u{1FD6}-\u{1FDB}",
    r"\u{1FE0}-\u{1FEC}\u{1FF2}-\u{1FF4}\u{1FF6}-\u{1FFC}\u{2102}\u{2107}\u{210A}-\u{2113}\u{2115}",
    r"\u{2119}-\u{211D}\u{2124}\u{2126}\u{2128}\u{212A}-\u{212D}\u{212F}-\u{2134}\u{2139}\u{213C}-\u{213F}",
    r"\u{2145}-\u{2149}\u{214E}\u{2183}\u{2184}\u{2C00}-\u{2C7B}\u{2C7E}-\u{2CE4}\u{2CEB}-\u{2CEE}\u{2CF2}",
    r"\u{2CF3}\u{A640}-\u{A66D}\u{A680}-\u{A69B}\u{A722}-\u{A76F}\u{A771}-\u{A787}\u{A78B}-\u{A78E}",
    r"\u{AB70}-\u{ABBF}\u{FB00}-\u{FB06}\u{FB13}-\u{FB17}\u{FF21}-\u{FF3A}\u{FF41}-\u{FF5A}",
    r"\u{10400}-\u{1044F}\u{104B0}-\u{104D3}\u{104D8}-\u{104FB}\u{10C80}-\u{10CB2}\u{10CC0}-\u{10CF2}",
    r"\u{118A0}-\u{118DF}\u{1E900}-\u{1E943}]+",
);

/// One pass over the text. Its matches become words, and so does the text between them.
enum Pass {
    /// Matches a pattern.
    Pattern(String),
    /// Matches a pattern, or else [`WHITESPACE`].
    PatternOrWhitespace(String),
}

/// What a value of `tokenizer.ggml.pre` implies.
pub struct PreTokenizer {
    passes: Vec<Pass>,
    /// Whether a word that is in the vocabulary becomes that token at once, without going through the merges.
    pub ignore_merges: bool,
    /// Whether a prompt starts with BOS, if the file has no `add_bos_token`.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// The pre-tokenizer that a byte-level BPE vocabulary names.
    pub fn named(name: &str) -> Result<Self> {
        let pattern = |pattern: &str| Pass::Pattern(pattern.to_owned());
        let gpt2 = || Pass::PatternOrWhitespace(GPT2.to_owned());
        // Most later tokenizers use a variant of GPT-4's pattern. They differ in what a word is, in how many digits
        // stay together, and in which characters besides newlines stay attached after punctuation.
        let gpt4 = |words: &str, digits: u8, trailing: &str| {
            let punctuation = format!(r" ?[^\s\pL\pN]+[\r\n{trailing}]*");
            vec![Pass::PatternOrWhitespace(format!(r"{words}|\pN{{1,{digits}}}|{punctuation}|{NEWLINES}"))]
        };
        let words = format!(r"{CONTRACTION}|{WORD_PREFIX}\pL+");
        // These words end where lower case changes to upper. llama.cpp knows the case of ASCII letters only, and
        // counts every other letter as both.
        let cased_words = |suffix: &str| {
            let upper = r"[\pL--a-z]";
            let lower = r"[\pL--A-Z]";
            format!("{WORD_PREFIX}{upper}*{lower}+{suffix}|{WORD_PREFIX}{upper}+{lower}*{suffix}")
        };
        let passes = match name {
            "default" => vec![pattern(r"[\pP$+<=>^~|]+"), gpt2(), pattern(r"\pN+"), pattern("[0-9]{3}")],
            "gpt-2" | "granite-docling" | "phi-2" | "olmo" | "mpt" | "gigachat" => vec![gpt2()],
            "refact" | "starcoder" | "smollm" | "command-r" => vec![pattern(r"\pN"), gpt2()],
            "llama-bpe" | "llama3" | "llama-v3" | "pixtral" | "dbrx" | "smaug-bpe" | "chatglm-bpe"
            | "glm4" | "glm5" => gpt4(&words, 3, ""),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "hunyuan" | "solar-open" | "grok-2" | "megrez" => {
                gpt4(&words, 1, "")
            }
            "qwen35" => vec![Pass::PatternOrWhitespace(format!(
                r"{CONTRACTION}|{WORD_PREFIX}[\pL\pM]+|\pN| ?[^\s\pL\pM\pN]+[\r\n]*|{NEWLINES}"
            ))],
            "tekken" => gpt4(&cased_words(""), 1, "/"),
            "gpt-4o" | "llama4" | "minimax-m2" => gpt4(&cased_words(&format!("(?:{CONTRACTION})?")), 3, "/"),
            "kimi-k2" => {
                gpt4(&format!(r"{KIMI_HAN}+|{WORD_PREFIX}[\pL--{KIMI_HAN}]+(?:{CONTRACTION})?"), 3, "")
            }
            "deepseek-coder" => [r"[\r\n]", r"\s?\pL+", r"\s?\pP+", DEEPSEEK_CJK, r"\pN"].map(pattern).into(),
            "deepseek-llm" => {
                let punctuation =
                    r"\s?[!-/:-~\u{FF01}-\u{FF0F}\u{FF1A}-\u{FF5E}\u{2018}-\u{201F}\u{3001}\u{3002}]+";
                [r"[\r\n]", DEEPSEEK_CASED, punctuation, r"\s+$", DEEPSEEK_CJK, r"\pN+"].map(pattern).into()
            }
            "deepseek-v3" | "joyai-llm" | "hunyuan-dense" => vec![
                pattern(r"\pN{1,3}"),
                pattern(r"[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+"),
                Pass::PatternOrWhitespace(format!(
                    r"[[:punct:]][A-Za-z]+|[^\r\n\pL\pP\pS]?[\pL\pM]+| ?[\pP\pS]+[\r\n]*|{NEWLINES}"
                )),
            ],
            _ => fail!(
                Model,
                "the model's pre-tokenizer (tokenizer.ggml.pre) is {name:?}, which preheat does not \
                 implement; docs/text.md lists those that it does"
            ),
        };
        let adds_bos = matches!(name, "llama-bpe" | "llama3" | "llama-v3" | "pixtral" | "tekken");
        let ignore_merges = adds_bos || matches!(name, "glm4" | "glm5");
        Ok(Self { passes, ignore_merges, adds_bos })
    }

    /// Gemma 4 names no pre-tokenizer. It splits only around runs of newlines.
    pub fn gemma4() -> Self {
        Self { passes: vec![Pass::Pattern(r"\n+".to_owned())], ignore_merges: false, adds_bos: true }
    }

    pub fn compile(&self) -> Result<Vec<Splitter>> {
        let compile = |pass: &Pass| {
            let regex = match pass {
                Pass::Pattern(pattern) => Regex::new(pattern),
                Pass::PatternOrWhitespace(pattern) => Regex::new_many(&[pattern.as_str(), WHITESPACE]),
            };
            regex
                .map(Splitter)
                .map_err(|error| Error::Model(format!("cannot build the pre-tokenizer: {error}")))
        };
        self.passes.iter().map(compile).collect()
    }
}

/// A compiled [`Pass`]. No pattern matches empty text.
pub struct Splitter(Regex);

impl Splitter {
    /// The byte range of the first match in `text`.
    fn next_match(&self, text: &str) -> Option<Range<usize>> {
        // Most words begin where the last one ended. An anchored search finds those faster, because it need not scan
        // backwards for the start of the match.
        let input = Input::new(text);
        let found =
            self.0.search(&input.clone().anchored(Anchored::Yes)).or_else(|| self.0.search(&input))?;
        let mut range = found.range();
        // In a `PatternOrWhitespace`, the second pattern is `WHITESPACE`.
        let is_whitespace = found.pattern().as_usize() == 1;
        let last_character = text.floor_char_boundary(range.end - 1);
        if is_whitespace && range.end < text.len() && last_character > range.start {
            range.end = last_character;
        }
        Some(range)
    }
}

/// Calls `visit` with each word of `text`, in order. Each splitter further splits the words of the one before it.
pub fn split(splitters: &[Splitter], mut text: &str, visit: &mut impl FnMut(&str)) {
    let Some((splitter, later)) = splitters.split_first() else { return visit(text) };
    while !text.is_empty() {
        let Range { start, end } = splitter.next_match(text).unwrap_or(0..text.len());
        if start > 0 {
            split(later, &text[..start], visit);
        }
        split(later, &text[start..end], visit);
        text = &text[end..];
    }
}
