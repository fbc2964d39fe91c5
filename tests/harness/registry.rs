//! A real image registry, with TLS and a password.

use std::{
    fs,
    net::{IpAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
};

use base64::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{docker::output_of, wait_until};

pub const USER: &str = "reader";
pub const PASSWORD: &str = "registry-password";

pub struct Registry {
    pub host: String,
    pub folder: TempDir,
    process: Child,
}

impl Registry {
    pub fn start(ip: IpAddr) -> Self {
        let (folder, host) =
            (tempfile::tempdir().unwrap(), TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string());
        let write = |name: &str, text: &str| {
            fs::write(folder.path().join(name), text).unwrap();
            folder.path().join(name)
        };
        let identity = rcgen::generate_simple_self_signed([ip.to_string()]).unwrap();
        let tls = json!({"certificate": write("crt", &identity.cert.pem()), "key": write("key", &identity.signing_key.serialize_pem())});
        let passwords = write("htpasswd", &output_of(Command::new("htpasswd").args(["-nbBC4", USER, PASSWORD])));
        let config = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": folder.path().join("data")}},
            "http": {"addr": host, "tls": tls},
            "auth": {"htpasswd": {"realm": "test", "path": passwords}},
        });
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(write("config.yml", &config.to_string())).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().expect("scripts/test installs docker-registry");
        let registry = Self { host, folder, process };
        wait_until("the registry to listen", || TcpStream::connect(&registry.host).is_ok());
        registry
    }

    /// As Docker's `config.json`.
    pub fn login(&self, password: &str) -> Value {
        json!({"auths": {&self.host: {"auth": BASE64_STANDARD.encode(format!("{USER}:{password}"))}}})
    }

    pub fn stop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.stop();
    }
}
