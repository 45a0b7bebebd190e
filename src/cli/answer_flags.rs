//! The flags for reasoning, JSON schemas, grammars and stop strings, which `run` and `serve` share.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::input;
use super::sampling_flags::SamplingFlags;
use super::values::{Tristate, tristate, unescape};
use crate::engine::sampling::{Chain, Sampling};
use crate::error::{Cause, Error, RequestCause, Result, fail};
use crate::session::RequestOptions;
use crate::text::reply::{Gbnf, GrammarSpec, Thinking};

#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
pub struct AnswerFlags {
    /// A JSON schema that the answer must fit; {} allows any JSON
    #[arg(short, long, value_name = "SCHEMA", value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    json_schema: Option<Value>,
    /// A file that holds one (also -jf)
    #[arg(long, value_name = "PATH", overrides_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
    /// A grammar in GBNF that the answer must fit
    #[arg(long, value_name = "GRAMMAR", conflicts_with_all = ["json_schema", "json_schema_file"])]
    grammar: Option<String>,
    /// A file that holds one
    #[arg(long, value_name = "PATH", overrides_with = "grammar")]
    #[arg(conflicts_with_all = ["json_schema", "json_schema_file"])]
    grammar_file: Option<PathBuf>,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Vec<Map<String, Value>>,
    /// Whether the template asks the model to reason first (also -rea)
    #[arg(long, value_name = "on|off|auto", default_value = "auto", num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = tristate)]
    reasoning: Tristate,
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
    /// End the answer before this text; it may be given several times
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    reverse_prompt: Vec<String>,
    /// Read \n, \t and the like as escapes in -p too, and not only in -r
    #[arg(short, long)]
    pub escape: bool,
    /// Read them in neither
    #[arg(long)]
    no_escape: bool,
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

    /// The options that these flags and the sampling flags ask for. A negative `max_tokens` is no limit. The
    /// model's own sampling is not in them yet, so that a wrong flag is found before a download.
    pub fn options(&self, sampling: &SamplingFlags, max_tokens: i64) -> Result<RequestOptions> {
        let stops = self.reverse_prompt.iter().filter(|stop| !stop.is_empty());
        let mut options = RequestOptions {
            sampling: sampling.over(Sampling::default()),
            chain: sampling.chain_over(Chain::default()),
            logit_bias: sampling.logit_bias.clone(),
            stops: stops.map(|stop| if self.no_escape { stop.clone() } else { unescape(stop) }).collect(),
            max_tokens: max_tokens.try_into().unwrap_or(usize::MAX),
            ignore_eos: sampling.ignore_eos,
            schema: self.schema()?,
            grammar: self.grammar()?,
            reasoning_budget: self.reasoning_budget.try_into().ok(),
            reasoning_budget_message: self.reasoning_budget_message.clone().unwrap_or_default(),
            ..RequestOptions::default()
        };
        options.sampling.check()?;
        options.chain.check()?;
        if let Some(schema) = &options.schema {
            warn_of_ignored_keyword(schema);
        }
        self.set_template_variables(&mut options);
        Ok(options)
    }

    /// Applies the flags that change a chat's prompt.
    pub fn set_template_variables(&self, options: &mut RequestOptions) {
        if let Some(is_enabled) = self.reasoning.0 {
            options.set_reasoning(is_enabled);
        }
        if let Some(effort) = self.reasoning_effort.as_ref().filter(|effort| *effort != "default") {
            options.set_reasoning_effort(effort);
        }
        if self.reasoning_preserve || self.no_reasoning_preserve {
            options.set_reasoning_preserved(self.reasoning_preserve);
        }
        options.template_variables.extend(self.chat_template_kwargs.iter().flat_map(Map::clone));
    }

    fn grammar(&self) -> Result<Option<String>> {
        let from_file = self.grammar_file.as_deref().map(input::read_text).transpose()?;
        let grammar = from_file.or_else(|| self.grammar.clone().filter(|text| !text.is_empty()));
        if let Some(text) = &grammar {
            Gbnf::parse(text)?;
        }
        Ok(grammar)
    }

    fn schema(&self) -> Result<Option<Value>> {
        let Some(path) = &self.json_schema_file else { return Ok(self.json_schema.clone()) };
        match serde_json::from_str(&input::read_text(path)?) {
            Ok(schema) => Ok(Some(schema)),
            Err(cause) => fail!(Input, "{} is not JSON ({cause}); write a JSON schema in it", path.display()),
        }
    }
}

/// A schema from the flags is not strict, so a misspelled type would otherwise be ignored without a word.
fn warn_of_ignored_keyword(schema: &Value) {
    let strict = GrammarSpec {
        schema: Some(schema),
        is_schema_strict: true,
        tools: &[],
        parallel_calls: false,
        format: None,
        thinking: Thinking::Over,
    };
    if let Err(Error::Caused(Cause::Request(RequestCause::UnenforceableKeyword { keyword, place, .. }))) =
        strict.build()
    {
        tracing::warn!("the schema's `{keyword}` at {place} cannot be enforced, and is ignored");
    }
}
