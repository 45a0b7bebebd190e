//! What a forward pass of several tokens costs, in units of a pass of one token. The cost is an estimate from the
//! model's shape, multiplied by a correction that is measured for each size of pass.

/// Passes of 1, 2, up to 4, up to 8, … tokens share a correction.
const SIZE_BUCKETS: usize = 9;
/// This many passes without a draft are timed before the first draft is made.
const CALIBRATION_PASSES: u64 = 4;
/// The bounds on the weight of a new measurement in a moving average. It grows with the time since the last one.
const MIN_WEIGHT: f64 = 1.0 / 6.0;
const MAX_WEIGHT: f64 = 0.5;

/// What the model's shape says about its costs. Each cost is a share of the time of a pass of one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// The cost of reading one token's routed experts.
    pub experts: f64,
    /// The share of all routed experts that one token uses.
    pub active: f64,
    /// The cost of multiplying with one more token.
    pub token: f64,
    /// The cost of drafting one token with the MTP head or the draft model.
    pub drafting: f64,
    /// The cost of each token that a draft model has to catch up on.
    pub catching_up: f64,
    /// Where warmup has timed the draft model, this replaces those two once the model has been timed as well.
    pub draft_seconds: Option<DraftSeconds>,
}

/// How long a draft model takes for a pass of one token, and for each token of a batch.
#[derive(Clone, Copy, Debug)]
pub struct DraftSeconds {
    pub pass: f64,
    pub token: f64,
}

impl Estimate {
    fn pass_cost(&self, tokens: usize) -> f64 {
        // If the tokens chose their experts independently, together they would use this many times those of one.
        let spread: f64 = match self.active {
            0.0 => 1.0,
            active => (1.0 - (1.0 - active).powi(tokens as i32)) / active,
        };
        1.0 + self.experts * (spread - 1.0) + self.token * (tokens - 1) as f64
    }
}

/// A moving geometric mean, which a single stall hardly moves.
#[derive(Clone, Copy, Default)]
struct MovingAverage {
    value: Option<f64>,
    /// The number of the pass that last added to it.
    last_pass: u64,
}

impl MovingAverage {
    /// Adds a measurement from pass number `pass`. Before the first, the average is taken to be `initial`.
    fn add(&mut self, value: f64, initial: f64, pass: u64) {
        let weight = match self.value {
            Some(_) => ((pass - self.last_pass) as f64 * MIN_WEIGHT).clamp(MIN_WEIGHT, MAX_WEIGHT),
            None => MAX_WEIGHT,
        };
        let old = self.value.unwrap_or(initial);
        self.value = Some(old * (value / old).powf(weight));
        self.last_pass = pass;
    }
}

pub struct CostModel {
    estimate: Estimate,
    /// The seconds that one unit of cost takes. Passes without drafts set it, so it follows the machine's load and the
    /// length of the context.
    unit_seconds: MovingAverage,
    corrections: [MovingAverage; SIZE_BUCKETS],
    drafting_correction: MovingAverage,
    passes: u64,
}

fn size_bucket(tokens: usize) -> usize {
    (tokens.next_power_of_two().ilog2() as usize).min(SIZE_BUCKETS - 1)
}

impl CostModel {
    pub fn new(estimate: Estimate) -> Self {
        Self {
            estimate,
            unit_seconds: MovingAverage::default(),
            corrections: Default::default(),
            drafting_correction: MovingAverage::default(),
            passes: 0,
        }
    }

    pub fn is_calibrated(&self) -> bool {
        self.passes >= CALIBRATION_PASSES
    }

    /// A size that has not been measured takes the correction of the next smaller one that has.
    fn correction(&self, tokens: usize) -> f64 {
        self.corrections[..=size_bucket(tokens)].iter().rev().find_map(|average| average.value).unwrap_or(1.0)
    }

    pub fn pass_cost(&self, tokens: usize) -> f64 {
        self.estimate.pass_cost(tokens) * self.correction(tokens)
    }

    /// The costs of drafting a token and of catching up on one, before any correction.
    fn expected_draft_costs(&self) -> [f64; 2] {
        match self.estimate.draft_seconds.zip(self.unit_seconds.value) {
            Some((seconds, unit)) => [seconds.pass, seconds.token].map(|each| each.max(f64::EPSILON) / unit),
            None => [self.estimate.drafting, self.estimate.catching_up],
        }
    }

    /// The cost of one pass of the MTP head or the draft model.
    pub fn drafting_cost(&self) -> f64 {
        let [drafting, _] = self.expected_draft_costs();
        drafting * self.drafting_correction.value.unwrap_or(1.0)
    }

    /// The cost of having the draft model compute so many tokens before it drafts.
    pub fn catch_up_cost(&self, tokens: usize) -> f64 {
        let [_, catching_up] = self.expected_draft_costs();
        if tokens == 0 { 0.0 } else { self.drafting_cost() + catching_up * tokens as f64 }
    }

    /// Records how long a decode pass of `tokens` took.
    pub fn record_pass(&mut self, tokens: usize, has_drafts: bool, seconds: f64) {
        let seconds = seconds.max(f64::EPSILON);
        if !has_drafts {
            let unit_seconds = seconds / self.pass_cost(tokens);
            self.passes += 1;
            self.unit_seconds.add(unit_seconds, unit_seconds, self.passes);
        } else if let Some(unit_seconds) = self.unit_seconds.value {
            let correction = seconds / unit_seconds / self.estimate.pass_cost(tokens);
            let initial = self.correction(tokens);
            self.passes += 1;
            self.corrections[size_bucket(tokens)].add(correction, initial, self.passes);
        }
    }

    /// Records how long one pass of the MTP head or the draft model took.
    pub fn record_drafting(&mut self, seconds: f64) {
        if let Some(unit_seconds) = self.unit_seconds.value {
            let [expected, _] = self.expected_draft_costs();
            let correction = seconds.max(f64::EPSILON) / unit_seconds / expected;
            self.drafting_correction.add(correction, 1.0, self.passes);
        }
    }
}
