//! Writes a GGUF file as a stream, so that a model never has to fit in memory.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use super::metadata::{ARRAY_ID, STRING_ID};
use super::{Array, MAGIC, Metadata, Value};
use preheat_quant::TensorType;

const VERSION: u32 = 3;

/// A tensor that is yet to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// How its values are stored.
    pub kind: TensorType,
    /// The dimensions in ggml's order (`ne`): the length of a row comes first.
    pub shape: Vec<u64>,
}

/// Writes the header at once, then takes the tensors' bytes in the order in which the tensors were listed.
pub struct Writer<W> {
    out: W,
    alignment: u64,
    position: u64,
    /// For each tensor that is not complete, in order, how many of its bytes are still to come.
    remaining_bytes: VecDeque<u64>,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl<W: Write> Writer<W> {
    /// Writes the header. `general.alignment`, if set, is obeyed.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[TensorSpec]) -> io::Result<Self> {
        let alignment = super::alignment(metadata).map_err(|error| invalid(error.to_string()))?;
        let mut header = MAGIC.to_vec();
        header.extend(VERSION.to_le_bytes());
        put_count(tensors.len(), &mut header);
        put_count(metadata.iter().len(), &mut header);
        for (key, value) in metadata.iter() {
            put_string(key.as_bytes(), &mut header);
            put_value(value, &mut header);
        }

        let mut remaining_bytes = VecDeque::new();
        let mut offset = 0u64;
        for TensorSpec { name, kind, shape } in tensors {
            put_string(name.as_bytes(), &mut header);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().flat_map(|size| size.to_le_bytes()));
            header.extend((*kind as u32).to_le_bytes());
            header.extend(offset.to_le_bytes());
            let bytes = super::tensor_bytes(*kind, shape).map_err(|why| invalid(format!("{name} {why}")))?;
            offset = offset
                .checked_add(bytes.next_multiple_of(alignment))
                .ok_or_else(|| invalid("the tensors are larger than any file".into()))?;
            if bytes > 0 {
                remaining_bytes.push_back(bytes);
            }
        }
        out.write_all(&header)?;
        let mut writer = Self { out, alignment, position: header.len() as u64, remaining_bytes };
        writer.pad()?;
        Ok(writer)
    }

    /// Writes the next bytes of the current tensor. A tensor may come in any number of pieces.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let Some(remaining_bytes) = self
            .remaining_bytes
            .front_mut()
            .filter(|remaining_bytes| **remaining_bytes >= bytes.len() as u64)
        else {
            return Err(invalid("more bytes than the tensor's shape allows".into()));
        };
        self.out.write_all(bytes)?;
        self.position += bytes.len() as u64;
        *remaining_bytes -= bytes.len() as u64;
        if *remaining_bytes == 0 {
            self.remaining_bytes.pop_front();
            self.pad()?;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, flushes, and returns the output.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.remaining_bytes.is_empty() {
            return Err(invalid(format!("{} tensors were left incomplete", self.remaining_bytes.len())));
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn pad(&mut self) -> io::Result<()> {
        let padding = self.position.next_multiple_of(self.alignment) - self.position;
        self.position += io::copy(&mut io::repeat(0).take(padding), &mut self.out)?;
        Ok(())
    }
}

fn put_count(count: usize, out: &mut Vec<u8>) {
    out.extend((count as u64).to_le_bytes());
}

fn put_string(string: &[u8], out: &mut Vec<u8>) {
    put_count(string.len(), out);
    out.extend(string);
}

fn put_value(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Number(number) => {
            out.extend((number.kind() as u32).to_le_bytes());
            number.encode(out);
        }
        Value::String(text) => {
            out.extend(STRING_ID.to_le_bytes());
            put_string(text.as_bytes(), out);
        }
        Value::Array(array) => {
            out.extend(ARRAY_ID.to_le_bytes());
            put_array(array, out);
        }
    }
}

fn put_array(array: &Array, out: &mut Vec<u8>) {
    let id = match array {
        Array::Numbers(kind, _) => *kind as u32,
        Array::Strings(_) => STRING_ID,
        Array::Arrays(_) => ARRAY_ID,
    };
    out.extend(id.to_le_bytes());
    put_count(array.len(), out);
    match array {
        Array::Numbers(_, bytes) => out.extend(bytes),
        Array::Strings(strings) => {
            for string in strings.iter() {
                put_string(string, out);
            }
        }
        Array::Arrays(arrays) => {
            for array in arrays {
                put_array(array, out);
            }
        }
    }
}
