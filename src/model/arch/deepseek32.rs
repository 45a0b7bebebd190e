//! DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers, with an indexer that picks the positions which each token sees.

use super::deepseek2::add_rotary;
use crate::backend::{RopePairing, Scoring};
use crate::error::Result;
use crate::model::layers::{FfnConfig, IndexerConfig, LatentAttention, Reach, SummaryConfig};
use crate::model::{Blueprint, Loader};

/// A GLM file with a context this long and no list of its indexers is of GLM-5.2, which shares most.
const SHARING_CONTEXT: usize = 1 << 20;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    build_with(loader, RopePairing::Halves, false)
}

pub fn build_glm(loader: &mut Loader) -> Result<Blueprint> {
    let shares = loader.keys.required::<usize>("context_length")? >= SHARING_CONTEXT;
    build_with(loader, RopePairing::Adjacent, shares)
}

fn build_with(loader: &mut Loader, pairing: RopePairing, shares: bool) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    let latent = add_rotary(&mut blueprint, loader)?;
    let (mut turning, sight) = (latent.turning, IndexerConfig::sight(loader, 1)?);
    turning.style.pairing = pairing;
    let keys = SummaryConfig {
        layer_norm: Some("indexer.k_norm"),
        ..SummaryConfig::new(1, "indexer.attn_k", turning)
    };
    for block in loader.blocks()? {
        let has_indexer = loader.keys.entry(block, "attention.indexer.types")?;
        let reach = match has_indexer.unwrap_or(!shares || block < 2 || block % 4 == 2) {
            true => Reach::Indexed(IndexerConfig { sight, keys, turning }),
            false => Reach::Shared(sight),
        };
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            LatentAttention::load(loader, block, latent, reach)
        })?;
        let ffn = FfnConfig { scoring: Scoring::Sigmoid, normalize: false, ..FfnConfig::USUAL };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
    }
    Ok(blueprint)
}
