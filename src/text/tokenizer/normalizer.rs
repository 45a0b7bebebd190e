//! Normalizes a text to NFC, Unicode's composed form, as some makers' tokenizers do.

use std::borrow::Cow;

use unicode_normalization::char::canonical_combining_class;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::long_word::{MAX_PIECE_BYTES, find_cut};

/// The text in NFC. Most text is in that form already, and is not copied.
pub fn to_nfc(mut text: &str) -> Cow<'_, str> {
    if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes {
        return Cow::Borrowed(text);
    }
    // The library keeps a whole run of marks in memory, so it is given the text in pieces.
    let mut normalized = String::with_capacity(text.len());
    while text.len() > MAX_PIECE_BYTES {
        let (piece, rest) = text.split_at(find_cut(text, |at| text[at..].starts_with(stands_alone)));
        normalized.extend(piece.nfc());
        text = rest;
    }
    normalized.extend(text.nfc());
    Cow::Owned(normalized)
}

/// Whether a character can neither join nor change places with the one before it.
fn stands_alone(character: char) -> bool {
    canonical_combining_class(character) == 0 && is_nfc_quick([character].into_iter()) == IsNormalized::Yes
}
