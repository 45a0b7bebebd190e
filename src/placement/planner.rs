//! The search for a layout: the context, the batch size, the tier and the host's slots for experts.

use super::gpus::{GpuLayout, GpuPlanner};
use super::shortage::list_lines;
use super::{Layout, Plan, Price, Resources};
use crate::error::{BudgetCause, Result};
use crate::gguf::Gguf;
use crate::ledger::{Item, Ledger};
use crate::residency::{ExpertTable, Slots};
use crate::settings::{Settings, Tier, USUAL_BATCH};

/// A context that the plan chooses may displace experts only up to this length.
pub const USUAL_CONTEXT: usize = 32_768;
pub const DEFAULT_SMALLEST_CONTEXT: usize = 4096;
const MAX_CONTEXT: usize = 1 << 24;
/// A context that the plan chooses is a multiple of this.
pub const CONTEXT_STEP: usize = 256;
/// The batch size to aim for when experts are paged. Each batch reads the missing experts again, and at this size
/// computing the batch takes longer than that.
pub(super) const PAGING_BATCH: usize = 4096;
/// If the experts do not all fit, the KV cache may take the budget divided by this.
pub(super) const KV_CACHE_DIVISOR: u64 = 10;
/// The same for the scratch, which grows with the batch size.
pub(super) const SCRATCH_DIVISOR: u64 = 16;

/// The lines of the plan that a refusal lists.
const MAIN_ITEMS: [Item; 12] = [
    Item::DenseWeights,
    Item::KvCache,
    Item::RecurrentState,
    Item::PromptCache,
    Item::DiskBuffers,
    Item::Scratch,
    Item::DraftWeights,
    Item::DraftCache,
    Item::DraftScratch,
    Item::Requests,
    Item::Samplers,
    Item::Experts,
];

