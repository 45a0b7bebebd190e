//! The plan for a card whose memory is a part of the host's, as an integrated GPU's is.
//!
//! Such a card's slab comes out of the host's budget. If it can, it reads the experts [in place](super::in_place).
//! Otherwise it gets slots of its own, and the host keeps no second copy of the experts in those, unless the settings
//! ask for a tier or a cap of their own.

use tracing::subscriber::{NoSubscriber, with_default};

use super::{BudgetOrigin, Plan, Resources, in_place};
use crate::backend::gpu::MAX_UPLOAD_JOBS;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::ledger::Item;
use crate::residency::{ExpertTable, Slots};
use crate::settings::Settings;
use crate::size::Size;

/// `plan` plans as if each device had memory of its own.
pub fn plan_sharing_memory(
    settings: &Settings,
    resources: &Resources,
    (gguf, table): (&Gguf, &ExpertTable),
    plan: impl Fn(&Settings, &Resources) -> Result<Plan>,
) -> Result<Plan> {
    let plan_all =
        |settings: &Settings, resources: &Resources| plan_with_copies(settings, resources, table, &plan);
    match in_place::prepare(settings, resources, (gguf, table), plan_all) {
        Some((settings, resources)) => plan_all(&settings, &resources),
        None => plan_all(settings, resources),
    }
}

/// Runs a draft of a plan, whose notices are not given.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    with_default(NoSubscriber::default(), work)
}

/// Divides the memory between the host and the cards that share it and have slots of their own.
fn plan_with_copies(
    settings: &Settings,
    resources: &Resources,
    table: &ExpertTable,
    plan: impl Fn(&Settings, &Resources) -> Result<Plan>,
) -> Result<Plan> {
    let budgets = &resources.cards.budgets;
    let has_copies = |&card: &usize| budgets[card].shares_host_memory() && !budgets[card].reads_in_place;
    let sharing: Vec<usize> = (0..budgets.len()).filter(has_copies).collect();
    if sharing.is_empty() {
        return plan(settings, resources);
    }
    let draft = |settings: &Settings, resources: &Resources| quietly(|| plan(settings, resources));
    let shared_bytes =
        |plan: &Plan| sharing.iter().map(|&card| plan.price.gpus[card].total_bytes()).sum::<u64>();
    let with_host_experts = |bytes: u64| {
        let is_free =
            settings.expert_ram_bytes.is_none() && settings.tier.is_none() && bytes < table.total_bytes();
        Settings {
            expert_ram_bytes: if is_free { Some(bytes) } else { settings.expert_ram_bytes },
            ..settings.clone()
        }
    };
    // The host needs slots for the experts that are on their way to a card or back.
    let transit_bytes = Slots::smallest_budget(table).saturating_mul(MAX_UPLOAD_JOBS as u64 / 2);
    let least = with_host_experts(transit_bytes);

    // First the cards may have all that the host can spare.
    let mut resources = resources.clone();
    let all_bytes = resources.allocatable_bytes;
    limit_cards(&mut resources, &sharing, all_bytes);
    let host_bytes = draft(&least, &resources)?.price.host.total_bytes();
    limit_cards(&mut resources, &sharing, all_bytes.saturating_sub(host_bytes));
    let first = draft(&least, &resources)?;

    // Then the host gets what they leave.
    let held_bytes: u64 = sharing.iter().map(|&card| first.price.gpus[card].bytes(Item::Experts)).sum();
    let settings =
        with_host_experts(table.total_bytes().saturating_sub(held_bytes).saturating_add(transit_bytes));
    let mut taken_bytes = shared_bytes(&first);
    if shared_bytes(&draft(&settings, &less_for_host(&resources, taken_bytes))?) > taken_bytes {
        taken_bytes = sharing.iter().map(|&card| resources.cards.budgets[card].budget_bytes).sum();
    }
    plan(&settings, &less_for_host(&resources, taken_bytes))
}

/// Lowers these cards' budgets to equal shares of `bytes`.
pub(super) fn limit_cards(resources: &mut Resources, cards: &[usize], bytes: u64) {
    let share = bytes / cards.len() as u64;
    for &card in cards {
        let budget = &mut resources.cards.budgets[card];
        if budget.budget_bytes > share {
            budget.budget_bytes = share;
            budget.budget_reason = "what the host can spare of the memory that they share".into();
        }
    }
}

fn less_for_host(resources: &Resources, taken_bytes: u64) -> Resources {
    let mut lowered = resources.clone();
    lowered.budget_bytes = resources.budget_bytes.saturating_sub(taken_bytes);
    lowered.allocatable_bytes = resources.allocatable_bytes.saturating_sub(taken_bytes);
    lowered.cards.shared_bytes += resources.budget_bytes - lowered.budget_bytes;
    let whole = format!("{} ({})", Size(resources.budget_bytes), resources.budget_origin);
    lowered.budget_origin =
        BudgetOrigin::Available(format!("{whole}, less {} for a GPU that shares it", Size(taken_bytes)));
    lowered
}
