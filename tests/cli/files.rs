//! Files that are not what they should be end in a message that says what they are. The submodules have the files
//! that people really download.

mod estimates;
mod mixtral;
mod mock_hub;
mod nextn;
mod ollama;
mod published;
mod quants;

use std::fs;

use preheat::unstable::{Gguf, TensorType};

use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::page_cache::PageCache;
use crate::support::sandbox::Sandbox;
use crate::support::system::{Resource, lacks_linux};

const COMMANDS: [&str; 5] = ["run -p hello", "warmup", "status", "plan", "inspect"];

#[track_caller]
fn assert_all_refuse(sandbox: &Sandbox, file: &str, parts: &[&str]) {
    for command in COMMANDS {
        sandbox.preheat(&format!("{command} -m {file}")).fails(parts);
    }
}

/// Where `text` ends in `bytes`.
fn end_of(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

#[test]
fn every_missing_shard_is_named() {
    let sandbox = Sandbox::new(&Model::small());
    let shards = Model::small().write_shards(sandbox.folder(), 4);
    for index in [0, 2] {
        fs::remove_file(sandbox.path(&shards[index])).unwrap();
    }
    assert_all_refuse(&sandbox, &shards[3], &["missing", &shards[0], &shards[2]]);
}

#[test]
fn more_shards_than_may_be_open_name_the_limit() {
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    let shards = Model::small().write_shards(sandbox.folder(), 30);
    let plan = sandbox.preheat(&format!("plan -m {}", shards[0]));
    plan.limit(Resource::OpenFiles, 20).fails(&["each shard must stay open", "ulimit -n"]);
}

#[test]
fn a_later_shard_finds_the_vocabulary_in_the_first() {
    let sandbox = Sandbox::new(&Model::small());
    let shards = Model::small().write_shards(sandbox.folder(), 3);
    let split = sandbox.generate(&format!("-m {}", shards[1])).json();
    assert!(split["text"].is_string());
    assert_eq!(split["text"], sandbox.generate("").json()["text"]);
}

#[test]
fn a_cut_download_is_named_with_both_sizes() {
    let sandbox = Sandbox::new(&Model::small());
    let whole = sandbox.read("model.gguf");
    let in_table = end_of(&whole, "blk.1.attn_q.weight");
    for (length, needed) in [(10, 16), (in_table, in_table + 4), (whole.len() - 1, whole.len())] {
        sandbox.write("cut.gguf", &whole[..length]);
        assert_all_refuse(
            &sandbox,
            "cut.gguf",
            &["cut.gguf", &format!("has {length} bytes"), &format!("least {needed};")],
        );
    }
}

#[test]
fn what_is_not_a_model_is_called_what_it_is() {
    let sandbox = Sandbox::new(&Model::small());
    let big_endian = [&b"GGUF"[..], &3u32.to_be_bytes(), &1u64.to_be_bytes(), &1u64.to_be_bytes()].concat();
    for (contents, description) in [
        (&big_endian[..], "big-endian"),
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"", "empty"),
    ] {
        sandbox.write("other.gguf", contents);
        assert_all_refuse(&sandbox, "other.gguf", &["other.gguf", description]);
    }
    assert_all_refuse(&sandbox, "absent.gguf", &["no file absent.gguf; check the path", "-hf USER/REPO"]);
    assert_all_refuse(&sandbox, ".", &["a folder"]);
}

#[test]
fn an_unknown_type_is_refused_by_tensor_and_number() {
    let sandbox = Sandbox::new(&Model::small());
    let name = "blk.1.ffn_up_exps.weight";
    let mut bytes = sandbox.read("model.gguf");
    // The name is followed by the number of dimensions, the three dimensions, and then the type.
    let type_offset = end_of(&bytes, name) + size_of::<u32>() + 3 * size_of::<u64>();
    bytes[type_offset] = 213;
    sandbox.write("model.gguf", bytes);
    assert_all_refuse(&sandbox, "model.gguf", &[name, "type 213"]);
}

#[test]
fn a_type_without_kernels_is_refused_before_weights_are_read() {
    let mut model = Model::with_large_experts(8);
    let name = "blk.2.ffn_down_exps.weight";
    model.retype(name, TensorType::I16);
    let sandbox = Sandbox::new(&model);
    let cache = PageCache::cold(&sandbox.model());
    for command in ["run -p hello", "warmup"] {
        sandbox.on_model(command).fails(&[name, "I16"]);
    }
    assert!(cache.is_none_or(|cache| cache.resident_experts().is_empty()));
    assert_mentions(&sandbox.on_model("inspect").succeeds().stdout, &["cannot run it", name]);
}

#[test]
fn a_missing_tensor_and_a_strange_architecture_are_named() {
    let mut model = Model::small();
    model.tensors.retain(|(spec, _)| spec.name != "blk.1.attn_k.weight");
    Sandbox::new(&model).generate("").fails(&["blk.1.attn_k.weight"]);
    model.rename_architecture("abacus");
    Sandbox::new(&model).generate("").fails(&["abacus", "not supported"]);
}

#[test]
fn a_model_that_shrinks_in_use_ends_in_a_message() {
    if lacks_linux() {
        return;
    }
    let model = Model::with_large_experts(8);
    for flags in [
        "--load-mode mmap",
        "--expert-ram 1M",
        "--expert-ram 1M --io pread",
        "--expert-ram 1M --load-mode mmap",
    ] {
        for within_last_page in [false, true] {
            // If the file loses only part of its last page, a mapping reads zeros there and gets no fault. That case
            // needs a check of its own, but not with an arena, which has its own copy of the page.
            if within_last_page && !flags.contains("mmap") {
                continue;
            }
            let sandbox = Sandbox::new(&model);
            let mut chat = sandbox.on_model(&format!("run -n 4 --json {flags}")).start();
            chat.type_line("one");
            chat.wait_for("hit rate");
            let embedding = Gguf::open(&sandbox.model()).unwrap().tensor("token_embd.weight").unwrap().extent;
            let file = fs::File::options().write(true).open(sandbox.model()).unwrap();
            // The embedding stays, so that the pass gets as far as the weights that are gone.
            let length = if within_last_page { file.metadata().unwrap().len() - 1 } else { embedding.end() };
            file.set_len(length).unwrap();
            chat.type_line("two");
            let (status, rest) = chat.finish();
            assert_eq!(status.code(), Some(1), "{flags}: {status}, {rest}");
            assert_eq!(rest.lines().count(), 1, "{flags}: {rest}");
            assert_mentions(&rest, &["error: model.gguf shrank"]);
        }
    }
}

#[test]
fn a_file_given_as_a_repository_points_to_the_flag_for_files() {
    let sandbox = Sandbox::new(&Model::small());
    for command in ["pull model.gguf", "run -hf model.gguf"] {
        let message = sandbox.preheat(command).exits_with(2).stderr;
        assert_mentions(&message, &["not a repository's name", "a local file takes -m"]);
    }
}

#[test]
fn no_output_replaces_the_model() {
    let sandbox = Sandbox::new(&Model::small());
    let before = sandbox.read("model.gguf");
    for command in ["logits --tokens tokens.json --out", "run -p hello --trace", "run -p hello --profile"] {
        sandbox.on_model(&format!("{command} ./model.gguf")).fails(&["the model itself"]);
    }
    assert!(sandbox.read("model.gguf") == before);
}
