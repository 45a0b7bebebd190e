//! A streaming parser that splits a reply into reasoning, content and tool calls, and the grammars that constrain
//! a reply.
//!
//! Invariant: however the text is divided into tokens, the parser's output is the same once it is joined together.

mod calls;
mod formats;
mod grammar;
#[cfg(test)]
pub mod samples;
mod stops;
#[cfg(test)]
mod tests;
mod tools;

use calls::{Call, Cursor, ParseError};
pub use formats::{Element, Format, GEMMA_QUOTE, channel};
pub use grammar::GrammarSpec;
pub use stops::Stops;
pub use tools::Tool;

/// An incomplete call is parsed again from its start when more text arrives. Up to this size that happens for every
/// token. Beyond it, it happens whenever the call has grown by an eighth, which keeps the total time linear.
const EAGER_BYTES: usize = 512;

/// A piece of the parser's output.
#[derive(Debug)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(Call),
}

/// The state of the reasoning block where the prompt ends and the reply begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The prompt has not opened one, and the model may.
    Possible,
    /// The prompt ends with the opening marker, so the reply begins with reasoning.
    Open,
    /// The prompt ends with the closing marker, as it does when a template turns thinking off.
    Over,
}

/// What a marker of the [`Format`] means.
#[derive(Clone, Copy)]
enum Marker {
    OpenThinking,
    CloseThinking,
    ContentWrapper,
    ChannelHeader,
    CallOpener,
    /// The first characters of what may be a call without an opener.
    UnmarkedCall,
}

impl Format {
    /// The state in which `prompt` leaves the reasoning block.
    pub fn thinking_after(&self, prompt: &str) -> Thinking {
        let [open, close] = self.thinking;
        let prompt = prompt.trim_end();
        if prompt.ends_with(open) {
            Thinking::Open
        } else if prompt.ends_with(close) {
            Thinking::Over
        } else {
            Thinking::Possible
        }
    }

    /// The text that ends the reasoning, to be forced on a model that has used up its reasoning budget.
    pub fn end_of_thinking(&self, may_call: bool) -> String {
        let [_, close] = self.thinking;
        let mut text = close.to_owned();
        if self.has_channels {
            text += channel::START;
            // If there are tools, the model must be free to choose the channel of its next message.
            if !may_call {
                text += channel::FINAL;
            }
        }
        text
    }
}

/// The parser for one reply.
pub struct Parser {
    format: &'static Format,
    /// The request's tools. If there are none, nothing is parsed as a call.
    tools: Vec<Tool>,
    /// Whether a grammar constrains the reply. The only marker in its reasoning is then the closing one, and its
    /// content has none, so a JSON string may contain a marker's text.
    is_constrained: bool,
    is_reasoning: bool,
    has_content: bool,
    has_calls: bool,
    /// Text that cannot be decided yet: what may be the start of a marker, or an incomplete call.
    pending: String,
    /// How long `pending` must be before it is parsed again.
    retry_bytes: usize,
    /// Trailing whitespace. It is passed on if more text follows, and dropped if a marker does.
    held_whitespace: String,
    /// Whether only whitespace has come since the last marker. That whitespace is dropped too.
    is_after_marker: bool,
}

