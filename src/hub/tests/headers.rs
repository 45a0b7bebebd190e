//! What a file's header decides before the file is downloaded.

use std::fs;

use super::download::{BYTES, NAME, content, offsets};
use super::mock::{Fault, Mock, gguf};
use crate::gguf::Metadata;
use crate::hub::Freshness::{Cached, Latest};

const MIB: usize = 1 << 20;

fn drafter() -> Vec<u8> {
    gguf("gemma4-assistant", Metadata::default(), BYTES, 0)
}

#[test]
fn what_cannot_run_is_refused_before_it_is_downloaded() {
    let mut novel = Metadata::default();
    novel.set("tokenizer.ggml.model", "gpt2");
    novel.set("tokenizer.ggml.pre", "novel");
    for (file, expected) in [
        (gguf("rwkv7", Metadata::default(), 2 * MIB, 0), "rwkv7"),
        (gguf("llama", novel, 2 * MIB, 0), "\"novel\""),
        (b"<!DOCTYPE html>".repeat(100), "model-Q4_K_M.gguf in user/model"),
        (content(0)[..60].to_vec(), "ends within its header"),
    ] {
        let read_bytes = file.len().min(MIB);
        let mock = Mock::new([(NAME, file)]);
        mock.assert_refused(expected);
        assert_eq!(mock.state().header_reads, [(NAME.into(), read_bytes)]);
        assert_eq!(fs::read_dir(mock.home.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_long_header_is_read_through_faults() {
    let mut metadata = Metadata::default();
    metadata.set("general.description", "x".repeat(MIB + 5).as_str());
    let file = gguf("rwkv7", metadata, 3 * MIB, 0);
    for fault in [Fault::DropAfter(1000), Fault::IgnoreRange, Fault::Status(503)] {
        let mock = Mock::new([(NAME, file.clone())]);
        mock.state().header_faults = [fault; 2].into();
        mock.assert_refused("rwkv7");
        assert!(mock.state().header_reads.iter().all(|&(_, bytes)| bytes <= MIB));
    }
}

#[test]
fn the_header_tells_a_model_with_an_mtp_head_from_a_head_alone() {
    let model = "model-MTP-Q8_0.gguf";
    let mock = Mock::new([("mtp-model-Q4_K_M.gguf", drafter()), (model, content(0))]);
    let path = mock.pull();
    assert!(path.ends_with(model));
    assert_eq!(offsets(&mock).len(), 1);

    // llama.cpp downloads the drafter into the same folder.
    fs::write(path.with_file_name("mtp-model-Q4_K_M.gguf"), drafter()).unwrap();
    assert_eq!(mock.cached().as_ref(), Some(&path));
    assert_eq!(mock.pull(), path);
    let error = |suffix| mock.obtain(suffix, Cached).unwrap_err().to_string();
    assert!(error(":Q4_K_M").contains("has no Q4_K_M, only Q8_0"));
    assert!(error(":mtp-model-Q4_K_M.gguf").contains("cannot run"));
}

#[test]
fn an_mtp_head_is_downloaded_once_and_alone() {
    let mock = Mock::new([(NAME, content(0))]);
    let reference = "user/model".parse().unwrap();
    let obtain = || mock.hub().obtain_head(&reference, Some(NAME), &mut |_| {}).unwrap();
    assert_eq!(obtain(), None);
    for name in ["mtp-model-BF16.gguf", "MTP/mtp-model-Q8_0.gguf"] {
        mock.state().files.insert(name.into(), drafter());
    }
    let path = obtain().unwrap();
    assert!(path.ends_with("MTP/mtp-model-Q8_0.gguf") && fs::read(&path).unwrap() == drafter());
    mock.state().files.clear();
    assert_eq!((obtain(), offsets(&mock).len()), (Some(path), 1));
}

#[test]
fn a_drafter_is_passed_over_whatever_its_name() {
    let files = [("dspark-model-Q4_K_M.gguf", drafter()), ("helper-Q4_0.gguf", drafter())];
    let mock = Mock::new(files);
    mock.assert_refused("helper-Q4_0.gguf in user/model cannot run");
    mock.state().files.insert("model-UD-Q8_K_XL.gguf".into(), content(0));
    assert!(mock.obtain("", Latest).unwrap().ends_with("model-UD-Q8_K_XL.gguf"));
    assert_eq!(offsets(&mock).len(), 1);
}
