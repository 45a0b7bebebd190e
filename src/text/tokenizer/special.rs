//! Finds the tokens that are matched by their text, such as `<|im_start|>`, before any merging.

use std::collections::BTreeMap;

use super::vocabulary::{Kind, Vocabulary};

/// What to make of the text of a control token.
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
    /// Never empty.
    Text(&'a str),
}

/// For each length that a special token has, the bytes with which one of that length starts.
///
/// Where two overlap, the longer wins even if it starts later, as in llama.cpp. So the text is scanned once
/// for each length, of which there are a few dozen however many special tokens there are.
pub struct SpecialFinder(BTreeMap<usize, [bool; 256]>);

impl SpecialFinder {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let mut first_bytes = BTreeMap::new();
        for (id, kind) in (0..).zip(&vocabulary.kinds) {
            if matches!(kind, Kind::Control | Kind::UserDefined)
                && let spelling @ [first, ..] = vocabulary.spellings.get(id)
            {
                first_bytes.entry(spelling.len()).or_insert([false; 256])[usize::from(*first)] = true;
            }
        }
        Self(first_bytes)
    }

    pub fn split<'a>(&self, vocabulary: &Vocabulary, text: &'a str, special: Special) -> Vec<Fragment<'a>> {
        let wanted = |id: &u32| match vocabulary.kinds[*id as usize] {
            Kind::Control => special == Special::Parse,
            kind => kind == Kind::UserDefined,
        };
        let fragment = |text: &'a str| (!text.is_empty()).then_some(Fragment::Text(text));
        let mut fragments = Vec::from_iter(fragment(text));
        for (&length, first_bytes) in self.0.iter().rev() {
            let find = |text: &str| {
                let mut starts = text.bytes().enumerate().filter(|&(_, byte)| first_bytes[usize::from(byte)]);
                starts.find_map(|(start, _)| {
                    let id = vocabulary.spellings.find(text.get(start..start + length)?.as_bytes());
                    Some((start, id.filter(wanted)?))
                })
            };
            for coarse in std::mem::take(&mut fragments) {
                let Fragment::Text(mut rest) = coarse else {
                    fragments.push(coarse);
                    continue;
                };
                while let Some((start, id)) = find(rest) {
                    fragments.extend(fragment(&rest[..start]));
                    fragments.push(Fragment::Token(id));
                    rest = &rest[start + length..];
                }
                fragments.extend(fragment(rest));
            }
        }
        fragments
    }
}
