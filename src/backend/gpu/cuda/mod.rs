//! NVIDIA's driver and compiler.

mod calls;
pub(super) mod cubin;
pub(super) mod driver;
mod nvrtc;

pub use driver::{Absence, Driver};
pub use nvrtc::Nvrtc;

pub use super::{Card, KernelSpeed, Trial};
