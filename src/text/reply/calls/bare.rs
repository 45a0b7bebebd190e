//! Writes a value that has no quotes as JSON. It is a string, unless it parses as JSON of another type that is allowed.

use serde_json::Value;

use super::cursor::MAX_WORD_BYTES;
use super::json::{parse_json, push_escaped};
use crate::text::reply::schema::Types;

/// No `true`, `false` or `null` is longer than this, with the whitespace around it left out.
const MAX_KEYWORD_BYTES: usize = 5;

pub struct BareValue {
    pub types: Types,
    /// How many bytes of the value have been passed on, once it is known to be a string.
    written: Option<usize>,
}

impl BareValue {
    pub fn new(types: Types) -> Self {
        Self { types, written: None }
    }

    /// Passes on what is new of the value's `start`, if that shows it to be a string.
    pub fn write_certain(&mut self, start: &str, json: &mut String) {
        if self.written.is_none() {
            let head = start[..start.floor_char_boundary(MAX_WORD_BYTES)].trim_ascii();
            let may_be_json = match head.chars().next() {
                _ if self.types == Types::STRING => head.is_empty(),
                Some('{') => self.types.overlaps(Types::OBJECT),
                Some('[') => self.types.overlaps(Types::ARRAY),
                Some('"') => !self.types.overlaps(Types::STRING),
                _ => {
                    head.len() <= MAX_KEYWORD_BYTES
                        || head.chars().all(|next| next.is_ascii_digit() || "+-.eE".contains(next))
                }
            };
            if may_be_json {
                return;
            }
            json.push('"');
        }
        push_escaped(json, &start[self.written.unwrap_or(0)..]);
        self.written = Some(start.len());
    }

    /// Passes on the rest of the whole `value`. If it `is_marked` as JSON, it may also be a string in quotes.
    pub fn finish(&self, value: &str, is_marked: bool, json: &mut String) {
        if self.written.is_none() {
            let is_allowed = |parsed: &Value| match parsed {
                Value::String(_) => is_marked && !self.types.overlaps(Types::STRING),
                _ => allows(self.types, parsed),
            };
            match parse_json(value) {
                Some((text, parsed)) if is_allowed(&parsed) => return json.push_str(text),
                _ => json.push('"'),
            }
        }
        push_escaped(json, &value[self.written.unwrap_or(0)..]);
        json.push('"');
    }
}

/// Whether a value has one of these types. Any number will do for an integer.
pub fn allows(types: Types, value: &Value) -> bool {
    types.overlaps(if value.is_number() { Types::NUMBER } else { Types::of(value) })
}
