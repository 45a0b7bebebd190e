//! Decides which short passes the cards record as graphs, and which recordings they keep.

/// Each takes memory of the driver's, outside the plan.
const MAX_RECORDINGS: usize = 32;
const REMEMBERED_PASSES: usize = 64;

/// All that the launches of a short pass depend on, as numbers that only its maker understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassKey(pub [usize; 8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Building a graph costs more than launching its kernels once, and many passes never come again.
    LaunchDirectly,
    /// This and the next have the index of the recording.
    Record(usize),
    Replay(usize),
}

#[derive(Default)]
pub struct Recordings {
    /// Each recording's key, unless it is incomplete, and when it was last used.
    entries: Vec<(Option<PassKey>, u64)>,
    /// The last passes that were launched directly, the newest last.
    seen: Vec<PassKey>,
    clock: u64,
}

impl Recordings {
    /// A recording counts only once [`complete`](Self::complete) has been called.
    pub fn decide(&mut self, key: PassKey) -> Decision {
        self.clock += 1;
        if let Some(index) = self.entries.iter().position(|&(known, _)| known == Some(key)) {
            self.entries[index].1 = self.clock;
            return Decision::Replay(index);
        }
        let Some(position) = self.seen.iter().position(|&seen| seen == key) else {
            if self.seen.len() == REMEMBERED_PASSES {
                self.seen.remove(0);
            }
            self.seen.push(key);
            return Decision::LaunchDirectly;
        };
        self.seen.remove(position);
        if self.entries.len() < MAX_RECORDINGS {
            self.entries.push((None, 0));
        }
        let oldest = (0..self.entries.len()).min_by_key(|&index| self.entries[index].1).unwrap_or(0);
        self.entries[oldest] = (None, self.clock);
        Decision::Record(oldest)
    }

    pub fn complete(&mut self, index: usize, key: PassKey) {
        self.entries[index].0 = Some(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_is_recorded_the_second_time_in_place_of_the_least_recently_used() {
        let key = |number| PassKey([number; 8]);
        let mut recordings = Recordings::default();
        for number in 0..MAX_RECORDINGS {
            assert_eq!(recordings.decide(key(number)), Decision::LaunchDirectly);
            assert_eq!(recordings.decide(key(number)), Decision::Record(number));
            recordings.complete(number, key(number));
        }
        assert_eq!(recordings.decide(key(0)), Decision::Replay(0));
        assert_eq!(recordings.decide(key(99)), Decision::LaunchDirectly);
        assert_eq!(recordings.decide(key(99)), Decision::Record(1));
        // That recording has failed.
        assert_eq!([99, 1].map(|number| recordings.decide(key(number))), [Decision::LaunchDirectly; 2]);
    }
}
