//! `preheat run`: one answer, or a chat.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};

use super::flags::{LoadFlags, SamplingFlags};
use super::speculation_flags::SpeculationFlags;
use super::template_flags::TemplateFlags;
use super::{load, replay, terminal};
use crate::engine::batching::Runner;
use crate::engine::reply::{Event, Replier, ReplyOptions};
use crate::engine::speculation::Drafts;
use crate::engine::{Engine, Generation, Generator, Reach, Source};
use crate::error::{Error, IoContext, Result, fail};
use crate::os;
use crate::settings::Settings;
use crate::size::{MIB, Size};
use crate::text::{ChatTemplate, Tokenizer};

const MAX_LINE_BYTES: u64 = 64 * MIB;

#[derive(clap::Args)]
pub struct Arguments {
    /// The prompt. Without one, each line of standard input is a turn of a chat
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the prompt
    #[arg(short, long, value_name = "PATH", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// The system message (also -sys)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// Go on as a chat after the prompt (also -i)
    #[arg(long)]
    interactive: bool,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system_prompt", "interactive", "chat_template", "chat_template_file"])]
    raw: bool,
    #[command(flatten)]
    template: TemplateFlags,
    /// The most tokens in an answer; -1 is until the model or the context ends
    #[arg(short = 'n', long, alias = "n-predict", value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    predict: i64,
    /// Save the routing of every token, for `preheat replay`
    #[arg(long, value_name = "FILE.npy")]
    trace: Option<PathBuf>,
    /// Print each answer as one JSON object, with its speeds
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
}

pub fn main(arguments: Arguments) -> Result<()> {
    arguments.sampling.sampling().validate()?;
    let prompt = arguments.file.as_deref().map(load::read_prompt).transpose()?.or(arguments.prompt.clone());
    if arguments.raw && prompt.is_none() {
        fail!(Input, "--raw continues a prompt; give one with -p or -f");
    }
    let (trace, reuses_prompts) = (arguments.trace.is_some(), prompt.is_none() || arguments.interactive);
    let mut speculation = arguments.speculation.settings()?;
    if speculation.head.take_if(|_| trace).is_some() {
        tracing::warn!("ignoring draft-mtp: a trace has the routing of the model's own layers only");
    }
    let settings = Settings { trace, reuses_prompts, speculation, ..arguments.load.settings() };
    let source = Source::open_for(&arguments.load.engine.model.path()?, &settings)?;
    arguments.trace.iter().try_for_each(|path| replay::check_trace_path(path, &source))?;
    let plan = source.plan(&settings, false)?;

    let tokenizer = Arc::new(Tokenizer::from_metadata(&source.files.gguf.metadata)?);
    let choice = arguments.template.choice()?;
    let choose = || ChatTemplate::choose(choice.as_deref(), &source.files.gguf.metadata, &tokenizer);
    let template = (!arguments.raw).then(choose).transpose()?;
    let messages =
        arguments.system_prompt.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let mut chat = Chat { arguments: &arguments, tokenizer, template, messages };
    // A prompt that cannot be answered is refused before the weights are read.
    let first = prompt.map(|prompt| chat.ask(prompt)).transpose()?;
    first.iter().try_for_each(|prompt| plan.check_length(prompt.tokens.len()))?;

    let reach = if first.is_some() { Reach::AtHand } else { Reach::Budget };
    let warmup = (!arguments.load.engine.no_warmup).then_some(reach);
    let engine = load::planned_engine(source, &settings, plan, warmup)?;
    let template_source = chat.template.as_ref().map_or("", ChatTemplate::source);
    let replier = Replier::new(Arc::clone(&chat.tokenizer), template_source, engine.vocabulary())?;
    let mut speaker = Speaker { engine, replier, generator: Generator::default() };
    first.into_iter().try_for_each(|prompt| chat.answer(&mut speaker, prompt))?;
    if reuses_prompts {
        chat.converse(&mut speaker)?;
    }
    Ok(())
}

struct Prompt {
    text: String,
    tokens: Vec<u32>,
}

struct Speaker {
    engine: Engine,
    replier: Replier,
    generator: Generator,
}

/// An answer as it is written. Its reasoning goes to standard error, so that a pipe gets only the result.
#[derive(Default)]
struct Answer {
    is_shown: bool,
    reasoning: String,
    content: String,
}

impl Answer {
    fn push(&mut self, event: Event) -> Result<()> {
        let aside = |text: &str| {
            _ = console::Term::stderr().write_str(&console::style(text).for_stderr().dim().to_string())
        };
        match event {
            Event::Reasoning(text) => {
                if self.is_shown {
                    aside(&text);
                }
                self.reasoning += &text;
            }
            Event::Content(text) => {
                if self.is_shown {
                    if self.content.is_empty() && !self.reasoning.is_empty() {
                        aside("\n\n");
                    }
                    terminal::write(&text)?;
                }
                self.content += &text;
            }
            Event::ToolCall { .. } | Event::Logprobs { .. } => unreachable!("they were not asked for"),
        }
        Ok(())
    }

    /// The turn for the history. The template decides how much of the reasoning later prompts have.
    fn message(&self) -> Value {
        let reasoning = Some(&self.reasoning).filter(|reasoning| !reasoning.is_empty());
        json!({"role": "assistant", "content": self.content, "reasoning_content": reasoning})
    }
}

