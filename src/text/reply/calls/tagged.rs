//! Translates arguments in XML-like tags to JSON as they arrive.

use std::collections::HashSet;

use super::Context;
use super::cursor::{Cursor, ParseError, Parsed, require};
use super::json::{JsonScanner, push_escaped, quoted};
use super::value::{Boundary, Surroundings, ValueReader};
use crate::text::reply::formats::ArgumentTags;
use crate::text::reply::schema::Types;
use crate::text::reply::tools::Tool;

pub struct TaggedReader {
    tags: &'static ArgumentTags,
    /// The keys so far.
    keys: HashSet<String>,
    state: State,
}

enum State {
    BetweenArguments,
    /// In an object or an array that cannot be a string.
    Json(JsonScanner),
    /// In a CDATA section.
    Verbatim(&'static str),
    /// After a value that marks its own end, and before its closing tag.
    AfterValue,
    Text(ValueReader),
}

impl TaggedReader {
    pub fn new(tags: &'static ArgumentTags) -> Self {
        Self { tags, keys: HashSet::new(), state: State::BetweenArguments }
    }

    /// Reads a little more, and says whether the arguments are complete.
    pub fn step(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        tool: Option<&Tool>,
        json: &mut String,
    ) -> Parsed<bool> {
        let around = Surroundings { context, tags: self.tags, tool, keys: &self.keys };
        match &mut self.state {
            State::BetweenArguments => {
                if cursor.eat(self.tags.before_key)? {
                    self.start_argument(cursor, context, tool, json)?;
                    return Ok(false);
                }
                // The model may leave out the last tag if what follows shows that the call is over.
                let is_over = cursor.eat(self.tags.end)?
                    || around.boundary(*cursor)? != Boundary::None
                    || !self.keys.is_empty() && context.starts_call(*cursor)?;
                require(is_over)?;
                json.push_str(if self.keys.is_empty() { "{}" } else { "}" });
                return Ok(true);
            }
            State::Json(scanner) => {
                if scanner.scan(cursor, json)? {
                    self.state = State::AfterValue;
                }
            }
            State::Verbatim(end) => {
                let (text, is_complete) = cursor.toward(end)?;
                push_escaped(json, text);
                if is_complete {
                    json.push('"');
                    self.state = State::AfterValue;
                }
            }
            State::AfterValue => {
                if !cursor.eat(self.tags.after_value)? {
                    self.state = State::BetweenArguments;
                }
            }
            State::Text(value) => {
                if value.step(cursor, &around, json)? {
                    self.state = State::BetweenArguments;
                }
            }
        }
        Ok(false)
    }

    /// Reads a key, and enough of its value to know how to read the rest.
    fn start_argument(
        &mut self,
        cursor: &mut Cursor,
        context: &Context,
        tool: Option<&Tool>,
        json: &mut String,
    ) -> Parsed<()> {
        let tags = self.tags;
        let key = tags.key(cursor)?;
        // Whether `12` is a number or a string is up to the tag, if the format has one for that. Otherwise it is up
        // to the tool's schema.
        let mut types = tags.start_value(cursor)?.ok_or(ParseError::Mismatch)?;
        if tags.before_json.is_empty() {
            types = tool.and_then(|tool| tool.types(key)).unwrap_or(Types::ALL);
        }
        let mut verbatim_end = None;
        if !context.is_constrained {
            require(!self.keys.contains(key))?;
            // A value's opening tag may be doubled.
            cursor.eat_any(tags.before_value.match_indices('<').map(|(at, _)| &tags.before_value[at..]))?;
            if let Some([start, end]) = tags.verbatim
                && cursor.eat(start)?
            {
                verbatim_end = Some(end);
            }
        }
        let is_json = verbatim_end.is_none()
            && !types.overlaps(Types::STRING)
            && match cursor.next_char()? {
                Some('{') => types.overlaps(Types::OBJECT),
                Some('[') => types.overlaps(Types::ARRAY),
                _ => false,
            };

        json.extend([if self.keys.is_empty() { "{" } else { "," }, &quoted(key), ":"]);
        self.keys.insert(key.into());
        self.state = if let Some(end) = verbatim_end {
            json.push('"');
            State::Verbatim(end)
        } else if is_json {
            cursor.skip_whitespace();
            State::Json(JsonScanner::default())
        } else {
            State::Text(ValueReader::new(key, types, cursor.at))
        };
        Ok(())
    }
}

impl ArgumentTags {
    /// Takes the text between a key and its value, if that comes next. Returns the types that it stands for.
    pub(super) fn start_value(&self, cursor: &mut Cursor) -> Parsed<Option<Types>> {
        for &(tag, types) in self.before_json.iter().chain([&(self.before_value, Types::STRING)]) {
            if cursor.eat(tag)? {
                return Ok(Some(types));
            }
        }
        Ok(None)
    }

    /// Takes an argument's key.
    pub(super) fn key<'a>(&self, cursor: &mut Cursor<'a>) -> Parsed<&'a str> {
        Ok(cursor.word(|next| next == '\n' || next == '<' || self.before_value.starts_with(next))?.trim_end())
    }
}
