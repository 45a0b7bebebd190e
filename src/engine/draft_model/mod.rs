//! A draft model: a second, smaller model with the same vocabulary, whose predictions the model verifies.
//!
//! It is an [`Engine`] of its own, with its own devices, caches and experts. It shares the model's compute threads, and
//! its memory is on the draft's lines of the model's plan.

mod plan;
mod vocabulary;

use std::path::Path;
use std::time::Instant;

use super::batching::{DraftLimits, Runner};
use super::speculation::DraftSeconds;
use super::{Engine, Meter, Reach, Source};
use crate::backend::Detail;
use crate::error::{Result, fail};
use crate::model::{Head, Run};
use crate::placement::Plan;
use crate::settings::Settings;

/// The batch that is timed, to learn what catching up on a prompt costs.
const TIMED_TOKENS: usize = 32;
/// A prime, so that the timed tokens differ and choose different experts.
const TOKEN_STRIDE: usize = 7919;

impl Source {
    /// Opens the draft model at `path` for this model.
    pub(super) fn open_draft_model(&self, path: &Path) -> Result<Self> {
        let draft = Self::open(path)?;
        if draft.embedding.is_some() {
            fail!(Input, "{} embeds, and so cannot draft; use a model that generates text", path.display());
        }
        vocabulary::check(&self.files.gguf, &draft.files.gguf)?;
        Ok(Self { is_draft_model: true, ..draft })
    }
}

impl Engine {
    /// Loads the draft model of a model that has these settings.
    pub(super) fn load_draft_model(&mut self, source: Source, settings: &Settings, plan: Plan) -> Result<()> {
        let settings = plan::draft_settings(settings, plan.layout.context);
        let mut draft = Self::load(source, &settings, plan, &Meter::default())?;
        draft.devices.cpu.share_threads(self.thread_pool());
        self.limits.draft_model = Some(DraftLimits {
            batch: draft.limits.batch,
            pages: draft.limits.pages,
            vocabulary: draft.limits.vocabulary,
            has_state: draft.limits.state_bytes > 0,
            is_recurrent: draft.model.is_recurrent(),
        });
        self.draft_model = Some(Box::new(draft));
        Ok(())
    }

    /// Warms the draft model, if there is one, and times it. The scheduler then knows its cost without trying it.
    pub(super) fn warm_draft_model(&mut self) -> Result<()> {
        let Some(draft) = &mut self.draft_model else { return Ok(()) };
        draft.warm(Reach::Budget, &Meter::default())?;
        let tokens = TIMED_TOKENS.min(draft.limits.batch);
        self.limits.estimate.draft_seconds =
            Some(DraftSeconds { pass: draft.time_pass(1)?, token: draft.time_pass(tokens)? / tokens as f64 });
        Ok(())
    }

    /// The seconds that a pass of `count` tokens takes, at the better of two tries.
    fn time_pass(&mut self, count: usize) -> Result<f64> {
        let tokens =
            Vec::from_iter((1..=count).map(|at| (at * TOKEN_STRIDE % self.limits.vocabulary) as u32));
        let runs = [Run { sequence: 0, position: 0, tokens: count, pages: &[] }];
        let mut time = || -> Result<f64> {
            let start = Instant::now();
            self.run_to_logits(&runs, &tokens, Head { rows: 1, detail: Detail::Top })?;
            Ok(start.elapsed().as_secs_f64())
        };
        Ok(time()?.min(time()?))
    }
}
