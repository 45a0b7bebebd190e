//! Rewrites a llama.cpp command line into one that clap can parse.
//!
//! It translates multi-letter flags with a single dash, such as `-ngl`, and underscores in place of hyphens.
//! A flag that preheat lacks is dropped with a warning if that cannot change the result, and refused if it can.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::iter::Peekable;

use clap::Command;

use crate::settings::CacheType;

/// Each of llama.cpp's names that clap cannot take as an alias, and the flag that it stands for.
const ALIASES: &[(&str, &str)] = &[
    ("-hf", "--hf-repo"),
    ("-hfr", "--hf-repo"),
    ("--hf", "--hf-repo"),
    ("-ub", "--ubatch-size"),
    ("-lm", "--load-mode"),
    ("-fit", "--fit"),
    ("-fitc", "--fit-ctx"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-fitt", "--fit-target"),
    ("-dev", "--device"),
    ("-ngl", "--gpu-layers"),
    ("-ts", "--tensor-split"),
    ("-mg", "--main-gpu"),
    ("-sm", "--split-mode"),
    ("-ot", "--override-tensor"),
    ("-cmoe", "--cpu-moe"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ctkd", "--spec-draft-type-k"),
    ("-ctvd", "--spec-draft-type-v"),
    ("-ngld", "--spec-draft-ngl"),
    ("-cmoed", "--spec-draft-cpu-moe"),
    ("-np", "--parallel"),
    ("-cram", "--cache-ram"),
    ("-rea", "--reasoning"),
    ("-jf", "--json-schema-file"),
    ("-sys", "--system-prompt"),
    ("-no-cnv", "--raw"),
    ("--no-conversation", "--raw"),
    ("-i", "--interactive"),
    ("-if", "--interactive"),
    ("--interactive-first", "--interactive"),
    ("--mmap", "--load-mode=mmap"),
    ("-dio", "--load-mode=dio"),
    ("--direct-io", "--load-mode=dio"),
];

/// How many values follow a flag.
#[derive(Clone, Copy)]
enum Arity {
    None,
    One,
    /// One, unless the next argument is a flag or there is none.
    Optional,
}

/// What to do with a flag that a subcommand lacks.
#[derive(Clone, Copy)]
enum Handling {
    /// Drop it, and warn with this reason.
    Ignore(&'static str),
    /// Refuse it with this remedy. The listed values ask for what preheat does anyway, so with one of them the flag is
    /// dropped silently.
    Refuse(&'static str, &'static [&'static str]),
}

const NO_EFFECT: Handling = Handling::Ignore("they have no effect in preheat");
const NO_DRAFTS: Handling =
    Handling::Ignore("only run and serve speculate, from the model's MTP head or the context");
const OTHER_SAMPLER: &str = "use --temp, --top-k, --top-p, --min-p and the penalties";

/// llama.cpp's flags that some or all subcommands lack. A subcommand's own flag of the same name wins over this table.
///
/// Each row has names that are separated by spaces, and a name that ends in `*` is a prefix. The first match counts.
const UNSUPPORTED: &[(&str, Arity, Handling)] = &[
    (
        "-nkvo --no-kv-offload",
        Arity::None,
        Handling::Ignore("a KV cache stays with its layer; -ngl moves both"),
    ),
    ("-fa --flash-attn --log-colors --color", Arity::Optional, NO_EFFECT),
    (
        "--parallel -tb --threads-batch -lv --verbosity --log-verbosity --log-file --prio --poll",
        Arity::One,
        NO_EFFECT,
    ),
    (
        "--jinja -cnv --conversation -st --single-turn --no-display-prompt --simple-io --no-escape",
        Arity::None,
        NO_EFFECT,
    ),
    (
        "--repack --no-repack -nr -kvu --kv-unified --no-context-shift --no-perf --warmup",
        Arity::None,
        NO_EFFECT,
    ),
    ("--log-disable --log-timestamps --no-log-timestamps --log-prefix", Arity::None, NO_EFFECT),
    (
        "--metrics --slots --no-slots --props -cb --cont-batching -nocb --no-cont-batching --cache-prompt \
         --swa-full --webui --no-webui --no-ui --no-mmproj --prefill-assistant --no-kv-unified",
        Arity::None,
        NO_EFFECT,
    ),
    (
        "--threads-http -to --timeout --cache-reuse -sps --slot-prompt-similarity --slot-save-path --keep",
        Arity::One,
        NO_EFFECT,
    ),
    (
        "-ctxcp --ctx-checkpoints --swa-checkpoints",
        Arity::One,
        Handling::Ignore("there are as many checkpoints as --cache-ram holds"),
    ),
    (
        "--reasoning-format",
        Arity::One,
        Handling::Refuse("thoughts always go to reasoning_content; drop the flag", &["auto", "deepseek"]),
    ),
    ("--ssl-* --api-prefix --path", Arity::One, Handling::Refuse("put a reverse proxy in front", &[])),
    ("-mm --mmproj", Arity::One, Handling::Refuse("preheat reads only text; drop the flag", &[])),
    (
        "--embedding --embeddings --rerank --reranking",
        Arity::None,
        Handling::Refuse("preheat only generates text; drop the flag", &[]),
    ),
    (
        "--spec-default --spec-draft-cpu-moe --cpu-moe-draft --spec-draft-backend-sampling --no-spec-*",
        Arity::None,
        NO_DRAFTS,
    ),
    (
        "--draft --draft-n --draft-max --draft-min --draft-n-min",
        Arity::One,
        Handling::Ignore("they are now --spec-draft-n-max and --spec-draft-n-min"),
    ),
    (
        "--spec-* --draft-* -md --model-draft -hfd -hfrd --hf-repo-draft -devd --device-draft -td --threads-draft -tbd \
         -otd -ncmoed --cache-type-k-draft --cache-type-v-draft --gpu-layers-draft --n-gpu-layers-draft",
        Arity::One,
        NO_DRAFTS,
    ),
    (
        "--rope-* --yarn-*",
        Arity::One,
        Handling::Refuse("the model's own RoPE settings apply; drop the flag", &[]),
    ),
    (
        "--lora --lora-scaled --control-vector",
        Arity::One,
        Handling::Refuse("merge it into the model first", &[]),
    ),
    (
        "--mirostat --dry-multiplier --xtc-probability",
        Arity::One,
        Handling::Refuse(OTHER_SAMPLER, &["0", "0.0"]),
    ),
    ("--typical", Arity::One, Handling::Refuse(OTHER_SAMPLER, &["1", "1.0"])),
    ("--samplers -l --logit-bias", Arity::One, Handling::Refuse(OTHER_SAMPLER, &[])),
    (
        "--grammar --grammar-file -j --json-schema --json-schema-file",
        Arity::One,
        Handling::Refuse("run and serve take a JSON schema with --json-schema", &[]),
    ),
    ("--override-kv", Arity::One, Handling::Refuse("change the key in a copy of the model", &[])),
    (
        "--models-preset --models-dir --models-max",
        Arity::One,
        Handling::Refuse("choose one model with -m", &[]),
    ),
    ("--context-shift", Arity::None, Handling::Refuse("raise -c instead", &[])),
    (
        "-e --escape",
        Arity::None,
        Handling::Refuse("the prompt is taken as it is; write $'a\\nb' in the shell", &[]),
    ),
];

#[derive(Default)]
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// The flags that were dropped, grouped by the reason.
    ignored: BTreeMap<&'static str, Vec<String>>,
    /// The flags that were refused, each with its remedy.
    refused: Vec<String>,
}

impl Translated {
    /// One message for all the refused flags.
    pub fn refusal(&self) -> Option<String> {
        if self.refused.is_empty() {
            return None;
        }
        Some(format!("these flags are not supported: {}", self.refused.join("; ")))
    }

    /// One warning for each reason for which flags were dropped.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        self.ignored.iter().map(|(reason, flags)| format!("ignoring {}: {reason}", flags.join(", ")))
    }
}

/// Translates a whole command line, whose first argument is the program's name. `root` describes the subcommands and
/// their own flags.
pub fn translate(root: &Command, arguments: impl Iterator<Item = OsString>) -> Translated {
    let mut translator = Translator {
        input: arguments.peekable(),
        command: root,
        has_unknown_flag: false,
        out: Translated::default(),
    };
    translator.out.arguments.extend(translator.input.next());
    while let Some(argument) = translator.input.next() {
        match argument.to_str() {
            // Nothing after `--` is a flag.
            Some("--") => {
                translator.out.arguments.push(argument);
                translator.out.arguments.extend(translator.input.by_ref());
            }
            Some(text) if text.starts_with('-') => translator.flag(text),
            _ => translator.positional(argument),
        }
    }
    translator.out
}

struct Translator<'a, I: Iterator> {
    input: Peekable<I>,
    /// The subcommand that the line has named, or the root until it names one.
    command: &'a Command,
    /// Whether the line had a flag of unknown arity. An argument that looks positional may then be that flag's value.
    has_unknown_flag: bool,
    out: Translated,
}

impl<I: Iterator<Item = OsString>> Translator<'_, I> {
    fn positional(&mut self, argument: OsString) {
        if let Some(subcommand) = self.command.find_subcommand(&argument) {
            self.command = subcommand;
        }
        let word = argument.to_string_lossy();
        let takes_model = own_flag_arity(self.command, "--model").is_some();
        if word.ends_with(".gguf") && takes_model && !self.has_unknown_flag {
            self.out.refused.push(format!("{word} without a flag (put -m before it)"));
        }
        self.out.arguments.push(argument);
    }

    /// Translates one flag, which may have its value attached with `=`.
    fn flag(&mut self, text: &str) {
        let (typed_name, attached) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (text, None),
        };
        let name = canonical_name(typed_name);
        match (own_flag_arity(self.command, &name), unsupported_flag(&name)) {
            (None, Some((arity, handling))) => {
                let value =
                    self.take_value(arity, attached).map(|value| value.to_string_lossy().into_owned());
                let value = attached.or(value.as_deref()).unwrap_or_default();
                match handling {
                    Handling::Ignore(reason) => {
                        self.out.ignored.entry(reason).or_default().push(typed_name.into())
                    }
                    Handling::Refuse(_, harmless) if harmless.contains(&value) => {}
                    Handling::Refuse(remedy, _) => {
                        let flag = format!("{name} {value}");
                        self.out.refused.push(format!("{} ({remedy})", flag.trim()));
                    }
                }
            }
            // clap would read an unknown `-top` as `-t op`, and its message would not name the flag.
            (None, None) if is_single_dash_word(self.command, &name) => {
                self.out.refused.push(format!("{name} (see --help)"));
            }
            // clap gets the subcommand's own flags, and those that nobody knows, which it will report.
            (arity, _) => {
                self.has_unknown_flag |= arity.is_none();
                let value = self.take_value(arity.unwrap_or(Arity::None), attached);
                // The value is checked here and not by clap, so that all refusals come in one message.
                if let Some(text) = attached.or(value.as_ref().and_then(|value| value.to_str()))
                    && let Some(remedy) = unsupported_value(&name, text)
                {
                    self.out.refused.push(format!("{typed_name} {text} ({remedy})"));
                }
                match attached {
                    Some(attached) => self.out.arguments.push(format!("{name}={attached}").into()),
                    None => self.out.arguments.push(name.into()),
                }
                self.out.arguments.extend(value);
            }
        }
    }

    /// Takes the next argument if it is the value of a flag. It is not if the flag has a value attached.
    fn take_value(&mut self, arity: Arity, attached: Option<&str>) -> Option<OsString> {
        if attached.is_some() {
            return None;
        }
        match arity {
            Arity::None => None,
            Arity::One => self.input.next(),
            Arity::Optional => self.input.next_if(|next| !next.as_encoded_bytes().starts_with(b"-")),
        }
    }
}

