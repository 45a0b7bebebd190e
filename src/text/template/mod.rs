//! Chat templates: from a list of messages to the prompt that the model was trained on.

mod capabilities;
mod dialect;
mod isolation;
mod job;
mod json;
mod list;
mod named;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::Once;

use serde_json::{Map, Value as Json};

use self::capabilities::Capabilities;
pub use self::isolation::isolate_templates;
use self::job::{Job, Program, Turn};
use super::Tokenizer;
use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::size::{MIB, Size};

/// A template is a program from a downloaded file, so its size, its work and its output are limited.
const MAX_SOURCE: Size = Size(MIB);

const REMEDY: &str = "--chat-template gives another template";

/// A conversation, in the shapes of OpenAI's chat completions.
#[derive(Clone, Copy)]
pub struct Chat<'a> {
    pub messages: &'a [Json],
    pub tools: &'a [Json],
    /// More for the template to see, such as `enable_thinking`.
    pub variables: &'a Map<String, Json>,
}

/// A Jinja template that renders as it does in Python's `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    program: Program,
    capabilities: Capabilities,
    tools_warning: Once,
}

impl ChatTemplate {
    /// The user's choice, which is a name or Jinja. Without one, the model's own template, or else ChatML with a
    /// warning.
    pub fn choose(choice: Option<&str>, metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let own = || metadata.get::<&str>("tokenizer.chat_template");
        let choice = match choice {
            Some(choice) => choice,
            None => own()?.filter(|source| !source.trim().is_empty()).unwrap_or_else(|| {
                tracing::warn!(
                    "the model has no chat template, so ChatML is used; --chat-template gives another"
                );
                "chatml"
            }),
        };
        // Some files, too, hold only a name.
        match named::source(choice.trim()) {
            Some(jinja) => Self::from_source(&jinja, tokenizer),
            None if choice.contains('{') => Self::from_source(choice, tokenizer),
            None => fail!(
                Input,
                "the chat template {:?} is not Jinja, nor one of the names that --chat-template knows: {}",
                &choice[..choice.floor_char_boundary(80)],
                Vec::from_iter(named::names()).join(", ")
            ),
        }
    }

    /// Checks a template. The tokenizer gives it `bos_token` and `eos_token`.
    pub fn from_source(jinja: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if jinja.len() as u64 > MAX_SOURCE.0 {
            fail!(Model, "the chat template is larger than the limit of {MAX_SOURCE}; {REMEDY}");
        }
        let [bos_token, eos_token] = tokenizer.bos_and_eos_text().map(String::from);
        let program = Program { source: jinja.into(), bos_token, eos_token };
        let job = Job { program: Cow::Borrowed(&program), turn: None };
        let (capabilities, _) = isolation::run(&job).map_err(Error::Model)?;
        Ok(Self { program, capabilities, tools_warning: Once::new() })
    }

    /// The Jinja text.
    pub fn source(&self) -> &str {
        &self.program.source
    }

    /// The text of a chat. With `add_generation_prompt`, it ends where the assistant's next turn begins.
    pub fn render_chat(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if !chat.tools.is_empty() && !self.source().contains("tools") {
            self.tools_warning.call_once(|| {
                tracing::warn!("the chat template does not show tools to the model; {REMEDY}");
            });
        }
        let turn = Turn {
            capabilities: self.capabilities,
            messages: chat.messages.into(),
            tools: chat.tools.into(),
            variables: Cow::Borrowed(chat.variables),
            add_generation_prompt,
        };
        // A template that compiled fails for what it was given, as a rule.
        let job = Job { program: Cow::Borrowed(&self.program), turn: Some(turn) };
        isolation::run(&job).map(|(_, text)| text).map_err(Error::Input)
    }

    /// The text that asks for the assistant's next turn, in a chat without tools.
    pub fn prompt(&self, messages: &[Json]) -> Result<String> {
        self.render_chat(&Chat { messages, tools: &[], variables: &Map::new() }, true)
    }
}
