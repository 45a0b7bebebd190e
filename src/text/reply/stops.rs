//! Stop strings in text that arrives in pieces.

use crate::error::{Result, fail};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// Passes text on up to the stop string that is complete first; of two that end together, the longer.
pub struct Stops {
    stops: Vec<String>,
    /// The start of a stop string.
    held: String,
}

impl Stops {
    /// An empty string stops nothing.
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

    /// The text that is certain to come before any stop string, and the one that was found.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let mut text = self.flush() + text;
        let found = self.stops.iter().filter_map(|stop| Some((text.find(stop)?, stop)));
        if let Some((start, stop)) = found.min_by_key(|&(start, stop)| (start + stop.len(), start)) {
            text.truncate(start);
            return (text, Some(stop.clone()));
        }
        let start_of = |stop: &String| {
            let mut starts = text.len().saturating_sub(stop.len())..text.len();
            starts.find(|&start| stop.as_bytes().starts_with(&text.as_bytes()[start..]))
        };
        if let Some(start) = self.stops.iter().filter_map(start_of).min() {
            self.held = text.split_off(start);
        }
        (text, None)
    }

    /// Gives up what was held back.
    pub fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
