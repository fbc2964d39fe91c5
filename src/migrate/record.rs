//! What a migration must remember: a masked unit tells nothing, and the way back needs the old modes.

use std::{fs, io, path::Path};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::{access::FileAccess, old_service::OldService};

const PATH: &str = "/etc/spotrunner/migration.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// From the first step of a migration to the last of its way back.
    pub old: Option<OldService>,
    pub grants: Vec<FileAccess>,
    /// The way back has drained spotrunner, which remembers that until it is resumed.
    pub drained: bool,
}

impl Record {
    pub fn read() -> anyhow::Result<Self> {
        match fs::read(PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            // serde's own message could quote a secret.
            bytes => {
                serde_json::from_slice(&bytes.with_context(|| format!("cannot read {PATH}"))?).ok().with_context(|| {
                    format!("{PATH} is damaged; restore it from a backup, or unmask gitlab-runner by hand")
                })
            }
        }
    }

    pub fn change(change: impl FnOnce(&mut Self)) -> anyhow::Result<()> {
        let mut record = Self::read()?;
        change(&mut record);
        super::write(Path::new(PATH), &serde_json::to_string_pretty(&record)?, 0o600)
    }
}