struct Chat<'a> {
    arguments: &'a Arguments,
    tokenizer: Arc<Tokenizer>,
    /// `None` under `--raw`.
    template: Option<ChatTemplate>,
    messages: Vec<Value>,
}

impl Chat<'_> {
    /// Adds the user's turn, and returns the prompt for the whole conversation.
    fn ask(&mut self, mut text: String) -> Result<Prompt> {
        if let Some(template) = &self.template {
            self.messages.push(json!({"role": "user", "content": text}));
            text = template.prompt(&self.messages)?;
        }
        Ok(Prompt { tokens: self.tokenizer.encode_prompt(&text)?, text })
    }

    fn converse(&mut self, speaker: &mut Speaker) -> Result<()> {
        let at_keyboard = std::io::stdin().is_terminal();
        if at_keyboard {
            terminal::note("Type a message. /clear starts afresh, and /exit or Ctrl-D ends the chat.");
        }
        loop {
            if at_keyboard {
                _ = console::Term::stderr().write_str("\n> ");
            }
            let mut line = Vec::new();
            let read = std::io::stdin().lock().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
            if read.doing(|| "read standard input".into())? == 0 {
                return Ok(());
            }
            let line = crate::text::decode_file(&line)
                .map_err(|why| Error::Input(format!("standard input {why}")))?;
            match line.trim_end_matches(['\r', '\n']) {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => self.messages.retain(|message| message["role"] == "system"),
                text => match self.ask(text.into()).and_then(|prompt| self.answer(speaker, prompt)) {
                    // At a keyboard the conversation is worth more than the one turn that failed.
                    Err(Error::Input(why)) if at_keyboard => {
                        self.messages.pop();
                        terminal::note(format_args!("error: {why}. /clear empties the context"));
                    }
                    result => result?,
                },
            }
        }
    }

    fn answer(&mut self, speaker: &mut Speaker, Prompt { text, tokens: prompt }: Prompt) -> Result<()> {
        let (Speaker { engine, replier, generator }, arguments) = (speaker, self.arguments);
        let options = ReplyOptions {
            sampling: arguments.sampling.sampling(),
            most_tokens: arguments.predict.try_into().unwrap_or(usize::MAX),
            ignore_eos: arguments.sampling.ignore_eos,
            is_chat: self.template.is_some(),
            ..ReplyOptions::default()
        };
        let reply = replier.start(options, &prompt, &text)?;
        let mut answer = Answer { is_shown: !arguments.json, ..Answer::default() };
        let start_seconds = os::seconds_since_process_start();
        let generation = generator.generate(engine, &prompt, reply, |event| answer.push(event))?;
        let text: Vec<u8> =
            generation.tokens.iter().flat_map(|&token| self.tokenizer.piece(token)).copied().collect();

        let Generation { prefill_tokens, decode_tokens, decode_hit_rate, disk_bytes, .. } = generation;
        let Drafts { drafted, accepted } = generation.drafts;
        let [prefill_seconds, decode_seconds] =
            [generation.prefill_time, generation.decode_time].map(|time| time.as_secs_f64().max(1e-9));
        let prefill_per_second = prefill_tokens as f64 / prefill_seconds;
        let decode_per_second = decode_tokens as f64 / decode_seconds;
        let result = json!({
            "text": String::from_utf8_lossy(&text),
            "reasoning": answer.reasoning,
            "content": answer.content,
            "tokens": generation.tokens,
            "prompt_tokens": prompt.len(),
            "first_token_seconds": start_seconds + prefill_seconds,
            "prefill_per_second": prefill_per_second,
            "decode_per_second": decode_per_second,
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
            "experts": {
                "decode_hit_rate": decode_hit_rate,
                "disk_bytes": disk_bytes,
                "decode_vram_hit_rate": generation.decode_vram_hit_rate,
                "promotions": generation.promotions,
                "uses": generation.gpu_uses,
            },
        });
        terminal::line(if arguments.json { result.to_string() } else { String::new() })?;
        if generation.finish.is_none() {
            tracing::warn!(
                "the answer stopped at the end of the context of {}; raise -c",
                engine.plan().layout.context
            );
        }
        let vram = match generation.promotions.iter().sum::<u64>() {
            _ if engine.plan().layout.gpus.slots.count() == 0 => String::new(),
            count => {
                format!(" ({} in VRAM, {count} promoted)", terminal::percent(generation.decode_vram_hit_rate))
            }
        };
        let drafts = match engine.limits().speculation.most_tokens() {
            0 => String::new(),
            _ => format!(" ({accepted} of {drafted} drafted were right)"),
        };
        terminal::note(format_args!(
            "prefill {prefill_tokens} tokens at {prefill_per_second:.1}/s, decode {decode_tokens} at \
             {decode_per_second:.1}/s{drafts}, expert hit rate {}{vram}, {} read from disk",
            terminal::percent(decode_hit_rate),
            Size(disk_bytes)
        ));

        // After each answer, since a chat usually ends with Ctrl-C.
        self.messages.push(answer.message());
        engine.save_profile();
        arguments.trace.iter().try_for_each(|path| replay::save_trace(path, engine))
    }
}
