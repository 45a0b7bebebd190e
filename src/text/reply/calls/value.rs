//! Finds the end of a value in XML-like tags.
//!
//! Nothing in such a value is escaped, so it may contain tags, and models sometimes leave out or misspell its closing
//! tag. The value therefore ends where the call's own syntax goes on. Where a tag could be either, the value's tags
//! are taken as text if they turn out to be balanced, and nothing after it is passed on until that is known.

use std::collections::HashSet;

use super::Context;
use super::bare::BareValue;
use super::cursor::{Cursor, Ending, MAX_WORD_BYTES, ParseError, Parsed, require};
use crate::text::reply::formats::ArgumentTags;
use crate::text::reply::schema::Types;
use crate::text::reply::tools::Tool;

/// A shorter piece of a closing tag, such as the `</p>` of HTML, is not taken for a misspelling of it.
const MIN_FRAGMENT_BYTES: usize = 6;

/// Whether a call ends at some place.
#[derive(Clone, Copy, PartialEq)]
pub enum Boundary {
    None,
    /// Its last tags are there, but ordinary text follows them.
    Possible,
    /// Another call or the end of the reply follows them.
    Certain,
}

/// The call in which a value stands.
pub struct Surroundings<'a> {
    pub context: &'a Context<'a>,
    pub tags: &'static ArgumentTags,
    pub tool: Option<&'a Tool>,
    /// The keys so far.
    pub keys: &'a HashSet<String>,
}

impl Surroundings<'_> {
    pub fn boundary(&self, mut cursor: Cursor) -> Parsed<Boundary> {
        let mut count = 0;
        for closer in self.context.format.call_closers() {
            count += usize::from(cursor.eat(closer)?);
        }
        if count == 0 {
            return Ok(Boundary::None);
        }
        let ends_reply = cursor.next_char()?.is_none() && cursor.ending == Ending::Done;
        Ok(if ends_reply || self.context.starts_call(cursor)? {
            Boundary::Certain
        } else if count > 1 {
            Boundary::Possible
        } else {
            Boundary::None
        })
    }

    /// Whether what follows a closing tag shows it to be the value's own.
    fn goes_on(&self, cursor: Cursor) -> Parsed<bool> {
        Ok(cursor.sees(self.tags.before_key)?
            || cursor.sees(self.tags.end)?
            || self.boundary(cursor)? != Boundary::None
            || self.context.starts_call(cursor)?)
    }

    /// The tool's arguments that the call does not have yet.
    fn missing_keys(&self) -> impl Iterator<Item = &str> {
        self.tool.into_iter().flat_map(Tool::keys).filter(|&key| !self.keys.contains(key))
    }

    /// Whether the next line looks like an argument's opening tag that is damaged.
    fn sees_damaged_key(&self, mut cursor: Cursor) -> Parsed<bool> {
        cursor.next_char()?;
        cursor.skip_whitespace();
        let head = up_to(cursor, |next| next == '>' || next == '\n')?;
        let names = |key: &str| [">", "\"", "</"].iter().any(|after| head.contains(&[key, after].concat()));
        let start = &self.tags.before_key.trim_start().as_bytes()[..MIN_FRAGMENT_BYTES];
        Ok(head.as_bytes().starts_with(start) || self.missing_keys().any(names))
    }
}

/// The text at the cursor, up to and including the next later character for which `is_last` holds. It is no longer
/// than a word may be.
fn up_to<'a>(cursor: Cursor<'a>, is_last: impl Fn(char) -> bool) -> Parsed<&'a str> {
    let rest = cursor.rest();
    match rest.char_indices().skip(1).find(|&(at, next)| is_last(next) || at > MAX_WORD_BYTES) {
        Some((at, last)) => Ok(&rest[..at + last.len_utf8()]),
        None if cursor.ending == Ending::Open => Err(ParseError::Incomplete),
        None => Ok(rest),
    }
}

/// The tag at the cursor, or what there is of it, with the `<` of any next one.
fn tag_at<'a>(cursor: Cursor<'a>, tags: &ArgumentTags) -> Parsed<&'a str> {
    let is_last = |next: char| next == '>' || next == '<' || next.is_whitespace();
    // A closing tag may itself have a space or a bracket before its name.
    let closing = tags.after_value.trim_start();
    let inner_end = closing.find([' ', '>']).filter(|&at| at + 1 < closing.len());
    let skipped = inner_end.filter(|&at| cursor.rest().starts_with(&closing[..=at])).unwrap_or(0);
    let rest = up_to(Cursor { at: cursor.at + skipped, ..cursor }, is_last)?;
    Ok(&cursor.rest()[..skipped + rest.len()])
}

