//! Files that the writer made are read back, whole and with damage.

use proptest::prelude::*;

use super::*;

fn sample_metadata() -> Metadata {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "test");
    metadata.set("count", 7u32);
    metadata.set("scale", 0.5f32);
    metadata.set("flag", true);
    metadata.set("types", &[1i32, -2, 3][..]);
    metadata.set("tokens", [&b"a"[..], b"", b"\xff"].into_iter().collect::<Strings>());
    metadata.set("nested", Value::Array(Array::Arrays(vec![Array::Numbers(NumberKind::U8, vec![1, 2])])));
    metadata
}

/// A file whose tensors are three F32 values, every byte of them the first letter of the name.
fn encode(metadata: &Metadata, names: &[&str]) -> Vec<u8> {
    let spec = |name: &&str| TensorSpec { name: name.to_string(), kind: TensorType::F32, shape: vec![3] };
    let mut writer = Writer::new(Vec::new(), metadata, &names.iter().map(spec).collect::<Vec<_>>()).unwrap();
    for name in names {
        writer.write(&[name.as_bytes()[0]; 12]).unwrap();
    }
    writer.finish().unwrap()
}

fn open(bytes: &[u8]) -> Result<Gguf> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    std::fs::write(&path, bytes).unwrap();
    Gguf::open(&path)
}

fn open_error(bytes: &[u8]) -> String {
    open(bytes).unwrap_err().to_string()
}

fn assert_holds(model: &Gguf, name: &str) {
    let mut bytes = [0; 12];
    model.read(model.tensor(name).unwrap().extent, &mut bytes).unwrap();
    assert_eq!(bytes, [name.as_bytes()[0]; 12]);
}

#[test]
fn what_is_written_is_read_at_any_alignment_and_version() {
    for (alignment, version) in [(1u32, 3), (8, 2), (24, 3), (32, 2), (4096, 3)] {
        let mut metadata = sample_metadata();
        metadata.set("general.alignment", alignment);
        let mut bytes = encode(&metadata, &["a", "b"]);
        bytes[4] = version;
        let model = open(&bytes).unwrap();
        assert_eq!(model.metadata, metadata);
        assert_eq!(model.version, u32::from(version));
        assert_eq!(model.tensor("b").unwrap().extent.offset % u64::from(alignment), 0);
        assert_holds(&model, "a");
        assert_holds(&model, "b");
    }
}

#[test]
fn a_value_of_another_type_is_an_error_and_not_absence() {
    let metadata = sample_metadata();
    assert_eq!(metadata.get::<usize>("count").unwrap(), Some(7));
    assert_eq!(metadata.get::<Vec<i64>>("types").unwrap(), Some(vec![1, -2, 3]));
    assert_eq!(metadata.get::<usize>("absent").unwrap(), None);
    assert!(metadata.get::<usize>("scale").unwrap_err().to_string().contains("scale is 0.5"));
    assert!(metadata.get::<Vec<u32>>("types").is_err());
}

#[test]
fn a_file_cut_anywhere_is_named_with_both_sizes() {
    let whole = encode(&sample_metadata(), &["a", "b"]);
    let needed = open(&whole).unwrap().tensor("b").unwrap().extent.end() as usize;
    for length in 1..needed {
        let message = open_error(&whole[..length]);
        assert!(message.contains(&format!("model.gguf is cut short: it has {length} bytes")), "{message}");
    }
    assert!(open_error(&whole[..needed - 1]).contains(&format!("at least {needed}")));
}

#[test]
fn other_kinds_of_file_are_named() {
    let cases: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<\x01\0\0\0\0\0\0{\"__metadata__\"", "safetensors"),
        (b"anything else", "not a GGUF"),
    ];
    for (bytes, expected) in cases {
        assert!(open_error(bytes).contains(expected), "{expected}: {}", open_error(bytes));
    }
}

#[test]
fn an_impossible_count_or_tensor_is_refused() {
    let whole = encode(&Metadata::default(), &["a", "b"]);
    // The magic number, the version and the two counts take 24 bytes. Each tensor then has its name's length (8),
    // its name (1), the number of dimensions (4), one dimension (8), its type (4) and its offset (8).
    let second_tensor = 24 + 33;
    let name = second_tensor + 8;
    let size = name + 1 + 4;
    let kind = size + 8;
    let offset = kind + 4;
    let cases: [(usize, &[u8], &str); 9] = [
        (8, &u64::MAX.to_le_bytes(), "tensors, and the limit"),
        (16, &u64::MAX.to_le_bytes(), "keys, and the limit"),
        (name, b"a", "repeats the tensor"),
        (size, &u64::MAX.to_le_bytes(), "impossible shape"),
        (kind, &[200], "\"b\" in"),
        (kind, &[8], "blocks of 32"),
        (offset, &[0], "overlaps"),
        (offset, &[33], "alignment"),
        (offset, &(u64::MAX - 31).to_le_bytes(), "impossible offset"),
    ];
    for (at, patch, expected) in cases {
        let mut bytes = whole.clone();
        bytes[at..at + patch.len()].copy_from_slice(patch);
        assert!(open_error(&bytes).contains(expected), "{expected}: {}", open_error(&bytes));
    }
}

#[test]
fn deep_nesting_is_refused() {
    let deep = (0..20).fold(Array::Arrays(Vec::new()), |inner, _| Array::Arrays(vec![inner]));
    let mut metadata = Metadata::default();
    metadata.set("deep", Value::Array(deep));
    assert!(open_error(&encode(&metadata, &[])).contains("levels of lists"));
}

