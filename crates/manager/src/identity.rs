//! Who this manager is, to GitLab and on its VMs' labels.

use std::{os::unix::ffi::OsStrExt, path::Path};

use sha2::{Digest, Sha256};
use spotrunner_store::{Store, StoreError, Table};

use crate::{random_system_id, save_system_id, system_id};

#[derive(Clone, Debug)]
pub struct Identity {
    pub system_id: String,
    /// Outlasts a change of token and, unless the system id is a random one, the loss of the state folder.
    pub manager_id: String,
}

impl Identity {
    pub fn find(config: &Path, configured_id: Option<&str>, store: &Store) -> Result<Self, StoreError> {
        let system_id = match system_id(config, store.folder()) {
            Some(id) => id,
            None => kept_in(store)?,
        };
        Ok(Self::of(system_id, configured_id, store.folder()))
    }

    /// That of the manager with this config and state folder, which may be running or never have run.
    /// `None` if it will only make one up at its first start.
    pub fn manager_id_of(config: &Path, configured_id: Option<&str>, folder: &Path) -> Option<String> {
        let folder = folder.canonicalize().unwrap_or(folder.into());
        let derived = || Some(Self::of(system_id(config, &folder)?, None, &folder).manager_id);
        configured_id.map(String::from).or_else(derived)
    }

    fn of(system_id: String, configured_id: Option<&str>, folder: &Path) -> Self {
        let hash = Sha256::new().chain_update(&system_id).chain_update(folder.as_os_str().as_bytes()).finalize();
        Self { manager_id: configured_id.map_or_else(|| hex::encode(&hash[..6]), String::from), system_id }
    }
}

fn kept_in(store: &Store) -> Result<String, StoreError> {
    let id = store.get(Table::Facts, "system_id").ok().flatten().unwrap_or_else(random_system_id);
    store.put(Table::Facts, "system_id", &id)?;
    // For `register` and its fellows, which cannot open the store of a running manager.
    save_system_id(store.folder(), &id)?;
    Ok(id)
}
