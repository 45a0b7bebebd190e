//! Reads the header of a message in gpt-oss's format, which the model often gets wrong.

use super::calls::{Ending, MAX_WORD_BYTES};
use super::formats::channel::{BODY, END, HEADER, RECIPIENT, ROLE, START};
use super::tools::Tool;

/// What follows a header.
pub enum Message<'a> {
    Reasoning,
    Content,
    /// The arguments of the tool of this name.
    Call(&'a str),
    /// The header was given up, and another follows.
    Nothing,
}

/// Reads the header at the start of `text`. Returns its length and what follows it, or `None` if more text is needed.
pub fn read_header<'a>(text: &'a str, ending: Ending, tools: &[Tool]) -> Option<(usize, Message<'a>)> {
    let window = &text[..text.floor_char_boundary(MAX_WORD_BYTES)];
    let ends = [BODY, END, ROLE].map(|marker| Some((window[1..].find(marker)? + 1, marker)));
    let Some((length, marker)) = ends.into_iter().flatten().min() else {
        let is_long = text.len() >= MAX_WORD_BYTES;
        return (is_long || ending != Ending::Open).then(|| without_body_marker(window, is_long, ending));
    };
    let header = &text[..length];
    if marker != BODY {
        let (at, message) = without_body_marker(header, false, Ending::Cut);
        return Some(if matches!(message, Message::Nothing) { (length, message) } else { (at, message) });
    }
    let channel = header.rsplit_once(HEADER).map_or("", |(_, after)| first_word(after));
    let is_analysis =
        channel.starts_with("analysis") || !channel.is_empty() && "analysis".starts_with(channel);
    let message = match recipient(header) {
        Some(recipient) => match tool_name(recipient, tools) {
            Some(_) if tools.is_empty() => Message::Content,
            Some(name) => Message::Call(name),
            // It is for a tool that the model knows from its training, such as `python`, and not for the user.
            None => Message::Reasoning,
        },
        None if is_analysis => Message::Reasoning,
        None => Message::Content,
    };
    Some((length + BODY.len(), message))
}

/// Decides where the message begins in a text that starts as a header but lacks the marker that ends one.
fn without_body_marker(text: &str, is_long: bool, ending: Ending) -> (usize, Message<'static>) {
    let rest = text.strip_prefix(START).or(text.strip_prefix(ROLE)).unwrap_or(text);
    let rest = rest.strip_prefix(HEADER).or(rest.strip_prefix(RECIPIENT)).unwrap_or(rest);
    let start_of = |body: &str| text.len() - body.len();
    let has_text = |body: &&str| !BODY.starts_with(body.trim());
    if recipient(text).is_some() && (is_long || text.contains('{')) {
        // A damaged call stays text, as it does in other formats.
        (start_of(rest), Message::Content)
    } else if let Some(body) = rest.strip_prefix("analysis").filter(has_text) {
        (start_of(body), Message::Reasoning)
    } else if let Some(body) = rest.strip_prefix("final").filter(has_text) {
        (start_of(body), Message::Content)
    } else if is_long && text.contains(HEADER) {
        (start_of(rest), Message::Reasoning)
    } else if is_long || ending == Ending::Done && rest.trim().contains(' ') {
        (start_of(rest), Message::Content)
    } else {
        (text.len(), Message::Nothing)
    }
}

fn first_word(text: &str) -> &str {
    text.trim_start().split(|next: char| next == '<' || next.is_whitespace()).next().unwrap_or_default()
}

/// Whom the message is for, unless that is the user. It may stand after the role or after the channel.
fn recipient(header: &str) -> Option<&str> {
    let mut names = header.split(RECIPIENT).skip(1).map(first_word);
    names.find(|name| !["assistant", "user", "all", ""].contains(&name.trim_end_matches(['?', '.'])))
}

/// The name of the request's tool that a recipient stands for, or of one that the model has made up.
fn tool_name<'a>(recipient: &'a str, tools: &[Tool]) -> Option<&'a str> {
    let name = recipient.strip_prefix("functions.").unwrap_or(recipient);
    // If the model leaves out a marker or a space, the next word of the header sticks to the name.
    let meant =
        ["", "commentary", "analysis", "json", "code", "?"].iter().filter_map(|word| name.strip_suffix(word));
    let known = meant.into_iter().find(|&name| tools.iter().any(|tool| tool.name == name));
    known.or((name != recipient && !name.is_empty()).then_some(name))
}
