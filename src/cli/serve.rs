//! `preheat serve`: llama-server's flags, and their meaning for the server.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;

use super::answer_flags::AnswerFlags;
use super::flags::{LoadFlags, SamplingFlags};
use super::speculation_flags::SpeculationFlags;
use super::template_flags::TemplateFlags;
use super::{load, plan, remedy, terminal};
use crate::engine::{Meter, Reach, Source};
use crate::error::{IoContext, Result, fail};
use crate::server::{self, Capacity, Config};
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
    /// The most tokens in an answer whose request gives no limit; -1 is until the context ends
    #[arg(short = 'n', long, alias = "n-predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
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
    let defaults = arguments.answers.options(&arguments.sampling, arguments.predict)?;
    let capacity = arguments.capacity.capacity();
    let speculation = arguments.speculation.settings()?;
    let keys = arguments.keys()?;
    let template = arguments.template.choice()?;
    let listening = || {
        format!(
            "listen on port {} of {} (choose another with --port or --host)",
            arguments.port, arguments.host
        )
    };
    let listener =
        TcpListener::bind((arguments.host.trim_matches(['[', ']']), arguments.port)).doing(listening)?;
    let address = listener.local_addr().doing(listening)?;
    if keys.is_empty() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} may use the model; set --api-key");
    }

    let path = arguments.load.engine.model.path()?;
    let settings = Settings { serving: Some(capacity.serving()), speculation, ..arguments.load.settings() };
    let source = Source::open_for(&path, &settings)?;
    let preprocessor = Preprocessor::new(&source, template.as_deref())?;
    let warmup = (!arguments.load.engine.no_warmup).then_some(Reach::Budget);
    let files = Arc::clone(&source.files);
    let loader = move |meter: &Meter| {
        let plan = source.plan(&settings, false)?;
        let description = plan::json(&plan, &settings);
        Ok((load::metered_engine(source.clone(), &settings, plan, warmup, meter)?, description))
    };
    let config = Config {
        name: arguments.name(&path),
        aliases: arguments.alias.iter().cloned().collect(),
        capacity,
        keys,
        origins: arguments
            .cors_origins
            .iter()
            .map(|origin| origin.trim().trim_end_matches('/').into())
            .collect(),
        ping_interval: arguments.sse_ping_interval,
        sleep_after: arguments.sleep_idle_seconds,
        defaults,
        explain: remedy::explain,
    };
    terminal::line(format_args!("listening on http://{address}"))?;
    server::serve(listener, config, preprocessor, files, Box::new(loader))
}
