//! Everything that executes a template's code. It is described as a serializable [`Job`], so that it can be done in
//! another process.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::error::Error as _;

use minijinja::value::{Serde, Value};
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::capabilities::Capabilities;
use super::dialect::{self, RaisedException};
use super::output::{LimitedOutput, MAX_OUTPUT_BYTES};
use super::{Chat, probe};
use crate::error::{Error, FileCause};

/// The instructions that a template may execute for one chat. MiniJinja calls them fuel.
const MAX_STEPS: u64 = 50_000_000;
/// The same limit for each of the tiny chats by which a template's capabilities are detected.
const MAX_PROBE_STEPS: u64 = 200_000;

/// The name by which MiniJinja's messages call the template.
const NAME: &str = "template";

/// A template's source, with the two variables that come from its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Template {
    pub source: String,
    pub bos_token: String,
    pub eos_token: String,
}

#[derive(Serialize, Deserialize)]
pub struct Job<'a> {
    pub template: Cow<'a, Template>,
    /// The chat to render. Without one, the job is to load the template, which detects its capabilities.
    pub chat: Option<ChatInput<'a>>,
}

/// A chat as the client sent it, with the capabilities that say how to adapt it to the template.
#[derive(Serialize, Deserialize)]
pub struct ChatInput<'a> {
    pub capabilities: Capabilities,
    pub messages: Cow<'a, [Json]>,
    pub tools: Cow<'a, [Json]>,
    pub variables: Cow<'a, Map<String, Json>>,
    pub add_generation_prompt: bool,
}

#[derive(Serialize, Deserialize)]
pub struct JobOutput {
    pub capabilities: Capabilities,
    /// The rendered chat, which is empty if the job had none.
    pub text: String,
}

/// Why a job failed. Unlike [`Error`], this can be sent from one process to another.
#[derive(Serialize, Deserialize)]
pub enum Failure {
    /// The chat is malformed, or the template rejects it. The text says how.
    BadChat(String),
    /// The template is broken, or went beyond a limit.
    Template(FileCause),
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::BadChat(message) => Self::Input(message),
            Failure::Template(cause) => cause.into(),
        }
    }
}

pub type Outcome = Result<JobOutput, Failure>;

impl Job<'_> {
    /// Does the job in this process.
    pub fn execute(&self) -> Outcome {
        let mut environment = self
            .template
            .compile()
            .map_err(|error| Failure::Template(FileCause::TemplateSyntax(error.to_string())))?;
        let Some(input) = &self.chat else {
            environment.set_fuel(Some(MAX_PROBE_STEPS));
            let capabilities = probe::detect_capabilities(&self.template.source, &|messages, tools| {
                render(&environment, &Chat { messages, tools, variables: &Map::new() }, true).ok()
            });
            return Ok(JobOutput { capabilities, text: String::new() });
        };
        environment.set_fuel(Some(MAX_STEPS));
        let capabilities = input.capabilities;
        let messages = capabilities
            .adapt_messages(&input.messages)
            .map_err(|error| Failure::BadChat(error.to_string()))?;
        let tools = capabilities.adapt_tools(&input.tools);
        let chat = Chat { messages: &messages, tools: &tools, variables: &input.variables };
        let text = render(&environment, &chat, input.add_generation_prompt).map_err(render_failure)?;
        Ok(JobOutput { capabilities, text })
    }
}

impl Template {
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
    // `transformers` passes `tools` and `documents` as none when there are none, and templates tell that apart
    // from an undefined variable. A request's variables may give `documents`, but cannot replace the chat.
    let tools = if chat.tools.is_empty() { None } else { Some(chat.tools) };
    let mut variables = BTreeMap::from([("documents", Value::from(()))]);
    variables.extend(chat.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
    variables.extend([
        ("messages", Value::from(Serde(chat.messages))),
        ("tools", Value::from(Serde(tools))),
        ("add_generation_prompt", Value::from(add_generation_prompt)),
    ]);
    let mut output = LimitedOutput::default();
    environment.get_template(NAME)?.render_captured_to(Value::from(variables), &mut output)?;
    Ok(output.into_string())
}

fn render_failure(error: minijinja::Error) -> Failure {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(exception) = causes.find_map(|cause| cause.downcast_ref::<RaisedException>()) {
        return Failure::BadChat(format!("the chat template refuses these messages: {exception}"));
    }
    Failure::Template(match error.kind() {
        ErrorKind::OutOfFuel => FileCause::TemplateTooManySteps { limit_steps: MAX_STEPS },
        ErrorKind::WriteFailure => FileCause::TemplateOutputTooLarge { limit_bytes: MAX_OUTPUT_BYTES },
        _ => FileCause::TemplateRuntime(error.to_string()),
    })
}
