//! The plan for a card that shares the host's memory, and whose kernels can read the experts where they lie.
//!
//! The experts are then planned as for the CPU alone, and the card's slab is one more thing that the host has to afford.

use super::shared_memory::{limit_cards, quietly};
use super::{BudgetOrigin, Layout, Plan, Planner, Price, Resources};
use crate::backend::gpu::{Access, Card, LOAD_ALIGNMENT};
use crate::error::Result;
use crate::gguf::Gguf;
use crate::os::{self, AnonymousMemory, MappedFile};
use crate::residency::ExpertTable;
use crate::settings::{Settings, Tier};
use crate::size::Size;

/// The settings and the resources with which the cards that can do so read in place. It is `None` if no card can.
pub(super) fn prepare(
    settings: &Settings,
    resources: &Resources,
    (gguf, table): (&Gguf, &ExpertTable),
    plan: impl Fn(&Settings, &Resources) -> Result<Plan>,
) -> Option<(Settings, Resources)> {
    let mut resources = resources.clone();
    let mut readers = Vec::new();
    let mut can_read_files = true;
    for (index, budget) in resources.cards.budgets.iter_mut().enumerate() {
        // A cap on its experts asks for slots of its own.
        let is_candidate = budget.shares_host_memory() && budget.expert_cap_bytes == u64::MAX;
        if let Some(card) = budget.card.as_ref().filter(|card| is_candidate && can_read_arena(card)) {
            can_read_files &= can_read_file(card, gguf);
            budget.reads_in_place = true;
            readers.push(index);
        }
    }
    if readers.is_empty() || table.layers.is_empty() || !are_aligned(gguf, table) {
        return None;
    }
    let all_bytes = resources.allocatable_bytes;
    limit_cards(&mut resources, &readers, all_bytes);

    let mut settings = settings.clone();
    // An arena would be a second copy of a model that is stored in memory.
    if !can_read_files && !resources.is_stored_in_memory {
        settings.tier.get_or_insert(Tier::Pinned);
    }
    let layout = quietly(|| plan(&settings, &resources)).ok()?.layout;
    // Locked pages stay, so a mapping can be read in place only if it has room for all experts.
    if layout.tier == Tier::PageCache && !(can_read_files && layout.slots.holds_all()) {
        return None;
    }
    if !layout.slots.holds_all() {
        // The cards are planned before the host, and must know that prefill will bring them experts from the disk.
        let all_but_one = table.total_bytes() - 1;
        settings.expert_ram_bytes = Some(settings.expert_ram_bytes.unwrap_or(all_but_one).min(all_but_one));
    }
    Some((settings, resources))
}

fn can_read_arena(card: &Card) -> bool {
    let page = AnonymousMemory::new(os::page_bytes() as usize, false);
    page.is_ok_and(|page| card.can_reach(&page, Access::ReadWrite))
}

fn can_read_file(card: &Card, gguf: &Gguf) -> bool {
    let page = MappedFile::new(&gguf.shards()[0].file, os::page_bytes(), false);
    page.is_ok_and(|page| card.can_reach(page.bytes(), Access::ReadOnly))
}

/// GGUF allows an alignment of 8, though 32 is usual.
fn are_aligned(gguf: &Gguf, table: &ExpertTable) -> bool {
    let mut tensors =
        table.layers.iter().flat_map(|layer| &layer.tensors).filter_map(|name| gguf.tensor(name));
    tensors.all(|tensor| tensor.extent.offset.is_multiple_of(LOAD_ALIGNMENT))
}

impl Planner<'_> {
    /// As [`plan`](Self::plan), but the slabs of the cards that read in place come out of the host's budget.
    pub fn plan_with_slabs(&self) -> Result<Plan> {
        let cards = &self.resources.cards;
        if !cards.budgets.iter().any(|card| card.reads_in_place) {
            return self.plan();
        }
        let joint_price = |layout: &Layout| {
            let price = (self.price)(layout)?;
            Ok(Price { host: price.with_cards(cards, |card| card.reads_in_place), ..price })
        };
        let Plan { layout, mut resources, price: joint, .. } =
            Planner { price: &joint_price, ..*self }.plan()?;
        let price = (self.price)(&layout)?;
        // The budget itself stays, since the sizes of a server's pools have followed from it.
        let slabs = Size(joint.host.total_bytes() - price.host.total_bytes());
        let origin = format!("{}, of which {slabs} is for a GPU that shares it", resources.budget_origin);
        resources.budget_origin = BudgetOrigin::Available(origin);
        Ok(Plan { layout, resources, price, draft_model: None })
    }
}
