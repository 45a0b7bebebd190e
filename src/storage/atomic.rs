//! Writes a file so that a reader, or a crash, finds either the old one or the whole new one.

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{IoContext, Result};

/// Lets `fill` write a temporary file beside `path`, and then renames it. A device or a pipe, which a rename
/// would replace, is written to directly.
pub fn write_atomically(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let action = || format!("write {}", path.display());
    let write = |file: &File| {
        let mut out = BufWriter::new(file);
        fill(&mut out)?;
        out.flush().doing(action)
    };
    if path.metadata().is_ok_and(|facts| !facts.is_file()) {
        return write(&File::options().write(true).open(path).doing(action)?);
    }
    let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    let file = builder.prefix(".preheat-").permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    // Without the temporary name, which would only confuse.
    let plain = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::from_raw_os_error(libc::ENOENT),
        kind => kind.into(),
    };
    let file = file.map_err(plain).doing(action)?;
    write(file.as_file())?;
    file.as_file().sync_all().doing(action)?;
    file.persist(path).map(drop).map_err(|failure| failure.error).doing(action)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::fail;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, |out| out.write_all(b"old").doing(String::new)).unwrap();
        let failure = write_atomically(&path, |out| {
            out.write_all(&[0; 100_000]).unwrap();
            fail!(Input, "stopped")
        });
        assert!(failure.is_err());
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
