//! Builds the kernels for a target and for a model's tensor types, and keeps the result on disk.
//!
//! Each variant of a module has a file of its own, which is a line that gives its format, the SHA-256 of the image,
//! and the image. Its name has a hash of all that went into it. Whatever is wrong with the cache
//! only costs a compilation.

use std::sync::Once;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::compiler::{Compiler, Image, Target};
use super::source::Program;
use crate::backend::gpu::variants::Variant;
use crate::error::Result;
use crate::storage::{cache_folder, save};

const FORMAT: &[u8] = b"preheat-cubin 1\n";

/// The image of each module. Those that the cache lacks are compiled side by side.
pub fn build(compiler: &Compiler, target: &Target, variants: &[Variant]) -> Result<Vec<Image>> {
    let Target { name, options, .. } = target;
    let announcement = Once::new();
    let build_one = |program: &Program| {
        let inputs = (FORMAT, program, options, compiler.version);
        let key = Sha256::digest(format!("{inputs:?}"));
        let path = cache_folder().map(|folder| folder.join(format!("kernels/{name}-{key:.32x}.cubin")));
        if let Some(image) = path.as_ref().and_then(|path| unpack(&std::fs::read(path).ok()?)) {
            return Ok((image, Ok(())));
        }
        announcement.call_once(|| {
            tracing::info!("compiling the GPU kernels for {name}; later starts find them in the cache");
        });
        let image = compiler.compile(program, target)?;
        let saved = path.map_or(Ok(()), |path| save(&path, |out| out.write_all(&pack(&image))));
        Ok((image, saved))
    };
    let built = side_by_side(&Program::all(variants, compiler.dialect.headers), build_one)?;
    if let Some(error) = built.iter().find_map(|(_, saved)| saved.as_ref().err()) {
        tracing::warn!("the GPU kernels are not cached: {error}. Choose another folder with PREHEAT_CACHE");
    }
    Ok(built.into_iter().map(|(image, _)| image).collect())
}

/// Maps the programs on a few threads, which end afterwards. Each compilation takes some hundred MiB meanwhile.
pub fn side_by_side<T: Send>(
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
    use super::*;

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
}
