//! The GGUF container: reading versions 2 and 3, whole or in shards, and writing version 3.
//!
//! Opening a model reads only its headers. It also checks that every tensor lies inside its file, so the rest of
//! the program can trust a [`Gguf`]'s offsets and sizes. Files from other converters than llama.cpp's are given
//! llama.cpp's names as they are opened ([`dialects`]).

mod dialects;
mod header;
mod identify;
mod metadata;
mod nextn;
mod shards;
mod sidecar;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

pub use dialects::SetAside;
pub use header::Header;
pub use metadata::{Array, FromValue, Metadata, Number, NumberKind, Strings, Value};
pub use shards::{shard_name, split_shard_name};
pub use writer::{TensorSpec, Writer};

use crate::error::{Error, IoContext, Result, fail};
use crate::os::PositionalIo;
use preheat_quant::TensorType;

pub const MAGIC: [u8; 4] = *b"GGUF";
const DEFAULT_ALIGNMENT: u32 = 32;

/// Whether `path` is a regular file that begins with GGUF's magic number. A pipe is not opened, since that could block.
#[cfg(feature = "cli")]
pub(crate) fn has_magic(path: &Path) -> bool {
    use std::io::Read;

    let mut magic = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == MAGIC
}

/// A tensor's description, and where its bytes are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// How its values are stored.
    pub kind: TensorType,
    /// The dimensions in ggml's order (`ne`): the length of a row comes first.
    pub shape: Vec<u64>,
    /// Where its bytes are.
    pub extent: Extent,
}

impl Tensor {
    /// The `N` in a name that begins with `blk.N.`, which is the tensor's layer.
    pub(crate) fn block(&self) -> Option<usize> {
        self.name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
    }

    /// Whether it is one of the tensors that only a multi-token prediction (MTP) block has.
    pub(crate) fn is_nextn(&self) -> bool {
        self.name.contains(".nextn.")
    }
}

/// A contiguous range of bytes in one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Extent {
    /// An index into [`Gguf::shards`].
    pub shard: usize,
    /// Where the range begins, in bytes from the start of that file.
    pub offset: u64,
    /// The length.
    pub bytes: u64,
}

impl Extent {
    /// The offset of the first byte after this range.
    pub fn end(self) -> u64 {
        self.offset + self.bytes
    }

    /// The range of length `bytes` that begins `skip` bytes into this one.
    pub fn part(self, skip: u64, bytes: u64) -> Self {
        Self { offset: self.offset + skip, bytes, ..self }
    }
}

/// One file of a model, open for reading only.
#[derive(Debug)]
pub struct Shard {
    /// The path that the user gave, or that path with this shard's number.
    pub path: PathBuf,
    /// The open file.
    pub file: File,
    /// Its size when it was opened.
    pub bytes: u64,
}

/// The headers of a model's files.
#[derive(Debug)]
pub struct Gguf {
    /// The first shard's keys and values.
    pub metadata: Metadata,
    /// The format version of the first shard.
    pub version: u32,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    set_aside: Vec<SetAside>,
    shards: Vec<Shard>,
}

impl Gguf {
    /// Opens a model from its only file, or from any of its shards.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, |_| ())
    }

    /// Like [`open`](Self::open), but calls `prepare` on each file before anything is read from it.
    pub fn open_with(path: &Path, prepare: fn(&File)) -> Result<Self> {
        Self::from_shards(shards::open_all(path, prepare)?)
    }

    /// Joins the headers of a model's files, which are in order, and have their keys and tensors as written.
    pub(crate) fn from_shards(files: Vec<(Shard, Header)>) -> Result<Self> {
        let mut first = None;
        let mut shards = Vec::new();
        let mut tensors = Vec::new();
        for (shard, header) in files {
            for mut tensor in header.tensors {
                tensor.extent.shard = shards.len();
                tensors.push(tensor);
            }
            shards.push(shard);
            first.get_or_insert((header.metadata, header.version));
        }
        let (mut metadata, version) = first.expect("a model has at least one file");
        let found = tensors.len();
        let set_aside = dialects::translate(&mut metadata, &mut tensors)?;

        let mut by_name = HashMap::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if by_name.insert(tensor.name.clone(), index).is_some() {
                let name = shards[tensor.extent.shard].path.display();
                fail!(Model, "{name} repeats the tensor {:?}; download it again", tensor.name);
            }
        }
        if let Some(expected) = metadata.get::<usize>("split.tensors.count")?
            && expected != found
        {
            let name = shards[0].path.display();
            fail!(
                Model,
                "the shards of {name} hold {found} tensors, not {expected}; download all of them again"
            );
        }
        Ok(Self { metadata, version, tensors, by_name, set_aside, shards })
    }

    /// Every tensor of the text model, in the order of the files.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The files' other tensors, such as those of a vision encoder.
    pub fn set_aside(&self) -> &[SetAside] {
        &self.set_aside
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// The files, in order.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }

    /// The first file's path, by which messages name the model.
    pub fn path(&self) -> &Path {
        &self.shards[0].path
    }

    /// Fills `out` from the start of `extent`.
    pub fn read(&self, extent: Extent, out: &mut [u8]) -> Result<()> {
        let shard = &self.shards[extent.shard];
        match shard.file.read_exact_at(out, extent.offset) {
            Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Err(shard.shrank()),
            result => result.doing(|| format!("read {}", shard.path.display())),
        }
    }
}

impl Shard {
    /// The error for a file that no longer has the bytes that it had when it was opened.
    pub fn shrank(&self) -> Error {
        Error::Model(format!(
            "{} shrank while in use (it had {} bytes); wait until it is whole, then start again",
            self.path.display(),
            self.bytes
        ))
    }
}

/// The size of a tensor's data. An error completes a sentence that begins with the tensor's name.
fn tensor_bytes(kind: TensorType, shape: &[u64]) -> Result<u64, String> {
    let (block_weights, block_bytes) = kind.block();
    let block_weights = block_weights as u64;
    let row = shape.first().copied().unwrap_or(1);
    if !row.is_multiple_of(block_weights) {
        return Err(format!(
            "has rows of {row} weights, which {kind} cannot hold in blocks of {block_weights}"
        ));
    }
    let blocks = shape.iter().skip(1).copied().try_fold(row / block_weights, u64::checked_mul);
    // File offsets are signed, so no file can hold more than `i64::MAX` bytes.
    blocks
        .and_then(|blocks| blocks.checked_mul(block_bytes as u64))
        .filter(|&bytes| bytes <= i64::MAX as u64)
        .ok_or_else(|| format!("has the impossible shape {shape:?}"))
}

/// The alignment of tensor data. The specification asks for a multiple of 8 and ggml for a power of two, so either is
/// accepted.
fn alignment(metadata: &Metadata) -> Result<u64> {
    let bytes = metadata.get::<u32>("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    if bytes == 0 || !(bytes.is_multiple_of(8) || bytes.is_power_of_two()) {
        fail!(Model, "general.alignment is {bytes}, which is neither a multiple of 8 nor a power of two");
    }
    Ok(bytes.into())
}
