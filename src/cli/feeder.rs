//! A way for a test to run forward passes in its own process, where it can count allocations.

use clap::Parser;

use super::flags::LoadFlags;
use super::load;
use super::speculation_flags::SpeculationFlags;
use crate::engine::batching::{Client, Ending, Request, Runner, Scheduler};
use crate::engine::speculation::Drafts;
use crate::engine::{Engine, Source};
use crate::error::{Error, Result};
use crate::settings::Settings;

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
    let settings = Settings { speculation: speculation.settings()?, ..flags.settings() };
    load::engine(Source::open_for(&flags.engine.model.path()?, &settings)?, &settings, flags.engine.no_warmup)
}

/// Returns a function that appends tokens to the model's sequence.
pub fn feeder<'a>(flags: impl Iterator<Item = &'a str>) -> Result<impl FnMut(&[u32]) -> Result<()>> {
    let mut engine = engine(flags)?;
    Ok(move |tokens: &[u32]| engine.feed(tokens).map(drop))
}

/// Answers with one of the first two tokens, for ever.
struct Binary;

impl Client for Binary {
    fn is_present(&self) -> bool {
        true
    }

    fn start(&mut self, _: usize) {}

    fn tokens_left(&self) -> usize {
        usize::MAX
    }

    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        Some((logits[1] > logits[0]).into())
    }

    fn verified(&mut self, _: Drafts) {}

    fn end(self: Box<Self>, _: Ending) {}
}

/// Returns a function that runs the scheduler's next batch of one request, and gives the tokens drafted so far.
pub fn decoder<'a>(flags: impl Iterator<Item = &'a str>) -> Result<impl FnMut() -> Result<u64>> {
    let mut engine = engine(flags)?;
    let (mut scheduler, client) = (Scheduler::new(engine.limits()), Box::new(Binary));
    scheduler.submit(Request {
        prompt: vec![0, 1, 1],
        marks: Vec::new(),
        most_reused: 0,
        is_seeded: false,
        client,
    });
    Ok(move || scheduler.step(&mut engine).map(|()| scheduler.load().drafts.drafted))
}
