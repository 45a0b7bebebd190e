//! A file while it downloads, and what it keeps on disk so that it can be resumed.
//!
//! A file that comes in one range grows from its start in `BLOB.incomplete`, and its length says how far it is. One that
//! comes in parallel has holes. It is in `BLOB.sparse.incomplete`, and `BLOB.sparse.json` lists the ranges that it lacks.
//! The names differ because other programs would take the holes for content.

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::disk;
use crate::error::{IoContext, Result};
use crate::os::PositionalIo;

/// llama.cpp takes no lock. A download of its own that has not grown for this long is taken to be abandoned.
const ABANDONED_AFTER: Duration = Duration::from_secs(120);

/// Where an unfinished download of `blob` may be: in order, with holes, or in llama.cpp's hands.
pub fn paths(blob: &Path) -> [PathBuf; 3] {
    ["incomplete", "sparse.incomplete", "downloadInProgress"].map(|suffix| blob.with_extension(suffix))
}

/// What one request asks for.
struct Piece {
    /// The first byte that has not been written.
    next: AtomicU64,
    end: u64,
}

impl Piece {
    fn missing(&self) -> Range<u64> {
        self.next.load(Acquire)..self.end
    }
}

/// A file that several threads fill. The caller holds the blob's lock.
pub struct Partial {
    pub file: File,
    pub path: PathBuf,
    bytes: u64,
    /// All that was missing at the start, in order.
    pieces: Vec<Piece>,
    /// Where the missing ranges are listed, if the file may have holes.
    journal: Option<PathBuf>,
}

impl Partial {
    /// Takes up what an earlier download of `blob` left, and cuts the rest into pieces of at most `piece_bytes`.
    pub fn open(blob: &Path, bytes: u64, piece_bytes: u64) -> Result<Self> {
        let [in_order, sparse, foreign] = paths(blob);
        let journal = blob.with_extension("sparse.json");
        let rename =
            |from: &Path, to: &Path| fs::rename(from, to).doing(|| format!("move {}", from.display()));
        if disk::file_bytes(&foreign) > disk::file_bytes(&in_order) && is_abandoned(&foreign) {
            rename(&foreign, &in_order)?;
        }
        if disk::file_bytes(&in_order) > Some(bytes) {
            disk::remove(&in_order)?;
        }

        let in_order_bytes = disk::file_bytes(&in_order).unwrap_or(0);
        let listed = read_journal(&journal, &sparse, bytes)
            .filter(|missing| total_bytes(missing.iter().cloned()) < bytes - in_order_bytes);
        let is_sparse = listed.is_some() || bytes - in_order_bytes > piece_bytes;
        let missing = match listed {
            Some(missing) => {
                disk::remove(&in_order)?;
                missing
            }
            None => {
                disk::remove(&sparse)?;
                disk::remove(&journal)?;
                let missing = Vec::from_iter(Some(in_order_bytes..bytes));
                if is_sparse {
                    // In this order, a kill between the steps loses nothing.
                    write_journal(&journal, &missing)?;
                    disk::open_or_create(&in_order)?;
                    rename(&in_order, &sparse)?;
                }
                missing
            }
        };

        let cut = |Range { start, end }: Range<u64>| {
            let piece = move |next: u64| Piece { next: next.into(), end: end.min(next + piece_bytes) };
            (start..end).step_by(piece_bytes as usize).map(piece)
        };
        let pieces = missing.into_iter().flat_map(cut).collect();
        let path = if is_sparse { sparse } else { in_order };
        Ok(Self {
            file: disk::open_or_create(&path)?,
            path,
            bytes,
            pieces,
            journal: is_sparse.then_some(journal),
        })
    }

    pub fn piece_count(&self) -> usize {
        self.pieces.len()
    }

    /// What a piece still lacks, which may be nothing.
    pub fn missing_in(&self, piece: usize) -> Range<u64> {
        self.pieces[piece].missing()
    }

    fn missing(&self) -> impl Iterator<Item = Range<u64>> {
        self.pieces.iter().map(Piece::missing).filter(|range| !range.is_empty())
    }

    /// How many bytes the file has in all.
    pub fn done_bytes(&self) -> u64 {
        self.bytes - total_bytes(self.missing())
    }

    /// How many bytes the file has before its first hole.
    pub fn leading_bytes(&self) -> u64 {
        self.missing().next().map_or(self.bytes, |range| range.start)
    }

    /// Stores the bytes of `chunk` that continue a piece, and returns whether there were any. `chunk` starts at
    /// `offset` in the file. If two threads bring the same bytes, both may write them, which does no harm.
    pub fn store(&self, offset: u64, chunk: &[u8]) -> Result<bool> {
        let chunk_end = offset + chunk.len() as u64;
        let mut is_new = false;
        for piece in &self.pieces[self.pieces.partition_point(|piece| piece.end <= offset)..] {
            let Range { start, end } = piece.missing();
            let end = end.min(chunk_end);
            if (offset..end).contains(&start) {
                let new = &chunk[(start - offset) as usize..(end - offset) as usize];
                self.file.write_all_at(new, start).doing(|| disk::writing(&self.path))?;
                piece.next.fetch_max(end, Release);
                is_new = true;
            }
            if piece.end >= chunk_end {
                break;
            }
        }
        Ok(is_new)
    }

    /// Records how far the download is. The content is synced first, so the list is true even after a power cut.
    pub fn checkpoint(&self) -> Result<()> {
        let Some(journal) = &self.journal else { return Ok(()) };
        let mut missing = Vec::<Range<u64>>::new();
        for range in self.missing() {
            match missing.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => missing.push(range),
            }
        }
        self.file.sync_data().doing(|| disk::writing(&self.path))?;
        write_journal(journal, &missing)
    }

    /// Makes the finished file the blob.
    pub fn publish(self, blob: &Path) -> Result<()> {
        disk::publish(&self.file, &self.path, blob)?;
        self.discard()
    }

    /// Removes all that this download has on disk.
    pub fn discard(self) -> Result<()> {
        [&self.path].into_iter().chain(&self.journal).try_for_each(|path| disk::remove(path))
    }
}

fn total_bytes(ranges: impl Iterator<Item = Range<u64>>) -> u64 {
    ranges.map(|range| range.end - range.start).sum()
}

fn is_abandoned(path: &Path) -> bool {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
}

fn write_journal(journal: &Path, missing: &[Range<u64>]) -> Result<()> {
    disk::write_text(journal, &serde_json::json!(missing).to_string())
}

/// The ranges that `sparse` lacks of its `bytes`, unless the list is absent or does not fit the file.
fn read_journal(journal: &Path, sparse: &Path, bytes: u64) -> Option<Vec<Range<u64>>> {
    let missing: Vec<Range<u64>> = serde_json::from_slice(&fs::read(journal).ok()?).ok()?;
    let is_ordered = missing.iter().flat_map(|range| [range.start, range.end]).chain([bytes]).is_sorted();
    let content_end = missing.last().filter(|last| last.end == bytes).map_or(bytes, |last| last.start);
    (is_ordered && (content_end..=bytes).contains(&disk::file_bytes(sparse)?)).then_some(missing)
}
