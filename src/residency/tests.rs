//! Seeded simulations: of the policy alone against a model of what it may do, and of the real pager and reader
//! on a simulated disk. A failure names its seed.

mod paging;
mod policy;
mod promotion;
mod rig;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Runs `scenario` once for each seed below `count`.
fn for_seeds(count: u64, mut scenario: impl FnMut(&mut ChaCha8Rng)) {
    struct Reminder(u64);
    impl Drop for Reminder {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("the seed was {}", self.0);
            }
        }
    }
    for seed in crate::needs::sample(0..count) {
        let _reminder = Reminder(seed);
        scenario(&mut ChaCha8Rng::seed_from_u64(seed));
    }
}

fn one_of<T: Copy>(choices: &[T], random: &mut impl Rng) -> T {
    choices[random.random_range(0..choices.len())]
}
