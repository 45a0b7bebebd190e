//! The flags for reasoning and JSON schemas, which `run` and `serve` share.

use std::path::PathBuf;

use clap::ValueEnum;
use serde_json::{Map, Value};

use super::flags::SamplingFlags;
use super::load;
use crate::error::{Result, fail};
use crate::session::RequestOptions;

#[derive(Clone, Copy, ValueEnum)]
enum Reasoning {
    On,
    Off,
    Auto,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
pub struct AnswerFlags {
    /// A JSON schema that the answer must fit; {} allows any JSON
    #[arg(short, long, value_name = "SCHEMA", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    json_schema: Option<Value>,
    /// A file that holds one (also -jf)
    #[arg(long, value_name = "PATH", conflicts_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether the template asks the model to reason first (also -rea)
    #[arg(long, value_name = "WHEN", default_value = "auto", num_args = 0..=1, default_missing_value = "on")]
    reasoning: Reasoning,
    /// How much reasoning to ask for, in the templates that have levels
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// The most tokens of reasoning; -1 is no limit
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    reasoning_budget: i64,
    /// The text that ends reasoning which reaches that limit
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reasoning_budget_message: Option<String>,
    /// Keep the reasoning of earlier turns in the prompt, if the template can
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    /// Drop it
    #[arg(long)]
    no_reasoning_preserve: bool,
}

impl AnswerFlags {
    /// The ids of the flags that only have a meaning in a chat.
    pub const FOR_CHATS: [&str; 7] = [
        "chat_template_kwargs",
        "reasoning",
        "reasoning_effort",
        "reasoning_budget",
        "reasoning_budget_message",
        "reasoning_preserve",
        "no_reasoning_preserve",
    ];

    /// The options that these flags and the sampling flags ask for. A negative `max_tokens` is no limit.
    pub fn options(&self, sampling: &SamplingFlags, max_tokens: i64) -> Result<RequestOptions> {
        let mut options = RequestOptions {
            sampling: sampling.sampling(),
            max_tokens: max_tokens.try_into().unwrap_or(usize::MAX),
            ignore_eos: sampling.ignore_eos,
            schema: self.schema()?,
            reasoning_budget: self.reasoning_budget.try_into().ok(),
            reasoning_budget_message: self.reasoning_budget_message.clone().unwrap_or_default(),
            ..RequestOptions::default()
        };
        options.sampling.check()?;
        match self.reasoning {
            Reasoning::On => options.set_reasoning(true),
            Reasoning::Off => options.set_reasoning(false),
            Reasoning::Auto => {}
        }
        if let Some(effort) = &self.reasoning_effort {
            options.set_reasoning_effort(effort);
        }
        if self.reasoning_preserve || self.no_reasoning_preserve {
            options.set_reasoning_preserved(self.reasoning_preserve);
        }
        options.template_variables.extend(self.chat_template_kwargs.clone().unwrap_or_default());
        Ok(options)
    }

    fn schema(&self) -> Result<Option<Value>> {
        let Some(path) = &self.json_schema_file else { return Ok(self.json_schema.clone()) };
        match serde_json::from_str(&load::read_text(path)?) {
            Ok(schema) => Ok(Some(schema)),
            Err(cause) => fail!(Input, "{} is not JSON ({cause}); write a JSON schema in it", path.display()),
        }
    }
}
