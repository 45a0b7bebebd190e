//! Multi-head latent attention. The cache holds one compressed *latent* for each position, with one turned key after
//! it. The matrices that would expand the latent are absorbed: into each head's query, and into its output.

use super::{Layer, Linear, Lookback, Pass, Projector, Reach, Step, Turning};
use crate::backend::{AttentionShape, Binary, Matrix, MatrixShape, Need, Norm, Rows, Turn};
use crate::error::Result;
use crate::model::Loader;
use preheat_quant::{TensorType, quantize_q8_0};

/// Absorbed queries are several times as wide as plain ones, so only so many tokens' are made at once.
const PIECE_TOKENS: usize = 128;

#[derive(Clone, Copy)]
pub struct LatentConfig {
    pub turning: Turning,
    /// Of the key after the latent, which all heads share.
    pub shared_width: usize,
    /// What the scores are multiplied by, beside the usual scale.
    pub sharpening: f32,
}

impl LatentConfig {
    /// For models that have no rotary embedding, whatever their metadata says of one.
    pub fn unturned(loader: &mut Loader) -> Result<Self> {
        let shared_width = loader.keys.required::<u32>("rope.dimension_count")? as usize;
        loader.keys.optional::<f32>("rope.freq_base")?;
        Ok(Self { turning: Turning::none(loader), shared_width, sharpening: 1.0 })
    }
}

pub struct LatentAttention {
    turning: Turning,
    shape: AttentionShape,
    lookback: Lookback,
    /// Makes the queries, or their own latent, which then goes through the norm and the second projector.
    first_queries: Projector,
    expansion: Option<(Norm, Projector)>,
    keys: Projector,
    latent_norm: Norm,
    /// For each head: from the part of a query that does not turn to a latent, and from a latent to a value.
    absorbed: [Matrix; 2],
    /// For a piece: those parts, the queries as the cache needs them, and the mixed latents.
    unturned: Rows,
    queries: Rows,
    latents: Rows,
    mixed: Rows,
    output: Linear,
}

impl LatentAttention {
    pub fn load(loader: &mut Loader, block: usize, config: LatentConfig, reach: Reach) -> Result<Self> {
        let LatentConfig { turning, shared_width: turned, sharpening } = config;
        let (keys, width, tokens) = (&loader.keys, loader.width, loader.batch);
        let name = |part: &str| format!("blk.{block}.attn_{part}");
        let (heads, latent) =
            (keys.size("attention.head_count", None)?, keys.size("attention.kv_lora_rank", None)?);
        // Files with the absorbed matrices give the cache's sizes under the usual keys, and older ones a head's.
        keys.size_in(block, "attention.head_count_kv", Some(1))?;
        let head_width =
            |kind: &str| keys.size(&format!("attention.{kind}_mla"), Some(loader.head_width(kind)?));
        let (key_width, value_width) = (head_width("key_length")?, head_width("value_length")?);
        let Some(unturned @ 1..) = key_width.checked_sub(turned) else {
            return keys.refuse("rope.dimension_count", "leaves no part of a key unturned");
        };

        let (first_queries, expansion) = match keys.optional::<usize>("attention.q_lora_rank")? {
            None | Some(0) => (loader.projector(&name("q"), width, heads * key_width, "q")?, None),
            Some(_) => {
                let rank = keys.size("attention.q_lora_rank", None)?;
                let second = loader.projector(&name("q_b"), rank, heads * key_width, "q")?;
                (
                    loader.projector(&name("q_a"), width, rank, "v")?,
                    Some((loader.norm(&name("q_a_norm"), rank)?, second)),
                )
            }
        };
        let absorbed = match loader.has(&name("kv_b.weight")) && !loader.has(&name("k_b.weight")) {
            true => split_expansion(loader, &name("kv_b.weight"), heads, latent, [unturned, value_width])?,
            false => [
                loader.matrices(&name("k_b"), [unturned, latent, heads])?,
                loader.matrices(&name("v_b"), [latent, value_width, heads])?,
            ],
        };
        let shape = AttentionShape::of_one_key(heads, latent + turned, latent);
        let (piece, device) = (PIECE_TOKENS.min(tokens), [loader.device()]);
        let rank = expansion.map(|_| first_queries.rows.width);
        let mut lookback = Lookback::load(loader, block, (shape, piece), reach, rank)?;
        lookback.scale = sharpening / (key_width as f32).sqrt();
        for matrix in absorbed {
            loader.backend().reserve(Need::Projection { matrix: matrix.shape, tokens: piece * heads });
        }
        Ok(Self {
            turning,
            shape,
            lookback,
            first_queries,
            expansion,
            keys: loader.projector(&name("kv_a_mqa"), width, shape.key_width, "k")?,
            latent_norm: loader.norm(&name("kv_a_norm"), latent)?,
            absorbed,
            unturned: loader.devices.scratch(&device, "unturned", piece, heads * unturned),
            queries: loader.devices.scratch(&device, "absorbed", piece, heads * shape.key_width),
            latents: loader.devices.scratch(&device, "latents", piece, heads * latent),
            mixed: loader.scratch("mixed", heads * value_width),
            output: loader.linear(&name("output"), heads * value_width, width, tokens)?,
        })
    }
}

