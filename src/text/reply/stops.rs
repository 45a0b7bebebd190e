//! Finds stop strings in streamed text, where one may be spread over several tokens.

use super::calls::before_partial;
use crate::error::{Result, fail};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Passes text on until a stop string is complete. If two are complete at the same byte, the longer one counts.
pub struct Stops {
    stops: Vec<String>,
    /// The end of the text so far, which is held back because it may be the start of a stop string.
    held: String,
}

impl Stops {
    /// Empty stop strings are ignored.
    pub fn new(mut stops: Vec<String>) -> Result<Self> {
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            fail!(
                Input,
                "the limit is {MAX_STOPS} stop strings of {MAX_STOP_BYTES} bytes; send fewer or shorter ones"
            );
        }
        Ok(Self { stops, held: String::new() })
    }

    /// The most memory that the stop strings and the text that is held back take.
    pub fn heap_bytes(&self) -> usize {
        let longest = self.stops.iter().map(String::len).max().unwrap_or(0);
        self.stops.capacity() * size_of::<String>()
            + self.stops.iter().map(String::capacity).sum::<usize>()
            + 2 * longest
    }

    /// Takes more text. Returns the text that is now certain to come before any stop string, and the stop string if
    /// one was found.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let mut text = self.flush() + text;
        let found = self.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop)));
        if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start)) {
            text.truncate(start);
            return (text, Some(stop.clone()));
        }
        if let Some(start) = self.stops.iter().map(|stop| before_partial(&text, stop).len()).min() {
            self.held = text.split_off(start);
        }
        (text, None)
    }

    /// Returns the text that was held back, for when no more will follow it.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
