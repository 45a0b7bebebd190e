//! All that runs a template's code, as jobs that can be sent to another process.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as _;
use std::io;

use minijinja::value::{Serde, Value};
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::capabilities::Capabilities;
use super::{Chat, REMEDY, dialect};
use crate::size::{MIB, Size};

const MAX_STEPS: u64 = 50_000_000;
const MAX_OUTPUT: Size = Size(64 * MIB);
/// For each of the tiny chats that show a template's capabilities.
const MAX_PROBE_STEPS: u64 = 200_000;

/// The name by which the engine's messages call the template.
const NAME: &str = "template";

/// A template, with the texts that its model gives it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub source: String,
    pub bos_token: String,
    pub eos_token: String,
}

#[derive(Serialize, Deserialize)]
pub struct Job<'a> {
    pub program: Cow<'a, Program>,
    /// Without one, the job is to find the template's capabilities.
    pub turn: Option<Turn<'a>>,
}

/// A chat to render.
#[derive(Serialize, Deserialize)]
pub struct Turn<'a> {
    pub capabilities: Capabilities,
    pub messages: Cow<'a, [Json]>,
    pub tools: Cow<'a, [Json]>,
    pub variables: Cow<'a, Map<String, Json>>,
    pub add_generation_prompt: bool,
}

/// The template's capabilities and the chat's text, or a message.
pub type Outcome = Result<(Capabilities, String), String>;

impl Job<'_> {
    pub fn run(&self) -> Outcome {
        let broken = |error| format!("the chat template is not valid: {error}; {REMEDY}");
        let mut environment = self.program.compile().map_err(broken)?;
        let Some(Turn { capabilities, messages, tools, variables, add_generation_prompt }) = &self.turn
        else {
            environment.set_fuel(Some(MAX_PROBE_STEPS));
            let capabilities = Capabilities::find(&self.program.source, |messages, tools| {
                render(&environment, &Chat { messages, tools, variables: &Map::new() }, true).ok()
            });
            return Ok((capabilities, String::new()));
        };
        environment.set_fuel(Some(MAX_STEPS));
        let messages = &capabilities.messages(messages).map_err(|error| error.to_string())?;
        let chat = Chat { messages, tools: &capabilities.tools(tools), variables };
        Ok((*capabilities, render(&environment, &chat, *add_generation_prompt).map_err(explain)?))
    }
}

impl Program {
    fn compile(&self) -> Result<Environment<'static>, minijinja::Error> {
        let mut environment = dialect::environment()?;
        environment.add_global("bos_token", self.bos_token.clone());
        environment.add_global("eos_token", self.eos_token.clone());
        environment.add_template_owned(NAME, dialect::translate(&self.source))?;
        Ok(environment)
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
    let mut output = LimitedOutput::default();
    environment.get_template(NAME)?.render_captured_to(Value::from(variables), &mut output)?;
    Ok(output.into_string())
}

fn explain(error: minijinja::Error) -> String {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let refusal = causes.find_map(|cause| cause.downcast_ref::<dialect::Refusal>());
    match (refusal, error.kind()) {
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
    }
}

/// Refuses to grow beyond [`MAX_OUTPUT`].
#[derive(Default)]
pub struct LimitedOutput(Vec<u8>);

impl LimitedOutput {
    pub fn into_string(self) -> String {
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
