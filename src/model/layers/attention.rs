//! Grouped-query attention with a rotary embedding.

use super::{Layer, Linear, Lookback, Pass, Projector, Reach, Step, Turning};
use crate::backend::{AttentionShape, Binary, Norm, Rows, Turn};
use crate::error::{Result, fail};
use crate::model::Loader;

/// How queries and keys are normalized before they turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeadNorms {
    None,
    /// Each head by itself.
    Each,
    /// All of a token's heads together.
    Together,
}

#[derive(Clone, Copy)]
pub struct AttentionConfig {
    pub turning: Turning,
    /// In place of one over the root of a key's width, unless the metadata gives one.
    pub scale: Option<f32>,
    pub norms: HeadNorms,
    /// Whether each head of the values is normalized, without weights. A layer with no matrix of values then takes
    /// them from its keys, before their norm.
    pub normalizes_values: bool,
    /// Whether each head of the queries is followed by a gate for its output.
    pub gated: bool,
    pub sinks: bool,
    pub reach: Reach,
}

impl AttentionConfig {
    pub fn new(turning: Turning) -> Self {
        Self {
            turning,
            scale: None,
            norms: HeadNorms::None,
            normalizes_values: false,
            gated: false,
            sinks: false,
            reach: Reach::Dense(None),
        }
    }
}

pub struct Attention {
    config: AttentionConfig,
    shape: AttentionShape,
    lookback: Lookback,
    /// Queries and keys, and values unless they come from the keys.
    inputs: Vec<Projector>,
    /// Where gates lie between the queries: room for those alone.
    ungated: Option<Rows>,
    values: Rows,
    /// For the queries and the keys.
    norms: Option<[Norm; 2]>,
    value_norm: Option<Norm>,
    mixed: Rows,
    output: Linear,
}

impl Attention {
    pub fn load(loader: &mut Loader, block: usize, config: AttentionConfig) -> Result<Self> {
        let (shape, width, tokens) =
            (read_shape(loader, block, config.turning.style.suffix)?, loader.width, loader.batch);
        let scale = loader.keys.factor("attention.scale")?.or(config.scale);
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let (query_rows, key_rows) = (shape.heads * shape.key_width, shape.kv_heads * shape.key_width);
        let sizes = [query_rows << u8::from(config.gated), key_rows, shape.kv_heads * shape.value_width];
        let is_fused = loader.has(&name("qkv.weight"));
        let values_from_keys =
            config.normalizes_values && !is_fused && sizes[1] == sizes[2] && !loader.has(&name("v.weight"));

        let inputs =
            loader.qkv(block, sizes, ["q", "k", "v"]).into_iter().take(3 - usize::from(values_from_keys));
        let inputs = inputs.collect::<Result<_>>()?;
        let norms = match config.norms {
            HeadNorms::None => None,
            HeadNorms::Each => Some([shape.key_width; 2]),
            HeadNorms::Together => Some([query_rows, key_rows]),
        };
        let mut load_norms = |[queries, keys]: [usize; 2]| -> Result<_> {
            Ok([loader.norm(&name("q_norm"), queries)?, loader.norm(&name("k_norm"), keys)?])
        };
        let norms = norms.map(&mut load_norms).transpose()?;
        if config.gated && shape.value_width != shape.key_width {
            return loader
                .keys
                .refuse("attention.value_length", "must equal that of the keys, as its gates do");
        }
        let mixed = loader.scratch("mixed", shape.heads * shape.value_width);
        let mut lookback = Lookback::load(loader, block, (shape, tokens), config.reach, None)?;
        lookback.scale = scale.unwrap_or(lookback.scale);
        lookback.sinks =
            config.sinks.then(|| loader.vector(&name("sinks.weight"), &[shape.heads])).transpose()?;
        Ok(Self {
            config,
            shape,
            lookback,
            inputs,
            ungated: config.gated.then(|| loader.scratch("ungated", query_rows)),
            values: loader.scratch("v", sizes[2]),
            norms,
            value_norm: config.normalizes_values.then(|| loader.plain_norm(shape.value_width)).transpose()?,

            mixed,
            output: loader.linear(&name("output"), mixed.width, width, tokens)?,
        })
    }
}

fn read_shape(loader: &Loader, block: usize, suffix: &str) -> Result<AttentionShape> {
    let heads = loader.keys.size_in(block, "attention.head_count", None)?;
    let kv_heads = loader.keys.size_in(block, "attention.head_count_kv", Some(heads))?;
    if heads % kv_heads != 0 {
        fail!(Model, "the model's {heads} heads cannot share {kv_heads} keys evenly; convert it again");
    }
    let key_width = loader.head_width(&format!("key_length{suffix}"))?;
    let value_width = loader.head_width(&format!("value_length{suffix}"))?;
    Ok(AttentionShape { heads, kv_heads, key_width, value_width, values_in_keys: false })
}

impl Layer for Attention {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (shape, Step { input, output, .. }) = (self.shape, step);
        self.lookback.pick(pass, step, input)?;
        let (backend, tokens, head) = (pass.devices.backend(step.device), input.count, shape.key_width);
        let projections = [0, 1, self.inputs.len() - 1].map(|index| self.inputs[index].of(tokens));
        backend.project(input, &projections[..self.inputs.len()]);
        let ([projected, keys, source], values) =
            (projections.map(|each| each.output), self.values.take(tokens));
        if let Some(norm) = self.value_norm {
            backend.rms_norm(source, norm, values);
        }
        let queries = self.ungated.map_or(projected, |rows| rows.take(tokens));
        if self.config.gated {
            backend.binary(
                Binary::Copy,
                projected.split(2 * head).columns(0..head),
                queries.split(head).whole(),
            );
        }
        let turns = [(queries, 0), (keys, 1)].map(|(rows, index)| {
            let mut norm = self.norms.map(|norms| norms[index]);
            if let Some(norm) = norm.take_if(|_| self.config.norms == HeadNorms::Together) {
                backend.rms_norm(rows, norm, rows);
            }
            Turn { heads: rows.split(head), norm, offset: 0 }
        });
        self.config.turning.apply(backend, turns, queries);

        let mixed = self.mixed.take(output.count);
        for piece in step.pieces(pass.runs, self.lookback.most_tokens(step)) {
            let (queries, output) = (queries.slice(piece.wanted.clone()), mixed.slice(piece.outputs.clone()));
            self.lookback.attend(backend, step, &piece, [keys, values, queries, output]);
        }
        if self.config.gated {
            let gates =
                projected.slice(tokens - output.count..tokens).split(2 * head).columns(head..2 * head);
            backend.binary(Binary::Sigmoid, gates, mixed.split(shape.value_width).whole());
        }
        backend.project(mixed, &[self.output.onto(output)]);
        Ok(())
    }
}
