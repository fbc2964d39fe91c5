//! The fakes and the manager's process, and a running account of what they do.

use std::{
    fs,
    io::{self, Write},
    net::Ipv4Addr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use nix::{
    sys::{
        prctl,
        wait::{Id, WaitPidFlag, waitid, waitpid},
    },
    unistd::getsid,
};
use spotrunner_sandbox::{Google, compute::Folders, gitlab::GitLab};
use tempfile::TempDir;

use super::{Rehearsal, manager::Manager};

const BOOT_TIME: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(45);
const TICK: Duration = Duration::from_millis(50);
const RESTART_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_BAR: usize = 40;

/// The fields are dropped in this order, which leaves no process or folder behind.
pub struct Stage {
    pub manager: Manager,
    pub gitlab: GitLab,
    pub google: Google,
    _grounds: Grounds,
    /// Someone may be draining or restarting the manager, so waits have no end and an exit is no failure.
    pub is_serving: bool,
    restart_at: Option<Instant>,
    started: Instant,
    vms_shown: usize,
}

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
        let google = Google::start(Ipv4Addr::LOCALHOST.into(), Arc::new(Folders { root: vms }))?;
        google.compute.change(|conditions| conditions.boot_time = BOOT_TIME);
        google.compute.change(Rehearsal::furnish);
        google.compute.change(|conditions| conditions.sold_out.clone_from(&rehearsal.sold_out));
        rehearsal.tokens().iter().for_each(|token| gitlab.add_runner(token));
        fs::write(&key_file, google.account.key_file())?;
        fs::write(&config, rehearsal.config(&gitlab.url(), key_file.to_str().context("TMPDIR is not UTF-8")?))?;

        let mut manager = Manager::new(&folder, &google)?;
        manager.start()?;
        let started = Instant::now();
        Ok(Self {
            manager,
            gitlab,
            google,
            _grounds: grounds,
            is_serving: false,
            restart_at: None,
            started,
            vms_shown: 0,
        })
    }

    pub fn say(&self, text: &str) {
        print(&format!("{:6.1} s  {text}", self.started.elapsed().as_secs_f64()));
    }

    pub async fn wait(&mut self, what: &str, is_so: impl Fn(&Self) -> bool) -> anyhow::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_so(self) {
            ensure!(
                self.is_serving || Instant::now() < deadline,
                "gave up after {} s of waiting for {what}",
                PATIENCE.as_secs()
            );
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
        let exit = self.manager.exit()?;
        self.manager.news().into_iter().for_each(|line| self.say(&format!("manager   {line}")));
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
        if let Some(status) = exit {
            ensure!(self.is_serving, "the manager ended early ({status})");
            self.say(&format!("manager   has ended ({status}). Its jobs run on, and it starts again as under systemd"));
            self.restart_at = Some(Instant::now() + RESTART_PAUSE);
        }
        self.restart_at.take_if(|due| *due <= Instant::now()).map_or(Ok(()), |_| self.manager.start())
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
                let _ = ["vms", "state"].map(|name| fs::remove_dir_all(self.0.path().join(name)));
                thread::sleep(TICK);
            }
        }
    }
}

/// A closed pipe must not keep the demo from cleaning up.
pub fn print(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}
