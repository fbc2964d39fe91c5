//! Host and user lookups that are safe in a statically linked program.
//!
//! Static glibc still loads the modules that `/etc/nsswitch.conf` names, and crashes on those of another release.

use std::{path::PathBuf, process::Command};

use anyhow::Context;
use nix::unistd::{Gid, Uid};

/// Keeps glibc to `/etc/hosts`, DNS and the files in `/etc`. Must precede the first lookup.
pub fn use_built_in_sources() {
    #[cfg(target_env = "gnu")]
    for (database, sources) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const libc::c_char, sources: *const libc::c_char) -> libc::c_int;
        }
        // SAFETY: both strings end in a zero and live for ever.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: PathBuf,
}

impl Account {
    /// Asks the host's own programs, which also know the users of LDAP or OS Login.
    pub fn named(name: &str) -> anyhow::Result<Option<Self>> {
        let Some(entry) = answer("getent", "passwd", name)? else { return Ok(None) };
        // `getent` takes a number for a user's id.
        let [found, _, uid, gid, _, home, ..] = entry.split(':').collect::<Vec<_>>()[..] else { return Ok(None) };
        if !found.eq_ignore_ascii_case(name) {
            return Ok(None);
        }
        let groups = answer("id", "-G", name)?.with_context(|| format!("cannot list the groups of {name}"))?;
        Ok(Some(Self {
            uid: Uid::from_raw(uid.parse()?),
            gid: Gid::from_raw(gid.parse()?),
            groups: groups.split_whitespace().map(|id| id.parse().map(Gid::from_raw)).collect::<Result<_, _>>()?,
            home: home.into(),
        }))
    }
}

fn answer(program: &str, question: &str, name: &str) -> anyhow::Result<Option<String>> {
    let output = Command::new(program).args([question, "--", name]).output();
    let output = output.with_context(|| format!("cannot run {program} to look up the user {name}"))?;
    Ok(output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_is_found_by_its_name_only() {
        let root = Account::named("root").unwrap().unwrap();
        assert!(root.uid.is_root() && root.groups.contains(&root.gid) && root.home.is_absolute());
        for name in ["0", "--help", "no such user", ""] {
            assert!(Account::named(name).unwrap().is_none(), "{name:?}");
        }
    }
}
