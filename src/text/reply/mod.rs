//! Takes a reply apart as it is written: reasoning, content and tool calls.
//!
//! Invariant: however the text is cut, the parts add up to the same.

mod calls;
mod formats;
mod grammar;
#[cfg(test)]
pub mod samples;
mod stops;
#[cfg(test)]
mod tests;
mod tools;

use calls::{Call, Cursor, Halt};
pub use formats::Format;
use formats::channel;
pub use grammar::Demand;
pub use stops::Stops;
pub use tools::Tool;

/// An unfinished call is read from its start with each token up to this size, and beyond it whenever it has
/// grown by an eighth. That keeps the time linear.
const EAGER_BYTES: usize = 512;

#[derive(Debug)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(Call),
}

/// What the prompt has done about the reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    Possible,
    Open,
    Over,
}

#[derive(Clone, Copy)]
enum Marker {
    OpenThinking,
    CloseThinking,
    Frame,
    Header,
    Opener,
    BareStart,
}

impl Format {
    pub fn thinking_after(&self, prompt: &str) -> Thinking {
        match self.thinking.map(|marker| prompt.trim_end().ends_with(marker)) {
            [true, _] => Thinking::Open,
            [_, true] => Thinking::Over,
            _ => Thinking::Possible,
        }
    }

    /// What to write so that the model stops reasoning.
    pub fn end_of_thinking(&self, may_call: bool) -> String {
        let answer = if may_call { "" } else { channel::FINAL };
        let next = if self.has_channels { [channel::START, answer] } else { ["", ""] };
        [self.thinking[1], next[0], next[1]].concat()
    }
}

pub struct Parser {
    format: &'static Format,
    /// Without any, nothing is a call.
    tools: Vec<Tool>,
    /// Whether the reply follows a grammar, in which reasoning and content hold no markers but their end.
    is_strict: bool,
    is_reasoning: bool,
    has_content: bool,
    has_calls: bool,
    /// The start of a marker, or an unfinished call.
    pending: String,
    /// How long `pending` must be before it is read again.
    retry_bytes: usize,
    /// Whitespace that is dropped if a marker follows.
    space: String,
    /// Whether only whitespace has come since a marker, which is then dropped too.
    is_after_marker: bool,
}

impl Parser {
    pub fn new(format: &'static Format, thinking: Thinking, tools: Vec<Tool>, is_strict: bool) -> Self {
        Self {
            format,
            tools,
            is_strict,
            is_reasoning: thinking == Thinking::Open,
            has_content: false,
            has_calls: false,
            pending: String::new(),
            retry_bytes: 0,
            space: String::new(),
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

    /// Takes more text, and adds the parts that nothing later can change. With `is_ended`, those are all.
    pub fn push(&mut self, text: &str, is_ended: bool, parts: &mut Vec<Part>) {
        self.pending.push_str(text);
        if self.pending.len() < self.retry_bytes && !is_ended {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        let mut at = 0;
        while let Some(taken @ 1..) = self.step(&pending[at..], is_ended, parts) {
            at += taken;
        }
        pending.drain(..at);
        self.retry_bytes = if pending.len() > EAGER_BYTES { pending.len() + pending.len() / 8 } else { 0 };
        self.pending = pending;
        if is_ended && !(self.is_reasoning || self.is_after_marker || self.has_calls || self.space.is_empty())
        {
            parts.push(Part::Content(std::mem::take(&mut self.space)));
        }
    }

    /// The markers that mean something now.
    fn markers(&self) -> Vec<(&'static str, Marker)> {
        let Format { thinking: [open, close], has_channels, openers, bare_starts, frames, .. } = *self.format;
        let mut markers = Vec::new();
        if self.is_strict && self.has_content {
            return markers;
        }
        let is_blank = if self.is_reasoning { self.is_after_marker } else { !self.has_content };
        if is_blank || has_channels {
            markers.push((open, Marker::OpenThinking));
        }
        if is_blank || self.is_reasoning {
            markers.push((close, Marker::CloseThinking));
        }
        if !self.is_reasoning {
            markers.extend(frames.iter().map(|&frame| (frame, Marker::Frame)));
            markers.extend(has_channels.then_some((channel::HEADER, Marker::Header)));
        }
        // Models forget to close their reasoning before a call, unless a grammar or a channel makes them.
        let may_call = !self.is_reasoning || !(self.is_strict || has_channels);
        if may_call && !self.tools.is_empty() {
            markers.extend(openers.iter().map(|&opener| (opener, Marker::Opener)));
        }
        if !self.is_reasoning && !self.tools.is_empty() {
            markers.extend(bare_starts.iter().map(|&start| (start, Marker::BareStart)));
        }
        markers
    }

    /// Takes a marker with what belongs to it, or the text before the next possible one, and says how many
    /// bytes that was. `None` asks for more text.
    fn step(&mut self, text: &str, is_ended: bool, parts: &mut Vec<Part>) -> Option<usize> {
        let markers = self.markers();
        let begins = |rest: &str, marker: &str| rest.len() < marker.len() && marker.starts_with(rest);
        if !is_ended && markers.iter().any(|(marker, _)| begins(text, marker)) {
            return None;
        }
        let found = markers.iter().filter(|(marker, _)| text.starts_with(marker));
        let Some(&(marker, meaning)) = found.max_by_key(|(marker, _)| marker.len()) else {
            let may_mark = |&at: &usize| {
                markers
                    .iter()
                    .any(|(marker, _)| text[at..].starts_with(marker) || begins(&text[at..], marker))
            };
            let length = text.char_indices().skip(1).map(|(at, _)| at).find(may_mark).unwrap_or(text.len());
            self.write(&text[..length], parts);
            return Some(length);
        };
        let mut cursor = Cursor { text, at: marker.len(), is_ended };
        match meaning {
            Marker::OpenThinking | Marker::CloseThinking => {
                self.is_reasoning = matches!(meaning, Marker::OpenThinking);
                self.space.clear();
                self.is_after_marker = true;
            }
            Marker::Frame => {}
            // A header that is cut short holds nothing for the reader.
            Marker::Header => {
                if let Err(Halt::Unfinished) = cursor.header() {
                    return None;
                }
            }
            Marker::Opener | Marker::BareStart => {
                if matches!(meaning, Marker::BareStart) {
                    cursor.at = 0;
                }
                let reading = cursor.calls(self.format, &self.tools)?;
                if !reading.calls.is_empty() {
                    self.space.clear();
                    (self.is_reasoning, self.has_calls, self.is_after_marker) =
                        (false, true, !self.has_content);
                    parts.extend(reading.calls.into_iter().map(Part::Call));
                }
                let resume = reading.resume.max(marker.len());
                self.write(&text[reading.end..resume], parts);
                return Some(resume);
            }
        }
        Some(cursor.at)
    }

    fn write(&mut self, text: &str, parts: &mut Vec<Part>) {
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let before = std::mem::take(&mut self.space);
            let is_first = std::mem::take(&mut self.is_after_marker);
            let text = if is_first { words.trim_start().into() } else { before + words };
            self.has_content |= !self.is_reasoning;
            parts.push(if self.is_reasoning { Part::Reasoning(text) } else { Part::Content(text) });
        }
        self.space.push_str(space);
    }
}
