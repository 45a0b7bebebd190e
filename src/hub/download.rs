//! Downloads files into the cache. A download resumes where it stopped, is verified against its checksum, and is done
//! by only one process at a time.

use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::digest::DynDigest;
use ureq::http::{Response, StatusCode};

use super::cache::Repository;
use super::client::{self, Client, Failure};
use super::listing::{Checksum, Entry, Listing};
use super::{Progress, Reference, disk};
use crate::error::{Error, IoContext, Result, fail};
use crate::os::PositionalIo;
use crate::size::MIB;

/// A download is given up after this many tries in a row that receive nothing. The pauses between them add up to a
/// minute, which outlasts a brief outage.
const ATTEMPTS: u32 = 8;
const BUFFER_BYTES: usize = MIB as usize;
/// The characters of a file's path that are percent-encoded in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// Fetches files of one commit of one repository.
pub struct Downloader<'a> {
    client: &'a Client,
    /// The repository's place in the cache.
    pub repository: &'a Repository,
    pub reference: &'a Reference,
    /// The commit and its files.
    pub listing: &'a Listing,
}

impl<'a> Downloader<'a> {
    pub fn new(
        client: &'a Client,
        repository: &'a Repository,
        reference: &'a Reference,
        listing: &'a Listing,
    ) -> Self {
        Self { client, repository, reference, listing }
    }

    /// The folder that downloads fill, and how many more bytes these files will take there.
    pub fn space_needed(&self, files: &[&Entry]) -> (PathBuf, u64) {
        let mut needed_bytes = 0u64;
        for file in files {
            // The file, or the start of it, may already be in any of these places.
            let mut paths = vec![self.path(file)];
            if let Some(checksum) = &file.checksum {
                paths.push(self.repository.blob(checksum));
                paths.push(self.repository.partial_blob(checksum));
            }
            let present_bytes = paths.iter().filter_map(|path| disk::file_bytes(path)).max().unwrap_or(0);
            needed_bytes = needed_bytes.saturating_add(file.bytes.saturating_sub(present_bytes));
        }
        (self.repository.blobs(), needed_bytes)
    }

    /// The paths of these files in the snapshot, downloading those that are not there.
    pub fn fetch_all(&self, files: &[&Entry], progress: &mut dyn FnMut(Progress)) -> Result<Vec<PathBuf>> {
        files.iter().map(|file| self.fetch(file, progress)).collect()
    }

