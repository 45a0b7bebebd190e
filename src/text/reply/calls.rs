//! Parses tool calls from a reply that may still be incomplete.
//!
//! Invariant: any result other than [`ParseError::Incomplete`] is final. More text would not change it.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::formats::{ArgumentTags, Element, Format, GEMMA_QUOTE, channel};
use super::tools::Tool;

/// The limit on the length of a tool's name, an argument's key, a call's id, a number or a channel header.
pub const MAX_WORD_BYTES: usize = 256;
/// The limit on the nesting of Gemma's arguments. It is the one that `serde_json` has for JSON.
const MAX_DEPTH: usize = 128;

#[derive(Debug, Default)]
pub struct Call {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// What was found after an opener.
#[derive(Default)]
pub struct ParsedCalls {
    pub calls: Vec<Call>,
    /// The offset in the text at which the last valid call ends, or 0 if there is none.
    pub end: usize,
    /// The offset at which parsing stopped. The text from `end` to here only looked like a call.
    pub resume: usize,
}

pub enum ParseError {
    /// The text ends before it can be decided, and more may come.
    Incomplete,
    /// The text does not have the expected syntax, whatever follows.
    Mismatch,
}

type Parsed<T> = Result<T, ParseError>;

/// A position in the part of a reply that is being parsed.
pub struct Cursor<'a> {
    pub text: &'a str,
    /// The offset of the next byte to parse.
    pub at: usize,
    /// Whether the reply has ended, so that no more text will come.
    pub is_final: bool,
}

impl<'a> Cursor<'a> {
    /// Parses the calls at the cursor, which is just after an opener, or at 0 for a call that has no opener.
    /// Returns `None` if more text is needed.
    pub fn calls(mut self, format: &Format, tools: &[Tool]) -> Option<ParsedCalls> {
        let mut parsed = ParsedCalls::default();
        match self.call_list(format, tools, &mut parsed) {
            Err(ParseError::Incomplete) => None,
            // The calls before a mismatch are still valid.
            Ok(()) | Err(ParseError::Mismatch) => Some(ParsedCalls { resume: self.at, ..parsed }),
        }
    }

    fn call_list(&mut self, format: &Format, tools: &[Tool], parsed: &mut ParsedCalls) -> Parsed<()> {
        let has_opener = self.at > 0;
        // In a format without lists both brackets are empty. They then always match, so one call is parsed.
        let [open, close] = format.list_brackets.unwrap_or_default();
        self.eat(open)?;
        loop {
            let call = self.call(format, tools)?;
            if !has_opener && !tools.iter().any(|tool| tool.name == call.name) {
                return Err(ParseError::Mismatch);
            }
            parsed.calls.push(call);
            let is_last = self.eat_closing(close)?;
            parsed.end = self.at;
            if is_last {
                return Ok(());
            }
            self.eat(format.separator.unwrap_or_default())?;
        }
    }

    fn call(&mut self, format: &Format, tools: &[Tool]) -> Parsed<Call> {
        let mut call = Call::default();
        for element in format.call {
            match element {
                Element::Text(text) => self.expect(text)?,
                Element::Closing(text) => {
                    self.eat_closing(text)?;
                }
                Element::Name(end) => call.name = self.word(|next| ends_name(next, *end))?.into(),
                Element::Id(marker, _) => {
                    if self.eat(marker)? {
                        self.word(|next| !next.is_alphanumeric())?;
                    }
                }
                Element::ChannelHeader => self.channel_header()?,
                Element::JsonArguments => call.arguments = self.json_object()?.into(),
                Element::JsonCall(_) => {
                    // Without an opener, an object that has only a name is more likely content than a call.
                    let needs_arguments = format.openers.is_empty();
                    call =
                        call_from_json(self.json_object()?, needs_arguments).ok_or(ParseError::Mismatch)?;
                }
                Element::TaggedArguments(tags) => {
                    let tool = tools.iter().find(|tool| tool.name == call.name);
                    call.arguments = self.tagged_arguments(tags, tool)?;
                }
                Element::GemmaArguments => {
                    self.expect("{")?;
                    self.gemma_members("{", "}", 1, &mut call.arguments)?;
                }
            }
        }
        Ok(call)
    }

    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn move_to(&mut self, rest: &str) {
        self.at = self.text.len() - rest.len();
    }

