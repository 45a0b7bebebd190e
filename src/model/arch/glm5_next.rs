//! GLM-5.3-Flash: Kimi Linear's layers between hyper-connections, with an indexer that picks blocks of positions.

use crate::backend::Scoring;
use crate::error::Result;
use crate::model::layers::{
    DeltaAttention, FfnConfig, IndexerConfig, LatentAttention, LatentConfig, Mixing, Reach, Streams,
    SummaryConfig,
};
use crate::model::{Blueprint, Loader};

const KEY_EPSILON: f32 = 1e-6;

pub fn build(loader: &mut Loader) -> Result<Blueprint> {
    let mut blueprint = Blueprint::new(loader)?;
    blueprint.streams = Some(Streams::read(loader, Mixing::Balanced { head_is_mean: true })?);
    let (latent, ratio) =
        (LatentConfig::unturned(loader)?, loader.keys.size("attention.indexer.kpool", None)?);
    if ratio == 1 || loader.keys.optional("attention.indexer.kpool_select_tail")? == Some(false) {
        return loader.keys.refuse("attention.indexer.kpool", "must be above 1, and kpool_select_tail true");
    }
    let (turning, sight) = (latent.turning, IndexerConfig::sight(loader, ratio)?);
    let keys = SummaryConfig {
        layer_norm: Some("indexer.k_norm"),
        gates: Some("indexer_compressor"),
        ..SummaryConfig::new(ratio, "indexer.attn_k", turning)
    };
    for block in loader.blocks()? {
        let reach = match loader.keys.entry(block, "attention.indexer.types")? {
            Some(false) => Reach::Shared(sight),
            _ => Reach::Indexed(IndexerConfig { sight, keys, turning }),
        };
        match loader.keys.entry(block, "attention.head_count_kv")? {
            Some(0usize) => blueprint.push(loader, block, "attn_norm", |loader, _| {
                DeltaAttention::load(loader, block, Some(KEY_EPSILON))
            })?,
            _ => blueprint.push(loader, block, "attn_norm", |loader, _| {
                LatentAttention::load(loader, block, latent, reach)
            })?,
        };
        let ffn = FfnConfig { scoring: Scoring::Sigmoid, normalize: false, ..FfnConfig::USUAL };
        blueprint.push_ffn(loader, block, "ffn_norm", ffn.clamped(loader, block)?)?;
    }
    Ok(blueprint)
}
