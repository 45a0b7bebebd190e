//! Generating text: one prefill, then a token at a time.

use std::time::Instant;

use super::Engine;
use super::batching::{REWRITTEN_TOKENS, shared_length};
use super::sampling::Sampler;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The model ended its turn.
    End,
    /// As many tokens as were asked for.
    Limit,
    ContextFull,
}

#[derive(Debug)]
pub struct Generation {
    /// Without the token that ended the turn.
    pub tokens: Vec<u32>,
    pub stop: Stop,
    /// The prompt's tokens that were computed, which are those that the sequence had not seen.
    pub prefill_tokens: usize,
    pub prefill_seconds: f64,
    /// The passes after the prompt's: one fewer than the tokens sampled.
    pub decode_tokens: usize,
    pub decode_seconds: f64,
    /// Of the experts that decode used, the share that was in memory. 1 if it used none.
    pub decode_hit_rate: f64,
    pub disk_bytes: u64,
    /// The share that was in VRAM.
    pub decode_vram_hit_rate: f64,
    /// By card: experts promoted to it, and choices of an expert that it held.
    pub promotions: Vec<u64>,
    pub gpu_uses: Vec<u64>,
}

impl Engine {
    /// Continues `prompt`, reusing whatever start of it the sequence has seen, until one of `end_tokens` or
    /// `limit` tokens. Each token goes to `emit` as soon as it is sampled.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampler: &mut Sampler,
        end_tokens: &[u32],
        limit: usize,
        mut emit: impl FnMut(u32) -> Result<()>,
    ) -> Result<Generation> {
        // The last token is always computed, for its logits.
        let reused = self.rewind(shared_length(&self.history, prompt).min(prompt.len().saturating_sub(1)))?;
        prompt.iter().for_each(|&token| sampler.accept(token));

        let (start, before, mut rest) = (Instant::now(), self.tally(), &prompt[reused..]);
        if !self.checkpoint.1.is_empty() && rest.len() > REWRITTEN_TOKENS {
            self.feed(rest.split_off(..rest.len() - REWRITTEN_TOKENS).unwrap_or_default())?;
            self.save_checkpoint()?;
        }
        let mut token = sampler.sample(self.feed(rest)?)?;
        let (prefilled, between) = (Instant::now(), self.tally());
        let mut tokens = Vec::with_capacity(limit.min(self.plan.layout.context));
        let stop = loop {
            if end_tokens.contains(&token) {
                break Stop::End;
            } else if tokens.len() < limit {
                tokens.push(token);
                sampler.accept(token);
                emit(token)?;
            }
            if tokens.len() == limit {
                break Stop::Limit;
            } else if self.history.len() == self.plan.layout.context {
                break Stop::ContextFull;
            }
            token = sampler.sample(self.feed(&[token])?)?;
        };

        let after = self.tally();
        let uses = after.uses - between.uses;
        let by_card = |after: &[u64], before: &[u64]| -> Vec<u64> {
            after
                .iter()
                .zip(before)
                .map(|(after, before)| after - before)
                .take(self.devices.gpus.len())
                .collect()
        };
        Ok(Generation {
            tokens,
            stop,
            prefill_tokens: prompt.len() - reused,
            prefill_seconds: (prefilled - start).as_secs_f64(),
            decode_tokens: self.history.len() - prompt.len(),
            decode_seconds: prefilled.elapsed().as_secs_f64(),
            decode_hit_rate: if uses == 0 { 1.0 } else { (after.hits - between.hits) as f64 / uses as f64 },
            disk_bytes: after.disk_bytes - before.disk_bytes,
            decode_vram_hit_rate: by_card(&after.vram.uses, &between.vram.uses).iter().sum::<u64>() as f64
                / uses.max(1) as f64,
            promotions: by_card(&after.vram.promotions, &before.vram.promotions),
            gpu_uses: by_card(&after.vram.uses, &before.vram.uses),
        })
    }
}
