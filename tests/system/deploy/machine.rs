//! A manager's machine: a Debian root under a real systemd, in `systemd-nspawn`.
//!
//! It has its own PID and mount namespaces, a disk that is thrown away, and the test's private network.

use std::{
    env,
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread,
};

use nix::sched::{CloneFlags, unshare};

use super::{TOOLS, in_project, packages};
use crate::harness::{FakeJob, World, docker::output_of, wait_for, wait_until};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const CONFIG: &str = "/etc/gitlab-runner/config.toml";

pub struct Machine<'a> {
    world: &'a World,
    /// Closing its standard input cuts the power.
    power: Child,
    init: String,
}

/// Runs the test in a network namespace that has only loopback.
pub fn in_private_network(test: impl FnOnce(&World) + Send + 'static) {
    let isolated = thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNET).expect("a test machine needs root");
        output_of(Command::new("ip").args(["link", "set", "lo", "up"]).env("PATH", PATH));
        test(&World::new());
    });
    isolated.join().unwrap();
}

/// For the shell executor. Runs until the machine has `/run/released`.
pub fn held_job() -> FakeJob {
    FakeJob::new(["echo started", "until [ -e /run/released ]; do sleep 0.1; done", "echo released"])
}

impl<'a> Machine<'a> {
    /// The packages are in `/packages`.
    pub fn boot(world: &'a World) -> Self {
        Self::boot_with(world, &[])
    }

    pub fn boot_with(world: &'a World, nspawn_options: &[&str]) -> Self {
        let network = |task: &str| fs::read_link(format!("/proc/{task}/ns/net")).unwrap();
        assert_ne!(network("thread-self"), network("self"), "a machine must boot in a private network");
        let root = Path::new(TOOLS).join(env::var("SPOTRUNNER_TEST_SUITE").unwrap_or("bookworm".into()));
        assert!(root.exists(), "{} is missing; scripts/test makes it", root.display());
        let disk = tempfile::tempdir_in(world.path("")).unwrap().keep();
        let stand_ins =
            Vec::from_iter(world.google.environment().iter().map(|(name, value)| format!("{name}={value}")));

        let mut command = Command::new("unshare");
        command.arg("--mount").arg(in_project("tests/system/deploy/machine.sh")).args([root, disk]);
        command.arg(format!("--bind-ro={}:/packages", packages::folder().display())).args(nspawn_options);
        command.env_clear().env("PATH", PATH).env("STAND_INS", stand_ins.join(" "));
        // In a group of its own, it outlives a Ctrl-C for long enough to clean up.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut power = command.stderr(File::create(world.path("console")).unwrap()).spawn().unwrap();
        let nspawn = BufReader::new(power.stdout.take().unwrap()).lines().next();
        let nspawn = nspawn.unwrap_or_else(|| panic!("{:?}", fs::read_to_string(world.path("console")))).unwrap();

        let mut machine = Self { world, power, init: String::new() };
        machine.init = wait_for("the machine's systemd", || {
            let children = fs::read_to_string(format!("/proc/{nspawn}/task/{nspawn}/children"));
            let children = children.unwrap_or_else(|_| panic!("{:?}", fs::read_to_string(world.path("console"))));
            let is_init =
                |id: &&str| fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name == "systemd\n");
            children.split_whitespace().find(is_init).map(String::from)
        });
        machine.waits_for("systemctl is-system-running | grep -qx -e running -e degraded");
        machine
    }

    pub fn with_package(world: &'a World) -> Self {
        let machine = Self::boot(world);
        machine.run("dpkg --install /packages/*-1_*.deb");
        machine
    }

    /// A script as root inside the machine, with its errors in its output.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.init, "--mount", "--net", "--pid", "--uts", "--ipc", "--root", "--wd"]);
        command.args(["sh", "-ec", &format!("exec 2>&1; test -d /packages; {script}")]);
        command.env_clear().envs([("PATH", PATH), ("HOME", "/root")]).envs(self.world.google.environment());
        command
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let (succeeded, output) = self.attempt(script);
        assert!(succeeded, "`{script}` failed:\n{output}");
        output
    }

    #[track_caller]
    pub fn refuses(&self, script: &str) -> String {
        let (succeeded, output) = self.attempt(script);
        assert!(!succeeded, "`{script}` did not fail:\n{output}");
        output
    }

    #[track_caller]
    pub fn waits_for(&self, script: &str) {
        wait_until(script, || self.attempt(script).0);
    }

    /// A new file is root's alone, as gitlab-runner's are.
    pub fn write(&self, path: &str, text: &str) {
        let script = format!("mkdir -p \"$(dirname '{path}')\"; umask 077; cat >'{path}'");
        let mut child = self.command(&script).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
        assert!(child.wait().unwrap().success());
    }

    pub fn property(&self, unit: &str, name: &str) -> String {
        self.run(&format!("systemctl show --value --property {name} {unit}"))
    }

    fn attempt(&self, script: &str) -> (bool, String) {
        let output = self.command(script).output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stdout).trim_end().into())
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        // The world searches its logs for secrets, and prints them if the test fails.
        let journal = self.attempt("journalctl --no-pager --output short-unix --no-hostname").1;
        fs::write(self.world.path(format!("logs/journal-{}", self.init)), journal).unwrap();
        drop(self.power.stdin.take());
        self.power.wait().unwrap();
    }
}
