//! Downloads files into the cache. A download resumes where it stopped, is verified against its checksum, and is done
//! by only one process at a time.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::digest::DynDigest;

use super::cache::Repository;
use super::flat_cache::FlatCache;
use super::listing::{Checksum, Entry, Listing};
use super::partial::Partial;
use super::remote::RemoteFile;
use super::{Hub, Progress, Reference, disk, header, transfer};
use crate::error::{IoContext, Result, fail};
use crate::gguf::Header;
use crate::os::{self, PositionalIo};
use crate::size::MIB;

/// How much is hashed between two reports of progress.
const HASH_STEP_BYTES: u64 = 2 * MIB;
/// The characters of a file's path that are percent-encoded in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

/// Fetches files of one commit of one repository.
pub struct Downloader<'a> {
    hub: &'a Hub,
    /// The repository's place in the cache.
    pub repository: Repository,
    pub reference: &'a Reference,
    /// The commit and its files.
    pub listing: &'a Listing,
}

impl<'a> Downloader<'a> {
    pub fn new(hub: &'a Hub, repository: Repository, reference: &'a Reference, listing: &'a Listing) -> Self {
        Self { hub, repository, reference, listing }
    }

    /// The folder that downloads fill, and how many more bytes these files will take there.
    pub fn space_needed(&self, files: &[&Entry]) -> (PathBuf, u64) {
        let needed = files
            .iter()
            .filter(|file| self.lookalike(file).is_none())
            .map(|file| file.bytes.saturating_sub(self.repository.present_bytes(&self.listing.commit, file)));
        (self.repository.blobs(), needed.fold(0, u64::saturating_add))
    }

    /// Whether the cache has this file's content, under this commit or another.
    pub fn is_present(&self, file: &Entry) -> bool {
        self.local_copy(file).is_some()
    }

    /// The header of a GGUF file. If the file is not cached, only its start is requested.
    pub fn header(&self, file: &Entry) -> Result<Header> {
        if let Some(path) = self.local_copy(file) {
            return header::read_local(&path);
        }
        header::read(&self.subject(file), file.bytes, self.start_of(file)?)
    }

