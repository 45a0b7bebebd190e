//! Sparse attention, hash routing and n-gram tables, beyond what their references cover.

use std::fs::File;

use preheat::unstable::{TensorSpec, TensorType, Value, Writer};

use crate::support::fill::fill;
use crate::support::model::Model;
use crate::support::page_cache::PageCache;
use crate::support::sandbox::{Sandbox, differences};
use crate::support::{MIB, number};

const SPARSE: [&str; 4] = ["deepseek4", "glm-dsa", "glm5-next", "qwen4exp"];

/// A recorded model in which every token takes every expert, so that no rounding can change the routing.
fn unrouted(name: &str, top_k: u32) -> Sandbox {
    let mut model = Model::recorded(name);
    let experts: u32 = model.metadata.require(&format!("{name}.expert_count")).unwrap();
    model.metadata.set(&format!("{name}.expert_used_count"), experts);
    for (spec, bytes) in model.tensors.iter_mut().filter(|(spec, _)| spec.kind == TensorType::I32) {
        spec.shape[0] = experts.into();
        *bytes = fill(spec);
    }
    model.metadata.set(&format!("{name}.attention.indexer.top_k"), top_k);
    Sandbox::new(&model)
}

/// Rounding may change a pick, and so a few tokens by much: the coarser it is, the more.
#[track_caller]
fn assert_mostly_close(found: &[u32], expected: &[u32], tolerance: f32, case: &str) {
    let errors = differences(found, expected);
    let far = errors.iter().filter(|error| error.is_nan() || **error > tolerance).count();
    assert!(far <= errors.len() / if tolerance < 0.05 { 20 } else { 5 }, "{case}: {errors:?}");
}

#[test]
fn long_contexts_agree_in_any_batch_on_any_threads_and_on_cards() {
    for name in SPARSE {
        // Enough lines for segments, more blocks than a card scores at once, and a window that wraps around.
        let sandbox = unrouted(name, if name == "deepseek4" { 40 } else { 272 });
        sandbox.write_tokens(&(0..420).map(|index| (index * 37 + index / 50) % 320).collect::<Vec<_>>());
        let expected = sandbox.logits("-ub 420 -t 1");
        assert!(sandbox.logits("-ub 420 -t 3") == expected, "{name}");
        assert_mostly_close(&sandbox.logits("-ub 3"), &expected, 0.02, name);
        let rounded = sandbox.logits("-ub 139 -ctk q8_0 -ctv q8_0");
        assert!(rounded != sandbox.logits("-ub 139"), "{name}");
        assert_mostly_close(&rounded, &expected, 0.2, name);
        let Some(sandbox) = sandbox.with_fake_cards("64M,64M") else { continue };
        // The last batch is a few tokens, whose context is cut.
        assert_mostly_close(&sandbox.logits("-ub 139"), &expected, 0.02, name);
        assert_mostly_close(&sandbox.logits("-ub 139 -ctk q8_0 -ctv q8_0"), &rounded, 0.05, name);
    }
}

#[test]
fn a_block_on_another_device_shares_the_picks() {
    let sandbox = unrouted("glm-dsa", 24);
    let expected = sandbox.logits("");
    let Some(sandbox) = sandbox.with_fake_cards("64M,64M") else { return };
    for flags in ["-ngl 3", "-ot blk.1.attn=CPU", "-ot blk.0.attn=CUDA0,blk.1.attn=CUDA1"] {
        assert_mostly_close(&sandbox.logits(flags), &expected, 0.02, flags);
    }
}

