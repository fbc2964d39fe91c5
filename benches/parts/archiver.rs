//! Packs and unpacks a folder as a cache is.

use std::{collections::BTreeMap, fs::File, path::Path};

pub use spotrunner_agent::task::archive::{Format, unpack};
use spotrunner_agent::task::{archive, archive::Level};
use walkdir::WalkDir;

/// All of `project`, at the default level.
pub fn pack(project: &Path, format: Format, archive: &File) -> anyhow::Result<()> {
    let mut files = BTreeMap::new();
    for entry in WalkDir::new(project).min_depth(1) {
        let entry = entry?;
        files.insert(entry.path().strip_prefix(project)?.into(), entry.path().symlink_metadata()?);
    }
    archive::pack(project, &files, format, Level::named("default"), archive)
}