impl Parser {
    pub fn new(format: &'static Format, thinking: Thinking, tools: Vec<Tool>, is_constrained: bool) -> Self {
        Self {
            format,
            tools,
            is_constrained,
            is_reasoning: thinking == Thinking::Open,
            has_content: false,
            has_calls: false,
            pending: String::new(),
            retry_bytes: 0,
            held_whitespace: String::new(),
            is_after_marker: thinking != Thinking::Possible,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.is_reasoning
    }

    /// Whether the text so far may end inside a marker or a call.
    pub fn is_undecided(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Takes more of the reply, and appends to `parts` whatever later text cannot change. `is_final` says that the
    /// reply ends here, and then nothing is held back.
    pub fn push(&mut self, text: &str, is_final: bool, parts: &mut Vec<Part>) {
        self.pending.push_str(text);
        if self.pending.len() < self.retry_bytes && !is_final {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        let mut at = 0;
        while let Some(consumed @ 1..) = self.step(&pending[at..], is_final, parts) {
            at += consumed;
        }
        pending.drain(..at);
        self.retry_bytes = if pending.len() > EAGER_BYTES { pending.len() + pending.len() / 8 } else { 0 };
        self.pending = pending;

        let ends_in_content = !self.is_reasoning && !self.is_after_marker && !self.has_calls;
        if is_final && ends_in_content && !self.held_whitespace.is_empty() {
            parts.push(Part::Content(std::mem::take(&mut self.held_whitespace)));
        }
    }

    /// The markers that have a meaning in the present state. The text of any other is ordinary text.
    fn active_markers(&self) -> Vec<(&'static str, Marker)> {
        let format = self.format;
        let [open, close] = format.thinking;
        let mut markers = Vec::new();
        if self.is_constrained && self.has_content {
            return markers;
        }
        let is_at_start = if self.is_reasoning { self.is_after_marker } else { !self.has_content };
        if is_at_start || format.has_channels {
            markers.push((open, Marker::OpenThinking));
        }
        if is_at_start || self.is_reasoning {
            markers.push((close, Marker::CloseThinking));
        }
        if !self.is_reasoning {
            markers.extend(format.content_wrappers.iter().map(|&wrapper| (wrapper, Marker::ContentWrapper)));
            if format.has_channels {
                markers.push((channel::HEADER, Marker::ChannelHeader));
            }
        }
        if self.tools.is_empty() {
            return markers;
        }
        // Models forget to close their reasoning before a call. That cannot happen under a grammar or with channels,
        // so there an opener in the reasoning is only text.
        let must_close_reasoning = self.is_constrained || format.has_channels;
        if !self.is_reasoning || !must_close_reasoning {
            markers.extend(format.openers.iter().map(|&opener| (opener, Marker::CallOpener)));
        }
        if !self.is_reasoning {
            markers.extend(format.unmarked_starts.iter().map(|&start| (start, Marker::UnmarkedCall)));
        }
        markers
    }

    /// Consumes the start of `text`: a marker with whatever belongs to it, or else the ordinary text before the next
    /// possible marker. Returns how many bytes that was, or `None` if more text is needed.
    fn step(&mut self, text: &str, is_final: bool, parts: &mut Vec<Part>) -> Option<usize> {
        let markers = self.active_markers();
        let is_partial = |rest: &str, marker: &str| rest.len() < marker.len() && marker.starts_with(rest);
        if !is_final && markers.iter().any(|(marker, _)| is_partial(text, marker)) {
            return None;
        }
        let matching = markers.iter().filter(|(marker, _)| text.starts_with(marker));
        let Some(&(marker, meaning)) = matching.max_by_key(|(marker, _)| marker.len()) else {
            let may_start_marker = |&at: &usize| {
                let rest = &text[at..];
                markers.iter().any(|(marker, _)| rest.starts_with(marker) || is_partial(rest, marker))
            };
            let mut offsets = text.char_indices().skip(1).map(|(at, _)| at);
            let length = offsets.find(may_start_marker).unwrap_or(text.len());
            self.emit_text(&text[..length], parts);
            return Some(length);
        };
        let mut cursor = Cursor { text, at: marker.len(), is_final };
        match meaning {
            Marker::OpenThinking | Marker::CloseThinking => {
                self.is_reasoning = matches!(meaning, Marker::OpenThinking);
                self.held_whitespace.clear();
                self.is_after_marker = true;
            }
            Marker::ContentWrapper => {}
            // A header holds nothing for the user, so it is dropped even if the reply ends inside it.
            Marker::ChannelHeader => {
                if let Err(ParseError::Incomplete) = cursor.channel_header() {
                    return None;
                }
            }
            Marker::CallOpener | Marker::UnmarkedCall => {
                if matches!(meaning, Marker::UnmarkedCall) {
                    cursor.at = 0;
                }
                let parsed = cursor.calls(self.format, &self.tools)?;
                if !parsed.calls.is_empty() {
                    self.held_whitespace.clear();
                    self.is_reasoning = false;
                    self.has_calls = true;
                    self.is_after_marker = !self.has_content;
                    parts.extend(parsed.calls.into_iter().map(Part::Call));
                }
                // What turned out not to be a call is ordinary text. At least the marker is consumed, so that the
                // parser always advances.
                let resume = parsed.resume.max(marker.len());
                self.emit_text(&text[parsed.end..resume], parts);
                return Some(resume);
            }
        }
        Some(cursor.at)
    }

    /// Passes on ordinary text as reasoning or content, and holds back the whitespace at its end.
    fn emit_text(&mut self, text: &str, parts: &mut Vec<Part>) {
        let (body, trailing_whitespace) = text.split_at(text.trim_end().len());
        if !body.is_empty() {
            let held = std::mem::take(&mut self.held_whitespace);
            let text = if self.is_after_marker { body.trim_start().into() } else { held + body };
            self.is_after_marker = false;
            if self.is_reasoning {
                parts.push(Part::Reasoning(text));
            } else {
                self.has_content = true;
                parts.push(Part::Content(text));
            }
        }
        self.held_whitespace.push_str(trailing_whitespace);
    }
}
