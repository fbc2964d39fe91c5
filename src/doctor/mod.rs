//! `spotrunner doctor`: goes online and tries what `check` cannot, without taking a job.

mod boot;
mod bucket;
mod bug_report;
mod examination;
mod google;
mod grants;
mod group;
mod permission_list;
mod policies;
mod pool;
mod quota;
mod report;
mod subnet;
mod token;
mod trial;
mod way;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use boot::{Boot, Extras, Reached};
use bug_report::BugReport;
use examination::{Examination, Examined};
use google::Google;
use report::{Finding, Report, Status};
use spotrunner_config as config;
use spotrunner_config::{Loaded, LogFormat, Runner, Settings};
use spotrunner_job::TlsPem;
use way::AGENT_FIX;

use crate::{
    flags::{ConfigPath, StateDir},
    logging::Logging,
    lone_builder::{Interruptions, TrialServices, pool_named},
};

/// Stands in where a manager has yet to make up its own, so that GitLab does not gain one more at each run.
const FALLBACK_SYSTEM_ID: &str = "r_spotrunnerdr";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
    /// Also make one builder, run trial jobs on it, and delete it [default: of the first pool]
    #[arg(long, value_name = "POOL")]
    boot: Option<Option<String>>,
    #[command(flatten)]
    extras: Extras,
    /// Also write the versions, the config, the findings and the builder's console to this file, without secrets
    #[arg(long, value_name = "FILE", conflicts_with = "permissions")]
    report: Option<PathBuf>,
    /// Only list the IAM permissions that the file needs, without going online
    #[arg(long, conflicts_with_all = ["boot", "preempt", "download"])]
    permissions: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Treat each VM as the folder of its name under this one, as the sandbox makes them
    #[cfg_attr(feature = "sandbox", arg(long, hide = true))]
    #[cfg_attr(not(feature = "sandbox"), arg(skip))]
    rehearse: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> ExitCode {
    crate::terminal::online::run(async {
        let state = arguments.state.of_service();
        let bug_report = arguments.report.as_deref().map(BugReport::at).transpose()?;
        let loaded = config::load_current(&arguments.config.path, &state).map_err(anyhow::Error::from);
        if arguments.permissions {
            permission_list::print(&loaded?.settings.runners, arguments.json)?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut report = Report::new(arguments.json);
        let (examined, loaded) = match loaded {
            Ok(loaded) => (examine(&arguments, state, &loaded, &mut report).await, Some(loaded)),
            Err(error) => (Err(error), None),
        };
        let written = bug_report
            .map(|file| file.write(&arguments.config.path, loaded.as_ref(), &report, examined.as_ref().err()));
        let code = examined.map(|()| report.finish());
        written.transpose()?;
        code
    })
}

async fn examine(arguments: &Arguments, state: PathBuf, loaded: &Loaded, report: &mut Report) -> anyhow::Result<()> {
    const MANAGER: &str = "Manager";
    let (settings, path) = (&loaded.settings, &arguments.config.path);
    let to_boot = arguments.boot.as_ref().map(|wanted| pool_to_boot(settings, wanted.as_deref())).transpose()?;
    let mut interruptions = Interruptions::catch()?;
    let config = match loaded.warnings.len() {
        0 => Finding::ok("config", path.to_string_lossy()),
        _ => Finding::warning("config", format!("`spotrunner check` has more to say about {}", path.display())),
    };
    report.add(MANAGER, config);
    // A runner whose bucket is described wrongly has none, and would otherwise pass without a word on it.
    for warning in loaded.warnings.iter().filter(|warning| warning.disables_bucket) {
        report.add(MANAGER, Finding::failed("cache", warning.to_string()).fix("Correct [runners.cache], or remove it"));
    }

    let has_pool = settings.runners.iter().any(|runner| runner.pool.is_some());
    let trial_services = has_pool
        .then(|| TrialServices::new("doctor", &state, arguments.rehearse.clone()))
        .transpose()
        .unwrap_or_else(|error| {
            report.add(MANAGER, Finding::failed("agent", format!("{error:#}")).fix(AGENT_FIX));
            None
        });
    let pools = settings.runners.iter().flat_map(|runner| &runner.pool);
    let mut key_files: BTreeSet<_> = pools.map(|pool| pool.shape.key_file.as_deref()).collect();
    if settings.runners.iter().filter_map(|runner| runner.bucket.as_ref()).any(bucket::is_keyless) {
        key_files.insert(None);
    }
    let mut logins = BTreeMap::new();
    for key_file in key_files {
        let (introduced, finding) = interruptions.unless(Google::introduce(key_file)).await??;
        report.add(MANAGER, finding);
        logins.insert(key_file, introduced);
    }
    let system_id = spotrunner_manager::system_id(path, &state).unwrap_or(FALLBACK_SYSTEM_ID.into());
    let examination = Examination {
        settings,
        system_id: &system_id,
        client: TlsPem::default().http_client()?.timeout(Duration::from_secs(20)).build()?,
        logins: &logins,
        trial_services: trial_services.as_ref(),
    };
    let examined = interruptions.unless(examination.runners()).await?;
    let to_boot = to_boot.and_then(|wanted| examined.iter().find(|it| it.runner.id == wanted.id));
    // A builder that works says more than policies that cannot be read, so the word on those waits for it.
    let mut deferred = Vec::new();
    for Examined { runner, findings, .. } in &examined {
        for finding in findings {
            let is_open = finding.check == policies::CHECK && finding.status == Status::Unchecked;
            match to_boot {
                Some(booted) if is_open && booted.runner.id == runner.id => deferred.push(finding.clone()),
                _ => report.add(&format!("Runner {}", runner.id), finding.clone()),
            }
        }
    }
    for (project, findings) in interruptions.unless(examination.quota(&examined)).await? {
        findings.into_iter().for_each(|finding| report.add(&format!("Project {project}"), finding));
    }
    if let Some(examined) = to_boot {
        let mut console = arguments.report.is_some().then(String::new);
        let tell = &mut |finding| report.add(&format!("Trial builder of {}", examined.runner.id), finding);
        match boot(examined, trial_services.as_ref(), &arguments.extras, console.as_mut(), &mut interruptions, tell)
            .await
        {
            Reached::Agent if !deferred.is_empty() => {
                tell(Finding::ok(policies::CHECK, "they cannot be read, but none stood in this builder's way"));
            }
            _ => deferred.into_iter().for_each(tell),
        }
        report.console = console.unwrap_or_default();
    }
    Ok(())
}

fn pool_to_boot<'a>(settings: &'a Settings, wanted: Option<&str>) -> anyhow::Result<&'a Runner> {
    let first = settings.runners.iter().find(|runner| runner.pool.is_some());
    let first = first.context("--boot needs a runner with a pool, and the config has none")?;
    wanted.map_or(Ok(first), |wanted| pool_named(settings, wanted))
}

async fn boot(
    examined: &Examined<'_>,
    trial_services: Option<&TrialServices>,
    extras: &Extras,
    console: Option<&mut String>,
    interruptions: &mut Interruptions,
    tell: &mut dyn FnMut(Finding),
) -> Reached {
    // Among other things, this keeps a VM from being made that could not be deleted.
    let is_obstacle = |finding: &Finding| match finding.check {
        grants::CHECK | "agent" => finding.status == Status::Failed,
        check => check == "jump host" && finding.status != Status::Ok,
    };
    match (&examined.pool, trial_services) {
        (Some(pool), Some(trial_services)) if !examined.findings.iter().any(is_obstacle) => {
            // The builder's task logs a failed boot's console, and what it is stuck on.
            let _logging = Logging::start(tracing::Level::WARN, LogFormat::Runner);
            Boot { services: &trial_services.services, pool, extras, console, interruptions, tell }.run().await
        }
        _ => {
            tell(Finding::unchecked("boot", "not tried, since it cannot work yet").fix("Fix what is reported above"));
            Reached::NoVm
        }
    }
}
