//! Teacher forcing: computes the logits after each token of a given text, for scoring it. Nothing is sampled, so this
//! needs no scheduler. It overwrites what the first sequence has computed.

use std::iter::once;

use super::batching::Runner;
use super::{Engine, check_prompt_length, check_token_ids};
use crate::backend::Detail;
use crate::error::Result;
use crate::model::{Head, Run};

/// A run of the first sequence, whose pages of the KV cache are in order and so need no list.
fn run_at(position: usize, tokens: usize) -> [Run<'static>; 1] {
    [Run { sequence: 0, position, tokens, pages: &[] }]
}

impl Engine {
    /// Computes `tokens` at positions from `position` on, which is 0 or the end of the previous call. From the token at
    /// index `first_wanted` on, `visit` is given each one's index and the logits that follow it.
    pub fn teacher_force(
        &mut self,
        position: usize,
        tokens: &[u32],
        first_wanted: usize,
        mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let limits = self.limits;
        check_prompt_length(position + tokens.len(), limits.context)?;
        check_token_ids(tokens, limits.vocabulary)?;
        for (batch, start) in tokens.chunks(limits.batch).zip((0..).step_by(limits.batch)) {
            let skipped = first_wanted.saturating_sub(start).min(batch.len());
            let wanted = (batch.len() - skipped).max(1);
            let runs = run_at(position + start, batch.len());
            if skipped < batch.len() && wanted <= limits.logit_rows {
                let logits =
                    self.run_to_logits(&runs, batch, Head { rows: wanted, detail: Detail::All })?.all();
                let mut rows = (start + skipped..).zip(logits.chunks(limits.vocabulary));
                rows.try_for_each(|(index, row)| visit(index, row))?;
                continue;
            }
            self.run(&runs, batch, wanted)?;
            for first in (skipped..batch.len()).step_by(limits.logit_rows) {
                let end = batch.len().min(first + limits.logit_rows);
                let logits = self.logits(once(first..end), Detail::All)?.all();
                for (index, row) in (start + first..).zip(logits.chunks(limits.vocabulary)) {
                    visit(index, row)?;
                }
            }
        }
        Ok(())
    }

    /// Gives `visit` the MTP head's logits after each of `tokens`. The head takes the tokens of a batch one by one, as
    /// if it had drafted them, and then the model computes that batch.
    pub fn teacher_force_head(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let limits = self.limits;
        check_prompt_length(tokens.len(), limits.context)?;
        check_token_ids(tokens, limits.vocabulary)?;
        for (batch, start) in tokens.chunks(limits.batch).zip((0..).step_by(limits.batch)) {
            for (position, &token) in (start..).zip(batch) {
                self.draft(&run_at(position, 1), &[token], Detail::All, |logits| visit(logits.all()))?;
            }
            self.run(&run_at(start, batch.len()), batch, 1)?;
        }
        Ok(())
    }
}
