//! Reads tool calls from text that may be unfinished.
//!
//! Invariant: a verdict other than [`Halt::Unfinished`] is the one that any longer text would get.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::formats::{Format, GEMMA_QUOTE, Pairs, Step, channel};
use super::tools::Tool;

/// The longest name, key, id, number or header.
pub const MAX_WORD_BYTES: usize = 256;
/// As in `serde_json`.
const MAX_DEPTH: usize = 128;

#[derive(Debug, Default)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The calls take `text[..end]`, and `text[end..resume]` only looked like one.
#[derive(Default)]
pub struct Reading {
    pub calls: Vec<Call>,
    pub end: usize,
    pub resume: usize,
}

pub enum Halt {
    Unfinished,
    Wrong,
}

type Parsed<T> = Result<T, Halt>;

pub struct Cursor<'a> {
    pub text: &'a str,
    pub at: usize,
    /// Whether no more text will come.
    pub is_ended: bool,
}

impl<'a> Cursor<'a> {
    /// Reads what follows an opener, or a bare call if the cursor is at 0. `None` asks for more text.
    pub fn calls(mut self, format: &Format, tools: &[Tool]) -> Option<Reading> {
        let mut reading = Reading::default();
        match self.list(format, tools, &mut reading) {
            Err(Halt::Unfinished) => None,
            _ => Some(Reading { resume: self.at, ..reading }),
        }
    }

    fn list(&mut self, format: &Format, tools: &[Tool], reading: &mut Reading) -> Parsed<()> {
        let is_bare = self.at == 0;
        let [open, close] = format.list.unwrap_or_default();
        self.eat(open)?;
        loop {
            let call = self.call(format, tools)?;
            if is_bare && !tools.iter().any(|tool| tool.name == call.name) {
                return Err(Halt::Wrong);
            }
            reading.calls.push(call);
            let is_last = self.close(close)?;
            reading.end = self.at;
            if is_last {
                return Ok(());
            }
            self.eat(format.between.unwrap_or_default())?;
        }
    }

    fn call(&mut self, format: &Format, tools: &[Tool]) -> Parsed<Call> {
        let mut call = Call::default();
        for step in format.call {
            match step {
                Step::Text(text) => self.expect(text)?,
                Step::Close(text) => _ = self.close(text)?,
                Step::Name(end) => call.name = self.word(|next| ends_name(next, *end))?.into(),
                Step::Id(marker, _) => {
                    if self.eat(marker)? {
                        self.word(|next| !next.is_alphanumeric())?;
                    }
                }
                Step::Header => self.header()?,
                Step::Json => call.arguments = self.object()?.into(),
                Step::Object(_) => {
                    call = named_call(self.object()?, format.openers.is_empty()).ok_or(Halt::Wrong)?;
                }
                Step::Pairs(tags) => {
                    call.arguments = self.pairs(tags, tools.iter().find(|tool| tool.name == call.name))?;
                }
                Step::Gemma => {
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

    /// For text that ran out. If no more will come, all of it is plain text.
    fn ran_out(&mut self) -> Halt {
        self.at = self.text.len();
        if self.is_ended { Halt::Wrong } else { Halt::Unfinished }
    }

    /// What follows `marker`, if that is next, with any whitespace before its words.
    fn after(&self, marker: &str) -> Parsed<&'a str> {
        marker.split_whitespace().try_fold(self.rest(), |rest, word| {
            let rest = rest.trim_start();
            rest.strip_prefix(word).ok_or(if word.starts_with(rest) { Halt::Unfinished } else { Halt::Wrong })
        })
    }

    fn eat(&mut self, marker: &str) -> Parsed<bool> {
        match self.after(marker) {
            Err(Halt::Unfinished) => Err(self.ran_out()),
            found => Ok(found.map(|rest| self.move_to(rest)).is_ok()),
        }
    }

    fn expect(&mut self, marker: &str) -> Parsed<()> {
        if self.eat(marker)? { Ok(()) } else { Err(Halt::Wrong) }
    }

    /// As [`Self::eat`], but the reply may end inside the marker.
    fn close(&mut self, marker: &str) -> Parsed<bool> {
        self.eat(marker).or_else(|halt| if self.is_ended { Ok(true) } else { Err(halt) })
    }

    fn word(&mut self, is_end: impl Fn(char) -> bool) -> Parsed<&'a str> {
        let rest = self.rest().trim_start();
        match rest.char_indices().find(|&(at, next)| is_end(next) || at > MAX_WORD_BYTES) {
            None => Err(self.ran_out()),
            Some((length @ 1..=MAX_WORD_BYTES, _)) => {
                self.move_to(&rest[length..]);
                Ok(&rest[..length])
            }
            Some(_) => Err(Halt::Wrong),
        }
    }

    /// The text before the next `marker`, which is passed.
    fn until(&mut self, marker: &str) -> Parsed<&'a str> {
        let (text, rest) = self.rest().split_once(marker).ok_or_else(|| self.ran_out())?;
        self.move_to(rest);
        Ok(text)
    }

    /// Passes the rest of a channel's header.
    pub fn header(&mut self) -> Parsed<()> {
        let rest = self.rest();
        match rest[..rest.floor_char_boundary(MAX_WORD_BYTES)].find(channel::BODY) {
            Some(length) => self.at += length + channel::BODY.len(),
            None if rest.len() < MAX_WORD_BYTES => return Err(self.ran_out()),
            None => return Err(Halt::Wrong),
        }
        Ok(())
    }

    /// The text of a JSON object.
    fn object(&mut self) -> Parsed<&'a str> {
        self.expect("{")?;
        self.at -= 1;
        let rest = self.rest();
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        match values.next() {
            Some(Ok(_)) => {
                self.at += values.byte_offset();
                Ok(&rest[..values.byte_offset()])
            }
            Some(Err(error)) if error.is_eof() => Err(self.ran_out()),
            // A number that is out of range may come back into it, with an exponent.
            _ if !self.is_ended && rest.ends_with(|last: char| last.is_ascii_digit()) => {
                Err(Halt::Unfinished)
            }
            _ => Err(Halt::Wrong),
        }
    }

