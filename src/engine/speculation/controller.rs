//! Chooses the source and the length of each draft, for the most expected tokens per unit of time. It reads no clock
//! itself: the scheduler tells its cost model how long each pass took.

use super::cost_model::{CostModel, Estimate};
use super::drafter::{DraftSource, Drafter};
use crate::settings::{DraftLengths, Speculation};

/// The cost that a draft adds to a pass is multiplied by this, so that a draft of doubtful gain is left out.
const COST_MARGIN: f64 = 1.1;
/// Each choice adds this many tokens to a budget for exploration, which tries a length that seems worse in order to
/// learn whether its cost has changed.
const EXPLORATION_RATE: f64 = 1.0 / 128.0;
const INITIAL_EXPLORATION_BUDGET: f64 = 1.0;
/// Catching up is paid for at once, and must earn that back before the answer ends. An answer is taken to go on for
/// half of its length so far, and for at least this many tokens.
const MIN_TOKENS_TO_COME: usize = 16;

/// The next forward pass, with the drafts that have been chosen for it so far.
#[derive(Clone, Copy, Debug)]
pub struct PlannedPass {
    sequences: usize,
    tokens: usize,
    /// How many of those tokens are expected to be kept.
    expected_tokens: f64,
    /// How many more drafted tokens fit.
    room: usize,
}

impl PlannedPass {
    /// A pass with one token of each sequence, which may grow to `max_tokens`.
    pub fn new(sequences: usize, max_tokens: usize) -> Self {
        let room = max_tokens.saturating_sub(sequences);
        Self { sequences, tokens: sequences, expected_tokens: sequences as f64, room }
    }
}

/// A draft that could be made. Its expected tokens and its cost are those of the whole pass with it.
#[derive(Clone, Copy)]
struct Candidate {
    source: DraftSource,
    length: usize,
    expected_tokens: f64,
    cost: f64,
    /// What the draft model's catching up would take. `cost` has only this pass's share of it.
    catch_up_cost: f64,
}

impl Candidate {
    fn throughput(self) -> f64 {
        self.expected_tokens / self.cost
    }

    fn better(self, other: Self) -> Self {
        if other.throughput() > self.throughput() { other } else { self }
    }
}

/// The drafts that one sequence could add to a pass.
#[derive(Clone, Copy)]
struct Choice<'a> {
    settings: Speculation,
    drafter: &'a Drafter,
    costs: &'a CostModel,
    pass: PlannedPass,
    max_length: usize,
    /// The tokens of the answer over which the cost of catching up is spread.
    tokens_to_come: usize,
}

impl Choice<'_> {
    fn no_draft(self) -> Candidate {
        Candidate {
            source: DraftSource::Lookup,
            length: 0,
            expected_tokens: self.pass.expected_tokens,
            cost: self.costs.pass_cost(self.pass.tokens),
            catch_up_cost: 0.0,
        }
    }

    /// The sources that can draft now, with the lookup first.
    fn sources(self) -> impl Iterator<Item = (DraftSource, DraftLengths)> {
        let lookup = self.settings.lookup.filter(|_| self.drafter.has_match());
        let lookup = lookup.map(|lookup| (DraftSource::Lookup, lookup.lengths));
        let head = self.settings.head.map(|head| (DraftSource::Head, head.lengths));
        let model = self.settings.model.map(|model| (DraftSource::Model, model.lengths));
        lookup.into_iter().chain(head).chain(model)
    }

    /// A candidate for each length that the source may draft, from the shortest to the longest.
    fn candidates_of(self, source: DraftSource, lengths: DraftLengths) -> impl Iterator<Item = Candidate> {
        let base_cost = self.costs.pass_cost(self.pass.tokens);
        let cost_per_token = match source {
            DraftSource::Lookup => 0.0,
            // The sequences share each pass of the network.
            _ => self.costs.drafting_cost() / self.pass.sequences as f64,
        };
        let backlog = if source == DraftSource::Model { self.drafter.backlog } else { 0 };
        let catch_up_cost = self.costs.catch_up_cost(backlog);
        let mut all_accepted = 1.0;
        let mut expected_tokens = self.pass.expected_tokens;
        (1..=lengths.most.min(self.max_length)).filter_map(move |length| {
            all_accepted *= self.drafter.acceptance(source, length - 1);
            expected_tokens += all_accepted;
            let verifying = (self.costs.pass_cost(self.pass.tokens + length) - base_cost).max(0.0);
            let own_tokens = 1.0 + expected_tokens - self.pass.expected_tokens;
            let catching_up = catch_up_cost * (own_tokens / self.tokens_to_come as f64).min(1.0);
            let cost = base_cost + COST_MARGIN * (verifying + cost_per_token * length as f64 + catching_up);
            (length >= lengths.least).then_some(Candidate {
                source,
                length,
                expected_tokens,
                cost,
                catch_up_cost,
            })
        })
    }

    fn candidates(self) -> impl Iterator<Item = Candidate> {
        self.sources().flat_map(move |(source, lengths)| self.candidates_of(source, lengths))
    }

    fn best(self) -> Candidate {
        self.candidates().fold(self.no_draft(), Candidate::better)
    }

    /// The longest draft of the first source that has one.
    fn longest(self) -> Candidate {
        let longest = self.sources().find_map(|(source, lengths)| self.candidates_of(source, lengths).last());
        longest.unwrap_or(self.no_draft())
    }
}

