//! What `-h` and `--help` add to the flags' own words: examples, and a short list.

use clap::Command;

const FIRST_EXAMPLES: [&str; 4] = [
    "run -hf ibm-granite/granite-3.1-1b-a400m-instruct -p 'Explain how a heat pump works.'",
    "serve -m model.gguf",
    "plan -m model.gguf --ram 16G",
    "help run",
];

/// Each begins with its subcommand.
const EXAMPLES: &[&str] = &[
    "run -m model.gguf",
    "run -m model.gguf -p 'Explain how a heat pump works.' --ram 16G",
    "run -m model.gguf -f task.txt --spec-type ngram-mod",
    "serve -m model.gguf",
    "serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt -c 65536 -np 8",
    "warmup -m model.gguf",
    "warmup -m model.gguf -f prompts.txt --ram 32G --hold",
    "status -m model.gguf",
    "plan -m model.gguf",
    "plan -m model.gguf --ram 64G --vram 24G -np 4 --spec-type draft-mtp",
    "pull ibm-granite/granite-3.1-1b-a400m-instruct",
    "inspect -m model.gguf --tensors",
    "doctor -m model.gguf",
    "bench -m model.gguf -p 512 -n 128 -d 0,8192",
    "replay trace.npy",
    "perplexity -m model.gguf -f prose.txt -c 512",
    "logits -m model.gguf --tokens ids.json --out logits.npy",
    "tokenize -m model.gguf -p Hello",
    "completions bash > ~/.local/share/bash-completion/completions/preheat",
    "completions fish > ~/.config/fish/completions/preheat.fish",
];

/// Of the flags under a heading, `-h` shows only these.
const COMMON_FLAGS: &str = "model hf-repo ram expert-ram ctx-size cache-type-k cache-type-v device vram \
                            parallel predict reasoning temp seed spec-type";

fn listing<'a>(examples: impl Iterator<Item = &'a &'a str>) -> String {
    examples.fold("Examples:".into(), |text, example| format!("{text}\n  preheat {example}"))
}

pub fn with_help(root: Command) -> Command {
    root.after_help(listing(FIRST_EXAMPLES.iter())).mut_subcommands(|command| {
        let examples =
            listing(EXAMPLES.iter().filter(|line| line.split(' ').next() == Some(command.get_name())));
        let is_small = command.get_arguments().count() < 10;
        command.after_help(examples).mut_args(|flag| {
            let is_common = COMMON_FLAGS.split(' ').any(|name| Some(name) == flag.get_long());
            let is_shown = is_small || is_common || flag.get_help_heading().is_none();
            flag.hide_short_help(!is_shown)
        })
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::super::{Arguments, llama_flags};
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses_and_a_short_help() {
        let root = with_help(Arguments::command());
        for example in EXAMPLES.iter().chain(&FIRST_EXAMPLES[..3]) {
            let command = example.split(" > ").next().unwrap().split('\'').zip([false, true].repeat(2));
            let words = command.flat_map(|(part, is_quoted)| match is_quoted {
                true => vec![part],
                false => part.split_whitespace().collect(),
            });
            let line = llama_flags::translate(&root, ["preheat"].into_iter().chain(words).map(Into::into));
            assert!(line.refusal().is_none() && line.notices().count() == 0, "{example}");
            root.clone().try_get_matches_from(line.arguments).unwrap();
        }
        for command in root.get_subcommands() {
            let help = command.clone().term_width(120).render_help().to_string();
            assert!(help.contains(&format!("  preheat {} ", command.get_name())), "{help}");
            assert!(help.lines().count() <= 70, "{help}");
        }
    }
}
