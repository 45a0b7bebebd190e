//! The samplers beyond those of [`Sampling`], and the steps that all the settings come to.

use std::sync::Arc;

use super::dry::{Breakers, DrySettings};
use super::order::Stage;
use super::{FINITE, SamplerOrder, Sampling, check_numbers};
use crate::backend::{Detail, TOP_LOGITS};
use crate::error::Result;
use crate::text::Tokenizer;

/// The order of all samplers, and the settings of those that [`Sampling`] lacks. The meanings and defaults are
/// llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub order: SamplerOrder,
    pub dry: DrySettings,
    /// Keeps the tokens within so many standard deviations of the best logit; 0 or less keeps all.
    pub top_n_sigma: f32,
    /// Keeps the most typical tokens up to this share of the probability; 1 or more keeps all.
    pub typical_p: f32,
    /// How often XTC drops the tokens that reach its threshold, but for the least likely of them.
    pub xtc_probability: f32,
    /// A probability. Above 0.5, no two tokens can reach it.
    pub xtc_threshold: f32,
}

impl Default for Chain {
    fn default() -> Self {
        Self {
            order: SamplerOrder::default(),
            dry: DrySettings::default(),
            top_n_sigma: -1.0,
            typical_p: 1.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
        }
    }
}

impl Chain {
    /// Refuses the first parameter whose value has no meaning.
    pub fn check(&self) -> Result<()> {
        check_numbers(&[
            ("top_n_sigma", self.top_n_sigma, FINITE),
            ("typical_p", self.typical_p, FINITE),
            ("xtc_probability", self.xtc_probability, FINITE),
            ("xtc_threshold", self.xtc_threshold, FINITE),
        ])?;
        self.dry.check()
    }

    fn is_on(&self, stage: Stage, sampling: &Sampling) -> bool {
        match stage {
            Stage::Penalties => sampling.penalizes(),
            Stage::Dry => self.dry.is_on(),
            Stage::TopNSigma => self.top_n_sigma > 0.0,
            Stage::TopK => sampling.top_k > 0,
            Stage::Typical => self.typical_p < 1.0,
            Stage::TopP => sampling.top_p < 1.0,
            Stage::MinP => sampling.min_p > 0.0,
            Stage::Xtc => self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5,
            Stage::Temperature => sampling.temperature != 1.0,
        }
    }
}

/// What a sampler does for each token. The stages that are on are arranged so that few of them see the whole vocabulary.
#[derive(Clone, Debug)]
pub struct Steps {
    pub(super) sampling: Sampling,
    pub(super) chain: Chain,
    /// It is `None` unless DRY runs.
    pub(super) breakers: Option<Arc<Breakers>>,
    /// The penalties that come before any other stage.
    pub(super) leading: Vec<Stage>,
    /// Then so many of the best tokens become the candidates.
    pub(super) keep: usize,
    /// These stages work on the candidates.
    pub(super) later: Vec<Stage>,
    /// That of the draw, if it is the last stage, and otherwise 1.
    pub(super) temperature: f32,
}

impl Steps {
    /// Without a `tokenizer`, DRY does not run.
    pub fn new(sampling: Sampling, chain: &Chain, tokenizer: Option<&Arc<Tokenizer>>) -> Result<Self> {
        sampling.check()?;
        chain.check()?;
        let sampling = chain.order.restrict(sampling);
        let mut later: Vec<_> =
            chain.order.0.iter().copied().filter(|&stage| chain.is_on(stage, &sampling)).collect();
        let tokenizer = tokenizer.filter(|_| later.contains(&Stage::Dry));
        let breakers =
            tokenizer.map(|tokenizer| Breakers::new(&chain.dry.breakers, tokenizer)).transpose()?;
        let penalties =
            later.iter().take_while(|stage| matches!(stage, Stage::Penalties | Stage::Dry)).count();
        let leading = later.drain(..penalties).collect();

        // The first stage that is not one of these, with its index.
        let first_but =
            |passed: &[Stage]| later.iter().copied().enumerate().find(|(_, stage)| !passed.contains(stage));
        let keep_the_best = [Stage::TopNSigma, Stage::TopK, Stage::TopP, Stage::MinP];
        let mut keep = usize::MAX;
        if sampling.temperature <= 0.0 && matches!(first_but(&keep_the_best), Some((_, Stage::Temperature))) {
            keep = 1;
            later.clear();
        } else if let Some((index, Stage::TopK)) = first_but(&[Stage::MinP, Stage::Temperature]) {
            // Those two keep the ranks, and need no logit but the best.
            keep = sampling.top_k as usize;
            later.remove(index);
        }
        let is_in_draw = |stage: &mut Stage| *stage == Stage::Temperature && sampling.temperature > 0.0;
        let temperature = later.pop_if(is_in_draw).map_or(1.0, |_| sampling.temperature);
        Ok(Self {
            sampling,
            chain: chain.clone(),
            breakers: breakers.map(Arc::new),
            leading,
            keep,
            later,
            temperature,
        })
    }

    /// How many of the latest tokens the penalties see, and how many DRY does.
    pub fn windows(&self) -> [usize; 2] {
        let window =
            |is_on: bool, tokens: i32| if is_on { tokens.try_into().unwrap_or(usize::MAX) } else { 0 };
        [
            window(self.sampling.penalizes(), self.sampling.repeat_last_n),
            window(self.breakers.is_some(), self.chain.dry.penalty_last_n),
        ]
    }

    /// Whether a card's best logits are sure to hold all the candidates, with so many tokens banned, and so many changed
    /// by the penalties and by DRY. That needs penalties which raise no logit, since one that rose might come from
    /// anywhere.
    pub fn detail(&self, banned: usize, [recent, repeating]: [usize; 2]) -> Detail {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, .. } = self.sampling;
        let mut spare = TOP_LOGITS.saturating_sub(banned);
        for &stage in &self.leading {
            let (changed, only_lowers) = match stage {
                Stage::Dry => (repeating, self.chain.dry.multiplier > 0.0),
                _ => (recent, repeat_penalty >= 1.0 && presence_penalty >= 0.0 && frequency_penalty >= 0.0),
            };
            spare = if only_lowers || changed == 0 { spare.saturating_sub(changed) } else { 0 };
        }
        if self.keep <= spare { Detail::Top } else { Detail::All }
    }

    /// The memory of DRY's breakers.
    pub fn heap_bytes(&self) -> usize {
        self.breakers.as_ref().map_or(0, |breakers| breakers.heap_bytes())
    }
}
