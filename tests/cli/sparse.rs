//! Sparse attention, hash routing and n-gram tables, beyond what their references cover.
//!
//! An indexer selects the top-k blocks by their scores. Where two scores are nearly tied, rounding decides which block
//! a token attends to, and the token's logits jump. The tests here either rule such ties out or demonstrate them.

use std::fs::File;

use preheat::unstable::{TensorSpec, TensorType, Value, Writer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::model::Model;
use crate::support::page_cache::PageCache;
use crate::support::reference::Reference;
use crate::support::sandbox::{Sandbox, VOCABULARY, assert_close, differences};
use crate::support::system::Memory;
use crate::support::{MIB, number, ram_beside_program};

struct Case {
    name: &'static str,
    /// Large enough that attention is cut into segments, and small enough that the later tokens must select.
    top_k: u32,
    /// The weights that make each indexer's queries.
    indexer_queries: &'static str,
    /// For sums that are added in another order, after which a few cached values round to another f16.
    tolerance: f32,
    /// For a q8_0 cache against an f16 one. It is about 1.5 times what the rounding was measured to cost.
    q8_0_tolerance: f32,
}

const LATENT_QUERIES: &str = "indexer.attn_q_b.weight";

/// The tolerances differ because attention adds more to the logits of some models than of others.
const CASES: [Case; 6] = [
    Case {
        name: "deepseek41",
        top_k: 136,
        indexer_queries: LATENT_QUERIES,
        tolerance: 0.003,
        q8_0_tolerance: 0.2,
    },
    Case {
        name: "minimax-m3",
        top_k: 34,
        indexer_queries: "indexer.q_proj.weight",
        tolerance: 0.003,
        q8_0_tolerance: 0.2,
    },
    Case {
        name: "deepseek4",
        top_k: 40,
        indexer_queries: LATENT_QUERIES,
        tolerance: 0.003,
        q8_0_tolerance: 0.2,
    },
    Case {
        name: "glm-dsa",
        top_k: 272,
        indexer_queries: LATENT_QUERIES,
        tolerance: 0.002,
        q8_0_tolerance: 0.16,
    },
    Case {
        name: "glm5-next",
        top_k: 272,
        indexer_queries: LATENT_QUERIES,
        tolerance: 0.001,
        q8_0_tolerance: 0.025,
    },
    Case {
        name: "qwen4exp",
        top_k: 272,
        indexer_queries: "indexer.q_proj.weight",
        tolerance: 0.0002,
        q8_0_tolerance: 0.003,
    },
];

/// In a context of this length, a card scores its blocks in several parts, and a sliding window's ring wraps around.
const CONTEXT: u32 = 420;
/// Three batches of this size leave a last one of three tokens, for which attention is cut into segments.
const UNEVEN_BATCHES: &str = "-ub 139";

impl Case {
    /// The model with queries of zeros in every indexer. All scores are then exactly 0, and the earliest blocks win.
    fn with_fixed_selection(&self) -> Model {
        let mut model = Model::recorded(self.name).with_all_experts_used();
        model.metadata.set(&format!("{}.attention.indexer.top_k", self.name), self.top_k);
        if self.name == "deepseek41" {
            // The later tokens then have only a part of their blocks as candidates, and more than one round of them.
            model.set("attention.indexer.candidate_top_k_blocks", 70u32);
        }
        let queries = model.names_ending_in(self.indexer_queries);
        assert!(!queries.is_empty(), "{} has no indexer", self.name);
        for name in queries {
            model.tensor(&name).1.fill(0);
        }
        model
    }

    /// The model in which only the last indexer has its queries, and no later layer attends. A change in a token's
    /// selection then reaches no other token. Also returns the name of those queries.
    fn with_one_indexer(&self) -> (Model, String) {
        let mut model = self.with_fixed_selection();
        let queries = model.names_ending_in(self.indexer_queries).pop().unwrap();
        *model.tensor(&queries) = Model::recorded(self.name).tensor(&queries).clone();
        // The other models have that indexer in their last block.
        if self.name == "deepseek4" {
            model.tensor("blk.2.attn_output_b.weight").1.fill(0);
        }
        (model, queries)
    }
}

fn long_context_sandbox(model: &Model) -> Sandbox {
    let sandbox = Sandbox::new(model);
    let tokens: Vec<_> = (0..CONTEXT).map(|index| (index * 37 + index / 50) % VOCABULARY as u32).collect();
    sandbox.write_tokens(&tokens);
    sandbox
}

/// The logits of the whole context in one batch, on one thread of the CPU.
fn plain_logits(model: &Model) -> Vec<u32> {
    long_context_sandbox(model).logits(&format!("-ub {CONTEXT} -t 1"))
}

#[test]
fn attention_over_selected_blocks_agrees_in_any_batch_with_any_cache_and_on_cards() {
    for case in crate::support::needs::sample(CASES) {
        let name = case.name;
        let model = case.with_fixed_selection();
        let expected = plain_logits(&model);
        let sandbox = long_context_sandbox(&model);
        assert_close(&sandbox.logits("-ub 3"), &expected, case.tolerance, name);

        let q8_0 = format!("{UNEVEN_BATCHES} -ctk q8_0 -ctv q8_0");
        let rounded = sandbox.logits(&q8_0);
        assert!(rounded != sandbox.logits(UNEVEN_BATCHES), "{name} does not round its cache");
        assert_close(&rounded, &expected, case.q8_0_tolerance, name);

        let Some(sandbox) = sandbox.with_fake_cards("64M,64M") else { continue };
        // Tensor cores round the queries and the weights to f16 too.
        assert_close(&sandbox.logits(UNEVEN_BATCHES), &expected, 4.0 * case.tolerance, name);
        // Only a few values round to another code on a card, which costs far less than all of the rounding.
        assert_close(&sandbox.logits(&q8_0), &rounded, case.q8_0_tolerance / 4.0, name);
    }
}

/// The positions at which `found` is neither the model's logits nor explained by a near-tie.
///
/// An indexer's queries affect nothing but its selection. So if a token's logits become those found once the queries'
/// weights are changed by a few parts in a thousand, then its scores were nearly tied, and the other block was chosen.
fn unexplained_positions(case: &Case, found: &[u32], expected: &[u32]) -> Vec<usize> {
    const LARGEST_CHANGE: f32 = 0.002;
    const MOST_TRIES: usize = 24;
    let mut positions: Vec<_> = (0..CONTEXT as usize).collect();
    let mut keep_far_from = |logits: &[u32]| {
        let differences = differences(found, logits);
        positions.retain(|&position| differences[position] > case.tolerance);
        positions.len()
    };
    let mut left = keep_far_from(expected);
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for _ in 0..MOST_TRIES {
        if left == 0 {
            break;
        }
        let (mut model, queries) = case.with_one_indexer();
        model.scale(&queries, || 1.0 + random.random_range(-LARGEST_CHANGE..LARGEST_CHANGE));
        left = keep_far_from(&plain_logits(&model));
    }
    positions
}

#[test]
fn an_indexer_selects_the_same_blocks_everywhere_except_at_near_ties() {
    for case in crate::support::needs::sample(CASES) {
        let name = case.name;
        let (model, queries) = case.with_one_indexer();
        let expected = plain_logits(&model);

        let mut inverted = model.clone();
        inverted.scale(&queries, || -1.0);
        let changes = differences(&plain_logits(&inverted), &expected);
        let changed_tokens = changes.iter().filter(|&&change| change > case.tolerance).count();
        assert!(
            changed_tokens > 100,
            "a wrong selection in {name} would show at only {changed_tokens} tokens"
        );

        let check = |sandbox: &Sandbox, flags: &str| {
            let positions = unexplained_positions(&case, &sandbox.logits(flags), &expected);
            assert!(positions.is_empty(), "{name} with {flags}: no near-tie explains {positions:?}");
        };
        let sandbox = long_context_sandbox(&model);
        assert!(sandbox.logits(&format!("-ub {CONTEXT} -t 3")) == expected, "{name}");
        check(&sandbox, "-ub 3");
        check(&sandbox, &format!("{UNEVEN_BATCHES} PREHEAT_ISA=scalar"));
        let Some(sandbox) = sandbox.with_fake_cards("64M,64M") else { continue };
        check(&sandbox.without_tensor_cores(), UNEVEN_BATCHES);
    }
}

#[test]
fn a_block_on_another_device_shares_the_selection() {
    // Block 1 uses the selection of block 0. The reference's tokens were drawn to be clear of near-ties.
    let reference = Reference::named("glm-dsa");
    let Some(sandbox) = reference.sandbox().with_fake_cards("64M,64M") else { return };
    for flags in ["-ngl 3", "-ot blk.1.attn=CPU", "-ot blk.0.attn=CUDA0,blk.1.attn=CUDA1"] {
        reference.check(&sandbox, flags);
    }
}

#[test]
fn a_block_on_another_device_mirrors_a_shared_cache() {
    crate::only_if_thorough!();
    // Each placement parts a block from the one whose KV cache, selection or candidates it uses.
    const APART: &str = "-ot blk.[0-1].attn=CUDA0,blk.2.attn=CUDA1,blk.3.attn=CPU,blk.4.attn=CUDA0";
    for reference in ["mistral-large4", "deepseek41"].map(Reference::named) {
        let Some(sandbox) = reference.sandbox().with_fake_cards("64M,64M") else { return };
        let sandbox = sandbox.without_tensor_cores();
        let cache_bytes = |flags: &str| {
            let plan = sandbox.on_model(&format!("plan --json {flags}")).json();
            let devices = plan["gpus"].as_array().unwrap().iter().chain([&plan["host"]]);
            let items = devices.flat_map(|device| device["items"].as_array().unwrap());
            items.filter(|item| item["name"] == "KV cache").map(|item| number(&item["bytes"])).sum::<f64>()
        };
        assert!(cache_bytes(APART) > 1.2 * cache_bytes("-dev none"), "{}", reference.name);
        let paged = format!("-ub 7 --no-mmap --expert-ram {}", reference.model.expert_bytes() / 3);
        for flags in [format!("{APART} -ub 3"), format!("{APART} -cmoe {paged} --long-batch 42")] {
            reference.check(&sandbox, &flags);
        }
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
        ("deepseek41", "attention.compress_ratios", list(&[0, 2, 1, 1, 1])),
        ("deepseek41", "attention.indexer.candidate_source_layer", 1u32.into()),
        ("deepseek41", "attention.indexer.candidate_block_size", 512u32.into()),
        ("deepseek41", "engram.token_map", list(&[0, 1, 2])),
        ("deepseek41", "ple.layer_multipliers", list(&[3, 5, 7])),
        ("minimax-m3", "attention.indexer.block_size", 512u32.into()),
        ("minimax-m3", "attention.indexer.head_count", 4u32.into()),
        ("minimax-m3", "attention.indexer.top_k", 1u32.into()),
        ("mistral-large4", "attention.kv_source_map", list(&[0, 1, 1, 3])),
        ("mistral-large4", "attention.kv_source_map", list(&[0, 3, 2, 3])),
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
    // A token's row of the hash-routing table names an expert that does not exist, or names one twice.
    for wrong in [[0, 1, 8], [0, 1, -1], [2, 5, 2i32]] {
        let mut model = Model::recorded("deepseek4");
        model.tensor("blk.0.ffn_gate_tid2eid.weight").1[7 * 12..][..12]
            .copy_from_slice(bytemuck::cast_slice(&wrong));
        Sandbox::new(&model).generate("").fails(&["tid2eid", "token 7"]);
    }
}

/// Writes the model with an n-gram table of about `bytes`. Each head repeats its rows, of which it has `periods`.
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
    for (_, bytes) in &model.tensors {
        writer.write(bytes).unwrap();
    }
    let mut rest = &small[..];
    for period in periods {
        let rows = rest.split_off(..period as usize * ROW_BYTES as usize).unwrap();
        for _ in 0..repeats {
            writer.write(rows).unwrap();
        }
    }
    writer.finish().unwrap();
}

#[test]
fn an_ngram_table_of_four_times_the_memory_runs_within_it() {
    const RAM: u64 = ram_beside_program(16);
    // A hash modulo a multiple of a head's size finds the same values, so the answer is the small model's.
    let model = Model::recorded("qwen4exp");
    let sandbox = Sandbox::new(&model);
    sandbox.write(
        "prompt.txt",
        (0..400).map(|index| char::from(33 + (index * index / 7 % 90) as u8)).collect::<String>(),
    );
    let chat = format!("run -c 512 -ub 256 -f prompt.txt -i --temp 0 --ignore-eos --json --ram {RAM}");
    let peak_bytes_of_a_chat = || {
        let mut chat =
            sandbox.on_model(&format!("{chat} --chat-template {{{{messages[0].content}}}}")).start();
        chat.wait_for("end of the context");
        chat.memory_bytes(Memory::Peak) + chat.memory_bytes(Memory::PageTables)
    };
    let expected = sandbox.logits("");
    write_large_table(&sandbox, model, 4 * RAM, [61, 67, 71, 73]);
    let cache = PageCache::cold(&sandbox.model());

    let plan = sandbox.on_model(&format!("plan --json -c 512 -ub 256 --ram {RAM}")).json();
    let peak_bytes = peak_bytes_of_a_chat();
    assert!(
        peak_bytes as f64 <= number(&plan["host"]["total_bytes"]) && peak_bytes <= RAM,
        "{peak_bytes} in {plan}"
    );
    assert!(sandbox.logits(&format!("--ram {RAM}")) == expected);
    if let Some(cache) = cache {
        // The kernel's read-ahead for the mapped weights may run on into the table's first quarter. The rows that were
        // read from the rest lie on some 1,500 pages, which would fill 6 MiB if they stayed cached. More weights
        // follow the table, and a mapping may cache a huge page of 2 MiB for them.
        let cached_bytes = cache.resident_bytes_from(RAM);
        assert!(cached_bytes < 3 * MIB, "{cached_bytes}");
    }
}