/// What a `<` in a value begins.
enum Tag {
    Text,
    /// The value's closing tag, after which the call goes on at this offset.
    Closing(usize),
    /// A closing tag that is part of the value.
    InnerClosing,
    /// The next argument or the end of the call. The value's closing tag is missing.
    Next,
    /// Either that, or part of the value. It says whether it opens an argument.
    Doubtful {
        is_opening: bool,
    },
}

pub struct ValueReader {
    key: String,
    bare: BareValue,
    /// The offset at which the value starts.
    start: usize,
    /// The offset of the first doubtful tag.
    doubt: Option<usize>,
    /// How many doubtful opening tags have not been closed.
    nesting: usize,
    /// Whether the value had a closing tag as text, before any doubtful one.
    has_closing_tag: bool,
}

impl ValueReader {
    pub fn new(key: &str, types: Types, start: usize) -> Self {
        Self {
            key: key.into(),
            bare: BareValue::new(types),
            start,
            doubt: None,
            nesting: 0,
            has_closing_tag: false,
        }
    }

    /// Reads a little more, and says whether the value is complete.
    pub fn step(&mut self, cursor: &mut Cursor, around: &Surroundings, json: &mut String) -> Parsed<bool> {
        let rest = cursor.rest();
        if rest.is_empty() {
            let Some(doubt) = self.doubt.filter(|_| cursor.ending == Ending::Done) else {
                return Err(cursor.end_of_input());
            };
            // The value was never closed, so the doubtful tag was the call's own.
            around.context.has_backtracked.set(true);
            self.finish_unclosed(&cursor.text[..doubt], around.tags, json)?;
            cursor.at = doubt;
            return Ok(true);
        }
        if !rest.starts_with('<') {
            cursor.at += rest.find('<').unwrap_or(rest.len());
            self.write_certain(&cursor.text[..self.doubt.unwrap_or(cursor.at)], around.tags, json);
            return Ok(false);
        }
        let before = &cursor.text[..cursor.at];
        let tag = self.classify(*cursor, around)?;
        if matches!(tag, Tag::Text | Tag::InnerClosing) && !around.context.is_constrained {
            let mut ahead = *cursor;
            require(!ahead.eat_any(around.tags.reserved.iter().copied())?)?;
        }
        let may_hold_tags = around.tags.reserved.is_empty();
        match tag {
            Tag::Text => {}
            Tag::Closing(after) => {
                self.finish(before, around.tags.after_value, around.tags, json);
                cursor.at = after;
                return Ok(true);
            }
            Tag::InnerClosing => {
                self.nesting = self.nesting.saturating_sub(1);
                self.has_closing_tag |= self.doubt.is_none();
            }
            Tag::Doubtful { is_opening } if may_hold_tags && !around.context.has_backtracked.get() => {
                self.doubt.get_or_insert(cursor.at);
                self.nesting += usize::from(is_opening);
            }
            Tag::Next | Tag::Doubtful { .. } => {
                self.finish_unclosed(before, around.tags, json)?;
                return Ok(true);
            }
        }
        cursor.at += 1;
        Ok(false)
    }

