//! Incremental UTF-8 decoding. Generated text needs it, because a token may end in the middle of a character.

/// Decodes UTF-8 piece by piece. However the bytes are split, the outputs joined together equal
/// [`String::from_utf8_lossy`] of the whole.
#[derive(Clone, Debug, Default)]
pub struct Utf8Stream {
    /// The start of a character that later bytes may complete.
    pending: Vec<u8>,
}

impl Utf8Stream {
    /// Takes more bytes, and returns the text that no later byte can change.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let invalid_tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        // An error without a length means that the input ended early, so more bytes could still make it valid.
        let is_incomplete = str::from_utf8(invalid_tail).is_err_and(|error| error.error_len().is_none());
        let held_back = if is_incomplete { invalid_tail.len() } else { 0 };
        let ready = self.pending.len() - held_back;
        let text = String::from_utf8_lossy(&self.pending[..ready]).into_owned();
        self.pending.drain(..ready);
        text
    }

    /// Ends the stream. A character that was cut short becomes U+FFFD.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn holds_back_only_an_unfinished_character() {
        let mut stream = Utf8Stream::default();
        assert_eq!(stream.push(b"a\xF0\x9F"), "a");
        assert_eq!(stream.push(b"\xA6"), "");
        assert_eq!(stream.push(b"\x80"), "🦀");
        assert_eq!(stream.push(b"\x80"), "\u{FFFD}");
        assert_eq!(stream.push(b"\xE2\x82"), "");
        assert_eq!(stream.finish(), "\u{FFFD}");
    }

    /// The bytes at the edges of UTF-8's ranges.
    const EDGES: &[u8] = b"a\x80\x8F\x90\x9F\xA0\xBF\xC0\xC2\xE0\xE2\xED\xF0\xF4\xF5";

    proptest! {
        #[test]
        fn any_split_gives_the_text_of_the_whole(pieces in vec(vec(prop::sample::select(EDGES), 0..5), 0..40)) {
            let mut stream = Utf8Stream::default();
            let streamed: String = pieces.iter().map(|piece| stream.push(piece)).collect();
            let whole = pieces.concat();
            prop_assert_eq!(streamed + &stream.finish(), String::from_utf8_lossy(&whole));
        }
    }
}