/// Makes the absorbed matrices from the one of older files, which has each head's rows of keys and then of values.
/// Those of the keys have to be transposed, and so are rounded again: to Q8_0 if they were quantized.
fn split_expansion(
    loader: &mut Loader,
    name: &str,
    heads: usize,
    latent: usize,
    [unturned, value_width]: [usize; 2],
) -> Result<[Matrix; 2]> {
    let tensor = loader.tensor(name, &[Some(latent), Some(heads * (unturned + value_width))])?;
    let kind = match tensor.kind {
        TensorType::F32 => TensorType::F32,
        kind if kind.is_quantized() && unturned.is_multiple_of(TensorType::Q8_0.block().0) => {
            TensorType::Q8_0
        }
        _ => TensorType::F16,
    };
    let shapes = [
        MatrixShape { kind, width: unturned, rows: heads * latent },
        MatrixShape { kind: tensor.kind, width: latent, rows: heads * value_width },
    ];
    let (row_bytes, mut made) = (tensor.kind.bytes_for(latent), [Vec::new(), Vec::new()]);
    if !loader.ledger.is_dry() {
        made = shapes.map(|shape| Vec::with_capacity(shape.bytes() as usize));
        let (mut bytes, mut rows) =
            (vec![0; (unturned + value_width) * row_bytes], vec![0.0; unturned * latent]);
        for head in 0..heads {
            loader
                .files
                .gguf
                .read(tensor.extent.part((head * bytes.len()) as u64, bytes.len() as u64), &mut bytes)?;
            let (keys, values) = bytes.split_at(unturned * row_bytes);
            tensor.kind.dequantize(keys, &mut rows);
            let columns: Vec<_> =
                (0..latent).flat_map(|column| rows[column..].iter().step_by(latent).copied()).collect();
            match kind {
                TensorType::F32 => made[0].extend(bytemuck::cast_slice(&columns)),
                TensorType::F16 => {
                    made[0].extend(columns.iter().flat_map(|&value| half::f16::from_f32(value).to_le_bytes()))
                }
                _ => quantize_q8_0(&columns, &mut made[0]),
            }
            made[1].extend(values);
        }
    }
    let [keys, values] = made;
    Ok([(shapes[0], keys), (shapes[1], values)].map(|(shape, bytes)| loader.made_matrix(name, shape, bytes)))
}

impl Layer for LatentAttention {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (&Self { shape, absorbed: [into_latent, from_latent], .. }, Step { input, output, .. }) =
            (self, step);
        let (backend, tokens) = (pass.devices.backend(step.device), input.count);
        let projections = [self.first_queries.of(tokens), self.keys.of(tokens)];
        backend.project(input, &projections);
        let [mut plain, keys] = projections.map(|projection| projection.output);
        if let Some((norm, second)) = self.expansion {
            backend.rms_norm(plain, norm, plain);
            backend.project(plain, &[second.of(tokens)]);
            plain = second.rows.take(tokens);
        }
        let (heads, latent, unturned) = (shape.heads, shape.value_width, into_latent.shape.width);
        let head = plain.width / heads;
        let turns = [
            Turn { heads: plain.split(head), norm: None, offset: unturned },
            Turn { heads: keys, norm: Some(self.latent_norm), offset: latent },
        ];
        self.turning.apply(backend, turns, plain);

        self.lookback.pick(pass, step, self.expansion.map_or(input, |_| projections[0].output))?;

        let (backend, mixed) = (pass.devices.backend(step.device), self.mixed.take(output.count));
        for piece in step.pieces(pass.runs, PIECE_TOKENS) {
            let (wanted, outputs) = (piece.wanted.clone(), piece.outputs.clone());
            let [parts, queries, latents] =
                [self.unturned, self.queries, self.latents].map(|rows| rows.take(wanted.len()));
            if queries.count > 0 {
                let (plain, parts, queries) =
                    (plain.slice(wanted).split(head), parts.split(unturned), queries.split(shape.key_width));
                backend.binary(Binary::Copy, plain.columns(0..unturned), parts.whole());
                backend.binary(
                    Binary::Copy,
                    plain.columns(unturned..head),
                    queries.columns(latent..shape.key_width),
                );
                backend.project_heads(parts, into_latent, heads, queries);
            }
            self.lookback.attend(backend, step, &piece, [keys, keys, queries, latents]);
            if queries.count > 0 {
                backend.project_heads(
                    latents.split(latent),
                    from_latent,
                    heads,
                    mixed.slice(outputs).split(mixed.width / heads),
                );
            }
        }
        backend.project(mixed, &[self.output.onto(output)]);
        Ok(())
    }
}
