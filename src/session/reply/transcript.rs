//! Turns the bytes of a reply into events: it decodes UTF-8, parses out reasoning and tool calls, and finds stop strings.

use super::{Event, FinishReason, ToolCall, random_id};
use crate::text::Utf8Stream;
use crate::text::reply::{Ending, Parser, Part, Stops};

pub struct Transcript {
    characters: Utf8Stream,
    /// There is no parser if the reply is raw text.
    parser: Option<Parser>,
    stops: Stops,
    parallel_calls: bool,
    has_calls: bool,
    /// The id of the call that was begun last.
    call_id: String,
    /// Why the reply ended. Once this is set, no more events are made.
    finish: Option<FinishReason>,
}

impl Transcript {
    pub fn new(parser: Option<Parser>, stops: Stops, parallel_calls: bool) -> Self {
        let characters = Utf8Stream::default();
        Self {
            characters,
            parser,
            stops,
            parallel_calls,
            has_calls: false,
            call_id: String::new(),
            finish: None,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.stops.heap_bytes() + self.parser.as_ref().map_or(0, Parser::heap_bytes)
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_reasoning)
    }

    /// Whether the bytes so far end inside a character, or may end inside a marker or a call.
    pub fn is_undecided(&self) -> bool {
        !self.characters.clone().finish().is_empty() || self.parser.as_ref().is_some_and(Parser::is_undecided)
    }

    /// See [`Parser::unfinished_call`].
    pub fn unfinished_call(&self) -> Option<String> {
        self.parser.as_ref()?.unfinished_call()
    }

    /// Takes a token's bytes. If they end the reply, it returns the reason.
    pub fn push(&mut self, bytes: &[u8], events: &mut Vec<Event>) -> Option<FinishReason> {
        let text = self.characters.push(bytes);
        self.read(text, Ending::Open, events);
        self.finish.clone()
    }

    /// Ends the reply and emits all text that was held back. Returns `reason`, unless that text shows a more precise one.
    pub fn end(&mut self, reason: FinishReason, events: &mut Vec<Event>) -> FinishReason {
        let text = std::mem::take(&mut self.characters).finish();
        self.read(text, if reason == FinishReason::End { Ending::Done } else { Ending::Cut }, events);
        add_content(self.stops.flush(), events);
        let reason =
            if reason == FinishReason::End && self.has_calls { FinishReason::ToolCalls } else { reason };
        self.finish.get_or_insert(reason).clone()
    }

    fn read(&mut self, text: String, ending: Ending, events: &mut Vec<Event>) {
        let mut parts = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.read(&text, ending, &mut parts),
            None => parts.push(Part::Content(text)),
        }
        for part in parts {
            match part {
                _ if self.finish.is_some() => return,
                Part::Reasoning(text) => events.push(Event::Reasoning(text)),
                Part::Content(text) => {
                    let (text, stop) = self.stops.push(&text);
                    add_content(text, events);
                    self.finish = stop.map(FinishReason::Stop);
                }
                Part::CallStart(name) => {
                    add_content(self.stops.flush(), events);
                    self.call_id = random_id();
                    events.push(Event::ToolCallStart { id: self.call_id.clone(), name });
                }
                Part::Arguments(text) => events.push(Event::ToolCallArguments(text)),
                Part::Call(call) => {
                    events.push(Event::ToolCall(ToolCall {
                        id: std::mem::take(&mut self.call_id),
                        name: call.name,
                        arguments: call.arguments,
                    }));
                    self.has_calls = true;
                    self.finish = (!self.parallel_calls).then_some(FinishReason::ToolCalls);
                }
            }
        }
    }
}

fn add_content(text: String, events: &mut Vec<Event>) {
    if !text.is_empty() {
        events.push(Event::Content(text));
    }
}
