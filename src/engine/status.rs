//! Where each expert is and how hot it is, for those who watch. It asks nothing of the kernel.

use serde::Serialize;

use super::Engine;

#[derive(Clone, Default)]
pub struct ExpertMap {
    /// The disk, RAM, and then each card.
    pub tier_names: Vec<String>,
    pub layers: Vec<LayerMap>,
}

#[derive(Clone, Serialize)]
pub struct LayerMap {
    /// The `N` of `blk.N`.
    block: usize,
    expert_bytes: u64,
    /// By expert: the fastest tier that has it, and the decayed count of its uses.
    tiers: Vec<u8>,
    heat: Vec<f32>,
}

impl ExpertMap {
    pub const DISK: u8 = 0;
    pub const RAM: u8 = 1;
    pub const FIRST_CARD: u8 = 2;

    /// Each tier's name, experts and bytes.
    pub fn totals(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        self.tier_names.iter().zip(0..).map(|(name, tier)| {
            let count = |layer: &LayerMap| layer.tiers.iter().filter(|&&each| each == tier).count() as u64;
            let layers = self.layers.iter();
            (
                &**name,
                layers.clone().map(count).sum(),
                layers.map(|layer| count(layer) * layer.expert_bytes).sum(),
            )
        })
    }

    /// What is left when the engine has gone.
    pub fn on_disk(&self) -> Self {
        let mut map = self.clone();
        map.layers.iter_mut().for_each(|layer| layer.tiers.fill(Self::DISK));
        map
    }
}

impl Engine {
    pub fn expert_map(&self) -> ExpertMap {
        let (table, pager) = (&self.source.table, &self.pager);
        let tier = |expert| match pager.card_of(expert) {
            Some(card) => ExpertMap::FIRST_CARD + card as u8,
            None if pager.holds(expert) => ExpertMap::RAM,
            None => ExpertMap::DISK,
        };
        let layers = table.layers.iter().enumerate().map(|(index, layer)| {
            let experts = (0..table.grid.per_layer as u32).map(|expert| table.grid.id(index, expert));
            LayerMap {
                block: layer.block,
                expert_bytes: layer.expert_bytes(),
                tiers: experts.clone().map(tier).collect(),
                heat: experts
                    .map(|expert| (pager.recent_uses(expert) as f32 * 100.0).round() / 100.0)
                    .collect(),
            }
        });
        let cards = self.plan.resources.cards.budgets.iter().map(|card| format!("CUDA{}", card.ordinal));
        let tier_names = ["disk".into(), "RAM".into()].into_iter().chain(cards).collect();
        ExpertMap { tier_names, layers: layers.collect() }
    }
}
