//! Hash routing: a table gives each token its experts, and the router only weighs them.

use crate::backend::{Device, Devices, Need, Rows};
use crate::error::{Result, fail};
use crate::ledger::Item;
use crate::model::Loader;
use crate::residency::Grid;

pub struct HashTable {
    /// `top_k` for each token of the vocabulary.
    experts: Vec<u32>,
    device: Device,
    /// Those of a batch, each as the bits of a float.
    given: Rows,
}

impl HashTable {
    pub fn load(loader: &mut Loader, block: usize) -> Result<Self> {
        let (Grid { per_layer, top_k, .. }, name) =
            (loader.table.grid, format!("blk.{block}.ffn_gate_tid2eid.weight"));
        let vocabulary = loader.rows_of("token_embd", loader.width)?;
        let experts = loader.integers(&name, &[top_k, vocabulary])?;
        loader.ledger.count(Item::DenseWeights, (top_k * vocabulary * size_of::<u32>()) as u64);
        let is_sound = |own: &[u32]| {
            (0..top_k).all(|at| (own[at] as usize) < per_layer && !own[..at].contains(&own[at]))
        };
        if let Some(token) = experts.chunks(top_k).position(|own| !is_sound(own)) {
            fail!(
                Model,
                "{name} does not give token {token} {top_k} different experts of {per_layer}; download the model again"
            );
        }
        let floats = loader.batch * top_k;
        loader.backend().reserve(Need::Transfer { floats });
        Ok(Self { experts, device: loader.device(), given: loader.scratch("given", top_k) })
    }

    pub fn experts_of<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        let top_k = self.given.width;
        tokens.iter().flat_map(move |&token| &self.experts[token as usize * top_k..][..top_k]).copied()
    }

    /// Tells the router's device the tokens' experts.
    pub fn give(&self, devices: &mut Devices, tokens: &[u32]) -> Result<Rows> {
        let given = self.given.take(tokens.len());
        devices.backend(self.device).write(given, &mut |cells| {
            cells
                .iter_mut()
                .zip(self.experts_of(tokens))
                .for_each(|(cell, expert)| *cell = f32::from_bits(expert));
            Ok(())
        })?;
        Ok(given)
    }
}
