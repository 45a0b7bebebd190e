//! Which experts each token of a batch chose, and the same choices grouped by expert.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::error::{GpuCause, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    /// The square root of the softplus.
    RootSoftplus,
}

/// How a router's scores become choices. `V` is a value for each expert.
#[derive(Clone, Copy, Debug)]
pub struct RoutingRule<V = super::Vector> {
    pub top_k: usize,
    /// What turns scores into weights.
    pub scoring: Scoring,
    /// It is added to the weights when experts are chosen, but not when their outputs are weighted.
    pub bias: Option<V>,
    /// The experts lie in so many equal groups, up to 32, and only those of the best are chosen from. A group is as
    /// good as its best expert under a softmax, and otherwise as its best two together.
    pub groups: usize,
    pub groups_used: usize,
    /// Whether the chosen weights are made to add up to 1.
    pub normalize: bool,
    /// What they are then multiplied by.
    pub scale: f32,
    /// A further factor of each expert's weight.
    pub factors: Option<V>,
}

impl<V> RoutingRule<V> {
    pub const MAX_GROUPS: usize = 32;

    /// The best `top_k`, weighted by a softmax over them.
    pub const fn plain(top_k: usize) -> Self {
        let scoring = Scoring::Softmax;
        Self {
            top_k,
            scoring,
            bias: None,
            groups: 1,
            groups_used: 1,
            normalize: true,
            scale: 1.0,
            factors: None,
        }
    }

    pub fn map<U>(self, change: impl Fn(V) -> U) -> RoutingRule<U> {
        let Self { top_k, scoring, bias, groups, groups_used, normalize, scale, factors } = self;
        let bias = bias.map(&change);
        let factors = factors.map(&change);
        RoutingRule { top_k, scoring, bias, groups, groups_used, normalize, scale, factors }
    }

    /// Rules out the experts of all but the best groups.
    fn keep_best_groups(&self, scores: &mut [f32]) {
        let size = scores.len() / self.groups;
        let mut totals = [0.0; RoutingRule::<()>::MAX_GROUPS];
        for (total, scores) in totals.iter_mut().zip(scores.chunks(size)) {
            let keep_two =
                |(best, second): (f32, f32), &score: &f32| (best.max(score), second.max(best.min(score)));
            let (best, second) = scores.iter().fold((f32::MIN, f32::MIN), keep_two);
            *total = if self.scoring != Scoring::Softmax && size > 1 { best + second } else { best };
        }
        for (group, scores) in scores.chunks_mut(size).enumerate() {
            let beats = |&other: &usize| {
                totals[other] > totals[group] || totals[other] == totals[group] && other < group
            };
            if (0..self.groups).filter(beats).count() >= self.groups_used {
                scores.fill(f32::NEG_INFINITY);
            }
        }
    }
}

/// One of a token's chosen experts, as a card's router writes it.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DeviceChoice {
    pub expert: u32,
    pub weight: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Choice {
    /// The expert's index in its layer.
    pub expert: u32,
    pub weight: f32,
    /// The row of this choice among all of them, when they are grouped by expert.
    pub row: u32,
    /// It is `None` if the expert has been left out of the groups.
    group: Option<u32>,
}

impl Choice {
    fn new(expert: u32, weight: f32) -> Self {
        Self { expert, weight, row: 0, group: None }
    }
}

/// Where an expert is computed in this batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    Cpu,
    /// The card holds it.
    Resident {
        card: usize,
    },
    /// It is uploaded from the host, and not kept.
    Streamed {
        card: usize,
    },
}

impl Site {
    pub fn card(self) -> Option<usize> {
        match self {
            Self::Cpu => None,
            Self::Resident { card, .. } | Self::Streamed { card } => Some(card),
        }
    }

    pub fn needs_host_copy(self) -> bool {
        !matches!(self, Self::Resident { .. })
    }
}

/// The tokens that chose one expert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub expert: u32,
    pub rows: Range<usize>,
    pub site: Site,
}

#[derive(Debug, Default)]
pub struct Routing {
    per_token: usize,
    choices: Vec<Choice>,
    groups: Vec<Group>,
    /// The token of each row.
    tokens: Vec<u32>,
    /// What one token's experts are ranked by.
    scores: Vec<f32>,
}

impl Routing {
    /// The memory that each choice takes.
    pub const CHOICE_BYTES: usize = size_of::<Choice>() + size_of::<Group>() + size_of::<u32>();

    /// Room for so many choices among `experts`, so that routing never allocates.
    pub fn with_capacity(choices: usize, experts: usize) -> Self {
        Self {
            per_token: 0,
            choices: Vec::with_capacity(choices),
            groups: Vec::with_capacity(choices),
            tokens: Vec::with_capacity(choices),
            scores: Vec::with_capacity(experts),
        }
    }

