//! Cuts a very long word into pieces, since merging takes about 40 bytes of memory for each byte of a word. To
//! SentencePiece, a whole text is one word.

/// The most bytes that are merged at once.
pub const MAX_PIECE_BYTES: usize = 64 << 10;

/// Where to end the first piece of `text`, which is longer than [`MAX_PIECE_BYTES`]. That is the last offset in the
/// piece's second half at which a cut `is_harmless`, or else the last that the limit allows.
pub fn find_cut(text: &str, is_harmless: impl Fn(usize) -> bool) -> usize {
    let limit = text.floor_char_boundary(MAX_PIECE_BYTES);
    (limit / 2..=limit).rfind(|&at| text.is_char_boundary(at) && is_harmless(at)).unwrap_or(limit)
}

/// Which bytes stand side by side in some token. No merge crosses any other pair, so a cut there changes no id.
pub struct BytePairs(Vec<[bool; 256]>);

impl BytePairs {
    pub fn new<'a>(tokens: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut pairs = vec![[false; 256]; 256];
        for pair in tokens.flat_map(|token| token.windows(2)) {
            pairs[usize::from(pair[0])][usize::from(pair[1])] = true;
        }
        Self(pairs)
    }

    /// Whether a token could span the offset `at` of `word`.
    pub fn may_span(&self, word: &[u8], at: usize) -> bool {
        self.0[usize::from(word[at - 1])][usize::from(word[at])]
    }
}
