//! `preheat perplexity`, by llama-perplexity's method: the text is cut into chunks of one context, each run
//! from nothing, and the second half of each is scored.

use std::path::PathBuf;

use serde_json::json;

use super::flags::LoadFlags;
use super::{input, load, terminal};
use crate::engine::{Reach, Source};
use crate::error::{Result, fail};
use crate::text::{Special, Tokenizer};

const DEFAULT_CONTEXT: usize = 512;
/// In a shorter chunk, no token of the second half is followed by one to predict.
const MIN_CONTEXT: usize = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The text. A chunk is -c tokens of it, by default 512
    #[arg(short, long, value_name = "PATH")]
    file: PathBuf,
    /// The most chunks to score; -1 is all
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    chunks: i64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    let text = input::read_prompt(&arguments.file)?;
    let source = Source::open_for(&arguments.load.engine.model.path()?, &arguments.load.settings())?;
    let settings = arguments.load.settings().for_scoring(DEFAULT_CONTEXT);
    let plan = source.plan(&settings, false)?;
    let tokenizer = Tokenizer::from_metadata(&source.files.gguf.metadata)?;
    let bos = tokenizer.bos().filter(|_| tokenizer.adds_bos());
    let mut tokens: Vec<_> = bos.into_iter().chain(tokenizer.encode(&text, Special::AsText)?).collect();

    let context = plan.layout.context;
    let length = tokens.len();
    let chunks = usize::try_from(arguments.chunks).unwrap_or(usize::MAX).min(length / context);
    if context < MIN_CONTEXT || arguments.chunks == 0 {
        fail!(Input, "there would be nothing to score; use at least -c {MIN_CONTEXT} and --chunks 1");
    } else if chunks == 0 {
        let name = arguments.file.display();
        fail!(
            Input,
            "{name} has {length} tokens, and one chunk needs {context}; use a longer text, or lower -c"
        );
    }

    let mut engine = load::planned_engine(
        source,
        &settings,
        plan,
        (!arguments.load.engine.no_warmup).then_some(Reach::Budget),
    )?;
    let mut count = 0.0;
    let mut sum = 0.0;
    let mut squares = 0.0;
    for (index, chunk) in tokens.chunks_exact_mut(context).take(chunks).enumerate() {
        chunk[0] = bos.unwrap_or(chunk[0]);
        engine.teacher_force(0, chunk, context / 2, |position, logits| {
            if let Some(&next) = chunk.get(position + 1) {
                let loss = negative_log_likelihood(logits, next);
                count += 1.0;
                sum += loss;
                squares += loss * loss;
            }
            Ok(())
        })?;
        if !sum.is_finite() {
            fail!(
                Model,
                "the model gave NaN in chunk {}; check it with `preheat warmup --verify`",
                index + 1
            );
        }
        terminal::note(format_args!("chunk {} of {chunks}: {:.4}", index + 1, (sum / count).exp()));
    }

    let mean = sum / count;
    let perplexity = mean.exp();
    let error = perplexity * ((squares / count - mean * mean).max(0.0) / f64::max(count - 1.0, 1.0)).sqrt();
    if arguments.json {
        terminal::line(json!({ "perplexity": perplexity, "standard_error": error, "chunks": chunks }))
    } else {
        terminal::line(format_args!(
            "perplexity {perplexity:.4} ± {error:.4} over {chunks} chunks of {context}"
        ))
    }
}

fn negative_log_likelihood(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    total.ln() - f64::from(logits[token as usize] - largest)
}
