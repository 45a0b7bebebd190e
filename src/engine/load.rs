//! Loading: reserves what the plan lists, and reads the dense weights.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::batching::Limits;
use super::{Engine, Meter, Source, break_even, setup};
use crate::backend::Device;
use crate::backend::gpu::Gpu;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::model::Part;
use crate::os;
use crate::placement::Plan;
use crate::residency::{Pager, Profile, Store};
use crate::settings::{Settings, Tier};
use crate::storage::{self, Granularity, Mapping, Reader};

impl Engine {
    /// Reserves all that the plan lists, and reads the dense weights. The experts are left to [`Engine::warm`]
    /// or to their first use.
    pub fn load(source: Source, settings: &Settings, plan: Plan, meter: &Meter) -> Result<Self> {
        let (Source { files, table }, Plan { layout, resources, .. }) = (&source, &plan);
        let nodes: Vec<_> = resources.nodes.iter().map(|node| node.id).collect();
        let whole = layout.slots.holds_all() && nodes.len() <= 1;
        let mapping = match layout.tier {
            Tier::PageCache => Some(Arc::new(Mapping::new(
                files,
                if whole { Granularity::Huge } else { Granularity::Exact },
            )?)),
            Tier::Pinned => {
                files.announce_arena();
                None
            }
        };
        let mut ledger = Ledger::real(nodes.len() <= 1);
        let setup::Parts { mut devices, model, caches, routings, arena } =
            source.set_up(settings, resources, layout, mapping.clone(), &mut ledger)?;
        debug_assert!(ledger.lines().eq(plan.price.host.lines()));
        if !model.unknown_keys.is_empty() {
            tracing::warn!(
                "running without these keys, which preheat does not know: {:?}",
                model.unknown_keys
            );
        }

        let queue = storage::open_queue(files, mapping.as_ref(), settings.io, !nodes.is_empty())?;
        let reader = Reader::new(queue, files, nodes, Arc::clone(&meter.bytes));
        let store = arena.map(Store::Pinned).or(mapping.map(Store::PageCache)).expect("one for each tier");
        let (profile, counts) = Profile::open(&settings.profile, files, table)?;
        let mut pager = Pager::new(files, table, &layout.slots, store, reader, counts, !settings.no_prefetch);
        if devices.gpus.iter().any(Gpu::takes_experts) {
            pager.add_cards(&layout.slots, &layout.gpus.slots, &mut devices.gpus)?;
        }
        // The calling thread leads the team, and is pinned last so that no other inherits its CPUs.
        if let Some(Err(cause)) = resources.nodes.first().map(|node| os::pin_current_thread(&node.cpus)) {
            tracing::warn!("cannot keep threads on their NUMA nodes ({cause}); they run anywhere");
        }
        match settings.lock {
            true if layout.tier == Tier::PageCache && !layout.slots.holds_all() => {
                tracing::warn!("--mlock is ignored: a mapped model that does not fit has to give pages back");
            }
            true => pager.lock_with(devices.cpu.dense().region())?,
            false => {}
        }

        let is_pinned = layout.tier == Tier::Pinned;
        devices.break_even = break_even::find(&mut devices, settings, resources.threads, is_pinned)?;
        let gpu_bytes: u64 = devices.gpus.iter().map(Gpu::dense_bytes).sum();
        meter.total_bytes.fetch_add(devices.cpu.dense().total_bytes() + gpu_bytes, Ordering::Relaxed);
        devices.cpu.dense().load(files, pager.idle_reader()?)?;
        devices.gpus.iter_mut().try_for_each(|gpu| gpu.load(is_pinned, &meter.bytes))?;
        let trace =
            settings.trace.then(|| Vec::with_capacity(layout.context * table.grid.layers * table.grid.top_k));
        let limits = Limits {
            context: layout.context,
            batch: layout.batch,
            sequences: caches.capacity.sequences,
            pages: caches.capacity.pages(),
            page_bytes: caches.bytes(Part::Page(0)),
            state_bytes: caches.bytes(Part::State(0)),
            cache_bytes: setup::prompt_cache_bytes(settings, resources, &caches),
            vocabulary: model.vocabulary(),
            logit_rows: model.logit_rows(),
            speculation: settings.speculation,
            estimate: source.estimate(model.stages.iter().all(|stage| stage.device != Device::Cpu)),
        };
        Ok(Self {
            source,
            plan,
            devices,
            model,
            pager,
            profile,
            routings,
            caches,
            limits,
            length: 0,
            last_position: 0,
            trace,
        })
    }
}
