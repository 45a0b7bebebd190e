//! A way for a test to run forward passes in its own process, where it can count allocations.

use clap::Parser;

use super::flags::LoadFlags;
use super::load;
use crate::engine::Source;
use crate::error::{Error, Result};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Arguments {
    #[command(flatten)]
    load: LoadFlags,
}

/// Loads a model as `run` does with these flags, and returns a function that appends tokens to its sequence.
pub fn feeder<'a>(flags: impl Iterator<Item = &'a str>) -> Result<impl FnMut(&[u32]) -> Result<()>> {
    let flags = Arguments::try_parse_from(flags).map_err(|error| Error::Input(error.to_string()))?.load;
    let source = Source::open(&flags.engine.model.path()?)?;
    let mut engine = load::engine(source, &flags.settings(), flags.engine.no_warmup)?;
    Ok(move |tokens: &[u32]| engine.feed(tokens).map(drop))
}
