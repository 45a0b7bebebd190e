//! Renders a chat, and checks that the text shows all of it.
//!
//! The workarounds that were detected at load cover the usual chats. If a template still fails on a chat, or leaves out a
//! part of it, the chat is rendered again with more of them. If that does not help, the request is refused.

use serde_json::{Map, Value};

use super::capabilities::Workaround::*;
use super::capabilities::{Capabilities, Workaround};
use super::job::{Compiled, Failure};
use super::message::{Message, function_name};
use super::preamble::Preambles;
use super::{Chat, history, tools, variables};

/// Each attempt adds one of these sets of workarounds. After the last, the chat is only the user's and the assistant's
/// text in turns, which every chat template takes.
const FALLBACKS: [&[Workaround]; 4] = [
    &[],
    &[UserFirst],
    &[
        MergeLeadingSystem,
        LaterSystemAsUser,
        LaterDeveloperAsUser,
        MergeUsers,
        MergeAssistants,
        DropEmptyAssistant,
        OrphanResultsAsUser,
        FillResults,
        WrapArguments,
    ],
    &[SystemAsUser, ToolsAsText, CallsAsText, ResultsAsUser],
];

/// A template, and all that it is given besides the messages.
#[derive(Clone, Copy)]
pub struct Renderer<'a> {
    pub template: &'a Compiled,
    pub capabilities: Capabilities,
    pub tools: &'a [Value],
    pub variables: &'a Map<String, Value>,
    pub add_generation_prompt: bool,
}

impl Renderer<'_> {
    /// The text of a chat, with whatever workarounds it takes.
    pub fn render(self, messages: &[Message]) -> Result<String, Failure> {
        match self.attempt(messages) {
            Err(failure) if !failure.is_limit() => self.fall_back(messages, failure),
            outcome => outcome,
        }
    }

    fn fall_back(self, messages: &[Message], failure: Failure) -> Result<String, Failure> {
        // A chat of one message shows whether the variables are at fault, or the tools.
        let question = [Message::new("user", "?")];
        let works = |renderer: &Renderer| renderer.attempt(&question).is_ok();
        let mut candidates =
            std::iter::once(self.variables.clone()).chain(variables::with_other_efforts(self.variables));
        let accepted = candidates.find(|variables| works(&Renderer { variables, tools: &[], ..self }));
        let Some(variables) = accepted else { return Err(failure) };
        let mut renderer = Renderer { variables: &variables, ..self };
        if !self.capabilities.shows_chats {
            return renderer.attempt(messages);
        }
        let for_tools: [&[Workaround]; 3] = [&[], &[SimplifySchemas], &[ToolsAsText]];
        renderer = for_tools.iter().map(|more| renderer.with(more)).find(works).unwrap_or(renderer);

        let mut first_failure = None;
        for more in FALLBACKS {
            renderer = renderer.with(more);
            match renderer.attempt(messages) {
                Err(failure) if !failure.is_limit() => first_failure.get_or_insert(failure),
                outcome => return outcome,
            };
        }
        Err(first_failure.unwrap_or(failure))
    }

    pub fn with(self, workarounds: &[Workaround]) -> Self {
        Self { capabilities: self.capabilities.with(workarounds), ..self }
    }

    /// Renders a chat with the present workarounds. It is a failure if the text leaves out a part of it.
    fn attempt(&self, messages: &[Message]) -> Result<String, Failure> {
        let messages = self.rewrite(messages);
        let text = self.write(messages.clone())?;
        if !self.capabilities.shows_chats {
            return Ok(text);
        }
        let mut names = self.tools.iter().map(function_name);
        let omitted = match names.find(|name| !text.contains(longest_phrase(name))) {
            Some(name) => format!("the tool {name:?}"),
            None => match self.omitted_message(&messages, &text) {
                Some(Message { index: Some(index), role, .. }) => {
                    format!("messages[{index}], which has the role {role:?}")
                }
                Some(Message { role, .. }) => format!("the {role} message that was added for it"),
                None => return Ok(text),
            },
        };
        Err(Failure::BadChat(format!(
            "the chat template leaves out {omitted}; remove it, or use another template"
        )))
    }

    /// A template may change a text, as when it removes the reasoning from it. So if a message seems to be missing, the
    /// chat is rendered once more with a plain word for each text, and that decides.
    fn omitted_message<'m>(&self, messages: &'m [Message], text: &str) -> Option<&'m Message> {
        first_missing(messages, text, true)?;
        let mut labelled = messages.to_vec();
        for (index, message) in labelled.iter_mut().enumerate() {
            message.text =
                if message.text.trim().is_empty() { String::new() } else { format!("text_{index}_") };
            message.parts = None;
            for (number, call) in message.calls.iter_mut().enumerate() {
                call["function"]["name"] = format!("call_{index}_{number}_").into();
            }
        }
        let text = self.write(labelled.clone()).ok()?;
        Some(&messages[first_missing(&labelled, &text, false)?])
    }

    pub fn rewrite(&self, messages: &[Message]) -> Vec<Message> {
        let format = self.template.format;
        history::rewrite(
            messages.to_vec(),
            self.tools,
            &self.capabilities,
            format,
            self.add_generation_prompt,
        )
    }

    /// Runs the template on messages that have been rewritten.
    pub fn write(&self, mut messages: Vec<Message>) -> Result<String, Failure> {
        let preambles = Preambles::take_from(&mut messages, &self.capabilities);
        let messages: Vec<Value> =
            messages.into_iter().map(|message| self.capabilities.adapt_message(message)).collect();
        let tools = tools::adapt(self.tools, &self.capabilities);
        let chat = Chat { messages: &messages, tools: &tools, variables: self.variables };
        let text = self.template.run(&chat, self.add_generation_prompt)?;
        Ok(preambles.insert_into(text, self.template.format))
    }
}

/// The index of the first message whose content or calls `text` does not show. With `in_order`, each must come after the
/// one before it, except that the system messages at the start may be anywhere.
pub fn first_missing(messages: &[Message], text: &str, in_order: bool) -> Option<usize> {
    let leading = messages.iter().take_while(|message| message.is_system()).count();
    let mut rest = text;
    messages.iter().enumerate().position(|(index, message)| {
        let texts = std::iter::once(message.text.as_str()).chain(message.calls.iter().map(function_name));
        !texts.map(longest_phrase).all(|phrase| {
            if index >= leading
                && let Some(start) = rest.find(phrase)
            {
                rest = &rest[start + phrase.len()..];
                return true;
            }
            (index < leading || !in_order) && text.contains(phrase)
        })
    })
}

/// The longest run of words in a text. It is still there after a template has trimmed the text or escaped it as JSON.
fn longest_phrase(text: &str) -> &str {
    let phrases =
        text.split(|character: char| !character.is_alphanumeric() && !matches!(character, ' ' | '_'));
    phrases.map(str::trim).max_by_key(|phrase| phrase.len()).unwrap_or_default()
}
