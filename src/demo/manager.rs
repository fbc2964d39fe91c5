//! The demo's manager process.

use std::{
    env, fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
};

use anyhow::Context;
use nix::sys::{prctl, signal::Signal};
use serde_json::Value;
use spotrunner_sandbox::Google;

/// Dropping it kills the process.
pub struct Manager {
    command: Command,
    child: Option<Child>,
    log: (mpsc::SyncSender<String>, mpsc::Receiver<String>),
    config: PathBuf,
    pub state: PathBuf,
    pub pid_file: PathBuf,
    /// Known once it listens.
    pub address: Option<String>,
}

impl Manager {
    /// `folder` holds `config.toml`, `key.json` and `vms`.
    pub fn new(folder: &Path, google: &Google) -> anyhow::Result<Self> {
        let (mut command, state) = (Command::new(env::current_exe()?), folder.join("state"));
        let config = folder.join("config.toml");
        command.arg("run").arg("--config").arg(&config);
        command.arg("--rehearse").arg(folder.join("vms")).arg("--state-dir").arg(&state);
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).envs(google.environment());
        command
            .env("HOME", folder)
            .env("TMPDIR", folder)
            .env("GOOGLE_APPLICATION_CREDENTIALS", folder.join("key.json"));
        command.current_dir(folder).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // SAFETY: prctl is one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let (log, pid_file) = (mpsc::sync_channel(1024), folder.join("pid"));
        Ok(Self { command, child: None, log, config, state, pid_file, address: None })
    }

    /// A later start keeps the first one's port.
    pub fn start(&mut self) -> anyhow::Result<()> {
        self.command.envs(self.address.iter().map(|address| ("LISTEN_ADDRESS", address)));
        let child = self.child.insert(self.command.spawn()?);
        let lines = BufReader::new(child.stderr.take().context("the manager has no stderr")?).lines();
        let sender = self.log.0.clone();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(fs::write(&self.pid_file, format!("{}\n", child.id()))?)
    }

    /// Tells of each exit once.
    pub fn exit(&mut self) -> anyhow::Result<Option<ExitStatus>> {
        let status = self.child.as_mut().map(Child::try_wait).transpose()?.flatten();
        self.child.take_if(|_| status.is_some());
        Ok(status)
    }

    /// Its pool decisions and troubles since the last call.
    pub fn news(&mut self) -> Vec<String> {
        self.log.1.try_iter().filter_map(|line| retell(line, &self.config, &mut self.address)).collect()
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A line is known by its fields, whatever its wording.
fn retell(line: String, config: &Path, address: &mut Option<String>) -> Option<String> {
    let Ok(entry) = serde_json::from_str::<Value>(&line) else { return Some(line) };
    let field = |name| entry[name].as_str().unwrap_or_default();
    let (message, is_routine) = (field("msg"), field("level") == "info" && field("by").is_empty());
    Some(match ["builder", "placement", "reason", "address"].map(field) {
        // `check` gives these, with the lines of the user's own file.
        _ if message.contains(&format!("{}:", config.display())) => return None,
        [builder, "", reason, _] if field("level") == "info" && !builder.is_empty() && !reason.is_empty() => {
            format!("deletes {builder}: {reason}")
        }
        [.., reason, _] if !is_routine => format!("{message} {}{reason}{}", field("error"), field("cause")),
        [.., serving] if !serving.is_empty() => format!("serves http://{}/metrics", address.insert(serving.into())),
        ["", ..] | [_, _, "", _] => return None,
        [builder, placement, reason, _] => format!("creates {builder} ({placement}): {reason}"),
    })
}
