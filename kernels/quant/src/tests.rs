//! The scalar decoders. `tests/cli/quant_types.rs` compares them with libggml's.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{TensorType, quantize_q8_0, samples};

#[test]
fn every_supported_type_has_samples() {
    for &kind in TensorType::ALL {
        assert_eq!(kind.is_supported(), samples::types().any(|listed| listed == kind), "{kind}");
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