    /// Requests the start of a file, as far as it is asked to.
    pub fn start_of(&self, file: &Entry) -> Result<impl header::Extend + use<'a>> {
        self.checksum(file)?;
        let mut remote = self.remote(file)?;
        Ok(move |prefix: &mut Vec<u8>, bytes| remote.extend(prefix, bytes))
    }

    /// The path of this file in the snapshot, if it is there.
    pub fn downloaded(&self, file: &Entry) -> Option<PathBuf> {
        Some(self.path(file)).filter(|path| disk::file_bytes(path) == Some(file.bytes))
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
        let checksum = self.checksum(file)?;
        let _lock = disk::lock(&self.repository.blob_lock(checksum), &file.path)?;
        // Another process may have downloaded the file while this one waited for the lock.
        if !is_complete(&path) {
            if !is_complete(&self.repository.blob(checksum)) && !self.adopt(file, checksum, progress)? {
                self.download(file, checksum, progress)?;
            }
            self.repository.link(&self.listing.commit, &file.path, checksum)?;
        }
        Ok(path)
    }

    /// How messages name a file.
    pub fn subject(&self, file: &Entry) -> String {
        format!("{} in {}", file.path, self.reference.repository())
    }

    fn path(&self, file: &Entry) -> PathBuf {
        self.repository.snapshot(&self.listing.commit).join(&file.path)
    }

    fn local_copy(&self, file: &Entry) -> Option<PathBuf> {
        let blob = file.checksum.as_ref().map(|checksum| self.repository.blob(checksum));
        [self.path(file)].into_iter().chain(blob).find(|path| disk::file_bytes(path) == Some(file.bytes))
    }

    fn lookalike(&self, file: &Entry) -> Option<PathBuf> {
        FlatCache::new(&self.hub.settings, self.reference)?.lookalike(file)
    }

    fn checksum<'file>(&self, file: &'file Entry) -> Result<&'file Checksum> {
        let Some(checksum) = &file.checksum else {
            fail!(
                Hub,
                "the hub withholds the checksum of {}, as it does in a gated repository; \
                 accept the terms on its page, then set HF_TOKEN or run `hf auth login`",
                self.subject(file)
            );
        };
        Ok(checksum)
    }

    fn remote(&self, file: &Entry) -> Result<RemoteFile<'a>> {
        let client = &self.hub.client;
        let encoded = utf8_percent_encode(&file.path, ESCAPED);
        let url = client.url(&format!(
            "{}/resolve/{}/{encoded}",
            self.reference.repository(),
            self.listing.commit
        ))?;
        Ok(RemoteFile::new(client, url, self.subject(file), file.bytes))
    }

    /// Makes the blob a link to the file in llama.cpp's old cache, if that has it with the right checksum.
    fn adopt(&self, file: &Entry, checksum: &Checksum, progress: &mut dyn FnMut(Progress)) -> Result<bool> {
        let Some(path) = self.lookalike(file).and_then(|path| path.canonicalize().ok()) else {
            return Ok(false);
        };
        let Ok(content) = File::open(&path) else { return Ok(false) };
        if !Verifier::new(&content, &path, file, checksum).finish(progress)? {
            return Ok(false);
        }
        let blob = self.repository.blob(checksum);
        disk::create_parent(&blob)?;
        disk::remove(&blob)?;
        // A hard link outlasts the old cache, but cannot lead to another file system.
        Ok(fs::hard_link(&path, &blob).or_else(|_| os::symlink_file(&path, &blob)).is_ok())
    }

    /// Downloads a file to its blob. If a resumed download has the wrong checksum, the part that was already there
    /// may be to blame, so the file is downloaded once more from its start.
    fn download(&self, file: &Entry, checksum: &Checksum, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let settings = &self.hub.settings;
        let blob = self.repository.blob(checksum);
        let remote = self.remote(file)?;
        let activity = format!("downloading {}", file.path);
        loop {
            let partial = Partial::open(&blob, file.bytes, settings.request_bytes)?;
            let is_resumed = partial.done_bytes() > 0;
            let mut report = || {
                progress(Progress {
                    activity: &activity,
                    done_bytes: partial.done_bytes(),
                    total_bytes: file.bytes,
                });
            };
            // The hash follows the download, so that it reads from the page cache.
            let mut verifier = Verifier::new(&partial.file, &partial.path, file, checksum);
            report();
            transfer::receive(&remote, &partial, settings.connections, || {
                report();
                verifier.step(partial.leading_bytes())
            })?;
            report();
            if verifier.finish(progress)? {
                return partial.publish(&blob);
            }
            partial.discard()?;
            let subject = &remote.subject;
            if !is_resumed {
                fail!(
                    Hub,
                    "{subject} arrived with the wrong checksum; try again, or check the proxy or mirror"
                );
            }
            tracing::warn!("the resumed download of {subject} has the wrong checksum; starting it afresh");
        }
    }
}

/// Hashes a file on disk from its start, a step at a time.
struct Verifier<'a> {
    content: &'a File,
    path: &'a Path,
    entry: &'a Entry,
    checksum: &'a Checksum,
    hasher: Box<dyn DynDigest>,
    hashed_bytes: u64,
    buffer: Vec<u8>,
}

impl<'a> Verifier<'a> {
    fn new(content: &'a File, path: &'a Path, entry: &'a Entry, checksum: &'a Checksum) -> Self {
        let hasher: Box<dyn DynDigest> = match checksum {
            Checksum::Sha256(_) => Box::new(sha2::Sha256::default()),
            Checksum::GitSha1(_) => {
                Box::new(<sha1::Sha1 as sha1::Digest>::new_with_prefix(format!("blob {}\0", entry.bytes)))
            }
        };
        Self { content, path, entry, checksum, hasher, hashed_bytes: 0, buffer: Vec::new() }
    }

    /// Hashes more of the first `available_bytes`, and returns whether some of those are still left.
    fn step(&mut self, available_bytes: u64) -> Result<bool> {
        self.buffer.resize((available_bytes - self.hashed_bytes).min(HASH_STEP_BYTES) as usize, 0);
        let read = self.content.read_exact_at(&mut self.buffer, self.hashed_bytes);
        read.doing(|| format!("read {}", self.path.display()))?;
        self.hasher.update(&self.buffer);
        self.hashed_bytes += self.buffer.len() as u64;
        Ok(self.hashed_bytes < available_bytes)
    }

    /// Hashes the rest, and returns whether the file has its checksum.
    fn finish(mut self, progress: &mut dyn FnMut(Progress)) -> Result<bool> {
        let activity = format!("checking {}", self.entry.path);
        let total_bytes = self.entry.bytes;
        while self.step(total_bytes)? {
            progress(Progress { activity: &activity, done_bytes: self.hashed_bytes, total_bytes });
        }
        let digest: String = self.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digest == self.checksum.as_str())
    }
}
