//! Parses one file's header.
//!
//! The file is untrusted. Nothing is allocated for a count or a length until the file is known to be large enough to
//! hold that much.

use std::cell::Cell;
use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use super::metadata::{ARRAY_ID, STRING_ID};
use super::{Array, Extent, MAGIC, Metadata, NumberKind, Shard, Strings, Tensor, Value, dialects, identify};
use crate::error::{Error, IoContext, Result, fail};
use crate::size::{MIB, Size};
use preheat_quant::TensorType;

/// The largest real headers, with vocabularies of 260,000 tokens, are 16 MiB.
const MAX_HEADER_BYTES: u64 = 128 * MIB;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;
const MAX_NAME_BYTES: u64 = (1 << 16) - 1;
const MAX_DIMENSIONS: u32 = 4;
const MAX_NESTING: usize = 8;
/// An array inside an array takes more memory than its bytes in the file, so their number has a limit of its own.
const MAX_NESTED_ARRAYS: u64 = 1 << 20;

/// What a file says before its tensors' data.
#[derive(Clone, Debug)]
pub struct Header {
    /// The format version.
    pub version: u32,
    /// The keys and values.
    pub metadata: Metadata,
    /// The tensors of this file, which may be one shard of a model.
    pub tensors: Vec<Tensor>,
}

impl Header {
    /// Parses the first bytes of a file, such as one that is yet to be downloaded, which messages call `name`.
    /// Returns `None` if the header goes on beyond them. Keys and tensors are named as they are written. With the header
    /// come the bytes of `prefix` that are the tokenizer's lists.
    pub(crate) fn from_prefix(name: &str, prefix: &[u8]) -> Result<Option<(Self, Range<usize>)>> {
        let mut parser = Parser::new(Path::new(name), prefix, prefix.len() as u64);
        match parser.header() {
            Ok(header) => {
                Ok(Some((header, parser.vocabulary.start as usize..parser.vocabulary.end as usize)))
            }
            Err(_) if prefix.is_empty() || parser.is_cut_short.get() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Names its keys and tensors as when a file is opened.
    pub(crate) fn translated(mut self) -> Result<Self> {
        dialects::translate(&mut self.metadata, &mut self.tensors)?;
        Ok(self)
    }
}

/// Reads an open file's header as it is written, and checks that the file holds all of its tensors.
pub fn read(shard: &Shard) -> Result<Header> {
    let input = BufReader::with_capacity(MIB as usize, GradualReader { file: &shard.file, bytes_read: 0 });
    let mut parser = Parser::new(&shard.path, input, shard.bytes);
    let header = parser.header()?;
    match header.tensors.iter().map(|tensor| tensor.extent.end()).max() {
        Some(end) if end > shard.bytes => Err(parser.truncated("tensors need", end)),
        _ => Ok(header),
    }
}

/// Limits each read to an eighth of what has been read so far. A large header still takes few reads, but little of
/// the tensor data behind it is pulled into the page cache, where it would be reported as resident.
struct GradualReader<'a> {
    file: &'a std::fs::File,
    bytes_read: usize,
}

impl Read for GradualReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let step = (self.bytes_read / 8).max(4096).min(out.len());
        let bytes = self.file.read(&mut out[..step])?;
        self.bytes_read += bytes;
        Ok(bytes)
    }
}

struct Parser<'a, R> {
    path: &'a Path,
    input: R,
    /// The length of `input`.
    input_bytes: u64,
    /// The offset in the file of the next byte to parse.
    position: u64,
    /// How many arrays inside arrays the header has declared so far.
    nested_arrays: u64,
    /// Whether parsing failed only because the input ended.
    is_cut_short: Cell<bool>,
    /// The bytes from the tokenizer's first list to the last one that follows with none but its own keys between.
    vocabulary: Range<u64>,
}

impl<'a, R: BufRead> Parser<'a, R> {
    fn new(path: &'a Path, input: R, input_bytes: u64) -> Self {
        Self {
            path,
            input,
            input_bytes,
            position: 0,
            nested_arrays: 0,
            is_cut_short: Cell::new(false),
            vocabulary: 0..0,
        }
    }

