//! A hub on loopback that behaves as the real one does: a paged listing, small files behind a relative
//! redirect, and large ones on a second server. Faults can be scripted.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::time::Duration;
use std::{fs, thread};

use percent_encoding::percent_decode_str;
use preheat_quant::TensorType;
use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::error::Result;
use crate::gguf::{Metadata, TensorSpec, Writer};
use crate::hub::{Freshness, Hub, Settings};

pub const REPOSITORY: &str = "user/model";
const FILES_PER_PAGE: usize = 2;
/// Files of this size or more are in Git LFS, and are served by the second server.
const LARGE_BYTES: usize = 1000;

/// What goes wrong with one request for a file's content.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    DropAfter(usize),
    StallAfter(usize),
    IgnoreRange,
    Corrupt,
    Status(u16),
    /// A 429 with these header lines.
    RateLimit(&'static str),
    /// The body is held back until [`State::meeting`] is complete.
    Meet,
}

pub struct Request {
    pub is_to_hub: bool,
    pub target: String,
    pub authorization: Option<String>,
    /// The offsets of the first and the last byte in the `Range` header.
    pub range: Option<(usize, usize)>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Each request for a file's content takes the next of these, unless it is for a header.
    pub faults: VecDeque<Fault>,
    /// The same, for the requests for a header.
    pub header_faults: VecDeque<Fault>,
    /// A request that starts at one of these offsets always has that fault.
    pub faults_at: BTreeMap<usize, Fault>,
    pub meeting: Option<Arc<Barrier>>,
    /// Whether the hub has only the routes that llama.cpp uses, and no branch `main`.
    pub is_mirror: bool,
    /// How many more requests the storage answers before its URLs expire, if they do.
    pub expires_after: Option<usize>,
    /// A status and header lines with which every request is answered.
    pub refusal: Option<(u16, &'static str)>,
    /// Fields that replace those of every file in the listing.
    pub listing_overrides: Value,
    pub requests: Vec<Request>,
    /// The path and the offset of each request that reached a file's content, and was not for a header.
    pub transfers: Vec<(String, usize)>,
    /// The path and the length of each answer to a request for a header.
    pub header_reads: Vec<(String, usize)>,
    storage_address: String,
    home: PathBuf,
}

pub struct Mock {
    state: Arc<Mutex<State>>,
    pub settings: Settings,
    pub home: TempDir,
}

impl Mock {
    pub fn new<Name: Into<String>>(files: impl IntoIterator<Item = (Name, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, content)| (name.into(), content)).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let storage_address = listen(&state, false);
        state.lock().unwrap().storage_address = storage_address;
        let home = tempfile::tempdir().unwrap();
        state.lock().unwrap().home = home.path().into();
        let mut settings = Settings::new(&listen(&state, true), home.path());
        settings.retry_pause = Duration::from_millis(1);
        settings.second = Duration::from_micros(10);
        Self { state, settings, home }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn hub(&self) -> Hub {
        Hub::new(self.settings.clone()).unwrap()
    }

    /// `suffix` is empty or `:QUANT`.
    pub fn obtain(&self, suffix: &str, freshness: Freshness) -> Result<PathBuf> {
        self.hub().obtain(&format!("{REPOSITORY}{suffix}").parse().unwrap(), freshness, &mut |_| {})
    }

    pub fn pull(&self) -> PathBuf {
        self.obtain("", Freshness::Latest).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, expected: &str) {
        let message = self.obtain("", Freshness::Latest).unwrap_err().to_string();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }

    pub fn cached(&self) -> Option<PathBuf> {
        self.hub().cached(&REPOSITORY.parse().unwrap()).unwrap()
    }

    /// A path in the repository's folder of the cache.
    pub fn in_cache(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--user--model").join(path)
    }
}

/// A GGUF file of this architecture, filled up to `bytes` with a pattern that depends on `seed`.
pub fn gguf(architecture: &str, mut metadata: Metadata, bytes: usize, seed: usize) -> Vec<u8> {
    metadata.set("general.architecture", architecture);
    if metadata.get::<&str>("tokenizer.ggml.model").unwrap().is_none() {
        metadata.set("tokenizer.ggml.model", "llama");
    }
    let tensor = |name: &str| TensorSpec { name: name.into(), kind: TensorType::F32, shape: vec![1] };
    let mut file = Vec::new();
    Writer::new(&mut file, &metadata, &["token_embd.weight", "blk.0.attn_norm.weight"].map(tensor)).unwrap();
    file.extend((file.len()..bytes).map(|index| (index % 251 + seed) as u8));
    file
}

pub fn put(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub fn sha256(content: &[u8]) -> String {
    format!("{:x}", Sha256::digest(content))
}

fn listen(state: &Arc<Mutex<State>>, is_hub: bool) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let state = state.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let state = state.clone();
            thread::spawn(move || serve(&stream, &state, is_hub));
        }
    });
    address
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, is_to_hub: bool) -> io::Result<()> {
    let lines = BufReader::new(stream).lines().map_while(|line| line.ok().filter(|line| !line.is_empty()));
    let lines: Vec<_> = lines.collect();
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
    let request = Request {
        is_to_hub,
        target: lines[0].split(' ').nth(1).unwrap().into(),
        authorization: header("authorization: ").map(Into::into),
        range: (header("range: bytes=").and_then(|range| range.split_once('-')))
            .map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
    };
    let meeting = state.lock().unwrap().meeting.clone();
    let Reply { status, headers, body, fault } = {
        let mut state = state.lock().unwrap();
        let reply = state.answer(&request);
        state.requests.push(request);
        reply
    };
    write!(
        stream,
        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
        body.len()
    )?;
    match fault {
        Some(Fault::DropAfter(bytes)) => stream.write_all(&body[..bytes]),
        Some(Fault::StallAfter(bytes)) => {
            stream.write_all(&body[..bytes])?;
            // The connection stays open and silent until the client closes it.
            io::copy(&mut stream, &mut io::sink())?;
            Ok(())
        }
        Some(Fault::Meet) => {
            meeting.unwrap().wait();
            stream.write_all(&body)
        }
        _ => stream.write_all(&body),
    }
}

struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn reply(status: u16, headers: impl Into<String>, body: impl Into<Vec<u8>>) -> Reply {
    Reply { status, headers: headers.into(), body: body.into(), fault: None }
}

impl State {
    fn answer(&mut self, request: &Request) -> Reply {
        let target = request.target.as_str();
        let tree = format!("/api/models/{REPOSITORY}/tree/{}?recursive=true", self.commit);
        let decode = |path| percent_decode_str(path).decode_utf8_lossy().into_owned();
        if let Some((status, headers)) = self.refusal {
            reply(status, headers, "")
        } else if target.starts_with(&format!("/api/models/{REPOSITORY}/revision/")) && !self.is_mirror {
            reply(200, "", json!({ "sha": self.commit }).to_string())
        } else if target == format!("/api/models/{REPOSITORY}/refs") {
            reply(
                200,
                "",
                json!({ "branches": [{ "name": "master", "targetCommit": self.commit }] }).to_string(),
            )
        } else if let Some(cursor) = target.strip_prefix(&tree) {
            self.page(&tree, cursor.strip_prefix("&cursor=").map_or(0, |start| start.parse().unwrap()))
        } else if let Some(path) = target.strip_prefix(&format!("/{REPOSITORY}/resolve/{}/", self.commit)) {
            if self.files[&decode(path)].len() >= LARGE_BYTES {
                reply(302, format!("Location: {}/content/{path}\r\n", self.storage_address), "")
            } else {
                reply(307, format!("Location: /content/{path}\r\n"), "")
            }
        } else if let Some(path) = target.strip_prefix("/content/") {
            self.content(decode(path), request.range)
        } else {
            reply(404, "", "")
        }
    }

    fn page(&self, tree: &str, start: usize) -> Reply {
        let describe = |(path, content): (&String, &Vec<u8>)| {
            let size = content.len();
            let mut node = json!({ "type": "file", "path": path, "size": size, "oid": git_sha1(content) });
            if size >= LARGE_BYTES {
                node["lfs"] = json!({ "oid": sha256(content), "size": size });
            }
            for (key, value) in self.listing_overrides.as_object().into_iter().flatten() {
                node[key] = value.clone();
            }
            node
        };
        let nodes = Value::from_iter(self.files.iter().skip(start).take(FILES_PER_PAGE).map(describe));
        let next = start + FILES_PER_PAGE;
        let link =
            (next < self.files.len()).then(|| format!("Link: <{tree}&cursor={next}>; rel=\"next\"\r\n"));
        reply(200, link.unwrap_or_default(), nodes.to_string())
    }

    /// Whether a client has begun to download this file. It reads a header before it takes the file's lock.
    fn is_downloading(&self, path: &str) -> bool {
        let content = &self.files[path];
        let checksum = if content.len() >= LARGE_BYTES { sha256(content) } else { git_sha1(content) };
        let lock = format!(".locks/models--user--model/{checksum}.lock");
        let is_held = |cache: fs::DirEntry| {
            fs::File::open(cache.path().join(&lock)).is_ok_and(|file| file.try_lock_shared().is_err())
        };
        fs::read_dir(&self.home).unwrap().flatten().any(is_held)
    }

    fn content(&mut self, path: String, range: Option<(usize, usize)>) -> Reply {
        self.expires_after = match self.expires_after {
            Some(0) => {
                self.expires_after = None;
                return reply(403, "", "");
            }
            left => left.map(|left| left - 1),
        };
        let mut content = self.files[&path].clone();
        let size = content.len();
        let (first, last) = range.map_or((0, size - 1), |(first, last)| (first, last.min(size - 1)));
        let fault = if self.is_downloading(&path) {
            self.transfers.push((path, first));
            self.faults_at.get(&first).copied().or_else(|| self.faults.pop_front())
        } else {
            self.header_reads.push((path, last + 1 - first));
            self.header_faults.pop_front()
        };
        if fault == Some(Fault::Corrupt) {
            content[size - 1] ^= 1;
        }
        let reply = match (fault, range) {
            (Some(Fault::Status(status)), _) => reply(status, "", ""),
            (Some(Fault::RateLimit(headers)), _) => reply(429, headers, ""),
            (Some(Fault::IgnoreRange), _) | (_, None) => reply(200, "", content),
            _ => {
                reply(206, format!("Content-Range: bytes {first}-{last}/{size}\r\n"), &content[first..=last])
            }
        };
        Reply { fault, ..reply }
    }
}

fn git_sha1(content: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", content.len()).as_bytes(), content].concat()))
}
