//! Reads a GGUF file's header from its first bytes, so that a model that cannot run is refused before it is downloaded.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, IoContext, Result, fail};
use crate::gguf::Header;
use crate::model::{Role, check_header};
use crate::size::MIB;
use crate::text::Tokenizer;

/// How much is read at first. Most of a header is its vocabulary, which takes up to 16 MiB.
const FIRST_BYTES: u64 = MIB;

/// The header of a file of `file_bytes`. `extend` gets the file's start, and must lengthen it to the given size.
pub fn read(
    subject: &str,
    file_bytes: u64,
    mut extend: impl FnMut(&mut Vec<u8>, u64) -> Result<()>,
) -> Result<Header> {
    let mut prefix = Vec::new();
    let mut bytes = FIRST_BYTES;
    // The parser has a limit on a header's size, which ends this loop for a large file.
    loop {
        extend(&mut prefix, bytes.min(file_bytes))?;
        match Header::from_prefix(subject, &prefix)? {
            Some(header) => return Ok(header),
            None if bytes >= file_bytes => {
                fail!(Hub, "{subject} ends within its header; choose another quant or repository");
            }
            None => bytes *= 2,
        }
    }
}

/// The header of a file on disk.
pub fn read_local(path: &Path) -> Result<Header> {
    let action = || format!("read {}", path.display());
    let file = File::open(path).doing(action)?;
    read(&path.display().to_string(), file.metadata().doing(action)?.len(), |prefix, bytes| {
        (&file).take(bytes - prefix.len() as u64).read_to_end(prefix).map(drop).doing(action)
    })
}

/// Whether a file on disk is a model, and not a file that goes with one.
pub fn is_model(path: &Path) -> bool {
    read_local(path).is_ok_and(|header| Role::of(&header) == Role::Model)
}

/// Refuses a whole file, or a first shard, that could not run.
pub fn check(header: &Header, subject: &str) -> Result<()> {
    check_header(header).and_then(|()| Tokenizer::check_names(&header.metadata)).map_err(
        |error| match error {
            Error::Model(why) => {
                Error::Model(format!("{subject} cannot run, so it is not downloaded: {why}"))
            }
            other => other,
        },
    )
}
