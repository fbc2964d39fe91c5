//! Who this manager is, to GitLab and on its VMs' labels.

use std::{fs, os::unix::ffi::OsStrExt, path::Path};

use aws_lc_rs::hmac;
use sha2::{Digest, Sha256};

use crate::store::{Store, StoreError, Table};

#[derive(Clone, Debug)]
pub struct Identity {
    pub system_id: String,
    /// Outlasts a change of token and, unless the system id is a random one, the loss of the state folder.
    pub manager_id: String,
}

impl Identity {
    pub fn find(config: &Path, configured_id: Option<&str>, store: &Store) -> Result<Self, StoreError> {
        let system_id = match saved_by_gitlab_runner(config).or_else(from_machine_id) {
            Some(id) => id,
            None => kept_in(store)?,
        };
        let hash =
            Sha256::new().chain_update(&system_id).chain_update(store.folder().as_os_str().as_bytes()).finalize();
        Ok(Self { manager_id: configured_id.map_or_else(|| hex::encode(&hash[..6]), String::from), system_id })
    }
}

fn saved_by_gitlab_runner(config: &Path) -> Option<String> {
    let text = fs::read_to_string(config.with_file_name(".runner_system_id")).ok()?;
    let rest = text.trim().strip_prefix(['s', 'r'])?.strip_prefix('_')?;
    (rest.len() == 12 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| text.trim().into())
}

/// The id that gitlab-runner would give this machine.
fn from_machine_id() -> Option<String> {
    let machine = fs::read_to_string("/etc/machine-id").ok().filter(|text| !text.trim().is_empty())?;
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, machine.trim().as_bytes()), b"gitlab-runner");
    Some(format!("s_{}", hex::encode(&tag.as_ref()[..6])))
}

fn kept_in(store: &Store) -> Result<String, StoreError> {
    if let Some(id) = store.get(Table::Facts, "system_id")? {
        return Ok(id);
    }
    let id = format!("r_{}", std::iter::repeat_with(fastrand::alphanumeric).take(12).collect::<String>());
    store.put(Table::Facts, "system_id", &id)?;
    Ok(id)
}
