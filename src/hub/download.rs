//! Brings files into the cache: resumed, verified, and by one process at a time.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::digest::DynDigest;
use ureq::http::{Response, StatusCode};

use super::cache::Repository;
use super::client::{self, Client, Failure};
use super::listing::{Checksum, Entry, Listing};
use super::{Progress, Reference, disk};
use crate::error::{Error, IoContext, Result, fail};
use crate::size::MIB;

/// Tries in a row that gain no byte. Their pauses add up to a minute, which outlasts a brief outage.
const ATTEMPTS: u32 = 8;
const BUFFER_BYTES: usize = MIB as usize;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// Fetches files of one commit of one repository.
pub struct Downloader<'a> {
    client: &'a Client,
    /// Where the files go.
    pub repository: &'a Repository,
    /// Whose files they are.
    pub reference: &'a Reference,
    /// Which files there are.
    pub listing: &'a Listing,
}

impl<'a> Downloader<'a> {
    /// Fetches nothing yet.
    pub fn new(
        client: &'a Client,
        repository: &'a Repository,
        reference: &'a Reference,
        listing: &'a Listing,
    ) -> Self {
        Self { client, repository, reference, listing }
    }

    /// The folder that downloads fill, and how many more bytes these files will take there.
    pub fn space_for(&self, files: &[&Entry]) -> (PathBuf, u64) {
        let missing_bytes = |file: &&Entry| {
            let blobs = file.checksum.iter().flat_map(|checksum| {
                [self.repository.blob(checksum), self.repository.partial_blob(checksum)]
            });
            let present = blobs.chain([self.path(file)]).filter_map(|path| disk::file_bytes(&path)).max();
            file.bytes.saturating_sub(present.unwrap_or(0))
        };
        (self.repository.blobs(), files.iter().map(missing_bytes).fold(0, u64::saturating_add))
    }

    /// The paths of these files in the snapshot, downloading those that are not there.
    pub fn fetch_all(&self, files: &[&Entry], progress: &mut dyn FnMut(Progress)) -> Result<Vec<PathBuf>> {
        files.iter().map(|file| self.fetch(file, progress)).collect()
    }

    /// The path of this file in the snapshot, downloading it if it is not there.
    pub fn fetch(&self, file: &Entry, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let path = self.path(file);
        let is_whole = |path: &PathBuf| disk::file_bytes(path) == Some(file.bytes);
        if is_whole(&path) {
            return Ok(path);
        }
        let Some(checksum) = &file.checksum else {
            fail!(
                Hub,
                "the hub withholds the checksum of {}, as it does in a gated repository; \
                 accept the terms on its page, then set HF_TOKEN or run `hf auth login`",
                self.subject(file)
            );
        };
        let _lock = disk::lock(&self.repository.blob_lock(checksum), &file.path)?;
        // Whoever held the lock may have done the work.
        if !is_whole(&path) {
            if !is_whole(&self.repository.blob(checksum)) {
                self.download(file, checksum, progress)?;
            }
            self.repository.link(&self.listing.commit, &file.path, checksum)?;
        }
        Ok(path)
    }

    fn path(&self, file: &Entry) -> PathBuf {
        self.repository.snapshot(&self.listing.commit).join(&file.path)
    }

    fn subject(&self, file: &Entry) -> String {
        format!("{} in {}", file.path, self.reference.repository())
    }

    fn download(&self, file: &Entry, checksum: &Checksum, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        loop {
            let mut partial =
                Partial::open(self.repository.partial_blob(checksum), file, checksum, progress)?;
            let is_resumed = partial.bytes > 0;
            self.complete(file, &mut partial, progress)?;
            if partial.digest() == checksum.as_str() {
                return disk::publish(&partial.file, &partial.path, &self.repository.blob(checksum));
            }
            fs::remove_file(&partial.path).doing(|| format!("remove {}", partial.path.display()))?;
            let subject = self.subject(file);
            if !is_resumed {
                fail!(
                    Hub,
                    "{subject} arrived with the wrong checksum; try again, or check the proxy or mirror"
                );
            }
            tracing::warn!("the resumed download of {subject} has the wrong checksum; starting it afresh");
        }
    }