    /// Routes by rows of `experts` scores. Of equal scores the lower index wins. With hash routing, `hashed` gives
    /// each token's experts, and the scores only weigh them.
    pub fn choose(
        &mut self,
        scores: &[f32],
        experts: usize,
        rule: RoutingRule<&[f32]>,
        hashed: Option<&[u32]>,
    ) {
        self.choices.clear();
        for scores in scores.chunks_exact(experts) {
            // An expert with a NaN score may not be chosen, but the NaN must still reach the output.
            let nan_or_one = if scores.iter().any(|score| score.is_nan()) { f32::NAN } else { 1.0 };
            let best = scores.iter().copied().fold(f32::MIN, f32::max);
            let needs_total = rule.scoring == Scoring::Softmax && (!rule.normalize || rule.bias.is_some());
            let total = if needs_total { scores.iter().map(|score| (score - best).exp()).sum() } else { 1.0 };
            let weight_of = |score: f32| match rule.scoring {
                Scoring::Softmax => (score - best).exp() / total,
                Scoring::Sigmoid => (1.0 + (-score).exp()).recip(),
                Scoring::RootSoftplus => (score.max(0.0) + (-score.abs()).exp().ln_1p()).sqrt(),
            };
            let start = self.choices.len();
            if let Some(hashed) = hashed {
                self.choices
                    .extend(hashed[start..][..rule.top_k].iter().map(|&expert| Choice::new(expert, 0.0)));
            } else {
                self.scores.clear();
                self.scores.extend(scores.iter().enumerate().map(|(expert, &score)| match rule.bias {
                    Some(bias) => weight_of(score) + bias[expert],
                    None if rule.scoring != Scoring::Softmax => weight_of(score),
                    None => score,
                }));
                if rule.groups_used < rule.groups {
                    rule.keep_best_groups(&mut self.scores);
                }
                self.push_best(rule.top_k);
            }
            let chosen = &mut self.choices[start..];
            chosen.iter_mut().for_each(|choice| choice.weight = weight_of(scores[choice.expert as usize]));
            let sum = chosen.iter().map(|choice| choice.weight).sum::<f32>().max(f32::MIN_POSITIVE);
            let factor = nan_or_one * if rule.normalize { rule.scale / sum } else { rule.scale };
            for choice in chosen {
                choice.weight *= factor * rule.factors.map_or(1.0, |factors| factors[choice.expert as usize]);
            }
        }
        self.group(rule.top_k, |_| true);
    }

    /// Adds a token's choices, by their scores.
    fn push_best(&mut self, top_k: usize) {
        let start = self.choices.len();
        for (expert, &weight) in (0..).zip(&self.scores) {
            if self.choices.len() == start + top_k {
                if self.choices.last().is_some_and(|worst| weight <= worst.weight) {
                    continue;
                }
                self.choices.pop();
            }
            let rank = self.choices[start..].iter().take_while(|better| better.weight >= weight).count();
            self.choices.insert(start + rank, Choice::new(expert, weight));
        }
    }

    /// Replaces the routing by one token that weighs the hashed experts equally.
    pub fn force(&mut self, experts: &[u32]) {
        let weight = (experts.len() as f32).recip();
        self.choices.clear();
        self.choices.extend(experts.iter().map(|&expert| Choice::new(expert, weight)));
        self.group(experts.len(), |_| true);
    }

    /// Takes over the choices that a card made among `experts`, `top_k` for each token.
    pub fn adopt(&mut self, choices: &[DeviceChoice], top_k: usize, experts: usize) -> Result<()> {
        if choices.iter().any(|choice| choice.expert as usize >= experts) {
            return Err(GpuCause::InvalidExpertChoice.into());
        }
        self.adopt_some(choices, top_k, |_| true);
        Ok(())
    }

    /// Takes over choices that are known to be valid, and makes groups only for the experts that are `wanted`.
    pub fn adopt_some(&mut self, choices: &[DeviceChoice], top_k: usize, wanted: impl Fn(u32) -> bool) {
        self.choices.clear();
        self.choices.extend(choices.iter().map(|choice| Choice::new(choice.expert, choice.weight)));
        self.group(top_k, wanted);
    }

    /// Writes every choice as a card's router would.
    pub fn export(&self, cells: &mut [DeviceChoice]) {
        for (cell, choice) in cells.iter_mut().zip(&self.choices) {
            *cell = DeviceChoice { expert: choice.expert, weight: choice.weight };
        }
    }

    /// Changes where each group is computed, which at first is the CPU.
    pub fn place(&mut self, site_of: impl Fn(&Group) -> Site) {
        self.groups.iter_mut().for_each(|group| group.site = site_of(group));
    }

    /// A token's choices that the CPU runs, in the order of their experts.
    pub fn cpu_choices_of(&self, token: usize) -> impl Iterator<Item = &Choice> {
        let is_on_cpu = |choice: &&Choice| {
            choice.group.is_some_and(|group| self.groups[group as usize].site == Site::Cpu)
        };
        let first_from = move |row: u32| {
            let choices = self.choices_of(token).iter().filter(is_on_cpu);
            choices.filter(|choice| choice.row >= row).min_by_key(|choice| choice.row)
        };
        std::iter::successors(first_from(0), move |choice| first_from(choice.row + 1))
    }

