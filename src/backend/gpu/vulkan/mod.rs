//! The back end for any card with Vulkan 1.3. Only the loader and a driver are needed, since the shaders are in the
//! binary as SPIR-V.
//!
//! `instance` lists the cards and `device` opens one. `memory` has its buffers and `pipelines` its kernels. `commands`
//! records work, `stream` submits it, and `card` puts all that behind the seam.

mod card;
mod commands;
mod device;
mod instance;
mod memory;
mod pipelines;
mod shaders;
mod stream;

use std::sync::LazyLock;

use super::platform::{Absence, CardDriver, DriverFacts, Platform, Runtime};
use super::variants::Variant;
use crate::error::{Error, Result};
use crate::os;
use instance::Instance;

/// The makers of GPUs on the PCI bus that can run a model. A server's or a virtual machine's display is none of these.
const GPU_VENDOR_IDS: [u16; 3] = [0x1002, 0x10de, 0x8086];

static INSTANCE: LazyLock<Result<Instance, Absence>> = LazyLock::new(Instance::start);

pub struct Vulkan;

impl Platform for Vulkan {
    fn name(&self) -> &'static str {
        "Vulkan"
    }

    fn vendor_id(&self) -> Option<u16> {
        None
    }

    fn hiding_variables(&self) -> &'static [&'static str] {
        &[instance::VISIBLE_DEVICES]
    }

    fn cards_share_objects(&self) -> bool {
        false
    }

    fn monitor(&self) -> &'static str {
        "nvtop"
    }

    fn compiler_name(&self) -> &'static str {
        "its Vulkan package"
    }

    fn machine_has_a_card(&self) -> bool {
        os::gpu_vendor_ids().iter().any(|id| GPU_VENDOR_IDS.contains(id))
    }

    fn driver(&self) -> Result<DriverFacts, Absence> {
        let instance = INSTANCE.as_ref().map_err(Absence::clone)?;
        Ok(DriverFacts {
            version: "Vulkan 1.3".into(),
            cards: instance.cards.iter().map(|card| card.facts.listing.clone()).collect(),
        })
    }

    fn runtime(&self) -> Result<Box<dyn Runtime>> {
        let instance = INSTANCE.as_ref().map_err(|absence| Error::Gpu(absence.reason.clone()))?;
        Ok(Box::new(instance))
    }
}

impl Runtime for &'static Instance {
    fn compilers(&self) -> Vec<String> {
        Vec::new()
    }

    fn open(&self, ordinal: usize, variants: &[Variant]) -> Result<Box<dyn CardDriver>> {
        Ok(Box::new(card::VulkanCard::open(self, ordinal, variants)?))
    }
}
