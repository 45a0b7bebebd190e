//! A mapped model keeps to the plan, wherever it lies and however it is split.

use std::path::Path;

use super::{large_model, line_bytes, plan, ram_flag};
use crate::support::hollow::write_hollow;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::needs::Need;
use crate::support::sandbox::Sandbox;
use crate::support::system::{IS_LINUX, Memory, Resource};
use crate::support::{MIB, assert_mentions, number, ram_beside_program};

const CHAT: &str = "run -p hello -i -n 200 --ignore-eos -s 1";

fn on_tmpfs(model: &Model) -> Option<Sandbox> {
    let folder = Path::new("/dev/shm");
    if !IS_LINUX || tempfile::tempfile_in(folder).is_err() {
        Need::Tmpfs.skip();
        return None;
    }
    Some(Sandbox::under(folder, model))
}

#[test]
fn a_cached_model_above_the_cap_stays_within_it() {
    const RAM: u64 = ram_beside_program(32);
    // 144 MiB of experts.
    let sandbox = Sandbox::new(&Model::with_large_experts(256));
    for (command, sign) in
        [("warmup --hold", "holding"), ("warmup --hold --verify", "holding"), (CHAT, "decode")]
    {
        // Reading the file in order caches it, in large folios where the file system has them.
        sandbox.read("model.gguf");
        let mut running = sandbox.on_model(&format!("{command} --load-mode mmap --ram {RAM}")).start();
        running.wait_for(sign);
        let peak_bytes = running.memory_bytes(Memory::Peak) + running.memory_bytes(Memory::PageTables);
        assert!(peak_bytes <= RAM, "{command}: {peak_bytes}");
    }
}

#[test]
fn no_page_of_an_evicted_expert_stays_mapped() {
    // On tmpfs, the kernel counts the model's pages apart from the program's.
    let Some(sandbox) = on_tmpfs(&large_model()) else { return };
    let flags = "--load-mode mmap --expert-ram 3M -c 512";
    let host = plan(&sandbox, flags)["host"].take();
    let planned_bytes: u64 =
        ["dense weights", "experts", "padding"].iter().map(|name| line_bytes(&host, name)).sum();
    assert!(planned_bytes < 4 * MIB, "{host}");
    for (command, sign) in [("warmup --hold --verify", "holding"), (CHAT, "decode")] {
        let mut running = sandbox.on_model(&format!("{command} {flags}")).start();
        running.wait_for(sign);
        let mapped_bytes = running.memory_bytes(Memory::Shared);
        assert!((2 * MIB..=planned_bytes).contains(&mapped_bytes), "{command}: {mapped_bytes} in {host}");
    }
}

#[test]
fn a_model_on_tmpfs_is_counted_once_and_never_copied() {
    let Some(sandbox) = on_tmpfs(&large_model()) else { return };
    // The 36 MiB of experts are in RAM already, and the kernel has taken them off what is available.
    let available_bytes = ram_beside_program(12);
    Machine::new(&sandbox, 2).available(available_bytes);
    let host = |flags: &str| plan(&sandbox, &format!("{MADE_UP} -c 512 {flags}"))["host"].take();
    let whole = host("");
    assert_eq!((whole["experts"].as_u64(), whole["tier"].as_str()), (Some(192), Some("page cache")));
    let output = sandbox.generate(&format!("{MADE_UP} {}", ram_flag(46))).succeeds();
    assert_mentions(&output.stderr, &["192 of 192 experts run", "page cache"]);
    assert!(!output.stderr.contains("warning"), "{}", output.stderr);

    // A cap is still on all that is resident, and a copy still has to fit in what is available.
    let capped = host(&ram_flag(10));
    assert!(
        capped["tier"] == "page cache" && number(&capped["total_bytes"]) <= ram_beside_program(10) as f64,
        "{capped}"
    );
    assert!(number(&host("--no-mmap")["total_bytes"]) <= available_bytes as f64);
    // Nothing but the weights can use the file's pages.
    Machine::new(&sandbox, 2).available(16 * MIB);
    sandbox.generate(MADE_UP).fails(&["does not fit"]);
}

#[test]
fn many_shards_add_no_padding() {
    let sandbox = Sandbox::new(&Model::small());
    let (file, _) = write_hollow(&sandbox, "qwen3.6-35b-a3b", 733);
    let padding_bytes = line_bytes(&plan(&sandbox, &format!("-m {file} --ram 64G"))["host"], "padding");
    // Each shard has a header and the rest of its last page.
    assert!((1..733 * 2 * 4096).contains(&padding_bytes), "{padding_bytes}");
}

#[test]
fn a_model_of_734_shards_gives_the_same_answer_even_with_1024_open_files() {
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    let first = model.write_shards(sandbox.folder(), 734).remove(0);
    let expected = sandbox.generate("").json()["tokens"].take();
    for flags in ["", "--expert-ram 200K"] {
        let run = sandbox.generate(&format!("-m {first} {} {flags}", ram_flag(24)));
        let output = if IS_LINUX { run.limit(Resource::OpenFiles, 1024) } else { run }.succeeds();
        assert_eq!(output.json()["tokens"], expected, "{flags}");
        assert!(!output.stderr.contains("open files"), "{}", output.stderr);
    }
}