    /// Asks for the rest of the file again and again, for as long as that gains anything.
    fn complete(
        &self,
        file: &Entry,
        partial: &mut Partial,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut failures = 0;
        while partial.bytes < file.bytes {
            let bytes_before = partial.bytes;
            let Err(failure) = self.receive(file, partial, progress) else { continue };
            failures = if partial.bytes > bytes_before { 1 } else { failures + 1 };
            self.client.pause_or_give_up(failure, failures, ATTEMPTS).map_err(|failure| match failure {
                Failure::Unavailable { why, .. } => {
                    Error::Hub(format!("{why}; the download of {} will then resume", file.path))
                }
                Failure::Final(error) => error,
            })?;
        }
        Ok(())
    }

    /// One request. It starts at the hub each time, since the signed addresses that it redirects to expire.
    fn receive(
        &self,
        file: &Entry,
        partial: &mut Partial,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(), Failure> {
        let (repository, commit, subject) =
            (self.reference.repository(), &self.listing.commit, self.subject(file));
        let encoded = utf8_percent_encode(&file.path, ESCAPED);
        let address = self.client.address(&format!("{repository}/resolve/{commit}/{encoded}"))?;
        let response = self.client.get(&address, partial.bytes..file.bytes, &subject)?;
        let mismatch =
            || Failure::refused(format!("the hub's reply is not {subject}; check the proxy or mirror"));
        let is_of_use = |sent: &Range<u64>| sent.contains(&partial.bytes) && sent.end <= file.bytes;
        let Range { start: mut position, end } =
            sent_range(&response, file.bytes).filter(is_of_use).ok_or_else(mismatch)?;
        let is_whole_file = response.status() != StatusCode::PARTIAL_CONTENT;
        if is_whole_file && response.body().content_length().is_some_and(|bytes| bytes != file.bytes) {
            return Err(mismatch());
        }

        let activity = format!("downloading {}", file.path);
        let mut body = response.into_body().into_reader().take(end - position);
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            progress(Progress { activity: &activity, done_bytes: partial.bytes, total_bytes: file.bytes });
            if position == end {
                return Ok(());
            }
            let count = body.read(&mut buffer).map_err(|error| client::broken_connection(&address, error))?;
            if count == 0 {
                return Err(client::broken_connection(&address, "it closed before the file's end"));
            }
            // A server that ignores Range sends the start again.
            let known = (partial.bytes - position).min(count as u64) as usize;
            partial.append(&buffer[known..count])?;
            position += count as u64;
        }
    }
}

/// The part of a file that a response's body is.
fn sent_range<Body>(response: &Response<Body>, file_bytes: u64) -> Option<Range<u64>> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0..file_bytes);
    }
    let range = client::header(response.headers(), "content-range")?.strip_prefix("bytes ")?;
    let (first, last) = range.split('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
}

/// The start of a file, and the hash of it so far.
struct Partial {
    path: PathBuf,
    file: File,
    bytes: u64,
    hasher: Box<dyn DynDigest>,
}

impl Partial {
    /// Takes up what an earlier process left at `path`, if anything.
    fn open(
        path: PathBuf,
        entry: &Entry,
        checksum: &Checksum,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Self> {
        let hasher: Box<dyn DynDigest> = match checksum {
            Checksum::Sha256(_) => Box::new(sha2::Sha256::default()),
            Checksum::GitSha1(_) => {
                Box::new(<sha1::Sha1 as sha1::Digest>::new_with_prefix(format!("blob {}\0", entry.bytes)))
            }
        };
        let mut partial = Self { file: disk::open_or_create(&path)?, path, bytes: 0, hasher };
        let total_bytes = disk::file_bytes(&partial.path).unwrap_or(0);
        let activity = format!("checking the downloaded part of {}", entry.path);
        let mut buffer = vec![0; BUFFER_BYTES];
        while partial.bytes < total_bytes {
            let piece = &mut buffer[..(total_bytes - partial.bytes).min(BUFFER_BYTES as u64) as usize];
            partial
                .file
                .read_exact_at(piece, partial.bytes)
                .doing(|| format!("read {}", partial.path.display()))?;
            partial.absorb(piece);
            progress(Progress { activity: &activity, done_bytes: partial.bytes, total_bytes });
        }
        Ok(partial)
    }

    fn append(&mut self, piece: &[u8]) -> Result<()> {
        self.file.write_all_at(piece, self.bytes).doing(|| disk::writing(&self.path))?;
        self.absorb(piece);
        Ok(())
    }

    fn absorb(&mut self, piece: &[u8]) {
        self.hasher.update(piece);
        self.bytes += piece.len() as u64;
    }

    fn digest(&mut self) -> String {
        self.hasher.finalize_reset().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
