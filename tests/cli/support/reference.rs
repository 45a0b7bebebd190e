//! Models with the logits that llama.cpp gives for them.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use serde::Deserialize;

use super::model::{Model, recorded_folder, recorded_names};
use super::needs::fixtures_folder;
use super::sandbox::{Sandbox, VOCABULARY, assert_close, npy_parts, words};

/// A folder under `$PREHEAT_FIXTURES`, and what to compare its model with.
struct Fixture {
    name: &'static str,
    tokens: &'static str,
    logits: &'static str,
    is_dequantized: bool,
    tolerance: f32,
}

/// A fixture with F32 weights. Its reference has an f32 KV cache, and an f16 one moves llama.cpp's own logits by up to
/// 0.015. The logits of every fixture have a standard deviation of 1.0 to 1.7.
const fn fixture(name: &'static str) -> Fixture {
    Fixture { name, tokens: "tokens.json", logits: "logits.npy", is_dequantized: false, tolerance: 0.02 }
}

const FIXTURES: &[Fixture] = &[
    fixture("deepseek2-lite"),
    fixture("deepseek2-v3"),
    fixture("deepseek32"),
    fixture("glm-dsa"),
    fixture("glm4moe"),
    fixture("glm5-next"),
    fixture("granitemoe"),
    fixture("kimi-linear"),
    fixture("llama"),
    fixture("llama-moe"),
    fixture("minimax-m2"),
    fixture("mistral3"),
    fixture("mistral4"),
    fixture("mistral4-separate"),
    fixture("qwen35"),
    fixture("qwen35moe"),
    fixture("qwen35moe-mtp"),
    fixture("qwen3moe"),
    fixture("qwen4exp"),
    // llama.cpp pads a short tail with part of one more block, which the published model does not.
    Fixture { logits: "logits-transformers.npy", ..fixture("qwen4exp-sparse") },
    // ggml's GELU is a table of f16 values, which adds 0.007.
    Fixture { tolerance: 0.03, ..fixture("gemma4") },
    Fixture { tolerance: 0.03, ..fixture("gemma4-moe") },
    // Quantized weights are multiplied with 8-bit activations, and these references are free of that rounding. It
    // costs 0.033, 0.067 and 0.082, and each tolerance is a little under twice as much.
    Fixture { logits: "logits-f32.npy", tolerance: 0.06, ..fixture("gpt-oss") },
    Fixture { logits: "logits-f32.npy", tolerance: 0.12, ..fixture("deepseek4") },
    Fixture { logits: "logits-f32.npy", tolerance: 0.15, ..fixture("qwen3moe-mixed") },
    // In this longer text, 8-bit activations make a token or two jump by 0.15, in llama.cpp too. F32 weights do not.
    Fixture {
        tokens: "tokens-long.json",
        logits: "logits-long-f32.npy",
        is_dequantized: true,
        ..fixture("deepseek4")
    },
];

/// The tokens of a reference, as `reference.json` holds them. They were drawn so that no router or indexer is nearly
/// tied, and so rounding cannot change a selection.
#[derive(Deserialize)]
struct Recording {
    tokens: Vec<u32>,
    /// The positions for which llama.cpp's logits were kept.
    positions: Vec<usize>,
    tolerance: f32,
}

pub struct Reference {
    pub name: String,
    pub model: Model,
    recording: Recording,
    logits: Vec<u32>,
    /// The program's own logits on the CPU, for the positions at which llama.cpp's were not kept.
    cpu_logits: OnceLock<Vec<u32>>,
}

impl Reference {
    /// A model in `tests/data/models`.
    pub fn named(name: &str) -> Self {
        let read = |file: &str| fs::read(recorded_folder().join(name).join(file)).unwrap();
        Self {
            name: name.into(),
            model: Model::recorded(name),
            recording: serde_json::from_slice(&read("reference.json")).unwrap(),
            logits: words(&read("logits.f32")),
            cpu_logits: OnceLock::new(),
        }
    }

    /// The models of [`recorded_names`].
    pub fn recorded() -> Vec<Self> {
        recorded_names().iter().map(|name| Self::named(name)).collect()
    }

    /// The whole models under `$PREHEAT_FIXTURES`. Without that folder, it reports a skip and returns none.
    pub fn fixtures() -> Vec<Self> {
        let Some(root) = fixtures_folder() else { return Vec::new() };
        FIXTURES.iter().map(|fixture| Self::from_fixture(&root.join(fixture.name), fixture)).collect()
    }

    fn from_fixture(folder: &Path, fixture: &Fixture) -> Self {
        let read = |file: &str| fs::read(folder.join(file)).unwrap();
        let tokens: Vec<u32> = serde_json::from_slice(&read(fixture.tokens)).unwrap();
        let mut name = format!("the fixture {}", fixture.name);
        let mut model = Model::read(&folder.join("model.gguf"));
        if fixture.is_dequantized {
            name += ", dequantized";
            model = model.dequantized();
        }
        Self {
            name,
            model,
            recording: Recording {
                positions: (0..tokens.len()).collect(),
                tokens,
                tolerance: fixture.tolerance,
            },
            logits: words(npy_parts(&read(fixture.logits)).1),
            cpu_logits: OnceLock::new(),
        }
    }

    pub fn tolerance(&self) -> f32 {
        self.recording.tolerance
    }

    /// A sandbox with the model and its tokens.
    pub fn sandbox(&self) -> Sandbox {
        let sandbox = Sandbox::new(&self.model);
        sandbox.write_tokens(&self.recording.tokens);
        sandbox
    }

    /// Checks every logit that the program gives with `flags`, and returns them.
    #[track_caller]
    pub fn check(&self, sandbox: &Sandbox, flags: &str) -> Vec<u32> {
        let found = sandbox.logits(flags);
        assert_close(&found, &self.expected(), self.tolerance(), &format!("{} with {flags}", self.name));
        found
    }

    /// The logits of all tokens: llama.cpp's where they were kept, and the program's own on the CPU elsewhere.
    fn expected(&self) -> Vec<u32> {
        let Recording { tokens, positions, .. } = &self.recording;
        assert!(!positions.is_empty() && self.logits.len() == positions.len() * VOCABULARY, "{}", self.name);
        if positions.len() == tokens.len() {
            return self.logits.clone();
        }
        let mut expected = self.cpu_logits.get_or_init(|| self.sandbox().logits("-t 1")).clone();
        assert_eq!(expected.len(), tokens.len() * VOCABULARY, "{}", self.name);
        for (position, row) in positions.iter().zip(self.logits.chunks(VOCABULARY)) {
            expected[position * VOCABULARY..][..VOCABULARY].copy_from_slice(row);
        }
        expected
    }
}
