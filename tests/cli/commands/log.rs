//! The flags for the log.

use serde_json::Value;

use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

/// A command that logs a warning and two lines of information.
const TALKATIVE: &str = "run --raw -p hello -n 1 -fa on";

#[test]
fn the_verbosity_chooses_the_lines_but_never_hides_a_failure() {
    let sandbox = Sandbox::new(&Model::small());
    for (flags, expected) in [
        ("--log-disable", [false, false, false]),
        ("-lv 1", [false, false, false]),
        ("LLAMA_LOG_VERBOSITY=2", [true, false, false]),
        ("-lv 3", [true, true, false]),
        ("--log-verbosity 4", [true, true, true]),
    ] {
        let log = sandbox.on_model(&format!("{TALKATIVE} {flags}")).succeeds().stderr;
        let parts = ["warning: ignoring -fa", "loaded in", "replies are read"];
        assert_eq!(parts.map(|part| log.contains(part)), expected, "{flags}: {log}");
    }
    sandbox.on_model("run -f absent.txt --log-disable").fails(&["absent.txt"]);
}

#[test]
fn the_file_gets_each_line_without_colours_and_keeps_the_last_runs() {
    let sandbox = Sandbox::new(&Model::small());
    let shown = sandbox.on_model(&format!("{TALKATIVE} --log-file log --log-colors on")).succeeds().stderr;
    assert_mentions(&shown, &["\x1b[33mwarning: "]);
    let failure = sandbox.on_model("run -f absent.txt LLAMA_ARG_LOG_FILE=log").exits_with(1).stderr;
    let expected = shown.replace("\x1b[33m", "").replace("\x1b[0m", "") + &failure;
    assert_eq!(String::from_utf8(sandbox.read("log")).unwrap(), expected);

    let model = sandbox.read("model.gguf");
    sandbox.generate("--log-file model.gguf").fails(&["is a model"]);
    assert!(sandbox.read("model.gguf") == model);
    sandbox.generate("--log-file absent/log").fails(&["absent/log", "--log-file"]);
}

#[test]
fn lines_may_have_the_time_and_the_level_or_be_json() {
    let sandbox = Sandbox::new(&Model::small());
    let log = |flags: &str| sandbox.on_model(&format!("{TALKATIVE} {flags}")).succeeds().stderr;
    let stamped = log("--log-timestamps --log-prefix");
    let (time, rest) = stamped.split_once(' ').unwrap();
    assert!(
        chrono::DateTime::parse_from_rfc3339(time).is_ok() && rest.starts_with("W warning: "),
        "{stamped}"
    );
    assert!(log("LLAMA_ARG_LOG_TIMESTAMPS=1 --no-log-timestamps").starts_with("warning: "));
    let lines: Vec<Value> =
        log("--log-jsonl").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!([&lines[0]["level"], &lines[1]["level"]], ["warn", "info"]);
    assert!(lines[0]["msg"].as_str().unwrap().starts_with("ignoring -fa"));
}
