//! `preheat run`: one answer, or a chat.

use std::io::{BufRead, IsTerminal, Read};
use std::path::PathBuf;

use serde_json::{Value, json};

use super::flags::{LoadFlags, SamplingFlags};
use super::template_flags::TemplateFlags;
use super::{load, replay, terminal};
use crate::engine::sampling::{Sampler, Sampling};
use crate::engine::{Engine, Generation, Reach, Source, Stop};
use crate::error::{Error, IoContext, Result, fail};
use crate::host;
use crate::settings::Settings;
use crate::size::{MIB, Size};
use crate::text::reply::{Format, Parser, Part};
use crate::text::{ChatTemplate, Special, Tokenizer, Utf8Stream};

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
}

pub fn main(arguments: Arguments) -> Result<()> {
    let sampling = arguments.sampling.sampling();
    sampling.validate()?;
    let prompt = arguments.file.as_deref().map(load::read_prompt).transpose()?.or(arguments.prompt.clone());
    if arguments.raw && prompt.is_none() {
        fail!(Input, "--raw continues a prompt; give one with -p or -f");
    }
    let source = Source::open(&arguments.load.engine.model.path()?)?;
    arguments.trace.iter().try_for_each(|path| replay::check_trace_path(path, &source))?;
    let keeps_checkpoint = prompt.is_none() || arguments.interactive;
    let settings =
        Settings { trace: arguments.trace.is_some(), keeps_checkpoint, ..arguments.load.settings() };
    let plan = source.plan(&settings, false)?;

    let tokenizer = Tokenizer::from_metadata(&source.files.gguf.metadata)?;
    let choice = arguments.template.choice()?;
    let choose = || ChatTemplate::choose(choice.as_deref(), &source.files.gguf.metadata, &tokenizer);
    let template = (!arguments.raw).then(choose).transpose()?;
    let messages =
        arguments.system_prompt.iter().map(|text| json!({"role": "system", "content": text})).collect();
    let mut chat = Chat { arguments: &arguments, sampling, tokenizer, template, messages };
    // A prompt that cannot be answered is refused before the weights are read.
    let first = prompt.map(|prompt| chat.ask(prompt)).transpose()?;
    first.iter().try_for_each(|prompt| plan.check_length(prompt.tokens.len()))?;

    let reach = if first.is_some() { Reach::AtHand } else { Reach::Budget };
    let mut engine =
        load::planned_engine(source, &settings, plan, (!arguments.load.engine.no_warmup).then_some(reach))?;
    first.into_iter().try_for_each(|prompt| chat.answer(&mut engine, prompt))?;
    if keeps_checkpoint {
        chat.converse(&mut engine)?;
    }
    Ok(())
}

struct Prompt {
    tokens: Vec<u32>,
    /// Ready for the answer to these tokens. `None` under `--raw`.
    parser: Option<Parser>,
}

/// An answer as it is written. Its reasoning goes to standard error, so that a pipe gets only the result.
#[derive(Default)]
struct Answer {
    parser: Option<Parser>,
    is_shown: bool,
    characters: Utf8Stream,
    reasoning: String,
    content: String,
}

impl Answer {
    fn push(&mut self, bytes: &[u8], is_ended: bool) -> Result<()> {
        let mut text = self.characters.push(bytes);
        if is_ended {
            text += &std::mem::take(&mut self.characters).finish();
        }
        let mut parts = Vec::new();
        match &mut self.parser {
            Some(parser) => parser.push(&text, is_ended, &mut parts),
            None => parts.push(Part::Content(text)),
        }
        let aside = |text: &str| {
            _ = console::Term::stderr().write_str(&console::style(text).for_stderr().dim().to_string())
        };
        for part in parts {
            match part {
                Part::Reasoning(text) => {
                    if self.is_shown {
                        aside(&text);
                    }
                    self.reasoning += &text;
                }
                Part::Content(text) => {
                    if self.is_shown {
                        if self.content.is_empty() && !self.reasoning.is_empty() {
                            aside("\n\n");
                        }
                        terminal::write(&text)?;
                    }
                    self.content += &text;
                }
                Part::Call(_) => unreachable!("no tools were offered"),
            }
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
    sampling: Sampling,
    tokenizer: Tokenizer,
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
        let parser =
            self.format().map(|format| Parser::new(format, format.thinking_after(&text), Vec::new(), false));
        Ok(Prompt { tokens: self.tokenizer.encode_prompt(&text)?, parser })
    }

    fn format(&self) -> Option<&'static Format> {
        self.template.as_ref().map(|template| Format::detect(template.source()))
    }

