//! Translates arguments in Gemma 4's syntax to JSON as they arrive.

use super::cursor::{Cursor, ParseError, Parsed, require};
use super::json::{MAX_DEPTH, parse_json, push_escaped, quoted};
use crate::text::reply::formats::GEMMA_QUOTE;

pub struct GemmaReader {
    /// The closing bracket of each object and array that is open.
    closers: Vec<&'static str>,
    /// Whether the innermost of those has no member yet.
    is_empty: bool,
    is_in_string: bool,
}

impl GemmaReader {
    /// A reader for what follows the opening brace.
    pub fn new() -> Self {
        Self { closers: vec!["}"], is_empty: true, is_in_string: false }
    }

    /// Reads a little more, and says whether the arguments are complete.
    pub fn step(&mut self, cursor: &mut Cursor, json: &mut String) -> Parsed<bool> {
        let Some(&closer) = self.closers.last() else { return Ok(true) };
        if self.is_in_string {
            let (text, is_complete) = cursor.toward(GEMMA_QUOTE)?;
            push_escaped(json, text);
            if is_complete {
                json.push('"');
                self.is_in_string = false;
            }
        } else if cursor.eat(closer)? {
            json.push_str(closer);
            self.closers.pop();
            self.is_empty = false;
        } else {
            self.start_member(cursor, closer == "}", json)?;
        }
        Ok(false)
    }

    fn start_member(&mut self, cursor: &mut Cursor, has_key: bool, json: &mut String) -> Parsed<()> {
        let mut prefix = String::new();
        if !self.is_empty {
            cursor.expect(",")?;
            prefix.push(',');
        }
        if has_key {
            prefix += &quoted(key(cursor)?);
            prefix.push(':');
        }
        let start = if cursor.eat(GEMMA_QUOTE)? {
            "\""
        } else if cursor.eat("{")? {
            "{"
        } else if cursor.eat("[")? {
            "["
        } else {
            parse_json(cursor.word(|next| ",]}<".contains(next))?).ok_or(ParseError::Mismatch)?.0
        };
        match start {
            "{" => self.closers.push("}"),
            "[" => self.closers.push("]"),
            _ => {}
        }
        self.is_in_string = start == "\"";
        self.is_empty = matches!(start, "{" | "[");
        json.extend([&prefix, start]);
        require(self.closers.len() <= MAX_DEPTH)
    }
}

/// Takes a key and its colon. The template puts no quotes around a key, but models use either kind.
fn key<'a>(cursor: &mut Cursor<'a>) -> Parsed<&'a str> {
    let key = if cursor.eat_any([GEMMA_QUOTE, "\""])? {
        let key = cursor.word(|next| "<\"".contains(next))?;
        require(cursor.eat_any([GEMMA_QUOTE, "\""])?)?;
        key
    } else {
        cursor.word(|next| ":<\"\n,{}".contains(next))?.trim_end()
    };
    cursor.expect(":")?;
    Ok(key)
}