/// A flag's name as clap knows it: with hyphens for underscores, and with [`ALIASES`] applied.
fn canonical_name(typed: &str) -> String {
    let name = if typed.starts_with("--") { typed.replace('_', "-") } else { typed.to_owned() };
    match ALIASES.iter().find(|(alias, _)| *alias == name) {
        Some((_, flag)) => (*flag).to_owned(),
        None => name,
    }
}

/// The remedy, if this is a value that llama.cpp takes for one of preheat's own flags, but preheat does not.
fn unsupported_value(name: &str, value: &str) -> Option<String> {
    match name {
        "--device" => super::gpu_flags::devices(value).err(),
        "--cache-type-k" | "--cache-type-v" if CacheType::from_name(value).is_none() => {
            Some("use f16 or q8_0".into())
        }
        _ => None,
    }
}

/// The arity of a flag, if `command` has it. Its value must be passed on untranslated, even if it looks like a flag.
fn own_flag_arity(command: &Command, name: &str) -> Option<Arity> {
    let is_named = |flag: &&clap::Arg| match name.strip_prefix("--") {
        Some(long) => {
            flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long))
        }
        None => flag.get_short().is_some_and(|short| name == format!("-{short}")),
    };
    command.get_arguments().find(is_named).map(|flag| match flag.get_num_args() {
        _ if !flag.get_action().takes_values() => Arity::None,
        Some(range) if range.min_values() == 0 => Arity::Optional,
        _ => Arity::One,
    })
}

