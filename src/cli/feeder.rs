//! Lets a test run forward passes in its own process, where it can count allocations.

use clap::Parser;

use super::flags::LoadFlags;
use super::load;
use super::speculation_flags::SpeculationFlags;
use crate::backend::Logits;
use crate::engine::Engine;
use crate::engine::batching::{Client, Ending, Request, Runner, Scheduler};
use crate::engine::speculation::DraftStats;
use crate::error::{Error, Result};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Arguments {
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

/// Loads a model as `run` does with these flags.
fn engine<'a>(flags: impl Iterator<Item = &'a str>) -> Result<Engine> {
    let Arguments { load: flags, speculation } =
        Arguments::try_parse_from(flags).map_err(|error| Error::Input(error.to_string()))?;
    let mut settings = flags.settings();
    let source = speculation.open(&flags.engine.model, &mut settings)?;
    load::engine(source, &settings, flags.engine.no_warmup)
}

/// Returns a function that appends tokens to the model's sequence.
pub fn feeder<'a>(flags: impl Iterator<Item = &'a str>) -> Result<impl FnMut(&[u32]) -> Result<()>> {
    let mut engine = engine(flags)?;
    let mut position = 0;
    Ok(move |tokens: &[u32]| {
        engine.teacher_force(position, tokens, tokens.len().saturating_sub(1), |_, _| Ok(()))?;
        position += tokens.len();
        Ok(())
    })
}

/// Chooses the likelier of the first two tokens and never ends, so that its text repeats and can be drafted.
struct TwoTokens;

impl Client for TwoTokens {
    fn is_cancelled(&self) -> bool {
        false
    }

    fn start(&mut self, _: usize) {}

    fn tokens_left(&self) -> usize {
        usize::MAX
    }

    fn next_token(&mut self, logits: Logits) -> Option<u32> {
        let logits = logits.all();
        Some((logits[1] > logits[0]).into())
    }

    fn verified(&mut self, _: DraftStats) {}

    fn end(self: Box<Self>, _: Ending) {}
}

/// Returns a function that runs the scheduler's next batch of one request, and gives the tokens drafted so far.
pub fn decoder<'a>(flags: impl Iterator<Item = &'a str>) -> Result<impl FnMut() -> Result<u64>> {
    let mut engine = engine(flags)?;
    let mut scheduler = Scheduler::new(engine.limits());
    scheduler.submit(Request::new(vec![0, 1, 1], Box::new(TwoTokens)));
    Ok(move || {
        scheduler.step(&mut engine)?;
        Ok(scheduler.stats().drafts.drafted)
    })
}
