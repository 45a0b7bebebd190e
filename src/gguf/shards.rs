//! Finds and checks the files of a split model, which are named `PREFIX-00001-of-00003.gguf`.

use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::Shard;
use super::header::{self, Header};
use crate::error::{FileCause, IoContext, Result, fail};
use crate::os;

const SUFFIX_BYTES: usize = "-00001-of-00003.gguf".len();

/// The name of shard `number`, counted from 1.
pub fn shard_name(prefix: &str, number: usize, count: usize) -> String {
    format!("{prefix}-{number:05}-of-{count:05}.gguf")
}

/// The prefix, the number (from 1) and the count in a shard's name.
pub fn split_shard_name(name: &str) -> Option<(&str, usize, usize)> {
    let (prefix, suffix) = name.split_at_checked(name.len().checked_sub(SUFFIX_BYTES)?)?;
    let (number, count) = suffix.strip_prefix('-')?.strip_suffix(".gguf")?.split_once("-of-")?;
    let number = number.parse().ok()?;
    let count = count.parse().ok()?;
    // Writing the numbers again rules out other spellings that parse, such as `+0001`.
    let is_valid = shard_name("", number, count) == suffix && (1..=count).contains(&number);
    is_valid.then_some((prefix, number, count))
}

/// Opens `path` and, if it is one shard of several, all of them in order.
pub fn open_all(path: &Path, prepare: fn(&File)) -> Result<Vec<(Shard, Header)>> {
    let (shard, header) = open(path, prepare)?;
    let (number, count) = number_and_count(&header)?;
    if count <= 1 {
        return Ok(vec![(shard, header)]);
    }
    let mut shards = Vec::new();
    for (path, number) in find_shards(path, number, count)?.iter().zip(1..) {
        let (shard, header) = open(path, prepare)?;
        let (found_number, found_count) = number_and_count(&header)?;
        if found_number != number || found_count != count {
            fail!(
                Model,
                "{} holds shard {found_number} of {found_count}, not {number} of {count}; download it again",
                path.display()
            );
        }
        shards.push((shard, header));
    }
    Ok(shards)
}

/// A shard's number (from 1) and the number of shards, as its own header gives them.
fn number_and_count(header: &Header) -> Result<(usize, usize)> {
    let index = header.metadata.get::<u32>("split.no")?.unwrap_or(0);
    let count = header.metadata.get("split.count")?.unwrap_or(1);
    Ok((index as usize + 1, count))
}

/// The paths of all shards, given that `path` is shard `number` of `count`. Each of them exists.
fn find_shards(path: &Path, number: usize, count: usize) -> Result<Vec<PathBuf>> {
    // If `path` is a symbolic link, the shard's name may be the link's (as in the hub's cache) or its target's.
    let paths = sibling_paths(path, number, count)
        .or_else(|| sibling_paths(&path.canonicalize().ok()?, number, count));
    let Some(paths) = paths else {
        fail!(
            Model,
            "{} is shard {number} of {count}; name it {}, so that the others can be found",
            path.display(),
            shard_name("NAME", number, count)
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
    Ok(paths)
}

/// `path` with each shard's number in turn, or `None` if it is not named as shard `number` of `count` is.
fn sibling_paths(path: &Path, number: usize, count: usize) -> Option<Vec<PathBuf>> {
    let suffix = shard_name("", number, count);
    // The count comes from the file. This refuses one of over five digits, which also bounds the list below.
    split_shard_name(&suffix)?;
    let name = os::path_to_bytes(path);
    let prefix = name.strip_suffix(suffix.as_bytes())?;
    let sibling = |number| os::path_from_bytes([prefix, shard_name("", number, count).as_bytes()].concat());
    Some((1..=count).map(sibling).collect())
}

fn open(path: &Path, prepare: fn(&File)) -> Result<(Shard, Header)> {
    let name = path.display();
    // The file's type is checked before it is opened, because opening a named pipe would block.
    let info = match std::fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            if let Ok(target) = path.read_link() {
                fail!(Input, "{name} is a link to {}, which is not there; mend the link", target.display());
            }
            return Err(FileCause::NotFound(path.into()).into());
        }
        result => result.doing(|| format!("open {name}"))?,
    };
    if !info.is_file() {
        let what = if info.is_dir() { "a folder" } else { "not a regular file" };
        fail!(Input, "{name} is {what}; give the path of a .gguf file");
    }
    let file = match File::open(path) {
        Err(error) if os::is_file_limit(&error) => {
            let hint = os::FILE_LIMIT_HINT;
            fail!(Input, "cannot open {name}: too many files are open, and each shard must stay open; {hint}")
        }
        result => result.doing(|| format!("open {name}"))?,
    };
    prepare(&file);
    let bytes = file.metadata().doing(|| format!("open {name}"))?.len();
    let shard = Shard { path: path.to_owned(), file, bytes };
    let header = header::read(&shard)?;
    Ok((shard, header))
}
