//! `warmup` and `status`, checked against what the kernel tells the test itself.

use serde_json::{Value, json};

use crate::support::model::Model;
use crate::support::needs::Need;
use crate::support::page_cache::PageCache;
use crate::support::process::wait_until;
use crate::support::reference::Reference;
use crate::support::sandbox::Sandbox;
use crate::support::system::{self, Call, IS_LINUX, Signal, is_root};
use crate::support::{MIB, assert_mentions, number};

const EXPERTS: usize = 48;

fn sandbox() -> Sandbox {
    Sandbox::new(&Model::with_large_experts(EXPERTS as u32 / 3))
}

fn counts(report: &Value) -> [usize; 3] {
    ["experts_total", "experts_run", "experts_resident"].map(|key| number(&report[key]) as usize)
}

#[track_caller]
fn assert_resident(sandbox: &Sandbox, cache: &PageCache, count: usize) {
    let status = sandbox.on_model("status --json").json();
    assert_eq!(status, json!({ "experts_total": EXPERTS, "experts_resident": count }));
    assert_eq!(cache.resident_experts().len(), count);
}

#[test]
fn a_cold_file_becomes_resident_and_is_not_read_twice() {
    let sandbox = sandbox();
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    sandbox.on_model("plan").succeeds();
    assert_resident(&sandbox, &cache, 0);

    let cold = sandbox.on_model("warmup --json").json();
    assert_eq!(counts(&cold), [EXPERTS; 3]);
    // The file has 9 MiB. khugepaged may read a huge page or two of it, and that does not count for the process.
    assert!(number(&cold["bytes_read"]) >= (5 * MIB) as f64 && number(&cold["seconds"]) > 0.0, "{cold}");
    assert_resident(&sandbox, &cache, EXPERTS);
    assert!(number(&sandbox.on_model("warmup --json").json()["bytes_read"]) < MIB as f64);
    assert_mentions(&sandbox.on_model("warmup").succeeds().stdout, &["48 of 48 experts run", "100.0%"]);
    assert_mentions(&sandbox.on_model("status").succeeds().stdout, &[&"█".repeat(16), "48 of 48"]);

    cache.evict();
    assert_mentions(&sandbox.on_model("status").succeeds().stdout, &[&"·".repeat(16), "0 of 48"]);
}

#[test]
fn every_expert_is_warmed_though_the_router_always_picks_the_same() {
    for Reference { name, mut model, .. } in Reference::recorded() {
        // The experts of a block that only drafts are not the model's.
        let draft =
            model.tensors.iter().find_map(|(spec, _)| Some(spec.name.split_once("nextn.")?.0.to_owned()));
        model.tensors.retain(|(spec, _)| !draft.as_ref().is_some_and(|draft| spec.name.starts_with(draft)));
        let routers = model.tensors.iter_mut().filter(|(spec, _)| spec.name.ends_with("ffn_gate_inp.weight"));
        for (_, bytes) in routers {
            bytes.fill(0);
        }
        let sandbox = Sandbox::new(&model);
        let total = model.expert_count() as usize;
        let cache = PageCache::cold(&sandbox.model());
        assert_eq!(counts(&sandbox.on_model("warmup --json").json()), [total; 3], "{name}");
        assert!(cache.is_none_or(|cache| cache.resident_experts().len() == total), "{name}");
    }
}

#[test]
fn only_what_fits_is_warmed_unless_all_are_to_be_verified() {
    let sandbox = sandbox();
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    for verify in [false, true] {
        cache.evict();
        let output = sandbox
            .on_model(&format!("warmup --json --expert-ram 3M {}", if verify { "--verify" } else { "" }))
            .succeeds();
        let [_, run, resident] = counts(&output.json());
        assert!((12..=16).contains(&resident), "{}", output.stdout);
        assert_eq!(run, if verify { EXPERTS } else { resident });
        assert_resident(&sandbox, &cache, resident);
        assert_mentions(&output.stderr, &["experts fit in --expert-ram"]);
    }
}

#[test]
fn experts_that_were_cached_already_count_as_resident_though_they_do_not_fit() {
    let sandbox = sandbox();
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    sandbox.read("model.gguf");
    let output = sandbox.on_model("warmup --json --expert-ram 3M").succeeds();
    assert_eq!(counts(&output.json()), [EXPERTS, 16, EXPERTS]);
    assert_resident(&sandbox, &cache, EXPERTS);
    assert_mentions(&output.stderr, &["only 16 experts fit", "32 more were in the page cache"]);
}

