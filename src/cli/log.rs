//! The log: the `tracing` events of the whole program, on standard error and in a file.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use console::Style;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use super::terminal;
use super::values::{Tristate, tristate};
use crate::error::{Cause, IoContext, Result, fail};
use crate::gguf;

/// It is unset until the flags have been read.
static LOG: OnceLock<Log> = OnceLock::new();

#[derive(clap::Args)]
pub struct LogFlags {
    /// Say more on standard error
    #[arg(short, long, global = true, display_order = 1000)]
    verbose: bool,
    #[command(flatten)]
    details: Details,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
struct Details {
    /// 1 is only errors, 2 adds warnings, 3 is the default, and 4 or more is -v (also -lv)
    #[arg(long, value_name = "N", global = true, hide_short_help = true)]
    log_verbosity: Option<i32>,
    /// Say nothing but the error that ends the program
    #[arg(long, global = true, hide_short_help = true)]
    log_disable: bool,
    /// Also add the log to this file
    #[arg(long, value_name = "PATH", global = true, hide_short_help = true)]
    log_file: Option<PathBuf>,
    /// Colour warnings and errors [default: on a terminal]
    #[arg(long, value_name = "on|off|auto", global = true, hide_short_help = true)]
    #[arg(num_args = 0..=1, default_missing_value = "on", value_parser = tristate)]
    log_colors: Option<Tristate>,
    /// Begin each line with the letter of its level
    #[arg(long, global = true, hide_short_help = true)]
    log_prefix: bool,
    /// Begin each line with the time
    #[arg(long, global = true, hide_short_help = true)]
    log_timestamps: bool,
    /// Write each line as a JSON object
    #[arg(long, global = true, hide_short_help = true)]
    log_jsonl: bool,
}

#[derive(Default)]
struct Log {
    file: Option<File>,
    /// `None` leaves it to the terminal.
    has_colors: Option<bool>,
    has_prefix: bool,
    has_timestamps: bool,
    is_json: bool,
}

impl LogFlags {
    /// Sends all later events to the log.
    pub fn start(&self) -> Result<()> {
        let details = &self.details;
        let level = match details.log_verbosity {
            _ if details.log_disable => LevelFilter::OFF,
            _ if self.verbose => LevelFilter::DEBUG,
            Some(..=0) => LevelFilter::OFF,
            Some(1) => LevelFilter::ERROR,
            Some(2) => LevelFilter::WARN,
            Some(3) | None => LevelFilter::INFO,
            Some(4..) => LevelFilter::DEBUG,
        };
        _ = LOG.set(Log {
            file: details.log_file.as_deref().map(open).transpose()?,
            has_colors: details.log_colors.and_then(|choice| choice.0),
            has_prefix: details.log_prefix,
            has_timestamps: details.log_timestamps,
            is_json: details.log_jsonl,
        });
        let subscriber = tracing_subscriber::fmt().with_max_level(level).event_format(Formatter);
        _ = subscriber.with_writer(std::io::sink).try_init();
        Ok(())
    }
}

/// The log is added to the file, so that a restart keeps the lines that say why there was one.
fn open(path: &Path) -> Result<File> {
    if gguf::has_magic(path) {
        fail!(Input, "{} is a model; give --log-file another file", path.display());
    }
    let file = File::options().append(true).create(true).open(path);
    file.doing(|| format!("write the log to {} (choose another file with --log-file)", path.display()))
}

/// Writes a line whatever the verbosity is. A failure is ignored, since there is nowhere left to report it.
pub fn write(level: Level, message: &str) {
    let before_the_flags = Log::default();
    let log = LOG.get().unwrap_or(&before_the_flags);
    let line = log.line(level, message);
    if let Some(mut file) = log.file.as_ref() {
        _ = file.write_all(format!("{line}\n").as_bytes());
    }
    let style = match level {
        Level::ERROR if !log.is_json => Style::new().red(),
        Level::WARN if !log.is_json => Style::new().yellow(),
        _ => Style::new(),
    };
    let has_colors = log.has_colors.unwrap_or_else(console::colors_enabled_stderr);
    terminal::aside(style.force_styling(has_colors).apply_to(line));
}

impl Log {
    fn line(&self, level: Level, message: &str) -> String {
        let time = || chrono::Local::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, false);
        if self.is_json {
            let level = level.as_str().to_ascii_lowercase();
            return json!({ "type": "log", "time": time(), "level": level, "msg": message }).to_string();
        }
        let time = if self.has_timestamps { time() + " " } else { String::new() };
        let letter = if self.has_prefix { format!("{:.1} ", level.as_str()) } else { String::new() };
        let label = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        format!("{time}{letter}{label}{message}")
    }
}

/// Writes each event itself, so that it does not collide with a progress bar. It gives nothing to the subscriber's
/// own writer.
struct Formatter;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Formatter
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, _: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut visitor = CauseVisitor(None);
        event.record(&mut visitor);
        let mut message = String::new();
        match visitor.0 {
            Some(explained) => message = explained,
            None => context.format_fields(Writer::new(&mut message), event)?,
        }
        write(*event.metadata().level(), &message);
        Ok(())
    }
}

/// Finds an event's typed cause, and keeps its message with the remedy.
struct CauseVisitor(Option<String>);

impl Visit for CauseVisitor {
    fn record_error(&mut self, _: &Field, error: &(dyn std::error::Error + 'static)) {
        self.0 = error.downcast_ref::<Cause>().map(super::remedy::explain_cause);
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}
