//! How a command is given its model and its prompt.

use crate::library::reciting::reciting_model;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, between};

#[test]
fn a_file_or_a_pipe_goes_before_the_prompt() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("both.txt", "notes\n\nhello");
    sandbox.write("notes.txt", "notes\r\n");
    let expected = sandbox.on_model("run --raw -f both.txt -n 24 --temp 0 --ignore-eos --json").json();
    for command in [
        sandbox.generate("-f notes.txt"),
        sandbox.generate("-f -").stdin("notes\n"),
        sandbox.generate(r"-e -p notes\n\nhello"),
    ] {
        let output = command.succeeds();
        assert!(!output.stderr.contains("warning"), "{}", output.stderr);
        for key in ["prompt_tokens", "tokens"] {
            assert_eq!(output.json()[key], expected[key]);
        }
    }
    sandbox.generate("-f -").fails(&["standard input is empty"]);
}

#[test]
fn input_that_is_left_waiting_gets_a_notice_and_is_not_waited_for() {
    let sandbox = Sandbox::new(&Model::small());
    assert_mentions(sandbox.generate("").stdin("notes\n").succeeds().warning("standard input"), &["-f -"]);
    // This one's input stays open and empty until it has answered.
    let mut running = sandbox.generate("").start();
    running.wait_for("prompt_tokens");
    let (status, rest) = running.finish();
    assert!(status.success() && !rest.contains("standard input"), "{rest}");
}

#[test]
fn a_system_prompt_may_come_from_a_file() {
    let sandbox = Sandbox::new(&reciting_model(&[b"a"]));
    sandbox.write("system.txt", "\u{FEFF}Hush\r\n");
    let count =
        |flags| sandbox.on_model(&format!("run -p hello --json {flags}")).json()["prompt_tokens"].clone();
    assert!(count("-sysf system.txt") == count("-sys Hush") && count("-sys Hush") != count(""));
}

#[test]
fn a_bare_path_or_repository_is_the_model() {
    let sandbox = Sandbox::new(&Model::small());
    for command in ["inspect", "status --json", "tokenize -p hello", "run --raw -p hello -n 4 --temp 0"] {
        let bare = sandbox.preheat(&format!("{command} model.gguf")).succeeds();
        assert_eq!(bare.stdout, sandbox.on_model(command).succeeds().stdout, "{command}");
    }

    let commit = "0123456789abcdef0123456789abcdef01234567";
    sandbox.write("hf/hub/models--maker--tiny/refs/main", commit);
    for file in ["tiny-Q8_0.gguf", "other-Q4_0.gguf"] {
        sandbox.write(
            &format!("hf/hub/models--maker--tiny/snapshots/{commit}/{file}"),
            sandbox.read("model.gguf"),
        );
    }
    let inspect = |flags: &str| sandbox.preheat(&format!("inspect --offline HF_HOME=hf {flags}"));
    assert_mentions(&inspect("maker/tiny:Q8_0").succeeds().stdout, &["tiny-Q8_0.gguf"]);
    assert_mentions(
        &inspect("-hf maker/tiny:Q8_0 -hff other-Q4_0.gguf").succeeds().stdout,
        &["other-Q4_0.gguf"],
    );
}

#[test]
fn doctor_names_the_folder_of_a_model_without_one_in_its_path() {
    let sandbox = Sandbox::new(&Model::small());
    let report = sandbox.preheat("doctor model.gguf").succeeds().stdout;
    let folder = sandbox.folder().canonicalize().unwrap();
    assert_mentions(between(&report, "disk speed", "\n"), &[&format!(" in {}", folder.display())]);
}
