//! The static agent program that lies beside the manager.

use std::{
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use bytes::Bytes;
use flate2::{Compression, CrcWriter, write::GzEncoder};
use tokio::sync::OnceCell;

pub struct AgentProgram {
    pub path: PathBuf,
    /// Held open, so that a package upgrade under a running manager does not change what is uploaded.
    file: Arc<File>,
    pub build: String,
    compressed: OnceCell<Bytes>,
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
        let mut checksum = CrcWriter::new(io::sink());
        let size = io::copy(&mut &file, &mut checksum)?;
        let build = format!("{}-{size:x}-{:08x}", env!("CARGO_PKG_VERSION"), checksum.crc().sum());
        Ok(Self { path, file: Arc::new(file), build, compressed: OnceCell::new() })
    }

    /// Compressed once for all builders.
    pub async fn gzipped(&self) -> io::Result<Bytes> {
        let file = self.file.clone();
        let compress = move || {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::new(2));
            (&*file).rewind()?;
            io::copy(&mut &*file, &mut encoder)?;
            encoder.finish().map(Bytes::from)
        };
        // Not left to a blocking task of its own: a canceled one would go on moving the shared file position.
        self.compressed.get_or_try_init(|| async { tokio::task::block_in_place(compress) }).await.cloned()
    }
}
