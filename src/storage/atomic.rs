//! Writes a file so that a reader, or a crash, finds either the old one or the whole new one.

use std::ffi::CString;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::pages::check;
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
    builder.prefix(".preheat-").permissions(Permissions::from_mode(0o666));
    // Without the temporary name, which would only confuse.
    let plain = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::from_raw_os_error(libc::ENOENT),
        kind => kind.into(),
    };
    let write_for_good = |file: &File| write(file).and_then(|()| file.sync_all().doing(action));
    let whole = match nameless_file(folder) {
        Some((file, handle)) => {
            write_for_good(&file)?;
            builder.make_in(folder, |name| link(&handle, name)).map_err(plain).doing(action)?.into_temp_path()
        }
        None => {
            let file = builder.tempfile_in(folder).map_err(plain).doing(action)?;
            write_for_good(file.as_file())?;
            file.into_temp_path()
        }
    };
    whole.persist(path).map_err(|failure| failure.error).doing(action)
}

/// A file that a kill does not leave behind, and the path by which it can be linked. Not every file system has them.
fn nameless_file(folder: &Path) -> Option<(File, String)> {
    let file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(folder).ok()?;
    let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
    Path::new(&handle).exists().then_some((file, handle))
}

fn link(handle: &str, name: &Path) -> io::Result<()> {
    let (from, to) = (CString::new(handle)?, CString::new(name.as_os_str().as_bytes())?);
    // SAFETY: both paths end in a zero byte.
    check(unsafe {
        libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW)
    })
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
