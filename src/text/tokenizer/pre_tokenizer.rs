//! Pre-tokenizers, which split a text into words. BPE never merges across the boundary of a word.
//!
//! A GGUF file only names its pre-tokenizer, so the patterns are here. They split as those of each model's maker
//! do, which llama.cpp only approximates for some. They are written for a regex engine without look-ahead or
//! backtracking, which takes linear time and cannot fail on any text.

use std::ops::Range;

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use crate::error::{Error, Result, fail};

/// Stands for the usual `\s+(?!\S)|\s+`, which matches a run of whitespace but leaves its last character to a word
/// that follows. [`next_match`] does that look-ahead by hand.
const WHITESPACE: &str = r"\s+";

/// The makers write this with `(?i)`, under which the long s, U+017F, is an `s` too.
const CONTRACTION: &str = r"'(?:[sS\u{17F}tTmMdD]|[rRvV][eE]|[lL][lL])";
/// The single space or punctuation character that may be attached to the front of a word.
const WORD_PREFIX: &str = r"[^\r\n\pL\pN]?";
const NEWLINES: &str = r"\s*[\r\n]+";
const GPT2: &str = r"'(?:[stmd]|re|ve|ll)| ?\pL+| ?\pN+| ?[^\s\pL\pN]+";
/// The characters that can continue the upper-case and the lower-case part of a word. Marks, and the letters of
/// scripts without case, are in both.
const UPPER: &str = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\pM";
const LOWER: &str = r"\p{Ll}\p{Lm}\p{Lo}\pM";
const DEEPSEEK_CJK: &str = r"[\u{800}-\u{9FA5}\u{AC00}-\u{D7FF}]+";
const DEEPSEEK_PUNCTUATION: &str =
    r"\s?[!-/:-~\u{FF01}-\u{FF0F}\u{FF1A}-\u{FF5E}\u{2018}-\u{201F}\u{3000}-\u{3002}]+";
/// Runs of Hangul, of wide punctuation, of Bopomofo, and of Han with kana.
const YOUTU_CJK: &str = concat!(
    r"[\u{AC00}-\u{D7A3}\u{3131}-\u{318E}]+|",
    r"[\u{FF01}\u{2026}\u{201C}\u{201D}\u{2018}\u{2019}\u{2014}\u{FF1A}\u{FF1B}\u{FF0C}\u{3001}-\u{303F}\u{FE30}-\u{FE4F}]+",
    r"|[\u{3105}-\u{312F}]+|[\u{4E00}-\u{9FA5}\u{3040}-\u{309F}\u{30A0}-\u{30FF}]+",
);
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
    /// Only cuts before each match of a pattern.
    CutBefore(&'static str),
    /// Cuts the words of the pass before it that are numbers into groups of three digits, counted from their ends.
    Thousands,
}

/// The pre-tokenizers whose prompts start with BOS, if the file has no `add_bos_token`.
const ADDS_BOS: &[&str] =
    &["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0", "lfm2", "tekken", "tekken-num3", "pixtral"];

/// The others, besides [`ADDS_BOS`], that look a whole word up first. Every tokenizer that runs on `tiktoken` does.
const IGNORES_MERGES: &[&str] =
    &["chatglm-bpe", "glm4", "glm5", "gpt-4o", "llama4", "kimi-k2", "minicpm5", "youtu"];

/// The pre-tokenizers whose makers first normalize the text to NFC. No key of a GGUF file says so.
const NORMALIZES: &[&str] =
    &["qwen2", "qwen35", "deepseek-r1-qwen", "minimax-m2", "command-r", "olmo", "mpt"];

/// What a value of `tokenizer.ggml.pre` implies.
pub struct PreTokenizer {
    passes: Vec<Pass>,
    /// Whether the text is normalized to NFC before it is split.
    pub normalizes: bool,
    /// Whether a word that is in the vocabulary becomes that token at once, without going through the merges.
    pub ignore_merges: bool,
    /// Whether any two symbols that together are a token are merged, the lowest id first, as in `tiktoken`.
    pub merges_by_id: bool,
    /// Whether a prompt starts with BOS, if the file has no `add_bos_token`.
    pub adds_bos: bool,
}