/// What is known of a model before it is set up.
pub struct Planner<'a> {
    pub gguf: &'a Gguf,
    pub table: &'a ExpertTable,
    pub trained_context: usize,
    /// Whether an input must fit in one pass, so that the batch is at least the context.
    pub takes_whole_inputs: bool,
    pub file_bytes: u64,
    pub settings: &'a Settings,
    pub resources: &'a Resources,
    /// Runs the set-up for a layout against dry ledgers.
    pub price: &'a dyn Fn(&Layout) -> Result<Price>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let Self { settings, resources, table, .. } = self;
        let smallest_bytes = Slots::smallest_budget(table);
        let cap_bytes = settings.expert_ram_bytes.unwrap_or(u64::MAX).min(table.total_bytes());
        if cap_bytes < smallest_bytes {
            return Err(BudgetCause::ExpertCapTooLow { cap_bytes, smallest_bytes }.into());
        }

        // Start with all that is wanted, on the CPU, and then move to the GPUs what they can take.
        let context = self.wanted_context()?;
        let can_map = resources.can_map(self.file_bytes) && settings.expert_ram_bytes.is_none();
        let mut layout = Layout {
            context,
            batch: self.batch_up_to(USUAL_BATCH, context),
            long_batch: 0,
            tier: settings.tier.unwrap_or(if can_map { Tier::PageCache } else { Tier::Pinned }),
            slots: Slots::new(table, cap_bytes),
            gpus: GpuLayout::default(),
        };
        let has_cards =
            resources.cards.budgets.iter().any(|card| card.card.is_some() || card.budget_bytes > 0);
        let gpu_planner = if has_cards { Some(GpuPlanner::new(self, &layout)?) } else { None };
        if let Some(gpu_planner) = &gpu_planner {
            gpu_planner.place_stages(&mut layout)?;
        }

        // If the host's part is too large, a default context shrinks first, and then the experts are paged.
        if settings.context.is_none() && !self.fits(&layout)? {
            let share_bytes = resources.allocatable_bytes / KV_CACHE_DIVISOR;
            self.shrink_context(&mut layout, |host| {
                host.context_bytes() <= share_bytes || resources.affords(host)
            })?;
        }
        let is_paged = !(layout.slots.holds_all() && self.fits(&layout)?);
        if is_paged {
            // An arena would be a second copy of a model that is stored in memory.
            let tier = if resources.is_stored_in_memory { Tier::PageCache } else { Tier::Pinned };
            layout.tier = settings.tier.unwrap_or(tier);
            layout.slots = Slots::new(table, smallest_bytes);
            self.fit_context_and_batch(&mut layout)?;
        }
        layout.long_batch = self.choose_long_batch(&layout, gpu_planner.as_ref())?;
        if settings.context.is_none() {
            self.grow_context(&mut layout, &Slots::new(table, cap_bytes), gpu_planner.as_ref())?;
        }
        if is_paged {
            let with_experts = |bytes| Layout { slots: Slots::new(table, bytes), ..layout.clone() };
            let expert_bytes = largest(smallest_bytes, cap_bytes, |bytes| self.fits(&with_experts(bytes)))?;
            layout = with_experts(expert_bytes);
        }

        if let Some(gpu_planner) = &gpu_planner {
            gpu_planner.add_slots(&mut layout)?;
        }
        Ok(Plan {
            price: (self.price)(&layout)?,
            layout,
            resources: self.resources.clone(),
            draft_model: None,
        })
    }

    /// The context to start from. One that the user did not choose may then shrink, or grow into spare memory.
    fn wanted_context(&self) -> Result<usize> {
        let context = match self.settings.context {
            Some(0) => self.trained_context,
            Some(context) => context,
            None => {
                // A floor of `usize::MAX` means "never shrink the context", and does not ask for a longer one.
                let floor = self.settings.smallest_context.filter(|&floor| floor < usize::MAX);
                self.trained_context.min(USUAL_CONTEXT.max(floor.unwrap_or(0)))
            }
        };
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(BudgetCause::ContextOutOfRange { context, limit: MAX_CONTEXT }.into());
        }
        Ok(context)
    }

    /// Whether the layout keeps the host's budget.
    fn fits(&self, layout: &Layout) -> Result<bool> {
        Ok(self.resources.affords(&(self.price)(layout)?.host))
    }

    /// Lengthens the context towards the trained one, as far as a full one displaces no expert and no layer.
    ///
    /// The layout's batch size is settled. The host has to keep room for `wanted_slots`, unless VRAM holds every expert.
    fn grow_context(
        &self,
        layout: &mut Layout,
        wanted_slots: &Slots,
        gpus: Option<&GpuPlanner>,
    ) -> Result<()> {
        let longest = self.trained_context.min(self.settings.longest_spare_context.unwrap_or(MAX_CONTEXT));
        let longest = longest.min(MAX_CONTEXT);
        if longest <= layout.context || self.takes_whole_inputs {
            return Ok(());
        }
        let vram_slots = match gpus {
            Some(gpus) => gpus.most_slots(layout)?,
            None => 0,
        };
        let host_slots = if vram_slots == self.table.grid.count() { &layout.slots } else { wanted_slots };
        let lengthened = |context| -> Result<Option<Layout>> {
            let mut candidate = Layout { context, slots: host_slots.clone(), ..layout.clone() };
            if let Some(gpus) = gpus {
                let Some(placement) = gpus.place_again(&candidate, vram_slots)? else { return Ok(None) };
                candidate.gpus = placement;
            }
            let host = (self.price)(&candidate)?.host;
            // The files are mapped whole, whatever part of them is resident.
            let file_bytes = if candidate.tier == Tier::PageCache { self.file_bytes } else { 0 };
            let address_bytes = (host.total_bytes() - host.mapped_bytes()).saturating_add(file_bytes);
            let fits = self.resources.affords(&host) && self.resources.can_address(address_bytes);
            Ok(fits.then_some(candidate))
        };
        if lengthened(layout.context)?.is_none() {
            return Ok(());
        }
        let context = longest_context(layout.context, longest, |context| Ok(lengthened(context)?.is_some()))?;
        if context > layout.context
            && let Some(longer) = lengthened(context)?
        {
            *layout = longer;
        }
        Ok(())
    }

    /// The batch size that the user chose, or else `preferred`, within the user's cap and the context.
    pub(super) fn batch_up_to(&self, preferred: usize, context: usize) -> usize {
        let cap = self.settings.largest_batch.unwrap_or(usize::MAX);
        let batch = self.settings.batch.unwrap_or(preferred).min(cap);
        if self.takes_whole_inputs { batch.max(context) } else { batch.min(context) }
    }

    /// How far a context that the user did not choose may shrink.
    pub(super) fn smallest_context(&self, layout: &Layout) -> usize {
        self.settings.smallest_context.unwrap_or(DEFAULT_SMALLEST_CONTEXT).min(layout.context)
    }

    /// Shrinks the context until its price on the host is acceptable, or it is as small as it may be.
    fn shrink_context(&self, layout: &mut Layout, is_acceptable: impl Fn(&Ledger) -> bool) -> Result<()> {
        let test = |candidate: &Layout| Ok(is_acceptable(&(self.price)(candidate)?.host));
        let context = self.largest_context(layout, self.smallest_context(layout), test)?;
        *layout = layout.with_context(context);
        Ok(())
    }

    /// The longest context up to the layout's own with which it passes `test`, or `floor` if there is none.
    pub(super) fn largest_context(
        &self,
        layout: &Layout,
        floor: usize,
        test: impl Fn(&Layout) -> Result<bool>,
    ) -> Result<usize> {
        longest_context(floor, layout.context, |context| test(&layout.with_context(context)))
    }

    /// Chooses the context and the batch size of a layout that has the fewest slots, so that it fits the host. If
    /// no choice does, the model is refused.
    fn fit_context_and_batch(&self, layout: &mut Layout) -> Result<()> {
        let resources = self.resources;
        if self.settings.context.is_none() && !self.fits(layout)? {
            self.shrink_context(layout, |host| resources.affords(host))?;
        }
        let usual_batch = self.batch_up_to(USUAL_BATCH, layout.context);
        // If a GPU has work, the batch is already the largest that the GPUs can afford.
        if !layout.gpus.has_any_work() && !self.table.layers.is_empty() {
            layout.batch = self.batch_up_to(PAGING_BATCH, layout.context);
        }
        loop {
            let ledger = (self.price)(layout)?.host;
            let fits = resources.affords(&ledger);
            let scratch_is_small = ledger.bytes(Item::Scratch)
                <= resources.allocatable_bytes / SCRATCH_DIVISOR
                || layout.batch <= usual_batch / 4;
            let can_shrink = self.settings.batch.is_none() && layout.batch > 1;
            if fits && (scratch_is_small || !can_shrink) {
                return Ok(());
            }
            if !can_shrink {
                return Err(self.refusal(layout, &ledger)?.into());
            }
            layout.batch = layout.batch.next_power_of_two() / 2;
        }
    }

    /// Works out by how much the smallest layout is too large, and which context and batch size would fit.
    fn refusal(&self, layout: &Layout, ledger: &Ledger) -> Result<BudgetCause> {
        let fitting = self.largest_fitting_layout(layout)?;
        Ok(BudgetCause::DoesNotFit {
            context: layout.context,
            needed_bytes: ledger.total_bytes(),
            parts: list_lines(ledger, MAIN_ITEMS),
            budget_bytes: self.resources.budget_for(ledger),
            budget_origin: self.resources.budget_origin.to_string(),
            fitting_context: fitting.as_ref().map(|fitting| fitting.context),
            fitting_batch: self.settings.batch.and(fitting.map(|fitting| fitting.batch)),
        })
    }

    /// Halves the batch size until some context fits, whatever the user chose, and takes the longest such context.
    fn largest_fitting_layout(&self, layout: &Layout) -> Result<Option<Layout>> {
        let floor = CONTEXT_STEP.min(layout.context);
        let mut smaller = layout.clone();
        while smaller.batch > 0 {
            let context = self.largest_context(&smaller, floor, |candidate| self.fits(candidate))?;
            let candidate = smaller.with_context(context);
            if self.fits(&candidate)? {
                return Ok(Some(candidate));
            }
            smaller.batch /= 2;
        }
        Ok(None)
    }
}

/// The longest context up to `ceiling` that passes `test`, or `floor` if none above it does.
fn longest_context(floor: usize, ceiling: usize, test: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let context_of = |steps: u64| (steps as usize * CONTEXT_STEP).clamp(floor, ceiling);
    let fewest_steps = (floor / CONTEXT_STEP) as u64;
    let most_steps = ceiling.div_ceil(CONTEXT_STEP) as u64;
    Ok(context_of(largest(fewest_steps, most_steps, |steps| test(context_of(steps)))?))
}

/// Finds by bisection the largest number up to `high` that passes `test`, or `low` if none above it does.
pub(super) fn largest(mut low: u64, mut high: u64, test: impl Fn(u64) -> Result<bool>) -> Result<u64> {
    if test(high)? {
        return Ok(high);
    }
    // Each test is a whole dry set-up, so the search stops within a thousandth of a percent.
    while high - low > 1 + low / 100_000 {
        let middle = low + (high - low) / 2;
        if test(middle)? {
            low = middle;
        } else {
            high = middle;
        }
    }
    Ok(low)
}
