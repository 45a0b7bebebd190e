//! A temporary folder in which the program runs, with its model, its cache and nothing of the user's.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::model::Model;
use super::process::Preheat;
use super::system;

/// The number of tokens in the vocabulary of every test model.
pub const VOCABULARY: usize = 320;

/// Commands name its files by relative paths, which work even for a user who cannot reach the folder.
pub struct Sandbox {
    folder: TempDir,
    pub(super) variables: Vec<(String, String)>,
}

impl Sandbox {
    /// A folder with `model` as `model.gguf`. It lies in the build folder, since `/tmp` is often not on a disk.
    pub fn new(model: &Model) -> Self {
        Self::under(&super::bundle().unwrap_or(env!("CARGO_TARGET_TMPDIR").into()), model)
    }

    pub fn under(parent: &Path, model: &Model) -> Self {
        // The machine's own GPUs are hidden, unless a test asks for them, and so are its Ollama's models. Nor
        // does `plan` measure the machine unasked, which would take a second in each sandbox.
        let variables = [
            ("CUDA_VISIBLE_DEVICES", ""),
            ("HIP_VISIBLE_DEVICES", "-1"),
            ("GGML_VK_VISIBLE_DEVICES", ""),
            ("OLLAMA_MODELS", "ollama"),
            ("PREHEAT_NO_ESTIMATE", "1"),
        ]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
        let sandbox = Self { folder: TempDir::new_in(parent).unwrap(), variables };
        model.write(&sandbox.model());
        system::set_mode(sandbox.folder(), 0o755);
        system::set_mode(&sandbox.model(), 0o644);
        sandbox.write_tokens(&varied_tokens(96));
        sandbox
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn model(&self) -> PathBuf {
        self.path("model.gguf")
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Stores `model.gguf` and more layers as Ollama does, under the manifest `HOST/NAMESPACE/MODEL/TAG`.
    pub fn add_to_ollama(&self, manifest: &str, layers: &[(&str, &str)]) {
        let store = |kind: &str, bytes: &[u8]| {
            let hash = format!("{:x}", Sha256::digest(bytes));
            self.write(&format!("ollama/blobs/sha256-{hash}"), bytes);
            let media_type = format!("application/vnd.ollama.image.{kind}");
            json!({ "mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len() })
        };
        let mut stored = vec![store("model", &self.read("model.gguf"))];
        stored.extend(layers.iter().map(|(kind, text)| store(kind, text.as_bytes())));
        let text = json!({ "schemaVersion": 2, "layers": stored }).to_string();
        self.write(&format!("ollama/manifests/{manifest}"), text);
    }

    /// Sets the tokens that [`Sandbox::logits`] feeds.
    pub fn write_tokens(&self, tokens: &[u32]) {
        self.write("tokens.json", serde_json::to_vec(tokens).unwrap());
    }

    /// A command line of words between spaces. One like `NAME=value`, wherever it stands, sets a variable.
    pub fn preheat(&self, line: &str) -> Preheat {
        Preheat::new(self.folder(), &self.variables, &super::cards::in_terms_of_make(line))
    }

    /// A subcommand on `model.gguf`, unless the line gives another `-m`.
    pub fn on_model(&self, line: &str) -> Preheat {
        let (subcommand, rest) = line.split_once(' ').unwrap_or((line, ""));
        self.preheat(&format!("{subcommand} -m model.gguf {rest}"))
    }

    /// `run`, for exactly 24 greedy tokens, as JSON.
    pub fn generate(&self, flags: &str) -> Preheat {
        self.on_model(&format!("run --raw -p hello -n 24 --temp 0 --ignore-eos --json {flags}"))
    }

    /// Every token's logits, as bits so that they compare exactly. It panics if one is not finite.
    pub fn logits(&self, flags: &str) -> Vec<u32> {
        self.on_model(&format!("logits --tokens tokens.json --out logits.npy {flags}")).succeeds();
        let bits = words(npy_parts(&self.read("logits.npy")).1);
        assert!(!bits.is_empty() && bits.iter().all(|&bits| f32::from_bits(bits).is_finite()), "{flags}");
        bits
    }
}

/// `count` tokens that step through the whole vocabulary.
pub fn varied_tokens(count: usize) -> Vec<u32> {
    (0..count).map(|index| (index * 37 % VOCABULARY) as u32).collect()
}

/// A text of `count` tokens, each a digit or a sign that no merge joins to another.
pub fn varied_text(count: usize) -> String {
    "0123456789!#$%&()*+,-./:;=?@[]^_{}~".chars().cycle().take(count).collect()
}

/// The header's text and the data of a `.npy` file.
pub fn npy_parts(file: &[u8]) -> (&str, &[u8]) {
    assert_eq!(&file[..8], b"\x93NUMPY\x01\x00");
    let (header, data) = file[10..].split_at(u16::from_le_bytes([file[8], file[9]]).into());
    (str::from_utf8(header).unwrap(), data)
}

/// Little-endian bytes as 32-bit words.
pub fn words(bytes: &[u8]) -> Vec<u32> {
    let (words, rest) = bytes.as_chunks();
    assert!(rest.is_empty(), "{} bytes are not whole words", bytes.len());
    words.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// For each token, the largest difference between two sets of logits. It panics unless both sets have the same
/// whole tokens and every logit is finite, so no result is NaN.
#[track_caller]
pub fn differences(found: &[u32], expected: &[u32]) -> Vec<f32> {
    assert_eq!(found.len(), expected.len(), "the numbers of logits differ");
    assert!(!found.is_empty() && found.len().is_multiple_of(VOCABULARY), "there are {} logits", found.len());
    let mut largest = vec![0f32; found.len() / VOCABULARY];
    for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let difference = (f32::from_bits(found) - f32::from_bits(expected)).abs();
        let position = index / VOCABULARY;
        assert!(difference.is_finite(), "a logit at position {position} is not finite");
        largest[position] = largest[position].max(difference);
    }
    largest
}

/// Asserts that every logit of every token is within `tolerance` of the expected one.
#[track_caller]
pub fn assert_close(found: &[u32], expected: &[u32], tolerance: f32, case: &str) {
    let differences = differences(found, expected).into_iter().enumerate();
    let far: Vec<_> = differences.filter(|&(_, difference)| difference > tolerance).collect();
    assert!(
        tolerance.is_finite() && far.is_empty(),
        "{case}: these positions are beyond {tolerance}: {far:?}"
    );
}
