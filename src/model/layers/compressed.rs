//! Compressed attention. All heads share one key, which is also the value. A token sees a window of positions, and
//! beyond that only summaries of whole blocks.

use super::{Layer, Linear, Lookback, Pass, Projector, Reach, Step, Summary, SummaryConfig, Turning};
use crate::backend::{AttentionShape, Matrix, Need, Norm, Rows, Turn};
use crate::error::Result;
use crate::model::Loader;
use crate::model::memory::Memory;

#[derive(Clone, Copy)]
pub struct CompressedConfig {
    pub reach: Reach,
    pub summary: Option<SummaryConfig>,
    /// The values have turned as the keys did, so the outputs are turned back by the second.
    pub turnings: [Turning; 2],
}

pub struct CompressedAttention {
    turnings: [Turning; 2],
    /// The queries' latent, and the key.
    inputs: [Projector; 2],
    queries: Projector,
    /// Of the latent, of each query, and of the key.
    norms: [Norm; 3],
    summary: Option<Summary>,
    lookback: Lookback,
    mixed: Rows,
    /// A matrix for each group of heads, and what they give.
    narrowing: Matrix,
    narrowed: Rows,
    output: Linear,
}

impl CompressedAttention {
    pub fn load(loader: &mut Loader, block: usize, config: CompressedConfig) -> Result<Self> {
        let size = |key: &str| loader.keys.size(&format!("attention.{key}"), None);
        let (heads, head, rank) = (size("head_count")?, size("key_length")?, size("q_lora_rank")?);
        let (groups, narrow) = (size("output_group_count")?, size("output_lora_rank")?);
        if heads % groups != 0 {
            return loader.keys.refuse("attention.output_group_count", "must divide attention.head_count");
        } else if (size("head_count_kv")?, size("value_length")?) != (1, head) {
            return loader.keys.refuse("attention.value_length", "must be that of the one key");
        }
        let (width, tokens, name) =
            (loader.width, loader.batch, |part: &str| format!("blk.{block}.attn_{part}"));
        let shape = AttentionShape::of_one_key(heads, head, head);
        let summarize = |config: SummaryConfig| {
            let lines = |shape| Memory::Lines { shape, window: None, ratio: config.ratio };
            Summary::load(loader, block, config, (heads, head), lines)
        };
        let summary = config.summary.map(summarize).transpose()?;
        let mut lookback = Lookback::load(loader, block, (shape, tokens), config.reach, Some(rank))?;
        lookback.far = summary.as_ref().map(|summary| summary.memory);
        lookback.sinks = Some(loader.vector(&name("sinks.weight"), &[heads])?);
        let narrowing =
            loader.matrix(&name("output_a"), heads / groups * head, groups * narrow, 0..groups * narrow)?;
        loader.backend().reserve(Need::Projection { matrix: narrowing.shape, tokens: tokens * groups });
        Ok(Self {
            turnings: config.turnings,
            inputs: [
                loader.projector(&name("q_a"), width, rank, "v")?,
                loader.projector(&name("kv"), width, head, "k")?,
            ],
            queries: loader.projector(&name("q_b"), rank, heads * head, "q")?,
            norms: [
                loader.norm(&name("q_a_norm"), rank)?,
                loader.plain_norm(head)?,
                loader.norm(&name("kv_a_norm"), head)?,
            ],
            summary,
            lookback,
            mixed: loader.scratch("mixed", heads * head),
            narrowing,
            narrowed: loader.scratch("ungated", groups * narrow),
            output: loader.linear(&name("output_b"), groups * narrow, width, tokens)?,
        })
    }
}

impl Layer for CompressedAttention {
    fn forward(&self, pass: &mut Pass, step: Step) -> Result<()> {
        let (&Self { turnings: [turning, back], norms, .. }, tokens) = (self, step.input.count);
        let (backend, projections) =
            (pass.devices.backend(step.device), self.inputs.map(|input| input.of(tokens)));
        let ([latent, keys], queries) = (projections.map(|each| each.output), self.queries.rows.take(tokens));
        backend.project(step.input, &projections);
        backend.rms_norm(latent, norms[0], latent);
        backend.project(latent, &[self.queries.of(tokens)]);
        let (head, offset) = (keys.width, turning.offset(keys.width));
        let turns = [(queries.split(head), 1), (keys, 2)].map(|(heads, norm)| Turn {
            heads,
            norm: Some(norms[norm]),
            offset,
        });
        turning.apply(backend, turns, queries);
        self.summary.iter().for_each(|summary| summary.store(backend, step, pass.runs));
        self.lookback.pick(pass, step, latent)?;

        let (backend, wanted) = (pass.devices.backend(step.device), step.output.count);
        let (mixed, narrowed) = (self.mixed.take(wanted), self.narrowed.take(wanted));
        for piece in step.pieces(pass.runs, self.lookback.most_tokens(step)) {
            let (queries, output) = (queries.slice(piece.wanted.clone()), mixed.slice(piece.outputs.clone()));
            self.lookback.attend(backend, step, &piece, [keys, keys, queries, output]);
        }
        back.apply_to_one(
            backend,
            Turn { heads: mixed.split(head), norm: None, offset },
            tokens - wanted..tokens,
        );
        let groups = mixed.width / self.narrowing.shape.width;
        backend.project_heads(
            mixed.split(mixed.width / groups),
            self.narrowing,
            groups,
            narrowed.split(narrowed.width / groups),
        );
        backend.project(narrowed, &[self.output.onto(step.output)]);
        Ok(())
    }
}
