//! `preheat serve`: llama-server's flags, and their meaning for the server.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser};
use serde_json::{Map, Value};

use super::flags::{LoadFlags, SamplingFlags};
use super::speculation_flags::SpeculationFlags;
use super::template_flags::TemplateFlags;
use super::{load, plan, terminal};
use crate::engine::{Meter, Reach, Source};
use crate::error::{IoContext, Result, fail};
use crate::server::{self, Capacity, Config, Defaults};
use crate::settings::{MAX_SEQUENCES, Settings};
use crate::size::Size;
use crate::text::{ChatTemplate, Tokenizer};

const USUAL_SEQUENCES: usize = 4;
const USUAL_QUEUE: usize = 64;
/// With the sequences, it stays below the limit on connections, so that `/health` always gets one.
const MAX_QUEUE: u64 = 256;
/// A year, which stands for never.
const LONGEST_SECONDS: f64 = 365.0 * 86_400.0;

/// The flags that change the plan, which `plan` takes too.
#[derive(clap::Args)]
#[command(next_help_heading = "Serving")]
pub struct CapacityFlags {
    /// Requests that run at once and share the context; -1 is the default (also -np) [default: 4]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..=MAX_SEQUENCES as i64))]
    parallel: Option<i64>,
    /// Requests that may wait; more get a 429 [default: 64]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::from(0..=MAX_QUEUE))]
    queue: Option<usize>,
    /// Memory for reusing prompts, in MiB or with a unit; -1 is the default [default: 1/32 of --ram, up to 8G]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true, value_parser = cache_size)]
    cache_ram: Option<CacheSize>,
}

#[derive(Clone, Copy)]
struct CacheSize(Option<u64>);

fn cache_size(text: &str) -> Result<CacheSize, String> {
    Ok(CacheSize(if text == "-1" { None } else { Some(Size::parse_or_mib(text)?.0) }))
}

impl CapacityFlags {
    pub fn are_given(&self) -> bool {
        self.parallel.is_some() || self.queue.is_some() || self.cache_ram.is_some()
    }

