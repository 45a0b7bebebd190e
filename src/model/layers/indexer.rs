//! The indexer of sparse attention: a small attention of its own, whose scores pick the blocks that a token sees.

use super::{Piece, Projector, Step, Summary, SummaryConfig, Turning};
use crate::backend::{AttentionShape, Backend, Need, Norm, PAGE, Pick, Rows, Sight, Turn};
use crate::error::Result;
use crate::model::memory::Memory;
use crate::model::{Loader, Run};

#[derive(Clone, Copy)]
pub struct IndexerConfig {
    pub sight: Sight,
    pub keys: SummaryConfig,
    /// Of the queries.
    pub turning: Turning,
}

impl IndexerConfig {
    /// Whole blocks of `ratio` positions, up to `top_k` positions in all, and those after the last block.
    pub fn sight(loader: &Loader, ratio: usize) -> Result<Sight> {
        let top_k = loader.keys.size("attention.indexer.top_k", None)?;
        if !PAGE.is_multiple_of(ratio) || top_k < ratio {
            let why =
                format_args!("is for blocks of {ratio}, which must divide {PAGE} and be no larger than it");
            return loader.keys.refuse("attention.indexer.top_k", why);
        }
        Ok(Sight { window: None, ratio, most: top_k / ratio, spread: ratio })
    }
}

pub struct Indexer {
    config: IndexerConfig,
    keys: Summary,
    queries: Projector,
    query_norm: Option<Norm>,
    weights: Option<Projector>,
    head_width: usize,
}

impl Indexer {
    /// Its queries come from the attention's own latent of this width, with a weight for each head, or else from the
    /// layer's input, with a norm.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        config: IndexerConfig,
        latent: Option<usize>,
    ) -> Result<Self> {
        let size = |key: &str| loader.keys.size(&format!("attention.indexer.{key}"), None);
        let (heads, head_width, width) = (size("head_count")?, size("key_length")?, loader.width);
        if head_width < config.turning.angles.width || !head_width.is_multiple_of(8) {
            let why = "must be a multiple of 8, and at least rope.dimension_count";
            return loader.keys.refuse("attention.indexer.key_length", why);
        }
        let name = |part: &str| format!("blk.{block}.indexer.{part}");
        let (source, source_width) = latent.map_or(("q_proj", width), |rank| ("attn_q_b", rank));
        let index = |shape| Memory::Index { shape, ratio: config.sight.ratio };
        loader
            .backend()
            .reserve(Need::Lines { shape: AttentionShape::of_one_key(1, head_width, 0), tokens: 0 });
        Ok(Self {
            config,
            keys: Summary::load(loader, block, config.keys, (heads, head_width), index)?,
            queries: loader.projector(&name(source), source_width, heads * head_width, "index queries")?,
            query_norm: latent.is_none().then(|| loader.norm(&name("q_norm"), head_width)).transpose()?,
            weights: latent
                .map(|_| loader.projector(&name("proj"), width, heads, "index weights"))
                .transpose()?,
            head_width,
        })
    }

    /// Stores the step's keys. With `picks`, it fills the row of each token that has an output and must pick.
    pub fn forward(
        &self,
        backend: &mut dyn Backend,
        step: Step,
        runs: &[Run],
        source: Rows,
        picks: Option<Rows>,
    ) {
        self.keys.store(backend, step, runs);
        let (IndexerConfig { sight, turning, .. }, Some(picks)) = (self.config, picks) else { return };
        let rows = step.input.count - step.output.count..step.input.count;
        let (queries, weights) =
            (self.queries.of(rows.len()), self.weights.map(|weights| weights.of(rows.len())));
        backend.project(source.slice(rows.clone()), &[queries]);
        weights.iter().for_each(|&weights| backend.project(step.input.slice(rows.clone()), &[weights]));
        let heads = queries.output.split(self.head_width);
        turning.apply_to_one(
            backend,
            Turn { heads, norm: self.query_norm, offset: turning.offset(heads.width) },
            rows,
        );

        let cache = step.batch.caches.get(self.keys.memory);
        for Piece { run, position, rows, wanted, outputs } in step.pieces(runs, Pick::MAX_TOKENS) {
            if !wanted.is_empty() && sight.must_pick(position + rows.len()) {
                backend.pick(&Pick {
                    keys: cache.lines_of(run),
                    sight,
                    position: position + wanted.start - rows.start,
                    queries: queries.output.slice(outputs.clone()),
                    weights: weights.map(|weights| weights.output.slice(outputs)),
                    scores: cache.scores.expect("it is an index").take(wanted.len()),
                    picks: picks.slice(wanted),
                });
            }
        }
    }
}
