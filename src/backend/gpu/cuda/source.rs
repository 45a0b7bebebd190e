//! The text that the kernels are compiled from.

use std::fmt::Write;
use std::sync::LazyLock;

use crate::backend::gpu::compute::kernels::{Field, Layout};
use crate::backend::gpu::variants::Variant;
use preheat_quant::codebooks;

macro_rules! sources {
    ($($name:literal),+) => { &[$(($name, include_str!(concat!("../../../../kernels/gpu/cuda/", $name)))),+] };
}

/// The files of `kernels/gpu/cuda`, each with its name.
const SOURCES: &[(&str, &str)] = sources![
    ".clang-format",
    "attention.cuh",
    "attention_plain.cuh",
    "attention_tensor.cuh",
    "attention_tile.cuh",
    "blocks.cuh",
    "cache.cuh",
    "common.cuh",
    "delta.cuh",
    "delta_chunks.cuh",
    "delta_inputs.cuh",
    "formats.cuh",
    "grouping.cuh",
    "history.cuh",
    "indexer.cuh",
    "linear_types.cuh",
    "mailbox.cuh",
    "matvec.cuh",
    "prologue.cuh",
    "ptx.cuh",
    "rope.cuh",
    "route.cuh",
    "rows.cuh",
    "streams.cuh",
    "table_types.cuh",
    "tasks.cuh",
    "tiled.cuh",
    "top_logits.cuh"
];

/// All the text of one module.
#[derive(Debug)]
pub struct Program {
    /// What NVRTC starts from.
    pub main: String,
    /// The files that it includes, directly or not, each with its name.
    pub headers: Vec<(&'static str, &'static str)>,
}

impl Program {
    pub fn all(variants: &[Variant]) -> Vec<Self> {
        variants.iter().map(Self::new).collect()
    }

    fn new(Variant { module, types }: &Variant) -> Self {
        let mut main = String::new();
        if !types.is_empty() {
            let list: String = types.iter().map(|kind| format!(" X({kind})")).collect();
            _ = writeln!(main, "#define TYPES(X){list}");
        }
        _ = writeln!(main, "#include \"{}.cuh\"", module.name);
        main.extend(module.layouts.iter().copied().flatten().map(layout_assertions));
        let mut headers = Vec::new();
        add_includes(&main, &mut headers);
        Self { main, headers }
    }
}

/// Adds the files that `text` includes, and those that they include.
fn add_includes(text: &str, headers: &mut Vec<(&'static str, &'static str)>) {
    static CODEBOOKS: LazyLock<String> = LazyLock::new(codebooks_source);
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"')) {
        if headers.iter().all(|(known, _)| *known != name) {
            let header = match name {
                "codebooks.cuh" => ("codebooks.cuh", CODEBOOKS.as_str()),
                _ => *SOURCES.iter().find(|(known, _)| *known == name).expect("all sources are listed"),
            };
            headers.push(header);
            add_includes(header.1, headers);
        }
    }
}

/// Assertions that a struct in the kernels' source is laid out as the host's twin is.
///
/// NVRTC checks the struct's size. It has no `offsetof` in all its versions, so each field's offset, size and kind
/// are checked where a host compiler builds the kernels, which is in every test on the fake driver.
fn layout_assertions(&Layout { name, bytes, fields }: &Layout) -> String {
    let mut text = format!("static_assert(sizeof({name}) == {bytes}, \"{name} differs from the host's\");\n");
    text += "#ifndef __CUDACC_RTC__\n";
    for &Field { name: field, rust_type, offset, bytes } in fields {
        let is_float = rust_type == "f32";
        _ = writeln!(
            text,
            "static_assert(__builtin_offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {bytes} && \
             __is_same(decltype({name}::{field}), float) == {is_float}, \"{name}::{field} differs from the host's\");"
        );
    }
    text + "#endif\n"
}

/// The codebooks of the quantized types, as a header.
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
