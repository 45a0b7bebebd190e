//! Switches prefetch off where it does not pay, and tries it again now and then.
//!
//! The account is in bytes of disk time. A right guess gains what had landed before it was needed. A wrong one
//! loses what was still in flight, since a real miss waits behind that.

/// Batches between two verdicts.
const TRIAL_BATCHES: u32 = 16;
const FIRST_PAUSE_BATCHES: u32 = 64;
const LONGEST_PAUSE_BATCHES: u32 = 2048;

pub struct Governor {
    balance_bytes: i64,
    on: bool,
    batches_left: u32,
    next_pause: u32,
}

impl Default for Governor {
    fn default() -> Self {
        Self { balance_bytes: 0, on: true, batches_left: TRIAL_BATCHES, next_pause: FIRST_PAUSE_BATCHES }
    }
}

impl Governor {
    pub fn is_on(&self) -> bool {
        self.on
    }

    pub fn gained(&mut self, bytes: u64) {
        self.balance_bytes += bytes as i64;
    }

    pub fn lost(&mut self, bytes: u64) {
        self.balance_bytes -= bytes as i64;
    }

    pub fn batch_finished(&mut self) {
        self.batches_left -= 1;
        if self.batches_left > 0 {
            return;
        }
        *self = match (self.on, self.balance_bytes > 0) {
            (true, true) => Self::default(),
            (true, false) => {
                let next_pause = LONGEST_PAUSE_BATCHES.min(2 * self.next_pause);
                Self { balance_bytes: 0, on: false, batches_left: self.next_pause, next_pause }
            }
            (false, _) => Self { next_pause: self.next_pause, ..Self::default() },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches_on(governor: &mut Governor, gain_bytes: u64) -> usize {
        let batch = |_: &u32| {
            let on = governor.is_on();
            if on {
                governor.gained(gain_bytes);
                governor.lost(100);
            }
            governor.batch_finished();
            on
        };
        (0..10_000).filter(batch).count()
    }

    #[test]
    fn it_is_off_while_prefetch_loses_and_comes_back_when_it_gains() {
        let mut governor = Governor::default();
        assert_eq!(batches_on(&mut governor, 101), 10_000);
        assert!(batches_on(&mut governor, 99) < 200);
        assert!(batches_on(&mut governor, 101) >= 10_000 - LONGEST_PAUSE_BATCHES as usize);
    }
}
