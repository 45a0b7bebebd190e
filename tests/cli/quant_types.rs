//! The scalar decoders, on which the tests of every kernel rest, against libggml's.

use std::io::Write;
use std::path::Path;

use preheat::unstable::Gguf;
use preheat_quant::{TensorType, samples};

#[test]
fn decoders_give_what_libggml_gives() {
    let Some(folder) = std::env::var_os("PREHEAT_FIXTURES") else {
        // Not `eprintln`, whose output the harness hides when a test passes.
        return writeln!(std::io::stderr(), "skipped: decoders against libggml; set PREHEAT_FIXTURES")
            .unwrap();
    };
    let gguf = Gguf::open(&Path::new(&folder).join("quant-blocks/types.gguf")).unwrap();
    let values_of = |name: String, kind: TensorType| {
        let tensor = gguf.tensor(&name).unwrap_or_else(|| panic!("the fixture lacks {name}"));
        assert_eq!(tensor.kind, kind);
        let mut bytes = vec![0; tensor.extent.bytes as usize];
        gguf.read(tensor.extent, &mut bytes).unwrap();
        samples::decoded(kind, &bytes)
    };
    for kind in samples::types().filter(|&kind| kind != TensorType::F32) {
        let (ours, theirs) =
            (values_of(kind.to_string(), kind), values_of(format!("{kind}.f32"), TensorType::F32));
        assert!(ours.len() == theirs.len() && theirs.iter().any(|&value| value != 0.0), "{kind}");
        for (index, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
            assert_eq!(ours, theirs, "weight {index} of {kind}");
        }
    }
}
