//! Follows the tool calls of one streamed reply, and says what to send for each of their events.

use crate::session::Event;

#[derive(Debug, PartialEq, Eq)]
pub struct CallPiece {
    /// Which of the calls that were sent it is a part of.
    pub index: usize,
    /// The call's id and name, if this is its first piece.
    pub start: Option<(String, String)>,
    pub arguments: String,
}

#[derive(Clone, Default)]
pub struct CallStream {
    /// The id and the name of a call that has begun. They are held back until it has arguments, because clients run a
    /// call that was cut short before those as one without any.
    held: Option<(String, String)>,
    /// If a call is being sent, how many bytes of its arguments have been.
    sent_bytes: Option<usize>,
    started: usize,
    completed: usize,
}

impl CallStream {
    /// Returns `None` if there is nothing to send, as for any event that is not about a call.
    pub fn push(&mut self, event: Event) -> Option<CallPiece> {
        match event {
            Event::ToolCallStart { id, name } => {
                self.held = Some((id, name));
                self.sent_bytes = None;
                None
            }
            Event::ToolCallArguments(arguments) => self.piece(arguments),
            Event::ToolCall(call) => {
                let sent_bytes = self.sent_bytes.unwrap_or(0);
                if self.sent_bytes.is_none() {
                    self.held = Some((call.id, call.name));
                }
                let piece = self.piece(call.arguments.get(sent_bytes..).unwrap_or_default().into());
                self.sent_bytes = None;
                self.completed += 1;
                piece
            }
            _ => None,
        }
    }

    fn piece(&mut self, arguments: String) -> Option<CallPiece> {
        if arguments.is_empty() {
            return None;
        }
        let start = self.held.take();
        self.started += usize::from(start.is_some());
        *self.sent_bytes.get_or_insert(0) += arguments.len();
        Some(CallPiece { index: self.started.checked_sub(1)?, start, arguments })
    }

    /// Whether a part of a call has been sent that the model has not completed.
    pub fn has_incomplete_call(&self) -> bool {
        self.started > self.completed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::session::ToolCall;

    #[test]
    fn calls_are_sent_once_whether_they_come_whole_in_pieces_or_cut_short() {
        let start = |name: &str| Event::ToolCallStart { id: name.into(), name: name.into() };
        let more = |text: &str| Event::ToolCallArguments(text.into());
        let whole = |name: &str| {
            Event::ToolCall(ToolCall { id: name.into(), name: name.into(), arguments: "{\"x\":1}".into() })
        };
        let mut calls = CallStream::default();
        let mut send = |events: Vec<Event>| {
            let text = |piece: CallPiece| {
                let name = piece.start.map(|(_, name)| name).unwrap_or_default();
                format!("{}{name}{}", piece.index, piece.arguments)
            };
            let pieces: Vec<_> = events.into_iter().filter_map(|event| calls.push(event)).map(text).collect();
            (pieces.join(" "), calls.has_incomplete_call())
        };
        assert_eq!(send(vec![whole("a")]), (r#"0a{"x":1}"#.into(), false));
        assert_eq!(
            send(vec![start("b"), more("{\"x\""), more(":1}"), whole("b")]),
            (r#"1b{"x" 1:1}"#.into(), false)
        );
        assert_eq!(send(vec![start("c"), start("d"), whole("d")]), (r#"2d{"x":1}"#.into(), false));
        assert_eq!(
            send(vec![start("e"), more("{"), start("f"), whole("f")]),
            (r#"3e{ 4f{"x":1}"#.into(), true)
        );
    }
}
