//! Loading: books the plan in the ledger, allocates what it lists, and reads the dense weights.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::batching::Limits;
use super::disk_cache::DiskSetup;
use super::{Engine, Meter, Source, break_even, setup};
use crate::backend::Device;
use crate::backend::gpu::{Gpu, page_lockable_bytes};
use crate::error::{BudgetCause, HostCause, Result, notice};
use crate::ledger::Ledger;
use crate::model::Part;
use crate::os;
use crate::placement::{Layout, Plan, Resources};
use crate::residency::{KeptExperts, PageLockOptions, Pager, Profile, Store};
use crate::settings::{HandOff, Settings, Tier};
use crate::storage::{self, Files, Mapping, Reader};
use crate::text;

impl Engine {
    /// Reserves all that the plan lists, and reads the dense weights. The experts are left to [`Engine::warm`]
    /// or to their first use.
    pub fn load(source: Source, settings: &Settings, plan: Plan, meter: &Meter) -> Result<Self> {
        Self::resume(source, settings, plan, None, meter)
    }

    /// The same, taking over the experts that an earlier load has [kept](Self::into_kept_experts).
    pub fn resume(
        source: Source,
        settings: &Settings,
        mut plan: Plan,
        kept: Option<KeptExperts>,
        meter: &Meter,
    ) -> Result<Self> {
        // The account comes first, so that a load that fails frees its memory before it gives the bytes back.
        let account = plan.open_account()?;
        let draft_plan = plan.draft_model.take();
        let settings = &source.effective_settings(settings);
        let Source { files, table, .. } = &source;
        let Plan { layout, resources, .. } = &plan;
        let is_split_over_nodes = resources.nodes.len() > 1;
        if let Some(shard) = files.gguf.shards().iter().find(|shard| os::is_on_windows_drive(&shard.path)) {
            notice(HostCause::OnWindowsDrive { path: shard.path.clone() });
        }
        let mapping = map_files(files, layout, resources)?;
        let mut ledger = Ledger::real(!is_split_over_nodes);
        let setup::Parts { mut devices, model, caches, routings, arena } =
            source.set_up(settings, resources, layout, mapping.clone(), &mut ledger)?;
        if let Some(draft) = &draft_plan {
            ledger.count_draft_model(&draft.price.host);
        }
        debug_assert!(ledger.lines().eq(plan.price.host.lines()));
        if !model.unknown_keys.is_empty() {
            tracing::warn!(
                "running without these keys, which preheat does not know: {:?}",
                model.unknown_keys
            );
        }

        let nodes: Vec<_> = resources.nodes.iter().map(|node| node.id).collect();
        let queue = storage::open_queue(files, mapping.as_ref(), settings.io, !nodes.is_empty())?;
        let reader = Reader::new(queue, files, nodes, Arc::clone(&meter.bytes));
        let store = match arena {
            Some(arena) => Store::Pinned(arena),
            None => Store::PageCache(mapping.expect("the tier that has no arena maps the files")),
        };
        let (profile, counts) = Profile::open(&settings.profile, files, table)?;
        let mut pager = Pager::new(files, table, &layout.slots, store, reader, counts, !settings.no_prefetch);
        if let Some(kept) = kept {
            pager.adopt(kept, &layout.slots, is_split_over_nodes);
        }
        if devices.gpus.iter().any(Gpu::takes_experts) {
            let page_lock = PageLockOptions {
                cap_bytes: resources.page_lock_bytes.min(page_lockable_bytes().unwrap_or(u64::MAX)),
                nodes: &resources.nodes,
                threads: resources.threads,
            };
            pager.add_cards(&layout.slots, &layout.gpus.slots, &mut devices.gpus, page_lock)?;
        }
        // The calling thread is the first worker of the thread pool. It is pinned only now, so that the threads that
        // were started above do not inherit its CPUs.
        if let Some(node) = resources.nodes.first()
            && let Err(cause) = os::pin_current_thread(&node.cpus)
        {
            tracing::warn!("cannot keep threads on their NUMA nodes ({cause}); they run anywhere");
        }
        if settings.lock {
            if layout.tier == Tier::PageCache && !layout.slots.holds_all() {
                notice(BudgetCause::LockIgnored);
            } else {
                pager.lock_in_memory(devices.cpu.dense().region());
            }
        }

        let is_pinned = layout.tier == Tier::Pinned;
        devices.break_even = break_even::find(&mut devices, settings, resources.batch_threads, is_pinned)?;
        let reads_experts = layout.slots.count() + layout.gpus.slots.count_beyond_host() < table.grid.count();
        devices.configure_short_passes(
            !settings.gpus.no_graphs,
            uses_flags(settings, &devices.gpus, reads_experts),
        );
        let gpu_bytes: u64 = devices.gpus.iter().map(Gpu::dense_bytes).sum();
        meter.total_bytes.fetch_add(devices.cpu.dense().total_bytes() + gpu_bytes, Ordering::Relaxed);
        devices.cpu.dense().load(files, pager.idle_reader()?)?;
        for gpu in &mut devices.gpus {
            gpu.load(is_pinned, &meter.bytes)?;
        }
        pager.check()?;
        if let Some(shortage) = plan.shortage(settings).filter(|_| !source.is_draft_model) {
            notice(shortage);
        }

        let trace =
            settings.trace.then(|| Vec::with_capacity(layout.context * table.grid.layers * table.grid.top_k));
        let long_batches = model.long_batch_sizes(&devices);
        let limits = Limits {
            context: layout.context,
            batch: layout.batch,
            shortest_long_batch: long_batches.start,
            long_batch: long_batches.end.saturating_sub(1),
            sequences: caches.capacity.sequences,
            pages: caches.capacity.pages(),
            page_bytes: caches.bytes(Part::Page(0)),
            state_bytes: caches.bytes(Part::State(0)),
            cache_bytes: setup::prompt_cache_bytes(settings, resources, &caches),
            vocabulary: model.vocabulary(),
            logit_rows: model.logit_rows(),
            speculation: settings.speculation,
            draft_model: None,
            estimate: source.estimate(model.stages.iter().all(|stage| stage.device != Device::Cpu)),
        };
        let draft_source = source.draft_model.as_deref().cloned();
        let mut engine = Self {
            disk_setup: DiskSetup::new(&source, settings, &caches),
            source,
            plan,
            devices,
            model,
            pager,
            profile,
            routings,
            caches,
            limits,
            last_position: 0,
            trace,
            draft_model: None,
            _account: account,
        };
        if let Some((source, plan)) = draft_source.zip(draft_plan) {
            engine.load_draft_model(source, settings, *plan)?;
        }
        Ok(engine)
    }

