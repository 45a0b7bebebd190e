//! Adds examples to each subcommand's help, and keeps `-h` short by showing only the common flags.

use clap::Command;

/// The examples under `preheat --help`.
const TOP_LEVEL_EXAMPLES: [&str; 4] = [
    "run -hf ibm-granite/granite-3.1-1b-a400m-instruct -p 'Explain how a heat pump works.'",
    "serve -m model.gguf",
    "plan -m model.gguf --ram 16G",
    "help run",
];

/// The examples under the subcommands' help. The first word of each says whose it is.
const EXAMPLES: &[&str] = &[
    "run -m model.gguf",
    "run -m model.gguf -p 'Explain how a heat pump works.' --ram 16G",
    "run model.gguf -f notes.txt -p 'Sum this up.' --spec-type ngram-mod",
    "serve -m model.gguf",
    "serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt -c 65536 -np 8",
    "serve --models-dir models --ram 48G",
    "warmup -m model.gguf",
    "warmup -m model.gguf -f prompts.txt --ram 32G --hold",
    "status -m model.gguf",
    "plan -hf unsloth/Qwen3-30B-A3B-GGUF",
    "plan -m model.gguf",
    "plan -m model.gguf --ram 64G --vram 24G -np 4 --spec-type draft-mtp",
    "pull ibm-granite/granite-3.1-1b-a400m-instruct",
    "list --json",
    "rm ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0",
    "inspect model.gguf --tensors",
    "doctor -m model.gguf",
    "bench -m model.gguf -p 512 -n 128 -d 0,8192",
    "replay trace.npy",
    "perplexity -m model.gguf -f prose.txt -c 512",
    "logits -m model.gguf --tokens ids.json --out logits.npy",
    "tokenize -m model.gguf -p Hello",
    "completions bash > ~/.local/share/bash-completion/completions/preheat",
    "completions fish > ~/.config/fish/completions/preheat.fish",
];

/// The flags that `-h` shows besides a subcommand's own, which have no heading. `--help` shows all flags.
const COMMON_FLAGS: &str = "model hf-repo ram expert-ram ctx-size cache-type-k cache-type-v device vram \
                            parallel predict reasoning json-schema temp seed spec-type";

/// A subcommand with fewer flags than this shows all of them under `-h`.
const FEW_FLAGS: usize = 10;

fn examples_section<'a>(examples: impl Iterator<Item = &'a str>) -> String {
    let mut text = String::from("Examples:");
    for example in examples {
        text += "\n  preheat ";
        text += example;
    }
    text
}

pub fn with_help(root: Command) -> Command {
    root.after_help(examples_section(TOP_LEVEL_EXAMPLES.into_iter())).mut_subcommands(|command| {
        let is_own = |example: &&str| example.split(' ').next() == Some(command.get_name());
        let examples = examples_section(EXAMPLES.iter().copied().filter(is_own));
        let has_few_flags = command.get_arguments().count() < FEW_FLAGS;
        command.after_help(examples).mut_args(|flag| {
            let is_common = COMMON_FLAGS.split(' ').any(|name| Some(name) == flag.get_long());
            let is_shown = has_few_flags || is_common || flag.get_help_heading().is_none();
            flag.hide_short_help(!is_shown)
        })
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::{Arguments, llama_flags};
    use super::*;

    /// The arguments that a shell would make of an example, which may have single quotes and a redirection.
    fn shell_words(example: &str) -> Vec<&str> {
        let command = example.split(" > ").next().unwrap();
        let mut words = vec!["preheat"];
        for (index, part) in command.split('\'').enumerate() {
            let is_quoted = index % 2 == 1;
            if is_quoted {
                words.push(part);
            } else {
                words.extend(part.split_whitespace());
            }
        }
        words
    }

    #[test]
    fn every_command_has_an_example_that_parses_and_a_short_help() {
        let root = with_help(Arguments::command());
        // clap reports a request for help as an error, so that example is left out.
        for example in EXAMPLES.iter().chain(&TOP_LEVEL_EXAMPLES).filter(|line| !line.starts_with("help ")) {
            let words = shell_words(example).into_iter().map(Into::into);
            let line = llama_flags::translate(&root, words, std::iter::empty());
            assert_eq!(line.refusal(), None, "{example}");
            assert_eq!(line.notices().count(), 0, "{example}");
            root.clone().try_get_matches_from(line.arguments).unwrap();
        }
        for command in root.get_subcommands().filter(|command| !command.is_hide_set()) {
            let help = command.clone().term_width(120).render_help().to_string();
            assert!(help.contains(&format!("  preheat {} ", command.get_name())), "{help}");
            assert!(help.lines().count() <= 70, "{help}");
        }
    }
}
