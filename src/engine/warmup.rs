//! Warmup: stream the experts in at the disk's speed and, behind the reads, force the router through each.
//!
//! Feeding text does not reach every expert, so the routers are overridden. The passes are those of decode,
//! so they also build the page tables, touch the scratch, and find an expert that gives NaN.

use std::sync::atomic::Ordering::Relaxed;

use super::{Engine, Meter};
use crate::backend::Detail;
use crate::error::{BudgetCause, Result, fail};
use crate::model::Run;
use crate::moe::RouterMode;
use crate::residency::ExpertId;
use crate::settings::Tier;

/// Experts that one round of [`Engine::keep_warm`] asks the kernel about, until it finds one gone.
const SAMPLE_EXPERTS: usize = 64;
/// Faulty experts that a message names.
const NAMED_FAULTS: usize = 32;

/// How far warmup goes if the experts do not all fit. If they do, it warms them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// It fills VRAM, and takes over what is in the page cache. A prompt is waiting, whose own experts are a
    /// better use of the disk than a guess.
    AtHand,
    /// It fills the budget with the hottest.
    Budget,
    /// It also runs those that cannot stay.
    All,
}

/// How far a warmup came.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WarmupReport {
    /// The model's routed experts.
    pub experts_total: usize,
    /// Those that were read and run.
    pub experts_run: usize,
    /// Those in memory, by the kernel's word. `None` if it will not say. For a mapped model, these include any that
    /// were in the page cache already, and for which the budget has no room.
    pub experts_resident: Option<usize>,
}

impl Engine {
    /// Reads the experts in and runs each. It overwrites the first sequence's KV cache and state.
    pub fn warm(&mut self, reach: Reach, meter: &Meter) -> Result<WarmupReport> {
        let table = &self.source.table;
        let grid = table.grid;
        let (mut promotions, mut kept) = self.pager.choose_for_warmup();
        if reach == Reach::AtHand && promotions.len() + kept.len() < grid.count() {
            self.pager.cancel_reads_in_place(&mut promotions);
            kept.retain(|&expert| self.pager.is_cached(expert) != Some(false));
        }
        kept.sort();
        let mut staying: Vec<_> =
            promotions.iter().map(|promotion| promotion.expert).chain(kept.iter().copied()).collect();
        staying.sort();
        staying.dedup();
        let others: Vec<_> = grid
            .ids()
            .filter(|expert| reach == Reach::All && staying.binary_search(expert).is_err())
            .collect();
        let bytes: u64 =
            staying.iter().chain(&others).map(|&expert| table.layer_of(expert).expert_bytes()).sum();
        meter.total_bytes.fetch_add(bytes, Relaxed);
        meter.total_experts.fetch_add((staying.len() + others.len()) as u64, Relaxed);

        let mut faults = Vec::new();
        // Those that cannot stay on the host go first, and so are what the others evict.
        self.pager.fill_vram(&promotions, &mut self.devices.gpus)?;
        if !others.is_empty() {
            self.run_each(&others, &[], meter, &mut faults)?;
        }
        self.warm_lookup_table();
        self.run_each(&staying, &kept, meter, &mut faults)?;
        self.pager.wait_for_reads()?;
        self.report_faults(&mut faults)?;
        self.warm_draft_model()?;

        let resident = || {
            grid.ids()
                .try_fold(0, |count, expert| Some(count + usize::from(self.pager.is_in_memory(expert)?)))
        };
        Ok(WarmupReport {
            experts_total: grid.count(),
            experts_run: staying.len() + others.len(),
            experts_resident: resident(),
        })
    }

