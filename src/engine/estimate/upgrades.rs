//! What one more step of RAM, VRAM or disk speed would buy. A step of memory is planned anew, by the real set-up.

use super::{Estimate, Estimator, Speeds, Work};
use crate::backend::gpu::KernelTypes;
use crate::error::Result;
use crate::placement::{Cards, Plan, Resources, quietly};
use crate::settings::{GpuSettings, Settings};
use crate::size::GIB;

/// The card that is imagined for a machine that has none.
const FIRST_CARD_BYTES: u64 = 16 * GIB;
const DISK_FACTOR: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Ram,
    /// That of the first card.
    Vram,
    Disk,
}

pub struct Upgrade {
    pub resource: Resource,
    /// The new budget, or the disk's new bytes a second.
    pub bytes: u64,
    pub estimate: Estimate,
}

/// The first size that memory is sold in, such as 16, 24, 32 or 48 GiB, which is at least a quarter more than `bytes`.
fn next_size(bytes: u64) -> u64 {
    let least = bytes.saturating_add(bytes / 4);
    let power = least.checked_next_power_of_two().unwrap_or(least);
    if power / 4 * 3 >= least { power / 4 * 3 } else { power }
}

fn with_more_vram(settings: &Settings, plan: &Plan) -> Option<Resources> {
    let mut resources = plan.resources.clone();
    match resources.cards.budgets.first_mut() {
        Some(card) if card.budget_bytes == 0 || card.expert_cap_bytes < u64::MAX => return None,
        Some(card) => card.budget_bytes = next_size(card.budget_bytes),
        None => {
            let gpus = GpuSettings { vram_bytes: vec![FIRST_CARD_BYTES], ..settings.gpus.clone() };
            resources.cards = quietly(|| Cards::open(&gpus, &KernelTypes::supported(), true)).ok()?;
        }
    }
    (!resources.cards.budgets.is_empty()).then_some(resources)
}

impl Estimator<'_> {
    /// A step is left out if the plan has all that it can use of that resource.
    pub fn upgrades(&mut self, settings: &Settings, plan: &Plan, speeds: &Speeds) -> Vec<Upgrade> {
        let work = Work::new(self.source, plan);
        let mut upgrades = Vec::new();
        // Such a card's slab has been taken off the host's budget already, and would be taken off again.
        let can_plan_again = !plan.resources.cards.budgets.iter().any(|card| card.shares_host_memory());
        let mut add = |resource, bytes, estimate: Result<Estimate>| {
            upgrades.extend(estimate.map(|estimate| Upgrade { resource, bytes, estimate }));
        };
        if can_plan_again && work.reads_the_disk() && settings.expert_ram_bytes.is_none() {
            let bytes = next_size(plan.resources.budget_bytes);
            let mut resources = plan.resources.clone();
            resources.budget_bytes = bytes;
            resources.allocatable_bytes = bytes;
            add(Resource::Ram, bytes, self.estimate_with(settings, &resources));
        }
        if can_plan_again
            && !work.is_all_on_cards()
            && let Some(resources) = with_more_vram(settings, plan)
        {
            add(
                Resource::Vram,
                resources.cards.budgets[0].budget_bytes,
                self.estimate_with(settings, &resources),
            );
        }
        if let Some(speed) = speeds.disk.map(|speed| speed * DISK_FACTOR) {
            let speeds = Speeds { disk: Some(speed), ..speeds.clone() };
            add(Resource::Disk, speed as u64, Ok(Estimate::new(&work, &speeds, &self.routing)));
        }
        upgrades
    }

    fn estimate_with(&mut self, settings: &Settings, resources: &Resources) -> Result<Estimate> {
        let plan = quietly(|| self.source.plan_for(settings, resources))?;
        Ok(self.estimate(&plan)?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_leads_to_the_next_size_that_is_sold() {
        assert_eq!([7, 11, 16, 23, 24, 60].map(|size| next_size(size * GIB) / GIB), [12, 16, 24, 32, 32, 96]);
        assert_eq!(next_size(u64::MAX), u64::MAX);
    }
}
