//! A snapshot of where each expert is and how hot it is. It comes from the pager's own tables, so taking one makes no
//! system call.

use serde::Serialize;

use super::Engine;
use crate::residency::ExpertId;

#[derive(Clone, Default)]
pub struct ExpertMap {
    /// The names of the tiers, by their numbers: the disk, RAM, and then each card.
    pub tier_names: Vec<String>,
    pub layers: Vec<LayerMap>,
}

/// The experts of one routed layer.
#[derive(Clone, Serialize)]
pub struct LayerMap {
    /// The `N` of `blk.N`.
    pub block: usize,
    /// The size of one expert.
    pub expert_bytes: u64,
    /// For each expert, the number of the fastest tier that has it.
    pub tiers: Vec<u8>,
    /// For each expert, the decayed count of its uses, rounded to two decimals.
    pub heat: Vec<f32>,
}

impl ExpertMap {
    pub const DISK: u8 = 0;
    pub const RAM: u8 = 1;
    pub const FIRST_CARD: u8 = 2;

    /// For each tier: its name, its number of experts, and their bytes.
    pub fn totals(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.tier_names.iter().zip(0..).map(|(name, tier)| {
            let mut experts = 0;
            let mut bytes = 0;
            for layer in &self.layers {
                let count = layer.tiers.iter().filter(|&&each| each == tier).count() as u64;
                experts += count;
                bytes += count * layer.expert_bytes;
            }
            (name.as_str(), experts, bytes)
        })
    }

    /// The same map with every expert on disk, as it is once the engine has been dropped.
    pub fn on_disk(&self) -> Self {
        let mut map = self.clone();
        for layer in &mut map.layers {
            layer.tiers.fill(Self::DISK);
        }
        map
    }
}

impl Engine {
    pub fn expert_map(&self) -> ExpertMap {
        let table = &self.source.table;
        let heat = |expert| (self.pager.recent_uses(expert) as f32 * 100.0).round() / 100.0;
        let layers = table.layers.iter().enumerate().map(|(index, layer)| {
            let experts = (0..table.grid.per_layer as u32).map(|expert| table.grid.id(index, expert));
            LayerMap {
                block: layer.block,
                expert_bytes: layer.expert_bytes(),
                tiers: experts.clone().map(|expert| self.tier_of(expert)).collect(),
                heat: experts.map(heat).collect(),
            }
        });
        let mut tier_names = vec!["disk".into(), "RAM".into()];
        tier_names.extend(self.plan.resources.cards.budgets.iter().map(|card| card.device_name()));
        ExpertMap { tier_names, layers: layers.collect() }
    }

    fn tier_of(&self, expert: ExpertId) -> u8 {
        match self.pager.card_of(expert) {
            Some(card) => ExpertMap::FIRST_CARD + card as u8,
            None if self.pager.holds(expert) => ExpertMap::RAM,
            None => ExpertMap::DISK,
        }
    }
}