    fn classify(&self, cursor: Cursor, around: &Surroundings) -> Parsed<Tag> {
        let Surroundings { context, tags, .. } = *around;
        let value = &cursor.text[self.start..cursor.at];
        let mut after = cursor;
        if after.eat(tags.after_value)? {
            if context.is_constrained {
                // A grammar ends the value at the first closing tag that has the template's whitespace.
                let needs_line = tags.after_value.starts_with('\n');
                let is_own = !needs_line || value.len() > 1 && value.ends_with('\n');
                return Ok(if is_own { Tag::Closing(after.at) } else { Tag::Text });
            }
            if self.nesting > 0 {
                return Ok(Tag::InnerClosing);
            }
            // The closing tag may be doubled.
            after.eat(tags.after_value)?;
            if around.goes_on(after)? {
                return Ok(Tag::Closing(after.at));
            }
            require(!around.sees_damaged_key(after)?)?;
            return Ok(Tag::InnerClosing);
        }
        if context.is_constrained {
            return Ok(Tag::Text);
        }
        let is_clear = self.doubt.is_none();
        if after.eat(tags.before_key)? {
            return self.classify_opening(after, value, around);
        }
        match around.boundary(cursor)? {
            Boundary::Certain if is_clear => return Ok(Tag::Next),
            Boundary::None if !context.starts_call(cursor)? => {}
            _ => return Ok(Tag::Doubtful { is_opening: false }),
        }
        let tag = tag_at(cursor, tags)?;
        let tag = tag.strip_suffix('<').filter(|tag| !tag.is_empty()).unwrap_or(tag).trim_end();
        after.at += tag.len();
        let is_misspelled = is_clear
            && !self.has_closing_tag
            && self.resembles_closing(tag, tags)
            && around.goes_on(after)?;
        // A tag with the key's name may well close an element of the value.
        let closes_element =
            || tag[1..] == format!("/{}>", self.key) && value.contains(&format!("<{}", self.key));
        let is_closing = is_misspelled && !closes_element();
        Ok(if is_closing { Tag::Closing(after.at) } else { Tag::Text })
    }

    /// Classifies an argument's opening tag. The cursor is at its key, and `value` is the text before it.
    fn classify_opening(&self, mut cursor: Cursor, value: &str, around: &Surroundings) -> Parsed<Tag> {
        let tags = around.tags;
        let key = match tags.key(&mut cursor) {
            Err(ParseError::Mismatch) => return Ok(Tag::Text),
            key => key?,
        };
        if tags.start_value(&mut cursor)?.is_none() {
            return Ok(Tag::Text);
        }
        let is_in_place = value.ends_with('\n') || !tags.before_key.starts_with('\n');
        let is_on_one_line = !value.starts_with('\n') && !value.ends_with([' ', '`']);
        if !is_in_place && !is_on_one_line {
            return Ok(Tag::Text);
        }
        let is_next = self.doubt.is_none() && around.missing_keys().any(|missing| missing == key);
        Ok(if is_next { Tag::Next } else { Tag::Doubtful { is_opening: true } })
    }

    /// Whether `tag` is a piece of the closing tag, has something added to it, or has the key for its name.
    fn resembles_closing(&self, tag: &str, tags: &ArgumentTags) -> bool {
        let closing = tags.after_value.trim_start().trim_end_matches('>');
        let Some(name) = tag.strip_suffix('>') else { return closing.starts_with(tag) };
        name.len() >= MIN_FRAGMENT_BYTES && closing.starts_with(name)
            || name.starts_with(closing)
            || name.strip_prefix("</") == Some(&self.key)
    }

    /// The part of the value that is in `text`. Some formats put it on lines of its own, and the newline before it is
    /// not part of it.
    fn value<'a>(&self, text: &'a str, tags: &ArgumentTags) -> &'a str {
        let value = &text[self.start..];
        value.strip_prefix('\n').filter(|_| tags.before_value.ends_with('\n')).unwrap_or(value)
    }

    /// Passes on the value up to the end of `text`, if it is certain to be a string.
    fn write_certain(&mut self, text: &str, tags: &ArgumentTags, json: &mut String) {
        let value = self.value(text, tags);
        // The last newline may belong to the next tag.
        self.bare.write_certain(value.strip_suffix('\n').unwrap_or(value), json);
    }

    /// Ends the value at the end of `text`, although no closing tag is there.
    fn finish_unclosed(&mut self, text: &str, tags: &ArgumentTags, json: &mut String) -> Parsed<()> {
        // If the value has a closing tag or the end of one, it probably ended there, and what follows is damaged.
        let closing = tags.after_value.as_bytes();
        let has_fragment = text[self.start..]
            .trim_end()
            .as_bytes()
            .ends_with(&closing[closing.len() - MIN_FRAGMENT_BYTES..]);
        require(!self.has_closing_tag && !has_fragment)?;
        self.finish(text, tags.before_key, tags, json);
        Ok(())
    }

    /// Ends the value at the end of `text`. If the tag `next` starts with a newline, that is not part of the value.
    fn finish(&mut self, text: &str, next: &str, tags: &ArgumentTags, json: &mut String) {
        let value = self.value(text, tags);
        let value = value.strip_suffix('\n').filter(|_| next.starts_with('\n')).unwrap_or(value);
        self.bare.finish(value, !tags.before_json.is_empty(), json);
    }
}
