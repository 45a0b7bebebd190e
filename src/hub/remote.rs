//! One file on the hub, read by byte ranges.

use std::io::{self, Read};
use std::ops::Range;

use ureq::http::{Response, StatusCode, Uri};
use ureq::{Body, BodyReader, ResponseExt};

use super::client::{self, Client, Failure};
use crate::error::Result;

/// A file's download is given up after this many tries in a row that receive nothing. The pauses between them add up
/// to a minute, which outlasts a brief outage.
pub const ATTEMPTS: u32 = 8;

/// A file on the hub. Each connection has its own copy of this.
#[derive(Clone)]
pub struct RemoteFile<'a> {
    pub client: &'a Client,
    /// How messages name it.
    pub subject: String,
    pub bytes: u64,
    url: Uri,
    /// Where the hub last redirected to. Further ranges go there directly, so they do not count against its rate limit.
    storage_url: Option<Uri>,
}

/// The body of one response.
pub struct Stream {
    /// The bytes of the file that are still to come.
    pub range: Range<u64>,
    /// Whether the server sends the whole file, whatever was asked for.
    pub is_whole_file: bool,
    body: BodyReader<'static>,
    url: Uri,
}

impl<'a> RemoteFile<'a> {
    pub fn new(client: &'a Client, url: Uri, subject: String, bytes: u64) -> Self {
        Self { client, subject, bytes, url, storage_url: None }
    }

    /// Makes one request. The stream includes the first byte of `wanted`, but may start earlier and end anywhere.
    pub fn open(&mut self, wanted: Range<u64>) -> Result<Stream, Failure> {
        let range = Some(&wanted).filter(|&wanted| *wanted != (0..self.bytes));
        let get = |url| self.client.get(url, range, &self.subject);
        let storage_url = self.storage_url.take();
        let response = match storage_url.as_ref().map(get) {
            // The storage's signed URLs expire, and the hub then gives a new one.
            None | Some(Err(Failure::Permanent(_))) => get(&self.url)?,
            Some(result) => result?,
        };
        let url = response.get_uri().clone();
        self.storage_url = Some(url.clone()).filter(|url| *url != self.url);

        let is_whole_file = response.status() != StatusCode::PARTIAL_CONTENT;
        let sent = match response.body().content_length() {
            _ if !is_whole_file => content_range(&response),
            Some(bytes) if bytes != self.bytes => None,
            _ => Some(0..self.bytes),
        };
        let Some(range) = sent.filter(|sent| sent.contains(&wanted.start) && sent.end <= self.bytes) else {
            let subject = &self.subject;
            return Err(Failure::permanent(format!(
                "the hub's reply is not {subject}; check the proxy or mirror"
            )));
        };
        Ok(Stream { range, is_whole_file, body: response.into_body().into_reader(), url })
    }

    /// Lengthens `prefix`, which is the start of the file, to `bytes`.
    pub fn extend(&mut self, prefix: &mut Vec<u8>, bytes: u64) -> Result<()> {
        let mut filled = prefix.len();
        prefix.resize(bytes as usize, 0);
        let client = self.client;
        Ok(client.retry(ATTEMPTS, || {
            while filled < prefix.len() {
                let mut stream = self.open(filled as u64..bytes)?;
                while stream.range.start < stream.range.end.min(bytes) {
                    let start = stream.range.start as usize;
                    filled = filled.max(start + stream.read(&mut prefix[start..])?);
                }
            }
            Ok(())
        })?)
    }
}

impl Stream {
    /// Reads at least one byte. Neither `buffer` nor `range` may be empty.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let limit = (self.range.end - self.range.start).min(buffer.len() as u64) as usize;
        let count = match self.body.read(&mut buffer[..limit]) {
            Ok(0) => Err(io::Error::other("it closed before the file's end")),
            other => other,
        };
        let count = count.map_err(|error| client::connection_failure(&self.url, error))?;
        self.range.start += count as u64;
        if self.range.is_empty() {
            // The connection is kept for the next range only once the body has been seen to end.
            _ = self.body.read(&mut [0]);
        }
        Ok(count)
    }
}

/// The bytes that a response's `Content-Range` names, unless it is missing or malformed.
fn content_range(response: &Response<Body>) -> Option<Range<u64>> {
    let range = client::header(response.headers(), "content-range")?.strip_prefix("bytes ")?;
    let (first, last) = range.split('/').next()?.split_once('-')?;
    let first: u64 = first.parse().ok()?;
    let last: u64 = last.parse().ok()?;
    Some(first..last.checked_add(1)?)
}
