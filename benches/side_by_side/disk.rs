//! A new ext4 file system in a file. Each runner finds the same empty disk, and its files all go in one step:
//! deleting them one by one takes minutes on a disk that is mounted with `discard`.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use tempfile::TempDir;

use crate::harness::docker::output_of;

const BYTES: u64 = 4 << 30;

pub struct Disk {
    folder: TempDir,
}

impl Disk {
    pub fn mount() -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        File::create(folder.path().join("image"))?.set_len(BYTES)?;
        fs::create_dir(folder.path().join("root"))?;
        output_of(Command::new("mkfs.ext4").args(["-q", "image"]).current_dir(&folder));
        // The kernel would otherwise fill in the inode tables during the measurement.
        output_of(Command::new("mount").args(["-o", "loop,noinit_itable", "image", "root"]).current_dir(&folder));
        Ok(Self { folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("root").join(name)
    }

    /// Keeps one job's writes from being paid for by the next.
    pub fn sync(&self) -> anyhow::Result<()> {
        Ok(nix::unistd::syncfs(File::open(self.path(""))?)?)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        output_of(Command::new("umount").arg(self.path("")));
    }
}