    fn converse(&mut self, engine: &mut Engine) -> Result<()> {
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
                text => match self.ask(text.into()).and_then(|prompt| self.answer(engine, prompt)) {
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

    fn answer(&mut self, engine: &mut Engine, Prompt { tokens: prompt, parser }: Prompt) -> Result<()> {
        let (arguments, tokenizer) = (self.arguments, &self.tokenizer);
        let ends = tokenizer.end_tokens();
        let (banned, ends) = if arguments.sampling.ignore_eos { (ends, &[][..]) } else { (&[][..], ends) };
        let mut sampler = Sampler::new(
            self.sampling,
            engine.vocabulary(),
            &[banned, tokenizer.suppressed_tokens()].concat(),
        )?;
        let limit = usize::try_from(arguments.predict).unwrap_or(usize::MAX);

        let mut answer = Answer { parser, is_shown: !arguments.json, ..Answer::default() };
        let markers = self.format().map(Format::prose_markers).unwrap_or_default().join(" ");
        let markers = tokenizer.encode(&markers, Special::Parse)?;
        let mut first_token_seconds = None;
        let generation = engine.generate(&prompt, &mut sampler, ends, limit, |token| {
            first_token_seconds.get_or_insert_with(host::seconds_since_process_start);
            // Some families mark their reasoning with control tokens.
            answer.push(
                if markers.contains(&token) { tokenizer.spelling(token) } else { tokenizer.piece(token) },
                false,
            )
        })?;
        answer.push(&[], true)?;
        let text: Vec<u8> =
            generation.tokens.iter().flat_map(|&token| tokenizer.piece(token)).copied().collect();

        let Generation { prefill_tokens, decode_tokens, decode_hit_rate, disk_bytes, .. } = generation;
        let prefill_per_second = prefill_tokens as f64 / generation.prefill_seconds;
        let decode_per_second = decode_tokens as f64 / generation.decode_seconds.max(f64::MIN_POSITIVE);
        let result = json!({
            "text": String::from_utf8_lossy(&text),
            "reasoning": answer.reasoning,
            "content": answer.content,
            "tokens": generation.tokens,
            "prompt_tokens": prompt.len(),
            "first_token_seconds": first_token_seconds.unwrap_or_else(host::seconds_since_process_start),
            "prefill_per_second": prefill_per_second,
            "decode_per_second": decode_per_second,
            "experts": {
                "decode_hit_rate": decode_hit_rate,
                "disk_bytes": disk_bytes,
                "decode_vram_hit_rate": generation.decode_vram_hit_rate,
                "promotions": generation.promotions,
                "uses": generation.gpu_uses,
            },
        });
        terminal::line(if arguments.json { result.to_string() } else { String::new() })?;
        if generation.stop == Stop::ContextFull {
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
        terminal::note(format_args!(
            "prefill {prefill_tokens} tokens at {prefill_per_second:.1}/s, decode {decode_tokens} at \
             {decode_per_second:.1}/s, expert hit rate {}{vram}, {} read from disk",
            terminal::percent(decode_hit_rate),
            Size(disk_bytes)
        ));

        // After each answer, since a chat usually ends with Ctrl-C.
        self.messages.push(answer.message());
        engine.save_profile();
        arguments.trace.iter().try_for_each(|path| replay::save_trace(path, engine))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_keeps_reasoning_apart_from_the_answer() {
        let cases = [
            ("", "", "<think>\nHm\n</think>\n\nGrün"),
            ("", "<think>\n", "Hm</think>Grün"),
            ("[TOOL_CALLS]", "", "[THINK]Hm[/THINK]Grün"),
            (
                "<|channel|><|message|>",
                "<|start|>assistant",
                "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Grün",
            ),
        ];
        for (source, prompt, reply) in cases {
            let format = Format::detect(source);
            let parser = Parser::new(format, format.thinking_after(prompt), Vec::new(), false);
            let mut answer = Answer { parser: Some(parser), ..Answer::default() };
            reply.bytes().for_each(|byte| answer.push(&[byte], false).unwrap());
            answer.push(&[], true).unwrap();
            assert_eq!(
                answer.message(),
                json!({"role": "assistant", "content": "Grün", "reasoning_content": "Hm"})
            );
        }
    }
}