    /// The path of this file in the snapshot, downloading it if it is not there.
    pub fn fetch(&self, file: &Entry, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let path = self.path(file);
        let is_complete = |path: &PathBuf| disk::file_bytes(path) == Some(file.bytes);
        if is_complete(&path) {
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
        // Another process may have downloaded the file while this one waited for the lock.
        if !is_complete(&path) {
            if !is_complete(&self.repository.blob(checksum)) {
                self.download(file, checksum, progress)?;
            }
            self.repository.link(&self.listing.commit, &file.path, checksum)?;
        }
        Ok(path)
    }

    fn path(&self, file: &Entry) -> PathBuf {
        self.repository.snapshot(&self.listing.commit).join(&file.path)
    }

    /// How messages name a file.
    fn subject(&self, file: &Entry) -> String {
        format!("{} in {}", file.path, self.reference.repository())
    }

    /// Downloads a file to its blob. If a resumed download has the wrong checksum, the part that was already there
    /// may be to blame, so the file is downloaded once more from its start.
    fn download(&self, file: &Entry, checksum: &Checksum, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        loop {
            let mut partial =
                PartialDownload::open(self.repository.partial_blob(checksum), file, checksum, progress)?;
            let is_resumed = partial.bytes > 0;
            self.receive_with_retries(file, &mut partial, progress)?;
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

    /// Requests the rest of the file until it is complete, or [`ATTEMPTS`] tries in a row have received nothing.
    fn receive_with_retries(
        &self,
        file: &Entry,
        partial: &mut PartialDownload,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let mut failures = 0;
        while partial.bytes < file.bytes {
            let bytes_before = partial.bytes;
            let Err(failure) = self.receive(file, partial, progress) else { continue };
            failures = if partial.bytes > bytes_before { 1 } else { failures + 1 };
            self.client.back_off(failure, failures, ATTEMPTS).map_err(|failure| match failure {
                Failure::Transient { why, .. } => {
                    Error::Hub(format!("{why}; the download of {} will then resume", file.path))
                }
                Failure::Permanent(error) => error,
            })?;
        }
        Ok(())
    }

    /// Makes one request, and appends what it brings to `partial`. Each request goes to the hub first, because the
    /// signed URLs to which the hub redirects expire.
    fn receive(
        &self,
        file: &Entry,
        partial: &mut PartialDownload,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<(), Failure> {
        let repository = self.reference.repository();
        let commit = &self.listing.commit;
        let subject = self.subject(file);
        let encoded = utf8_percent_encode(&file.path, ESCAPED);
        let url = self.client.url(&format!("{repository}/resolve/{commit}/{encoded}"))?;
        let response = self.client.get(&url, partial.bytes..file.bytes, &subject)?;
        let mismatch =
            || Failure::permanent(format!("the hub's reply is not {subject}; check the proxy or mirror"));
        let sent = sent_range(&response, file.bytes).ok_or_else(mismatch)?;
        if !sent.contains(&partial.bytes) || sent.end > file.bytes {
            return Err(mismatch());
        }
        let is_whole_file = response.status() != StatusCode::PARTIAL_CONTENT;
        if is_whole_file && response.body().content_length().is_some_and(|bytes| bytes != file.bytes) {
            return Err(mismatch());
        }

        let activity = format!("downloading {}", file.path);
        let mut body = response.into_body().into_reader().take(sent.end - sent.start);
        let mut position = sent.start;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            progress(Progress { activity: &activity, done_bytes: partial.bytes, total_bytes: file.bytes });
            if position == sent.end {
                return Ok(());
            }
            let count = body.read(&mut buffer).map_err(|error| client::connection_failure(&url, error))?;
            if count == 0 {
                return Err(client::connection_failure(&url, "it closed before the file's end"));
            }
            // A server that ignores the `Range` header sends the file from its start, so some bytes may be old.
            let old_bytes = (partial.bytes - position).min(count as u64) as usize;
            partial.append(&buffer[old_bytes..count])?;
            position += count as u64;
        }
    }
}

/// Which bytes of the file a response's body holds, or `None` if its `Content-Range` is missing or malformed.
fn sent_range<Body>(response: &Response<Body>, file_bytes: u64) -> Option<Range<u64>> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0..file_bytes);
    }
    let range = client::header(response.headers(), "content-range")?.strip_prefix("bytes ")?;
    let (first, last) = range.split('/').next()?.split_once('-')?;
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    Some(first..last.checked_add(1)?)
}

/// The part of a file that has been downloaded, and the running hash of that part.
struct PartialDownload {
    path: PathBuf,
    file: File,
    bytes: u64,
    hasher: Box<dyn DynDigest>,
}

impl PartialDownload {
    /// Opens or creates the file at `path`, and hashes whatever an earlier download left in it.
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
            let chunk = &mut buffer[..(total_bytes - partial.bytes).min(BUFFER_BYTES as u64) as usize];
            partial
                .file
                .read_exact_at(chunk, partial.bytes)
                .doing(|| format!("read {}", partial.path.display()))?;
            partial.add_to_hash(chunk);
            progress(Progress { activity: &activity, done_bytes: partial.bytes, total_bytes });
        }
        Ok(partial)
    }

    fn append(&mut self, chunk: &[u8]) -> Result<()> {
        self.file.write_all_at(chunk, self.bytes).doing(|| disk::writing(&self.path))?;
        self.add_to_hash(chunk);
        Ok(())
    }

    fn add_to_hash(&mut self, chunk: &[u8]) {
        self.hasher.update(chunk);
        self.bytes += chunk.len() as u64;
    }

    fn digest(&mut self) -> String {
        self.hasher.finalize_reset().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}
