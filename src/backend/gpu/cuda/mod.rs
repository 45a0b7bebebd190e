//! The back end for NVIDIA's cards. The driver and the compiler, NVRTC, are both loaded at run time.

mod calls;
mod compilers;
mod context;
mod cubin;
mod nvrtc;
mod search;
mod source;
#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use super::platform::{Absence, CardDriver, DriverFacts, Platform, Runtime};
use crate::backend::gpu::variants::Variant;
use crate::error::{Error, Result, fail};
use crate::os;
use calls::{CALLS, Missing, NO_DEVICE, SUCCESS, status_name};
use compilers::Compilers;
use context::CudaContext;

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

    fn maker(&self) -> &'static str {
        "NVIDIA"
    }

    fn monitor(&self) -> &'static str {
        "nvidia-smi"
    }

    fn compiler_name(&self) -> &'static str {
        "NVRTC"
    }

    fn machine_has_a_card(&self) -> bool {
        os::gpu_vendor_ids().contains(&PCI_VENDOR_ID)
    }

    fn driver(&self) -> Result<DriverFacts, Absence> {
        let Driver { major, minor, cards } = DRIVER.clone()?;
        Ok(DriverFacts { version: format!("CUDA {major}.{minor}"), cards })
    }

    fn runtime(&self) -> Result<Box<dyn Runtime>> {
        let driver = DRIVER.clone().map_err(|absence| Error::Gpu(absence.reason))?;
        Ok(Box::new(CudaRuntime { compilers: Compilers::find(driver.major)? }))
    }
}

/// A driver that has started, and the version of CUDA that it supports.
#[derive(Clone, Copy)]
struct Driver {
    major: i32,
    minor: i32,
    cards: usize,
}

impl Driver {
    fn start() -> Result<Self, Absence> {
        let broken = |why: &str| Absence { reason: format!("the NVIDIA driver {why}"), is_surprising: true };
        let calls = CALLS.as_ref().map_err(|missing| match missing {
            Missing::Library => Absence {
                reason: "there is no libcuda.so.1; install NVIDIA's driver, and give a container --gpus all"
                    .into(),
                is_surprising: Cuda.machine_has_a_card(),
            },
            Missing::Function(name) => broken(&format!("lacks {name}; update it")),
        })?;
        let mut version = 0;
        let mut cards = 0;
        // SAFETY: each call gets a valid place for its answer.
        let status = unsafe {
            (calls.cuDriverGetVersion)(&mut version);
            match (calls.cuInit)(0) {
                SUCCESS => (calls.cuDeviceGetCount)(&mut cards),
                status => status,
            }
        };
        // The driver writes CUDA 12.4 as 12040.
        let driver = Self { major: version / 1000, minor: version % 1000 / 10, cards: cards as usize };
        match status {
            // Users hide their cards on purpose, with the variable.
            SUCCESS | NO_DEVICE if cards == 0 => Err(Absence {
                reason: "the NVIDIA driver sees no card; check nvidia-smi and CUDA_VISIBLE_DEVICES".into(),
                is_surprising: false,
            }),
            SUCCESS if driver.major < OLDEST_MAJOR => Err(broken("is older than CUDA 12; update it")),
            SUCCESS => Ok(driver),
            status => Err(broken(&format!("does not start ({}); check nvidia-smi", status_name(status)))),
        }
    }
}

/// It exists only once the driver has started.
struct CudaRuntime {
    compilers: Compilers,
}

impl Runtime for CudaRuntime {
    fn compilers(&self) -> Vec<String> {
        self.compilers.usable().map(ToString::to_string).collect()
    }

    fn open(&self, ordinal: usize, variants: &[Variant]) -> Result<Box<dyn CardDriver>> {
        let mut context = CudaContext::open(ordinal)?;
        let capability = context.capability()?;
        if capability < OLDEST_CAPABILITY {
            let device = Cuda.device_name(ordinal);
            fail!(Gpu, "{device} ({}) is older than compute capability 6.1", context.facts()?.name);
        }
        for image in self.compilers.build(capability, variants)? {
            context.load_module(&image)?;
        }
        Ok(Box::new(context))
    }
}
