//! Chat templates: from a list of messages to the prompt that the model was trained on.
//!
//! A template is a Jinja program from a downloaded file, so its size, its work and its output are limited, and
//! it can run in a process of its own (`isolation`).
//!
//! Templates refuse or leave out parts of the chats that clients send. `probe` finds out which when a template is
//! loaded, `history` and `tools` rewrite each chat to suit it, and `render` checks that nothing was lost.

mod builtin;
mod calls;
mod capabilities;
mod dialect;
mod history;
mod isolation;
mod job;
mod json;
mod list;
mod message;
mod output;
mod preamble;
mod prefill;
mod probe;
mod render;
#[cfg(test)]
mod tests;
mod tools;
mod variables;

use std::borrow::Cow;
use std::sync::Once;

use serde_json::{Map, Value as Json};

use self::capabilities::Capabilities;
pub use self::isolation::isolate_templates;
use self::job::{ChatInput, Ending, Job, JobOutput, Template};
use super::{Special, Tokenizer};
use crate::error::{FileCause, Result, fail, notice};
use crate::gguf::Metadata;
use crate::size::MIB;

const MAX_SOURCE_BYTES: u64 = MIB;
/// How deep the JSON of a message, a tool or a variable may be nested.
const MAX_DEPTH: usize = 120;
/// How much of an unknown template name an error quotes.
const MAX_QUOTED_BYTES: usize = 80;

/// A conversation, with messages and tools in the JSON format of OpenAI's chat completions.
#[derive(Clone, Copy)]
pub struct Chat<'a> {
    pub messages: &'a [Json],
    pub tools: &'a [Json],
    /// Further variables for the template, such as `enable_thinking`. llama.cpp calls them template kwargs.
    pub variables: &'a Map<String, Json>,
}

/// A Jinja template that renders as it does in Python's `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    template: Template,
    capabilities: Capabilities,
    tools_warning: Once,
    messages_warning: Once,
}

impl ChatTemplate {
    /// Loads the template that `choice` gives, as the name of a built-in one or as Jinja source.
    ///
    /// Without a choice, it loads the model's own template. If the model has none, a warning says what is used.
    pub fn choose(choice: Option<&str>, metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let choice = match choice {
            Some(choice) => choice,
            None => model_template(metadata, tokenizer)?,
        };
        // Some GGUF files also hold only a name where the source should be.
        if let Some(source) = builtin::source(choice.trim()) {
            return Self::from_source(&source, tokenizer);
        }
        if !choice.contains('{') {
            let name = choice[..choice.floor_char_boundary(MAX_QUOTED_BYTES)].to_owned();
            let known = builtin::names().map(String::from).collect();
            return Err(FileCause::UnknownTemplateName { name, known }.into());
        }
        Self::from_source(choice, tokenizer)
    }

    /// Compiles a template and detects its capabilities. The tokenizer gives it `bos_token` and `eos_token`.
    pub fn from_source(jinja: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if jinja.len() as u64 > MAX_SOURCE_BYTES {
            return Err(FileCause::TemplateTooLarge { limit_bytes: MAX_SOURCE_BYTES }.into());
        }
        let template = Template {
            source: jinja.into(),
            bos_token: tokenizer.bos_text(),
            eos_token: tokenizer.eos_text(),
        };
        let job = Job { template: Cow::Borrowed(&template), chat: None };
        let capabilities = isolation::run(&job)?.capabilities;
        Ok(Self { template, capabilities, tools_warning: Once::new(), messages_warning: Once::new() })
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.template.source
    }

    /// The text of a chat. With `add_generation_prompt`, it ends where the assistant's next turn begins.
    pub fn render_chat(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        let ending = if add_generation_prompt { Ending::GenerationPrompt } else { Ending::AfterLastMessage };
        Ok(self.render(chat, ending)?.text)
    }

    /// The text of a chat whose last message is the start of the assistant's turn. It ends where that message does.
    /// The number is the offset in it at which that message begins, with any markers of reasoning that it was given.
    pub fn render_prefill(&self, chat: &Chat) -> Result<(String, usize)> {
        let output = self.render(chat, Ending::Prefill)?;
        Ok((output.text, output.prefill_start))
    }

    fn render(&self, chat: &Chat, ending: Ending) -> Result<JobOutput> {
        let mut values = chat.messages.iter().chain(chat.tools).chain(chat.variables.values());
        if values.any(|value| is_deeper_than(value, MAX_DEPTH)) {
            fail!(
                Input,
                "a message, tool or variable is nested more than {MAX_DEPTH} levels deep; flatten it"
            );
        }
        let input = ChatInput {
            capabilities: self.capabilities,
            messages: chat.messages.into(),
            tools: chat.tools.into(),
            variables: Cow::Borrowed(chat.variables),
            ending,
        };
        let output = isolation::run(&Job { template: Cow::Borrowed(&self.template), chat: Some(input) })?;
        if !self.capabilities.shows_chats && !chat.tools.is_empty() && !self.source().contains("tools") {
            self.tools_warning.call_once(|| notice(FileCause::TemplateIgnoresTools));
        }
        if output.omits_messages {
            let warn = || tracing::warn!("the chat template does not show all messages to the model");
            self.messages_warning.call_once(warn);
        }
        Ok(output)
    }
}

fn is_deeper_than(value: &Json, levels: usize) -> bool {
    let is_too_deep = |inner: &Json| is_deeper_than(inner, levels - 1);
    match value {
        Json::Array(items) => levels == 0 || items.iter().any(is_too_deep),
        Json::Object(fields) => levels == 0 || fields.values().any(is_too_deep),
        _ => false,
    }
}

/// The template in the model's file. If there is none, it is that of the model's family, or else the name `chatml`.
fn model_template<'a>(metadata: &'a Metadata, tokenizer: &Tokenizer) -> Result<&'a str> {
    if let Some(source) = metadata.get::<&str>("tokenizer.chat_template")?
        && !source.trim().is_empty()
    {
        return Ok(source);
    }
    let architecture = metadata.get::<&str>("general.architecture")?;
    for (family, marker, source) in builtin::FAMILIES.into_iter().chain(builtin::NAMED_FAMILIES) {
        if architecture == Some(family) && tokenizer.encode(marker, Special::Parse)?.len() == 1 {
            tracing::warn!("the model has no chat template, so the built-in one for {family} is used");
            return Ok(source);
        }
    }
    notice(FileCause::NoTemplate);
    Ok("chatml")
}
