//! Results go to standard output. Notices and progress go to standard error, as a bar on a terminal and as
//! an occasional line in a log.

use std::fmt::{self, Display};
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::error::{Cause, IoContext, Result};
use crate::size::Size;

const FIRST_LOG_AFTER: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// Writes to standard output at once.
pub fn write(text: impl Display) -> Result<()> {
    let mut out = std::io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).doing(|| "write to standard output".into())
}

pub fn line(text: impl Display) -> Result<()> {
    write(format_args!("{text}\n"))
}

/// A line on standard error. There is nobody to tell if that fails.
pub fn note(text: impl Display) {
    let mut out = console::Term::stderr();
    if out.is_term() {
        // A progress bar may be there. It draws itself again on the next line.
        _ = out.clear_line();
    }
    _ = out.write_all(format!("{text}\n").as_bytes());
}

pub fn start_logging(verbose: bool) {
    let level = if verbose { Level::DEBUG } else { Level::INFO };
    _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .event_format(Notices)
        .with_writer(std::io::sink)
        .try_init();
}

/// Shows each event as a [`note`].
struct Notices;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for Notices
{
    fn format_event(&self, context: &FmtContext<'_, S, N>, _: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut text = String::from(if *event.metadata().level() <= Level::WARN { "warning: " } else { "" });
        let mut explained = Explained(None);
        event.record(&mut explained);
        match explained.0 {
            Some(message) => text += &message,
            None => context.format_fields(Writer::new(&mut text), event)?,
        }
        note(text);
        Ok(())
    }
}

/// Finds an event's typed cause, and keeps its message with the remedy.
struct Explained(Option<String>);

impl Visit for Explained {
    fn record_error(&mut self, _: &Field, error: &(dyn std::error::Error + 'static)) {
        self.0 = error.downcast_ref::<Cause>().map(super::remedy::explain_cause);
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

pub fn percent(share: f64) -> String {
    // Rounded down, so that 100% means all.
    format!("{:.1}%", (share * 1000.0).floor() / 10.0)
}

/// One long step, measured in bytes.
pub struct Progress {
    activity: String,
    bar: ProgressBar,
    start: (Instant, u64),
    next_log: Instant,
}

impl Progress {
    pub fn new(activity: &str, done_bytes: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(0).with_style(style).with_prefix(activity.to_owned());
        let now = Instant::now();
        Self { activity: activity.into(), bar, start: (now, done_bytes), next_log: now + FIRST_LOG_AFTER }
    }

    pub fn activity(&self) -> &str {
        &self.activity
    }

    /// `detail` comes after the bytes.
    pub fn show(&mut self, done_bytes: u64, total_bytes: u64, detail: &str) {
        let (now, done_bytes) = (Instant::now(), done_bytes.min(total_bytes));
        if self.bar.is_hidden() && now < self.next_log {
            return;
        }
        let rate = done_bytes.saturating_sub(self.start.1) as f64 / (now - self.start.0).as_secs_f64();
        let left = Duration::try_from_secs_f64((total_bytes - done_bytes) as f64 / rate);
        let left = left.map_or(String::new(), |left| format!(", {:#} left", HumanDuration(left)));
        let text =
            format!("{} of {}{detail}, {}/s{left}", Size(done_bytes), Size(total_bytes), Size(rate as u64));
        if self.bar.is_hidden() {
            self.next_log = now + LOG_INTERVAL;
            note(format_args!("{}: {text}", self.activity));
        } else {
            self.bar.set_length(total_bytes);
            self.bar.set_position(done_bytes);
            self.bar.set_message(text);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
