//! A reply's sampler. It is made when the first token is chosen, since its tables grow with the vocabulary.

use crate::backend::Detail;
use crate::engine::sampling::{Sampler, Sampling};
use crate::error::Result;

pub struct LazySampler {
    settings: Sampling,
    vocabulary: usize,
    banned: Vec<u32>,
    /// The tokens of the prompt that count for the penalties.
    recent: Vec<u32>,
    sampler: Option<Box<Sampler>>,
}

impl LazySampler {
    pub fn new(settings: Sampling, vocabulary: usize, banned: Vec<u32>, prompt: &[u32]) -> Result<Self> {
        settings.check()?;
        let window = usize::try_from(settings.repeat_last_n).unwrap_or(usize::MAX);
        let recent = prompt[prompt.len().saturating_sub(window)..].to_vec();
        Ok(Self { settings, vocabulary, banned, recent, sampler: None })
    }

    pub fn get(&mut self) -> Result<&mut Sampler> {
        let sampler = match self.sampler.take() {
            Some(sampler) => sampler,
            None => {
                let mut sampler = Sampler::new(self.settings, self.vocabulary, &self.banned)?;
                std::mem::take(&mut self.recent).into_iter().for_each(|token| sampler.accept(token));
                Box::new(sampler)
            }
        };
        Ok(self.sampler.insert(sampler))
    }

    pub fn detail(&self) -> Detail {
        match &self.sampler {
            Some(sampler) => sampler.detail(),
            None => self.settings.detail(self.banned.len(), self.recent.len()),
        }
    }

    /// Its memory, but for the tables that grow with the vocabulary. The sampler has its own window and list of bans.
    pub fn heap_bytes(&self) -> usize {
        let window = usize::try_from(self.settings.repeat_last_n).unwrap_or(0);
        size_of::<Sampler>()
            + (3 * self.banned.capacity() + self.recent.capacity() + window) * size_of::<u32>()
    }
}
