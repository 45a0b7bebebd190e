//! The GPU back ends.

mod card;
mod compute;
pub mod cuda;
mod staging;
mod upload_worker;
mod uploader;

pub use card::Card;
pub use compute::{ExpertCall, ExpertRoom, FEW_TOKENS, Gpu, KernelSpeed, Trial, slot_bytes};
use cuda::driver;
pub use driver::PageLock;
pub use staging::page_lock;
pub use upload_worker::{MAX_UPLOAD_JOBS, UploadJob, UploadWorker};
