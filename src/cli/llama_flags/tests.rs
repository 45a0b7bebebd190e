use std::fmt::Write;

use clap::CommandFactory;

use super::super::Arguments;
use super::rows::SECTIONS;
use super::table::{Arity, Entry, Handling, Neutral, Scope};
use super::*;

/// Translates words between spaces. One like `NAME=value` is a variable.
fn translated(line: &str) -> Translated {
    let (variables, words): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.starts_with("LLAMA_"));
    let variables = variables.iter().map(|word| word.split_once('=').unwrap());
    let variables = variables.map(|(name, value)| (name.into(), value.into()));
    translate(&Arguments::command(), ["preheat"].into_iter().chain(words).map(OsString::from), variables)
}

/// What clap gets after the subcommand, for a line that has no refusal and that clap accepts.
#[track_caller]
fn accepted(line: &str) -> String {
    let out = translated(line);
    assert_eq!(out.refusal(), None, "{line}");
    Arguments::command()
        .try_get_matches_from(&out.arguments)
        .unwrap_or_else(|error| panic!("{line}: {error}"));
    out.arguments[2..].join(" ".as_ref()).into_string().unwrap()
}

/// The start of each part of the refusal, up to its remedy.
fn refused(line: &str) -> Vec<String> {
    translated(line).refused.iter().map(|part| part.split(" (").next().unwrap().into()).collect()
}

fn notices(line: &str) -> String {
    translated(line).notices().collect::<Vec<_>>().join("\n")
}

#[test]
fn the_flags_are_consistent() {
    Arguments::command().debug_assert();
}

#[test]
fn no_two_rows_have_the_same_spelling_or_variable() {
    let mut names: Vec<_> = table::entries().flat_map(|entry| entry.form.names().map(String::from)).collect();
    names.extend(table::flags().flat_map(|entry| entry.flag.variables().map(|(name, _)| name)));
    names.sort();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
}

#[test]
fn each_row_that_works_has_a_flag_with_as_many_values() {
    let root = Arguments::command();
    for entry in table::entries() {
        let names: &[_] = match entry.scope {
            Scope::Run => &["run"],
            Scope::Serve | Scope::All => &["serve"],
            Scope::RunAndServe => &["run", "serve"],
        };
        for name in names.iter().filter(|_| matches!(entry.form.handling, Handling::Own | Handling::As(_))) {
            let subcommand = Subcommand { root: &root, command: root.find_subcommand(name).unwrap() };
            let Action::Pass(flag, fixed) = subcommand.listed_meaning(entry).action else {
                panic!("{name} lacks {}", entry.form.usage)
            };
            let has_value = fixed.is_some() || entry.form.arity() != Arity::Exactly(0);
            assert_eq!(flag.get_action().takes_values(), has_value, "{}", entry.form.usage);
            let may_lack_value = flag.get_num_args().is_some_and(|range| range.min_values() == 0);
            assert!(may_lack_value || entry.form.arity() != Arity::Optional, "{}", entry.form.usage);
        }
    }
}

#[test]
fn each_spelling_takes_its_values_and_leaves_the_next_flag() {
    for entry in table::entries()
        .filter(|entry| !matches!(entry.form.handling, Handling::Query(_)) && entry.flag.id() != "-c")
    {
        let count = if let Arity::Exactly(count) = entry.form.arity() { count } else { 0 };
        for name in entry.form.names() {
            let out = translated(&format!("serve {name}{} -c 77", " 7".repeat(count)));
            assert_eq!(out.arguments.last().unwrap(), "--ctx-size=77", "{name}");
            assert!(
                name == "-m" || name == "--model" || !out.arguments.contains(&"--model=7".into()),
                "{name}"
            );
            let message = out.refusal().into_iter().chain(out.notices()).collect::<String>();
            assert!(!message.contains("unknown") && !message.contains("give it a value"), "{message}");
            if matches!(entry.form.handling, Handling::Ignore(_) | Handling::Refuse(_, Neutral::Never)) {
                assert!(message.contains(name), "{name} passes in silence");
            }
        }
    }
}

#[test]
fn each_variable_acts_as_its_flag() {
    for entry in table::entries() {
        let name = entry.form.names().next().unwrap();
        let variables = entry.flag.variables().filter(|(_, is_positive)| *is_positive == entry.is_positive);
        for (variable, _) in variables.filter(|(variable, _)| variable.starts_with("LLAMA_")) {
            let command = if entry.scope == Scope::Run { "run" } else { "serve" };
            let value = if entry.form.arity() == Arity::Exactly(0) { "" } else { " 1" };
            let by_flag = translated(&format!("{command} {name}{value}"));
            let by_variable = translated(&format!("{command} {variable}=1"));
            assert_eq!(by_flag.arguments, by_variable.arguments, "{variable}");
            assert_eq!(by_flag.refused.len(), by_variable.refused.len(), "{variable}");
            assert!(by_variable.refused.iter().all(|part| part.starts_with(&variable)), "{variable}");
            assert!(command == "run" || by_flag.ignored.len() == by_variable.ignored.len(), "{variable}");
        }
    }
}

