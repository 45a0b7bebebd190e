//! A chat whose last message is the start of the assistant's reply. The prompt ends with that message's text, to the
//! last space, and in the reasoning or the content, whichever the text ends in.

use serde_json::Value;

use super::job::Failure;
use super::message::Message;
use super::preamble::placeholder;
use super::render::Renderer;
use crate::text::reply::{Format, channel};

/// Returns the prompt in two parts: the text up to the last message, and that message with its markers.
pub fn render(renderer: Renderer, messages: &[Message]) -> Result<(String, String), Failure> {
    let renderer = Renderer { add_generation_prompt: true, ..renderer };
    let Some((prefill, history)) = messages.split_last() else {
        return Ok((renderer.render(&[])?, String::new()));
    };
    let format = renderer.template.format;
    let [open, close] = format.thinking;
    let Message { text, reasoning, .. } = prefill;
    // llama-server's `continue_final_message` can ask for the content although none has been written.
    let is_in_content = !text.is_empty() || prefill.fields.get("continue") == Some(&Value::from("content"));

    // The client may have written the markers itself. Then only the opening one may be missing.
    let start = text.trim_start();
    let has_opener = start.starts_with(open) || (format.has_channels && start.starts_with(channel::HEADER));
    let has_only_closer = renderer.template.can_reason
        && reasoning.is_empty()
        && text.split_once(close).is_some_and(|(before, _)| !before.contains(open));
    let is_plain = reasoning.is_empty() && !has_opener && !has_only_closer;
    if is_plain && is_in_content {
        return continue_content(renderer, history, prefill);
    }
    let mut prompt = renderer.render(history)?;
    if is_plain {
        return Ok((prompt, String::new()));
    }
    let before_block = without_reasoning_block(&prompt, format).len();
    if has_opener && reasoning.is_empty() {
        prompt.truncate(before_block);
        return Ok((prompt, start.into()));
    }

    let [mut reply, closing] = reasoning_delimiters(renderer);
    if prompt.trim_end().ends_with(open) {
        reply.clear();
    } else {
        prompt.truncate(before_block);
    }
    reply += reasoning;
    match start.strip_prefix(open) {
        Some(more_reasoning) => reply += more_reasoning,
        None if has_only_closer => reply += text,
        None if is_in_content => {
            // The whitespace before the closing marker is written once, also if the reasoning ends with it.
            let padding = &closing[..closing.len() - closing.trim_start().len()];
            reply.truncate(reply.strip_suffix(padding).unwrap_or(&reply).len());
            reply.extend([closing.as_str(), text]);
        }
        None => {}
    }
    Ok((prompt, reply))
}

/// The prompt for a prefill without reasoning. The template renders it as a finished message, since only then does it
/// write what comes before the content, and the text is cut where the content begins.
fn continue_content(
    renderer: Renderer,
    history: &[Message],
    prefill: &Message,
) -> Result<(String, String), Failure> {
    let placeholder = placeholder();
    let content = prefill.text.trim_start();
    // It is up to the template whether the content may begin with whitespace.
    let indent = &prefill.text[..prefill.text.len() - content.len()];
    let (indent, content) = if content.is_empty() { ("", indent) } else { (indent, content) };
    let mut messages = history.to_vec();
    messages.push(Message { text: format!("{indent}{placeholder}"), ..prefill.clone() });
    let mut prompt = Renderer { add_generation_prompt: false, ..renderer }.render(&messages)?;
    match prompt.find(&placeholder) {
        Some(start) => prompt.truncate(start),
        None => prompt = renderer.render(history)?,
    }
    if prompt.trim_end().ends_with(renderer.template.format.thinking[0]) {
        prompt += &renderer.template.format.end_of_thinking(false);
    }
    Ok((prompt, content.into()))
}

/// A prompt without the reasoning block that its generation prompt has opened, or has written empty.
fn without_reasoning_block<'a>(prompt: &'a str, format: &Format) -> &'a str {
    let [open, close] = format.thinking;
    let prompt = prompt.strip_suffix(format.after_reasoning.unwrap_or_default()).unwrap_or(prompt);
    let before_close = prompt.trim_end().strip_suffix(close).unwrap_or(prompt);
    before_close.trim_end().strip_suffix(open).unwrap_or(before_close)
}

/// The texts before the reasoning, and between it and the content. They have the whitespace that the template writes,
/// if it writes reasoning at all.
fn reasoning_delimiters(renderer: Renderer) -> [String; 2] {
    let format = renderer.template.format;
    let [open, close] = format.thinking;
    let mut variables = renderer.variables.clone();
    variables.extend(["enable_thinking", "thinking"].map(|name| (name.to_owned(), Value::Bool(true))));
    let renderer = Renderer { tools: &[], variables: &variables, add_generation_prompt: false, ..renderer };
    let reply = Message { reasoning: "probe_reasoning".into(), ..Message::new("assistant", "probe_content") };
    let text = renderer.render(&[Message::new("user", "?"), reply]).unwrap_or_default();
    let written = || {
        let (before, after) = text.split_once("probe_reasoning")?;
        let opening = &before[before.rfind(open)?..];
        let (closing, _) = after.split_once("probe_content")?;
        (opening.trim_end() == open && closing.contains(close)).then(|| [opening.into(), closing.into()])
    };
    // Gemma 4's opening marker ends in a word, and a line break follows it.
    let line_break = if open.ends_with(char::is_alphabetic) { "\n" } else { "" };
    written().unwrap_or_else(|| [format!("{open}{line_break}"), format.end_of_thinking(false)])
}
