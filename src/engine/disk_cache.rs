//! Sets up a model's prompt cache on disk: its memory, its folder, and the key that tells its entries from others'.

use std::collections::BTreeMap;
use std::time::Duration;

use super::batching::{DiskCache, DiskPlan};
use super::{Engine, Source};
use crate::error::{Result, fail};
use crate::model::{Caches, LAYOUT_VERSION, Part};
use crate::settings::{CacheTypes, Settings};
use crate::storage::{Key, cache_folder};

const ENTRIES_FOLDER: &str = "prompt-cache";
const FINGERPRINTS_FOLDER: &str = "fingerprints";

/// States wait for the disk among the checkpoints in memory, so there must be room for so many of those.
pub(super) const MIN_CHECKPOINTS: u64 = 2;
/// A server must not keep requests waiting. Any other command has only the one request that it is to save.
const SERVER_PATIENCE: Duration = Duration::from_secs(1);
const COMMAND_PATIENCE: Duration = Duration::from_secs(3600);

pub(super) struct DiskSetup {
    pub plan: DiskPlan,
    /// The settings that change the values of a KV cache or a state.
    description: String,
}

impl DiskSetup {
    /// It is `None` unless the settings ask for a prompt cache on disk. A model that embeds has no use for one.
    pub fn new(source: &Source, settings: &Settings, caches: &Caches) -> Option<Self> {
        let plan = DiskPlan {
            cap_bytes: settings.disk_cache_bytes.filter(|_| source.embedding.is_none())?,
            page: caches.saved_layout(Part::Page(0)),
            state: caches.saved_layout(Part::State(0)),
            page_bytes: caches.bytes(Part::Page(0)),
            state_bytes: caches.bytes(Part::State(0)),
            patience: if settings.serving.is_some() { SERVER_PATIENCE } else { COMMAND_PATIENCE },
        };
        Some(Self { plan, description: describe(settings) })
    }
}

/// RoPE does not depend on the size of the context. A release may correct what a model computes, so its number counts.
fn describe(settings: &Settings) -> String {
    let names = |types: CacheTypes| [types.keys.name(), types.values.name()];
    // Of two overrides of one key, the later holds. The tokenizer's keys only change which tokens a text has.
    let overrides = settings.metadata_overrides.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
    let overrides: BTreeMap<_, _> = overrides.map(|(key, value)| (key, value)).collect();
    // Entries that were stored before RoPE had settings keep their keys.
    let rope =
        if settings.rope == Default::default() { String::new() } else { format!(", {:?}", settings.rope) };
    format!(
        "preheat {}, layout {LAYOUT_VERSION}, cache {:?}, MTP cache {:?}, overrides {overrides:?}{rope}",
        env!("CARGO_PKG_VERSION"),
        names(settings.cache_types),
        settings.speculation.head.map(|head| names(head.cache_types)),
    )
}

impl Engine {
    /// Opens the prompt cache on disk, if the settings asked for one. The first time for a file, that reads all of it.
    pub fn open_disk_cache(&self) -> Option<Result<DiskCache>> {
        let DiskSetup { plan, description } = self.disk_setup.as_ref()?;
        let open = || {
            let Some(folder) = cache_folder() else {
                fail!(Input, "there is no folder for caches, since neither PREHEAT_CACHE nor HOME is set");
            };
            DiskCache::open(plan.clone(), folder.join(ENTRIES_FOLDER), || -> Result<Key> {
                let weights = self.source.files.fingerprint(&folder.join(FINGERPRINTS_FOLDER))?;
                Ok(blake3::keyed_hash(&weights, description.as_bytes()).into())
            })
        };
        Some(open())
    }
}
