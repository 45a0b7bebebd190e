//! Rewrites a chat's history so that a template takes it and shows all of its text.
//!
//! A client sends the history again with each turn. So no text moves to an earlier turn than the one before it, and the
//! prompt keeps the prefix that the prompt cache has.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::Value;

use super::capabilities::Capabilities;
use super::capabilities::Workaround::*;
use super::message::{Message, append_paragraph};
use super::{calls, tools};
use crate::text::reply::{Format, channel};

/// The result of a call that has none in the history.
const NO_RESULT: &str = "[no result]";
/// The assistant's message where a template requires one and the history has none. Mistral's refuse an empty one.
const ACKNOWLEDGEMENT: &str = "OK.";

/// Applies the workarounds that `capabilities` names. `awaits_reply` says that the assistant's turn comes next.
pub fn rewrite(
    mut messages: Vec<Message>,
    tools: &[Value],
    capabilities: &Capabilities,
    format: &Format,
    awaits_reply: bool,
) -> Vec<Message> {
    if format.has_channels {
        let replies = messages.iter_mut().filter(|message| message.is("assistant"));
        replies.for_each(|message| remove_channel_headers(message, format));
    }
    if capabilities.needs(DropEmptyAssistant) {
        messages.retain(|message| {
            let is_empty =
                message.text.is_empty() && message.reasoning.is_empty() && message.calls.is_empty();
            !(message.is("assistant") && is_empty)
        });
    }
    let mut messages = pair_calls_with_results(messages, capabilities, awaits_reply);
    let rest = messages.split_off(messages.iter().take_while(|message| message.is_system()).count());
    let mut system = messages;
    let mut turns = rewrite_turns(rest, capabilities, format);

    if capabilities.needs(ToolsAsText) && !tools.is_empty() {
        let description = tools::describe(tools, format);
        match system.last_mut() {
            Some(message) => message.append(&description),
            None => system.push(Message::new("system", description)),
        }
    }
    let is_user = |message: &Message| message.is("user");
    let host = if capabilities.needs(SystemAsUser) {
        Some(turns.first().is_some_and(is_user).then_some(0))
    } else if capabilities.needs(SystemInLastUser) && !turns.last().is_some_and(is_user) {
        Some(turns.iter().rposition(is_user))
    } else {
        None
    };
    if host.is_some() || capabilities.needs(MergeLeadingSystem) {
        system = Vec::from_iter(system.into_iter().reduce(|mut first, later| {
            first.merge(later);
            first
        }));
    }
    if let Some(host) = host
        && let Some(mut message) = system.pop()
    {
        message.role = "user".into();
        if let Some(index) = host {
            message.merge(turns.remove(index));
        }
        turns.insert(host.unwrap_or(0), message);
    }
    let starts_with_calls = turns.first().is_some_and(|first| !first.calls.is_empty());
    if (capabilities.needs(UserFirst) && !turns.first().is_some_and(is_user))
        || (capabilities.needs(UserBeforeFirstCalls) && starts_with_calls)
    {
        system.push(Message::new("user", ""));
    }
    system.extend(turns);
    system
}

/// Rewrites the messages that follow the system messages at the start.
fn rewrite_turns(messages: Vec<Message>, capabilities: &Capabilities, format: &Format) -> Vec<Message> {
    let mut turns: Vec<Message> = Vec::with_capacity(messages.len());
    let mut follows_result = false;
    for mut message in messages {
        let is_unsupported = (message.is("system") && capabilities.needs(LaterSystemAsUser))
            || (message.is("developer") && capabilities.needs(LaterDeveloperAsUser));
        if is_unsupported {
            if message.text.is_empty() {
                continue;
            }
            message = tagged_user_message(&message, "system");
            if follows_result
                && capabilities.needs(LaterSystemInResult)
                && let Some(result) = turns.last_mut()
            {
                result.append(&message.text);
                continue;
            }
        }
        let is_further_result = follows_result && message.is("tool");
        follows_result = message.is("tool");
        if message.is("tool") && capabilities.needs(ResultsAsUser) {
            message = tagged_user_message(&message, "tool_response");
        }
        if !message.calls.is_empty() && capabilities.needs(CallsAsText) {
            let written = calls::write(&take(&mut message.calls), format);
            message.append(&written);
        }

        let merges = match message.role.as_str() {
            "user" => is_further_result || capabilities.needs(MergeUsers),
            "assistant" => capabilities.needs(MergeAssistants),
            _ => false,
        };
        match turns.last_mut() {
            Some(last) if merges && last.role == message.role => last.merge(message),
            Some(last)
                if last.is("tool") && message.is("user") && capabilities.needs(AssistantAfterResult) =>
            {
                turns.extend([Message::new("assistant", ACKNOWLEDGEMENT), message]);
            }
            _ => turns.push(message),
        }
    }
    turns
}