#[test]
fn what_cannot_be_right_is_refused_by_name() {
    let list = |values: &[u32]| Value::from(values);
    for (name, key, value) in [
        ("deepseek4", "attention.compress_ratios", list(&[0, 8, 128])),
        ("deepseek4", "hyper_connection.count", 9u32.into()),
        ("deepseek4", "attention.output_group_count", 3u32.into()),
        ("deepseek4", "hyper_connection.sinkhorn_iterations", 257u32.into()),
        ("deepseek32", "attention.indexer.key_length", 8u32.into()),
        ("glm5-next", "attention.indexer.kpool", 1u32.into()),
        ("qwen4exp", "attention.indexer.top_k", 3u32.into()),
        ("qwen4exp", "ple.head_vocab_sizes", list(&[61, 67, 71, 186])),
        ("qwen4exp", "ple.layer_multipliers", list(&[3, 5])),
        ("qwen4exp", "ple.ngram_size", 1u32.into()),
    ] {
        let mut model = Model::recorded(name);
        model.metadata.set(&format!("{name}.{key}"), value);
        Sandbox::new(&model).on_model("plan").fails(&[key]);
    }
    for wrong in [[0, 1, 8], [0, 1, -1], [2, 5, 2i32]] {
        let mut model = Model::recorded("deepseek4");
        model.tensor("blk.0.ffn_gate_tid2eid.weight").1[7 * 12..][..12]
            .copy_from_slice(bytemuck::cast_slice(&wrong));
        Sandbox::new(&model).generate("").fails(&["tid2eid", "token 7"]);
    }
}

/// Writes the model with a table of about `bytes`, in which each head repeats its rows.
fn write_large_table(sandbox: &Sandbox, mut model: Model, bytes: u64, periods: [u32; 4]) {
    const TABLE: &str = "per_layer_token_embd.weight";
    const ROW_BYTES: u64 = 64;
    let small = model.tensor(TABLE).1.clone();
    let repeats = (bytes / ROW_BYTES / u64::from(periods.iter().sum::<u32>())) as u32 + 1;
    let sizes = periods.map(|period| period * repeats);
    let offsets = [0, 1, 2, 3].map(|head| sizes[..head].iter().sum::<u32>());
    model.metadata.set("qwen4exp.ple.head_vocab_sizes", &sizes[..]);
    model.metadata.set("qwen4exp.ple.head_offsets", &offsets[..]);
    model.tensors.retain(|(spec, _)| spec.name != TABLE);
    let table = TensorSpec {
        name: TABLE.into(),
        kind: TensorType::F32,
        shape: vec![16, sizes.iter().sum::<u32>().into()],
    };
    let specs: Vec<_> = model.tensors.iter().map(|(spec, _)| spec.clone()).chain([table]).collect();
    let mut writer =
        Writer::new(std::io::BufWriter::new(File::create(sandbox.model()).unwrap()), &model.metadata, &specs)
            .unwrap();
    model.tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
    let mut rest = &small[..];
    for period in periods {
        let rows = rest.split_off(..period as usize * ROW_BYTES as usize).unwrap();
        (0..repeats).for_each(|_| writer.write(rows).unwrap());
    }
    writer.finish().unwrap();
}

#[test]
fn an_ngram_table_of_four_times_the_memory_runs_within_it() {
    const RAM: u64 = 40 * MIB;
    // A hash modulo a multiple of a head's size finds the same values, so the answer is the small model's.
    let model = Model::recorded("qwen4exp");
    let sandbox = Sandbox::new(&model);
    sandbox.write(
        "prompt.txt",
        (0..400).map(|index| char::from(33 + (index * index / 7 % 90) as u8)).collect::<String>(),
    );
    let chat = format!("run -c 512 -ub 256 -f prompt.txt -i --temp 0 --ignore-eos --json --ram {RAM}");
    let answer = || {
        let mut chat =
            sandbox.on_model(&format!("{chat} --chat-template {{{{messages[0].content}}}}")).start();
        chat.wait_for("end of the context");
        chat.memory_bytes("VmHWM") + chat.memory_bytes("VmPTE")
    };
    let expected = sandbox.logits("");
    write_large_table(&sandbox, model, 4 * RAM, [61, 67, 71, 73]);
    let cache = PageCache::cold(&sandbox.model());

    let plan = sandbox.on_model(&format!("plan --json -c 512 -ub 256 --ram {RAM}")).json();
    let peak_bytes = answer();
    assert!(
        peak_bytes as f64 <= number(&plan["host"]["total_bytes"]) && peak_bytes <= RAM,
        "{peak_bytes} in {plan}"
    );
    assert!(sandbox.logits(&format!("--ram {RAM}")) == expected);
    // Its rows were on some 2,000 pages.
    let cached_bytes = cache.map_or(0, |cache| cache.resident_bytes());
    assert!(cached_bytes < 3 * MIB, "{cached_bytes}");
}
