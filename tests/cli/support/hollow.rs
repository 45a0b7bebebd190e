//! Sparse files with the headers of published models. Their weights are holes, so they can be planned but not run.
//!
//! `tests/data/headers/README.md` describes the text from which they are made.

use std::fs::{self, File};

use preheat::unstable::{Metadata, TensorSpec, TensorType, Value, Writer, shard_name};

use super::project_path;
use super::sandbox::Sandbox;

const FOLDER: &str = "tests/data/headers";

pub struct Hollow {
    name: String,
    pub metadata: Metadata,
    pub tensors: Vec<TensorSpec>,
    /// What the log counted, and the count as it was printed.
    pub totals: Vec<(String, String)>,
}

pub fn hollow_names() -> Vec<String> {
    let files = fs::read_dir(project_path(FOLDER)).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> =
        files.filter_map(|file| Some(file.to_str()?.strip_suffix(".txt")?.to_owned())).collect();
    assert!(!names.is_empty(), "there are no headers");
    names.sort();
    names
}

/// Writes a header as sparse shards. Returns the name of the first shard, and the size of the dense weights that
/// loading the model would read.
pub fn write_hollow(sandbox: &Sandbox, name: &str, shards: usize) -> (String, u64) {
    let hollow = Hollow::named(name);
    let is_tied = hollow.tensors.iter().all(|tensor| tensor.name != "output.weight");
    let is_dense = |name: &str| (is_tied || name != "token_embd.weight") && !name.contains("_exps");
    let dense_bytes = hollow.tensors.iter().filter(|tensor| is_dense(&tensor.name)).map(bytes_of).sum();
    (hollow.write(sandbox, shards), dense_bytes)
}

impl Hollow {
    pub fn named(name: &str) -> Self {
        Self::in_folder(FOLDER, name)
    }

    pub fn in_folder(folder: &str, name: &str) -> Self {
        let text = fs::read_to_string(project_path(&format!("{folder}/{name}.txt"))).unwrap();
        let mut hollow = Self {
            name: name.into(),
            metadata: Metadata::default(),
            tensors: Vec::new(),
            totals: Vec::new(),
        };
        let mut section = "";
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if line.starts_with('[') {
                section = line;
                continue;
            }
            let (left, right) = line.split_once(" = ").unwrap_or_else(|| panic!("{name}: {line}"));
            match (section, left.split_once(' ')) {
                ("[logged totals]", None) => hollow.totals.push((left.into(), right.into())),
                ("[logged keys]" | "[inferred keys]", Some((key, kind))) => {
                    assert!(hollow.metadata.set(key, value(kind, right)).is_none(), "{name} repeats {key}");
                }
                ("[inferred tensors]", Some((pattern, kind))) => {
                    let mut kinds = TensorType::supported().chain([TensorType::I32]);
                    let kind = kinds.find(|known| known.to_string().eq_ignore_ascii_case(kind)).unwrap();
                    let shape: Vec<u64> = serde_json::from_str(right).unwrap();
                    let spec = |name| TensorSpec { name, kind, shape: shape.clone() };
                    hollow.tensors.extend(expand(pattern).into_iter().map(spec));
                }
                _ => panic!("{name}: {line} does not belong in {section}"),
            }
        }
        hollow
    }

    /// Returns the name of the first shard.
    pub fn write(&self, sandbox: &Sandbox, shards: usize) -> String {
        let start = |shard: usize| shard * self.tensors.len() / shards;
        for index in 0..shards {
            let tensors = &self.tensors[start(index)..start(index + 1)];
            let mut metadata = if index == 0 { self.metadata.clone() } else { Metadata::default() };
            metadata.set("split.no", index as u16);
            metadata.set("split.count", shards as u16);
            let file = File::create(sandbox.path(&shard_name(&self.name, index + 1, shards))).unwrap();
            Writer::new(&file, &metadata, tensors).unwrap();
            let bytes: u64 = tensors.iter().map(|tensor| bytes_of(tensor).next_multiple_of(32)).sum();
            file.set_len(file.metadata().unwrap().len() + bytes).unwrap();
        }
        shard_name(&self.name, 1, shards)
    }
}

fn bytes_of(tensor: &TensorSpec) -> u64 {
    tensor.kind.bytes_for(tensor.shape.iter().product::<u64>() as usize) as u64
}

/// A value from its type and its text, as llama.cpp logs them. A list is repeated up to the length in its type.
fn value(kind: &str, text: &str) -> Value {
    fn list<T: serde::de::DeserializeOwned + Copy>(text: &str, length: &str) -> Vec<T> {
        let period: Vec<T> = serde_json::from_str(text).unwrap();
        period.into_iter().cycle().take(length.trim_end_matches(']').parse().unwrap()).collect()
    }
    match kind.split_once(',').unwrap_or((kind, "")) {
        ("str", _) => text.into(),
        ("bool", _) => text.parse::<bool>().unwrap().into(),
        ("u32", _) => text.parse::<u32>().unwrap().into(),
        ("i32", _) => text.parse::<i32>().unwrap().into(),
        ("u64", _) => text.parse::<u64>().unwrap().into(),
        ("f32", _) => text.parse::<f32>().unwrap().into(),
        ("arr[bool", length) => list::<bool>(text, length)[..].into(),
        ("arr[u32", length) => list::<u32>(text, length)[..].into(),
        ("arr[i32", length) => list::<i32>(text, length)[..].into(),
        ("arr[u64", length) => list::<u64>(text, length)[..].into(),
        ("arr[f32", length) => list::<f32>(text, length)[..].into(),
        _ => panic!("{kind} is not a type"),
    }
}

/// Every name that a pattern stands for. Braces hold words, and ranges that are `FIRST..LAST` or `FIRST..LAST..STEP`.
fn expand(pattern: &str) -> Vec<String> {
    let Some((before, rest)) = pattern.split_once('{') else { return vec![pattern.into()] };
    let (choices, after) = rest.split_once('}').unwrap();
    let words = choices.split(',').flat_map(|choice| {
        if !choice.contains("..") {
            return vec![choice.to_owned()];
        }
        let numbers: Vec<usize> = choice.split("..").map(|number| number.parse().unwrap()).collect();
        let step = numbers.get(2).copied().unwrap_or(1);
        (numbers[0]..=numbers[1]).step_by(step).map(|number| number.to_string()).collect()
    });
    words.flat_map(|word| expand(&format!("{before}{word}{after}"))).collect()
}
