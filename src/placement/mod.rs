//! From sizes, a machine and settings: what goes where.
//!
//! The sizes are not estimated. Each candidate layout is priced by the real set-up, run against a dry ledger.

mod cards;
mod gpus;
mod resources;
mod rules;

pub use cards::Cards;
use gpus::{GpuLayout, GpuPlanner};
pub use resources::Resources;

use crate::error::{Error, Result, fail};
use crate::gguf::Gguf;
use crate::ledger::{Item, Ledger};
use crate::model::Stage;
use crate::residency::{ExpertTable, Slots};
use crate::settings::{Settings, Tier, USUAL_BATCH};
use crate::size::Size;

const USUAL_CONTEXT: usize = 32_768;
const USUAL_SMALLEST_CONTEXT: usize = 4096;
const MAX_CONTEXT: usize = 1 << 24;
/// A context that the plan chooses is a multiple of this.
const CONTEXT_STEP: usize = 256;
/// Each batch rereads the missing experts. By this size, computing it takes longer than that.
const PAGING_BATCH: usize = 4096;
/// Where the experts do not all fit, the KV cache and the scratch may take one part in so many of the memory.
const KV_CACHE_PARTS: u64 = 10;
const SCRATCH_PARTS: u64 = 16;

/// Everything that the set-up needs to have decided.
#[derive(Clone, Debug)]
pub struct Layout {
    pub context: usize,
    pub batch: usize,
    pub tier: Tier,
    pub slots: Slots,
    pub gpus: GpuLayout,
}

impl Layout {
    fn with_context(&self, context: usize) -> Self {
        Self { context, batch: self.batch.min(context), ..self.clone() }
    }
}

/// What a layout takes.
pub struct Price {
    pub host: Ledger,
    /// By card.
    pub gpus: Vec<Ledger>,
    pub stages: Vec<Stage>,
}

pub struct Plan {
    pub layout: Layout,
    pub resources: Resources,
    pub price: Price,
}

impl Plan {
    /// Refuses a sequence that is empty, or too long for the context.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        let context = self.layout.context;
        if tokens == 0 {
            fail!(Input, "the prompt is empty; give some text");
        } else if tokens > context {
            fail!(
                Input,
                "the text has {tokens} tokens, and the context holds {context}; shorten it, or raise -c"
            );
        }
        Ok(())
    }
}

