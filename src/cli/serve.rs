//! `preheat serve`: llama-server's flags, and their meaning for the server.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use serde_json::Value;

use super::access_flags::AccessFlags;
use super::answer_flags::AnswerFlags;
use super::flags::LoadFlags;
use super::router_flags::RouterFlags;
use super::sampling_flags::SamplingFlags;
use super::speculation_flags::SpeculationFlags;
use super::template_flags::TemplateFlags;
use super::{load, plan, remedy, terminal};
use crate::engine::{Engine, Meter, Reach, Source};
use crate::error::{IoContext, Result, fail};
use crate::os;
use crate::placement::Plan;
use crate::residency::KeptExperts;
use crate::server::{self, Capacity, Config, ModelConfig, Recipe};
use crate::session::Preprocessor;
use crate::settings::{MAX_SEQUENCES, Settings};
use crate::size::Size;

const DEFAULT_SEQUENCES: usize = 4;
const DEFAULT_QUEUE: usize = 64;
/// The queue and the slots together stay below the limit on connections, so that `/health` always gets one.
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
                .map_or(DEFAULT_SEQUENCES, |count| count as usize),
            queue: self.queue.unwrap_or(DEFAULT_QUEUE),
            cache_bytes: self.cache_ram.and_then(|size| size.0),
        }
    }
}

#[derive(clap::Args)]
#[command(mut_group("source", |group| group.required(false)))]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1", value_parser = host)]
    host: String,
    /// 0 takes any that is free, and prints it
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// The model's names; answers have the first [default: its file's]
    #[arg(short, long, value_name = "NAME[,NAME…]", value_delimiter = ',')]
    alias: Vec<String>,
    #[command(flatten)]
    access: AccessFlags,
    /// Drop a client that sends or reads nothing for so long; -1 is never (also -to) [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, help_heading = "Serving")]
    timeout: Option<Duration>,
    /// Compute each prompt whole, unless its request has `cache_prompt: true`
    #[arg(long, help_heading = "Serving")]
    no_cache_prompt: bool,
    /// Answer after a last message of the assistant's, and do not continue it
    #[arg(long, help_heading = "Serving")]
    no_prefill_assistant: bool,
    /// Free the GPUs and the memory after so long without a request; -1 is never
    #[arg(long, value_name = "SECONDS", default_value = "-1", allow_negative_numbers = true, value_parser = seconds)]
    sleep_idle_seconds: Duration,
    /// Send a comment to a stream that has been silent for so long; -1 is never
    #[arg(long, value_name = "SECONDS", default_value = "5", allow_negative_numbers = true, value_parser = seconds)]
    sse_ping_interval: Duration,
    /// The most tokens in an answer whose request gives no limit; -1 is until the context ends
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    router: RouterFlags,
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

fn host(text: &str) -> Result<String, &'static str> {
    match text.trim() {
        list if list.contains(',') => Err("give one address; 0.0.0.0 or :: is all of them"),
        socket if socket.ends_with(".sock") => Err("preheat listens only on TCP; give an address"),
        address => Ok(address.trim_matches(['[', ']']).into()),
    }
}

impl Arguments {
    pub fn has_model(&self) -> bool {
        let flags = &self.load.engine.model;
        flags.model.is_some() || flags.hf_repo.is_some()
    }

    /// Finds what is wrong with the flags before a model is downloaded for them.
    pub fn check(&self) -> Result<()> {
        self.answers.options(&self.sampling, self.predict)?;
        self.speculation.check()?;
        self.template.choice().map(drop)
    }

    fn aliases(&self) -> Vec<String> {
        let mut aliases = Vec::new();
        for alias in self.alias.iter().map(|alias| alias.trim().to_owned()) {
            if !alias.is_empty() && !aliases.contains(&alias) {
                aliases.push(alias);
            }
        }
        aliases
    }

