//! Finds and checks the files of a split model, which are named `PREFIX-00001-of-00003.gguf`.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Shard;
use super::header::{self, Header};
use crate::error::{IoContext, Result, fail};

const SUFFIX_BYTES: usize = "-00001-of-00003.gguf".len();

/// The name of shard `number`, counted from 1.
pub fn shard_name(prefix: &str, number: usize, count: usize) -> String {
    format!("{prefix}-{number:05}-of-{count:05}.gguf")
}

/// The prefix, the number (from 1) and the count in a shard's name.
pub fn split_shard_name(name: &str) -> Option<(&str, usize, usize)> {
    let (prefix, suffix) = name.split_at_checked(name.len().checked_sub(SUFFIX_BYTES)?)?;
    let (number, count) = suffix.strip_prefix('-')?.strip_suffix(".gguf")?.split_once("-of-")?;
    let (number, count) = (number.parse().ok()?, count.parse().ok()?);
    (shard_name("", number, count) == suffix && (1..=count).contains(&number))
        .then_some((prefix, number, count))
}

/// Opens `path` and, if it is a shard, the others, in order.
pub fn open_all(path: &Path, prepare: fn(&File)) -> Result<Vec<(Shard, Header)>> {
    let given = open(path, prepare)?;
    let (number, count) = place(&given.1)?;
    if count <= 1 {
        return Ok(vec![given]);
    }
    // A link may carry the shard's name (as in the hub's cache) or point to the file that does.
    let named = |path: &Path| sibling_paths(path, number, count);
    let Some(paths) = named(path).or_else(|| named(&path.canonicalize().ok()?)) else {
        let (name, wanted) = (path.display(), shard_name("NAME", number, count));
        fail!(
            Model,
            "{name} is shard {number} of {count}; name it {wanted}, so that the others can be found"
        );
    };
    let missing: Vec<_> =
        paths.iter().filter(|path| !path.exists()).map(|path| path.display().to_string()).collect();
    if !missing.is_empty() {
        let list = missing.join(", ");
        fail!(
            Model,
            "the model is split into {count} files, and these are missing: {list}; download them too"
        );
    }
    let open_numbered = |(path, number): (&PathBuf, usize)| {
        let (shard, header) = open(path, prepare)?;
        let (found, of) = place(&header)?;
        if (found, of) != (number, count) {
            let name = path.display();
            fail!(Model, "{name} holds shard {found} of {of}, not {number} of {count}; download it again");
        }
        Ok((shard, header))
    };
    paths.iter().zip(1..).map(open_numbered).collect()
}

/// A shard's number (from 1) and the count, by its own header.
fn place(header: &Header) -> Result<(usize, usize)> {
    let index = header.metadata.get::<u32>("split.no")?.unwrap_or(0);
    Ok((index as usize + 1, header.metadata.get("split.count")?.unwrap_or(1)))
}

fn sibling_paths(path: &Path, number: usize, count: usize) -> Option<Vec<PathBuf>> {
    let suffix = shard_name("", number, count);
    split_shard_name(&suffix)?;
    let prefix = path.as_os_str().as_bytes().strip_suffix(suffix.as_bytes())?;
    let sibling =
        |number| OsStr::from_bytes(&[prefix, shard_name("", number, count).as_bytes()].concat()).into();
    Some((1..=count).map(sibling).collect())
}

fn open(path: &Path, prepare: fn(&File)) -> Result<(Shard, Header)> {
    let name = path.display();
    // Looked at before it is opened, because opening a named pipe would block.
    let facts = match std::fs::metadata(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            if let Ok(target) = path.read_link() {
                fail!(Input, "{name} is a link to {}, which is not there; mend the link", target.display());
            }
            fail!(Input, "there is no file {name}; check the path, or download a model with -hf USER/REPO")
        }
        facts => facts.doing(|| format!("open {name}"))?,
    };
    if !facts.is_file() {
        let what = if facts.is_dir() { "a folder" } else { "not a regular file" };
        fail!(Input, "{name} is {what}; give the path of a .gguf file");
    }
    let file = File::open(path).doing(|| format!("open {name}"))?;
    prepare(&file);
    let bytes = file.metadata().doing(|| format!("open {name}"))?.len();
    let shard = Shard { path: path.to_owned(), file, bytes };
    let header = header::read(&shard)?;
    Ok((shard, header))
}