#[test]
fn names_are_translated_and_values_are_not() {
    assert_eq!(
        accepted("-v run -hf a/b -ub=7 --presence_penalty 0 -p -ngl --top_k=-1 -n -1 -fit -t2 -rea -1"),
        "--verbose --hf-repo=a/b --ubatch-size=7 --presence-penalty=0 --prompt=-ngl --top-k=-1 --predict=-1 --fit \
         --threads=2 --reasoning=-1"
    );
    assert_eq!(
        accepted("bench -m x -r 3 -o json -p 1"),
        "--model=x --repetitions=3 --output=json --n-prompt=1"
    );
}

#[test]
fn the_last_form_of_a_flag_counts_and_lists_add_up() {
    assert_eq!(
        accepted("serve -m x --no-warmup --warmup --no-jinja --jinja --mirostat 2 --mirostat 0"),
        "--model=x"
    );
    accepted("serve -m x --chat-template chatml --chat-template-file a.jinja");
    assert_eq!(accepted("serve -m x --api-key a --api-key b"), "--model=x --api-key=a --api-key=b");
}

#[test]
fn an_attached_path_need_not_be_unicode() {
    let word = OsString::from(crate::os::path_from_bytes(b"--model=\xFF.gguf".into()));
    let words = ["preheat".into(), "inspect".into(), word];
    assert_eq!(
        translate(&Arguments::command(), words.clone().into_iter(), std::iter::empty()).arguments,
        words
    );
}

#[test]
fn a_neutral_value_is_harmless() {
    let line = "run -m x --mirostat 0 --dynatemp-range 0.00 --adaptive-target -1 --lora= \
                --reasoning-format deepseek --no-context-shift";
    assert_eq!((&*accepted(line), &*notices(line)), ("--model=x", ""));
}

#[test]
fn refused_unknown_and_wrong_flags_come_together() {
    let line = "serve -ctk q3_0 --apikey secret --device metal0 -top --dynatemp-range 0.8 --port many \
                --api-key --no-ui -sys Hush --samplers temperature;infill --top-k all LLAMA_ARG_MMPROJ=eyes.gguf";
    let expected = [
        "--apikey",
        "-top",
        "--api-key",
        "LLAMA_ARG_MMPROJ=eyes.gguf",
        "-ctk q3_0",
        "--device metal0",
        "--dynatemp-range 0.8",
        "--port many",
        "-sys Hush",
        "--samplers temperature;infill",
        "--top-k all",
    ];
    assert_eq!(refused(line), expected);
    let message = translated(line).refusal().unwrap();
    assert!(message.contains("did you mean --api-key") && !message.contains("secret"), "{message}");
}

#[test]
fn help_is_given_whatever_else_the_line_has() {
    let out = translated("serve --lora x --usage");
    assert_eq!((out.refusal(), &out.arguments[1..]), (None, &["serve".into(), "--help".into()][..]));
    assert_eq!(translated("serve --version").arguments, ["preheat", "--version"]);
}

#[test]
fn the_value_of_a_variable_is_read_as_in_llama_cpp() {
    for (variables, expected) in [
        ("LLAMA_ARG_CPU_MOE=enabled", "--cpu-moe "),
        ("LLAMA_ARG_CPU_MOE=0", ""),
        ("LLAMA_ARG_CTX_SIZE=8\r LLAMA_ARG_PORT=\r", "--ctx-size=8 "),
        ("LLAMA_ARG_CACHE_PROMPT=false", "--no-cache-prompt "),
        ("LLAMA_ARG_CACHE_PROMPT=on LLAMA_ARG_NO_CACHE_PROMPT=", "--no-cache-prompt "),
        ("LLAMA_ARG_NO_WEBUI=1", "--no-ui "),
        ("LLAMA_ARG_MMPROJ= LLAMA_ARG_CTX_SIZE=", ""),
    ] {
        assert_eq!(accepted(&format!("serve -m x {variables}")), format!("{expected}--model=x"));
    }
    assert_eq!(
        refused("serve LLAMA_ARG_UI=maybe LLAMA_ARG_PORT=-1"),
        ["LLAMA_ARG_PORT=-1", "LLAMA_ARG_UI=maybe"]
    );
    assert_eq!(refused("serve LLAMA_ARG_API_KEY_FILE="), ["LLAMA_ARG_API_KEY_FILE="]);
    assert!(notices("serve LLAMA_ARG_CTXSIZE=1").contains("LLAMA_ARG_CTXSIZE"));
}

