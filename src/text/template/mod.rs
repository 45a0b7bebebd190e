//! Chat templates: from a list of messages to the prompt that the model was trained on.

mod dialect;
mod json;
#[cfg(test)]
mod tests;

use std::error::Error as _;
use std::io;

use minijinja::value::{Serde, Value};
use minijinja::{Environment, ErrorKind, context};
use serde::{Deserialize, Serialize};

use super::Tokenizer;
use crate::error::{Error, Result, fail};
use crate::gguf::Metadata;
use crate::size::{MIB, Size};

/// A template is a program from a downloaded file, so its size, its work and its output are limited.
const MAX_SOURCE: Size = Size(MIB);
const MAX_STEPS: u64 = 50_000_000;
const MAX_OUTPUT: Size = Size(64 * MIB);

/// The name by which the engine's messages call the template.
const NAME: &str = "template";

const REMEDY: &str = "--raw sends a prompt without it";

const CHATML: &str = "\
    {% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn in which `role` says `content`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// A compiled Jinja template that renders as it does in Python's `transformers`.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// The model's own template, or ChatML with a warning if it has none.
    pub fn from_metadata(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let source =
            metadata.get::<&str>("tokenizer.chat_template")?.filter(|source| !source.trim().is_empty());
        let source = source.unwrap_or_else(|| {
            tracing::warn!(
                "the model has no chat template, so ChatML is used; --raw sends a prompt as it is"
            );
            CHATML
        });
        Self::from_source(source, tokenizer)
    }

    /// Compiles a template. The tokenizer gives it `bos_token` and `eos_token`.
    pub fn from_source(jinja: &str, tokenizer: &Tokenizer) -> Result<Self> {
        if jinja.len() as u64 > MAX_SOURCE.0 {
            fail!(Model, "the chat template is larger than the limit of {MAX_SOURCE}; {REMEDY}");
        }
        let mut environment = dialect::environment().map_err(explain)?;
        environment.set_fuel(Some(MAX_STEPS));
        let [bos, eos] = tokenizer.bos_and_eos_text();
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_template_owned(NAME, dialect::translate(jinja)).map_err(explain)?;
        Ok(Self { environment })
    }

    /// The text of a chat. With `add_generation_prompt`, it ends where the assistant's next turn begins.
    pub fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        // `transformers` always passes tools and documents, and templates tell none from undefined.
        let variables = context! {
            messages => Value::from(Serde(messages)),
            add_generation_prompt,
            tools => (),
            documents => (),
        };
        let template = self.environment.get_template(NAME).map_err(explain)?;
        let mut output = LimitedOutput(Vec::new());
        template.render_captured_to(variables, &mut output).map_err(explain)?;
        Ok(output.into_string())
    }

    /// The ids of the prompt that asks for the assistant's next turn. See [`Tokenizer::encode_prompt`].
    pub fn encode_chat(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        tokenizer.encode_prompt(&self.render(messages, true)?)
    }
}

/// Tells the faults of a chat from those of the template.
fn explain(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(refusal) = causes.find_map(|cause| cause.downcast_ref::<dialect::Refusal>()) {
        return Error::Input(format!("the chat template refuses these messages: {refusal}"));
    }
    match error.kind() {
        ErrorKind::OutOfFuel => Error::Input(format!(
            "the chat template did not finish within {MAX_STEPS} steps; shorten the chat ({REMEDY})"
        )),
        ErrorKind::WriteFailure => Error::Input(format!(
            "the chat template wrote more than the limit of {MAX_OUTPUT}; shorten the chat ({REMEDY})"
        )),
        _ => Error::Model(format!("the chat template failed: {error}; {REMEDY}")),
    }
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