/// What is known of a model before it is set up.
pub struct Planner<'a> {
    pub gguf: &'a Gguf,
    pub table: &'a ExpertTable,
    pub trained_context: usize,
    pub file_bytes: u64,
    pub settings: &'a Settings,
    pub resources: &'a Resources,
    /// Runs the set-up dry.
    pub price: &'a dyn Fn(&Layout) -> Result<Price>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let (settings, budget) = (self.settings, self.resources.budget_bytes);
        let smallest = Slots::smallest_budget(self.table);
        let expert_cap = settings.expert_ram_bytes.unwrap_or(u64::MAX).min(self.table.total_bytes());
        if expert_cap < smallest {
            let (cap, flag) = (Size(expert_cap), Size(smallest).as_flag());
            fail!(
                Memory,
                "--expert-ram is {cap}, but two of this model's experts must fit; use at least {flag}"
            );
        }
        let context = match settings.context {
            Some(0) => self.trained_context,
            Some(context) => context,
            None => {
                // The largest floor only says that the context must not shrink.
                let floor = settings.smallest_context.filter(|&floor| floor < usize::MAX);
                self.trained_context.min(USUAL_CONTEXT.max(floor.unwrap_or(0)))
            }
        };
        if !(1..=MAX_CONTEXT).contains(&context) {
            fail!(
                Input,
                "a context of {context} tokens is outside the limits of 1 to {MAX_CONTEXT}; set one with -c"
            );
        }
        let can_map = self.resources.can_map(self.file_bytes) && settings.expert_ram_bytes.is_none();
        let mut layout = Layout {
            context,
            batch: self.batch_up_to(USUAL_BATCH, context),
            tier: settings.tier.unwrap_or(if can_map { Tier::PageCache } else { Tier::Pinned }),
            slots: Slots::new(self.table, expert_cap),
            gpus: GpuLayout::default(),
        };
        let gpus = self
            .resources
            .cards
            .budgets
            .iter()
            .any(|card| card.card.is_some() || card.budget_bytes > 0)
            .then(|| GpuPlanner::new(self, &layout))
            .transpose()?;
        gpus.iter().try_for_each(|gpus| gpus.place(&mut layout))?;

        if settings.context.is_none() && !self.fits(&layout)? {
            self.shrink_context(&mut layout, |ledger| cache_bytes(ledger) <= budget / KV_CACHE_PARTS)?;
        }
        if !(layout.slots.holds_all() && self.fits(&layout)?) {
            layout.tier = settings.tier.unwrap_or(Tier::Pinned);
            layout.slots = Slots::new(self.table, smallest);
            self.make_room(&mut layout)?;
            let with_experts = |bytes| Layout { slots: Slots::new(self.table, bytes), ..layout.clone() };
            layout = with_experts(largest(smallest, expert_cap, |bytes| self.fits(&with_experts(bytes)))?);
        }
        gpus.iter().try_for_each(|gpus| gpus.finish(&mut layout))?;
        Ok(Plan { price: (self.price)(&layout)?, layout, resources: self.resources.clone() })
    }

    fn fits(&self, layout: &Layout) -> Result<bool> {
        Ok((self.price)(layout)?.host.total_bytes() <= self.resources.budget_bytes)
    }

    /// The user's batch, or else `wish`, within the limits.
    fn batch_up_to(&self, wish: usize, context: usize) -> usize {
        self.settings
            .batch
            .unwrap_or(wish)
            .min(self.settings.largest_batch.unwrap_or(usize::MAX))
            .min(context)
    }

    /// How far a context that was not given may shrink.
    fn smallest_context(&self, layout: &Layout) -> usize {
        self.settings.smallest_context.unwrap_or(USUAL_SMALLEST_CONTEXT).min(layout.context)
    }

    /// Shrinks the context until its price on the host is acceptable, but not below `--fit-ctx`.
    fn shrink_context(&self, layout: &mut Layout, acceptable: impl Fn(&Ledger) -> bool) -> Result<()> {
        let test = |candidate: &Layout| Ok(acceptable(&(self.price)(candidate)?.host));
        *layout = layout.with_context(self.largest_context(layout, self.smallest_context(layout), test)?);
        Ok(())
    }

    fn largest_context(
        &self,
        layout: &Layout,
        floor: usize,
        test: impl Fn(&Layout) -> Result<bool>,
    ) -> Result<usize> {
        let context_of = |steps: u64| (steps as usize * CONTEXT_STEP).clamp(floor, layout.context);
        let steps = layout.context.div_ceil(CONTEXT_STEP) as u64;
        largest(0, steps, |steps| test(&layout.with_context(context_of(steps)))).map(context_of)
    }

    /// Settles the batch and the context of a layout with the fewest slots, so that it fits, or refuses.
    fn make_room(&self, layout: &mut Layout) -> Result<()> {
        let budget = self.resources.budget_bytes;
        if self.settings.context.is_none() && !self.fits(layout)? {
            self.shrink_context(layout, |ledger| ledger.total_bytes() <= budget)?;
        }
        let usual = self.batch_up_to(USUAL_BATCH, layout.context);
        // The GPUs have already taken the largest batch that they can afford.
        if !(0..layout.gpus.roles.len()).any(|card| layout.gpus.has_work(card))
            && !self.table.layers.is_empty()
        {
            layout.batch = self.batch_up_to(PAGING_BATCH, layout.context);
        }
        loop {
            let ledger = (self.price)(layout)?.host;
            let modest = ledger.bytes(Item::Scratch) <= budget / SCRATCH_PARTS || layout.batch <= usual / 4;
            let is_final = self.settings.batch.is_some() || layout.batch == 1;
            match ledger.total_bytes() <= budget {
                true if modest || is_final => return Ok(()),
                false if is_final => return Err(self.refusal(layout, &ledger)?),
                _ => layout.batch = layout.batch.next_power_of_two() / 2,
            }
        }
    }

    /// Says by how much the smallest layout is too large, and which flags would fit.
    fn refusal(&self, layout: &Layout, ledger: &Ledger) -> Result<Error> {
        let (budget, needed) = (self.resources.budget_bytes, ledger.total_bytes());
        let mut remedies = Vec::new();
        let batches = std::iter::successors(Some(layout.batch), |&batch| (batch > 1).then_some(batch / 2));
        for batch in batches {
            let mut smaller = Layout { batch, ..layout.clone() };
            let context =
                self.largest_context(&smaller, CONTEXT_STEP.min(layout.context), |layout| self.fits(layout))?;
            smaller = smaller.with_context(context);
            if self.fits(&smaller)? {
                let batch = self.settings.batch.map_or(String::new(), |_| format!(" -ub {}", smaller.batch));
                remedies.push(format!("-c {}{batch}", smaller.context));
                break;
            }
        }
        remedies.push(format!("--ram {} on a machine that has it", Size(needed).as_flag()));
        let parts = [
            Item::DenseWeights,
            Item::KvCache,
            Item::RecurrentState,
            Item::PromptCache,
            Item::Scratch,
            Item::DraftWeights,
            Item::DraftCache,
            Item::DraftScratch,
            Item::Experts,
        ];
        let parts = parts.into_iter().filter(|&item| ledger.bytes(item) > 0);
        let parts: Vec<_> =
            parts.map(|item| format!("{} {}", item.name(), Size(ledger.bytes(item)))).collect();
        Ok(Error::Memory(format!(
            "the model does not fit: with a context of {} it needs at least {} ({}), and the budget is {} ({}), \
             which is {} short. It would fit with {}",
            layout.context,
            Size(needed),
            parts.join(", "),
            Size(budget),
            self.resources.budget_reason,
            Size(needed - budget),
            remedies.join(", or with "),
        )))
    }
}

/// What grows with the context.
fn cache_bytes(ledger: &Ledger) -> u64 {
    ledger.bytes(Item::KvCache) + ledger.bytes(Item::DraftCache)
}

/// The largest number up to `high` that passes `test`, or `low` if none above it does.
fn largest(mut low: u64, mut high: u64, test: impl Fn(u64) -> Result<bool>) -> Result<u64> {
    if test(high)? {
        return Ok(high);
    }
    // To within a thousandth of a percent: each test is a whole dry set-up.
    while high - low > 1 + low / 100_000 {
        let middle = low + (high - low) / 2;
        if test(middle)? { low = middle } else { high = middle }
    }
    Ok(low)
}