#[test]
fn shards_are_found_from_any_of_them_and_missing_ones_are_all_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = |number| folder.path().join(shard_name("modèle a", number, 4));
    for (index, names) in [&[][..], &["a"], &["b", "c"], &["d"]].into_iter().enumerate() {
        let mut metadata = if index == 0 { sample_metadata() } else { Metadata::default() };
        metadata.set("split.no", index as u16);
        metadata.set("split.count", 4u16);
        metadata.set("split.tensors.count", 4i32);
        std::fs::write(path(index + 1), encode(&metadata, names)).unwrap();
    }
    let link = folder.path().join("link.gguf");
    let linked =
        crate::os::symlink_file(path(2), &link).map_err(|_| crate::needs::Need::SymbolicLinks.skip());
    for given in [path(1), path(3)].into_iter().chain(linked.ok().map(|()| link)) {
        let model = Gguf::open(&given).unwrap();
        assert_eq!(model.metadata.require::<&str>("general.architecture").unwrap(), "test");
        for name in ["a", "b", "c", "d"] {
            assert_holds(&model, name);
        }
    }

    std::fs::copy(path(2), path(4)).unwrap();
    assert!(Gguf::open(&path(1)).unwrap_err().to_string().contains("holds shard 2 of 4, not 4 of 4"));
    std::fs::remove_file(path(1)).unwrap();
    std::fs::remove_file(path(4)).unwrap();
    let message = Gguf::open(&path(2)).unwrap_err().to_string();
    assert!(message.contains("00001-of-00004") && message.contains("00004-of-00004"), "{message}");
}

#[test]
fn the_writer_refuses_too_few_and_too_many_bytes() {
    let specs = [TensorSpec { name: "a".into(), kind: TensorType::F32, shape: vec![3] }];
    let mut writer = Writer::new(Vec::new(), &Metadata::default(), &specs).unwrap();
    assert!(writer.write(&[0; 13]).is_err());
    writer.write(&[0; 11]).unwrap();
    assert!(writer.finish().is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_damaged_header_is_refused_or_stays_within_the_file(patches: Vec<(prop::sample::Index, u8)>) {
        let mut bytes = encode(&sample_metadata(), &["a", "b"]);
        for (at, byte) in patches.into_iter().take(3) {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(model) = open(&bytes) {
            for tensor in model.tensors() {
                prop_assert!(tensor.extent.end() <= bytes.len() as u64);
            }
        }
    }
}

#[test]
fn a_prefix_needs_more_bytes_until_it_holds_the_whole_header() {
    let bytes = encode(&sample_metadata(), &["a", "b"]);
    let whole = open(&bytes).unwrap();
    let parse = |length: usize| Header::from_prefix("remote.gguf", &bytes[..length]).unwrap();
    let needed = (0..bytes.len()).find(|&length| parse(length).is_some()).unwrap();
    // Only the padding lies between the header and the first tensor.
    assert_eq!(needed.next_multiple_of(32) as u64, whole.tensors()[0].extent.offset);
    let (header, _) = parse(needed).unwrap();
    assert_eq!((&header.metadata, &header.tensors[..]), (&whole.metadata, whole.tensors()));

    let refusal = |bytes: &[u8]| Header::from_prefix("remote.gguf", bytes).unwrap_err().to_string();
    assert!(refusal(b"<!DOCTYPE html>").contains("remote.gguf is an HTML page"));
    let endless_keys = [&bytes[..16], &u64::MAX.to_le_bytes()].concat();
    assert!(refusal(&endless_keys).contains("remote.gguf is damaged"));
}

#[test]
fn a_vocabulary_that_ollama_labels_loosely_gets_llama_cpps_labels() {
    let llama_3: Strings = (0..128_010).map(|id| if id == 128_009 { "<|eot_id|>" } else { "a" }).collect();
    let other: Strings = ["a"].into_iter().collect();
    for (architecture, tokens, given, expected) in [
        ("gptoss", &other, ["gpt2", "default"], ["gpt2", "gpt-4o"]),
        ("mistral3", &other, ["gpt2", "default"], ["gpt2", "tekken"]),
        ("mistral3", &other, ["gpt2", "pixtral"], ["gpt2", "pixtral"]),
        ("gemma4", &other, ["llama", "gemma4"], ["gemma4", "gemma4"]),
        ("llama", &llama_3, ["gpt2", "default"], ["gpt2", "llama-bpe"]),
        ("llama", &other, ["gpt2", "default"], ["gpt2", "default"]),
    ] {
        let key = |name: &str| format!("tokenizer.ggml.{name}");
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", architecture);
        metadata.set(&key("model"), given[0]);
        metadata.set(&key("pre"), given[1]);
        metadata.set(&key("tokens"), tokens.clone());
        metadata.set(&key("eos_token_id"), 7u32);
        metadata.set(&key("eos_token_ids"), &[5i32, 7, 9][..]);
        let (header, _) = Header::from_prefix("blob", &encode(&metadata, &[])).unwrap().unwrap();
        let found = header.translated().unwrap().metadata;
        assert_eq!(["model", "pre"].map(|name| found.require::<&str>(&key(name)).unwrap()), expected);
        let ends = ["eos", "eot", "eom"].map(|name| found.require::<u32>(&key(&format!("{name}_token_id"))));
        assert_eq!(ends.map(Result::unwrap), [7, 5, 9]);
    }
}
