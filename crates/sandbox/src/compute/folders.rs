//! VMs that are folders, for a manager run with `--rehearse`.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
};

use base64::prelude::*;

use super::{Guest, Machines};

pub struct Folders {
    pub root: PathBuf,
}

impl Machines for Folders {
    fn address(&self, _number: usize) -> IpAddr {
        Ipv4Addr::LOCALHOST.into()
    }

    fn boot(&self, guest: Guest) -> io::Result<()> {
        // Well-formed, though no SSH server holds it.
        let key = BASE64_STANDARD.encode([b"\0\0\0\x0bssh-ed25519\0\0\0\x20".as_slice(), &[7; 32]].concat());
        guest.publish("hostkeys/ssh-ed25519", &key);
        let name = guest.vm().name;
        let draft = self.root.join(format!(".booting-{name}"));
        fs::create_dir_all(&draft)?;
        fs::write(draft.join("metadata-host"), guest.metadata_host.to_string())?;
        fs::rename(draft, self.root.join(name))
    }

    fn power_off(&self, name: &str) {
        // Renamed first, so that the guest loses all of its disk at one instant.
        let wreck = self.root.join(format!(".off-{name}"));
        let _ = fs::rename(self.root.join(name), &wreck);
        let _ = fs::remove_dir_all(wreck);
    }
}
