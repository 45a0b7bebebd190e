//! Splits a reply into reasoning, content and tool calls as it arrives.
//!
//! Invariant: however the text is divided into tokens, the parser's output is the same once it is joined together.
//! Only how much is passed on of a call that turns out to be malformed may differ.

use std::cell::Cell;

use super::calls::{Call, CallReader, Context, Ending, Outcome, before_partial};
use super::formats::{Format, channel};
use super::header::{Message, read_header};
use super::start::Thinking;
use super::tools::Tool;

/// Text that cannot be decided, such as whitespace in a call, is looked at again when more arrives. Up to this size
/// that happens for every token. Beyond it, it happens whenever the text has grown by an eighth, which keeps the total
/// time linear.
const EAGER_BYTES: usize = 512;

/// A piece of the parser's output.
#[derive(Debug)]
pub enum Part {
    Reasoning(String),
    Content(String),
    /// A call of the tool of this name has begun.
    CallStart(String),
    /// More of that call's arguments.
    Arguments(String),
    /// That call is complete. If it is malformed, its text comes as content instead.
    Call(Call),
}

/// What a marker of the [`Format`] means.
#[derive(Clone, Copy)]
enum Marker {
    OpenThinking,
    CloseThinking,
    /// It holds nothing for the user.
    Dropped,
    ChannelHeader,
    CallOpener,
    /// The first characters of what may be a call of this format without an opener.
    UnmarkedCall(&'static Format),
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
    /// The reader of the call with which `pending` starts.
    reader: Option<CallReader>,
    has_backtracked: Cell<bool>,
    /// The calls in the present reasoning block. Models forget to close it before a call, but they also draft calls in
    /// it, so these count only if the model ends its turn without closing the block.
    drafts: Vec<Call>,
    /// The text of the drafts that no reasoning has followed yet.
    draft_text: String,
    /// Trailing whitespace. It is passed on if more text follows, and dropped if a marker does.
    held_whitespace: String,
    /// Whether only whitespace has come since the last marker. That whitespace is dropped too.
    is_after_marker: bool,
    /// Whether only whitespace has come since the last call.
    is_after_call: bool,
    /// The memory of the tools, and of all drafts so far.
    listed_bytes: usize,
}

impl Parser {
    pub fn new(format: &'static Format, thinking: Thinking, tools: Vec<Tool>, is_constrained: bool) -> Self {
        Self {
            format,
            listed_bytes: tools.capacity() * size_of::<Tool>()
                + tools.iter().map(Tool::heap_bytes).sum::<usize>(),
            tools,
            is_constrained,
            is_reasoning: matches!(thinking, Thinking::Open | Thinking::Reasoning),
            has_content: thinking == Thinking::Answering,
            has_calls: false,
            pending: String::new(),
            retry_bytes: 0,
            reader: None,
            has_backtracked: Cell::new(false),
            drafts: Vec::new(),
            draft_text: String::new(),
            held_whitespace: String::new(),
            is_after_marker: matches!(thinking, Thinking::Open | Thinking::Over),
            is_after_call: false,
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.is_reasoning
    }

    /// Whether the text so far may end inside a marker or a call.
    pub fn is_undecided(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The call that is being written outside reasoning, with the opener or header that a grammar of calls has. One
    /// without an opener may yet turn out to be content, so it only counts once it goes on after a tool's name.
    pub fn unfinished_call(&self) -> Option<String> {
        self.reader.as_ref().filter(|_| !self.is_reasoning)?;
        let openers = self.format.openers;
        if self.format.has_channels {
            let (length, Message::Call(name)) = read_header(&self.pending, Ending::Open, &self.tools)? else {
                return None;
            };
            return Some(
                [channel::START, openers[0], name, channel::JSON_BODY, &self.pending[length..]].concat(),
            );
        }
        match openers.iter().find_map(|opener| self.pending.strip_prefix(opener)) {
            Some(rest) => Some([openers[0], rest].concat()),
            None => {
                let after_name = |tool: &Tool| self.pending.split_once(&tool.name).map(|(_, rest)| rest);
                self.tools
                    .iter()
                    .filter_map(after_name)
                    .any(|rest| !rest.is_empty())
                    .then(|| self.pending.clone())
            }
        }
    }

    /// An upper estimate of the memory that the parser holds now.
    pub fn heap_bytes(&self) -> usize {
        let texts = [&self.pending, &self.draft_text, &self.held_whitespace].map(String::capacity);
        let call = self.reader.as_ref().map_or(0, CallReader::heap_bytes);
        self.listed_bytes + texts.iter().sum::<usize>() + call
    }

    /// Takes more of the reply, and appends to `parts` whatever later text cannot change. `is_final` says that the
    /// model has ended its turn, and then nothing is held back.
    pub fn push(&mut self, text: &str, is_final: bool, parts: &mut Vec<Part>) {
        self.read(text, if is_final { Ending::Done } else { Ending::Open }, parts);
    }

    /// Like [`Self::push`], but it can also be told that the reply was cut short.
    pub fn read(&mut self, text: &str, ending: Ending, parts: &mut Vec<Part>) {
        self.pending.push_str(text);
        if self.pending.len() < self.retry_bytes && ending == Ending::Open {
            return;
        }
        let mut pending = std::mem::take(&mut self.pending);
        let mut at = 0;
        while let Some(consumed) = self.step(&pending[at..], ending, parts) {
            at += consumed;
        }
        pending.drain(..at);
        let unread = pending.len() - self.reader.as_ref().map_or(0, |reader| reader.at);
        self.retry_bytes = if unread > EAGER_BYTES { pending.len() + unread / 8 } else { 0 };
        self.pending = pending;
        if ending != Ending::Open {
            self.finish(ending, parts);
        }
    }

    fn finish(&mut self, ending: Ending, parts: &mut Vec<Part>) {
        if ending == Ending::Cut {
            // The model might still have closed its reasoning.
            self.dismiss_drafts(parts);
        }
        for call in self.drafts.drain(..) {
            parts.extend([Part::CallStart(call.name.clone()), Part::Arguments(call.arguments.clone())]);
            parts.push(Part::Call(call));
        }
        let ends_in_content = !self.is_reasoning && !self.is_after_marker && !self.has_calls;
        if ends_in_content && !self.format.pads_content && !self.held_whitespace.is_empty() {
            parts.push(Part::Content(std::mem::take(&mut self.held_whitespace)));
        }
    }

    /// The markers that have a meaning in the present state. The text of any other is ordinary text.
    fn active_markers(&self) -> Vec<(&'static str, Marker)> {
        let format = self.format;
        let [open, close] = format.thinking;
        let mut markers = Vec::new();
        let mut add =
            |texts: &[&'static str], meaning| markers.extend(texts.iter().map(|&text| (text, meaning)));
        if self.is_constrained && self.has_content {
            return Vec::new();
        }
        if self.is_constrained && self.is_reasoning {
            return vec![(close, Marker::CloseThinking)];
        }
        if format.has_channels {
            add(&[channel::ROLE, channel::HEADER], Marker::ChannelHeader);
            add(&[close], Marker::CloseThinking);
            if !self.is_reasoning && !self.has_content {
                add(&format.openers[1..], Marker::ChannelHeader);
            }
            return markers;
        }
        let is_at_start = if self.is_reasoning { self.is_after_marker } else { !self.has_content };
        if !self.is_reasoning {
            add(format.content_wrappers, Marker::Dropped);
        }
        if is_at_start || format.has_reserved_markers {
            add(&[open], Marker::OpenThinking);
        }
        if is_at_start || format.has_reserved_markers || self.is_reasoning {
            add(&[close], Marker::CloseThinking);
        }
        if self.is_reasoning {
            // The model may go on to its answer without closing the reasoning.
            add(format.after_reasoning.as_slice(), Marker::CloseThinking);
        }
        if format.has_reserved_markers {
            // The opening marker is a tag and a word, and the model may write the tag alone.
            add(&[open.trim_end_matches(char::is_alphabetic)], Marker::Dropped);
        }
        if self.is_after_call {
            // The model may double the end of a call.
            add(
                &format.call_closers().map(str::trim_start).chain(["}"]).collect::<Vec<_>>(),
                Marker::Dropped,
            );
        }
        if !self.tools.is_empty() {
            add(format.openers, Marker::CallOpener);
            if !self.is_reasoning || !format.openers.is_empty() {
                let others = if self.is_constrained { &[] } else { format.other_calls };
                for format in others.iter().chain([format]) {
                    add(format.unmarked_starts, Marker::UnmarkedCall(format));
                }
            }
        }
        markers
    }

    /// Consumes the start of `text`: a marker, a call, or else the ordinary text before the next possible marker.
    /// Returns how many bytes that was, or `None` if more text is needed.
    fn step(&mut self, text: &str, ending: Ending, parts: &mut Vec<Part>) -> Option<usize> {
        if self.reader.is_some() {
            return self.read_call(text, ending, parts);
        }
        if text.is_empty() {
            return None;
        }
        let markers = self.active_markers();
        let is_partial = |rest: &str, marker: &str| rest.len() < marker.len() && marker.starts_with(rest);
        if ending == Ending::Open && markers.iter().any(|(marker, _)| is_partial(text, marker)) {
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
        match meaning {
            Marker::OpenThinking => self.switch_channel(true, parts),
            Marker::CloseThinking => self.switch_channel(false, parts),
            Marker::Dropped if !self.draft_text.is_empty() => self.draft_text += marker,
            Marker::Dropped => {}
            Marker::ChannelHeader => {
                let (length, message) = read_header(text, ending, &self.tools)?;
                self.switch_channel(matches!(message, Message::Reasoning), parts);
                let Message::Call(name) = message else { return Some(length) };
                self.reader = Some(CallReader::after_header(self.format, name, length));
                return Some(0);
            }
            Marker::CallOpener => {
                self.reader = Some(CallReader::first(self.format, marker.len()));
                return Some(0);
            }
            Marker::UnmarkedCall(format) => {
                self.reader = Some(CallReader::first(format, 0));
                return Some(0);
            }
        }
        Some(marker.len())
    }

    fn switch_channel(&mut self, is_reasoning: bool, parts: &mut Vec<Part>) {
        self.dismiss_drafts(parts);
        self.is_reasoning = is_reasoning;
        self.held_whitespace.clear();
        self.is_after_marker = true;
    }

    /// Reads on in the call with which `text` starts.
    fn read_call(&mut self, mut text: &str, mut ending: Ending, parts: &mut Vec<Part>) -> Option<usize> {
        let reader = self.reader.as_mut()?;
        let context = Context {
            format: reader.format,
            tools: &self.tools,
            is_constrained: self.is_constrained,
            has_opener: reader.has_opener,
            has_backtracked: &self.has_backtracked,
        };
        let outcome = if self.is_reasoning {
            // The reasoning's closing marker also ends a draft that the model has left unfinished.
            let [_, close] = self.format.thinking;
            let unread = &text[reader.at..];
            if let Some(length) = unread.find(close) {
                (text, ending) = (&text[..reader.at + length], Ending::Cut);
            } else if ending == Ending::Open {
                text = &text[..reader.at + before_partial(unread, close).len()];
            }
            reader.read(text, ending, &context, &mut Vec::new())
        } else {
            reader.read(text, ending, &context, parts)
        };
        match outcome {
            Outcome::Waiting => None,
            Outcome::Complete { call, end, is_in_list } => {
                self.reader = is_in_list.then(|| CallReader::next(context.format));
                self.is_after_call = true;
                if self.is_reasoning {
                    self.listed_bytes +=
                        4 * size_of::<Call>() + call.name.capacity() + call.arguments.capacity();
                    self.drafts.push(call);
                    self.draft_text += &text[..end];
                } else {
                    self.held_whitespace.clear();
                    self.has_calls = true;
                    self.is_after_marker = !self.has_content;
                    parts.push(Part::Call(call));
                }
                Some(end)
            }
            Outcome::Failed { end } => {
                // A call without an opener must consume something, or it would be found again.
                let end = if context.has_opener { end } else { end.max(text.ceil_char_boundary(1)) };
                self.reader = None;
                self.emit_text(&text[..end], parts);
                Some(end)
            }
        }
    }

    /// Takes the calls in the reasoning for what they now turn out to be: reasoning.
    fn dismiss_drafts(&mut self, parts: &mut Vec<Part>) {
        self.drafts.clear();
        let text = std::mem::take(&mut self.draft_text);
        self.emit_text(&text, parts);
    }

    /// Passes on ordinary text as reasoning or content, and holds back the whitespace at its end.
    fn emit_text(&mut self, text: &str, parts: &mut Vec<Part>) {
        let (body, trailing_whitespace) = text.split_at(text.trim_end().len());
        if body.is_empty() && !self.draft_text.is_empty() {
            self.draft_text += text;
            return;
        }
        if !body.is_empty() {
            let held = std::mem::take(&mut self.held_whitespace);
            let body = std::mem::take(&mut self.draft_text) + body;
            let text = if self.is_after_marker { body.trim_start().into() } else { held + &body };
            self.is_after_marker = false;
            self.is_after_call = false;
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
