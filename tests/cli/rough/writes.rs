//! A write that fails, is killed or has a rival leaves the old file or a whole new one, and nothing else.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::OpenOptionsExt;

use super::shell;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::{assert_mentions, skip};

const RUN: &str = "$preheat run -m model.gguf --raw -p hello -n 8 -t 1 --temp 0 --ignore-eos";
const LOGITS: &str = "$preheat logits -m model.gguf -t 1 --no-profile --tokens tokens.json --out";

/// Each command, the file that it writes, and how many blocks of it fit.
fn writers() -> [(String, &'static str, u32); 3] {
    [
        (format!("{RUN} --profile"), "heat.json", 0),
        (format!("{RUN} --no-profile --trace"), "trace.npy", 0),
        (LOGITS.into(), "logits.npy", 8),
    ]
}

fn names(sandbox: &Sandbox) -> BTreeSet<OsString> {
    sandbox.folder().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect()
}

#[test]
fn a_full_disk_is_named_and_the_old_file_stays() {
    let sandbox = Sandbox::new(&Model::small());
    for (command, file, blocks) in writers() {
        shell(&sandbox, &format!("{command} {file}")).with(&[0]);
        let before = (sandbox.read(file), names(&sandbox));
        // A profile is only a hint, so the run succeeds without it.
        let status = i32::from(file != "heat.json");
        let ended =
            shell(&sandbox, &format!("ulimit -f {blocks}; trap '' XFSZ; {command} {file}")).with(&[status]);
        assert_mentions(&ended.stderr, &[&format!("cannot write {file}")]);
        assert!((sandbox.read(file), names(&sandbox)) == before, "{file}");
    }
    for command in [format!("{LOGITS} /dev/full"), format!("{RUN} >/dev/full")] {
        assert_mentions(&shell(&sandbox, &command).with(&[1]).stderr, &["No space left"]);
    }
}

#[test]
fn a_kill_during_a_write_leaves_the_old_file_and_no_other() {
    let sandbox = Sandbox::new(&Model::small());
    if std::fs::File::options().write(true).custom_flags(libc::O_TMPFILE).open(sandbox.folder()).is_err() {
        return skip("this file system has no nameless files");
    }
    for (command, file, blocks) in writers() {
        shell(&sandbox, &format!("{command} {file}")).with(&[0]);
        let before = (sandbox.read(file), names(&sandbox));
        // The write that passes the limit kills the process.
        shell(&sandbox, &format!("ulimit -f {blocks}; {command} {file}")).with(&[128 + libc::SIGXFSZ]);
        assert!((sandbox.read(file), names(&sandbox)) == before, "{file}");
        assert!(!shell(&sandbox, &format!("{command} {file}")).with(&[0]).stderr.contains(file));
    }
}

#[test]
fn runs_at_once_on_one_model_agree_and_leave_a_whole_profile() {
    let sandbox = Sandbox::new(&Model::with_large_experts(8));
    let expected = shell(&sandbox, &format!("{RUN} --no-profile")).with(&[0]).stdout;
    // An arena drops the pages that another process has mapped or is reading.
    let modes = ["", "--no-mmap", "--expert-ram 1M", "--expert-ram 1M --load-mode mmap"];
    std::thread::scope(|scope| {
        for mode in modes {
            let (sandbox, expected) = (&sandbox, &expected);
            scope.spawn(move || {
                for _ in 0..3 {
                    let ended = shell(sandbox, &format!("{RUN} --profile heat.json {mode}")).with(&[0]);
                    assert!(
                        ended.stdout == *expected && !ended.stderr.contains("heat.json"),
                        "{}",
                        ended.stderr
                    );
                }
            });
        }
    });
    let profile: serde_json::Value = serde_json::from_slice(&sandbox.read("heat.json")).unwrap();
    assert!(profile["tokens"].as_u64().unwrap() >= 3 * 8);
}
