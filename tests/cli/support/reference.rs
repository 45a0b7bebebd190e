//! Models with the logits that llama.cpp gives for them. A test names its flags and variables, and no more.

use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::model::{Model, recorded_folder};
use super::sandbox::{Sandbox, npy_parts, words};
use super::skip;

/// The fixtures, with their tolerances. After a space each, a name may have the suffixes of its tokens and logits.
const FIXTURES: &[(&str, f32)] = &[
    ("deepseek2-lite", 0.05),
    ("deepseek2-v3", 0.05),
    ("deepseek32", 0.05),
    ("deepseek4", 0.4),
    ("deepseek4 -long -long", 0.4),
    ("gemma4", 0.05),
    ("gemma4-moe", 0.05),
    ("glm-dsa", 0.05),
    ("glm4moe", 0.05),
    ("glm5-next", 0.05),
    ("kimi-linear", 0.05),
    ("gpt-oss", 0.1),
    ("minimax-m2", 0.05),
    ("mistral3", 0.05),
    ("mistral4", 0.05),
    ("mistral4-separate", 0.05),
    ("qwen35", 0.05),
    ("qwen35moe", 0.05),
    ("qwen35moe-mtp", 0.05),
    ("granitemoe", 0.05),
    ("llama", 0.05),
    ("llama-moe", 0.05),
    ("qwen3moe", 0.05),
    ("qwen3moe-mixed", 0.25),
    ("qwen4exp", 0.05),
    ("qwen4exp-sparse  -transformers", 0.05),
];

#[derive(Deserialize)]
struct Note {
    tolerance: f32,
    /// Of the tokens whose logits were kept.
    positions: Vec<usize>,
    tokens: Vec<u32>,
}

pub struct Reference {
    pub name: String,
    pub model: Model,
    note: Note,
    logits: Vec<u32>,
}

impl Reference {
    /// Every model that `scripts/record_logits.py` has recorded.
    pub fn recorded() -> Vec<Self> {
        let read = |entry: std::io::Result<fs::DirEntry>| {
            let folder = entry.unwrap().path();
            let name = folder.file_name().unwrap().to_str().unwrap().to_owned();
            let note = serde_json::from_slice(&fs::read(folder.join("reference.json")).unwrap()).unwrap();
            let logits = words(&fs::read(folder.join("logits.f32")).unwrap());
            Self { model: Model::recorded(&name), name, note, logits }
        };
        let references: Vec<_> = fs::read_dir(recorded_folder()).unwrap().map(read).collect();
        assert!(!references.is_empty());
        references
    }

    /// The whole models under `$PREHEAT_FIXTURES`. Without it there are none, and the test says so.
    pub fn fixtures() -> Vec<Self> {
        let Some(root) = std::env::var_os("PREHEAT_FIXTURES").map(PathBuf::from) else {
            skip("PREHEAT_FIXTURES does not name a folder of fixtures");
            return Vec::new();
        };
        let read = |&(title, tolerance): &(&str, f32)| {
            let [name, tokens, logits] = [0, 1, 2].map(|part| title.split(' ').nth(part).unwrap_or_default());
            let file = |file| fs::read(root.join(name).join(file)).unwrap();
            let tokens: Vec<u32> = serde_json::from_slice(&file(format!("tokens{tokens}.json"))).unwrap();
            Self {
                name: format!("the fixture {title}"),
                model: Model::read(&root.join(name).join("model.gguf")),
                note: Note { tolerance, positions: (0..tokens.len()).collect(), tokens },
                logits: words(npy_parts(&file(format!("logits{logits}.npy"))).1),
            }
        };
        FIXTURES.iter().map(read).collect()
    }

    pub fn tolerance(&self) -> f32 {
        self.note.tolerance
    }

    /// A sandbox with the model and its tokens.
    pub fn sandbox(&self) -> Sandbox {
        let sandbox = Sandbox::new(&self.model);
        sandbox.write_tokens(&self.note.tokens);
        sandbox
    }

    /// Checks what the program gives with `flags`, and returns it.
    #[track_caller]
    pub fn check(&self, sandbox: &Sandbox, flags: &str) -> Vec<u32> {
        let (Note { tolerance, positions, tokens }, found) = (&self.note, sandbox.logits(flags));
        let vocabulary = self.logits.len() / positions.len();
        assert_eq!(found.len(), tokens.len() * vocabulary);
        for (position, expected) in positions.iter().zip(self.logits.chunks(vocabulary)) {
            for (&found, &expected) in found[position * vocabulary..].iter().zip(expected) {
                let (found, expected) = (f32::from_bits(found), f32::from_bits(expected));
                assert!(
                    (found - expected).abs() <= *tolerance,
                    "{} with {flags}: a logit at position {position} is {found}, not {expected}",
                    self.name
                );
            }
        }
        found
    }
}
