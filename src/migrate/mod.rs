//! `spotrunner migrate`: hands this machine's runners from gitlab-runner's service to ours, or back.
//!
//! Every step may be taken again, so a run that was interrupted is finished by repeating it.

mod access;
mod back;
mod drop_in;
mod forward;
mod groups;
mod old_service;
mod our_service;
mod record;
mod unit;

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, ensure};
use clap::Args;
use nix::unistd::geteuid;
use spotrunner_config as config;
use spotrunner_config::Replacement;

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
    /// Stop waiting for running jobs after this long; they are left running
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = |text: &str| config::duration(text).ok_or("write a duration, such as 2h or 30m"))]
    timeout: Duration,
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

fn write(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        Replacement::private(path)?.commit(text.as_bytes())?;
        fs::set_permissions(path, Permissions::from_mode(mode))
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
