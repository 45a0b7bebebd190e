//! How fast a plan would run, worked out from the model's shapes and the machine's measured speeds. No weight is
//! computed with. `docs/estimates.md` describes the method.

mod choice;
mod gauge;
mod routing;
mod time;
mod upgrades;
mod work;

pub use choice::{Contender, recommend};
pub use gauge::{Disk, Gauge, Speeds};
pub use routing::Routing;
pub use time::Limit;
pub use upgrades::{Resource, Upgrade};
pub use work::Work;

use crate::engine::Source;
use crate::placement::Plan;
use routing::Outlook;

/// The prompt whose prefill is estimated, which is that of `bench`.
pub const PROMPT_TOKENS: usize = 512;
/// How far a speed is taken to lie from what is worked out. One machine's speed drifts by a fifth between minutes, and
/// no estimate with a card has been compared with a real one.
const CPU_UNCERTAINTY: f64 = 0.15;
const GPU_UNCERTAINTY: f64 = 0.35;

/// A range of tokens a second.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub low: f64,
    pub high: f64,
    /// The speed at the mean of the longest and the shortest time. It lies below the middle of a wide range, since
    /// misses add to the time and not to the speed.
    pub expected: f64,
    /// What takes the most time.
    pub limit: Limit,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub decode: Speed,
    pub prefill: Speed,
    /// The range of the share of decode's choices that find their expert in RAM or VRAM.
    pub hit_rate: [f64; 2],
    /// The same for VRAM alone.
    pub vram_hit_rate: [f64; 2],
}

impl Estimate {
    pub fn new(work: &Work, speeds: &Speeds, routing: &Routing) -> Self {
        let outlooks = [Outlook::Worst, Outlook::Best];
        let uncertainty = if work.uses_cards() { GPU_UNCERTAINTY } else { CPU_UNCERTAINTY };
        let speed = |tokens: usize, [longest, shortest]: [time::Time; 2]| Speed {
            low: tokens as f64 / longest.seconds() * (1.0 - uncertainty),
            high: tokens as f64 / shortest.seconds() * (1.0 + uncertainty),
            expected: tokens as f64 / longest.seconds().midpoint(shortest.seconds()),
            limit: (longest + shortest).limit(),
        };
        let decode = |outlook| work.decode(speeds, |share| routing.hit_rate(share, outlook));
        Self {
            decode: speed(1, outlooks.map(decode)),
            prefill: speed(PROMPT_TOKENS, [work.prefill(speeds, PROMPT_TOKENS); 2]),
            hit_rate: outlooks.map(|outlook| routing.hit_rate(work.resident_share, outlook)),
            vram_hit_rate: outlooks
                .map(|outlook| work.vram_hit_rate(|share| routing.hit_rate(share, outlook))),
        }
    }

    /// Whether the experts lie in different tiers, so that the speed depends on which of them the tokens choose.
    pub fn depends_on_routing(&self) -> bool {
        self.hit_rate[0] < 1.0 || (self.vram_hit_rate[1] > 0.0 && self.vram_hit_rate[0] < 1.0)
    }
}

/// Estimates the plans of one model.
pub struct Estimator<'a> {
    pub source: &'a Source,
    pub disk: Disk<'a>,
    pub routing: Routing,
    pub gauge: &'a mut Gauge,
}

impl Estimator<'_> {
    /// The estimate, and the speeds from which it comes. Any that the cache lacks are measured now.
    pub fn estimate(&mut self, plan: &Plan) -> crate::error::Result<(Estimate, Speeds)> {
        let work = Work::new(self.source, plan);
        let speeds = self.gauge.speeds(self.source, plan, &work, self.disk)?;
        Ok((Estimate::new(&work, &speeds, &self.routing), speeds))
    }
}
