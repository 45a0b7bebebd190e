//! DeepSeek-V3.2 and GLM-5: DeepSeek-V3's layers, with an indexer that selects the positions which each token attends to.

use super::deepseek2::add_rope;
use crate::backend::RopePairing;
use crate::error::Result;
use crate::model::layers::{AttentionSpan, CompressorConfig, FfnConfig, IndexerConfig, LatentAttention};
use crate::model::{Blueprint, Loader};

/// A GLM file with a context this long and no list of its indexers is of GLM-5.2, in which most
/// blocks share an earlier block's indexer.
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
    let latent = add_rope(&mut blueprint, loader)?;
    let pattern = IndexerConfig::read_pattern(loader, 1)?;
    // The indexer may pair its values otherwise than the attention does.
    let mut rope = latent.rope;
    rope.style.pairing = pairing;
    let keys = CompressorConfig {
        layer_norm: Some("indexer.k_norm"),
        ..CompressorConfig::new(1, "indexer.attn_k", rope)
    };
    let mtp_block = loader.blocks()?.end;
    for block in loader.blocks_with_draft()? {
        let has_indexer = loader.keys.entry(block, "attention.indexer.types")?;
        let span = match has_indexer.unwrap_or(!shares || block < 2 || block % 4 == 2) {
            // As in llama.cpp, the MTP block attends to all positions. That changes only which tokens are drafted.
            _ if block == mtp_block => {
                loader.ignore(&format!("blk.{block}.indexer."));
                AttentionSpan::Dense { window: None }
            }
            true => AttentionSpan::Indexed(IndexerConfig { pattern, keys, rope }),
            false => AttentionSpan::SharedIndex(pattern),
        };
        blueprint.push(loader, block, "attn_norm", |loader, _| {
            LatentAttention::load(loader, block, latent, span)
        })?;
        let ffn = FfnConfig::RAW_SIGMOID;
        blueprint.push_ffn(loader, block, "ffn_norm", ffn)?;
    }
    Ok(blueprint)
}