    /// Frees all of the model but the hottest experts that fit in RAM. The ledger no longer counts those.
    pub fn into_kept_experts(mut self) -> Result<KeptExperts> {
        if let Err(error) = self.pager.save_from_cards(&mut self.devices.gpus) {
            tracing::info!("the experts in VRAM are not kept: {error}");
        }
        let header_bytes = text::memory_bytes(&self.source.files.gguf.metadata);
        // A card may be reading the experts, so the devices end first.
        drop(self.devices);
        self.pager.into_kept(&self.plan.layout.slots, header_bytes)
    }
}

/// A kernel that waits for a flag must not meet a watchdog, and should not wait for the disk.
fn uses_flags(settings: &Settings, gpus: &[Gpu], reads_experts: bool) -> bool {
    let facts = || gpus.iter().filter_map(Gpu::card).map(|card| &card.facts);
    let can_use_flags = facts().all(|card| card.sees_flags);
    match settings.gpus.hand_off {
        HandOff::Auto => can_use_flags && !reads_experts && !facts().any(|card| card.has_watchdog),
        HandOff::Flags if !can_use_flags => {
            tracing::warn!("the hand-off is by events, since a card cannot wait for flags with its driver");
            false
        }
        choice => choice == HandOff::Flags,
    }
}

/// Maps the files if the weights are to stay in the page cache.
fn map_files(files: &Arc<Files>, layout: &Layout, resources: &Resources) -> Result<Option<Arc<Mapping>>> {
    if layout.tier == Tier::Pinned {
        // This tells any process that is holding the model in the page cache to stop.
        files.announce_arena();
        return Ok(None);
    }
    Ok(Some(Arc::new(Mapping::new(files, setup::granularity(layout, resources))?)))
}

#[cfg(test)]
mod tests;
