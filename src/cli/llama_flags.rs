//! Lets llama.cpp's command lines through: its single-dash names, underscores for hyphens, and flags that
//! preheat lacks. Those are dropped with a notice where that cannot change the result, and refused where it can.

use std::collections::BTreeMap;
use std::ffi::OsString;

use clap::Command;

use crate::settings::CacheType;

/// llama.cpp's name, and ours.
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

#[derive(Clone, Copy)]
enum Value {
    None,
    One,
    /// One, unless a flag or nothing follows.
    Perhaps,
}

#[derive(Clone, Copy)]
enum Verdict {
    /// With the reason.
    Ignore(&'static str),
    /// With the remedy, unless the value is one of these, which ask for what preheat does anyway.
    Refuse(&'static str, &'static [&'static str]),
}

const NO_EFFECT: Verdict = Verdict::Ignore("they have no effect in preheat");
const NO_DRAFTS: Verdict =
    Verdict::Ignore("only run and serve speculate, from the model's MTP head or the context");
const OTHER_SAMPLER: &str = "use --temp, --top-k, --top-p, --min-p and the penalties";

/// Names that are separated by spaces. One that ends in `*` stands for all that begin so.
const FOREIGN: &[(&str, Value, Verdict)] = &[
    (
        "-nkvo --no-kv-offload",
        Value::None,
        Verdict::Ignore("a KV cache stays with its layer; -ngl moves both"),
    ),
    ("-fa --flash-attn --log-colors --color", Value::Perhaps, NO_EFFECT),
    (
        "--parallel -tb --threads-batch -lv --verbosity --log-verbosity --log-file --prio --poll",
        Value::One,
        NO_EFFECT,
    ),
    (
        "--jinja -cnv --conversation -st --single-turn --no-display-prompt --simple-io --no-escape",
        Value::None,
        NO_EFFECT,
    ),
    (
        "--repack --no-repack -nr -kvu --kv-unified --no-context-shift --no-perf --warmup",
        Value::None,
        NO_EFFECT,
    ),
    ("--log-disable --log-timestamps --no-log-timestamps --log-prefix", Value::None, NO_EFFECT),
    (
        "--metrics --slots --no-slots --props -cb --cont-batching -nocb --no-cont-batching --cache-prompt \
         --swa-full --webui --no-webui --no-ui --no-mmproj --prefill-assistant --no-kv-unified",
        Value::None,
        NO_EFFECT,
    ),
    (
        "--threads-http -to --timeout --cache-reuse -sps --slot-prompt-similarity --slot-save-path --keep",
        Value::One,
        NO_EFFECT,
    ),
    (
        "-ctxcp --ctx-checkpoints --swa-checkpoints",
        Value::One,
        Verdict::Ignore("there are as many checkpoints as --cache-ram holds"),
    ),
    (
        "--reasoning-format",
        Value::One,
        Verdict::Refuse("thoughts always go to reasoning_content; drop the flag", &["auto", "deepseek"]),
    ),
    ("--ssl-* --api-prefix --path", Value::One, Verdict::Refuse("put a reverse proxy in front", &[])),
    ("-mm --mmproj", Value::One, Verdict::Refuse("preheat reads only text; drop the flag", &[])),
    (
        "--embedding --embeddings --rerank --reranking",
        Value::None,
        Verdict::Refuse("preheat only generates text; drop the flag", &[]),
    ),
    (
        "--spec-default --spec-draft-cpu-moe --cpu-moe-draft --spec-draft-backend-sampling --no-spec-*",
        Value::None,
        NO_DRAFTS,
    ),
    (
        "--draft --draft-n --draft-max --draft-min --draft-n-min",
        Value::One,
        Verdict::Ignore("they are now --spec-draft-n-max and --spec-draft-n-min"),
    ),
    (
        "--spec-* --draft-* -md --model-draft -hfd -hfrd --hf-repo-draft -devd --device-draft -td --threads-draft -tbd \
         -otd -ncmoed --cache-type-k-draft --cache-type-v-draft --gpu-layers-draft --n-gpu-layers-draft",
        Value::One,
        NO_DRAFTS,
    ),
    (
        "--rope-* --yarn-*",
        Value::One,
        Verdict::Refuse("the model's own rope settings apply; drop the flag", &[]),
    ),
    (
        "--lora --lora-scaled --control-vector",
        Value::One,
        Verdict::Refuse("merge it into the model first", &[]),
    ),
    (
        "--mirostat --dry-multiplier --xtc-probability",
        Value::One,
        Verdict::Refuse(OTHER_SAMPLER, &["0", "0.0"]),
    ),
    ("--typical", Value::One, Verdict::Refuse(OTHER_SAMPLER, &["1", "1.0"])),
    ("--samplers -l --logit-bias", Value::One, Verdict::Refuse(OTHER_SAMPLER, &[])),
    (
        "--grammar --grammar-file -j --json-schema",
        Value::One,
        Verdict::Refuse("ask for the format in the prompt", &[]),
    ),
    ("--override-kv", Value::One, Verdict::Refuse("change the key in a copy of the model", &[])),
    (
        "--models-preset --models-dir --models-max",
        Value::One,
        Verdict::Refuse("choose one model with -m", &[]),
    ),
    ("--context-shift", Value::None, Verdict::Refuse("raise -c instead", &[])),
    (
        "-e --escape",
        Value::None,
        Verdict::Refuse("the prompt is taken as it is; write $'a\\nb' in the shell", &[]),
    ),
];

#[derive(Default)]
pub struct Translated {
    pub arguments: Vec<OsString>,
    /// Flags by the reason.
    ignored: BTreeMap<&'static str, Vec<String>>,
    refused: Vec<String>,
}

impl Translated {
    /// One message for all the refused flags.
    pub fn refusal(&self) -> Option<String> {
        (!self.refused.is_empty())
            .then(|| format!("these flags are not supported: {}", self.refused.join("; ")))
    }

    pub fn notices(&self) -> impl Iterator<Item = String> {
        self.ignored.iter().map(|(reason, flags)| format!("ignoring {}: {reason}", flags.join(", ")))
    }
}

pub fn translate(root: &Command, arguments: impl Iterator<Item = OsString>) -> Translated {
    let (mut out, mut command, mut arguments) = (Translated::default(), root, arguments.peekable());
    // The word after one may be its value.
    let mut has_unknown_flag = false;
    out.arguments.extend(arguments.next());
    while let Some(argument) = arguments.next() {
        let Some(text) = argument.to_str().filter(|text| text.starts_with('-') && *text != "--") else {
            command = command.find_subcommand(&argument).unwrap_or(command);
            let (ends_flags, word) = (argument == "--", argument.to_string_lossy());
            if word.ends_with(".gguf") && own_flag(command, "--model").is_some() && !has_unknown_flag {
                out.refused.push(format!("{word} without a flag (put -m before it)"));
            }
            out.arguments.push(argument);
            out.arguments.extend(arguments.by_ref().take(if ends_flags { usize::MAX } else { 0 }));
            continue;
        };
        let (name, attached) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let typed = name;
        let name = if name.starts_with("--") { name.replace('_', "-") } else { name.to_owned() };
        let name = ALIASES.iter().find(|(theirs, _)| *theirs == name).map_or(&*name, |(_, ours)| ours);
        let mut next_value = |kind| match kind {
            _ if attached.is_some() => None,
            Value::None => None,
            Value::One => arguments.next(),
            Value::Perhaps => arguments.next_if(|next| !next.as_encoded_bytes().starts_with(b"-")),
        };

        match (own_flag(command, name), foreign_flag(name)) {
            (None, Some((kind, verdict))) => {
                let value = next_value(kind).map(|value| value.to_string_lossy().into_owned());
                let value = attached.or(value.as_deref()).unwrap_or_default();
                match verdict {
                    Verdict::Ignore(reason) => out.ignored.entry(reason).or_default().push(typed.into()),
                    Verdict::Refuse(_, harmless) if harmless.contains(&value) => {}
                    Verdict::Refuse(remedy, _) => {
                        out.refused.push(format!("{} ({remedy})", [name, value].join(" ").trim()))
                    }
                }
            }
            // Left alone, `-top` would be read as `-t op`, and the message would not name it.
            (None, None) if is_single_dash_word(command, name) => {
                out.refused.push(format!("{name} (see --help)"))
            }
            (own, _) => {
                has_unknown_flag |= own.is_none();
                let value = next_value(own.unwrap_or(Value::None));
                // Checked here, so that it is in the one message with the other refusals.
                if let Some(text) = attached.or(value.as_ref().and_then(|value| value.to_str())) {
                    out.refused
                        .extend(foreign_value(name, text).map(|remedy| format!("{typed} {text} ({remedy})")));
                }
                out.arguments.push(attached.map_or(name.into(), |value| format!("{name}={value}").into()));
                out.arguments.extend(value);
            }
        }
    }
    out
}

/// The remedy, if llama.cpp takes this value for one of our own flags and we do not.
fn foreign_value(name: &str, value: &str) -> Option<String> {
    match name {
        "--device" => super::gpu_flags::devices(value).err(),
        "--cache-type-k" | "--cache-type-v" if CacheType::from_name(value).is_none() => {
            Some("use f16 or q8_0".into())
        }
        _ => None,
    }
}

/// Whether one of our own flags is followed by a value, which must then be left as it is.
fn own_flag(command: &Command, name: &str) -> Option<Value> {
    let is_named = |flag: &&clap::Arg| match name.strip_prefix("--") {
        Some(long) => {
            flag.get_long() == Some(long) || flag.get_all_aliases().is_some_and(|all| all.contains(&long))
        }
        None => flag.get_short().is_some_and(|short| name == format!("-{short}")),
    };
    command.get_arguments().find(is_named).map(|flag| match flag.get_num_args() {
        _ if !flag.get_action().takes_values() => Value::None,
        Some(range) if range.min_values() == 0 => Value::Perhaps,
        _ => Value::One,
    })
}

fn foreign_flag(name: &str) -> Option<(Value, Verdict)> {
    let matches =
        |pattern: &str| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start));
    FOREIGN
        .iter()
        .find(|(names, ..)| names.split(' ').any(matches))
        .map(|&(_, value, verdict)| (value, verdict))
}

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
        assert!(out.refusal().is_none() && out.notices().count() == 0);
    }

    #[test]
    fn harmless_flags_are_dropped_with_a_notice() {
        let (line, out) = translated(
            "preheat run -np 1 -fa -m x -fa on --jinja --mirostat 0 -md small.gguf --spec-draft-poll 1",
        );
        assert_eq!(line, "preheat run -m x");
        assert!(
            out.notices().any(|notice| notice.contains("-np, -fa, -fa, --jinja")) && out.refusal().is_none()
        );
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
