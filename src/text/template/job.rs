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
use super::message::Message;
use super::output::LimitedOutput;
use super::render::{Renderer, first_missing};
use super::{Chat, prefill, probe, variables};
use crate::error::{Error, FileCause};
use crate::size::MIB;
use crate::text::reply::Format;

/// The instructions that a template may execute for one chat. MiniJinja calls them fuel.
const MAX_STEPS: u64 = 50_000_000;
/// The same limit for each of the tiny chats by which a template's capabilities are detected.
const MAX_PROBE_STEPS: u64 = 200_000;
/// A template may write this much text, plus a multiple of the size of the chat as JSON.
const MAX_OUTPUT_BYTES: u64 = 4 * MIB;
const OUTPUT_PER_CHAT_BYTE: u64 = 4;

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
    pub ending: Ending,
}

/// Where the text of a chat ends.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    AfterLastMessage,
    /// Where the assistant's next turn begins.
    GenerationPrompt,
    /// Inside the last message, which the model continues.
    Prefill,
}

#[derive(Default, Serialize, Deserialize)]
pub struct JobOutput {
    pub capabilities: Capabilities,
    /// The rendered chat, which is empty if the job had none.
    pub text: String,
    /// The offset in the text at which the prefill begins, or its length if there is none.
    pub prefill_start: usize,
    /// Whether the text lacks a message. That is allowed only with a template that never shows a whole chat.
    pub omits_messages: bool,
}

/// Why a job failed. Unlike [`Error`], this can be sent from one process to another.
#[derive(Serialize, Deserialize)]
pub enum Failure {
    /// The chat is malformed, or the template rejects it. The text says how.
    BadChat(String),
    /// The template is broken, or went beyond a limit.
    Template(FileCause),
}

impl Failure {
    /// Whether the template ran out of steps or of room, so that another form of the chat would not help.
    pub fn is_limit(&self) -> bool {
        !matches!(self, Self::BadChat(_) | Self::Template(FileCause::TemplateRuntime(_)))
    }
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
        let template = Compiled::new(self)
            .map_err(|error| Failure::Template(FileCause::TemplateSyntax(error.to_string())))?;
        let Some(input) = &self.chat else {
            let capabilities = probe::detect_capabilities(&template, &self.template.source);
            return Ok(JobOutput { capabilities, ..JobOutput::default() });
        };
        let capabilities = input.capabilities;
        let messages =
            Message::read_all(&input.messages).map_err(|error| Failure::BadChat(error.to_string()))?;
        let renderer = Renderer {
            template: &template,
            capabilities,
            tools: &input.tools,
            variables: &variables::with_defaults(&input.variables, &template),
            add_generation_prompt: input.ending == Ending::GenerationPrompt,
        };
        let (mut text, prefill) = match input.ending {
            Ending::Prefill => prefill::render(renderer, &messages)?,
            _ => (renderer.render(&messages)?, String::new()),
        };
        let prefill_start = text.len();
        text += &prefill;
        let omits_messages = !capabilities.shows_chats && first_missing(&messages, &text, false).is_some();
        Ok(JobOutput { capabilities, text, prefill_start, omits_messages })
    }
}

/// A template that is ready to run.
pub struct Compiled {
    environment: Environment<'static>,
    max_output_bytes: u64,
    /// FireFunction's template fails without two variables of its own.
    is_firefunction: bool,
    /// The format in which the template's model writes its replies.
    pub format: &'static Format,
    /// Whether the template knows the marker that ends the reasoning in that format.
    pub can_reason: bool,
}

impl Compiled {
    pub fn new(Job { template, chat }: &Job) -> Result<Self, minijinja::Error> {
        let mut environment = dialect::environment()?;
        environment.set_fuel(Some(if chat.is_some() { MAX_STEPS } else { MAX_PROBE_STEPS }));
        environment.add_global("bos_token", template.bos_token.clone());
        environment.add_global("eos_token", template.eos_token.clone());
        environment.add_template_owned(NAME, dialect::translate(&template.source))?;
        let format = Format::detect(&template.source);
        let can_reason = format.always_has_reasoning || template.source.contains(format.thinking[1]);
        let chat_bytes = serde_json::to_vec(chat).map_or(0, |json| json.len() as u64);
        let max_output_bytes = MAX_OUTPUT_BYTES + OUTPUT_PER_CHAT_BYTE * chat_bytes;
        let is_firefunction = template.source.contains("functools[");
        Ok(Self { environment, max_output_bytes, is_firefunction, format, can_reason })
    }

    /// Runs the template on a chat as it is.
    pub fn run(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String, Failure> {
        // `transformers` passes `tools` and `documents` as none when there are none, and templates tell that apart
        // from an undefined variable. A request's variables may give `documents`, but cannot replace the chat.
        let tools = if chat.tools.is_empty() { None } else { Some(chat.tools) };
        let mut variables = BTreeMap::from([("documents", Value::from(()))]);
        if self.is_firefunction {
            variables.insert("functions", Value::from(format!("{:#}", Json::from(chat.tools))));
            variables.insert("datetime", Value::from(chrono::Local::now().format("%b %d %Y").to_string()));
        }
        variables
            .extend(chat.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value)))));
        variables.extend([
            ("messages", Value::from(Serde(chat.messages))),
            ("tools", Value::from(Serde(tools))),
            ("add_generation_prompt", Value::from(add_generation_prompt)),
        ]);
        let mut output = LimitedOutput::new(self.max_output_bytes);
        let failure = |error| render_failure(error, self.max_output_bytes);
        let template = self.environment.get_template(NAME).map_err(failure)?;
        template.render_captured_to(Value::from(variables), &mut output).map_err(failure)?;
        Ok(output.into_string())
    }
}

fn render_failure(error: minijinja::Error, max_output_bytes: u64) -> Failure {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(exception) = causes.find_map(|cause| cause.downcast_ref::<RaisedException>()) {
        return Failure::BadChat(format!("the chat template refuses these messages: {exception}"));
    }
    Failure::Template(match error.kind() {
        ErrorKind::OutOfFuel => FileCause::TemplateTooManySteps { limit_steps: MAX_STEPS },
        ErrorKind::WriteFailure => FileCause::TemplateOutputTooLarge { limit_bytes: max_output_bytes },
        _ => FileCause::TemplateRuntime(error.to_string()),
    })
}