fn unsupported_flag(name: &str) -> Option<(Arity, Handling)> {
    let matches = |pattern: &str| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => pattern == name,
    };
    let &(_, arity, handling) = UNSUPPORTED.iter().find(|(names, ..)| names.split(' ').any(matches))?;
    Some((arity, handling))
}

/// Whether `name` looks like one of llama.cpp's multi-letter flags, such as `-top`, given to a subcommand.
fn is_single_dash_word(command: &Command, name: &str) -> bool {
    !command.has_subcommands() && name.len() > 2 && name[1..].bytes().all(|byte| byte.is_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn translated(line: &str) -> (String, Translated) {
        let out = translate(&super::super::Arguments::command(), line.split(' ').map(OsString::from));
        (out.arguments.join(" ".as_ref()).into_string().unwrap(), out)
    }

    #[test]
    fn the_flags_are_consistent() {
        super::super::Arguments::command().debug_assert();
    }

    #[test]
    fn names_are_translated_and_values_are_not() {
        let (line, out) =
            translated("preheat run -hf a/b -ub=7 --presence_penalty 0 -p -ngl --top_k=-1 -n -1 -fit -t2");
        assert_eq!(
            line,
            "preheat run --hf-repo a/b --ubatch-size=7 --presence-penalty 0 -p -ngl --top-k=-1 -n -1 --fit -t2"
        );
        assert_eq!(out.refusal(), None);
        assert_eq!(out.notices().count(), 0);
    }

    #[test]
    fn harmless_flags_are_dropped_with_a_notice() {
        let (line, out) = translated(
            "preheat run -np 1 -fa -m x -fa on --jinja --mirostat 0 -md small.gguf --spec-draft-poll 1",
        );
        assert_eq!(line, "preheat run -m x");
        assert!(out.notices().any(|notice| notice.contains("-np, -fa, -fa, --jinja")));
        assert_eq!(out.refusal(), None);
    }

    #[test]
    fn all_refusals_come_in_one_message() {
        let message = translated("preheat run -ctk q4_0 --device vulkan0 -top").1.refusal().unwrap();
        assert!(
            ["-ctk q4_0 (", "--device vulkan0 (", "-top ("].iter().all(|flag| message.contains(flag)),
            "{message}"
        );
    }
}
