//! The command line: one file per subcommand, and all terminal output.

mod access_flags;
mod answer_flags;
mod bench;
mod catalog;
mod chat;
mod completions;
mod doctor;
mod embedding_flags;
mod feeder;
mod flags;
mod gpu_flags;
mod help;
mod input;
mod inspect;
mod list;
mod list_devices;
mod llama_flags;
mod load;
mod log;
mod logits;
mod model_files;
mod model_flags;
mod npy;
mod ollama_model;
mod perplexity;
mod plan;
mod pull;
mod remedy;
mod replay;
mod rm;
mod router_flags;
mod run;
mod sampling_flags;
mod serve;
mod speculation_flags;
mod status;
mod template_flags;
mod terminal;
mod timeline;
mod tokenize;
mod values;
mod warmup;
mod warmup_prompts;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::Level;

pub use feeder::{decoder, feeder};
pub use flags::LoadFlags;
pub use llama_flags::translate;
pub use npy::read_uint16;
pub use sampling_flags::SamplingFlags;

use crate::error::{Error, Result};

const WRONG_FLAG: u8 = 2;

/// Runs mixture-of-experts language models, with every expert paged and warmed
#[derive(Parser)]
#[command(name = "preheat", version, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write where the time goes to this file, as a trace that Perfetto opens
    #[arg(long, value_name = "FILE", global = true, hide_short_help = true, help_heading = "Logging")]
    timeline: Option<PathBuf>,
    #[command(flatten)]
    log: log::LogFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or chat
    Run(Box<run::Arguments>),
    /// Serve the APIs of OpenAI, Anthropic and Ollama, ready only when warm
    Serve(Box<serve::Arguments>),
    /// Bring every expert into memory, run it, and check that it stayed
    Warmup(Box<warmup::Arguments>),
    /// Show which experts are in the page cache
    Status(status::Arguments),
    /// Show what would go where in memory, reading no weights
    Plan(Box<plan::Arguments>),
    /// Download a model from Hugging Face, and print its path
    Pull(pull::Arguments),
    /// List the downloaded and imported models, with their sizes
    #[command(alias = "ls", long_flag = "cache-list")]
    List(list::Arguments),
    /// Remove downloaded or imported models
    Rm(rm::Arguments),
    /// Describe a GGUF file
    Inspect(inspect::Arguments),
    /// Check the machine, its disk and its GPUs
    Doctor(doctor::Arguments),
    /// Measure prefill and decode
    Bench(bench::Arguments),
    /// Show hit rate and expected speed against memory, from a trace
    Replay(replay::Arguments),
    /// Measure perplexity on a text, as llama-perplexity does
    Perplexity(perplexity::Arguments),
    /// Write the logits after each of some tokens
    Logits(logits::Arguments),
    /// Print a text's token ids
    Tokenize(tokenize::Arguments),
    /// Print a script that completes commands and flags in a shell
    Completions(completions::Arguments),
    /// List the GPUs, with the names that -dev takes
    #[command(long_flag = "list-devices", hide = true)]
    ListDevices,
}

fn root_command() -> clap::Command {
    help::with_help(Arguments::command())
}

/// Runs the `preheat` command with this process's arguments.
pub fn main() -> ExitCode {
    crate::text::isolate_templates();
    crate::os::prepare_process();
    crate::os::with_main_stack(run_command_line)
}

fn run_command_line() -> ExitCode {
    let root = root_command();
    let translated = llama_flags::translate(&root, std::env::args_os(), std::env::vars_os());
    if let Some(message) = translated.refusal() {
        log::write(Level::ERROR, &message);
        return ExitCode::from(WRONG_FLAG);
    }
    let arguments = Arguments::from_arg_matches(&root.get_matches_from(&translated.arguments))
        .unwrap_or_else(|error| error.exit());
    let result = arguments.log.start().and_then(|()| {
        for notice in translated.notices() {
            tracing::warn!("{notice}");
        }
        match &arguments.timeline {
            Some(path) => timeline::record(path, || dispatch(arguments.command)),
            None => dispatch(arguments.command),
        }
    });
    exit_code(result)
}

fn exit_code(result: Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        // A closed pipe, as in `preheat run | head`, means that the reader wants no more. It is not a failure.
        Err(Error::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            log::write(Level::ERROR, &remedy::explain(&error));
            ExitCode::FAILURE
        }
    }
}

fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Run(arguments) => run::main(*arguments),
        Command::Serve(arguments) => serve::main(*arguments),
        Command::Warmup(arguments) => warmup::main(*arguments),
        Command::Status(arguments) => status::main(arguments),
        Command::Plan(arguments) => plan::main(*arguments),
        Command::Pull(arguments) => pull::main(arguments),
        Command::List(arguments) => list::main(arguments),
        Command::Rm(arguments) => rm::main(arguments),
        Command::Inspect(arguments) => inspect::main(arguments),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Bench(arguments) => bench::main(arguments),
        Command::Replay(arguments) => replay::main(arguments),
        Command::Perplexity(arguments) => perplexity::main(arguments),
        Command::ListDevices => list_devices::main(),
        Command::Logits(arguments) => logits::main(arguments),
        Command::Tokenize(arguments) => tokenize::main(arguments),
        Command::Completions(arguments) => completions::main(arguments),
    }
}
