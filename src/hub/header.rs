//! Reads a GGUF file's header from its first bytes, so that a model that cannot run is refused before it is downloaded.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use crate::error::{Error, IoContext, Result, fail};
use crate::gguf::Header;
use crate::model::{Role, check_header};
use crate::size::{KIB, MIB};
use crate::text::Tokenizer;

/// How much is read at first. Most of a header is its vocabulary, which takes up to 16 MiB.
const FIRST_BYTES: u64 = MIB;
/// The same for a header that has no vocabulary, or one that need not be read.
const FIRST_BYTES_BESIDE_VOCABULARY: u64 = 64 * KIB;
/// Two vocabularies count as the same if they have one length, and so many bytes at each end are equal.
const COMPARED_BYTES: usize = 1024;

/// Gets the start of a file, and must lengthen it to the given size.
pub trait Extend: FnMut(&mut Vec<u8>, u64) -> Result<()> {}
impl<F: FnMut(&mut Vec<u8>, u64) -> Result<()>> Extend for F {}

/// The header of a file of `file_bytes`.
pub fn read(subject: &str, file_bytes: u64, extend: impl Extend) -> Result<Header> {
    read_on(subject, file_bytes, &mut Vec::new(), FIRST_BYTES, extend)?.0.translated()
}

/// The bytes of the header that are its vocabulary.
pub fn read_vocabulary(subject: &str, file_bytes: u64, extend: impl Extend) -> Result<Vec<u8>> {
    let mut prefix = Vec::new();
    let (_, vocabulary) = read_on(subject, file_bytes, &mut prefix, FIRST_BYTES, extend)?;
    Ok(prefix[vocabulary].to_vec())
}

/// The header as it is written. If it has this `vocabulary`, as a model's quants all do, that is not read again. Only its
/// ends are compared, so the header will do for a plan, and not for tokenizing.
pub fn read_around(
    vocabulary: &[u8],
    subject: &str,
    file_bytes: u64,
    mut extend: impl Extend,
) -> Result<Header> {
    let mut prefix = Vec::new();
    extend(&mut prefix, FIRST_BYTES_BESIDE_VOCABULARY.min(file_bytes))?;
    if vocabulary.len() > prefix.len().max(2 * COMPARED_BYTES)
        && let Some(start) = prefix.windows(COMPARED_BYTES).position(|bytes| vocabulary.starts_with(bytes))
        && let end = start + vocabulary.len()
        && end as u64 <= file_bytes
    {
        let (body, ending) = vocabulary.split_at(vocabulary.len() - COMPARED_BYTES);
        let mut joined = [&prefix[..start], body].concat();
        extend(&mut joined, (end as u64 + FIRST_BYTES_BESIDE_VOCABULARY).min(file_bytes))?;
        if joined[..end].ends_with(ending) {
            prefix = joined;
        }
    }
    Ok(read_on(subject, file_bytes, &mut prefix, FIRST_BYTES_BESIDE_VOCABULARY, extend)?.0)
}

/// Lengthens `prefix` until it holds the header: by `step_bytes` at first, and then by as much as has been added.
fn read_on(
    subject: &str,
    file_bytes: u64,
    prefix: &mut Vec<u8>,
    step_bytes: u64,
    mut extend: impl Extend,
) -> Result<(Header, Range<usize>)> {
    let given_bytes = prefix.len() as u64;
    // The parser has a limit on a header's size, which ends this loop for a large file.
    loop {
        let bytes = prefix.len() as u64;
        match Header::from_prefix(subject, prefix)? {
            Some(parsed) => return Ok(parsed),
            None if bytes >= file_bytes => {
                fail!(Hub, "{subject} ends within its header; choose another quant or repository");
            }
            None => extend(prefix, (bytes + step_bytes.max(bytes - given_bytes)).min(file_bytes))?,
        }
    }
}

/// The header of a file on disk.
pub fn read_local(path: &Path) -> Result<Header> {
    let action = || format!("read {}", path.display());
    let file = File::open(path).doing(action)?;
    read(&path.display().to_string(), file.metadata().doing(action)?.len(), |prefix: &mut Vec<u8>, bytes| {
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
