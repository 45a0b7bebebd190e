//! A reply's sampler. It is made when the first token is chosen, since its tables grow with the vocabulary.

use std::sync::Arc;

use crate::backend::Detail;
use crate::engine::sampling::{Sampler, Steps};
use crate::error::Result;
use crate::session::RequestOptions;
use crate::text::Tokenizer;

pub struct LazySampler {
    steps: Steps,
    vocabulary: usize,
    banned: Vec<u32>,
    /// The tokens of the prompt that count for the penalties or for DRY.
    recent: Vec<u32>,
    sampler: Option<Box<Sampler>>,
}

impl LazySampler {
    pub fn new(
        options: &RequestOptions,
        tokenizer: &Arc<Tokenizer>,
        vocabulary: usize,
        banned: Vec<u32>,
        prompt: &[u32],
    ) -> Result<Self> {
        let steps = Steps::new(options.sampling, &options.chain, Some(tokenizer))?;
        let [window, dry_window] = steps.windows();
        let recent = prompt[prompt.len().saturating_sub(window.max(dry_window))..].to_vec();
        Ok(Self { steps, vocabulary, banned, recent, sampler: None })
    }

    pub fn get(&mut self) -> Result<&mut Sampler> {
        let sampler = match self.sampler.take() {
            Some(sampler) => sampler,
            None => {
                let mut sampler = Sampler::with_steps(self.steps.clone(), self.vocabulary, &self.banned)?;
                sampler.accept_all(&std::mem::take(&mut self.recent));
                Box::new(sampler)
            }
        };
        Ok(self.sampler.insert(sampler))
    }

    pub fn detail(&self) -> Detail {
        match &self.sampler {
            Some(sampler) => sampler.detail(),
            None => self.steps.detail(self.banned.len(), self.prompt_windows()),
        }
    }

    /// How many of the prompt's tokens the penalties and DRY are yet to take.
    fn prompt_windows(&self) -> [usize; 2] {
        self.steps.windows().map(|window| window.min(self.recent.len()))
    }

    /// Its memory, but for the tables that grow with the vocabulary. The sampler has its own window and list of bans.
    pub fn heap_bytes(&self) -> usize {
        // A window of all tokens keeps only their counts.
        let window = Some(self.steps.windows()[0]).filter(|&window| window < usize::MAX).unwrap_or(0);
        // DRY keeps two words for a token, in lists that double.
        let dry_words = 4 * self.prompt_windows()[1];
        size_of::<Sampler>()
            + self.steps.heap_bytes()
            + self.sampler.as_ref().map_or(0, |sampler| sampler.growing_bytes())
            + (3 * self.banned.capacity() + self.recent.capacity() + window + dry_words) * size_of::<u32>()
    }
}
