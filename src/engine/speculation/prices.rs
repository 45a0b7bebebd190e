//! What a pass of so many tokens costs, in passes of one: an estimate from the model's shape, times what was measured.

/// Passes of 1, 2, up to 4, up to 8, … tokens share a correction.
const SIZES: usize = 9;
/// Passes without a draft that are timed before any with one.
const FIRST_PASSES: u64 = 4;
/// A measurement counts for more, the longer ago the last one was.
const LEAST_WEIGHT: f64 = 1.0 / 6.0;
const MOST_WEIGHT: f64 = 0.5;

/// All as shares of a pass of one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// Reading the routed experts, of which one token uses the share `active`.
    pub experts: f64,
    pub active: f64,
    /// Multiplying with one more token.
    pub token: f64,
    /// Drafting one with the head.
    pub head: f64,
}

impl Estimate {
    fn of_pass(&self, tokens: usize) -> f64 {
        // Were the tokens to choose independently, they would use so many times the experts of one.
        let spread: f64 = match self.active {
            0.0 => 1.0,
            active => (1.0 - (1.0 - active).powi(tokens as i32)) / active,
        };
        1.0 + self.experts * (spread - 1.0) + self.token * (tokens - 1) as f64
    }
}

/// A geometric mean of recent values, which one stall hardly moves.
#[derive(Clone, Copy, Default)]
struct Mean {
    value: Option<f64>,
    /// The pass that last added to it.
    pass: u64,
}

impl Mean {
    /// `start` stands for the values before the first.
    fn add(&mut self, value: f64, start: f64, pass: u64) {
        let age = self.value.map_or(u64::MAX, |_| pass - self.pass);
        let (old, weight) = (self.value.unwrap_or(start), (age as f64 * LEAST_WEIGHT).min(MOST_WEIGHT));
        *self = Self { value: Some(old * (value / old).powf(weight.max(LEAST_WEIGHT))), pass };
    }
}

#[derive(Clone)]
pub struct Prices {
    estimate: Estimate,
    /// Seconds for each unit of price. Passes without drafts set it, so that it follows the machine and the depth.
    pace: Mean,
    corrections: [Mean; SIZES],
    head_correction: Mean,
    passes: u64,
}

fn size_of_pass(tokens: usize) -> usize {
    (tokens.next_power_of_two().ilog2() as usize).min(SIZES - 1)
}

impl Prices {
    pub fn new(estimate: Estimate) -> Self {
        let none = Mean::default();
        Self { estimate, pace: none, corrections: [none; SIZES], head_correction: none, passes: 0 }
    }

    pub fn have_a_pace(&self) -> bool {
        self.passes >= FIRST_PASSES
    }

    /// A size that has not been measured is taken to be like the next smaller one.
    fn correction(&self, tokens: usize) -> f64 {
        self.corrections[..=size_of_pass(tokens)].iter().rev().find_map(|mean| mean.value).unwrap_or(1.0)
    }

    pub fn of_pass(&self, tokens: usize) -> f64 {
        self.estimate.of_pass(tokens) * self.correction(tokens)
    }

    pub fn of_head(&self) -> f64 {
        self.estimate.head * self.head_correction.value.unwrap_or(1.0)
    }

    /// Event: a pass of `tokens`, none of them a prompt's, took so long.
    pub fn pass_took(&mut self, tokens: usize, has_drafts: bool, seconds: f64) {
        let seconds = seconds.max(f64::EPSILON);
        if !has_drafts {
            let pace = seconds / self.of_pass(tokens);
            self.passes += 1;
            self.pace.add(pace, pace, self.passes);
        } else if let Some(pace) = self.pace.value {
            let (correction, start) =
                (seconds / pace / self.estimate.of_pass(tokens), self.correction(tokens));
            self.passes += 1;
            self.corrections[size_of_pass(tokens)].add(correction, start, self.passes);
        }
    }

    /// Event: the head took so long for one token.
    pub fn head_took(&mut self, seconds: f64) {
        if let Some(pace) = self.pace.value {
            self.head_correction.add(seconds.max(f64::EPSILON) / pace / self.estimate.head, 1.0, self.passes);
        }
    }
}
