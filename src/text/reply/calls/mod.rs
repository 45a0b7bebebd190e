//! Reads a tool call as it arrives, and passes on its arguments as JSON.
//!
//! Invariant: what has been passed on of the arguments is a proper prefix of the complete call's, and is not valid
//! JSON. A slip of the model is mended only where its meaning is plain. Any other makes the call ordinary text.

mod bare;
mod cursor;
mod gemma;
mod json;
mod nested;
mod python;
mod tagged;
mod value;

use std::cell::Cell;

use cursor::require;
pub use cursor::{Cursor, Ending, MAX_WORD_BYTES, ParseError, Parsed, before_partial};
use gemma::GemmaReader;
use json::{JsonCallReader, JsonScanner, is_object};
pub use json::{push_escaped, quoted};
use nested::NestedReader;
use python::PythonReader;
use tagged::TaggedReader;

use super::Part;
use super::formats::{Element, Format};
use super::tools::Tool;

#[derive(Clone, Debug, Default)]
pub struct Call {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// What a reader needs to know about the reply.
pub struct Context<'a> {
    pub format: &'static Format,
    pub tools: &'a [Tool],
    /// Whether a grammar constrains the reply, which then has no slips.
    pub is_constrained: bool,
    /// Whether an opener came before the call.
    pub has_opener: bool,
    /// Whether a reader has gone back in the text. That is done only once, to keep the time linear.
    pub has_backtracked: &'a Cell<bool>,
}

impl Context<'_> {
    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    /// The name of the tool that the model means. A call of an unknown tool is passed on if it has an opener, so that
    /// the client can tell the model.
    fn tool_name(&self, written: &str) -> Parsed<String> {
        let known = self.tool(written).or_else(|| self.tool(written.strip_prefix("functions.")?));
        if let Some(tool) = known {
            return Ok(tool.name.clone());
        }
        let is_name = written.chars().all(|next| next.is_alphanumeric() || "_-./:".contains(next));
        require(self.has_opener && is_name && (1..=MAX_WORD_BYTES).contains(&written.len()))?;
        Ok(written.into())
    }

    /// Whether another call starts at the cursor.
    fn starts_call(&self, mut cursor: Cursor) -> Parsed<bool> {
        let has_opener = cursor.eat_any(self.format.openers.iter().copied())?;
        match self.format.call[0] {
            Element::Text(text) => cursor.sees(text),
            _ => Ok(has_opener && cursor.eat_any(self.tools.iter().map(|tool| &tool.name[..]))?),
        }
    }
}

/// How reading a call has ended. The offsets count from the start of the call's text.
pub enum Outcome {
    /// More text is needed.
    Waiting,
    /// The call ends at `end`. If it is in a list that has not been closed, another may follow.
    Complete { call: Call, end: usize, is_in_list: bool },
    /// The text before `end` only looked like a call.
    Failed { end: usize },
}

enum State {
    /// Before the call, where this optional text may stand: a list's opening bracket, or its separator.
    Before(&'static str),
    /// Before an element.
    Element,
    Json(JsonScanner),
    JsonCall(JsonCallReader),
    Tagged(TaggedReader),
    Gemma(GemmaReader),
    Python(PythonReader),
    Nested(NestedReader),
    /// After arguments that end with a brace.
    AfterBrace,
    AfterParenthesis,
}

pub struct CallReader {
    pub format: &'static Format,
    pub has_opener: bool,
    /// The offset of the next byte to read.
    pub at: usize,
    /// The elements that are left, after the one that is being read.
    elements: &'static [Element],
    state: State,
    call: Call,
    /// How many bytes of the arguments have been passed on, once the call has been announced.
    sent: Option<usize>,
}

impl CallReader {
    /// A reader for the call that follows an opener of this length, which is 0 if the call has none.
    pub fn first(format: &'static Format, opener_bytes: usize) -> Self {
        let [open, _] = format.list_brackets.unwrap_or_default();
        let (at, elements, call) = (opener_bytes, format.call, Call::default());
        Self { format, has_opener: at > 0, at, elements, state: State::Before(open), call, sent: None }
    }

    /// A reader for a later call of a list.
    pub fn next(format: &'static Format) -> Self {
        let state = State::Before(format.separator.unwrap_or_default());
        Self { has_opener: true, state, ..Self::first(format, 0) }
    }

    /// A reader for the JSON arguments that follow a header of this length, which has named the tool.
    pub fn after_header(format: &'static Format, name: &str, header_bytes: usize) -> Self {
        let call = Call { name: name.into(), arguments: String::new() };
        let elements = &[Element::JsonArguments];
        Self { format, has_opener: true, at: header_bytes, elements, state: State::Element, call, sent: None }
    }

    /// An upper estimate of its memory. A key or a string that it keeps is shorter than the text that it has read.
    pub fn heap_bytes(&self) -> usize {
        self.call.arguments.capacity() + 4 * self.at + 2 * MAX_WORD_BYTES
    }

    /// Reads on in `text`, which is all of the call so far. It adds what is certain of the call to `parts`, but for the
    /// complete call itself.
    pub fn read(&mut self, text: &str, ending: Ending, context: &Context, parts: &mut Vec<Part>) -> Outcome {
        loop {
            let mut cursor = Cursor { text, at: self.at, ending };
            match self.step(&mut cursor, context) {
                Ok(None) => self.at = cursor.at,
                Ok(Some(is_in_list)) => {
                    self.send(self.call.arguments.len(), parts);
                    return Outcome::Complete {
                        call: std::mem::take(&mut self.call),
                        end: cursor.at,
                        is_in_list,
                    };
                }
                Err(error) => {
                    // The last brace is held back until the call is certain.
                    let arguments = &self.call.arguments;
                    self.send(arguments.strip_suffix('}').unwrap_or(arguments).len(), parts);
                    return match error {
                        ParseError::Incomplete => Outcome::Waiting,
                        ParseError::Mismatch => Outcome::Failed { end: cursor.at },
                    };
                }
            }
        }
    }

