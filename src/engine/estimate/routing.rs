//! How often a token finds its experts among the hottest.

use crate::engine::Source;
use crate::placement::quietly;
use crate::residency::{Counts, Profile};
use crate::settings::ProfilePath;

/// With room for a share `s` of its experts, a trained model misses `(1 - s)` to this power of its choices. It gives
/// Granite's hit rates in `docs/performance.md` to within three points.
const TRAINED_SKEW: f64 = 2.3;
/// With fewer uses of the average expert, the hottest ones in a profile are so mostly by chance.
const LEAST_MEAN_USES: u64 = 32;
/// The policy follows recent use too, which a profile does not show. That is guessed to save up to this share of misses.
const RECENCY_SAVING: f64 = 0.25;

/// The two ends of what is assumed.
#[derive(Clone, Copy)]
pub enum Outlook {
    Worst,
    Best,
}

pub enum Routing {
    /// It is anything from even to as skewed as a trained model's.
    Unknown,
    Profile {
        tokens: u64,
        /// For each number of the hottest experts, from none to all, the share of the uses that went to the others.
        miss_rates: Vec<f64>,
    },
}

impl Routing {
    /// What the model's profile says, if it has one with enough tokens.
    pub fn of(source: &Source, profile: &ProfilePath) -> Self {
        // The load that replaces a damaged profile gives notice of it.
        let opened = quietly(|| Profile::open(profile, &source.files, &source.table));
        opened.map_or(Self::Unknown, |(_, counts)| Self::from_counts(counts))
    }

    fn from_counts(Counts { tokens, mut uses }: Counts) -> Self {
        let all_uses: u64 = uses.iter().sum();
        if all_uses < LEAST_MEAN_USES * uses.len().max(1) as u64 {
            return Self::Unknown;
        }
        uses.sort_unstable_by(|a, b| b.cmp(a));
        let misses = uses.iter().scan(all_uses, |left, uses| {
            *left -= uses;
            Some(*left as f64 / all_uses as f64)
        });
        Self::Profile { tokens, miss_rates: [1.0].into_iter().chain(misses).collect() }
    }

    /// The share of choices that hit, with room for `share` of the experts.
    pub(super) fn hit_rate(&self, share: f64, outlook: Outlook) -> f64 {
        if share <= 0.0 {
            return 0.0;
        }
        let absent = (1.0 - share).max(0.0);
        let miss_rate = match (self, outlook) {
            (Self::Unknown, Outlook::Worst) => absent,
            (Self::Unknown, Outlook::Best) => absent.powf(TRAINED_SKEW),
            (Self::Profile { miss_rates, .. }, _) => {
                let held = ((1.0 - absent) * (miss_rates.len() - 1) as f64).round() as usize;
                let saving = if matches!(outlook, Outlook::Best) { RECENCY_SAVING } else { 0.0 };
                miss_rates[held] * (1.0 - saving)
            }
        };
        1.0 - miss_rate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_outlook_has_the_hit_rates_that_were_measured_on_granite() {
        for (share, measured) in [(0.125, 0.291), (0.25, 0.496), (0.5, 0.788), (1.0, 1.0), (0.0, 0.0)] {
            assert!((Routing::Unknown.hit_rate(share, Outlook::Best) - measured).abs() < 0.03, "{share}");
            assert_eq!(Routing::Unknown.hit_rate(share, Outlook::Worst), share);
        }
    }

    #[test]
    fn a_profile_counts_once_it_has_enough_tokens() {
        let routing = |scale: u64| {
            Routing::from_counts(Counts {
                tokens: 8 * scale,
                uses: [1, 4, 1, 2].map(|uses| uses * scale).into(),
            })
        };
        assert!(matches!(routing(15), Routing::Unknown));
        let hit_rates = [0.0, 0.25, 0.5, 0.75, 1.0].map(|share| routing(16).hit_rate(share, Outlook::Worst));
        assert_eq!(hit_rates, [0.0, 0.5, 0.75, 0.875, 1.0]);
    }
}
