//! Embedding and reranking, against what `scripts/record_embeddings.py` recorded from llama.cpp and Hugging Face.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Server;
use crate::gpu::or_skip;
use crate::support::cards::SCHEDULES;
use crate::support::model::{Model, project_path};
use crate::support::sandbox::{Sandbox, words};
use crate::support::system::Signal;

mod routes;

const MODELS: [&str; 6] =
    ["bert", "bert-reranker", "xlm-roberta-mixed", "nomic-bert", "nomic-bert-moe", "qwen3"];
/// It is a share of the outputs' root mean square. ggml's GELU is a table of f16 values, and keys and values are f16 on
/// a card and in a KV cache.
const TOLERANCE: f32 = 0.01;
/// Quantized weights are multiplied with 8-bit activations, and the reference is free of that rounding.
const QUANTIZED_TOLERANCE: f32 = 0.08;

#[derive(Deserialize)]
struct Recording {
    #[serde(skip)]
    name: &'static str,
    /// The first is the model's own.
    poolings: Vec<String>,
    inputs: Vec<Vec<u32>>,
    /// Hugging Face's ids for some texts, and for a pair.
    texts: BTreeMap<String, Vec<u32>>,
    pair: (String, String, Vec<u32>),
}

fn file_of(name: &str, file: &str) -> PathBuf {
    project_path("tests/data/embeddings").join(name).join(file)
}

fn model(name: &str) -> Model {
    Model::seeded(&file_of(name, "header.gguf"))
}

fn serve(name: &str, flags: &str) -> (Server, Sandbox) {
    let sandbox = Sandbox::new(&model(name));
    (Server::start(&sandbox, flags), sandbox)
}

/// The bits of all numbers in nested lists, in order.
fn bits_of(lists: &Value) -> Vec<u32> {
    match lists {
        Value::Array(items) => items.iter().flat_map(bits_of).collect(),
        number => vec![(number.as_f64().unwrap() as f32).to_bits()],
    }
}

/// Compares floats that are given as their bits. A NaN fails.
#[track_caller]
fn assert_close(found: &[u32], expected: &[u32], tolerance: f32, case: &str) {
    assert!(!found.is_empty() && found.len() == expected.len(), "{case}: {} values", found.len());
    let errors = found.iter().zip(expected).map(|(&a, &b)| (f32::from_bits(a) - f32::from_bits(b)).abs());
    let worst = errors.max_by(f32::total_cmp).unwrap();
    assert!(worst <= tolerance, "{case}: a value is off by {worst}, and the tolerance is {tolerance}");
}

/// What llama-server's route gives for these inputs, not normalized, one after another.
fn outputs(server: &Server, inputs: impl serde::Serialize) -> Vec<u32> {
    let answer = server.post("/embeddings", &json!({ "input": inputs, "embd_normalize": -1 })).json();
    answer.as_array().unwrap().iter().flat_map(|item| bits_of(&item["embedding"])).collect()
}

impl Recording {
    fn of(name: &'static str) -> Self {
        Self { name, ..serde_json::from_slice(&fs::read(file_of(name, "reference.json")).unwrap()).unwrap() }
    }

    /// Checks all inputs in one request, and the first ones each in a short pass of its own. Returns the former.
    #[track_caller]
    fn check(&self, server: &Server, pooling: &str, case: &str) -> Vec<u32> {
        let expected = words(&fs::read(file_of(self.name, &format!("{pooling}.f32"))).unwrap());
        let squares: f32 = expected.iter().map(|&bits| f32::from_bits(bits).powi(2)).sum();
        let share =
            if self.name.ends_with("mixed") && pooling == "mean" { QUANTIZED_TOLERANCE } else { TOLERANCE };
        let tolerance = share * (squares / expected.len() as f32).sqrt();
        let case = format!("{} with {pooling} and {case}", self.name);
        let together = outputs(server, if pooling == "none" { &self.inputs[..2] } else { &self.inputs });
        assert_close(&together, &expected, tolerance, &case);
        let alone: Vec<_> = self.inputs[..2].iter().flat_map(|input| outputs(server, input)).collect();
        assert_close(&alone, &expected[..alone.len()], tolerance, &case);
        together
    }

    #[track_caller]
    fn check_own_pooling(&self, sandbox: &Sandbox, flags: &str) -> Vec<u32> {
        self.check(&Server::start(sandbox, flags), &self.poolings[0], flags)
    }
}

#[test]
fn each_architecture_and_pooling_gives_llama_cpps_outputs() {
    for recording in MODELS.map(Recording::of) {
        recording.check_own_pooling(&Sandbox::new(&model(recording.name)), "");
        // A score sums a whole hidden state, and with it all the rounding of 8-bit activations.
        let sandbox = Sandbox::new(&model(recording.name).dequantized());
        for pooling in &recording.poolings[1..] {
            // A causal model takes several passes for an input that is longer than a batch. An encoder never does.
            let flags = format!("--pooling {pooling} -ub 24");
            recording.check(&Server::start(&sandbox, &flags), pooling, &flags);
        }
    }
}

