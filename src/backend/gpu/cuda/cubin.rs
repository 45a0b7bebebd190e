//! Builds the kernels for a card and for a model's tensor types, and keeps the result on disk.
//!
//! A cached file is a line that gives its format, the SHA-256 of the CUBIN, and the CUBIN. Its name is a hash of
//! all that went into it. Whatever is wrong with the cache only costs a compilation.

use std::collections::BTreeSet;
use std::fmt::Write;

use sha2::{Digest, Sha256};

use super::nvrtc::Nvrtc;
use crate::backend::gpu::compute::kernels::ARGUMENT_SIZES;
use crate::error::Result;
use crate::storage::{cache_folder, save};
use preheat_quant::{TensorType, codebooks};

const FORMAT: &[u8] = b"preheat-cubin 1\n";

macro_rules! sources {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../../../kernels/gpu/cuda/", $name)))),+] };
}

const SOURCES: &[(&str, &str)] = sources![
    "preheat.cu",
    "attention.cuh",
    "blocks.cuh",
    "cache.cuh",
    "common.cuh",
    "delta.cuh",
    "linear_types.cuh",
    "table_types.cuh",
    "formats.cuh",
    "matvec.cuh",
    "picking.cuh",
    "ptx.cuh",
    "route.cuh",
    "rows.cuh",
    "streams.cuh",
    "tiled.cuh"
];

/// The text that NVRTC starts from.
fn main_source(types: &BTreeSet<TensorType>) -> String {
    let list: String = types.iter().map(|kind| format!(" X({kind})")).collect();
    let mut source = format!("#define TYPES(X){list}\n#include \"preheat.cu\"\n");
    for (name, bytes) in ARGUMENT_SIZES {
        _ = writeln!(source, "static_assert(sizeof({name}) == {bytes}, \"{name} differs from the host's\");");
    }
    source
}

/// The tables of `quant`, as a header.
fn codebooks_source() -> String {
    use codebooks::*;
    let words = |bytes: &[u8]| {
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|&word| format!("{}u", u32::from_le_bytes(word)))
            .collect::<Vec<_>>()
            .join(",")
    };
    let mut source = String::from("#pragma once\n");
    for (name, values) in [("IQ4", IQ4_VALUES), ("FP4", FP4_VALUES)] {
        _ = writeln!(source, "#define {name}_VALUES make_uint4({})", words(bytemuck::cast_slice(&values)));
    }
    for (name, levels, magnitudes, width) in [
        ("IQ1", IQ1.as_flattened(), [0, 8, 16, 0, 0, 0, 0, 0], 8),
        ("IQ2_XXS", IQ2_XXS.as_flattened(), IQ2_MAGNITUDES, 8),
        ("IQ2_XS", IQ2_XS.as_flattened(), IQ2_MAGNITUDES, 8),
        ("IQ2_S", IQ2_S.as_flattened(), IQ2_MAGNITUDES, 8),
        ("IQ3_XXS", IQ3_XXS.as_flattened(), IQ3_XXS_MAGNITUDES, 4),
        ("IQ3_S", IQ3_S.as_flattened(), IQ3_S_MAGNITUDES, 4),
    ] {
        let bytes: Vec<_> = levels.iter().map(|&level| magnitudes[usize::from(level)]).collect();
        let (kind, entries) = match width {
            8 => ("uint2", bytes.chunks(8).map(|entry| format!("{{{}}},", words(entry))).collect()),
            _ => ("u32", words(&bytes)),
        };
        _ = writeln!(source, "__device__ const {kind} {name}_BOOK[] = {{{entries}}};");
    }
    source
}

fn compile(nvrtc: &Nvrtc, source: &str, options: &[String]) -> Result<Vec<u8>> {
    nvrtc.compile(source, &[SOURCES, &[("codebooks.cuh", &codebooks_source())]].concat(), options)
}

fn options(capability: u32) -> Vec<String> {
    let fixed = ["--std=c++17", "--device-as-default-execution-space"].map(String::from);
    fixed.into_iter().chain([format!("--gpu-architecture=sm_{capability}")]).collect()
}

pub fn build(nvrtc: &Nvrtc, capability: u32, types: &BTreeSet<TensorType>) -> Result<Vec<u8>> {
    let (source, options) = (main_source(types), options(capability));
    let key = Sha256::digest(format!(
        "{:?}",
        (FORMAT, &source, SOURCES, codebooks_source(), &options, nvrtc.version)
    ));
    let path = cache_folder().map(|folder| folder.join(format!("kernels/sm_{capability}-{key:.32x}.cubin")));
    let intact = |file: Vec<u8>| {
        let (hash, cubin) = file.strip_prefix(FORMAT)?.split_at_checked(Sha256::output_size())?;
        (*Sha256::digest(cubin) == *hash).then(|| cubin.to_vec())
    };
    if let Some(cubin) = path.as_ref().and_then(|path| std::fs::read(path).ok()).and_then(intact) {
        return Ok(cubin);
    }

    tracing::info!("compiling the GPU kernels for sm_{capability}; later starts find them in the cache");
    let cubin = compile(nvrtc, &source, &options)?;
    let file = [FORMAT, &Sha256::digest(&cubin), &cubin].concat();
    if let Some(Err(error)) = path.map(|path| save(&path, |out| out.write_all(&file))) {
        tracing::warn!("the GPU kernels are not cached: {error}. Choose another folder with PREHEAT_CACHE");
    }
    Ok(cubin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_real_compiler_builds_every_kernel_without_spills() {
        let nvrtc = match Nvrtc::find(13) {
            Err(error) if std::env::var_os("PREHEAT_NVRTC").is_none() => {
                // Past the harness, which hides a passing test's words.
                return std::io::Write::write_fmt(
                    &mut std::io::stderr(),
                    format_args!("skipped the build for real cards: {error}\n"),
                )
                .unwrap();
            }
            nvrtc => nvrtc.unwrap(),
        };
        let types = TensorType::supported().collect();
        let source = main_source(&types);
        let build = |capability| {
            let strict = ["warn-on-spills", "warn-on-local-memory-usage", "warning-as-error"];
            let options =
                [options(capability), strict.map(|option| format!("--ptxas-options=--{option}")).into()]
                    .concat();
            let cubin =
                compile(&nvrtc, &source, &options).unwrap_or_else(|error| panic!("sm_{capability}: {error}"));
            assert!(cubin.starts_with(b"\x7fELF"));
        };
        std::thread::scope(|scope| {
            for capability in [75, 86, 90, 120] {
                scope.spawn(move || build(capability));
            }
        });
    }
}
