//! Splits a text at its special tokens, such as `<|im_start|>`. They are matched as whole strings, before any merging.

use std::collections::BTreeMap;

use super::vocabulary::{TokenType, Vocabulary};

/// Whether the text of a control token becomes that token. It is llama.cpp's `parse_special`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Special {
    /// It becomes that token, as a prompt needs.
    Parse,
    /// It is text like any other.
    AsText,
}

#[derive(Clone, Copy)]
pub enum Fragment<'a> {
    Token(u32),
    /// The text between two special tokens, which is never empty.
    Text(&'a str),
}

/// Where two special tokens overlap in a text, the longer wins even if it starts later, as in llama.cpp. So the text
/// is scanned once for each length that a special token has, longest first. There are only a few dozen such lengths,
/// however many special tokens there are.
pub struct SpecialTokenFinder {
    /// For each of those lengths, which bytes begin a special token of that length.
    first_bytes_by_length: BTreeMap<usize, [bool; 256]>,
}

impl SpecialTokenFinder {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let mut first_bytes_by_length = BTreeMap::new();
        for (id, token_type) in (0..).zip(&vocabulary.types) {
            if matches!(token_type, TokenType::Control | TokenType::UserDefined)
                && let text @ [first, ..] = vocabulary.texts.get(id)
            {
                let first_bytes = first_bytes_by_length.entry(text.len()).or_insert([false; 256]);
                first_bytes[usize::from(*first)] = true;
            }
        }
        Self { first_bytes_by_length }
    }

    pub fn split<'a>(&self, vocabulary: &Vocabulary, text: &'a str, special: Special) -> Vec<Fragment<'a>> {
        let is_matched = |id: &u32| match vocabulary.types[*id as usize] {
            TokenType::Control => special == Special::Parse,
            other => other == TokenType::UserDefined,
        };
        let mut fragments = Vec::new();
        push_text(&mut fragments, text);
        for (&length, first_bytes) in self.first_bytes_by_length.iter().rev() {
            // Gives the offset and the id of the first special token of this length.
            let find = |text: &str| {
                let mut starts = text.bytes().enumerate().filter(|&(_, byte)| first_bytes[usize::from(byte)]);
                starts.find_map(|(start, _)| {
                    let id = vocabulary.texts.find(text.get(start..start + length)?.as_bytes());
                    Some((start, id.filter(is_matched)?))
                })
            };
            for fragment in std::mem::take(&mut fragments) {
                let Fragment::Text(mut rest) = fragment else {
                    fragments.push(fragment);
                    continue;
                };
                while let Some((start, id)) = find(rest) {
                    push_text(&mut fragments, &rest[..start]);
                    fragments.push(Fragment::Token(id));
                    rest = &rest[start + length..];
                }
                push_text(&mut fragments, rest);
            }
        }
        fragments
    }
}

fn push_text<'a>(fragments: &mut Vec<Fragment<'a>>, text: &'a str) {
    if !text.is_empty() {
        fragments.push(Fragment::Text(text));
    }
}
