//! `spotrunner check`: says what a config will do, without touching the network.

mod description;
mod pool;
mod sharing;
mod sizes;
mod week;

use std::{io::Write, process::ExitCode};

use chrono::{DateTime, Utc};
use serde_json::{Value, json};
use spotrunner_config as config;
use spotrunner_config::{ConfigError, Loaded, Runner, Settings};

use crate::flags::{ConfigPath, StateDir};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
    /// The moment to describe, such as 2027-01-13T10:00:00+02:00 [default: now]
    #[arg(long, value_name = "RFC3339", value_parser = moment)]
    at: Option<DateTime<Utc>>,
    /// Exit with 1 for a warning too, as a config repository's CI would want
    #[arg(long)]
    strict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> ExitCode {
    let at = arguments.at.unwrap_or_else(Utc::now);
    let loaded = match arguments.state.path() {
        Ok(state_folder) => config::load_current(&arguments.config.path, &state_folder),
        Err(_) => config::load(&arguments.config.path),
    };
    let report = match &loaded {
        _ if arguments.json => format!("{:#}\n", as_json(&loaded, at)),
        Ok(loaded) => description::of(loaded, at),
        Err(_) => String::new(),
    };
    if let Err(error) = &loaded {
        error.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        eprintln!("error: {error}");
    }
    let printed = std::io::stdout().write_all(report.as_bytes());
    let fails_strictly = arguments.strict && loaded.as_ref().is_ok_and(|loaded| !loaded.warnings.is_empty());
    if fails_strictly {
        eprintln!("error: under --strict, a warning fails the check");
    }
    if loaded.is_ok() && !fails_strictly && printed.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn moment(text: &str) -> Result<DateTime<Utc>, String> {
    let moment = DateTime::parse_from_rfc3339(text).map(|moment| moment.to_utc());
    moment.map_err(|_| "write a date, time and offset, such as 2027-01-13T10:00:00+02:00".into())
}

fn as_json(loaded: &Result<Loaded, ConfigError>, at: DateTime<Utc>) -> Value {
    match loaded {
        Ok(Loaded { settings, warnings }) => json!({
            "usable": true,
            "at": at,
            "concurrent": settings.concurrent,
            "most_vms": most_vms(settings),
            "most_vcpus": sizes::most_vcpus_in_all(settings),
            "runners": settings.runners.iter().map(|runner| runner_as_json(runner, settings, at)).collect::<Value>(),
            "warnings": warnings,
            "errors": [],
        }),
        Err(error) => json!({ "usable": false, "runners": [], "warnings": error.warnings, "errors": error.mistakes }),
    }
}

fn runner_as_json(runner: &Runner, settings: &Settings, at: DateTime<Utc>) -> Value {
    let mut entry =
        json!({ "id": runner.id, "name": runner.name, "executor": runner.executor(), "limit": runner.limit });
    if let Some(docker) = &runner.job.docker {
        entry["helper_image"] = docker.helper_image_name().into();
    }
    if let Some(pool) = &runner.pool {
        pool::add_to(&mut entry, pool, settings, at);
    }
    entry
}

/// Pools share `concurrent`, but each keeps its builders for `IdleTime` after a burst, so their ceilings add up.
fn most_vms(settings: &Settings) -> u64 {
    let pools = settings.runners.iter().filter_map(|runner| runner.pool.as_ref());
    pools.map(|pool| u64::from(pool.policy.most_vms(settings.concurrent))).sum()
}