/// The pattern for a word that ends where lower case changes to upper. It has none of the characters in `excluded`,
/// which is empty or a class with `--` before it, and it may end in a contraction if `has_contraction` is set.
fn cased_words(excluded: &str, has_contraction: bool) -> String {
    let upper = format!("[{UPPER}{excluded}]");
    let lower = format!("[{LOWER}{excluded}]");
    let suffix = if has_contraction { format!("(?:{CONTRACTION})?") } else { String::new() };
    format!("{WORD_PREFIX}{upper}*{lower}+{suffix}|{WORD_PREFIX}{upper}+{lower}*{suffix}")
}

/// Most later tokenizers use a variant of GPT-4's pattern. They differ in what a word is, in how many digits stay
/// together, and in which characters besides newlines stay attached after punctuation.
fn gpt4(words: &str, digits: u8, trailing: &str) -> Pass {
    gpt4_with_numbers(words, &format!(r"\pN{{1,{digits}}}"), trailing)
}

fn gpt4_with_numbers(words: &str, numbers: &str, trailing: &str) -> Pass {
    let punctuation = format!(r" ?[^\s\pL\pN]+[\r\n{trailing}]*");
    Pass::PatternOrWhitespace(format!(r"{words}|{numbers}|{punctuation}|{NEWLINES}"))
}

/// The passes of the pre-tokenizer with this name, if it is known.
fn passes(name: &str) -> Option<Vec<Pass>> {
    let pattern = |pattern: &str| Pass::Pattern(pattern.to_owned());
    let gpt2 = || Pass::PatternOrWhitespace(GPT2.to_owned());
    let words = format!(r"{CONTRACTION}|{WORD_PREFIX}\pL+");
    Some(match name {
        "default" => vec![pattern(r"[\pP$+<=>^~|]+"), gpt2(), pattern(r"\pN+"), pattern("[0-9]{3}")],
        "gpt-2" | "granite-docling" | "phi-2" | "olmo" | "mpt" | "gigachat" | "trillion" | "mellum"
        | "roberta-bpe" => {
            vec![gpt2()]
        }
        "refact" | "starcoder" | "smollm" | "command-r" | "minerva-7b" => vec![pattern(r"\pN"), gpt2()],
        "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "midm-2.0" | "lfm2" | "dbrx" | "smaug-bpe"
        | "chatglm-bpe" | "glm4" | "glm5" => vec![gpt4(&words, 3, "")],
        "minicpm5" => vec![pattern(r"\pN{1,3}"), gpt4(&words, 3, "")],
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "hunyuan" | "solar-open" | "grok-2" | "megrez"
        | "kormo" => vec![gpt4(&words, 1, "")],
        "qwen35" => vec![Pass::PatternOrWhitespace(format!(
            r"{CONTRACTION}|{WORD_PREFIX}[\pL\pM]+|\pN| ?[^\s\pL\pM\pN]+[\r\n]*|{NEWLINES}"
        ))],
        "seed-coder" => vec![Pass::PatternOrWhitespace(format!(r"{words}|\pN| ?[^\s\pL\pN]+|{NEWLINES}"))],
        // llama.cpp's converter calls Tekken `pixtral` if its `tokenizer.json` adds no BOS.
        "tekken" | "pixtral" => vec![gpt4(&cased_words("", false), 1, "/")],
        "tekken-num3" => vec![gpt4_with_numbers(&cased_words("", false), r"\pN+", "/"), Pass::Thousands],
        // A run of line breaks goes with the line after it.
        "laguna" => vec![Pass::CutBefore(r"(?:\r?\n)+"), gpt4(&words, 1, "")],
        "gpt-4o" | "llama4" | "minimax-m2" | "kanana2" => vec![gpt4(&cased_words("", true), 3, "/")],
        "kimi-k2" => vec![gpt4(&format!(r"\p{{Han}}+|{}", cased_words(r"--\p{Han}", true)), 3, "")],
        "youtu" => vec![pattern(YOUTU_CJK), gpt4(&cased_words("", true), 1, "/")],
        "viking" => vec![pattern(r" ?[^(\s|.,!?…。，、।۔،)]+"), pattern(r"\pN")],
        "deepseek-coder" => [r"[\r\n]", r"\s?\pL+", r"\s?\pP+", DEEPSEEK_CJK, r"\pN"].map(pattern).into(),
        "deepseek-llm" => [r"[\r\n]", DEEPSEEK_CASED, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, r"\pN+"]
            .map(pattern)
            .into(),
        "deepseek-v3" | "joyai-llm" | "hunyuan-dense" => vec![
            pattern(r"\pN{1,3}"),
            pattern(r"[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+"),
            Pass::PatternOrWhitespace(format!(
                r"[[:punct:]][A-Za-z]+|[^\r\n\pL\pP\pS]?[\pL\pM]+| ?[\pP\pS]+[\r\n]*|{NEWLINES}"
            )),
        ],
        _ => return None,
    })
}

