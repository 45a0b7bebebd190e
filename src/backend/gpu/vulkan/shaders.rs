//! The SPIR-V of the shaders in `kernels/gpu/vulkan`. A test builds it from their source, and checks that it is current.

use crate::backend::gpu::codebooks::codebooks;
use crate::backend::gpu::compute::kernels::Module;

macro_rules! shaders {
    ($($name:literal),+) => { &[$(($name, include_bytes!(concat!("../../../../kernels/gpu/vulkan/spirv/", $name, ".spv")))),+] };
}

/// Each module has a shader of its name.
const SHADERS: &[(&str, &[u8])] = shaders![
    "attention",
    "delta",
    "grouping",
    "indexer",
    "mailbox",
    "matvec",
    "rows",
    "streams",
    "tiled",
    "tiled_tensor",
    "top_logits"
];

/// The SPIR-V that has a kernel. It is `None` for the kernels that Vulkan does without.
pub fn shader_of(module: &Module, kernel: &str, has_fragments: bool) -> Option<&'static [u8]> {
    let name = match kernel {
        "multiply_tensor" => has_fragments.then_some("tiled_tensor")?,
        "attend_tensor_16" | "attend_tensor_32" | "attend_tensor_64" | "delta_prepare" | "delta_scan" => {
            return None;
        }
        _ => module.name,
    };
    SHADERS.iter().find(|(known, _)| *known == name).map(|(_, code)| *code)
}

/// All codebooks, one after another, as the shaders expect them.
pub fn codebook_words() -> Vec<u32> {
    codebooks().into_iter().flat_map(|book| book.words).collect()
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::path::Path;
    use std::process::Command;

    use preheat_quant::TensorType;

    use super::*;
    use crate::backend::gpu::codebooks::{literals, value_tables};
    use crate::backend::gpu::compute::kernels::{Field, GROUP, Layout, MODULES};
    use crate::needs::Need;

    fn declaration(&Field { name, rust_type, bytes, .. }: &Field, layouts: &[&Layout]) -> String {
        let item = rust_type.trim_start_matches('[').split(';').next().unwrap().trim();
        let (kind, item_bytes) = match item {
            "u32" => ("int", 4),
            "f32" => ("float", 4),
            "u64" | "Address" => ("Address", 8),
            _ => (item, layouts.iter().find(|layout| layout.name == item).unwrap().bytes),
        };
        let suffix = if ["input", "output", "length"].contains(&name) { "_" } else { "" };
        let count =
            if rust_type.starts_with('[') { format!("[{}]", bytes / item_bytes) } else { String::new() };
        format!(" {kind} {name}{suffix}{count};")
    }

    /// What the shaders include as `host.glsl`.
    fn host_source() -> String {
        let mut source = String::new();
        let mut layouts: Vec<&Layout> = Vec::new();
        for module in MODULES {
            for layout in module.layouts.iter().copied().flatten() {
                if layouts.iter().all(|known| known.name != layout.name) {
                    let fields: String =
                        layout.fields.iter().map(|field| declaration(field, &layouts)).collect();
                    _ = writeln!(source, "struct {} {{{fields} }};", layout.name);
                    layouts.push(layout);
                }
            }
            for (index, kernel) in module.kernels.iter().enumerate() {
                _ = writeln!(source, "#define {} {index}", kernel.to_str().unwrap().to_uppercase());
            }
        }
        for kind in TensorType::supported() {
            let (weights, bytes) = kind.block();
            _ = writeln!(source, "#define TYPE_{kind} {}", kind as u32);
            _ = writeln!(source, "#define {kind}_GROUPS {}u\n#define {kind}_BYTES {bytes}u", weights / GROUP);
        }
        for (name, words) in value_tables() {
            _ = writeln!(source, "#define {name} uvec4({})", literals(&words));
        }
        let mut offset = 0;
        for book in codebooks() {
            _ = writeln!(source, "#define {} {offset}u", book.name);
            offset += size_of_val(&book.words[..]);
        }
        source
    }

    /// The first word is the magic number, and the third names the compiler's version.
    fn without_header(code: &[u8]) -> &[u8] {
        code.get(12..).unwrap_or_default()
    }

    #[test]
    fn the_spirv_is_that_of_its_source() {
        let Some(tools) = std::env::var_os("PREHEAT_TEST_VULKAN") else { return Need::Vulkan.skip() };
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels/gpu/vulkan");
        let scratch = tempfile::tempdir().unwrap();
        std::fs::write(scratch.path().join("host.glsl"), host_source()).unwrap();
        for (name, embedded) in SHADERS {
            let built = scratch.path().join("built.spv");
            let mut glslang = Command::new(Path::new(&tools).join("bin/glslang"));
            glslang
                .args(["--target-env", "vulkan1.3", "--target-env", "spirv1.5", "-g0", "--spirv-val", "-o"])
                .arg(&built);
            glslang.arg(format!("-I{}", scratch.path().display())).arg(sources.join(format!("{name}.comp")));
            let output = glslang.output().unwrap();
            let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{name}: {log}");
            let built = std::fs::read(built).unwrap();
            if std::env::var_os("PREHEAT_UPDATE_SHADERS").is_some() {
                std::fs::write(sources.join(format!("spirv/{name}.spv")), built).unwrap();
            } else {
                assert!(
                    without_header(&built) == without_header(embedded),
                    "{name}.spv is stale; run this test with PREHEAT_UPDATE_SHADERS=1"
                );
            }
        }
    }
}
