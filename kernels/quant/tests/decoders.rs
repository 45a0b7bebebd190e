//! The samples and the Q8_0 quantizer. The `preheat` package's tests compare the decoders with libggml's.

use preheat_quant::{TensorType, q8_0_block, quantize_q8_0, samples};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

#[test]
fn every_supported_type_has_samples() {
    for &kind in TensorType::ALL {
        assert_eq!(kind.is_supported(), samples::types().any(|listed| listed == kind), "{kind}");
    }
}

#[test]
fn q8_0_keeps_each_value_to_half_a_step() {
    let mut values = samples::floats(320, &mut ChaCha8Rng::seed_from_u64(0));
    values[32..64].fill(0.0);
    let mut bytes = Vec::new();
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

#[test]
fn a_nan_becomes_the_scale_of_its_q8_0_block() {
    for index in 0..32 {
        let mut values = [1.0; 32];
        values[index] = f32::NAN;
        let (scale, _) = q8_0_block(&values);
        assert!(scale.is_nan(), "a NaN at {index} was lost");
    }
}
