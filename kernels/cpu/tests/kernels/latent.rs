//! Expanding a block of latents into one head's keys and values.

use half::f16;
use preheat_cpu::attention::{BLOCK, Head};
use preheat_cpu::latent::Expansion;
use preheat_quant::{CacheType, CacheTypes, samples};

use crate::attention::round_to;
use crate::{Expected, UNWRITTEN, check, dot, random};

#[test]
fn a_block_is_that_of_the_expanded_keys_and_values() {
    let random = &mut random();
    for (latent_width, rope_width, nope_width, value_width) in
        [(64, 32, 32, 64), (40, 6, 13, 37), (512, 64, 128, 128)]
    {
        for kind in CacheType::ALL {
            let key_width = latent_width + rope_width;
            let types = CacheTypes { keys: kind, values: kind };
            let latents = Head { key_width, value_width: latent_width, values_in_keys: true, types };
            let weights = &samples::floats((nope_width + value_width) * key_width, random);
            let expansion = Expansion { latents, nope_width, value_width, weights };
            let head = expansion.head();

            let mut cache = vec![f16::ZERO; latents.block_length()];
            let mut expected_block = vec![f16::ZERO; head.block_length()];
            for position in 0..BLOCK {
                let mut key = samples::floats(key_width, random);
                latents.store(&mut cache, position, &key, &[]);
                round_to(kind, &mut key, key_width);
                let (latent, rope) = key.split_at(latent_width);
                let rows: Vec<_> =
                    weights.chunks(key_width).map(|row| dot(&row[..latent_width], latent) as f32).collect();
                head.store(
                    &mut expected_block,
                    position,
                    &[&rows[..nope_width], rope].concat(),
                    &rows[nope_width..],
                );
            }
            // A sum that is rounded another way may become the next f16.
            let expected = |value: &f16| Expected {
                value: value.to_f64(),
                tolerance: 1e-3 * value.to_f64().abs() + 1e-4,
            };
            let expected: Vec<_> = expected_block.iter().map(expected).collect();
            check(format_args!("{latents:?} into {head:?}"), &expected, |set| {
                let mut block = vec![f16::MAX; head.block_length()];
                set.expand_latents(
                    &expansion,
                    &cache,
                    &mut block,
                    &mut vec![UNWRITTEN; expansion.workspace_floats()],
                );
                block.iter().map(|value| value.to_f32()).collect()
            });
        }
    }
}