    /// Runs `experts`, which are sorted, `top_k` of each layer at a time. The reads of those in `kept`, which is
    /// sorted too, are queued first.
    fn run_each(
        &mut self,
        experts: &[ExpertId],
        kept: &[ExpertId],
        meter: &Meter,
        faults: &mut Vec<ExpertId>,
    ) -> Result<()> {
        let grid = self.source.table.grid;
        let mut layers = vec![Vec::new(); grid.layers];
        for &expert in experts {
            layers[grid.layer_of(expert)].push(grid.index_in_layer(expert));
        }
        let mut chunks: Vec<_> = layers.iter().map(|experts| experts.chunks(grid.top_k)).collect();
        // A dense model gets one pass too.
        let count = chunks.iter().map(ExactSizeIterator::len).max().unwrap_or(1);
        let passes: Vec<Vec<&[u32]>> = (0..count)
            .map(|_| chunks.iter_mut().map(|layer| layer.next().unwrap_or_default()).collect())
            .collect();

        let in_layers = passes.iter().flat_map(|pass| pass.iter().enumerate());
        let order =
            in_layers.flat_map(|(layer, experts)| experts.iter().map(move |&index| grid.id(layer, index)));
        self.pager.preload(&order.filter(|expert| kept.binary_search(expert).is_ok()).collect::<Vec<_>>())?;
        for experts in &passes {
            let runs = [Run { sequence: 0, position: 0, tokens: 1, pages: &[] }];
            let mode = RouterMode::Forced { experts, meter: &meter.experts, faults };
            self.pass(&runs, &[0], 1, None, mode)?;
        }
        let outputs = match self.source.embedding {
            Some(_) => self.model.hidden_states(&mut self.devices, 1)?,
            None => self.logits(std::iter::once(0..1), Detail::All)?.all(),
        };
        if outputs.iter().any(|output| !output.is_finite()) {
            fail!(Model, "the model's dense weights give NaN; download it again");
        }
        Ok(())
    }

    /// The embedding is outside the plan, since it is read by row. Where there is room, it is cached as well.
    fn warm_lookup_table(&self) {
        let plan = &self.plan;
        let extent = self.model.lookup_table();
        // The KV cache is still empty, and the kernel can drop these pages again as it fills.
        let used_bytes = plan.price.host.total_bytes() - plan.price.host.context_bytes();
        let has_room = used_bytes + extent.bytes <= plan.resources.budget_bytes;
        if plan.layout.tier == Tier::PageCache
            && has_room
            && self.source.files.is_cached(extent) != Some(true)
        {
            self.source.files.read_ahead(extent);
        }
    }

    fn report_faults(&self, faults: &mut [ExpertId]) -> Result<()> {
        if faults.is_empty() {
            return Ok(());
        }
        faults.sort();
        let mut names: Vec<_> =
            faults.iter().take(NAMED_FAULTS).map(|&expert| self.source.table.describe(expert)).collect();
        names.extend(
            (faults.len() > NAMED_FAULTS).then(|| format!("and {} more", faults.len() - NAMED_FAULTS)),
        );
        Err(BudgetCause::ExpertsGiveNan { experts: names.join(", ") }.into())
    }

    /// How many of the experts that have a slot on the host the kernel has evicted.
    pub fn evicted_experts(&self) -> usize {
        self.pager.evicted(self.source.table.grid.ids()).len()
    }

    /// Looks at a sample of the warmed experts, a different one each `round`. If the kernel has evicted any, it
    /// reads back all that are gone. Returns how many that were.
    pub fn keep_warm(&mut self, round: usize) -> Result<usize> {
        self.pager.check()?;
        if let Some(draft) = &mut self.draft_model {
            draft.keep_warm(round)?;
        }
        let grid = self.source.table.grid;
        let stride = grid.count().div_ceil(SAMPLE_EXPERTS).max(1);
        if round.is_multiple_of(stride) && self.devices.cpu.dense().is_partly_evicted() {
            self.devices.cpu.dense().load(&self.source.files, self.pager.idle_reader()?)?;
        }
        if self.pager.evicted(grid.ids().skip(round % stride).step_by(stride)).is_empty() {
            return Ok(0);
        }
        let gone = self.pager.evicted(grid.ids());
        self.pager.restore(&gone).map(|()| gone.len())
    }
}
