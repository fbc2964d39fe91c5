//! Lets the service's user read files that gitlab-runner read as root, and nothing more.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Uid, User};
use serde::{Deserialize, Serialize};
use spotrunner_agent::name_service::Account;

/// `ProtectHome` and `PrivateTmp` hide these from the service.
const HIDDEN: [&str; 5] = ["/home", "/root", "/run/user", "/tmp", "/var/tmp"];
const READ: u32 = 0o4;
const ENTER: u32 = 0o1;

pub struct Access {
    /// What must be mounted into the service's sandbox.
    pub mounts: BTreeSet<PathBuf>,
    needs: BTreeMap<PathBuf, u32>,
}

/// Gives a file or folder to the service's group. Holds what is needed to undo that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FileAccess {
    pub path: PathBuf,
    bits: u32,
    old_group: u32,
    old_mode: u32,
}

impl Access {
    /// Files that do not exist are left out.
    pub fn to(config: &Path, files: &[PathBuf]) -> Self {
        let mut access = Self { mounts: BTreeSet::new(), needs: BTreeMap::new() };
        // A mounted file would not be seen to change when an editor replaces it, so the config's whole folder is.
        access.add(config.parent().unwrap_or(config), READ | ENTER);
        access.add(config, READ);
        files.iter().for_each(|file| access.add(file, READ));
        access
    }

    fn add(&mut self, named: &Path, bits: u32) {
        let Ok(real) = named.canonicalize() else { return };
        for path in [named, &real] {
            let is_hidden = HIDDEN.iter().any(|folder| path.starts_with(folder));
            if is_hidden && !self.mounts.iter().any(|mount| path.starts_with(mount)) {
                self.mounts.insert(path.into());
            }
            let is_on_the_way =
                |folder: &&Path| !is_hidden || self.mounts.iter().any(|mount| folder.starts_with(mount));
            for folder in path.ancestors().skip(1).filter(is_on_the_way).filter_map(|folder| folder.canonicalize().ok())
            {
                *self.needs.entry(folder).or_default() |= ENTER;
            }
        }
        *self.needs.entry(real).or_default() |= bits;
    }

    /// The grants that `account` still lacks.
    pub fn missing(&self, account: &Account) -> anyhow::Result<Vec<FileAccess>> {
        let mut grants = Vec::new();
        for (path, &bits) in &self.needs {
            let file = fs::metadata(path).with_context(|| format!("cannot look at {}", path.display()))?;
            let (owner, group, mode) = (Uid::from_raw(file.uid()), Gid::from_raw(file.gid()), file.mode() & 0o7777);
            let shift = if owner == account.uid {
                6
            } else if account.groups.contains(&group) {
                3
            } else {
                0
            };
            if (mode >> shift) & bits == bits {
                continue;
            }
            let is_owners_group = User::from_uid(owner)?.is_some_and(|user| user.gid == group);
            ensure!(
                mode & 0o070 == 0 || is_owners_group || group == account.gid,
                "the service cannot open {}, and giving it to the group spotrunner would shut out its present group, {group}. \
                 Copy what the config needs from there to a file beside the config, and name the copy",
                path.display()
            );
            grants.push(FileAccess { path: path.clone(), bits, old_group: group.as_raw(), old_mode: mode });
        }
        Ok(grants)
    }
}

impl FileAccess {
    pub fn give(&self, account: &Account) -> anyhow::Result<()> {
        let kept = if self.old_group == account.gid.as_raw() { self.old_mode } else { self.old_mode & !0o070 };
        self.set(account.gid.as_raw(), kept | self.bits << 3)
    }

    pub fn take_back(&self) -> anyhow::Result<()> {
        if self.path.exists() { self.set(self.old_group, self.old_mode) } else { Ok(()) }
    }

    fn set(&self, group: u32, mode: u32) -> anyhow::Result<()> {
        // In between, neither group may get what is meant for the other.
        let set_mode = |mode| fs::set_permissions(&self.path, Permissions::from_mode(mode));
        let changed =
            set_mode(mode & !0o070).and_then(|()| chown(&self.path, None, Some(group))).and_then(|()| set_mode(mode));
        changed.with_context(|| format!("cannot change the group and mode of {}", self.path.display()))
    }
}

impl fmt::Display for FileAccess {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} {}", if self.bits & READ == 0 { "enter" } else { "read " }, self.path.display())
    }
}
