//! Starts the agent so that it outlives whoever started it.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};

use super::{Home, Options};
use crate::{Program, host::has_systemd};

const START_DEADLINE: Duration = Duration::from_secs(60);

/// `arguments` are those that `options` was read from.
pub fn start(options: &Options, program: &Program, arguments: &[OsString]) -> anyhow::Result<()> {
    let home = Home::create(&options.dir)?;
    // Held to the end, so that two callers cannot both ask systemd for the same unit.
    let turn = File::create(options.dir.join("start.lock"))?;
    turn.lock()?;
    if home.connect().is_ok() {
        return Ok(());
    }
    let log = std::path::absolute(options.dir.join("agent.log"))?;
    let mut child = None;
    if options.own_host.is_some() && has_systemd() {
        start_unit(program, arguments, &log)?;
    } else {
        child = Some(detached(program, arguments, &log)?.spawn().context("starting the agent")?);
    }
    let began = Instant::now();
    while home.connect().is_err() {
        let failed = child.as_mut().and_then(|child| child.try_wait().ok()?).is_some_and(|status| !status.success());
        if failed || began.elapsed() > START_DEADLINE {
            let said = fs::read_to_string(&log).unwrap_or_default();
            bail!("the agent did not start: {}", said.lines().last().unwrap_or("it says nothing"));
        }
        thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
    Ok(())
}

fn detached(program: &Program, arguments: &[OsString], log: &Path) -> anyhow::Result<Command> {
    let log = File::options().create(true).append(true).open(log)?;
    let mut command = Command::new(&program.path);
    command.args(&program.prefix).arg("serve").args(arguments);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let inherited = fs::read_dir("/proc/self/fd")?.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    let inherited: Vec<i32> = inherited.filter(|descriptor| *descriptor > 2).collect();
    let leave_caller = move || {
        for descriptor in &inherited {
            // SAFETY: this only sets a flag, and fails harmlessly for a descriptor that was closed since.
            unsafe { libc::fcntl(*descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        nix::unistd::setsid().map(drop).map_err(Into::into)
    };
    // SAFETY: `fcntl` and `setsid` are safe between fork and exec.
    unsafe { command.pre_exec(leave_caller) };
    Ok(command)
}

/// In the SSH session's own unit, the agent would be killed when that session ends.
fn start_unit(program: &Program, arguments: &[OsString], log: &Path) -> anyhow::Result<()> {
    let mut command = Command::new("systemd-run");
    command.args(["--unit=spotrunner-agent", "--collect", "--quiet"]);
    // `After` stops the agent before Docker at shutdown, so that it knows why its containers die.
    for property in
        ["After=docker.service containerd.service network.target", "OOMScoreAdjust=-900", "TimeoutStopSec=10"]
    {
        command.arg(format!("--property={property}"));
    }
    for name in ["GCE_METADATA_HOST", "SUDO_USER"] {
        command.args(env::var(name).map(|value| format!("--setenv={name}={value}")));
    }
    // Before version 240, systemd cannot append to a file itself.
    command.args(["/bin/sh", "-c", r#"exec "$$@" >> "$$0" 2>&1"#]).arg(log);
    let output = command.arg(&program.path).args(&program.prefix).arg("serve").args(arguments).output();
    let output = output.context("running systemd-run")?;
    ensure!(output.status.success(), "systemd-run failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
