//! The special files of a private folder: secrets and sockets.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

/// Writes a file of mode 0600 that a crash leaves whole or absent.
pub fn write_secret(path: &Path, content: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().ok_or(io::ErrorKind::IsADirectory)?)?;
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path).map(drop)?)
}

/// Fits the 107 bytes that a socket's path may have, however long the folder's own is. Valid while `folder` is open.
pub fn socket_path(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}
