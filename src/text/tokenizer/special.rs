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

    /// The fragments of `text`, in order. The memory that this takes does not grow with their number.
    pub fn split<'a>(
        &'a self,
        vocabulary: &'a Vocabulary,
        text: &'a str,
        special: Special,
    ) -> impl Iterator<Item = Fragment<'a>> {
        let is_matched = move |id: &u32| match vocabulary.types[*id as usize] {
            TokenType::Control => special == Special::Parse,
            other => other == TokenType::UserDefined,
        };
        // Gives the offset, the length and the id of the first of the longest special tokens up to `max_length`.
        let find = move |text: &str, max_length: usize| {
            let lengths = self.first_bytes_by_length.range(..=max_length.min(text.len()));
            lengths.rev().find_map(|(&length, first_bytes)| {
                let mut starts = text.bytes().enumerate().filter(|&(_, byte)| first_bytes[usize::from(byte)]);
                starts.find_map(|(start, _)| {
                    let id = vocabulary.texts.find(text.get(start..start + length)?.as_bytes());
                    Some((start, length, id.filter(is_matched)?))
                })
            })
        };
        // What is still to come, with the next last. Each text has the length of the longest token that it may hold.
        let mut pending = vec![(Fragment::Text(text), usize::MAX)];
        std::iter::from_fn(move || {
            loop {
                let (fragment, max_length) = pending.pop()?;
                let Fragment::Text(text) = fragment else { return Some(fragment) };
                match find(text, max_length) {
                    Some((start, length, id)) => pending.extend([
                        (Fragment::Text(&text[start + length..]), length),
                        (Fragment::Token(id), 0),
                        (Fragment::Text(&text[..start]), length - 1),
                    ]),
                    None if text.is_empty() => {}
                    None => return Some(fragment),
                }
            }
        })
    }
}
