//! The scalar decoders, on which the tests of every kernel rest, against libggml's.

use preheat::unstable::Gguf;
use preheat_quant::{TensorType, samples};

use crate::support::needs::fixtures_folder;

#[test]
fn decoders_give_what_libggml_gives() {
    let Some(folder) = fixtures_folder() else { return };
    let gguf = Gguf::open(&folder.join("quant-blocks/types.gguf")).unwrap();
    let values_of = |name: String, kind: TensorType| {
        let tensor = gguf.tensor(&name).unwrap_or_else(|| panic!("the fixture lacks {name}"));
        assert_eq!(tensor.kind, kind);
        let mut bytes = vec![0; tensor.extent.bytes as usize];
        gguf.read(tensor.extent, &mut bytes).unwrap();
        samples::decoded(kind, &bytes)
    };
    for kind in samples::types().filter(|&kind| kind != TensorType::F32) {
        let ours = values_of(kind.to_string(), kind);
        let theirs = values_of(format!("{kind}.f32"), TensorType::F32);
        assert!(ours.len() == theirs.len() && theirs.iter().any(|&value| value != 0.0), "{kind}");
        for (index, (ours, theirs)) in ours.into_iter().zip(theirs).enumerate() {
            assert_eq!(ours, theirs, "weight {index} of {kind}");
        }
    }
}
