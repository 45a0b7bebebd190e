//! Sparse files with the headers of published models. Their weights are holes, so they can be planned but not run.

use std::fs::File;

use preheat::unstable::{Gguf, TensorSpec, Writer, shard_name};

use super::sandbox::Sandbox;
use super::{GIB, project_path};

/// Writes a header from `tests/data/headers` as sparse shards. Returns the name of the first shard, and the size
/// of the dense weights that loading the model would read.
pub fn write_hollow(sandbox: &Sandbox, name: &str, shards: usize) -> (String, u64) {
    sandbox.write("header", std::fs::read(project_path(&format!("tests/data/headers/{name}.gguf"))).unwrap());
    File::options().write(true).open(sandbox.path("header")).unwrap().set_len(1024 * GIB).unwrap();
    let gguf = Gguf::open(&sandbox.path("header")).unwrap();
    for (index, tensors) in gguf.tensors().chunks(gguf.tensors().len().div_ceil(shards)).enumerate() {
        let mut metadata = if index == 0 { gguf.metadata.clone() } else { Default::default() };
        metadata.set("split.no", index as u16);
        metadata.set("split.count", shards as u16);
        let specs = tensors.iter().map(|each| TensorSpec {
            name: each.name.clone(),
            kind: each.kind,
            shape: each.shape.clone(),
        });
        let file = File::create(sandbox.path(&shard_name(name, index + 1, shards))).unwrap();
        Writer::new(&file, &metadata, &specs.collect::<Vec<_>>()).unwrap();
        let bytes: u64 = tensors.iter().map(|tensor| tensor.extent.bytes.next_multiple_of(32)).sum();
        file.set_len(file.metadata().unwrap().len() + bytes).unwrap();
    }
    let is_loaded = |name: &str| name != "token_embd.weight" || gguf.tensor("output.weight").is_none();
    let dense =
        gguf.tensors().iter().filter(|tensor| is_loaded(&tensor.name) && !tensor.name.contains("_exps"));
    (shard_name(name, 1, shards), dense.map(|tensor| tensor.extent.bytes).sum())
}
