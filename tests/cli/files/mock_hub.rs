//! A hub on loopback that serves a folder as the repository `user/model`, by ranges, and counts what it sends.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::MIB;

/// A larger file is sparse, and never downloaded, so it is listed with a made-up checksum.
const MOST_HASHED_BYTES: u64 = 16 * MIB;

pub struct MockHub {
    /// The words that make a command line use it.
    pub variables: String,
    sent_bytes: Arc<AtomicU64>,
}

impl MockHub {
    pub fn of(folder: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let sent_bytes = Arc::new(AtomicU64::new(0));
        let counter = sent_bytes.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (folder, counter) = (folder.clone(), counter.clone());
                std::thread::spawn(move || answer(&stream, &folder, &counter));
            }
        });
        Self { variables: format!("HF_HOME=hub HF_ENDPOINT=http://{address} NO_PROXY=127.0.0.1"), sent_bytes }
    }

    /// The size of the bodies that were asked for since the last call.
    pub fn take_sent_bytes(&self) -> u64 {
        self.sent_bytes.swap(0, Ordering::SeqCst)
    }
}

fn describe(entry: io::Result<fs::DirEntry>) -> Value {
    let entry = entry.unwrap();
    let name = entry.file_name().into_string().unwrap();
    let size = entry.metadata().unwrap().len();
    let hashed =
        if size <= MOST_HASHED_BYTES { fs::read(entry.path()).unwrap() } else { name.clone().into() };
    json!({ "type": "file", "path": name, "lfs": { "oid": format!("{:x}", Sha256::digest(hashed)), "size": size } })
}

fn answer(mut stream: &TcpStream, folder: &Path, sent_bytes: &AtomicU64) -> io::Result<u64> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let target = lines[0].split(' ').nth(1).unwrap();
    let mut reply = |status: &str, bytes: u64, body: &mut dyn Read| {
        sent_bytes.fetch_add(bytes, Ordering::SeqCst);
        write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {bytes}\r\n\r\n")?;
        io::copy(&mut body.take(bytes), &mut stream)
    };
    let text = if target.starts_with("/api/models/user/model/revision/") {
        json!({ "sha": "a".repeat(40) }).to_string()
    } else if target.starts_with("/api/models/user/model/tree/") {
        Value::from_iter(folder.read_dir()?.map(describe)).to_string()
    } else if target.starts_with("/user/model/resolve/") {
        let mut file = File::open(folder.join(target.rsplit('/').next().unwrap()))?;
        let size = file.metadata()?.len();
        let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let Some((first, last)) = range else { return reply("200 OK", size, &mut file) };
        let [first, last] = [first, last].map(|offset| offset.parse::<u64>().unwrap());
        file.seek(SeekFrom::Start(first))?;
        return reply(
            &format!("206 X\r\ncontent-range: bytes {first}-{last}/{size}"),
            last + 1 - first,
            &mut file,
        );
    } else {
        return reply("404 X", 0, &mut io::empty());
    };
    reply("200 OK", text.len() as u64, &mut text.as_bytes())
}
