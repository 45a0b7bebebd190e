//! Chat templates: from a list of messages to the prompt that the model was trained on.

mod dialect;
mod habits;
mod json;
mod list;
mod named;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;
use std::sync::Once;

use minijinja::value::{Serde, Value};
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value as Json};

use self::habits::Habits;
use super::Tokenizer;
use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::size::{MIB, Size};

/// A template is a program from a downloaded file, so its size, its work and its output are limited.
const MAX_SOURCE: Size = Size(MIB);
const MAX_STEPS: u64 = 50_000_000;
const MAX_OUTPUT: Size = Size(64 * MIB);
/// For each of the tiny chats that show its habits.
const MAX_PROBE_STEPS: u64 = 200_000;

/// The name by which the engine's messages call the template.
const NAME: &str = "template";

const REMEDY: &str = "--chat-template gives another template";

/// A conversation, in the shapes of OpenAI's chat completions.
#[derive(Clone, Copy)]
pub struct Chat<'a> {
    pub messages: &'a [Json],
    pub tools: &'a [Json],
    /// More for the template to see, such as `enable_thinking`.
    pub variables: &'a Map<String, Json>,
}

/// A compiled Jinja template that renders as it does in Python's `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
    habits: Habits,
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

    /// Compiles a template. The tokenizer gives it `bos_token` and `eos_token`.
    pub fn from_source(jinja: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if jinja.len() as u64 > MAX_SOURCE.0 {
            fail!(Model, "the chat template is larger than the limit of {MAX_SOURCE}; {REMEDY}");
        }
        let broken = |error| Error::Model(format!("the chat template is not valid: {error}; {REMEDY}"));
        let mut environment = dialect::environment().map_err(broken)?;
        let [bos, eos] = tokenizer.bos_and_eos_text();
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_template_owned(NAME, dialect::translate(jinja)).map_err(broken)?;

        environment.set_fuel(Some(MAX_PROBE_STEPS));
        let habits = Habits::find(jinja, |messages, tools| {
            render(&environment, &Chat { messages, tools, variables: &Map::new() }, true).ok()
        });
        environment.set_fuel(Some(MAX_STEPS));
        Ok(Self { environment, source: jinja.to_owned(), habits, tools_warning: Once::new() })
    }

    /// The Jinja text.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The text of a chat. With `add_generation_prompt`, it ends where the assistant's next turn begins.
    pub fn render_chat(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if !chat.tools.is_empty() && !self.source.contains("tools") {
            self.tools_warning.call_once(|| {
                tracing::warn!("the chat template does not show tools to the model; {REMEDY}");
            });
        }
        let (messages, tools) = (&self.habits.messages(chat.messages)?, &self.habits.tools(chat.tools));
        render(&self.environment, &Chat { messages, tools, ..*chat }, add_generation_prompt).map_err(explain)
    }

    /// The text that asks for the assistant's next turn, in a chat without tools.
    pub fn prompt(&self, messages: &[Json]) -> Result<String> {
        self.render_chat(&Chat { messages, tools: &[], variables: &Map::new() }, true)
    }
}

fn render(
    environment: &Environment,
    chat: &Chat,
    add_generation_prompt: bool,
) -> Result<String, minijinja::Error> {
    // `transformers` always passes tools and documents, and templates tell none from undefined.
    let mut variables = BTreeMap::from([("documents", Value::from(()))]);
    variables.extend(chat.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
    variables.extend([
        ("messages", Value::from(Serde(chat.messages))),
        ("tools", Value::from(Serde(Some(chat.tools).filter(|tools| !tools.is_empty())))),
        ("add_generation_prompt", Value::from(add_generation_prompt)),
    ]);
    let mut output = LimitedOutput(Vec::new());
    environment.get_template(NAME)?.render_captured_to(Value::from(variables), &mut output)?;
    Ok(output.into_string())
}

/// A template that compiled fails for what it was given, as a rule.
fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let refusal = causes.find_map(|cause| cause.downcast_ref::<dialect::Refusal>());
    Error::Input(match (refusal, error.kind()) {
        (Some(refusal), _) => format!("the chat template refuses these messages: {refusal}"),
        (_, ErrorKind::OutOfFuel) => {
            format!("the chat template did not finish within {MAX_STEPS} steps; shorten the chat ({REMEDY})")
        }
        (_, ErrorKind::WriteFailure) => {
            format!(
                "the chat template wrote more than the limit of {MAX_OUTPUT}; shorten the chat ({REMEDY})"
            )
        }
        _ => format!(
            "the chat template failed on these messages: {error}; check them and the tools ({REMEDY})"
        ),
    })
}

/// Refuses to grow beyond [`MAX_OUTPUT`].
struct LimitedOutput(Vec<u8>);

impl LimitedOutput {
    fn into_string(self) -> String {
        String::from_utf8(self.0).expect("only whole strings are written")
    }
}

impl io::Write for LimitedOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.0.len() + bytes.len()) as u64 > MAX_OUTPUT.0 {
            return Err(io::Error::other(format!("more than {MAX_OUTPUT} of text")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
