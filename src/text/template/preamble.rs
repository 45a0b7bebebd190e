//! A *preamble* is the content that an assistant writes before its tool calls. Some templates leave it out, or put it
//! after the results. They render the calls without it, and it is then inserted where the model wrote it.

use std::hash::{BuildHasher, RandomState};
use std::mem::take;

use super::capabilities::{Capabilities, ReasoningField, Workaround};
use super::message::{Message, function_name};
use crate::text::reply::{Format, channel};

/// A call's opener is at most this far before the function's name.
const MAX_OPENER_BYTES: usize = 128;

/// A word that no chat contains, by which a place in the rendered text is found.
pub fn placeholder() -> String {
    format!("p{:016x}", RandomState::new().hash_one(0))
}

pub struct Preambles {
    placeholder: String,
    /// A text is taken out when it has been inserted.
    texts: Vec<String>,
}

impl Preambles {
    /// Takes the preambles that the template would not show out of the messages. The name of the call that follows each
    /// gets a prefix: the placeholder, the preamble's number, and an underscore.
    pub fn take_from(messages: &mut [Message], capabilities: &Capabilities) -> Self {
        let mut preambles = Self { placeholder: placeholder(), texts: Vec::new() };
        let mut is_past = false;
        for message in messages.iter_mut().rev().filter(|message| message.is("assistant")) {
            let Some(call) = message.calls.first_mut() else {
                is_past = true;
                continue;
            };
            // gpt-oss's template writes the content in place of the reasoning, and refuses a call that has both.
            let has_both =
                capabilities.reasoning_field == ReasoningField::Thinking && !message.reasoning.is_empty();
            let is_lost = capabilities.needs(Workaround::InsertPreambles)
                || (capabilities.needs(Workaround::InsertPastPreambles) && (is_past || has_both));
            if is_lost && !message.text.is_empty() {
                let name =
                    format!("{}{}_{}", preambles.placeholder, preambles.texts.len(), function_name(call));
                call["function"]["name"] = name.into();
                preambles.texts.push(take(&mut message.text));
            }
        }
        preambles
    }

    /// Puts each preamble before the opener of its call, and removes the prefixes of the names.
    pub fn insert_into(mut self, rendered: String, format: &Format) -> String {
        if self.texts.is_empty() {
            return rendered;
        }
        let mut pieces = rendered.split(&self.placeholder);
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (number, rest) = piece.split_once('_').unwrap_or(("", piece));
            let preamble = number.parse().ok().and_then(|number: usize| self.texts.get_mut(number)).map(take);
            if let Some(preamble) = preamble.filter(|preamble| !preamble.trim().is_empty())
                && let Some(start) = last_opener(&text, format)
            {
                let inserted = if format.has_channels {
                    let [_, end] = format.thinking;
                    [channel::HEADER, "commentary", channel::BODY, &preamble, end, channel::START].concat()
                } else if text[..start].ends_with('\n') {
                    preamble + "\n"
                } else {
                    preamble
                };
                text.insert_str(start, &inserted);
            }
            text += rest;
        }
        text
    }
}

/// Where the call begins whose name comes right after `text`.
fn last_opener(text: &str, format: &Format) -> Option<usize> {
    let from = text.floor_char_boundary(text.len().saturating_sub(MAX_OPENER_BYTES));
    let find = |markers: &[&str]| markers.iter().find_map(|marker| text[from..].rfind(marker));
    let start = from + find(format.openers).or_else(|| find(format.unmarked_starts))?;
    Some(text[..start].trim_end_matches(' ').len())
}
