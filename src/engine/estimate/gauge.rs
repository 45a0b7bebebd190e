//! The machine's speeds that an estimate needs. Each is measured when it is first needed, and kept in the cache folder.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use preheat_quant::TensorType;

use super::Work;
use crate::backend::cpu::Probe;
use crate::backend::gpu::{Card, Trial};
use crate::engine::Source;
use crate::error::{Result, fail};
use crate::os::Machine;
use crate::placement::Plan;
use crate::settings::Settings;
use crate::size::MIB;
use crate::storage;

/// A type with less of a token's bytes is not measured, and counts as fast as the commonest.
const LEAST_SHARE: f64 = 0.03;
/// The file that measures a disk on which the model is not.
const SAMPLE_BYTES: u64 = 72 * MIB;
/// A measurement takes at most the memory that there is, divided by this.
const MEMORY_DIVISOR: u64 = 4;

#[derive(Clone, Copy, Debug)]
pub struct KernelSpeeds {
    /// Of weights, for one token.
    pub bytes_per_second: f64,
    /// For a batch.
    pub products_per_second: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct CardSpeeds {
    /// For the model's commonest type.
    pub kernel: KernelSpeeds,
    /// Bytes a second from the host.
    pub link: f64,
    pub is_measured: bool,
}

impl CardSpeeds {
    /// What a card that is not there is taken to do: about half of what a fast one is rated for, on PCIe 4.0 x16.
    pub(super) const IMAGINED: Self = Self {
        kernel: KernelSpeeds { bytes_per_second: 500e9, products_per_second: 30e12 },
        link: 25e9,
        is_measured: false,
    };
}

#[derive(Clone, Debug)]
pub struct Speeds {
    /// Bytes a second of a bare read of RAM.
    pub memory: f64,
    /// On all threads, from the commonest type on.
    pub cpu_kernels: Vec<(TensorType, KernelSpeeds)>,
    /// Bytes a second, if any expert is read from the disk.
    pub disk: Option<f64>,
    pub cards: Vec<CardSpeeds>,
}

impl Speeds {
    pub(super) fn cpu_kernel(&self, kind: TensorType) -> KernelSpeeds {
        self.cpu_kernels.iter().find(|(measured, _)| *measured == kind).unwrap_or(&self.cpu_kernels[0]).1
    }
}

/// The disk that experts would be read from.
#[derive(Clone, Copy)]
pub enum Disk<'a> {
    OfModel,
    /// That of this folder, to which the model would be downloaded.
    Folder(&'a Path),
}

pub struct Gauge {
    instruction_set: Option<String>,
    most_bytes: u64,
    /// Whether the figures in the cache folder are replaced.
    measures_again: bool,
    /// Those of this process by their subjects, so that all of its estimates rest on the same ones.
    known: HashMap<String, f64>,
}

impl Gauge {
    pub fn new(machine: &Machine, settings: &Settings, measures_again: bool) -> Self {
        let memory_bytes = machine.memory.available_bytes.min(settings.ram_bytes.unwrap_or(u64::MAX));
        Self {
            instruction_set: settings.instruction_set.clone(),
            most_bytes: memory_bytes / MEMORY_DIVISOR,
            measures_again,
            known: HashMap::new(),
        }
    }

    fn speed(&mut self, subject: String, measure: impl FnOnce() -> Result<f64>) -> Result<f64> {
        if let Some(&speed) = self.known.get(&subject) {
            return Ok(speed);
        }
        let find = if self.measures_again { storage::fresh_speed } else { storage::cached_speed };
        let speed = find(subject.clone(), measure)?;
        self.known.insert(subject, speed);
        Ok(speed)
    }