    fn name(&self, path: &Path) -> String {
        let flags = &self.load.engine.model;
        let repository = flags.hf_repo.as_ref().map(ToString::to_string);
        let in_ollama = || Some(flags.ollama_model().ok()??.name);
        let file = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        self.aliases().into_iter().next().or(repository).or_else(in_ollama).unwrap_or_else(file)
    }
}

/// llama-server reads these files unasked, and a key or an address may be in one.
fn mention_unread_configs() {
    for folder in os::config_folders() {
        let path = folder.join("llama.cpp").join("config.ini");
        if path.is_file() {
            tracing::warn!("{} is not read; give it to --models-preset to use it", path.display());
        }
    }
}

impl Recipe for Arguments {
    fn path(&self) -> Result<PathBuf> {
        self.load.engine.model.path()
    }

    fn draft_path(&self) -> Result<Option<PathBuf>> {
        self.speculation.draft_path(&self.load.engine.model)
    }

    fn settings(&self, draft: Option<&Path>) -> Result<Settings> {
        let serving = Some(self.capacity.capacity().serving());
        Ok(Settings { serving, speculation: self.speculation.settings(draft)?, ..self.load.settings() })
    }

    fn prepare(&self, path: &Path, source: &Source) -> Result<(ModelConfig, Preprocessor)> {
        let preprocessor = Preprocessor::new(source, self.template.choice()?.as_deref())?;
        let mut defaults = self.answers.options(&self.sampling, self.predict)?;
        defaults.cache_prompt = !self.no_cache_prompt;
        self.load.engine.model.apply_defaults(source, &self.sampling, &mut defaults)?;
        let tokens = preprocessor.tokenizer().len();
        if let Some((token, _)) = defaults.logit_bias.iter().find(|(token, _)| *token as usize >= tokens) {
            fail!(Input, "--logit-bias names token {token}, but the model has only {tokens}");
        }
        let config = ModelConfig {
            name: self.name(path),
            aliases: self.aliases(),
            capacity: self.capacity.capacity(),
            prefill_assistant: !self.no_prefill_assistant,
            ping_interval: self.sse_ping_interval,
            sleep_after: self.sleep_idle_seconds,
            defaults,
            explain: remedy::explain,
        };
        Ok((config, preprocessor))
    }

    fn load(
        &self,
        source: Source,
        settings: &Settings,
        plan: Plan,
        kept: Option<KeptExperts>,
        meter: &Meter,
    ) -> Result<(Engine, Value)> {
        let warmup = (!self.load.engine.no_warmup).then_some(Reach::Budget);
        let description = plan::json(&plan, settings);
        Ok((load::metered_engine(source, settings, plan, kept, warmup, meter)?, description))
    }
}

fn announce(listener: &TcpListener) -> Result<()> {
    let address = listener.local_addr().doing(|| "listen".into())?;
    terminal::line(format_args!("listening on http://{address}"))
}

pub fn main(arguments: Arguments) -> Result<()> {
    if arguments.load.engine.models_preset.is_none() {
        mention_unread_configs();
    }
    arguments.check()?;
    let access = arguments.access.access()?;
    let listening = || {
        format!(
            "listen on port {} of {} (choose another with --port or --host)",
            arguments.port, arguments.host
        )
    };
    let listener = TcpListener::bind((&*arguments.host, arguments.port)).doing(listening)?;
    let address = listener.local_addr().doing(listening)?;
    if access.keys.is_empty() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} may use the model; set --api-key");
    }
    let requests = arguments.capacity.capacity().requests();
    let hub = arguments.load.engine.model.hub_settings();
    let config = Config { requests, access, timeout: arguments.timeout, hub, announce };
    if arguments.has_model() {
        arguments.router.warn_if_given();
        return server::serve_one(listener, config, Box::new(arguments));
    }
    let sharing = arguments.router.config(arguments.load.settings().ram_bytes);
    let catalog = arguments.router.catalog(arguments.load.engine.models_preset.clone())?;
    server::serve_several(listener, config, sharing, catalog)
}
