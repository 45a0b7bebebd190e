//! `preheat logits`: the logits after each of the given tokens, for comparing with other engines.

use std::path::PathBuf;

use super::flags::LoadFlags;
use super::{input, load, npy};
use crate::engine::Source;
use crate::error::{IoContext, Result, fail};
use crate::settings::{DraftSettings, MAX_DRAFT};
use crate::storage::write_atomically;

#[derive(clap::Args)]
pub struct Arguments {
    /// A JSON list of token ids, fed as they are
    #[arg(long, value_name = "FILE.json")]
    tokens: PathBuf,
    /// Where to write float32 [tokens, vocabulary]
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// Write the MTP head's logits. It takes -ub tokens (1 unless given) as a draft before the model computes them
    #[arg(long)]
    mtp: bool,
    /// The file that has the MTP head, if the model's does not (also -md)
    #[arg(long, value_name = "PATH", requires = "mtp")]
    spec_draft_model: Option<PathBuf>,
    #[command(flatten)]
    load: LoadFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let name = arguments.tokens.display();
    let tokens: Vec<u32> = match serde_json::from_str::<Vec<_>>(&input::read_text(&arguments.tokens)?) {
        Ok(tokens) if tokens.is_empty() => fail!(Input, "{name} lists no tokens; write them as in [1, 2, 3]"),
        Ok(tokens) => tokens,
        Err(cause) => fail!(Input, "{name} is not a list of token ids ({cause}); write them as in [1, 2, 3]"),
    };
    let mut settings = arguments.load.settings().for_scoring(tokens.len());
    if arguments.mtp {
        let batch = arguments.load.settings().batch.unwrap_or(1);
        if batch > MAX_DRAFT {
            fail!(Input, "-ub is {batch}, and with --mtp it is a draft's length; use at most {MAX_DRAFT}");
        }
        settings.batch = Some(batch);
        settings.speculation.head = Some(DraftSettings::of_length(batch));
    }
    let head = arguments.spec_draft_model.as_deref();
    let source = Source::open_with_draft(&arguments.load.engine.model.path()?, head, &settings)?;
    load::check_output(&arguments.out, &source)?;

    write_atomically(&arguments.out, |out| {
        let mut engine = load::engine(source, &settings, arguments.load.engine.no_warmup)?;
        let header = npy::header(npy::FLOAT32, &[tokens.len(), engine.vocabulary()]);
        let mut write =
            |bytes: &[u8]| out.write_all(bytes).doing(|| format!("write {}", arguments.out.display()));
        write(&header)?;
        if arguments.mtp {
            engine.teacher_force_head(&tokens, |logits| write(bytemuck::cast_slice(logits)))
        } else {
            engine.teacher_force(0, &tokens, 0, |_, logits| write(bytemuck::cast_slice(logits)))
        }
    })
}