#[test]
fn a_flag_wins_over_its_variable_and_over_those_that_it_excludes() {
    for (line, expected) in [
        ("serve -m x -c 1 LLAMA_ARG_CTX_SIZE=wrong", "--model=x --ctx-size=1"),
        ("serve -m x --api-key a LLAMA_API_KEY=b", "--model=x --api-key=a"),
        ("serve -m x --cache-prompt LLAMA_ARG_NO_CACHE_PROMPT=1", "--model=x"),
        ("serve -m x -lm mmap LLAMA_ARG_NO_MMAP=1", "--model=x --load-mode=mmap"),
        ("serve -m x LLAMA_ARG_HF_REPO=a/b LLAMA_ARG_HF_FILE=c", "--model=x"),
        ("serve -hf a/b LLAMA_ARG_MODEL=x", "--hf-repo=a/b"),
        ("run -m x --raw LLAMA_ARG_REASONING=on LLAMA_ARG_CHAT_TEMPLATE=chatml", "--model=x --raw"),
    ] {
        assert_eq!(accepted(line), expected);
    }
}

#[test]
fn the_servers_variables_leave_the_other_commands_alone() {
    let variables = "LLAMA_ARG_PORT=80 LLAMA_ARG_MMPROJ=p LLAMA_ARG_SSL_KEY_FILE=k LLAMA_ARG_MODELS_DIR=d \
                     LLAMA_ARG_MODELS_PRESET=absent LLAMA_ARG_API_KEY_FILE=k LLAMA_ARG_FLASH_ATTN=on LLAMA_ARG_ALIAS=a";
    for command in ["run", "plan", "warmup", "inspect", "status", "bench", "doctor"] {
        let line = format!("{command} -m x {variables}");
        assert_eq!((&*accepted(&line), &*notices(&line)), ("--model=x", ""));
    }
    assert_eq!(accepted("warmup -m x LLAMA_ARG_N_PREDICT=-1 LLAMA_ARG_LOG_FILE=log"), "--model=x");
    let line = "plan -m x LLAMA_ARG_N_PARALLEL=2 LLAMA_ARG_CACHE_TYPE_K=q3_0";
    assert_eq!(accepted(line), "--parallel=2 --model=x");
    assert!(notices(line).contains("LLAMA_ARG_CACHE_TYPE_K=q3_0"));
    assert_eq!(refused("run LLAMA_ARG_ROPE_SCALE=-4"), ["LLAMA_ARG_ROPE_SCALE=-4"]);
}

#[test]
fn a_bare_word_is_the_model() {
    for (line, expected) in [
        ("inspect a.gguf", "--model=a.gguf"),
        ("run -fa absent/a.GGUF", "--model=absent/a.GGUF"),
        ("serve user/repo:Q4_0", "--hf-repo=user/repo:Q4_0"),
        ("doctor user/repo", "--hf-repo=user/repo"),
        ("status /absent/sha256-00", "--model=/absent/sha256-00"),
        ("replay trace.npy a.gguf", "--model=a.gguf -- trace.npy"),
        ("plan -- -odd.gguf", "--model=-odd.gguf"),
    ] {
        assert_eq!(accepted(line), expected);
    }
    assert_eq!(refused("run hello -m a.gguf"), ["hello"]);
}

fn describe(entry: Entry) -> String {
    let unless = |neutral| match neutral {
        Neutral::Never => String::new(),
        Neutral::Equal(number) => format!(" unless {number}"),
        Neutral::AtMost(number) => format!(" unless {number} or less"),
        Neutral::Below(number) => format!(" unless below {number}"),
        Neutral::Words(words) => format!(" unless {}", words.join(" or ")),
    };
    match entry.form.handling {
        Handling::Own | Handling::Query(_) => "Works".into(),
        Handling::As(other) => format!("Works as `{}`", other.replace('=', " ")),
        Handling::Usual => "The default".into(),
        Handling::Ignore(reason) if reason.starts_with("no effect") => "Ignored".into(),
        Handling::Ignore(reason) => format!("Ignored: {reason}"),
        Handling::Refuse(remedy, neutral) => format!("Refused{}: {remedy}", unless(neutral)),
    }
}

fn tables() -> String {
    let mut text = String::new();
    for section in SECTIONS {
        _ = write!(text, "\n### {}\n\n| Flag | Variable | Here |\n|---|---|---|\n", section.title);
        let is_in_section = |entry: &Entry| section.flags.iter().any(|flag| flag.id() == entry.flag.id());
        for entry in table::entries().filter(is_in_section) {
            let variables =
                entry.flag.variables().filter(|(_, is_positive)| *is_positive == entry.is_positive);
            let variables: Vec<_> = variables.map(|(name, _)| format!("`{name}`")).collect();
            let usage = entry.form.usage.replace('|', "\\|");
            _ = writeln!(text, "| `{usage}` | {} | {} |", variables.join(" "), describe(entry));
        }
    }
    text
}

#[test]
fn the_docs_have_the_table() {
    const MARK: &str = "<!-- The rest is written from src/cli/llama_flags/rows.rs. -->\n";
    let docs = include_str!("../../../docs/flags.md");
    let expected = [docs.split_once(MARK).unwrap().0, MARK, &tables()].concat();
    if std::env::var_os("PREHEAT_UPDATE_DOCS").is_some() {
        return std::fs::write("docs/flags.md", expected).unwrap();
    }
    assert!(docs == expected, "run `PREHEAT_UPDATE_DOCS=1 cargo test --lib the_docs_have_the_table`");
}
