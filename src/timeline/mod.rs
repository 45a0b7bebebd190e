//! Where the time goes: *spans* for a trace that Perfetto opens, and totals of what a thread has waited for.
//!
//! A span lasts until it is dropped. Unless a trace is being recorded, it costs one load, and it never allocates.

mod trace;

use std::cell::Cell;
use std::ops::Sub;
use std::time::{Duration, Instant};

pub use trace::Recording;

#[must_use = "a span ends when it is dropped"]
pub struct Span {
    name: &'static str,
    number: Option<usize>,
    /// It is `None` if no trace is being recorded.
    start: Option<Instant>,
}

pub fn span(name: &'static str) -> Span {
    Span { name, number: None, start: trace::is_recording().then(Instant::now) }
}

/// A span with a number, such as a layer's index or a count of tokens.
pub fn numbered(name: &'static str, number: usize) -> Span {
    Span { name, number: Some(number), start: trace::is_recording().then(Instant::now) }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some(start) = self.start {
            trace::add(self.name, self.number, start);
        }
    }
}

/// What a pass can be held up by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// The CPU computes a layer or some experts.
    Cpu,
    /// The host waits for a card's kernels.
    Card,
    /// The host waits for weights to cross the link to a card.
    Link,
    Disk,
}

/// The time that one thread has spent on each [`Resource`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits([Duration; 4]);

thread_local! {
    static TOTALS: Cell<Waits> = const { Cell::new(Waits([Duration::ZERO; 4])) };
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

impl Waits {
    /// The calling thread's totals so far.
    pub fn so_far() -> Self {
        TOTALS.get()
    }

    pub fn of(self, resource: Resource) -> Duration {
        self.0[resource as usize]
    }
}

impl Sub for Waits {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - earlier.0[index]))
    }
}

/// A stretch of one thread's time, and the parts of it that the thread spent on each [`Resource`].
#[derive(Clone, Copy)]
#[cfg(feature = "server")]
pub struct TimeSplit {
    pub elapsed: Duration,
    pub waits: Waits,
}

/// It must be read on the thread that started it.
#[cfg(feature = "server")]
pub struct Stopwatch {
    start: Instant,
    waits: Waits,
}

#[cfg(feature = "server")]
impl Stopwatch {
    pub fn start() -> Self {
        Self { start: Instant::now(), waits: Waits::so_far() }
    }

    pub fn read(&self) -> TimeSplit {
        TimeSplit { elapsed: self.start.elapsed(), waits: Waits::so_far() - self.waits }
    }
}

/// A span that counts towards the thread's [`Waits`].
#[must_use = "a wait ends when it is dropped"]
pub struct Wait {
    resource: Resource,
    /// It is `None` inside another wait, which knows better what is being waited for.
    start: Option<Instant>,
}

pub fn wait_for(resource: Resource) -> Wait {
    Wait { resource, start: (!IS_WAITING.replace(true)).then(Instant::now) }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let Some(start) = self.start else { return };
        IS_WAITING.set(false);
        let mut totals = TOTALS.get();
        totals.0[self.resource as usize] += start.elapsed();
        TOTALS.set(totals);
        let name = match self.resource {
            // The CPU's operations have spans of their own.
            Resource::Cpu => return,
            Resource::Card => "wait for a card",
            Resource::Link => "wait for the link",
            Resource::Disk => "wait for the disk",
        };
        trace::add(name, None, start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_inside_another_counts_as_the_outer_one() {
        let pause = Duration::from_millis(2);
        let before = Waits::so_far();
        for _ in 0..2 {
            let _outer = wait_for(Resource::Link);
            drop(wait_for(Resource::Card));
            let _inner = wait_for(Resource::Card);
            std::thread::sleep(pause);
        }
        let waits = Waits::so_far() - before;
        assert!(waits.of(Resource::Link) >= 2 * pause && waits.of(Resource::Card).is_zero(), "{waits:?}");
    }
}
