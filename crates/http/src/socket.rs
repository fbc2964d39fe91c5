//! `admin.sock` in the state folder. Whoever can open it needs no token.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::{fs::PermissionsExt, net::UnixListener},
    path::{Path, PathBuf},
};

pub const NAME: &str = "admin.sock";

/// A path to the socket that fits the 107 bytes allowed, however long the folder's own is.
pub struct ShortPath(File);

impl ShortPath {
    pub fn within(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    /// Valid while `self` lives.
    pub fn get(&self) -> PathBuf {
        spotrunner_files::socket_path(&self.0, NAME)
    }
}

/// The caller must hold the folder's lock, which proves that any old socket is dead.
pub fn listen(folder: &Path) -> io::Result<UnixListener> {
    let path = ShortPath::within(folder)?;
    fs::remove_file(path.get()).ok();
    let listener = UnixListener::bind(path.get())?;
    fs::set_permissions(path.get(), Permissions::from_mode(0o600))?;
    Ok(listener)
}
