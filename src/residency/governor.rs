//! Switches prefetch off where it does not pay, and tries it again now and then.
//!
//! Gains and losses are disk time, measured in bytes. A right prediction gains the bytes that had arrived before
//! the expert was needed. A wrong one loses the bytes that were still in flight, since a real miss waits behind them.

/// Prefetch runs for this many batches before its gains are weighed against its losses.
const TRIAL_BATCHES: u32 = 16;
/// After a trial that lost, prefetch pauses. The pause doubles with each further loss, within these limits.
const FIRST_PAUSE_BATCHES: u32 = 64;
const LONGEST_PAUSE_BATCHES: u32 = 2048;

pub struct PrefetchGovernor {
    net_gain_bytes: i64,
    is_on: bool,
    /// What is left of the present trial or pause.
    batches_left: u32,
    next_pause_batches: u32,
}

impl Default for PrefetchGovernor {
    fn default() -> Self {
        Self {
            net_gain_bytes: 0,
            is_on: true,
            batches_left: TRIAL_BATCHES,
            next_pause_batches: FIRST_PAUSE_BATCHES,
        }
    }
}

impl PrefetchGovernor {
    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn gained(&mut self, bytes: u64) {
        self.net_gain_bytes += bytes as i64;
    }

    pub fn lost(&mut self, bytes: u64) {
        self.net_gain_bytes -= bytes as i64;
    }

    pub fn batch_finished(&mut self) {
        self.batches_left -= 1;
        if self.batches_left > 0 {
            return;
        }
        if !self.is_on {
            self.is_on = true;
            self.batches_left = TRIAL_BATCHES;
        } else if self.net_gain_bytes > 0 {
            self.batches_left = TRIAL_BATCHES;
            self.next_pause_batches = FIRST_PAUSE_BATCHES;
        } else {
            self.is_on = false;
            self.batches_left = self.next_pause_batches;
            self.next_pause_batches = LONGEST_PAUSE_BATCHES.min(2 * self.next_pause_batches);
        }
        self.net_gain_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs 10,000 batches in which prefetch loses 100 bytes, and counts those in which it was on.
    fn batches_on(governor: &mut PrefetchGovernor, gain_bytes: u64) -> usize {
        let mut count = 0;
        for _ in 0..10_000 {
            if governor.is_on() {
                governor.gained(gain_bytes);
                governor.lost(100);
                count += 1;
            }
            governor.batch_finished();
        }
        count
    }

    #[test]
    fn it_is_off_while_prefetch_loses_and_comes_back_when_it_gains() {
        let mut governor = PrefetchGovernor::default();
        assert_eq!(batches_on(&mut governor, 101), 10_000);
        assert!(batches_on(&mut governor, 99) < 200);
        assert!(batches_on(&mut governor, 101) >= 10_000 - LONGEST_PAUSE_BATCHES as usize);
    }
}
