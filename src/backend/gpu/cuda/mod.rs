//! The back end for NVIDIA's cards. The driver and the compiler, NVRTC, are both loaded at run time.

mod compilers;
mod driver;
mod nvrtc;
mod search;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use super::cpp::card::OpenCard;
use super::platform::{Absence, CardDriver, DriverFacts, Platform, Runtime};
use crate::backend::gpu::variants::Variant;
use crate::error::{Error, Result, fail};
use compilers::Compilers;
use driver::Driver;

const PCI_VENDOR_ID: u16 = 0x10de;
/// The oldest major version of CUDA whose driver and NVRTC are used.
const OLDEST_MAJOR: i32 = 12;
/// The first compute capability with `dp4a`. Here and below, 61 stands for 6.1.
const OLDEST_CAPABILITY: u32 = 61;

static DRIVER: LazyLock<Result<Driver, Absence>> = LazyLock::new(Driver::start);

pub struct Cuda;

impl Platform for Cuda {
    fn name(&self) -> &'static str {
        "CUDA"
    }

    fn vendor_id(&self) -> Option<u16> {
        Some(PCI_VENDOR_ID)
    }

    fn hiding_variables(&self) -> &'static [&'static str] {
        &["CUDA_VISIBLE_DEVICES"]
    }

    fn cards_share_objects(&self) -> bool {
        true
    }

    fn monitor(&self) -> &'static str {
        "nvidia-smi"
    }

    fn compiler_name(&self) -> &'static str {
        "NVRTC"
    }

    fn driver(&self) -> Result<DriverFacts, Absence> {
        let Driver { version: (major, minor), cards, .. } = DRIVER.as_ref().map_err(Absence::clone)?;
        let cards = cards.iter().map(|card| card.facts.listing.clone()).collect();
        Ok(DriverFacts { version: format!("CUDA {major}.{minor}"), cards })
    }

    fn runtime(&self) -> Result<Box<dyn Runtime>> {
        let driver = DRIVER.as_ref().map_err(|absence| Error::Gpu(absence.reason.clone()))?;
        Ok(Box::new(CudaRuntime { driver, compilers: Compilers::find(driver.version.0)? }))
    }
}

struct CudaRuntime {
    driver: &'static Driver,
    compilers: Compilers,
}

impl Runtime for CudaRuntime {
    fn compilers(&self) -> Vec<String> {
        self.compilers.usable().map(|nvrtc| nvrtc.compiler.to_string()).collect()
    }

    fn open(&self, ordinal: usize, variants: &[Variant]) -> Result<Box<dyn CardDriver>> {
        let card = &self.driver.cards[ordinal];
        if card.capability < OLDEST_CAPABILITY {
            fail!(Gpu, "{} ({}) is older than compute capability 6.1", card.name, card.facts.listing.name);
        }
        let context = self.driver.retain(card)?;
        let images = self.compilers.build(card.capability, variants)?;
        Ok(Box::new(OpenCard::new(&self.driver.calls, card.name, card.facts.clone(), context, &images)?))
    }
}
