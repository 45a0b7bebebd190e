//! Decides what goes where, from a model's sizes, the machine and the settings.
//!
//! The sizes are not estimated. Each candidate [`Layout`] is priced by running the real set-up against a dry ledger,
//! and the [`Planner`] searches among the candidates.

mod cards;
mod gpus;
mod in_place;
mod long_batch;
mod planner;
mod resources;
mod rules;
mod shared_memory;
mod shortage;

use cards::CardBudget;
pub use cards::Cards;
use gpus::GpuLayout;
pub use planner::{CONTEXT_STEP, DEFAULT_SMALLEST_CONTEXT, Planner, USUAL_CONTEXT};
pub use resources::{BudgetOrigin, Resources, host_budget_bytes};
pub use shared_memory::{plan_sharing_memory, quietly};

use crate::error::Result;
use crate::ledger::{Account, Entry, Ledger, Pool};
use crate::model::Stage;
use crate::residency::Slots;
use crate::settings::Tier;

/// The decisions that the set-up needs.
#[derive(Clone, Debug)]
pub struct Layout {
    pub context: usize,
    pub batch: usize,
    /// The most tokens that go through the model layer by layer, or 0.
    pub long_batch: usize,
    /// Where the weights that are in host memory live.
    pub tier: Tier,
    /// The host's slots for experts.
    pub slots: Slots,
    pub gpus: GpuLayout,
}

impl Layout {
    fn with_context(&self, context: usize) -> Self {
        Self { context, batch: self.batch.min(context), ..self.clone() }
    }
}

/// The memory that a layout takes on each device.
pub struct Price {
    pub host: Ledger,
    /// One ledger for each card.
    pub gpus: Vec<Ledger>,
    /// The model's stages, each with its device and its size.
    pub stages: Vec<Stage>,
}

impl Price {
    /// Adds all that a draft model takes, on the draft's lines. It has the same cards, or none.
    pub fn count_draft_model(&mut self, draft: &Self) {
        self.host.count_draft_model(&draft.host);
        for (card, draft) in self.gpus.iter_mut().zip(&draft.gpus) {
            card.count_draft_model(draft);
        }
    }

    /// The host's ledger, together with those of the cards that pass `test`.
    fn with_cards(&self, cards: &Cards, test: impl Fn(&CardBudget) -> bool) -> Ledger {
        let mut ledger = self.host.clone();
        for (_, card) in cards.budgets.iter().zip(&self.gpus).filter(|(budget, _)| test(budget)) {
            ledger.count_card(card);
        }
        ledger
    }
}

/// A layout that fits the resources, with its price.
pub struct Plan {
    pub layout: Layout,
    pub resources: Resources,
    pub price: Price,
    /// The plan of the draft model, until that is loaded. Its price is a part of this one's.
    pub draft_model: Option<Box<Plan>>,
}

impl Plan {
    /// The host's pool and each card's, with its budget and with what the plan takes there. A card that shares the
    /// host's memory counts in both.
    pub fn pools(&self) -> impl Iterator<Item = (Pool, u64, Ledger)> {
        let Self { resources, price, .. } = self;
        let host = price.with_cards(&resources.cards, CardBudget::shares_host_memory);
        let cards = resources.cards.budgets.iter().zip(&price.gpus);
        let cards =
            cards.map(|(card, ledger)| (Pool::Card(card.device_name()), card.budget_bytes, ledger.clone()));
        [(Pool::Host, resources.budget_bytes + resources.cards.shared_bytes, host)].into_iter().chain(cards)
    }

    /// Books the price in the ledger that the plan was made for.
    pub fn open_account(&self) -> Result<Account> {
        let entry = |(pool, budget_bytes, ledger): (_, _, Ledger)| Entry {
            pool,
            budget_bytes,
            balance: ledger.balance(),
        };
        self.resources.ledger.open_account(self.pools().map(entry).collect())
    }
}
