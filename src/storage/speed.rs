//! Measures how fast a model's disk can be read, in the way that the pager reads it, and keeps measured speeds of any
//! kind in the cache folder.

use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use preheat_quant::TensorType;
use rand::{Rng, RngCore, SeedableRng};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::{Destination, Files, ReadRequest, Reader, cache_folder, open_queue, save};
use crate::error::{IoContext, Result};
use crate::gguf::{Extent, Metadata, TensorSpec, Writer};
use crate::ledger::{Item, Ledger};
use crate::os::IoBuffer;
use crate::settings::Io;
use crate::size::{MIB, Size};

const REQUEST_BYTES: u64 = 128 * MIB;
/// No request starts after this.
const DURATION: Duration = Duration::from_millis(700);
/// In decode, a layer reads a few experts and waits for them. That is taken to be so many matrices of a MiB.
const BURST_MATRICES: u64 = 9;
/// The bursts read at most so many times the file's size.
const MAX_PASSES: u64 = 4;
/// No burst starts after this.
const BURSTS_DURATION: Duration = Duration::from_millis(800);

const FORMAT: &str = "preheat-speed";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct StoredSpeed {
    format: String,
    version: u32,
    subject: String,
    per_second: f64,
}

fn speed_path(subject: &str) -> Option<PathBuf> {
    cache_folder().map(|folder| folder.join(format!("speeds/{:.16x}.json", Sha256::digest(subject))))
}

/// The speed that was last measured for `subject`. One that cannot be read is only measured again.
pub fn cached_speed(subject: String, measure: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let bytes = speed_path(&subject).and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
    match serde_json::from_slice::<StoredSpeed>(&bytes) {
        Ok(stored) if stored.version == VERSION && stored.subject == subject && stored.per_second > 0.0 => {
            Ok(stored.per_second)
        }
        _ => fresh_speed(subject, measure),
    }
}

/// Measures a speed, and stores it for [`cached_speed`] if the cache folder can be written.
pub fn fresh_speed(subject: String, measure: impl FnOnce() -> Result<f64>) -> Result<f64> {
    let path = speed_path(&subject);
    let stored = StoredSpeed { format: FORMAT.into(), version: VERSION, subject, per_second: measure()? };
    _ = path.map(|path| save(&path, |out| Ok(serde_json::to_writer(out, &stored)?)));
    Ok(stored.per_second)
}

/// A file of noise in `folder`, for measuring a disk that has no model. It is gone once it is closed.
pub fn sample_file(folder: &Path, bytes: u64) -> Result<Files> {
    let file = write_noise(folder, bytes.next_multiple_of(MIB))
        .doing(|| format!("write in {}", folder.display()))?;
    Files::open(file.path())
}

fn write_noise(folder: &Path, bytes: u64) -> io::Result<NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    let file = NamedTempFile::new_in(folder)?;
    let tensor = TensorSpec { name: "noise".into(), kind: TensorType::I8, shape: vec![bytes] };
    let mut writer = Writer::new(BufWriter::new(file.as_file()), &Metadata::default(), &[tensor])?;
    let mut noise = vec![0; MIB as usize];
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
    for _ in 0..bytes / MIB {
        writer.write(&noise)?;
    }
    writer.finish()?.into_inner()?.sync_all()?;
    Ok(file)
}

/// Reads the largest shard into the same buffers, again and again.
struct Trial {
    reader: Reader,
    buffers: Vec<IoBuffer>,
    shard: usize,
    file_bytes: u64,
}

impl Trial {
    fn new(files: &Arc<Files>, buffers: u64, buffer_bytes: u64) -> Result<Self> {
        let shards = files.gguf.shards().iter().map(|shard| shard.bytes).zip(0..);
        let (file_bytes, shard) = shards.max().expect("a model has a file");
        let new_buffer = |_| {
            let mut buffer =
                IoBuffer::new(Ledger::real(true).allocate::<u8>(Item::Scratch, buffer_bytes as usize)?);
            // It is touched first, so that its page faults are not timed.
            buffer.fill(1);
            Ok(buffer)
        };
        let buffers = (0..buffers).map(new_buffer).collect::<Result<_>>()?;
        let queue = open_queue(files, None, Io::Auto, false)?;
        Ok(Self { reader: Reader::new(queue, files, Vec::new(), Arc::default()), buffers, shard, file_bytes })
    }

    /// Up to `bytes` of the shard, from `offset` on.
    fn extent(&self, offset: u64, bytes: u64) -> Extent {
        Extent { shard: self.shard, offset, bytes: bytes.min(self.file_bytes - offset) }
    }

    /// Reads one of these into each buffer, all at once, and returns their size.
    fn read(&mut self, extents: &[Extent]) -> Result<u64> {
        let request =
            |(buffer, &extent)| ReadRequest::new(&[extent], Destination::Buffer { buffer, adopt: false });
        let mut requests = Vec::from_iter(self.buffers.drain(..).zip(extents).map(request));
        self.reader.read_all(&mut requests)?;
        self.buffers.extend(requests.into_iter().filter_map(ReadRequest::into_buffer));
        Ok(extents.iter().map(|extent| extent.bytes).sum())
    }
}

/// How many bytes a second direct reads get from the largest shard, from its start on.
pub fn measure_disk_speed(files: &Arc<Files>) -> Result<Size> {
    let mut trial = Trial::new(files, 1, REQUEST_BYTES)?;
    let start = Instant::now();
    let mut offset = 0;
    while offset < trial.file_bytes && start.elapsed() < DURATION {
        offset += trial.read(&[trial.extent(offset, REQUEST_BYTES)])?;
    }
    Ok(Size((offset as f64 / start.elapsed().as_secs_f64()) as u64))
}

/// The same for the short bursts of scattered reads that decode makes. It is `None` if they would not show the disk's
/// speed, since the file is too small or mostly holes.
pub fn measure_burst_speed(files: &Arc<Files>) -> Result<Option<f64>> {
    // The arena has huge pages, into which a virtual disk can read twice as fast.
    let mut trial = Trial::new(files, BURST_MATRICES, 2 * MIB)?;
    // Each matrix of a burst comes from a part of the file of its own.
    let places = trial.file_bytes / MIB / BURST_MATRICES;
    if places == 0 {
        return Ok(None);
    }
    let mut random = rand_chacha::ChaCha8Rng::from_os_rng();
    let mut bytes = 0;
    let start = Instant::now();
    while bytes < MAX_PASSES * trial.file_bytes && start.elapsed() < BURSTS_DURATION {
        let matrix = |part| trial.extent((part * places + random.random_range(0..places)) * MIB, MIB);
        bytes += trial.read(&Vec::from_iter((0..BURST_MATRICES).map(matrix)))?;
    }
    let speed = bytes as f64 / start.elapsed().as_secs_f64();
    let holes =
        trial.buffers.iter().filter(|buffer| buffer[..MIB as usize].iter().all(|&byte| byte == 0)).count();
    Ok((2 * holes < trial.buffers.len()).then_some(speed))
}