impl PreTokenizer {
    /// The pre-tokenizer that a byte-level BPE vocabulary names.
    pub fn named(name: &str) -> Result<Self> {
        let Some(passes) = passes(name) else {
            fail!(
                Model,
                "the model's pre-tokenizer (tokenizer.ggml.pre) is {name:?}, which preheat does not \
                 implement; docs/text.md lists those that it does"
            );
        };
        let adds_bos = ADDS_BOS.contains(&name);
        let ignore_merges = adds_bos || IGNORES_MERGES.contains(&name);
        // Kimi has no list of merges. The one that llama.cpp's converter works out has only one way to each token.
        let merges_by_id = name == "kimi-k2";
        Ok(Self { passes, normalizes: NORMALIZES.contains(&name), ignore_merges, merges_by_id, adds_bos })
    }

    /// Gemma 4 names no pre-tokenizer. It splits only around runs of newlines.
    pub fn gemma4() -> Self {
        let passes = vec![Pass::Pattern(r"\n+".to_owned())];
        Self { passes, normalizes: false, ignore_merges: false, merges_by_id: false, adds_bos: true }
    }

    pub fn compile(&self) -> Result<Vec<Splitter>> {
        let compile = |pass: &Pass| {
            let splitter = match pass {
                Pass::Pattern(pattern) => Regex::new(pattern).map(Splitter::Matches),
                Pass::PatternOrWhitespace(pattern) => {
                    Regex::new_many(&[pattern.as_str(), WHITESPACE]).map(Splitter::Matches)
                }
                Pass::CutBefore(pattern) => Regex::new(pattern).map(Splitter::Starts),
                Pass::Thousands => Ok(Splitter::Thousands),
            };
            splitter.map_err(|error| Error::Model(format!("cannot build the pre-tokenizer: {error}")))
        };
        self.passes.iter().map(compile).collect()
    }
}

/// A compiled [`Pass`]. No pattern matches empty text.
pub enum Splitter {
    Matches(Regex),
    Starts(Regex),
    Thousands,
}

/// The byte range of the first match in `text`.
fn next_match(regex: &Regex, text: &str) -> Option<Range<usize>> {
    // Most words begin where the last one ended. An anchored search finds those faster, because it need not scan
    // backwards for the start of the match.
    let input = Input::new(text);
    let found = regex.search(&input.clone().anchored(Anchored::Yes)).or_else(|| regex.search(&input))?;
    let mut range = found.range();
    // In a `PatternOrWhitespace`, the second pattern is `WHITESPACE`.
    let is_whitespace = found.pattern().as_usize() == 1;
    let last_character = text.floor_char_boundary(range.end - 1);
    if is_whitespace && range.end < text.len() && last_character > range.start {
        range.end = last_character;
    }
    Some(range)
}

/// Calls `visit` with each word of `text`, in order. Each splitter further splits the words of the one before it.
pub fn split(splitters: &[Splitter], text: &str, visit: &mut impl FnMut(&str)) {
    let Some((splitter, later)) = splitters.split_first() else { return visit(text) };
    let mut start = 0;
    // Passes on the text up to `end`, and returns the offset of the rest.
    let mut cut = |end: usize| {
        if end > start {
            split(later, &text[start..end], visit);
        }
        start = end;
        end
    };
    match splitter {
        Splitter::Matches(regex) => {
            let mut at = 0;
            while at < text.len()
                && let Some(range) = next_match(regex, &text[at..])
            {
                cut(at + range.start);
                at = cut(at + range.end);
            }
        }
        Splitter::Starts(regex) => regex.find_iter(text).for_each(|found| _ = cut(found.start())),
        Splitter::Thousands if text.starts_with(char::is_numeric) => {
            let groups = text.char_indices().skip(text.chars().count() % 3).step_by(3);
            groups.for_each(|(at, _)| _ = cut(at));
        }
        Splitter::Thousands => {}
    }
    cut(text.len());
}
