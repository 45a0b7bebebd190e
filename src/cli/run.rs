//! `preheat run`: one answer, or a chat.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};

use super::answer_flags::AnswerFlags;
use super::chat::{ChatFlags, TerminalChat};
use super::flags::LoadFlags;
use super::sampling_flags::SamplingFlags;
use super::speculation_flags::SpeculationFlags;
use super::template_flags::TemplateFlags;
use super::values::unescape;
use super::{input, load, replay, terminal};
use crate::engine::batching::Runner;
use crate::engine::{Engine, Reach};
use crate::error::{Error, IoContext, Result, fail};
use crate::os;
use crate::session::{
    Event, FinishReason, GRAMMAR_BYTES_PER_TOKEN, Generation, PreparedRequest, Preprocessor, Prompt, Request,
    RequestOptions, Session, Stream,
};
use crate::size::{MIB, Size};

const MAX_LINE_BYTES: u64 = 64 * MIB;

#[derive(clap::Args)]
pub struct Arguments {
    /// The prompt. Without one, a chat begins; from a pipe, each line is a turn
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the prompt, or a text that goes before -p; - is standard input
    #[arg(short, long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// The system message (also -sys)
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system_prompt: Option<String>,
    /// A file that holds it (also -sysf)
    #[arg(long, value_name = "PATH", conflicts_with_all = ["system_prompt", "raw"])]
    system_prompt_file: Option<PathBuf>,
    /// Go on as a chat after the prompt (also -i)
    #[arg(long)]
    interactive: bool,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system_prompt", "interactive", "chat_template", "chat_template_file"])]
    #[arg(conflicts_with_all = AnswerFlags::FOR_CHATS)]
    raw: bool,
    #[command(flatten)]
    template: TemplateFlags,
    /// The most tokens in an answer; -1 is until the model or the context ends
    #[arg(short = 'n', long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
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
    answers: AnswerFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    chat: ChatFlags,
}

impl Arguments {
    /// The file's text, a blank line and the text of `-p`, or the one of them that was given.
    fn prompt(&self) -> Result<Option<String>> {
        let text = self.file.as_deref().map(input::read_prompt).transpose()?;
        let question =
            self.prompt.as_ref().map(|text| if self.answers.escape { unescape(text) } else { text.clone() });
        Ok(text.into_iter().chain(question).reduce(|text, question| text + "\n\n" + &question))
    }

    fn system_prompt(&self) -> Result<Option<String>> {
        let from_file = self.system_prompt_file.as_deref().map(input::read_prompt).transpose()?;
        Ok(from_file.or_else(|| self.system_prompt.clone()))
    }
}

pub fn main(arguments: Arguments) -> Result<()> {
    let mut options = arguments.answers.options(&arguments.sampling, arguments.predict)?;
    let prompt = arguments.prompt()?;
    let system = arguments.system_prompt()?.map(|text| json!({"role": "system", "content": text}));
    if arguments.raw && prompt.is_none() {
        fail!(Input, "--raw continues a prompt; give one with -p or -f");
    }
    let is_interactive = prompt.is_none() || arguments.interactive;

    let mut settings = arguments.load.settings();
    settings.trace = arguments.trace.is_some();
    settings.reuses_prompts = is_interactive;
    if options.needs_grammar() {
        settings.grammar_bytes_per_token = GRAMMAR_BYTES_PER_TOKEN;
    }
    let source = arguments.speculation.open(&arguments.load.engine.model, &mut settings)?;
    if let Some(path) = &arguments.trace {
        replay::check_trace_path(path, &source)?;
    }
    let plan = source.plan(&settings, false)?;
    arguments.load.engine.model.apply_defaults(&source, &arguments.sampling, &mut options)?;

    let preprocessor = if arguments.raw {
        Preprocessor::without_template(&source)?
    } else {
        Preprocessor::new(&source, arguments.template.choice()?.as_deref())?
    };
    let mut chat = Chat { arguments: &arguments, preprocessor, options, messages: Vec::from_iter(system) };
    // A prompt that cannot be answered is refused before the weights are read.
    let first = prompt.map(|text| chat.ask(text, plan.layout.context)).transpose()?;

    let reach = if first.is_some() { Reach::AtHand } else { Reach::Budget };
    let warmup = (!arguments.load.engine.no_warmup).then_some(reach);
    let mut session = Session::new(load::planned_engine(source, &settings, plan, warmup)?);
    if is_interactive && std::io::stdin().is_terminal() {
        let context = session.context();
        let mut answer = |request, cancelled| chat.generate(&mut session, request, cancelled);
        let messages = chat.messages.clone();
        return TerminalChat::new(&chat.preprocessor, &chat.options, context, messages, &mut answer)?
            .run(&arguments.chat);
    }
    if let Some(request) = first {
        chat.answer(&mut session, request)?;
    }
    if is_interactive {
        chat.converse(&mut session)?;
    } else if os::has_waiting_input() {
        // Input is never waited for, since a script's may stay open for good. Asking last gives a slow writer time.
        tracing::warn!("standard input was not read; add `-f -` to put it before the prompt");
    }
    Ok(())
}

struct Chat<'a> {
    arguments: &'a Arguments,
    preprocessor: Preprocessor,
    options: RequestOptions,
    messages: Vec<Value>,
}