/// A user message with another message's text, between tags that say what it is.
fn tagged_user_message(message: &Message, tag: &str) -> Message {
    Message { index: message.index, ..Message::new("user", format!("<{tag}>\n{}\n</{tag}>", message.text)) }
}

/// Puts the results of each message's calls after it, in the order of the calls. Most templates write no ids, so only
/// the order tells the model which result belongs to which call.
fn pair_calls_with_results(
    messages: Vec<Message>,
    capabilities: &Capabilities,
    awaits_reply: bool,
) -> Vec<Message> {
    let converts_orphans = capabilities.needs(OrphanResultsAsUser);
    let mut paired = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut caller) = messages.next() {
        let mut others = Vec::new();
        if caller.calls.is_empty() {
            others.push(caller);
        } else {
            // A template that refuses a result without its call also refuses one with other messages in between.
            let belongs = |next: &Message| {
                next.is("tool") || (converts_orphans && !next.is("assistant") && next.calls.is_empty())
            };
            others.extend(std::iter::from_fn(|| messages.next_if(belongs)));
            let is_left_open = !awaits_reply && others.is_empty() && messages.peek().is_none();
            let mut results = take_results(&caller.calls, &mut others);

            let splits = capabilities.needs(SplitCalls) && results.len() > 1;
            let fills_all = (splits || capabilities.needs(FillResults)) && !is_left_open;
            // A gap before a result is always filled, or that result would seem to answer the wrong call.
            let filled = if fills_all {
                results.len()
            } else {
                results.iter().rposition(Option::is_some).unwrap_or(0)
            };
            for (result, call) in results.iter_mut().zip(&caller.calls).take(filled) {
                result.get_or_insert_with(|| Message::result(call, NO_RESULT));
            }
            if splits {
                for (call, result) in take(&mut caller.calls).into_iter().zip(results) {
                    let next = Message { index: caller.index, ..Message::new("assistant", "") };
                    paired.push(Message { calls: vec![call], ..std::mem::replace(&mut caller, next) });
                    paired.extend(result);
                }
            } else {
                paired.push(caller);
                paired.extend(results.into_iter().flatten());
            }
        }
        for message in others {
            let is_orphan = converts_orphans && message.is("tool");
            paired.push(if is_orphan { tagged_user_message(&message, "tool_response") } else { message });
        }
    }
    paired
}

/// Removes from `messages` the result of each call, if it has one.
///
/// Results are matched by id. If that leaves over both a call and a result, the ids are of no use, and the order counts.
fn take_results(calls: &[Value], messages: &mut Vec<Message>) -> Vec<Option<Message>> {
    let mut unanswered: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (position, call) in calls.iter().enumerate() {
        if let Some(id) = call["id"].as_str() {
            unanswered.entry(id).or_default().push_back(position);
        }
    }
    let results = messages.iter().filter(|message| message.is("tool"));
    let mut positions: Vec<Option<usize>> =
        results.map(|result| unanswered.get_mut(result.call_id()?)?.pop_front()).collect();
    if positions.contains(&None) && positions.iter().flatten().count() < calls.len() {
        positions = (0..calls.len()).map(Some).collect();
    }

    let mut positions = positions.into_iter();
    let mut results = vec![None; calls.len()];
    for message in take(messages) {
        match if message.is("tool") { positions.next().flatten() } else { None } {
            Some(position) => results[position] = Some(message),
            None => messages.push(message),
        }
    }
    results
}

/// gpt-oss's template refuses a message that holds a channel's header. A whole reply with its headers is split into
/// reasoning and content. Any other header, such as a quoted one, gets a space that makes it ordinary text.
fn remove_channel_headers(message: &mut Message, format: &Format) {
    let [open, _] = format.thinking;
    let text = take(&mut message.text);
    let reply = text.strip_prefix(open).and_then(|rest| rest.split_once(&format.end_of_thinking(false)));
    let (reasoning, content) = reply.unwrap_or(("", text.strip_prefix(channel::FINAL).unwrap_or(&text)));
    append_paragraph(&mut message.reasoning, reasoning);
    let as_text = |text: &str| text.replace(channel::HEADER, "<|channel |>");
    message.reasoning = as_text(&message.reasoning);
    message.text = as_text(content);
}
