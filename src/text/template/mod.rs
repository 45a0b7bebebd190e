//! Chat templates: from a list of messages to the prompt that the model was trained on.
//!
//! A template is a Jinja program from a downloaded file, so its size, its work and its output are limited, and
//! it can run in a process of its own (`isolation`).

mod builtin;
mod capabilities;
mod dialect;
mod isolation;
mod job;
mod json;
mod list;
mod output;
mod probe;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::Once;

use serde_json::{Map, Value as Json};

use self::capabilities::Capabilities;
pub use self::isolation::isolate_templates;
use self::job::{ChatInput, Job, Template};
use super::Tokenizer;
use crate::error::{FileCause, Result, notice};
use crate::gguf::Metadata;
use crate::size::MIB;

const MAX_SOURCE_BYTES: u64 = MIB;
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
}

impl ChatTemplate {
    /// Loads the template that `choice` gives, as the name of a built-in one or as Jinja source.
    ///
    /// Without a choice, it loads the model's own template, or ChatML with a warning if the model has none.
    pub fn choose(choice: Option<&str>, metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let choice = match choice {
            Some(choice) => choice,
            None => model_template(metadata)?,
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
        Ok(Self { template, capabilities, tools_warning: Once::new() })
    }

    /// The Jinja source.
    pub fn source(&self) -> &str {
        &self.template.source
    }

    /// The text of a chat. With `add_generation_prompt`, it ends where the assistant's next turn begins.
    pub fn render_chat(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if !chat.tools.is_empty() && !self.source().contains("tools") {
            self.tools_warning.call_once(|| notice(FileCause::TemplateIgnoresTools));
        }
        let chat = ChatInput {
            capabilities: self.capabilities,
            messages: chat.messages.into(),
            tools: chat.tools.into(),
            variables: Cow::Borrowed(chat.variables),
            add_generation_prompt,
        };
        let job = Job { template: Cow::Borrowed(&self.template), chat: Some(chat) };
        Ok(isolation::run(&job)?.text)
    }
}

/// The template in the model's file, or the name `chatml` if there is none.
fn model_template(metadata: &Metadata) -> Result<&str> {
    match metadata.get::<&str>("tokenizer.chat_template")? {
        Some(source) if !source.trim().is_empty() => Ok(source),
        _ => {
            notice(FileCause::NoTemplate);
            Ok("chatml")
        }
    }
}
