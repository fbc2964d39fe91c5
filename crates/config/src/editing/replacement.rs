//! Replaces a file in one step, so that a reader or a crash meets the old content or the new.

use std::{
    fs::{self, File, Metadata, Permissions, TryLockError},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::unistd::{AccessFlags, access};
use tempfile::NamedTempFile;
use xattr::FileExt;

const LOCK_PATIENCE: Duration = Duration::from_secs(20);
const ACCESS_LIST: &str = "system.posix_acl_access";

/// While it lives, no other spotrunner process writes in the file's folder.
pub struct Replacement {
    path: PathBuf,
    folder: File,
    draft: NamedTempFile,
}

impl Replacement {
    /// Has the file's owner, mode and access list.
    pub fn of(path: &Path) -> io::Result<Self> {
        let replacement = Self::begin(path)?;
        let draft = replacement.draft.as_file();
        if !path.try_exists()? {
            // A folder that is open to its group was set up for a service that must read the file.
            let folder = replacement.folder.metadata()?;
            if folder.gid() != 0 && folder.mode() & 0o057 == 0o050 && fchown(draft, None, Some(folder.gid())).is_ok() {
                draft.set_permissions(Permissions::from_mode(0o640))?;
            }
            return Ok(replacement);
        }
        // A rename asks only the folder's leave.
        access(path, AccessFlags::W_OK)?;
        let original = fs::metadata(path)?;
        replacement.give_to_owner_of(&original)?;
        draft.set_permissions(original.permissions())?;
        if let Ok(Some(list)) = xattr::get(path, ACCESS_LIST) {
            draft.set_xattr(ACCESS_LIST, &list)?;
        }
        Ok(replacement)
    }

    /// For the folder's owner alone, whoever writes it.
    pub fn private(path: &Path) -> io::Result<Self> {
        let replacement = Self::begin(path)?;
        let folder = replacement.folder.metadata()?;
        if nix::unistd::geteuid().is_root() {
            replacement.give_to_owner_of(&folder)?;
        }
        Ok(replacement)
    }

    pub fn commit(mut self, content: &[u8]) -> io::Result<()> {
        self.draft.write_all(content)?;
        self.draft.as_file().sync_all()?;
        self.draft.persist(&self.path).map_err(|failure| failure.error)?;
        self.folder.sync_all()
    }

    fn begin(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let parent = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        // The folder is what is locked, since each writer leaves another file behind.
        let (folder, deadline) = (File::open(parent)?, Instant::now() + LOCK_PATIENCE);
        loop {
            match folder.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => sleep(Duration::from_millis(10)),
                Err(TryLockError::WouldBlock) => return Err(io::Error::other("another program has its folder locked")),
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        let draft = tempfile::Builder::new().prefix(".spotrunner-").tempfile_in(parent);
        // The library's message names the draft, which is new each time and means nothing to the reader.
        Ok(Self { draft: draft.map_err(|error| io::Error::from(error.kind()))?, path, folder })
    }

    fn give_to_owner_of(&self, model: &Metadata) -> io::Result<()> {
        fchown(self.draft.as_file(), Some(model.uid()), Some(model.gid()))
            .map_err(|error| io::Error::new(error.kind(), "only its owner or root can replace it"))
    }
}