    pub(super) fn speeds(&mut self, source: &Source, plan: &Plan, work: &Work, disk: Disk) -> Result<Speeds> {
        let mut types = Vec::from_iter(work.bytes_by_type());
        types.sort_by(|a, b| b.1.total_cmp(&a.1));
        let least_bytes = LEAST_SHARE * types.iter().map(|(_, bytes)| bytes).sum::<f64>();
        types.truncate(types.partition_point(|(_, bytes)| *bytes >= least_bytes).max(1));
        let types = Vec::from_iter(types.into_iter().map(|(kind, _)| kind));

        let (memory, cpu_kernels) = self.cpu(source, plan, &types)?;
        let mut cards = Vec::new();
        for (index, budget) in plan.resources.cards.budgets.iter().enumerate() {
            cards.push(match budget.card.as_ref().filter(|_| work.uses_card(index)) {
                Some(card) => self.card(card, types[0])?,
                None => CardSpeeds::IMAGINED,
            });
        }
        let disk = work.reads_the_disk().then(|| self.disk(source, disk)).transpose()?;
        Ok(Speeds { memory, cpu_kernels, disk, cards })
    }

    fn cpu(
        &mut self,
        source: &Source,
        plan: &Plan,
        types: &[TensorType],
    ) -> Result<(f64, Vec<(TensorType, KernelSpeeds)>)> {
        // A model that fits the CPU's caches runs from them, and so does its sample.
        let bytes = self.most_bytes.min(source.files.total_bytes());
        let new_probe = |threads| Probe::new(threads, self.instruction_set.as_deref(), bytes);
        let mut probe = new_probe(plan.resources.threads)?;
        let has_other_threads = plan.resources.batch_threads != plan.resources.threads;
        let mut batch_probe =
            has_other_threads.then(|| new_probe(plan.resources.batch_threads)).transpose()?;

        let mut kernels = Vec::new();
        for &kind in types {
            let subject = format!("{kind} bytes in decode, over {}", probe.conditions());
            let bytes_per_second = self.speed(subject, || Ok(probe.decode_speed(kind)))?;
            let probe = batch_probe.as_mut().unwrap_or(&mut probe);
            let subject = format!("{kind} products in prefill, over {}", probe.conditions());
            let products_per_second = self.speed(subject, || Ok(probe.prefill_speed(kind)))?;
            kernels.push((kind, KernelSpeeds { bytes_per_second, products_per_second }));
        }
        let subject = format!("bytes of memory, over {}", probe.conditions());
        Ok((self.speed(subject, || Ok(probe.memory_speed()))?, kernels))
    }

    fn card(&mut self, card: &Arc<Card>, kind: TensorType) -> Result<CardSpeeds> {
        let listing = &card.facts.listing;
        let bus = listing.pci_address.map_or(0, |[_, bus, _]| bus);
        let mut trial = None;
        let mut speed = |what: &str, measure: &dyn Fn(&mut Trial) -> Result<f64>| {
            self.speed(format!("{what} on {} on bus {bus} with {}", listing.name, card.id.platform), || {
                measure(match &mut trial {
                    Some(trial) => trial,
                    none => none.insert(Trial::new(card)?),
                })
            })
        };
        let kernel = KernelSpeeds {
            bytes_per_second: speed(&format!("{kind} bytes in decode"), &|trial| trial.decode_speed(kind))?,
            products_per_second: speed(&format!("{kind} products in prefill"), &|trial| {
                trial.prefill_speed(kind)
            })?,
        };
        Ok(CardSpeeds { kernel, link: speed("bytes from the host", &Trial::link_speed)?, is_measured: true })
    }

    fn disk(&mut self, source: &Source, disk: Disk) -> Result<f64> {
        // The model's path may be a bare name, or a link to another disk.
        let path = source.files.gguf.path();
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let folder = match disk {
            Disk::OfModel => path.parent().unwrap_or(&path),
            Disk::Folder(folder) => folder,
        };
        self.speed(format!("bytes in bursts from {}", folder.display()), || {
            let own = matches!(disk, Disk::OfModel).then(|| storage::measure_burst_speed(&source.files));
            if let Some(speed) = own.transpose()?.flatten() {
                return Ok(speed);
            }
            match storage::measure_burst_speed(&Arc::new(storage::sample_file(folder, SAMPLE_BYTES)?))? {
                Some(speed) => Ok(speed),
                None => fail!(Input, "a file in {} does not hold what was written to it", folder.display()),
            }
        })
    }
}
