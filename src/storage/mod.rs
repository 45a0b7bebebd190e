//! Gets a model's bytes into memory, by mapping its files or by direct reads, and writes small files safely.

mod async_queue;
mod atomic;
mod cache;
mod changes;
mod dense;
mod files;
mod mapping;
mod pool;
mod queue;
mod reader;
mod request;
mod rows;
#[cfg(test)]
pub mod simulated;
mod speed;
#[cfg(test)]
mod tests;
mod window;

pub use atomic::write_atomically;
pub use cache::{cache_folder, save};
pub use dense::DenseWeights;
pub use files::Files;
pub use mapping::{Granularity, Mapping};
pub use queue::open_queue;
pub use reader::Reader;
pub use request::{Completion, Destination, Outcome, Priority, ReadRequest};
pub use rows::RowReader;
pub use speed::{measure_disk_speed, sample_file};
pub use window::{DIRECT_READ_ALIGNMENT, window_capacity, window_of};
