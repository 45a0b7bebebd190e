//! Measures how fast a model's disk can be read, in the way that the pager reads it.

use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::{RngCore, SeedableRng};

use super::{Files, Reader, Target, Transfer, open_queue};
use crate::error::{IoContext, Result};
use crate::gguf::{Extent, Metadata, TensorSpec, Writer};
use crate::ledger::{Item, Ledger};
use crate::settings::Io;
use crate::size::{MIB, Size};
use preheat_quant::TensorType;

const READ_BYTES: u64 = 128 * MIB;
const DURATION: Duration = Duration::from_millis(700);

/// A file of noise in `folder`, for measuring a disk that has no model. It is gone once it is closed.
pub fn sample_file(folder: &Path) -> Result<Files> {
    let write = || {
        std::fs::create_dir_all(folder)?;
        let (file, bytes) = (tempfile::NamedTempFile::new_in(folder)?, 2 * READ_BYTES);
        let tensor = TensorSpec { name: "noise".into(), kind: TensorType::I8, shape: vec![bytes] };
        let mut writer = Writer::new(BufWriter::new(file.as_file()), &Metadata::default(), &[tensor])?;
        let mut noise = vec![0; MIB as usize];
        rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
        (0..bytes / MIB).try_for_each(|_| writer.write(&noise))?;
        writer.finish()?.into_inner()?.sync_all()?;
        Ok(file)
    };
    Files::open(write().doing(|| format!("write in {}", folder.display()))?.path())
}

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
