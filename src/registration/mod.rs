//! gitlab-runner's commands for the runners of a config file. Like its own, they report on stderr.

pub mod list;
pub mod register;
pub mod reset_token;
pub mod save_tokens;
mod token_life;
pub mod unregister;
pub mod verify;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{bail, ensure};
use serde_json::Value;
use spotrunner_config as config;
use spotrunner_config::{Document, EXECUTORS, Entry, KeptTokens, LogFormat};
use spotrunner_gitlab::RunnerManager;
use spotrunner_job::JobSettings;
use spotrunner_job_setup as job_setup;
use spotrunner_manager::{random_system_id, save_system_id, system_id};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{Level, error, info, warn};

pub use self::token_life::life_of;
use crate::{
    flags::{ConfigPath, LogFlags, StateDir},
    logging::Logging,
};

#[derive(clap::Args)]
struct Files {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
}

/// The runners of a file, with the tokens that are in force.
struct Roster {
    config: PathBuf,
    state_folder: PathBuf,
    kept: KeptTokens,
    runners: Vec<Entry>,
}

impl Roster {
    fn read(files: &Files) -> anyhow::Result<Self> {
        Self::of(files, &Document::read(&files.config.path)?)
    }

    fn of(files: &Files, document: &Document) -> anyhow::Result<Self> {
        let state_folder = files.state.path()?;
        let kept = KeptTokens::read(&state_folder)?;
        let runners = document.entries()?.iter().map(|entry| kept.current(entry)).collect();
        Ok(Self { config: files.config.path.clone(), state_folder, kept, runners })
    }

    /// The file's own token finds a runner too, after a rotation that the file has not taken.
    fn has_token(&self, runner: &Entry, token: &str) -> bool {
        self.kept.current(&Entry { token: token.into(), ..runner.clone() }).token == runner.token
    }

    /// For what cannot be undone, so a name that fits several runners is not guessed at.
    fn one(&self, fits: impl Fn(&Entry) -> bool, tell_apart: &str) -> anyhow::Result<Vec<Entry>> {
        let found: Vec<_> = self.runners.iter().filter(|runner| fits(runner)).cloned().collect();
        let Some(first) = found.first() else {
            bail!("no runner in {} matches; `spotrunner list` shows them", self.config.display())
        };
        let is_one = found.iter().all(|other| other.token == first.token);
        ensure!(is_one, "{} runners are named {:?}; choose one with {tell_apart}", found.len(), first.name);
        Ok(found)
    }

    /// The one that `run` sends.
    fn system_id(&self) -> String {
        system_id(&self.config, &self.state_folder).unwrap_or_else(random_system_id)
    }

    fn keep_system_id(&self, id: &str) {
        if let Err(error) = save_system_id(self.config.parent().unwrap_or(Path::new("")), id) {
            warn!(%error, system_id = id, "Cannot write .runner_system_id beside the config");
        }
    }

    fn remove(&self, gone: &[Entry]) -> anyhow::Result<()> {
        if gone.is_empty() {
            return Ok(());
        }
        Document::change(&self.config, |document| {
            let entries = document.entries()?.into_iter().enumerate();
            let found = entries.filter(|(_, entry)| gone.contains(&self.kept.current(entry)));
            document.remove(&found.map(|(index, _)| index).collect::<Vec<_>>())
        })?;
        info!("Updated {}", self.config.display());
        if config::load(&self.config).is_err() {
            warn!("A running spotrunner keeps its old runners, since the file cannot be run now; drain and stop it");
        }
        let stays = |runner: &Entry| self.runners.iter().any(|it| it.token == runner.token && !gone.contains(it));
        let unused: Vec<_> = gone.iter().filter(|it| self.kept.life_of(&it.token).is_some() && !stays(it)).collect();
        if !unused.is_empty() {
            KeptTokens::change(&self.state_folder, |kept| unused.iter().for_each(|it| kept.forget(&it.token)))?;
        }
        Ok(())
    }
}

fn manager<'a>(runner: &'a Entry, system_id: &'a str) -> RunnerManager<'a> {
    let executor = runner.executor.as_str();
    let job = JobSettings {
        docker: (!["shell", "instance"].contains(&executor)).then(Default::default),
        ..JobSettings::default()
    };
    let features = if EXECUTORS.contains(&executor) { job_setup::features(&job) } else { Value::Null };
    RunnerManager { system_id, executor, features }
}

fn ensure_reachable(runner: &Entry) -> anyhow::Result<()> {
    ensure!(!runner.token.expose().is_empty(), "its token is empty, or names a variable that is not set");
    ensure!(runner.server.url.starts_with("http"), "its url is not an http or https address");
    Ok(())
}

/// A signal in the middle of a call could lose the token that the call brings, so the first one only warns.
fn hold_signals() -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::spawn(async move {
        let mut next = async || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () };
        next().await;
        warn!("Waiting for GitLab's answer, so that no token is lost. Interrupt again to give up");
        next().await;
        std::process::exit(130);
    });
    Ok(())
}

pub fn run(log: &LogFlags, command: impl Future<Output = anyhow::Result<()>>) -> ExitCode {
    let choice = log.choice();
    let (level, format) = choice.as_ref().map_or((None, None), |choice| (choice.level, choice.format));
    Logging::start(level.unwrap_or(Level::INFO), format.unwrap_or(LogFormat::Runner));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match choice.and(runtime.map_err(Into::into)).and_then(|runtime| runtime.block_on(command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            format!("{error:#}").lines().for_each(|line| error!("{line}"));
            ExitCode::FAILURE
        }
    }
}
