//! Grouped-query attention with a rotary embedding.

use super::{Layer, Linear, Pass, Rotary, Step};
use crate::backend::{Attend, AttentionShape, Need, Norm, Pairing, Rows, Turn};
use crate::error::{Result, fail};
use crate::model::Loader;

/// What all of a model's attention layers share.
#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub width: usize,
    pub shape: AttentionShape,
    pub scale: f32,
    pub pairing: Pairing,
    pub angles: Rows,
    /// Whether each head of the queries and keys is normalized.
    pub head_norms: bool,
}

impl AttentionConfig {
    pub fn read(loader: &mut Loader, width: usize, pairing: Pairing) -> Result<(Self, Rotary)> {
        let heads = loader.size("attention.head_count", None)?;
        let kv_heads = loader.size("attention.head_count_kv", Some(heads))?;
        if heads % kv_heads != 0 {
            fail!(Model, "the model's {heads} heads cannot share {kv_heads} keys evenly; convert it again");
        }
        if loader.optional("attention.causal")? == Some(false) {
            fail!(
                Model,
                "the model's attention.causal is false, so it embeds text and cannot generate; use another model"
            );
        }
        let key_width = loader.size("attention.key_length", Some(width / heads))?;
        let value_width = loader.size("attention.value_length", Some(width / heads))?;
        let shape = AttentionShape { heads, kv_heads, key_width, value_width };
        let scale = loader.factor("attention.scale")?.unwrap_or((key_width as f32).sqrt().recip());
        let rotary = Rotary::load(loader, key_width)?;
        Ok((Self { width, shape, scale, pairing, angles: rotary.angles, head_norms: false }, rotary))
    }
}

pub struct Attention {
    config: AttentionConfig,
    /// Queries, keys and values, each with the scratch that it fills.
    inputs: [(Linear, Rows); 3],
    /// For the queries and the keys.
    head_norms: Option<[Norm; 2]>,
    mixed: Rows,
    output: Linear,
}

impl Attention {
    pub fn load(loader: &mut Loader, block: usize, config: AttentionConfig) -> Result<Self> {
        let (AttentionConfig { width, shape, .. }, tokens) = (config, loader.batch);
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let sizes = [
            shape.heads * shape.key_width,
            shape.kv_heads * shape.key_width,
            shape.kv_heads * shape.value_width,
        ];
        let mut input = |index: usize, part: &'static str| -> Result<(Linear, Rows)> {
            let (start, rows) = (sizes[..index].iter().sum(), sizes[index]);
            let linear = match loader.has(&name("qkv.weight")) {
                true => loader.part_of_linear(
                    &name("qkv"),
                    width,
                    sizes.iter().sum(),
                    start..start + rows,
                    tokens,
                )?,
                false => loader.linear(&name(part), width, rows, tokens)?,
            };
            Ok((linear, loader.scratch(part, rows)))
        };
        let inputs = [input(0, "q")?, input(1, "k")?, input(2, "v")?];
        let mut head_norm = |part| loader.norm(&name(part), shape.key_width);
        let head_norms =
            if config.head_norms { Some([head_norm("q_norm")?, head_norm("k_norm")?]) } else { None };
        let mixed = loader.scratch("mixed", shape.heads * shape.value_width);
        let output = loader.linear(&name("output"), mixed.width, width, tokens)?;
        loader.backend().reserve(Need::Attention { shape, tokens });
        Ok(Self { config, inputs, head_norms, mixed, output })
    }
}

impl Layer for Attention {
    fn cache_shape(&self) -> Option<AttentionShape> {
        Some(self.config.shape)
    }

    fn forward(&self, pass: &mut Pass, Step { device, input, output, cache, .. }: Step) -> Result<()> {
        let (AttentionConfig { shape, scale, pairing, angles, .. }, tokens) = (self.config, input.count);
        let projections = self.inputs.map(|(linear, rows)| linear.onto(rows.take(tokens)));
        let backend = pass.devices.backend(device);
        backend.project(input, &projections);
        let [queries, keys, values] = projections.map(|projection| projection.output);
        let turn = |index: usize, heads| Turn { heads, norm: self.head_norms.map(|norms| norms[index]) };
        backend.rotate([turn(0, queries), turn(1, keys)], shape.key_width, angles.take(tokens), pairing);
        let (queries, mixed) = (queries.slice(tokens - output.count..tokens), self.mixed.take(output.count));
        let (cache, position) = (cache.expect("the layer asked for a cache"), pass.position);
        backend.attend(&Attend { shape, scale, cache, position, keys, values, queries, output: mixed });
        backend.project(mixed, &[self.output.onto(output)]);
        Ok(())
    }
}