    /// Passes on the arguments up to `end`, once the tool is known.
    fn send(&mut self, end: usize, parts: &mut Vec<Part>) {
        if self.call.name.is_empty() || end <= self.sent.unwrap_or(0) {
            return;
        }
        if self.sent.is_none() {
            parts.push(Part::CallStart(self.call.name.clone()));
        }
        parts.push(Part::Arguments(self.call.arguments[self.sent.unwrap_or(0)..end].into()));
        self.sent = Some(end);
    }

    /// Reads a little more. If that needs more text, nothing changes. At the call's end, it says whether the call is
    /// in a list that goes on.
    fn step(&mut self, cursor: &mut Cursor, context: &Context) -> Parsed<Option<bool>> {
        let arguments = &mut self.call.arguments;
        let next_state = match &mut self.state {
            State::Before(text) => cursor.eat(text).map(|_| Some(State::Element))?,
            State::Element => {
                let Some((element, rest)) = self.elements.split_first() else {
                    require(is_object(arguments))?;
                    let [_, close] = context.format.list_brackets.unwrap_or_default();
                    return Ok(Some(!cursor.eat_closing(close)?));
                };
                let state = self.start_element(element, cursor, context)?;
                self.elements = rest;
                Some(state)
            }
            State::Json(scanner) => scanner.scan(cursor, arguments)?.then_some(State::AfterBrace),
            State::JsonCall(reader) => {
                reader.step(cursor, context, &mut self.call)?.then_some(State::Element)
            }
            State::Tagged(reader) => reader
                .step(cursor, context, context.tool(&self.call.name), arguments)?
                .then_some(State::Element),
            State::Gemma(reader) => reader.step(cursor, arguments)?.then_some(State::AfterBrace),
            State::Python(reader) => reader
                .step(cursor, context.tools, context.tool(&self.call.name), arguments)?
                .then_some(State::AfterParenthesis),
            State::Nested(reader) => reader
                .step(cursor, context, context.tool(&self.call.name), arguments)?
                .then_some(State::Element),
            State::AfterParenthesis => {
                // If anything but the next call or the list's end follows, that parenthesis came too early.
                let mut ahead = *cursor;
                if ahead.eat(",")? && !ahead.sees("]")? {
                    ahead.word(|next| "(=,".contains(next))?;
                    ahead.expect("(")?;
                } else {
                    require(matches!(ahead.next_char()?, None | Some(']' | '<')))?;
                    *cursor = ahead;
                }
                Some(State::Element)
            }
            State::AfterBrace => {
                // If more arguments follow, that brace came too early.
                require(!matches!(cursor.next_char()?, Some(',' | '"')))?;
                Some(State::Element)
            }
        };
        if let Some(state) = next_state {
            self.state = state;
        }
        Ok(None)
    }

    /// Reads a short element, or the start of a long one. Returns the state after that.
    fn start_element(
        &mut self,
        element: &'static Element,
        cursor: &mut Cursor,
        context: &Context,
    ) -> Parsed<State> {
        match element {
            Element::Text(text) => cursor.expect(text)?,
            Element::Closing(text) => {
                cursor.eat_closing(text)?;
            }
            Element::Name(end) => {
                // What is not a name may be the start of a call, so the cursor stays before it.
                let mut after = *cursor;
                self.call.name = context.tool_name(after.word(|next| ends_name(next, *end))?)?;
                *cursor = after;
            }
            Element::Id(marker, _) => {
                if cursor.eat(marker)? {
                    cursor.word(|next| !next.is_alphanumeric())?;
                } else if context.tool(&self.call.name).is_none() {
                    // Without its marker, the id would have become part of the name.
                    require(!context.tools.iter().any(|tool| self.call.name.starts_with(&tool.name)))?;
                }
            }
            // The parser reads a header before it knows that a call follows.
            Element::ChannelHeader => {}
            Element::JsonArguments => {
                require(cursor.sees("{")?)?;
                cursor.skip_whitespace();
                return Ok(State::Json(JsonScanner::default()));
            }
            Element::JsonCall(_) => {
                cursor.expect("{")?;
                return Ok(State::JsonCall(JsonCallReader::default()));
            }
            Element::TaggedArguments(tags) => return Ok(State::Tagged(TaggedReader::new(tags))),
            Element::GemmaArguments => {
                cursor.expect("{")?;
                self.call.arguments.push('{');
                return Ok(State::Gemma(GemmaReader::new()));
            }
            Element::PythonArguments => {
                cursor.expect("(")?;
                self.call.arguments.push('{');
                return Ok(State::Python(PythonReader::new()));
            }
            Element::NestedArguments => {
                self.call.arguments.push('{');
                return Ok(State::Nested(NestedReader::new()));
            }
        }
        Ok(State::Element)
    }
}

/// Whether `next` ends a tool's name, in a format where the character `end` follows the name.
pub fn ends_name(next: char, end: char) -> bool {
    next == end || next == '<' || next.is_whitespace()
}
