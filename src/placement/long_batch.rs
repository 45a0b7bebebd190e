//! Chooses how many tokens of a prompt go through the model layer by layer.

use super::gpus::GpuPlanner;
use super::{Layout, Planner};
use crate::error::Result;

/// At this size, computing takes longer than moving every expert once, over most links and from most disks.
const USUAL_LONG_BATCH: usize = 8192;
/// Unless the user chose its size, a long batch may take each device's budget divided by this. On a card it may also
/// take no more than half of what is left for experts.
const BUDGET_DIVISOR: u64 = 8;

impl Planner<'_> {
    /// The layout has its stages and its batch size, and if experts are paged, the fewest host slots.
    pub(super) fn choose_long_batch(&self, layout: &Layout, gpus: Option<&GpuPlanner>) -> Result<usize> {
        let is_paged =
            !layout.slots.holds_all() && !gpus.map_or(Ok(false), |gpus| gpus.hold_all_experts(layout))?;
        // A trace is written pass by pass.
        if self.settings.trace || !(is_paged || layout.gpus.streaming_cards() > 0) {
            return Ok(0);
        }
        let without = (self.price)(layout)?;
        let is_chosen = self.settings.long_batch.is_some();
        let mut chunks =
            self.settings.long_batch.unwrap_or(USUAL_LONG_BATCH).min(layout.context).div_ceil(layout.batch);
        while chunks > 1 {
            let long_batch = layout.context.min(chunks * layout.batch);
            let price = (self.price)(&Layout { long_batch, ..layout.clone() })?;
            let host_bytes = price.host.total_bytes() - without.host.total_bytes();
            let suits_host = self.resources.affords(&price.host)
                && (is_chosen || host_bytes <= self.resources.allocatable_bytes / BUDGET_DIVISOR);
            let suits_cards = self.resources.cards.budgets.iter().enumerate().all(|(index, card)| {
                let before = without.gpus[index].total_bytes();
                let left_bytes = card.budget_bytes.saturating_sub(before);
                let allowed = if is_chosen {
                    left_bytes
                } else {
                    (left_bytes / 2).min(card.budget_bytes / BUDGET_DIVISOR)
                };
                price.gpus[index].total_bytes() - before <= allowed
            });
            if suits_host && suits_cards {
                return Ok(long_batch);
            }
            chunks = chunks.div_ceil(2);
        }
        Ok(0)
    }
}
