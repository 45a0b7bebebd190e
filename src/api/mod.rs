//! The library's interface: load a model, warm it, and generate.

mod error;

use std::path::Path;
use std::sync::Arc;

use serde_json::json;

use crate::engine::reply::{Event, Finish, Replier, ReplyOptions};
use crate::engine::sampling::Sampling;
use crate::engine::{Engine, Generator, Meter, Reach, Source, WarmupReport};
use crate::settings::{GpuSettings, MAX_THREADS, ProfilePath, Settings};
use crate::text::{ChatTemplate, Tokenizer};
pub use error::{Error, Result};

/// How to load a model. The defaults are those of the command.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// A cap on the process's resident memory, as `--ram`.
    pub ram_bytes: Option<u64>,
    /// Tokens of context, as `-c`.
    pub context: Option<usize>,
    /// As `-t`.
    pub threads: Option<usize>,
    /// Leaves the GPUs alone.
    pub cpu_only: bool,
    /// Neither reads nor saves which experts are hot.
    pub no_profile: bool,
}

/// One turn of a chat.
#[derive(Clone, Copy, Debug)]
pub enum Message<'a> {
    /// Instructions for the whole chat.
    System(&'a str),
    /// What the user said.
    User(&'a str),
    /// What the model answered.
    Assistant(&'a str),
}

/// What the model wrote.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Answer {
    /// Its answer.
    pub content: String,
    /// Its thoughts before that, if it is a model that thinks.
    pub reasoning: String,
    /// The ids of both, without the one that ended the turn.
    pub tokens: Vec<u32>,
    /// Whether the model ended it, and not the limit or the context.
    pub is_complete: bool,
}

/// A GGUF model with all the memory that it will need.
pub struct Model {
    engine: Engine,
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    replier: Replier,
    generator: Generator,
}

impl Model {
    /// Plans the memory, reserves it and reads the dense weights. `path` may be any shard of a split model.
    ///
    /// # Errors
    ///
    /// A model that cannot run or does not fit is refused before any weight is read.
    pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        if let Some(threads) =
            options.threads.filter(|&threads| !(1..=MAX_THREADS).contains(&(threads as u64)))
        {
            return Err(Error::Input(format!(
                "{threads} threads were asked for; use from 1 to {MAX_THREADS}"
            )));
        }
        let settings = Settings {
            ram_bytes: options.ram_bytes,
            context: options.context,
            threads: options.threads,
            gpus: GpuSettings { ordinals: options.cpu_only.then(Vec::new), ..GpuSettings::default() },
            profile: if options.no_profile { ProfilePath::Nowhere } else { ProfilePath::Automatic },
            reuses_prompts: true,
            ..Settings::default()
        };
        let source = Source::open(path.as_ref())?;
        let plan = source.plan(&settings, false)?;
        let tokenizer = Arc::new(Tokenizer::from_metadata(&source.files.gguf.metadata)?);
        let template = ChatTemplate::choose(None, &source.files.gguf.metadata, &tokenizer)?;
        let engine = Engine::load(source, &settings, plan, &Meter::default())?;
        let replier = Replier::new(Arc::clone(&tokenizer), template.source(), engine.vocabulary())?;
        Ok(Self { engine, tokenizer, template, replier, generator: Generator::default() })
    }

    /// Reads and runs every expert, or the hottest that fit. Without this, each is read when it is first used.
    pub fn warm(&mut self) -> Result<WarmupReport> {
        self.generator = Generator::default();
        Ok(self.engine.warm(Reach::Budget, &Meter::default())?)
    }

    /// Answers a chat with up to `most_tokens`, and gives `on_text` each piece of the content as it comes. What the
    /// chat shares with the one before is not computed again.
    pub fn generate(
        &mut self,
        messages: &[Message],
        sampling: Sampling,
        most_tokens: usize,
        mut on_text: impl FnMut(&str),
    ) -> Result<Answer> {
        let turn = |message: &Message| match message {
            Message::System(text) => json!({"role": "system", "content": text}),
            Message::User(text) => json!({"role": "user", "content": text}),
            Message::Assistant(text) => json!({"role": "assistant", "content": text}),
        };
        let text = self.template.prompt(&messages.iter().map(turn).collect::<Vec<_>>())?;
        let prompt = self.tokenizer.encode_prompt(&text)?;
        let options = ReplyOptions { sampling, most_tokens, ..ReplyOptions::default() };
        let (reply, mut answer) = (self.replier.start(options, &prompt, &text)?, Answer::default());
        let generation = self.generator.generate(&mut self.engine, &prompt, reply, |event| {
            match event {
                Event::Reasoning(text) => answer.reasoning += &text,
                Event::Content(text) => {
                    on_text(&text);
                    answer.content += &text;
                }
                Event::ToolCall { .. } | Event::Logprobs { .. } => unreachable!("they were not asked for"),
            }
            Ok(())
        })?;
        self.engine.save_profile();
        Ok(Answer {
            tokens: generation.tokens,
            is_complete: generation.finish == Some(Finish::End),
            ..answer
        })
    }
}
