//! An entry is used by any model that would compute the same values, and by no other.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use serde_json::Value;

use crate::support::model::Model;
use crate::support::number;
use crate::support::process::wait_until;
use crate::support::sandbox::{Sandbox, varied_text};
use crate::support::system;

fn run(sandbox: &Sandbox, flags: &str) -> Value {
    let line = "run --raw -f prompt.txt -n 4 -t 1 --temp 0 --ignore-eos --json --cache-disk 1G";
    sandbox.on_model(&format!("{line} {flags}")).json()
}

fn cached(sandbox: &Sandbox, flags: &str) -> usize {
    number(&run(sandbox, flags)["cached_tokens"]) as usize
}

#[test]
fn each_setting_that_changes_the_values_has_entries_of_its_own() {
    let sandbox = Sandbox::new(&Model::recorded("glm4moe"));
    let text = varied_text(300);
    sandbox.write("prompt.txt", &text);
    let computed = run(&sandbox, "");
    let most = number(&computed["prompt_tokens"]) as usize - super::RECOMPUTED_TOKENS;
    for flags in [
        "-ctk q8_0",
        "-ctv q8_0",
        "-ctk bf16 -ctv q4_0",
        "--override-kv glm4moe.rope.freq_base=float:5000",
        "--override-kv glm4moe.rope.freq_base=float:5001",
        "--override-kv glm4moe.rope.scaling.factor=float:2",
        "--rope-scale 2",
        "--rope-scale 2 --rope-scaling yarn",
        "--override-kv glm4moe.expert_used_count=int:1",
        "--spec-type draft-mtp",
        "--spec-type draft-mtp -ctkd q8_0",
    ] {
        assert_eq!([(); 2].map(|()| cached(&sandbox, flags)), [0, most], "{flags}");
    }
    std::fs::copy(sandbox.model(), sandbox.path("copy.gguf")).unwrap();
    for flags in
        ["-c 400", "--ram 1G -ub 32", "--no-mmap --expert-ram 1M", "--spec-type ngram-mod", "-m copy.gguf"]
    {
        let restored = run(&sandbox, flags);
        assert_eq!(
            (&restored["cached_tokens"], &restored["tokens"]),
            (&most.into(), &computed["tokens"]),
            "{flags}"
        );
    }

    // The second page has the same tokens as before, but not the same prefix.
    sandbox.write("prompt.txt", format!("9{}", &text[1..]));
    assert_eq!(cached(&sandbox, ""), 0);
    sandbox.write("prompt.txt", format!("{}~{}", &text[..200], &text[201..]));
    assert_eq!(cached(&sandbox, ""), 128);
}

#[test]
fn one_changed_weight_is_noticed_though_the_file_keeps_its_size_and_time() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("prompt.txt", varied_text(100));
    // The hash of a file is remembered only once its times have settled.
    wait_until("the hash is remembered", || {
        std::thread::sleep(Duration::from_millis(500));
        run(&sandbox, "");
        sandbox.path("cache/fingerprints").exists()
    });
    assert!(cached(&sandbox, "") > 0);

    let file = File::options().read(true).write(true).open(sandbox.model()).unwrap();
    let metadata = file.metadata().unwrap();
    let offset = metadata.len() / 2 / 32 * 32;
    let flip_lowest_bit = || {
        let mut byte = [0];
        system::at(&file, offset).read_exact(&mut byte).unwrap();
        system::at(&file, offset).write_all(&[byte[0] ^ 1]).unwrap();
        file.set_modified(metadata.modified().unwrap()).unwrap();
    };
    flip_lowest_bit();
    assert_eq!(cached(&sandbox, ""), 0);
    flip_lowest_bit();
    assert!(cached(&sandbox, "") > 0);
}
