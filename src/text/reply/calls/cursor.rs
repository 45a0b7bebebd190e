//! Looks for markers and words in a reply that may still be incomplete.
//!
//! Invariant: any result other than [`ParseError::Incomplete`] is final. More text would not change it.

/// The limit on the length of a tool's name, an argument's key, a call's id, a number or a channel header.
pub const MAX_WORD_BYTES: usize = 256;

pub enum ParseError {
    /// The text ends before it can be decided, and more may come.
    Incomplete,
    /// The text does not have the expected syntax, whatever follows.
    Mismatch,
}

pub type Parsed<T> = Result<T, ParseError>;

/// What comes after the text so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// More text may come.
    Open,
    /// The model has ended its turn.
    Done,
    /// The reply was cut short, so the model may have meant to write more.
    Cut,
}

/// A position in the part of a reply that is being parsed.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a str,
    /// The offset of the next byte to parse.
    pub at: usize,
    pub ending: Ending,
}

impl<'a> Cursor<'a> {
    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn move_to(&mut self, rest: &str) {
        self.at = self.text.len() - rest.len();
    }

    /// The error for having reached the end of the text too early.
    pub fn end_of_input(&self) -> ParseError {
        if self.ending == Ending::Open { ParseError::Incomplete } else { ParseError::Mismatch }
    }

    /// The text after `marker`. Any whitespace is accepted before the marker, between its tags, and wherever it has
    /// whitespace itself.
    fn after(&self, marker: &str) -> Parsed<&'a str> {
        let mut rest = self.rest();
        for word in marker.split_whitespace().flat_map(|word| word.split_inclusive('>')) {
            rest = rest.trim_start();
            rest = match rest.strip_prefix(word) {
                Some(after) => after,
                None if word.starts_with(rest) => return Err(ParseError::Incomplete),
                None => return Err(ParseError::Mismatch),
            };
        }
        Ok(rest)
    }

    /// Moves past `marker` if it comes next, and says whether it did.
    pub fn eat(&mut self, marker: &str) -> Parsed<bool> {
        match self.after(marker) {
            Ok(rest) => {
                self.move_to(rest);
                Ok(true)
            }
            Err(ParseError::Incomplete) if self.ending == Ending::Open => Err(ParseError::Incomplete),
            Err(_) => Ok(false),
        }
    }

    /// Moves past the first of `markers` that comes next, and says whether one did.
    pub fn eat_any<'m>(&mut self, markers: impl IntoIterator<Item = &'m str>) -> Parsed<bool> {
        for marker in markers {
            if self.eat(marker)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether `marker` comes next.
    pub fn sees(mut self, marker: &str) -> Parsed<bool> {
        self.eat(marker)
    }

    pub fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.eat(marker)? { Ok(()) } else { Err(ParseError::Mismatch) }
    }

    /// Like [`Self::eat`], but a reply that ends before the marker is complete counts as having it.
    pub fn eat_closing(&mut self, marker: &str) -> Parsed<bool> {
        if self.ending != Ending::Open && matches!(self.after(marker), Err(ParseError::Incomplete)) {
            self.at = self.text.len();
            return Ok(true);
        }
        self.eat(marker)
    }

    /// The next character that is not whitespace, or `None` if the reply ends before one.
    pub fn next_char(&self) -> Parsed<Option<char>> {
        match self.rest().trim_start().chars().next() {
            None if self.ending == Ending::Open => Err(ParseError::Incomplete),
            next => Ok(next),
        }
    }

    pub fn skip_whitespace(&mut self) {
        self.move_to(self.rest().trim_start());
    }

    /// Skips whitespace, and takes the text before the first character for which `is_end` holds. That text must have
    /// from 1 to [`MAX_WORD_BYTES`] bytes.
    pub fn word(&mut self, is_end: impl Fn(char) -> bool) -> Parsed<&'a str> {
        let rest = self.rest().trim_start();
        match rest.char_indices().find(|&(at, next)| is_end(next) || at > MAX_WORD_BYTES) {
            None => Err(self.end_of_input()),
            Some((length @ 1..=MAX_WORD_BYTES, _)) => {
                self.move_to(&rest[length..]);
                Ok(&rest[..length])
            }
            Some(_) => Err(ParseError::Mismatch),
        }
    }

    /// Takes as much text as is certain to come before the next `marker`. If that reaches the marker, the cursor
    /// moves past it, and the flag is true.
    pub fn toward(&mut self, marker: &str) -> Parsed<(&'a str, bool)> {
        if let Some((text, rest)) = self.rest().split_once(marker) {
            self.move_to(rest);
            return Ok((text, true));
        }
        let text =
            if self.ending == Ending::Open { before_partial(self.rest(), marker) } else { self.rest() };
        if text.is_empty() {
            return Err(self.end_of_input());
        }
        self.at += text.len();
        Ok((text, false))
    }
}

/// `text` without an end that may be the start of `marker`.
pub fn before_partial<'a>(text: &'a str, marker: &str) -> &'a str {
    let mut starts = text.len().saturating_sub(marker.len())..text.len();
    starts.find(|&at| marker.as_bytes().starts_with(&text.as_bytes()[at..])).map_or(text, |at| &text[..at])
}

/// `Ok(())` if the condition holds, and otherwise a mismatch.
pub fn require(condition: bool) -> Parsed<()> {
    if condition { Ok(()) } else { Err(ParseError::Mismatch) }
}
