//! From the bytes of a reply to its events: UTF-8, then the parser, then stop strings.

use super::{Event, Finish};
use crate::text::Utf8Stream;
use crate::text::reply::{Parser, Part, Stops};

pub struct Transcript {
    characters: Utf8Stream,
    /// `None` for raw text.
    parser: Option<Parser>,
    stops: Stops,
    allows_several_calls: bool,
    has_calls: bool,
    /// Once it is known, there are no more events.
    finish: Option<Finish>,
}

impl Transcript {
    pub fn new(parser: Option<Parser>, stops: Stops, allows_several_calls: bool) -> Self {
        let characters = Utf8Stream::default();
        Self { characters, parser, stops, allows_several_calls, has_calls: false, finish: None }
    }

    pub fn is_reasoning(&self) -> bool {
        self.parser.as_ref().is_some_and(Parser::is_reasoning)
    }

    /// Whether the bytes so far end inside a character, or may end inside a marker or a call.
    pub fn is_undecided(&self) -> bool {
        !self.characters.clone().finish().is_empty() || self.parser.as_ref().is_some_and(Parser::is_undecided)
    }

    /// Takes a token's bytes, and says if they end the reply.
    pub fn push(&mut self, bytes: &[u8], events: &mut Vec<Event>) -> Option<Finish> {
        let text = self.characters.push(bytes);
        self.read(text, false, events);
        self.finish.clone()
    }

    /// Gives up all that was held back, which may show a better reason for the end than `reason`.
    pub fn end(&mut self, reason: Finish, events: &mut Vec<Event>) -> Finish {
        let text = std::mem::take(&mut self.characters).finish();
        self.read(text, true, events);
        add_content(self.stops.flush(), events);
        let reason = if reason == Finish::End && self.has_calls { Finish::ToolCalls } else { reason };
        self.finish.get_or_insert(reason).clone()
    }

    fn read(&mut self, text: String, is_ended: bool, events: &mut Vec<Event>) {
        let mut parts = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.push(&text, is_ended, &mut parts),
            None => parts.push(Part::Content(text)),
        }
        for part in parts {
            match part {
                _ if self.finish.is_some() => return,
                Part::Reasoning(text) => events.push(Event::Reasoning(text)),
                Part::Content(text) => {
                    let (text, stop) = self.stops.push(&text);
                    add_content(text, events);
                    self.finish = stop.map(Finish::Stop);
                }
                Part::Call(call) => {
                    add_content(self.stops.flush(), events);
                    events.push(Event::ToolCall { name: call.name, arguments: call.arguments });
                    self.has_calls = true;
                    self.finish = (!self.allows_several_calls).then_some(Finish::ToolCalls);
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