    /// Moves to the end of the text, and gives the error for having reached it too early. If the reply is over, the
    /// unfinished call is a mismatch, and so becomes ordinary text.
    fn end_of_input(&mut self) -> ParseError {
        self.at = self.text.len();
        if self.is_final { ParseError::Mismatch } else { ParseError::Incomplete }
    }

    /// The text after `marker`, if the marker comes next. The cursor does not move. Any whitespace is accepted before
    /// the marker and wherever it has whitespace itself.
    fn peek(&self, marker: &str) -> Parsed<&'a str> {
        let mut rest = self.rest();
        for word in marker.split_whitespace() {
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
    fn eat(&mut self, marker: &str) -> Parsed<bool> {
        match self.peek(marker) {
            Ok(rest) => {
                self.move_to(rest);
                Ok(true)
            }
            Err(ParseError::Mismatch) => Ok(false),
            Err(ParseError::Incomplete) => Err(self.end_of_input()),
        }
    }

    fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.eat(marker)? { Ok(()) } else { Err(ParseError::Mismatch) }
    }

    /// Like [`Self::eat`], but a reply that ends before the marker is complete counts as having it.
    fn eat_closing(&mut self, marker: &str) -> Parsed<bool> {
        match self.eat(marker) {
            Err(_) if self.is_final => Ok(true),
            result => result,
        }
    }

    /// Skips whitespace, and takes the text before the first character for which `is_end` holds. That text must have
    /// from 1 to [`MAX_WORD_BYTES`] bytes.
    fn word(&mut self, is_end: impl Fn(char) -> bool) -> Parsed<&'a str> {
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