#[test]
fn the_experts_that_sample_prompts_use_are_warmed_first() {
    let sandbox = sandbox();
    sandbox.write("prompts.txt", "one\n\ntwo\n");
    let output = sandbox.on_model("warmup -f prompts.txt -n 8 --profile heat.json").succeeds();
    assert_mentions(&output.stderr, &["prompt 2 of 2"]);
    let profile: Value = serde_json::from_slice(&sandbox.read("heat.json")).unwrap();
    let uses = serde_json::from_value::<Vec<Vec<u64>>>(profile["uses"].clone()).unwrap().concat();

    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    sandbox.on_model("warmup --expert-ram 3M --profile heat.json").succeeds();
    let resident = cache.resident_experts();
    let coldest_kept = resident.iter().map(|&expert| uses[expert]).min().unwrap();
    let mut left_out = (0..EXPERTS).filter(|expert| !resident.contains(expert));
    assert!(
        coldest_kept > 0 && left_out.all(|expert| uses[expert] <= coldest_kept),
        "{resident:?} of {uses:?}"
    );
    assert_mentions(
        &sandbox.on_model("status --profile heat.json").succeeds().stdout,
        &["cold to hot", "of the uses"],
    );
}

#[test]
fn an_expert_that_gives_nan_is_named() {
    let mut model = Model::small();
    for (name, expert) in [("blk.0.ffn_up_exps.weight", 7), ("blk.2.ffn_down_exps.weight", 5)] {
        let bytes = &mut model.tensor(name).1;
        let start = bytes.len() / 8 * expert;
        bytes[start..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    }
    let sandbox = Sandbox::new(&model);
    for command in ["warmup --verify", "warmup --verify --expert-ram 100K", "run -p hello"] {
        sandbox.on_model(command).fails(&["NaN: expert 7 of layer 0, expert 5 of layer 2", "--no-warmup"]);
    }
}

#[test]
fn hold_warms_again_what_is_evicted() {
    let sandbox = sandbox();
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    let mut holder = sandbox.on_model("warmup --hold").deny(Call::InotifyInit).start();
    holder.wait_for("holding");
    holder.pause();
    cache.evict();
    assert_resident(&sandbox, &cache, 0);
    holder.resume();
    wait_until("the experts are back", || cache.resident_experts().len() == EXPERTS);
    assert_resident(&sandbox, &cache, EXPERTS);
}

#[test]
fn hold_stands_down_for_an_arena() {
    let sandbox = sandbox();
    let mut holder = sandbox.on_model("warmup --hold").start();
    holder.wait_for("holding");
    let mut chat = sandbox.on_model("run --no-mmap").start();
    chat.wait_for("loaded");
    let (status, rest) = holder.finish();
    assert!(status.success() && rest.contains("standing down"), "{status}: {rest}");
    assert_mentions(&sandbox.on_model("status").succeeds().stdout, &["in its own memory"]);
}

#[test]
fn a_signal_ends_the_program_at_once() {
    let sandbox = sandbox();
    for signal in [Signal::Interrupt, Signal::Terminate] {
        for (command, sign) in [("warmup --hold", "holding"), ("bench -r 1000000 --expert-ram 1M", "loaded")]
        {
            let mut running = sandbox.on_model(command).start();
            running.wait_for(sign);
            running.signal(signal);
            let (status, said) = running.finish();
            assert!(system::was_ended_by(status, signal), "{command}: {status}: {said}");
        }
    }
}

#[test]
fn a_user_who_does_not_own_the_file_is_told_the_truth() {
    if !is_root() {
        return Need::Root.skip();
    }
    let sandbox = sandbox();
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    let status = sandbox.on_model("status --json").unprivileged().succeeds();
    assert_eq!(status.json(), json!({ "experts_total": EXPERTS, "experts_resident": null }));
    status.warning("owns the file");
    assert_mentions(&sandbox.on_model("status").unprivileged().succeeds().stdout, &["cannot tell"]);
    assert_resident(&sandbox, &cache, 0);

    let [_, run, resident] = counts(&sandbox.on_model("warmup --json --expert-ram 3M").unprivileged().json());
    assert!(resident == run && (1..EXPERTS).contains(&resident));
    assert_resident(&sandbox, &cache, resident);
    assert_eq!(counts(&sandbox.on_model("warmup --json").unprivileged().json()), [EXPERTS; 3]);
    assert_resident(&sandbox, &cache, EXPERTS);
}

#[test]
fn warmup_verifies_its_own_pages_where_status_cannot_tell() {
    let sandbox = sandbox();
    assert_eq!(counts(&sandbox.on_model("warmup --json").json()), [EXPERTS; 3]);
    let status = sandbox.on_model("status --json").succeeds();
    assert_eq!(status.json()["experts_resident"], if IS_LINUX { json!(EXPERTS) } else { Value::Null });
    assert_eq!(status.stderr.contains("Windows does not tell"), !IS_LINUX, "{}", status.stderr);
}