/// Now and then replaces the best draft by a much longer one or by none, to keep the measured costs current.
struct Exploration {
    /// The expected tokens that may be given up for that.
    budget: f64,
    tries_longer: bool,
}

impl Exploration {
    fn choose(&mut self, choice: Choice) -> Candidate {
        let best = choice.best();
        let longer =
            choice.candidates().filter(|other| other.length > 2 * best.length).reduce(Candidate::better);
        let trial = match longer {
            _ if best.length == 0 => longer,
            Some(longer) if self.tries_longer => Some(longer),
            _ => Some(choice.no_draft()),
        };
        self.budget += EXPLORATION_RATE;
        let Some(trial) = trial else { return best };
        let trial_cost = trial.cost + (trial.catch_up_cost - best.catch_up_cost).max(0.0);
        let lost_tokens = (best.throughput() * trial_cost - trial.expected_tokens).max(1.0);
        if lost_tokens > self.budget {
            return best;
        }
        self.budget = 0.0;
        self.tries_longer = trial.length == 0;
        trial
    }
}

pub struct Controller {
    settings: Speculation,
    pub measured: CostModel,
    /// Costs that no measurement corrects, for seeded requests. The size of a pass changes its rounding, so their
    /// drafts must not depend on the clock.
    estimated: CostModel,
    exploration: Exploration,
}

impl Controller {
    pub fn new(settings: Speculation, estimate: Estimate) -> Self {
        Self {
            settings,
            measured: CostModel::new(estimate),
            estimated: CostModel::new(estimate),
            exploration: Exploration { budget: INITIAL_EXPLORATION_BUDGET, tries_longer: true },
        }
    }

    /// Chooses the source and the length of a sequence's draft, of up to `max_length` tokens, and adds it to `pass`.
    pub fn choose(
        &mut self,
        drafter: &Drafter,
        is_seeded: bool,
        max_length: usize,
        pass: &mut PlannedPass,
    ) -> (DraftSource, usize) {
        let choice = Choice {
            settings: self.settings,
            drafter,
            costs: if is_seeded { &self.estimated } else { &self.measured },
            pass: *pass,
            max_length: max_length.min(pass.room),
            tokens_to_come: (drafter.answer_tokens / 2).max(MIN_TOKENS_TO_COME).min(max_length + 1),
        };
        let chosen = if self.settings.is_fixed {
            choice.longest()
        } else if is_seeded {
            choice.best()
        } else if self.measured.is_calibrated() {
            self.exploration.choose(choice)
        } else {
            choice.no_draft()
        };
        pass.tokens += chosen.length;
        pass.room -= chosen.length;
        pass.expected_tokens = chosen.expected_tokens;
        (chosen.source, chosen.length)
    }
}
