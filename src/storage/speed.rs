//! Measures how fast a model's disk can be read, in the way that the pager reads it.

use std::io::{self, BufWriter};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use preheat_quant::TensorType;
use rand::{RngCore, SeedableRng};
use tempfile::NamedTempFile;

use super::{Destination, Files, ReadRequest, Reader, open_queue};
use crate::error::{IoContext, Result};
use crate::gguf::{Extent, Metadata, TensorSpec, Writer};
use crate::ledger::{Item, Ledger};
use crate::os::IoBuffer;
use crate::settings::Io;
use crate::size::{MIB, Size};

const REQUEST_BYTES: u64 = 128 * MIB;
const SAMPLE_BYTES: u64 = 2 * REQUEST_BYTES;
/// No request starts after this.
const DURATION: Duration = Duration::from_millis(700);

/// A file of noise in `folder`, for measuring a disk that has no model. It is gone once it is closed.
pub fn sample_file(folder: &Path) -> Result<Files> {
    let file = write_noise(folder).doing(|| format!("write in {}", folder.display()))?;
    Files::open(file.path())
}

fn write_noise(folder: &Path) -> io::Result<NamedTempFile> {
    std::fs::create_dir_all(folder)?;
    let file = NamedTempFile::new_in(folder)?;
    let tensor = TensorSpec { name: "noise".into(), kind: TensorType::I8, shape: vec![SAMPLE_BYTES] };
    let mut writer = Writer::new(BufWriter::new(file.as_file()), &Metadata::default(), &[tensor])?;
    let mut noise = vec![0; MIB as usize];
    rand_chacha::ChaCha8Rng::seed_from_u64(0).fill_bytes(&mut noise);
    for _ in 0..SAMPLE_BYTES / MIB {
        writer.write(&noise)?;
    }
    writer.finish()?.into_inner()?.sync_all()?;
    Ok(file)
}

/// How many bytes a second direct reads get from the largest shard.
pub fn measure_disk_speed(files: &Arc<Files>) -> Result<Size> {
    let shards = files.gguf.shards().iter().map(|shard| shard.bytes).zip(0..);
    let (file_bytes, shard) = shards.max().expect("a model has a file");
    let mut buffer = IoBuffer::new(Ledger::real(true).allocate::<u8>(Item::Scratch, REQUEST_BYTES as usize)?);
    // The buffer is touched first, so that its page faults are not timed.
    buffer.fill(1);
    let queue = open_queue(files, None, Io::Auto, false)?;
    let mut reader = Reader::new(queue, files, Vec::new(), Arc::default());

    let start = Instant::now();
    let mut offset = 0;
    while offset < file_bytes && start.elapsed() < DURATION {
        let extent = Extent { shard, offset, bytes: REQUEST_BYTES.min(file_bytes - offset) };
        let mut request = ReadRequest::new(&[extent], Destination::Buffer { buffer, adopt: false });
        reader.read_all(std::slice::from_mut(&mut request))?;
        buffer = request.into_buffer().expect("the request was given a buffer");
        offset += extent.bytes;
    }
    Ok(Size((offset as f64 / start.elapsed().as_secs_f64()) as u64))
}
