//! The scalar decoders, on which the tests of every kernel rest, against libggml's.

use std::io::Write;
use std::path::Path;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{TensorType, quantize_q8_0, samples};
use crate::gguf::Gguf;

#[test]
fn every_supported_type_has_samples() {
    for &kind in TensorType::ALL {
        assert_eq!(kind.is_supported(), samples::types().any(|listed| listed == kind), "{kind}");
    }
}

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

#[test]
fn q8_0_keeps_each_value_to_half_a_step() {
    let (mut values, mut bytes) = (samples::floats(320, &mut ChaCha8Rng::seed_from_u64(0)), Vec::new());
    values[32..64].fill(0.0);
    quantize_q8_0(&values, &mut bytes);
    let decoded = samples::decoded(TensorType::Q8_0, &bytes);
    assert_eq!(decoded.len(), values.len());
    for (values, decoded) in values.chunks(32).zip(decoded.chunks(32)) {
        let largest = values.iter().fold(0.0, |largest: f32, value| largest.max(value.abs()));
        // The second term is the rounding of the scale to f16.
        let tolerance = largest / 254.0 + largest / 2048.0;
        assert!(values.iter().zip(decoded).all(|(value, decoded)| (value - decoded).abs() <= tolerance));
    }
}
