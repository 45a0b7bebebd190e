//! Measures how fast a model's disk can be read, in the way that the pager reads it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Files, Reader, Target, Transfer, open_queue};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Item, Ledger};
use crate::settings::Io;
use crate::size::{MIB, Size};

const READ_BYTES: u64 = 128 * MIB;
const DURATION: Duration = Duration::from_millis(700);

/// Bytes a second of direct reads, from the largest shard.
pub fn measure_disk_speed(files: &Arc<Files>) -> Result<Size> {
    let shards = files.gguf.shards().iter().map(|shard| shard.bytes).zip(0..);
    let (file_bytes, shard) = shards.max().expect("a model has a file");
    let mut buffer = Ledger::real(true).allocate::<u8>(Item::Scratch, READ_BYTES as usize)?;
    // Touched first, so that page faults are not timed.
    buffer.fill(1);
    let mut reader =
        Reader::new(open_queue(files, None, Io::Auto, false)?, files, Vec::new(), Arc::default());
    let (start, mut bytes) = (Instant::now(), 0);
    for offset in (0..file_bytes).step_by(READ_BYTES as usize).take_while(|_| start.elapsed() < DURATION) {
        let extent = Extent { shard, offset, bytes: READ_BYTES.min(file_bytes - offset) };
        // SAFETY: the extent is aligned and no larger than the buffer, which nothing else uses.
        unsafe {
            reader.load(&[Transfer {
                extent,
                target: Target::Memory { window: buffer.as_mut_ptr(), adopt: false },
            }])
        }?;
        bytes += extent.bytes;
    }
    Ok(Size((bytes as f64 / start.elapsed().as_secs_f64()) as u64))
}