    pub fn per_token(&self) -> usize {
        self.per_token
    }

    fn group(&mut self, per_token: usize, wanted: impl Fn(u32) -> bool) {
        self.per_token = per_token;
        self.groups.clear();
        self.tokens.clear();
        // These are indices of choices until the loop turns each into its token.
        self.tokens.extend(
            (0..).zip(&self.choices).filter(|(_, choice)| wanted(choice.expert)).map(|(index, _)| index),
        );
        self.tokens.sort_unstable_by_key(|&index| (self.choices[index as usize].expert, index));
        for (row, token) in self.tokens.iter_mut().enumerate() {
            let choice = &mut self.choices[*token as usize];
            choice.row = row as u32;
            *token /= per_token as u32;
            match self.groups.last_mut() {
                Some(group) if group.expert == choice.expert => group.rows.end += 1,
                _ => self.groups.push(Group { expert: choice.expert, rows: row..row + 1, site: Site::Cpu }),
            }
            choice.group = Some(self.groups.len() as u32 - 1);
        }
    }

    /// Every choice, token by token, the best first.
    pub fn choices(&self) -> &[Choice] {
        &self.choices
    }

    pub fn choices_of(&self, token: usize) -> &[Choice] {
        &self.choices[token * self.per_token..][..self.per_token]
    }

    /// In the order of the experts.
    /// The weight that a token gives to an expert, which is 0 unless it has chosen that one.
    pub fn weight_of(&self, token: usize, expert: u32) -> f32 {
        self.choices_of(token)
            .iter()
            .find(|choice| choice.expert == expert)
            .map_or(0.0, |choice| choice.weight)
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn tokens_of(&self, group: &Group) -> &[u32] {
        &self.tokens[group.rows.clone()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULE: RoutingRule<&[f32]> = RoutingRule::plain(2);

    #[test]
    fn a_bias_and_groups_change_the_choice_and_not_the_weights() {
        // The weights are 0.75, 0.1, 0.5, 0.5, 0.25 and 0.25, and the groups' totals 0.85, 1 and 0.5.
        let scores = [3.0, 1.0 / 9.0, 1.0, 1.0, 1.0 / 3.0, 1.0 / 3.0].map(f32::ln);
        let grouped =
            RoutingRule { scoring: Scoring::Sigmoid, groups: 3, normalize: false, scale: 2.0, ..RULE };
        let biased = RoutingRule { bias: Some(&[0.0, 0.0, 0.0, 0.0, 0.2, 0.4][..]), ..grouped };
        for (rule, expected) in [
            (grouped, [(2, 1.0), (3, 1.0)]),
            (RoutingRule { groups_used: 2, ..grouped }, [(0, 1.5), (2, 1.0)]),
            (biased, [(5, 0.5), (4, 0.5)]),
            (RoutingRule { scoring: Scoring::Softmax, ..grouped }, [(0, 54.0 / 52.0), (1, 2.0 / 52.0)]),
        ] {
            let mut routing = Routing::default();
            routing.choose(&scores, 6, rule, None);
            assert_eq!(routing.choices().len(), expected.len());
            for (choice, (expert, weight)) in routing.choices().iter().zip(expected) {
                assert!(
                    choice.expert == expert && (choice.weight - weight).abs() < 1e-6,
                    "{rule:?}: {choice:?}"
                );
            }
        }
    }

    #[test]
    fn chooses_the_best_and_groups_them_by_expert() {
        let mut routing = Routing::default();
        routing.choose(&[0.0, 3f32.ln(), -9.0, 0.0, -1.0, 5.0, 5.0, 5.0], 4, RULE, None);
        let expected = [(1, 0.75, 1), (0, 0.25, 0), (1, 0.5, 2), (2, 0.5, 3)];
        assert_eq!(routing.choices().len(), expected.len());
        for (choice, (expert, weight, row)) in routing.choices().iter().zip(expected) {
            assert!((choice.expert, choice.row) == (expert, row) && (choice.weight - weight).abs() < 1e-6);
        }
        let groups: Vec<_> =
            routing.groups().iter().map(|group| (group.expert, routing.tokens_of(group))).collect();
        assert_eq!(groups, [(0, &[0][..]), (1, &[0, 1]), (2, &[1])]);
    }

    #[test]
    fn a_nan_score_reaches_the_weights() {
        for at in 0..4 {
            let mut routing = Routing::default();
            let mut scores = [1.0, 2.0, 3.0, 4.0];
            scores[at] = f32::NAN;
            routing.choose(&scores, 4, RULE, None);
            assert_eq!((routing.groups().len(), routing.choices().len()), (2, 2));
            assert!(routing.choices().iter().all(|choice| choice.weight.is_nan()), "at {at}");
        }
    }
}
