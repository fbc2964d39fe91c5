//! The agent's folder, and the socket in it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt, PermissionsExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
    thread,
};

use anyhow::Context;
use tokio::net::UnixListener;

pub struct Home {
    folder: File,
    path: PathBuf,
}

impl Home {
    pub fn create(path: &Path) -> anyhow::Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
        let made = made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o700)));
        made.with_context(|| format!("making {}", path.display()))?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let folder = File::open(path).with_context(|| format!("no agent lives in {}", path.display()))?;
        Ok(Self { folder, path: path.into() })
    }

    /// `None` if another agent has the folder.
    pub fn lock(&self) -> io::Result<Option<File>> {
        let file = File::create(self.path.join("agent.lock"))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        // Whoever made an old one is gone, or the lock would have been refused.
        fs::remove_file(self.socket()).ok();
        UnixListener::bind(self.socket())
    }

    pub fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(self.socket())
    }

    pub fn exists(&self) -> bool {
        let identity = |folder: fs::Metadata| (folder.dev(), folder.ino());
        match fs::metadata(&self.path) {
            Ok(now) => self.folder.metadata().map(identity).ok() == Some(identity(now)),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    fn socket(&self) -> PathBuf {
        spotrunner_files::socket_path(&self.folder, "agent.sock")
    }
}

/// Joins standard input and output to the agent until the agent's side ends.
pub fn attach(dir: &Path) -> anyhow::Result<()> {
    let socket = Home::open(dir)?.connect().with_context(|| format!("no agent is running in {}", dir.display()))?;
    let inbound = socket.try_clone()?;
    thread::spawn(move || {
        pump(io::stdin().lock(), &inbound).ok();
        inbound.shutdown(Shutdown::Write)
    });
    Ok(pump(&socket, io::stdout().lock())?)
}

fn pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length]).and_then(|()| to.flush())?,
        }
    }
}
