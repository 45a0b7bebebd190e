//! Gets a model's bytes into memory, by mapping its files or by direct reads, writes small files safely, and keeps the files
//! of the prompt cache on disk.

mod async_queue;
mod atomic;
mod cache;
mod changes;
mod dense;
mod entry_file;
mod entry_folder;
mod files;
mod fingerprint;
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
pub use entry_file::{CHUNK_BYTES, Key};
pub use entry_folder::{EntryFolder, EntryName, Stored};
pub use files::Files;
pub use mapping::{Granularity, Mapping};
pub use queue::open_queue;
pub use reader::Reader;
pub use request::{Completion, Destination, Outcome, Priority, ReadRequest};
pub use rows::RowReader;
pub use speed::{cached_speed, fresh_speed, measure_burst_speed, measure_disk_speed, sample_file};
pub use window::{DIRECT_READ_ALIGNMENT, window_capacity, window_of};