#[test]
fn texts_and_pairs_get_hugging_faces_ids() {
    for recording in ["bert", "bert-reranker", "xlm-roberta-mixed"].map(Recording::of) {
        let mut model = model(recording.name);
        // Older files do not say whether they are cased.
        model.metadata.remove("tokenizer.ggml.normalizer.lowercase");
        let ranks = recording.poolings.iter().any(|pooling| pooling == "rank");
        let sandbox = Sandbox::new(&model);
        let server = Server::start(&sandbox, if ranks { "--rerank" } else { "" });
        assert!(recording.texts.len() > 10);
        for (text, ids) in &recording.texts {
            let found = server.post("/tokenize", &json!({ "content": text, "add_special": true })).json();
            assert_eq!(found["tokens"], json!(ids), "{} on {text:?}", recording.name);
            assert_eq!(outputs(&server, text), outputs(&server, ids), "{} on {text:?}", recording.name);
        }
        if ranks {
            let (query, document, ids) = &recording.pair;
            let answer = server.post("/rerank", &json!({ "query": query, "documents": [document] })).json();
            assert_eq!(answer["usage"]["prompt_tokens"], ids.len());
            // As bare ids, a pair's second text has the first one's token type. XLM-RoBERTa has only that one.
            let is_same = bits_of(&answer["results"][0]["relevance_score"]) == outputs(&server, ids);
            assert_eq!(is_same, recording.name.starts_with("xlm"));
        }
    }
}

#[test]
fn a_pairs_second_text_and_only_that_has_the_second_token_type() {
    let (query, document, ids) = Recording::of("bert-reranker").pair;
    let second_start = ids.iter().position(|&id| id == *ids.last().unwrap()).unwrap() + 1;
    let mut model = model("bert-reranker");
    let answer = Server::start(&Sandbox::new(&model), "")
        .post("/rerank", &json!({ "query": query, "texts": [document] }));

    // The same sums come about if the difference between the types is moved into those positions' rows.
    let floats = |bytes: &[u8]| -> Vec<f32> { words(bytes).into_iter().map(f32::from_bits).collect() };
    let types = floats(&model.tensor("token_types.weight").1);
    let (first_type, second_type) = types.split_at(types.len() / 2);
    let table = &mut model.tensor("position_embd.weight").1;
    let mut positions = floats(table);
    for (index, value) in positions.iter_mut().enumerate().skip(second_start * first_type.len()) {
        *value += second_type[index % first_type.len()] - first_type[index % first_type.len()];
    }
    *table = positions.into_iter().flat_map(f32::to_le_bytes).collect();
    let expected = outputs(&Server::start(&Sandbox::new(&model), ""), &ids);
    assert_close(&bits_of(&answer.json()[0]["score"]), &expected, 1e-4, "a pair");
}

#[test]
fn threads_tiers_and_paging_change_no_bit() {
    let recording = Recording::of("nomic-bert-moe");
    let model = model(recording.name);
    let sandbox = Sandbox::new(&model);
    let expected = recording.check_own_pooling(&sandbox, "");
    let paged = format!("--expert-ram {} -ub 512", model.expert_bytes() / 4);
    for flags in ["-t 2 --no-mmap", &paged, &format!("{paged} --load-mode mmap --no-warmup")] {
        assert!(recording.check_own_pooling(&sandbox, flags) == expected, "{flags}");
    }
}

#[test]
fn they_are_planned_inspected_and_warmed() {
    let model = model("nomic-bert-moe");
    let sandbox = Sandbox::new(&model);
    let warmed = sandbox.on_model("warmup --json").json();
    assert_eq!([&warmed["experts_total"], &warmed["experts_run"]], [16, 16]);
    assert!(sandbox.on_model("inspect").succeeds().stdout.contains("nomic-bert-moe"));
    let plan = sandbox.on_model("plan --json -c 1000 -ub 8").json();
    assert_eq!([&plan["context"], &plan["batch"]], [1000, 1000]);

    // BERT has no position beyond its table.
    let plan = Sandbox::new(&self::model("bert")).on_model("plan --json -c 1000").json();
    assert_eq!([&plan["context"], &plan["batch"]], [256, 512]);
}

#[test]
fn fake_cards_give_the_same_outputs() {
    crate::only_if_thorough!();
    for (recording, schedule) in MODELS.map(Recording::of).into_iter().zip(SCHEDULES.iter().cycle()) {
        let model = model(recording.name);
        let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M,64M"));
        let mut caps = vec![1 << 30];
        if model.expert_bytes() > 0 {
            caps.extend([0, model.expert_bytes() / 6]);
        }
        for cap in caps {
            let server =
                Server::start(&sandbox, &format!("{schedule} --expert-vram {cap} --upload-tokens 20"));
            recording.check(&server, &recording.poolings[0], schedule);
            server.process.signal(Signal::Terminate);
            assert!(server.process.finish().0.success());
            let launches = sandbox.report().launches_of(&["attend"]);
            assert!(launches.iter().all(|&count| count > 10), "{}: {launches:?}", recording.name);
        }
    }
}

#[test]
fn lavapipe_gives_the_same_outputs() {
    let some_in_vram =
        format!("--expert-vram {} --upload-tokens 20", model("nomic-bert-moe").expert_bytes() / 2);
    // Without a cap, lavapipe reads the experts where they lie in the host's memory.
    for (name, flags) in
        [("bert", ""), ("xlm-roberta-mixed", ""), ("nomic-bert-moe", ""), ("nomic-bert-moe", &some_in_vram)]
    {
        let recording = Recording::of(name);
        let sandbox = or_skip!(Sandbox::new(&model(name)).with_lavapipe(1));
        let server = Server::start(&sandbox, flags);
        recording.check(&server, &recording.poolings[0], "lavapipe");
        let plan = &server.get("/props").json()["plan"];
        assert_eq!(plan["gpus"][0]["layers"][1], 1, "{plan}");
    }
}
