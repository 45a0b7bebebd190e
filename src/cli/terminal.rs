//! Results go to standard output. Progress goes to standard error, as a bar on a terminal and as an occasional line in
//! the log.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use crate::error::{IoContext, Result};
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

/// Writes a line to the log.
pub fn note(text: impl Display) {
    tracing::info!("{text}");
}

/// Writes a line to standard error alone. A failure is ignored, since there is nowhere left to report it.
pub fn aside(text: impl Display) {
    let mut out = console::Term::stderr();
    if out.is_term() {
        // A progress bar may be on the current line. It is erased, and redraws itself below the text.
        _ = out.clear_line();
    }
    _ = out.write_all(format!("{text}\n").as_bytes());
}

/// A share from 0 to 1 as a percentage. It is rounded down, so that 100% is shown only when nothing is missing.
pub fn percent(share: f64) -> String {
    format!("{:.1}%", (share * 1000.0).floor() / 10.0)
}

/// Shows the progress of one long step that is measured in bytes.
pub struct Progress {
    activity: String,
    bar: ProgressBar,
    started: Instant,
    /// The bytes that were already done at the start, which do not count towards the rate.
    initial_bytes: u64,
    /// When the next line is due, if standard error is not a terminal.
    next_log: Instant,
}

impl Progress {
    pub fn new(activity: &str, done_bytes: u64) -> Self {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(0).with_style(style).with_prefix(activity.to_owned());
        let now = Instant::now();
        Self {
            activity: activity.into(),
            bar,
            started: now,
            initial_bytes: done_bytes,
            next_log: now + FIRST_LOG_AFTER,
        }
    }

    pub fn activity(&self) -> &str {
        &self.activity
    }

    /// Updates the bar, or writes a line if one is due. `detail` is shown after the byte counts.
    pub fn show(&mut self, done_bytes: u64, total_bytes: u64, detail: &str) {
        let now = Instant::now();
        if self.bar.is_hidden() && now < self.next_log {
            return;
        }
        let done_bytes = done_bytes.min(total_bytes);
        let rate = done_bytes.saturating_sub(self.initial_bytes) as f64 / (now - self.started).as_secs_f64();
        // While the rate is zero, there is no estimate of the time left.
        let left = match Duration::try_from_secs_f64((total_bytes - done_bytes) as f64 / rate) {
            Ok(duration) => format!(", {:#} left", HumanDuration(duration)),
            Err(_) => String::new(),
        };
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
