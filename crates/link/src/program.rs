//! The static agent program that lies beside the manager.

use std::{
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
};

use anyhow::Context;
use flate2::{Compression, CrcWriter, write::GzEncoder};
use spotrunner_protocol::find_foreign_agent;
use tokio::sync::OnceCell;

pub struct AgentProgram {
    pub path: PathBuf,
    /// Held open, so that a package upgrade under a running manager does not change what is uploaded.
    file: File,
    pub build: String,
    compressed: OnceCell<File>,
}

impl AgentProgram {
    pub fn beside(manager: &Path) -> anyhow::Result<Self> {
        let path = manager.with_file_name("spotrunner-agent");
        let file = File::open(&path).with_context(|| {
            format!(
                "cannot read {}, which Docker jobs need. Install both programs, or run `cargo build` first",
                path.display()
            )
        })?;
        Self::read(path, file)
    }

    /// The agent for another kind of processor than the manager's.
    pub fn foreign(architecture: &str) -> Result<Self, String> {
        let (path, file) = find_foreign_agent(architecture)?;
        Self::read(path, file).map_err(|error| format!("cannot read the agent for {architecture}: {error}"))
    }

    fn read(path: PathBuf, file: File) -> anyhow::Result<Self> {
        let mut checksum = CrcWriter::new(io::sink());
        let size = io::copy(&mut &file, &mut checksum)?;
        let build = format!("{}-{size:x}-{:08x}", env!("CARGO_PKG_VERSION"), checksum.crc().sum());
        Ok(Self { path, file, build, compressed: OnceCell::new() })
    }

    /// Compressed once for all builders, into a file without a name in `folder`.
    pub async fn gzipped(&self, folder: &Path) -> io::Result<&File> {
        let compress = || {
            let mut encoder = GzEncoder::new(tempfile::tempfile_in(folder)?, Compression::new(2));
            (&self.file).rewind()?;
            io::copy(&mut &self.file, &mut encoder)?;
            encoder.finish()
        };
        // Not left to a blocking task of its own: a canceled one would go on moving the shared file position.
        self.compressed.get_or_try_init(|| async { tokio::task::block_in_place(compress) }).await
    }
}
