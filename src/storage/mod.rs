//! Getting a model's bytes into memory: mapping, direct reads, and asking the kernel what is resident.
//!
//! The calls that exist only on Linux are here and in `host`.

mod atomic;
mod cache;
mod dense;
mod files;
mod mapping;
mod pages;
mod pool;
mod queue;
mod reader;
mod rows;
#[cfg(test)]
pub mod simulated;
mod speed;
#[cfg(test)]
mod tests;
mod uring;

pub use atomic::write_atomically;
pub use cache::{cache_folder, path_variable, save};
pub use dense::DenseWeights;
pub use files::Files;
pub use mapping::{Granularity, Mapping};
pub use pages::{bytes_read_from_disk, is_in_memory, lock_when_touched};
pub use queue::open_queue;
pub use reader::{Finished, Outcome, Priority, Reader, Target, Transfer, window_of};
pub use rows::RowReader;
pub use speed::{measure_disk_speed, sample_file};
pub use uring::try_io_uring;
