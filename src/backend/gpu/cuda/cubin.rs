//! Builds the kernels for a target and for a model's tensor types, and keeps the result on disk.
//!
//! Each variant of a module has a file of its own, which is a line that gives its format, the SHA-256 of the image,
//! and the image: a CUBIN, or PTX. Its name has a hash of all that went into it. Whatever is wrong with the cache
//! only costs a compilation.

use std::sync::Once;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::nvrtc::{Image, Nvrtc, Target};
use super::source::Program;
use crate::backend::gpu::variants::Variant;
use crate::error::Result;
use crate::storage::{cache_folder, save};

const FORMAT: &[u8] = b"preheat-cubin 1\n";

/// The image of each module. Those that the cache lacks are compiled side by side.
pub fn build(nvrtc: &Nvrtc, target: Target, variants: &[Variant]) -> Result<Vec<Image>> {
    let options = options(target);
    let announcement = Once::new();
    let build_one = |program: &Program| {
        let inputs = (FORMAT, program, &options, nvrtc.version);
        let key = Sha256::digest(format!("{inputs:?}"));
        let path = cache_folder().map(|folder| folder.join(format!("kernels/{target}-{key:.32x}.cubin")));
        if let Some(image) = path.as_ref().and_then(|path| unpack(&std::fs::read(path).ok()?)) {
            return Ok((image, Ok(())));
        }
        announcement.call_once(|| {
            tracing::info!("compiling the GPU kernels for {target}; later starts find them in the cache");
        });
        let image = nvrtc.compile(&program.main, &program.headers, &options, target)?;
        let saved = path.map_or(Ok(()), |path| save(&path, |out| out.write_all(&pack(&image))));
        Ok((image, saved))
    };
    let built = side_by_side(&Program::all(variants), build_one)?;
    if let Some(error) = built.iter().find_map(|(_, saved)| saved.as_ref().err()) {
        tracing::warn!("the GPU kernels are not cached: {error}. Choose another folder with PREHEAT_CACHE");
    }
    Ok(built.into_iter().map(|(image, _)| image).collect())
}

/// Maps the programs on a few threads, which end afterwards. Each compilation takes some hundred MiB meanwhile.
fn side_by_side<T: Send>(
    programs: &[Program],
    work: impl Fn(&Program) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    const MAX_THREADS: usize = 4;
    let threads = std::thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS));
    match rayon::ThreadPoolBuilder::new().num_threads(threads).build() {
        Ok(pool) => pool.install(|| programs.par_iter().with_max_len(1).map(&work).collect()),
        Err(_) => programs.iter().map(work).collect(),
    }
}

fn options(target: Target) -> Vec<String> {
    vec![
        "--std=c++17".into(),
        "--device-as-default-execution-space".into(),
        format!("--gpu-architecture={target}"),
    ]
}

fn pack(image: &Image) -> Vec<u8> {
    [FORMAT, &Sha256::digest(&image.0), &image.0].concat()
}

/// `None` if the file is damaged, or of another format.
fn unpack(file: &[u8]) -> Option<Image> {
    let (hash, image) = file.strip_prefix(FORMAT)?.split_at_checked(Sha256::output_size())?;
    (*Sha256::digest(image) == *hash).then(|| Image(image.to_vec()))
}

#[cfg(test)]
mod tests {
    use super::super::compilers::Compilers;
    use super::*;
    use preheat_quant::TensorType;

    use crate::backend::gpu::KernelTypes;
    use crate::needs::Need;

    /// The newest major version of CUDA that the kernels are known to build with.
    const NEWEST_MAJOR: i32 = 13;

    /// The machine's NVRTC. If `PREHEAT_NVRTC` names one, it must load.
    fn real_compilers() -> Option<Compilers> {
        match Compilers::find(NEWEST_MAJOR) {
            Err(_) if std::env::var_os("PREHEAT_NVRTC").is_none() => {
                Need::Nvrtc.skip();
                None
            }
            compilers => Some(compilers.unwrap()),
        }
    }

    #[test]
    fn a_file_of_format_1_opens_unless_it_is_damaged() {
        // The hash is that of "abc".
        let file = b"preheat-cubin 1\n\
            \xba\x78\x16\xbf\x8f\x01\xcf\xea\x41\x41\x40\xde\x5d\xae\x22\x23\
            \xb0\x03\x61\xa3\x96\x17\x7a\x9c\xb4\x10\xff\x61\xf2\x00\x15\xad\
            abc";
        let image = unpack(file).unwrap();
        assert_eq!(image.0, b"abc");
        assert_eq!(pack(&image), file);
        for length in 0..file.len() {
            assert!(unpack(&file[..length]).is_none(), "{length}");
        }
    }

    #[test]
    fn the_real_compiler_builds_every_kernel_without_spills() {
        assert_no_spills(&KernelTypes::supported().variants());
    }

    #[test]
    #[ignore = "it takes several minutes; run it after a change to matvec.cuh or to a type"]
    fn the_real_compiler_builds_each_types_own_kernels_without_spills() {
        for kind in TensorType::supported().filter(|&kind| kind != TensorType::F32) {
            let mut variants = KernelTypes::of([(kind, 1), (TensorType::Q8_0, 1)]).variants();
            variants.retain(|variant| variant.module.name == "matvec");
            assert_no_spills(&variants);
        }
    }

    fn assert_no_spills(variants: &[Variant]) {
        let Some(compilers) = real_compilers() else { return };
        let nvrtc = compilers.usable().next().unwrap();
        let programs = Program::all(variants);
        for target in [61, 75, 86, 90, 120].map(Target::Cubin) {
            let strict = ["warn-on-spills", "warn-on-local-memory-usage", "warning-as-error"];
            let mut options = options(target);
            options.extend(strict.map(|option| format!("--ptxas-options=--{option}")));
            let build = |program: &Program| nvrtc.compile(&program.main, &program.headers, &options, target);
            for image in side_by_side(&programs, build).unwrap() {
                assert!(image.0.starts_with(b"\x7fELF"), "{target}");
            }
        }
    }

    #[test]
    fn the_real_compiler_lists_its_cards_and_makes_ptx_that_ends_with_a_zero() {
        let Some(compilers) = real_compilers() else { return };
        let nvrtc = compilers.usable().next().unwrap();
        assert!(nvrtc.capabilities.contains(&86), "{:?}", nvrtc.capabilities);
        let target = Target::Ptx(90);
        let program = &Program::all(&KernelTypes::of([]).variants())[0];
        let image = nvrtc.compile(&program.main, &program.headers, &options(target), target).unwrap();
        let text = std::ffi::CStr::from_bytes_with_nul(&image.0).unwrap().to_str().unwrap();
        assert!(text.contains(".target sm_90\n") && text.contains(".entry "));
    }
}