    fn pairs(&mut self, tags: &Pairs, tool: Option<&Tool>) -> Parsed<String> {
        let mut members = Vec::new();
        while !self.eat(tags.end)? {
            self.expect(tags.before_key)?;
            let key = self.word(|next| next == '\n' || tags.before_value.starts_with(next))?;
            let is_json = tags.before_json.map(|marker| self.eat(marker)).transpose()?;
            if is_json != Some(true) {
                self.expect(tags.before_value)?;
            }
            let (start, closer) = (self.at, tags.after_value.trim_start());
            // Nothing is escaped, so a value may hold its closing tag. The true one has another tag after it.
            loop {
                self.until(closer)?;
                match [self.after(tags.before_key), self.after(tags.end)] {
                    [Ok(_), _] | [_, Ok(_)] => break,
                    [Err(Halt::Wrong), Err(Halt::Wrong)] => {}
                    _ => return Err(self.ran_out()),
                }
            }
            let mut text = &self.text[start..self.at - closer.len()];
            if tags.before_value.ends_with('\n') {
                text = text.strip_prefix('\n').unwrap_or(text);
                text = text.strip_suffix('\n').unwrap_or(text);
            }
            let fits = |value: &Value| !value.is_string() && tool.is_none_or(|tool| tool.allows(key, value));
            let typed = as_json(text).filter(|(_, value)| is_json.unwrap_or_else(|| fits(value)));
            let value = typed.map_or_else(|| quoted(text), |(json, _)| json.into());
            members.push(format!("{}:{value}", quoted(key)));
        }
        Ok(format!("{{{}}}", members.join(",")))
    }

    /// Writes as JSON an object or an array whose opening bracket was passed.
    fn gemma_members(&mut self, open: &str, close: &str, depth: usize, json: &mut String) -> Parsed<()> {
        if depth >= MAX_DEPTH {
            return Err(Halt::Wrong);
        }
        json.push_str(open);
        let mut is_first = true;
        while !self.eat(close)? {
            if !std::mem::take(&mut is_first) {
                self.expect(",")?;
                json.push(',');
            }
            if open == "{" {
                let key = match self.eat(GEMMA_QUOTE)? {
                    true => self.until(GEMMA_QUOTE)?,
                    false => self.word(|next| ":<\n".contains(next))?.trim_end(),
                };
                self.expect(":")?;
                json.push_str(&(quoted(key) + ":"));
            }
            if self.eat(GEMMA_QUOTE)? {
                json.push_str(&quoted(self.until(GEMMA_QUOTE)?));
            } else if self.eat("{")? {
                self.gemma_members("{", "}", depth + 1, json)?;
            } else if self.eat("[")? {
                self.gemma_members("[", "]", depth + 1, json)?;
            } else {
                json.push_str(as_json(self.word(|next| ",]}<".contains(next))?).ok_or(Halt::Wrong)?.0);
            }
        }
        json.push_str(close);
        Ok(())
    }
}

/// Whether `next` cannot be part of a name that `end` follows.
pub fn ends_name(next: char, end: char) -> bool {
    next == end || next == '<' || next.is_whitespace()
}

fn named_call(object: &str, needs_arguments: bool) -> Option<Call> {
    #[derive(Deserialize)]
    struct Named<'a> {
        name: String,
        #[serde(borrow, alias = "parameters")]
        arguments: Option<&'a RawValue>,
    }
    let Named { name, arguments } = serde_json::from_str(object).ok()?;
    let text = arguments.map(RawValue::get).or((!needs_arguments).then_some("{}"))?;
    // Some models write the arguments as a string of JSON, as OpenAI's API does.
    let arguments = serde_json::from_str::<String>(text).unwrap_or_else(|_| text.into());
    (!name.is_empty() && as_json(&arguments)?.1.is_object()).then_some(Call { name, arguments })
}

/// A value's text and the value, if it is JSON or one of the constants that templates write as Python does.
fn as_json(text: &str) -> Option<(&str, Value)> {
    let json = match text.trim_ascii() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    Some((json, serde_json::from_str(json).ok()?))
}

/// A string in JSON's syntax, which is also Lark's.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
