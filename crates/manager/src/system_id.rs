//! The id by which GitLab tells this manager from others that have the same runner token.

use std::{fs, io, path::Path};

use aws_lc_rs::hmac;

const FILE: &str = ".runner_system_id";

/// gitlab-runner's, else the one that it would give this machine, else one that a manager made up.
pub fn system_id(config: &Path, state_folder: &Path) -> Option<String> {
    saved_in(&config.with_file_name(FILE)).or_else(from_machine_id).or_else(|| saved_in(&state_folder.join(FILE)))
}

pub fn random_system_id() -> String {
    format!("r_{}", std::iter::repeat_with(fastrand::alphanumeric).take(12).collect::<String>())
}

/// Leaves a valid one alone. The id is no secret, and the service's user must be able to read it.
pub fn save_system_id(folder: &Path, id: &str) -> io::Result<()> {
    match saved_in(&folder.join(FILE)) {
        Some(_) => Ok(()),
        None => fs::write(folder.join(FILE), id),
    }
}

fn saved_in(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let rest = text.trim().strip_prefix(['s', 'r'])?.strip_prefix('_')?;
    (rest.len() == 12 && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())).then(|| text.trim().into())
}

fn from_machine_id() -> Option<String> {
    let machine = fs::read_to_string("/etc/machine-id").ok().filter(|text| !text.trim().is_empty())?;
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, machine.trim().as_bytes()), b"gitlab-runner");
    Some(format!("s_{}", hex::encode(&tag.as_ref()[..6])))
}
