//! `spotrunner migrate`: hands this machine's runners from gitlab-runner's service to ours, or back.
//!
//! Every step may be taken again, so a run that was interrupted is finished by repeating it.

mod access;
mod back;
mod drop_in;
mod forward;
mod old_service;
mod record;
mod unit;

use std::{
    fs::{self, File},
    io,
    path::Path,
    process::{Command, ExitCode},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, bail, ensure};
use clap::Args;
use nix::unistd::geteuid;

use self::unit::Unit;

/// As systemd/spotrunner.service has it.
const STATE_FOLDER: &str = "/var/lib/spotrunner";
const LOCK: &str = "/run/spotrunner-migrate.lock";

#[derive(Args)]
pub struct Arguments {
    /// Take the steps, which are otherwise only printed
    #[arg(long)]
    apply: bool,
    /// Drain spotrunner and restore gitlab-runner's service
    #[arg(long)]
    back: bool,
    /// The name of gitlab-runner's service
    #[arg(short = 'n', long, value_name = "NAME", default_value = "gitlab-runner", value_parser = Unit::service)]
    service: Unit,
    /// Go ahead although the config has runners that spotrunner cannot run, which then stop
    #[arg(long, conflicts_with = "back")]
    drop_skipped_runners: bool,
    /// Stop waiting for running jobs after this many minutes; they are left running
    #[arg(long, value_name = "MINUTES", default_value_t = 24 * 60)]
    timeout: u32,
}

#[derive(Default)]
struct Plan {
    steps: Vec<Step>,
    notes: Vec<String>,
    /// Said once the steps are taken.
    result: String,
}

struct Step {
    description: String,
    take: Box<dyn FnOnce() -> anyhow::Result<()>>,
}

impl Plan {
    fn step(&mut self, description: impl Into<String>, take: impl FnOnce() -> anyhow::Result<()> + 'static) {
        self.steps.push(Step { description: description.into(), take: Box::new(take) });
    }
}

pub fn run(arguments: Arguments) -> ExitCode {
    migrate(&arguments)
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn migrate(arguments: &Arguments) -> anyhow::Result<()> {
    ensure!(geteuid().is_root(), "only root can read gitlab-runner's files and change services; use sudo");
    ensure!(
        Path::new("/run/systemd/system").exists(),
        "this machine does not run systemd, so there is no service to move"
    );
    let lock = File::create(LOCK).with_context(|| format!("cannot make {LOCK}"))?;
    ensure!(
        !arguments.apply || lock.try_lock().is_ok(),
        "another `spotrunner migrate --apply` is running; end it or let it finish"
    );

    let Plan { steps, notes, result } = if arguments.back { back::plan(arguments) } else { forward::plan(arguments) }?;
    let is_done = arguments.apply || steps.is_empty();
    for (number, Step { description, take }) in (1..).zip(steps) {
        println!("{number}. {}", description.replace('\n', "\n     "));
        if arguments.apply {
            take()
                .with_context(|| format!("step {number} did not finish, and the same command will take it up again"))?;
        }
    }
    notes.iter().for_each(|note| println!("\nNote: {note}"));
    println!("\n{}", if is_done { &result } else { "Nothing was changed. Add --apply to take these steps." });
    Ok(())
}

/// One of this program's admin commands, aimed at the service.
fn admin_command(arguments: &[&str]) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env_clear().args(arguments).args(["--state-dir", STATE_FOLDER]);
    Ok(command)
}

fn wait_for_jobs(minutes: u32, mut have_ended: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    // The extra moment lets a service without jobs end under `--timeout 0`.
    let deadline = Instant::now() + Duration::from_mins(minutes.into()) + Duration::from_secs(2);
    while !have_ended()? {
        if Instant::now() > deadline {
            bail!("jobs are still running after {minutes} minutes (see --timeout)");
        }
        sleep(Duration::from_millis(250));
    }
    Ok(())
}

/// Replaces the file at once, so that an interruption leaves the old one or the new one.
fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    use std::{
        io::Write,
        os::unix::fs::{DirBuilderExt, PermissionsExt},
    };
    let folder = path.parent().unwrap_or(path);
    let write = || {
        fs::DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(io::Error::from)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn remove(path: &Path) -> anyhow::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}