impl Chat<'_> {
    /// Adds the user's turn, and prepares the request for the whole conversation.
    fn ask(&mut self, text: String, context: usize) -> Result<PreparedRequest> {
        let prompt = if self.arguments.raw {
            Prompt::Text(text)
        } else {
            self.messages.push(json!({"role": "user", "content": text}));
            Prompt::Chat(self.messages.clone())
        };
        self.preprocessor.prepare(Request { prompt, options: self.options.clone() }, context)
    }

    /// Answers each line of a pipe or a file, until it ends.
    fn converse(&mut self, session: &mut Session) -> Result<()> {
        while let Some(line) = read_line()? {
            match line.trim_end_matches(['\r', '\n']) {
                "" => {}
                "/exit" => break,
                "/clear" => self.messages.retain(|message| message["role"] == "system"),
                text => {
                    let request = self.ask(text.into(), session.context())?;
                    self.answer(session, request)?;
                }
            }
        }
        Ok(())
    }

    fn answer(&mut self, session: &mut Session, request: PreparedRequest) -> Result<()> {
        let generation = self.generate(session, request, Arc::default())?;
        self.messages.push(generation.reply.to_message());
        Ok(())
    }

    /// Computes an answer and shows it, until it ends or `cancelled` is set.
    fn generate(
        &self,
        session: &mut Session,
        request: PreparedRequest,
        cancelled: Arc<AtomicBool>,
    ) -> Result<Generation> {
        let start_seconds = os::seconds_since_process_start();
        let mut stream = session.stream(request, cancelled);
        if !self.arguments.json {
            show(&mut stream)?;
        }
        let generation = stream.finish()?;
        if self.arguments.json {
            terminal::line(self.json(&generation, start_seconds))?;
        } else {
            terminal::line("")?;
        }
        if generation.finish == FinishReason::ContextFull {
            tracing::warn!("the answer stopped at the end of the context of {}; raise -c", session.context());
        }
        let engine = session.engine();
        terminal::note(summary(&generation, engine));

        // These are saved after each answer, since a chat may end with its terminal.
        engine.save_profile();
        if let Some(path) = &self.arguments.trace {
            replay::save_trace(path, engine)?;
        }
        Ok(generation)
    }

    /// `start_seconds` is the time from the start of the process to that of the request.
    fn json(&self, generation: &Generation, start_seconds: f64) -> Value {
        let Generation { reply, tokens, usage, experts, .. } = generation;
        let tokenizer = self.preprocessor.tokenizer();
        let text: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.piece(token)).copied().collect();
        json!({
            "text": String::from_utf8_lossy(&text),
            "reasoning": reply.reasoning,
            "content": reply.content,
            "tokens": tokens,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "first_token_seconds": start_seconds + usage.prefill_time.as_secs_f64(),
            "prefill_per_second": usage.prefill_per_second(),
            "decode_per_second": usage.decode_per_second(),
            "drafted_tokens": usage.drafts.drafted,
            "accepted_tokens": usage.drafts.accepted,
            "experts": {
                "decode_hit_rate": experts.decode_hit_rate,
                "disk_bytes": experts.disk_bytes,
                "decode_vram_hit_rate": experts.decode_vram_hit_rate,
                "promotions": experts.promotions,
                "uses": experts.gpu_uses,
            },
        })
    }
}

/// Reads a line of standard input, or returns `None` at its end.
fn read_line() -> Result<Option<String>> {
    let mut line = Vec::new();
    let read = std::io::stdin().lock().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
    if read.doing(|| "read standard input".into())? == 0 {
        return Ok(None);
    }
    let text =
        crate::text::decode_file(&line).map_err(|why| Error::Input(format!("standard input {why}")))?;
    Ok(Some(text))
}

/// Prints an answer as it is written. Its reasoning goes to standard error, so that a pipe gets only the content.
fn show(stream: &mut Stream) -> Result<()> {
    let show_dimmed = |text: &str| {
        _ = console::Term::stderr().write_str(&console::style(text).for_stderr().dim().to_string());
    };
    let mut is_after_reasoning = false;
    while let Some(event) = stream.next_event()? {
        match event {
            Event::Reasoning(text) => {
                show_dimmed(&text);
                is_after_reasoning = true;
            }
            Event::Content(text) => {
                if is_after_reasoning {
                    show_dimmed("\n\n");
                    is_after_reasoning = false;
                }
                terminal::write(&text)?;
            }
            // No flag of `run` asks for these.
            _ => {}
        }
    }
    Ok(())
}

/// The line that follows each answer, with its speeds and where its experts were.
fn summary(Generation { usage, experts, .. }: &Generation, engine: &Engine) -> String {
    let mut line = format!(
        "prefill {} tokens at {:.1}/s, decode {} at {:.1}/s",
        usage.prefill_tokens(),
        usage.prefill_per_second(),
        usage.decode_tokens(),
        usage.decode_per_second()
    );
    if engine.limits().speculation.most_tokens() > 0 {
        line += &format!(" ({} of {} drafted were right)", usage.drafts.accepted, usage.drafts.drafted);
    }
    line += &format!(", expert hit rate {}", terminal::percent(experts.decode_hit_rate));
    if engine.plan().layout.gpus.slots.count() > 0 {
        let promoted: u64 = experts.promotions.iter().sum();
        line +=
            &format!(" ({} in VRAM, {promoted} promoted)", terminal::percent(experts.decode_vram_hit_rate));
    }
    line + &format!(", {} read from disk", Size(experts.disk_bytes))
}
