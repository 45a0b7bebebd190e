//! Running on GPUs.
//!
//! `platform` is the seam that a back end implements, and `cuda/` is that back end for NVIDIA's cards. All else here
//! is written once, over the seam: `driver` and `page_lock` own the driver's objects, `staging` and `mailbox` move
//! activations, `uploader` and `upload_worker` move weights, and `compute/` launches the kernels.

mod card;
mod compute;
mod cuda;
mod driver;
mod mailbox;
mod page_lock;
mod platform;
mod staging;
mod upload_worker;
mod uploader;
mod variants;

pub use card::Card;
pub(super) use compute::Mode;
pub use compute::{
    ExpertCall, ExpertRoom, FEW_TOKENS, Gpu, KernelSpeed, SHORT_PASS_TOKENS, SharedCall, Trial, slot_bytes,
};
pub use mailbox::{Mailbox, MailboxSize, Message};
pub use page_lock::PageLock;
pub use platform::Platform;
pub use upload_worker::{MAX_UPLOAD_JOBS, UploadJob, UploadWorker};
pub use variants::KernelTypes;

/// The back end that drives the cards.
pub static PLATFORM: &dyn Platform = &cuda::Cuda;

/// The maker of a card in this machine that no back end drives, if there is one that could run a model.
pub fn unsupported_maker() -> Option<&'static str> {
    const AMD_PCI_VENDOR_ID: u16 = 0x1002;
    crate::os::gpu_vendor_ids().contains(&AMD_PCI_VENDOR_ID).then_some("AMD")
}