    fn header(&mut self) -> Result<Header> {
        let version = self.version()?;
        let tensor_count = self.u64()?;
        let key_count = self.u64()?;
        self.check_limit(tensor_count, MAX_TENSORS, "tensors")?;
        self.check_limit(key_count, MAX_KEYS, "keys")?;

        let mut metadata = Metadata::default();
        let mut is_past_vocabulary = false;
        for _ in 0..key_count {
            let start = self.position;
            let key = self.name()?;
            let value = self.value()?;
            if !key.starts_with("tokenizer.ggml.") {
                is_past_vocabulary = !self.vocabulary.is_empty();
            } else if !is_past_vocabulary && matches!(value, Value::Array(_)) {
                let start = if self.vocabulary.is_empty() { start } else { self.vocabulary.start };
                self.vocabulary = start..self.position;
            }
            if metadata.set(&key, value).is_some() {
                return Err(self.damaged(format!("it repeats the key {key:?}")));
            }
        }
        let alignment = super::alignment(&metadata).map_err(|error| self.damaged(error.to_string()))?;
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(self.tensor(&metadata, alignment)?);
        }
        self.resolve_offsets(&mut tensors, alignment)?;
        Ok(Header { version, metadata, tensors })
    }

    fn damaged(&self, why: String) -> Error {
        Error::Model(format!("{} is damaged: {why}; download it again", self.path.display()))
    }

    /// `what_needs` is "header needs" or "tensors need".
    fn truncated(&self, what_needs: &str, needed: u64) -> Error {
        self.is_cut_short.set(true);
        let name = self.path.display();
        let bytes = self.input_bytes;
        Error::Model(format!(
            "{name} is cut short: it has {bytes} bytes, and its {what_needs} at least {needed}; download it again"
        ))
    }

    fn check_limit(&self, count: u64, limit: u64, what: &str) -> Result<()> {
        if count > limit {
            return Err(self.damaged(format!("it claims {count} {what}, and the limit is {limit}")));
        }
        Ok(())
    }

    /// Checks that `count` items of at least `item_bytes` each fit in the rest of the file, and within the
    /// limit on a header's size.
    fn check_room(&self, count: u64, item_bytes: u64) -> Result<()> {
        match count.checked_mul(item_bytes).and_then(|bytes| bytes.checked_add(self.position)) {
            Some(end) if end <= MAX_HEADER_BYTES.min(self.input_bytes) => Ok(()),
            Some(end) if end <= MAX_HEADER_BYTES => Err(self.truncated("header needs", end)),
            _ => Err(self.damaged(format!(
                "a length of {count} at byte {} makes its header larger than the limit of {}",
                self.position,
                Size(MAX_HEADER_BYTES)
            ))),
        }
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.check_room(out.len() as u64, 1)?;
        self.position += out.len() as u64;
        self.input.read_exact(out).doing(|| format!("read {}", self.path.display()))
    }

    fn u32(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    fn u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Replaces the contents of `out` with the next `count` items of `item_bytes` each.
    fn bytes(&mut self, count: u64, item_bytes: usize, out: &mut Vec<u8>) -> Result<()> {
        self.check_room(count, item_bytes as u64)?;
        out.resize(count as usize * item_bytes, 0);
        self.fill(out)
    }

    fn text(&mut self, length: u64) -> Result<String> {
        let mut bytes = Vec::new();
        self.bytes(length, 1, &mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }

    fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        self.check_limit(length, MAX_NAME_BYTES, "bytes in a name")?;
        self.text(length)
    }

    /// Checks the magic number, and reads the version that follows it.
    fn version(&mut self) -> Result<u32> {
        let name = self.path.display();
        let start = self.input.fill_buf().doing(|| format!("read {name}"))?;
        // A file that ends inside the magic number is reported as truncated, by the next read.
        let ends_inside_magic = !start.is_empty() && MAGIC.starts_with(start);
        if !start.starts_with(&MAGIC) && !ends_inside_magic {
            return Err(identify::not_gguf(self.path, start));
        }
        let _magic = self.u32()?;
        match self.u32()? {
            version @ (2 | 3) => Ok(version),
            version if (1..=3).contains(&version.swap_bytes()) => fail!(
                Model,
                "{name} is a big-endian GGUF, made for the other byte order; download the little-endian file"
            ),
            version => {
                fail!(Model, "{name} is GGUF version {version}; preheat reads 2 and 3, so convert it again")
            }
        }
    }

    fn number_kind(&self, id: u32) -> Result<NumberKind> {
        NumberKind::from_id(id).ok_or_else(|| self.damaged(format!("a value has the unknown type {id}")))
    }

    fn value(&mut self) -> Result<Value> {
        match self.u32()? {
            STRING_ID => {
                let length = self.u64()?;
                self.text(length).map(Value::String)
            }
            ARRAY_ID => self.array(1).map(Value::Array),
            id => {
                let kind = self.number_kind(id)?;
                let mut bytes = [0; 8];
                self.fill(&mut bytes[..kind.bytes()])?;
                Ok(Value::Number(kind.decode(&bytes)))
            }
        }
    }

    fn array(&mut self, depth: usize) -> Result<Array> {
        self.check_limit(depth as u64, MAX_NESTING as u64, "levels of lists")?;
        let id = self.u32()?;
        let count = self.u64()?;
        let mut bytes = Vec::new();
        match id {
            STRING_ID => {
                self.check_room(count, 8)?;
                let mut strings = Strings::default();
                for _ in 0..count {
                    let length = self.u64()?;
                    self.bytes(length, 1, &mut bytes)?;
                    strings.push(&bytes);
                }
                Ok(Array::Strings(strings))
            }
            ARRAY_ID => {
                self.nested_arrays = self.nested_arrays.saturating_add(count);
                self.check_limit(self.nested_arrays, MAX_NESTED_ARRAYS, "lists within lists")?;
                (0..count).map(|_| self.array(depth + 1)).collect::<Result<_>>().map(Array::Arrays)
            }
            id => {
                let kind = self.number_kind(id)?;
                self.bytes(count, kind.bytes(), &mut bytes)?;
                Ok(Array::Numbers(kind, bytes))
            }
        }
    }

    /// Reads one tensor's description. Its offset is still relative to the start of the tensor data.
    fn tensor(&mut self, metadata: &Metadata, alignment: u64) -> Result<Tensor> {
        let name = self.name()?;
        let dimensions = self.u32()?;
        self.check_limit(dimensions.into(), MAX_DIMENSIONS.into(), &format!("dimensions for {name:?}"))?;
        let shape = (0..dimensions).map(|_| self.u64()).collect::<Result<Vec<_>>>()?;
        let id = self.u32()?;
        let offset = self.u64()?;
        let Some(kind) = TensorType::from_id(id) else {
            dialects::explain_unknown_type(metadata, id)?;
            fail!(
                Model,
                "the tensor {name:?} in {} has the unknown type {id}, perhaps from a fork of llama.cpp; \
                 download a standard quant such as Q4_K_M",
                self.path.display()
            );
        };
        let bytes =
            super::tensor_bytes(kind, &shape).map_err(|why| self.damaged(format!("{name:?} {why}")))?;
        if !offset.is_multiple_of(alignment) {
            return Err(self.damaged(format!("{name:?} lies at {offset}, off the alignment of {alignment}")));
        }
        Ok(Tensor { name, kind, shape, extent: Extent { shard: 0, offset, bytes } })
    }

    /// Makes the tensors' offsets relative to the start of the file, and checks that no two tensors overlap.
    fn resolve_offsets(&self, tensors: &mut [Tensor], alignment: u64) -> Result<()> {
        let data_start = self.position.next_multiple_of(alignment);
        let mut order: Vec<_> = tensors.iter_mut().collect();
        order.sort_by_key(|tensor| tensor.extent);
        let mut end = 0;
        for Tensor { name, extent, .. } in order {
            let start = extent.offset.checked_add(data_start);
            let Some(start) = start.filter(|start| start.checked_add(extent.bytes).is_some()) else {
                return Err(self.damaged(format!("{name:?} lies at the impossible offset {}", extent.offset)));
            };
            if start < end {
                return Err(self.damaged(format!("{name:?} overlaps the tensor before it")));
            }
            extent.offset = start;
            end = extent.end();
        }
        Ok(())
    }
}
