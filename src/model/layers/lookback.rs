//! What every kind of attention ends in: store the keys and values, and attend to all of them or to the picked ones.

use super::{Indexer, IndexerConfig, Pass, Piece, Step};
use crate::backend::{Attend, AttendPicked, AttentionShape, Backend, Device, Need, Rows, Sight, Vector};
use crate::error::Result;
use crate::model::Loader;
use crate::model::memory::{Memory, MemoryId};

/// Which earlier positions a token sees.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "it is copied only at load")]
pub enum Reach {
    /// All, or those of a window, which counts its own.
    Dense(Option<usize>),
    /// All that are in sight. The far ones must be stored apart.
    Unpicked(Sight),
    /// Those that the layer's own indexer picks.
    Indexed(IndexerConfig),
    /// Those that the last indexer picked.
    Shared(Sight),
}

enum Picker {
    Nobody,
    Own(Box<Indexer>),
    /// The picks are on this device.
    Earlier(Device),
}

pub struct Lookback {
    shape: AttentionShape,
    reach: Reach,
    pub scale: f32,
    pub sinks: Option<Vector>,
    memory: MemoryId,
    /// The far lines, if they are not the positions' own.
    pub far: Option<MemoryId>,
    picker: Picker,
    picks: Rows,
}

impl Reach {
    fn sight(self) -> Option<Sight> {
        match self {
            Self::Dense(_) => None,
            Self::Unpicked(sight) | Self::Shared(sight) | Self::Indexed(IndexerConfig { sight, .. }) => {
                Some(sight)
            }
        }
    }
}

impl Lookback {
    /// For up to `tokens` in a piece. An indexer's queries come from a `latent` of that width, or from the input.
    pub fn load(
        loader: &mut Loader,
        block: usize,
        (shape, tokens): (AttentionShape, usize),
        reach: Reach,
        latent: Option<usize>,
    ) -> Result<Self> {
        let (need, memory) = match (reach, reach.sight().and_then(|sight| sight.window)) {
            (Reach::Dense(window), _) => {
                (Need::Attention { shape, tokens }, Memory::Attention { shape, window })
            }
            (_, window) => (Need::Lines { shape, tokens }, Memory::Lines { shape, window, ratio: 1 }),
        };
        loader.backend().reserve(need);
        let device = loader.device();
        let (picker, picks) = match reach {
            Reach::Dense(_) | Reach::Unpicked(_) => (Picker::Nobody, loader.scratch("picks", 0)),
            Reach::Indexed(config) => {
                loader.picks_device = Some(device);
                let indexer = Indexer::load(loader, block, config, latent)?;
                (Picker::Own(Box::new(indexer)), loader.scratch("picks", config.sight.most))
            }
            Reach::Shared(sight) => {
                let Some(holder) = loader.picks_device.replace(device) else {
                    return loader.keys.refuse(
                        "attention.indexer.types",
                        "has no indexer before the first block that shares one",
                    );
                };
                loader.ignore(&format!("blk.{block}.indexer"));
                for end in [holder, device].into_iter().filter(|_| holder != device) {
                    loader.devices.backend(end).reserve(Need::Transfer { floats: loader.batch * sight.most });
                }
                (Picker::Earlier(holder), loader.scratch("picks", sight.most))
            }
        };
        let (scale, memory) = ((shape.key_width as f32).sqrt().recip(), loader.remember(memory));
        Ok(Self { shape, reach, scale, sinks: None, memory, far: None, picker, picks })
    }

    pub fn most_tokens(&self, step: Step) -> usize {
        step.batch.caches.get(self.memory).most_tokens()
    }

    /// Settles what the step's tokens see. `source` is what an indexer's queries come from.
    pub fn pick(&self, pass: &mut Pass, step: Step, source: Rows) -> Result<()> {
        let any_must = |sight: &Sight| pass.runs.iter().any(|run| sight.must_pick(run.position + run.tokens));
        let picks = self.reach.sight().filter(any_must).map(|_| self.picks.take(step.input.count));
        match (&self.picker, picks) {
            (Picker::Own(indexer), _) => {
                indexer.forward(pass.devices.backend(step.device), step, pass.runs, source, picks)
            }
            (&Picker::Earlier(holder), Some(picks)) => pass.devices.copy(picks, holder, step.device)?,
            _ => {}
        }
        Ok(())
    }

    /// The keys and values are those of the whole step, and the queries and the output those of the piece.
    pub fn attend(
        &self,
        backend: &mut dyn Backend,
        step: Step,
        piece: &Piece,
        [keys, values, queries, output]: [Rows; 4],
    ) {
        let (&Self { shape, scale, sinks, .. }, &Piece { run, position, .. }) = (self, piece);
        let [keys, values] = [keys, values].map(|rows| rows.slice(piece.rows.clone()));
        let near = step.batch.caches.get(self.memory).lines_of(run);
        let Some(sight) = self.reach.sight() else {
            let window = if let Reach::Dense(Some(window)) = self.reach { window } else { usize::MAX };
            let (cache, pages) = (near.cache, near.pages);
            return backend.attend(&Attend {
                shape,
                scale,
                cache,
                pages,
                window,
                sinks,
                position,
                keys,
                values,
                queries,
                output,
            });
        };
        backend.store_lines(near, position, keys, values);
        if queries.count > 0 {
            backend.attend_picked(&AttendPicked {
                scale,
                sight,
                near,
                far: self.far.map_or(near, |far| step.batch.caches.get(far).lines_of(run)),
                picks: sight.must_pick(position + keys.count).then(|| self.picks.slice(piece.wanted.clone())),
                sinks,
                position: position + keys.count - queries.count,
                queries,
                output,
            });
        }
    }
}