    /// Takes the text before the next `marker`, and moves past the marker.
    fn until(&mut self, marker: &str) -> Parsed<&'a str> {
        let (text, rest) = self.rest().split_once(marker).ok_or_else(|| self.end_of_input())?;
        self.move_to(rest);
        Ok(text)
    }

    /// Moves past the rest of a gpt-oss message's header.
    pub fn channel_header(&mut self) -> Parsed<()> {
        let rest = self.rest();
        match rest[..rest.floor_char_boundary(MAX_WORD_BYTES)].find(channel::BODY) {
            Some(length) => self.at += length + channel::BODY.len(),
            None if rest.len() < MAX_WORD_BYTES => return Err(self.end_of_input()),
            None => return Err(ParseError::Mismatch),
        }
        Ok(())
    }

    /// Takes the text of a JSON object.
    fn json_object(&mut self) -> Parsed<&'a str> {
        self.expect("{")?;
        self.at -= 1;
        let rest = self.rest();
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        match values.next() {
            Some(Ok(_)) => {
                self.at += values.byte_offset();
                Ok(&rest[..values.byte_offset()])
            }
            Some(Err(error)) if error.is_eof() => Err(self.end_of_input()),
            // A number that is too large for a float is an error, but a negative exponent may still follow it.
            _ if !self.is_final && rest.ends_with(|last: char| last.is_ascii_digit()) => {
                Err(ParseError::Incomplete)
            }
            _ => Err(ParseError::Mismatch),
        }
    }

    /// Takes arguments in tags, and returns them as the text of a JSON object.
    fn tagged_arguments(&mut self, tags: &ArgumentTags, tool: Option<&Tool>) -> Parsed<String> {
        let mut members = Vec::new();
        while !self.eat(tags.end)? {
            self.expect(tags.before_key)?;
            let key = self.word(|next| next == '\n' || tags.before_value.starts_with(next))?;
            let is_tagged_as_json = match tags.before_json {
                Some(marker) => self.eat(marker)?,
                None => false,
            };
            if !is_tagged_as_json {
                self.expect(tags.before_value)?;
            }
            let text = self.tagged_value(tags)?;
            // Whether `12` is a number or a string is up to the tag, if the format has one for that. Otherwise it is
            // up to the tool's schema.
            let is_json = |value: &Value| match tags.before_json {
                Some(_) => is_tagged_as_json,
                None => !value.is_string() && tool.is_none_or(|tool| tool.allows(key, value)),
            };
            let json = match parse_json(text) {
                Some((json, value)) if is_json(&value) => json.to_owned(),
                _ => quoted(text),
            };
            members.push(format!("{}:{json}", quoted(key)));
        }
        Ok(format!("{{{}}}", members.join(",")))
    }

    /// Takes an argument's value, and moves past its closing tag.
    fn tagged_value(&mut self, tags: &ArgumentTags) -> Parsed<&'a str> {
        let start = self.at;
        let closing_tag = tags.after_value.trim_start();
        // Nothing is escaped, so a value may contain its own closing tag. The real one is followed by the next
        // argument or by the end of the arguments.
        loop {
            self.until(closing_tag)?;
            match (self.peek(tags.before_key), self.peek(tags.end)) {
                (Ok(_), _) | (_, Ok(_)) => break,
                (Err(ParseError::Mismatch), Err(ParseError::Mismatch)) => {}
                _ => return Err(self.end_of_input()),
            }
        }
        let mut text = &self.text[start..self.at - closing_tag.len()];
        // Some formats put the value on lines of its own. Those two newlines are not part of it.
        if tags.before_value.ends_with('\n') {
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        Ok(text)
    }

    /// Takes an object or an array in Gemma's syntax, and appends it to `json` as JSON. The cursor is just after its
    /// opening bracket, `open`.
    fn gemma_members(&mut self, open: &str, close: &str, depth: usize, json: &mut String) -> Parsed<()> {
        if depth >= MAX_DEPTH {
            return Err(ParseError::Mismatch);
        }
        json.push_str(open);
        let mut is_first = true;
        while !self.eat(close)? {
            if !is_first {
                self.expect(",")?;
                json.push(',');
            }
            is_first = false;
            if open == "{" {
                let key = if self.eat(GEMMA_QUOTE)? {
                    self.until(GEMMA_QUOTE)?
                } else {
                    self.word(|next| ":<\n".contains(next))?.trim_end()
                };
                self.expect(":")?;
                json.push_str(&quoted(key));
                json.push(':');
            }
            if self.eat(GEMMA_QUOTE)? {
                json.push_str(&quoted(self.until(GEMMA_QUOTE)?));
            } else if self.eat("{")? {
                self.gemma_members("{", "}", depth + 1, json)?;
            } else if self.eat("[")? {
                self.gemma_members("[", "]", depth + 1, json)?;
            } else {
                let word = self.word(|next| ",]}<".contains(next))?;
                let (scalar, _) = parse_json(word).ok_or(ParseError::Mismatch)?;
                json.push_str(scalar);
            }
        }
        json.push_str(close);
        Ok(())
    }
}

/// Whether `next` ends a tool's name, in a format where the character `end` follows the name.
pub fn ends_name(next: char, end: char) -> bool {
    next == end || next == '<' || next.is_whitespace()
}

/// Reads a call from a JSON object with a `name`, and with `arguments` or `parameters`.
fn call_from_json(object: &str, needs_arguments: bool) -> Option<Call> {
    #[derive(Deserialize)]
    struct JsonCall<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }
    let JsonCall { name, arguments } = serde_json::from_str(object).ok()?;
    let text = match arguments {
        Some(arguments) => arguments.get(),
        None if needs_arguments => return None,
        None => "{}",
    };
    // Some models write the arguments as a string of JSON, as OpenAI's API does.
    let arguments = serde_json::from_str::<String>(text).unwrap_or_else(|_| text.into());
    let (_, value) = parse_json(&arguments)?;
    (!name.is_empty() && value.is_object()).then_some(Call { name, arguments })
}

/// Parses JSON, or one of Python's constants, which some templates write instead. Returns the text as valid JSON, and
/// its value.
fn parse_json(text: &str) -> Option<(&str, Value)> {
    let json = match text.trim_ascii() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Some((json, serde_json::from_str(json).ok()?))
}

/// `text` as a JSON string literal, which is also a valid string literal in Lark.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
