//! A model's file that is rewritten, replaced or renamed while it is served.

use std::fs::{self, File};
use std::io::Write;

use super::{COMPLETIONS, Server, completion};
use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::needs::Need;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::system::{self, Signal, lacks_linux};

/// Changes one weight, and leaves the file's size and its time of modification as they were.
fn change_a_weight(sandbox: &Sandbox) {
    let file = File::options().write(true).open(sandbox.model()).unwrap();
    let before = file.metadata().unwrap();
    system::at(&file, before.len() - 64).write_all(b"new!").unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

/// Does what `cp` does, with a file of the same size.
fn copy_over(sandbox: &Sandbox) {
    fs::write(sandbox.model(), sandbox.read("model.gguf")).unwrap();
}

#[test]
fn a_change_in_place_is_noticed_in_every_load_mode_and_asleep() {
    crate::only_if_thorough!();
    if lacks_linux() {
        return;
    }
    let model = Model::small();
    let paged = format!("--expert-ram {}", model.expert_bytes() / 2);
    for flags in ["--load-mode mmap", "--no-mmap", &paged, "--sleep-idle-seconds 0.05"] {
        for change in [change_a_weight, copy_over] {
            let sandbox = Sandbox::new(&model);
            let mut server = Server::start(&sandbox, &format!("-c 256 {flags}"));
            if flags.contains("sleep") {
                wait_until("it sleeps", || server.get("/health").json()["state"] == "sleeping");
            }
            change(&sandbox);
            server.get("/health").refusal(503, &["model.gguf changed"]);
            server.post(COMPLETIONS, &completion(&[9], 4)).refusal(503, &["model.gguf changed"]);
            server.process.wait_for("warning: model.gguf");
            server.process.signal(Signal::Terminate);
            let (status, said) = server.process.finish();
            assert_eq!(status.code(), Some(1), "{flags}: {said}");
            assert_mentions(&said, &["error: model.gguf"]);
        }
    }
}

#[test]
fn an_answer_under_way_ends_with_the_cause_and_the_server_exits_by_itself() {
    crate::only_if_thorough!();
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 200000 --no-mmap");
    let mut running = server.begin(COMPLETIONS, &completion(&[9], -1));
    server.wait_for_metric("requests_running", 1);
    change_a_weight(&sandbox);
    assert_eq!(running.status(), 500);
    running.read_until("model.gguf changed");
    server.get("/health").refusal(503, &["model.gguf changed"]);
    let (status, said) = server.process.finish();
    assert!(status.code() == Some(1) && said.contains("error: model.gguf changed"), "{said}");
}

#[test]
fn a_file_that_is_linked_renamed_replaced_or_deleted_is_still_served() {
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    let server = Server::start(&sandbox, &format!("-c 256 --expert-ram {}", model.expert_bytes() / 2));
    let text = || server.post(COMPLETIONS, &completion(&[9], 20)).json()["choices"][0]["text"].clone();
    let before = text();
    system::set_mode(&sandbox.model(), 0o444);
    fs::hard_link(sandbox.model(), sandbox.path("link")).unwrap();
    sandbox.write("new", "another file");
    if system::is_wine() {
        // Wine 8 cannot rename a file over an open one, as Windows 10 can.
        Need::NoWine.skip();
        fs::rename(sandbox.model(), sandbox.path("old")).unwrap();
    }
    fs::rename(sandbox.path("new"), sandbox.model()).unwrap();
    fs::remove_file(sandbox.path("link")).unwrap();
    assert!(before.is_string() && text() == before);
    assert_eq!(server.get("/health").status, 200);
}

#[test]
#[cfg(windows)]
fn windows_refuses_a_change_in_place_in_every_load_mode() {
    let sandbox = Sandbox::new(&Model::small());
    for flags in ["--load-mode mmap", "--no-mmap", "--expert-ram 200K"] {
        let server = Server::start(&sandbox, &format!("-c 256 {flags}"));
        assert!(File::options().write(true).open(sandbox.model()).is_err(), "{flags}");
        assert_eq!(server.post(COMPLETIONS, &completion(&[9], 4)).status, 200);
    }
    copy_over(&sandbox);
}
