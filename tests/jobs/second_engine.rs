//! A builder with a newer Docker that allows `--privileged`, in namespaces of its own. Its link to
//! this machine carries 1460 bytes, like a VPC's, and no ICMP.

use std::{
    fs::{self, File},
    net::{IpAddr, Ipv4Addr},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
};

use tempfile::TempDir;

use crate::{
    harness::{
        docker::{self, TOOLS, output_of},
        wait_until,
    },
    wire::AGENT,
};

/// Debian 13 with its `docker.io`, which `scripts/test` puts here.
pub const ROOT: &str = "/var/cache/spotrunner-test/trixie";

pub struct SecondEngine {
    /// This machine's end of the link.
    pub gateway: IpAddr,
    namespaces: Child,
    folder: TempDir,
}

impl SecondEngine {
    pub fn start() -> Self {
        assert!(Path::new(ROOT).join("usr/sbin/dockerd").exists(), "scripts/test makes {ROOT}");
        let folder = tempfile::tempdir().unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig=KILL", "unshare"]);
        command.args(["--mount", "--net", "--pid", "--uts", "--ipc", "--kill-child", "sh", "-c"]);
        command.args([include_str!("second_engine.sh"), "sh", ROOT]).arg(folder.path()).arg(AGENT);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        let namespaces = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let pid = namespaces.id();
        // A /30 of the range for benchmarks, which no other engine of this run has.
        let [near, far] = [1, 2].map(|host| Ipv4Addr::from(0xc612_0000 + (pid % 0x8000) * 4 + host));
        let mut engine = Self { gateway: near.into(), namespaces, folder };
        wait_until("the second engine to listen", || {
            assert!(engine.namespaces.try_wait().unwrap().is_none(), "the second engine has exited");
            engine.socket().exists()
        });
        // A packet that stands for several segments would cross any link.
        let link = format!(
            "ip link add spot{pid} mtu 1500 gso_max_segs 1 type veth peer name eth0 mtu 1460 netns {pid}
             ip address add {near}/30 dev spot{pid}; ip link set spot{pid} up"
        );
        output_of(Command::new("sh").args(["-ec", &link]));
        engine.shell(&format!(
            "ip address add {far}/30 dev eth0; ip link set eth0 up
             for chain in INPUT OUTPUT; do iptables -I $chain -p icmp -j DROP; done"
        ));
        engine.docker(&["import", docker::archive(TOOLS).to_str().unwrap(), TOOLS]);
        engine
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("sockets/docker.sock")
    }

    #[track_caller]
    pub fn docker(&self, arguments: &[&str]) -> String {
        output_of(Command::new("docker").arg(format!("--host=unix://{}", self.socket().display())).args(arguments))
    }

    /// Runs `program` on the builder.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        for (option, name) in [("mount", "mnt"), ("net", "net"), ("pid", "pid_for_children")] {
            command.arg(format!("--{option}=/proc/{}/ns/{name}", self.namespaces.id()));
        }
        command.arg(program).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        output_of(self.command("sh").args(["-ec", script]))
    }
}

impl Drop for SecondEngine {
    fn drop(&mut self) {
        self.namespaces.kill().ok();
        self.namespaces.wait().ok();
        if thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!("--- the second engine\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(3000))..]);
        }
    }
}
