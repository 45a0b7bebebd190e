//! The GPU back ends.

pub mod cuda;

pub use cuda::{
    Card, ExpertCall, ExpertRoom, FEW_TOKENS, Gpu, MAX_UPLOAD_JOBS, PageLock, UploadJob, UploadWorker,
    page_lock, slot_bytes,
};
