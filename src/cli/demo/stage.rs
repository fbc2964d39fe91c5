//! The stand-ins and the manager's process, and a running account of what they do.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use nix::{
    sys::{
        prctl,
        signal::Signal,
        wait::{Id, WaitPidFlag, waitid, waitpid},
    },
    unistd::getsid,
};
use serde_json::Value;
use tempfile::TempDir;

use super::Rehearsal;
use crate::sandbox::{Google, compute::Folders, gitlab::GitLab};

const BOOT_TIME: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(45);
const TICK: Duration = Duration::from_millis(50);
const LONGEST_BAR: usize = 40;

/// The fields are dropped in this order, which leaves no process or folder behind.
pub struct Stage {
    manager: Manager,
    pub gitlab: GitLab,
    pub google: Google,
    _grounds: Grounds,
    log: mpsc::Receiver<String>,
    started: Instant,
    vms_shown: usize,
}

struct Manager(Child);

/// The demo's folder, and the agents that live in it.
struct Grounds(TempDir);

impl Stage {
    pub fn set(rehearsal: &Rehearsal) -> anyhow::Result<Self> {
        // Agents detach from the manager. This makes them our children, whose end can be waited for.
        prctl::set_child_subreaper(true)?;
        let grounds = Grounds(tempfile::Builder::new().prefix("spotrunner-demo-").tempdir()?);
        let folder = std::path::absolute(grounds.0.path())?;
        let (key_file, config, vms) = (folder.join("key.json"), folder.join("config.toml"), folder.join("vms"));
        let gitlab = GitLab::start(Ipv4Addr::LOCALHOST.into(), &folder.join("repositories"))?;
        let google = Google::start(Ipv4Addr::LOCALHOST.into(), Arc::new(Folders { root: vms.clone() }))?;
        google.compute.change(|conditions| conditions.boot_time = BOOT_TIME);
        rehearsal.tokens().iter().for_each(|token| gitlab.add_runner(token));
        fs::write(&key_file, google.account.key_file())?;
        fs::write(&config, rehearsal.config(&gitlab.url(), key_file.to_str().context("TMPDIR is not UTF-8")?))?;

        let mut command = Command::new(env::current_exe()?);
        command
            .arg("run")
            .arg("--config")
            .arg(config)
            .arg("--rehearse")
            .arg(vms)
            .arg("--state-dir")
            .arg(folder.join("state"));
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path))).envs(google.environment());
        command.env("HOME", &folder).env("TMPDIR", &folder).env("GOOGLE_APPLICATION_CREDENTIALS", key_file);
        command.current_dir(&folder).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // SAFETY: prctl is one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        let mut manager = Manager(command.spawn()?);
        let lines = BufReader::new(manager.0.stderr.take().context("the manager has no stderr")?).lines();
        let (sender, log) = mpsc::sync_channel(1024);
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Ok(Self { manager, gitlab, google, _grounds: grounds, log, started: Instant::now(), vms_shown: 0 })
    }

    pub fn say(&self, text: &str) {
        print(&format!("{:6.1} s  {text}", self.started.elapsed().as_secs_f64()));
    }

    pub async fn wait(&mut self, what: &str, is_so: impl Fn(&Self) -> bool) -> anyhow::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_so(self) {
            ensure!(Instant::now() < deadline, "gave up after {} s of waiting for {what}", PATIENCE.as_secs());
            self.pause(TICK).await?;
        }
        self.catch_up()
    }

    pub async fn pause(&mut self, span: Duration) -> anyhow::Result<()> {
        for _ in 0..span.div_duration_f32(TICK) as u32 {
            tokio::time::sleep(TICK).await;
            self.catch_up()?;
        }
        Ok(())
    }

    fn catch_up(&mut self) -> anyhow::Result<()> {
        let exit = self.manager.0.try_wait()?;
        self.log.try_iter().filter_map(retell).for_each(|line| self.say(&format!("manager   {line}")));
        let vms = self.google.compute.vms().len();
        if std::mem::replace(&mut self.vms_shown, vms) != vms {
            self.say(&format!("VMs       {vms} {}", "#".repeat(vms.min(LONGEST_BAR))));
        }
        // Agents have sessions of their own; our other children are waited for where they are started.
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        while let Some(ended) = waitid(Id::All, peek).ok().and_then(|status| status.pid())
            && getsid(Some(ended)) != getsid(None)
        {
            waitpid(ended, None)?;
        }
        exit.map_or(Ok(()), |status| bail!("the manager ended early ({status})"))
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for Grounds {
    fn drop(&mut self) {
        let deadline = Instant::now() + PATIENCE;
        while let Ok(status) = waitpid(None, Some(WaitPidFlag::WNOHANG))
            && Instant::now() < deadline
        {
            if status.pid().is_none() {
                // An agent whose folder is gone ends its job and exits.
                let _ = fs::remove_dir_all(self.0.path().join("vms"));
                thread::sleep(TICK);
            }
        }
    }
}

/// A closed pipe must not keep the demo from cleaning up.
pub fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The manager's pool decisions and troubles, from a line of its JSON log.
fn retell(line: String) -> Option<String> {
    let Ok(entry) = serde_json::from_str::<Value>(&line) else { return Some(line) };
    let field = |name| entry[name].as_str().unwrap_or_default();
    Some(match field("msg") {
        "Creating machine" => format!("creates {} ({}): {}", field("builder"), field("placement"), field("reason")),
        "Removing machine" => format!("deletes {}: {}", field("builder"), field("reason")),
        _ if !field("address").is_empty() && field("level") == "info" => {
            format!("serves http://{}/metrics", field("address"))
        }
        // `check` gives these, with the lines of the user's own file.
        message if message.contains("config.toml:") => return None,
        message if field("level") != "info" => {
            format!("{message} {}{}{}", field("error"), field("reason"), field("cause"))
        }
        _ => return None,
    })
}