    pub fn capacity(&self) -> Capacity {
        Capacity {
            sequences: self
                .parallel
                .filter(|&count| count > 0)
                .map_or(USUAL_SEQUENCES, |count| count as usize),
            queue: self.queue.unwrap_or(USUAL_QUEUE),
            cache_bytes: self.cache_ram.and_then(|size| size.0),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Answers")]
struct AnswerFlags {
    /// The most tokens in an answer whose request gives no limit; -1 is until the context ends
    #[arg(short = 'n', long, alias = "n-predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether the template asks the model to think first (also -rea)
    #[arg(long, value_name = "WHEN", default_value = "auto", num_args = 0..=1, default_missing_value = "on")]
    #[arg(value_parser = PossibleValuesParser::new(["on", "off", "auto"]))]
    reasoning: String,
    /// How hard, for the templates that ask
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// The most tokens of thought; -1 is no limit
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    reasoning_budget: i64,
    /// What ends a thought that reaches it
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    reasoning_budget_message: String,
    /// Keep the thoughts of earlier turns in the prompt, if the template can
    #[arg(long, overrides_with = "no_reasoning_preserve")]
    reasoning_preserve: bool,
    /// Drop them
    #[arg(long)]
    no_reasoning_preserve: bool,
}

impl AnswerFlags {
    fn defaults(self, sampling: &SamplingFlags) -> Defaults {
        let mut variables = Map::new();
        if self.reasoning != "auto" {
            variables.insert("enable_thinking".into(), (self.reasoning == "on").into());
        }
        variables.extend(self.reasoning_effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        if self.reasoning_preserve || self.no_reasoning_preserve {
            // Each family of templates has its own name for it.
            variables.insert("preserve_thinking".into(), self.reasoning_preserve.into());
            let opposites = ["clear_thinking", "truncate_history_thinking", "drop_thinking"];
            variables.extend(opposites.map(|name| (name.into(), self.no_reasoning_preserve.into())));
        }
        variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Defaults {
            sampling: sampling.sampling(),
            most_tokens: self.predict.try_into().unwrap_or(usize::MAX),
            ignore_eos: sampling.ignore_eos,
            reasoning_budget: self.reasoning_budget.try_into().ok(),
            reasoning_budget_message: self.reasoning_budget_message,
            variables,
        }
    }
}

#[derive(clap::Args)]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any that is free, and prints it
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// The model's name in answers [default: its file's]
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Requests must have one of these keys [default: $LLAMA_API_KEY]
    #[arg(long, value_name = "KEY[,KEY…]")]
    api_key: Vec<String>,
    /// A file with one on each line
    #[arg(long, value_name = "PATH")]
    api_key_file: Option<PathBuf>,
    /// Other sites whose pages may call the server, as in https://chat.example; * is all
    #[arg(long, value_name = "ORIGIN[,ORIGIN…]", value_delimiter = ',')]
    cors_origins: Vec<String>,
    /// Free the GPUs and the memory after so long without a request; -1 is never
    #[arg(long, value_name = "SECONDS", default_value = "-1", allow_negative_numbers = true, value_parser = seconds)]
    sleep_idle_seconds: Duration,
    /// Send a comment to a stream that has been silent for so long; -1 is never
    #[arg(long, value_name = "SECONDS", default_value = "5", allow_negative_numbers = true, value_parser = seconds)]
    sse_ping_interval: Duration,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    capacity: CapacityFlags,
    #[command(flatten)]
    answers: AnswerFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

fn seconds(text: &str) -> Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(-1.0) => Ok(Duration::from_secs_f64(LONGEST_SECONDS)),
        Ok(seconds) if seconds >= 0.001 => Ok(Duration::from_secs_f64(seconds.min(LONGEST_SECONDS))),
        _ => Err("give a number of seconds above 0, or -1 for never".into()),
    }
}

impl Arguments {
    fn keys(&self) -> Result<Vec<String>> {
        let mut lists = self.api_key.clone();
        lists.extend(self.api_key_file.as_deref().map(load::read_text).transpose()?);
        if lists.is_empty() {
            lists.extend(std::env::var("LLAMA_API_KEY").ok().filter(|key| !key.is_empty()));
        }
        let keys = lists.iter().flat_map(|list| list.split([',', '\n'])).map(str::trim);
        let keys: Vec<_> = keys.filter(|key| !key.is_empty()).map(String::from).collect();
        // An unset variable in a script must not leave the server open.
        if keys.is_empty() && !lists.is_empty() {
            fail!(Input, "the API key is empty; give one, or drop the flag to serve without");
        }
        Ok(keys)
    }

    fn name(&self, path: &Path) -> String {
        let repository = self.load.engine.model.hf_repo.as_ref().map(ToString::to_string);
        let file = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.alias.clone().or(repository).unwrap_or_else(file)
    }
}

pub fn main(arguments: Arguments) -> Result<()> {
    arguments.sampling.sampling().validate()?;
    let (capacity, speculation) = (arguments.capacity.capacity(), arguments.speculation.settings()?);
    let (keys, choice, host) = (arguments.keys()?, arguments.template.choice()?, &arguments.host);
    let bound = TcpListener::bind((host.trim_matches(['[', ']']), arguments.port));
    let (address, listener) =
        bound.and_then(|listener| Ok((listener.local_addr()?, listener))).doing(|| {
            format!("listen on port {} of {host} (choose another with --port or --host)", arguments.port)
        })?;
    if keys.is_empty() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} may use the model; set --api-key");
    }

    let path = arguments.load.engine.model.path()?;
    let settings = Settings { serving: Some(capacity.serving()), speculation, ..arguments.load.settings() };
    let source = Source::open_for(&path, &settings)?;
    let tokenizer = Tokenizer::from_metadata(&source.files.gguf.metadata)?;
    let template = ChatTemplate::choose(choice.as_deref(), &source.files.gguf.metadata, &tokenizer)?;
    let warmup = (!arguments.load.engine.no_warmup).then_some(Reach::Budget);
    let loader = move |meter: &Meter| {
        let plan = source.plan(&settings, false)?;
        let description = plan::json(&plan, &settings);
        Ok((load::metered_engine(source.clone(), &settings, plan, warmup, meter)?, description))
    };
    let config = Config {
        name: arguments.name(&path),
        capacity,
        keys,
        origins: arguments
            .cors_origins
            .iter()
            .map(|origin| origin.trim().trim_end_matches('/').into())
            .collect(),
        ping_interval: arguments.sse_ping_interval,
        sleep_after: arguments.sleep_idle_seconds,
        defaults: arguments.answers.defaults(&arguments.sampling),
    };
    terminal::line(format_args!("listening on http://{address}"))?;
    server::serve(listener, config, tokenizer, template, Box::new(loader))
}
