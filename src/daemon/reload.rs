//! Loads the config, and loads it again on request or when the file changes.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use chrono::Utc;
use spotrunner_config as config;
use spotrunner_config::{ConfigError, Loaded, Settings};
use spotrunner_gitlab as gitlab;
use spotrunner_http::{ConfigFile, Tokens};
use spotrunner_manager::{Command, Control, Health};
use spotrunner_metrics::Metrics;
use spotrunner_status::{Configuration, ProblemKind};
use tokio::{
    sync::{Mutex, watch},
    time::sleep,
};
use tracing::{error, info, warn};

use super::token_rotation::Rotation;
use crate::{flags::LogChoice, handover::Handover, logging::Logging};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const MOST_MISTAKES_SHOWN: usize = 20;

/// The file, and the flags that win over it.
#[derive(Clone)]
pub struct Source {
    pub path: PathBuf,
    pub user: Option<String>,
    pub listen_address: Option<String>,
    pub log: LogChoice,
}

/// Changes with the file's content, owner or mode, and when a link to it is turned elsewhere.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Source {
    pub fn stamp(&self) -> Stamp {
        Stamp(fs::metadata(&self.path).ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
    }

    pub fn load(&self) -> Result<Loaded, ConfigError> {
        let mut loaded = config::load(&self.path)?;
        let settings = &mut loaded.settings;
        let shell_runners = settings.runners.iter_mut().filter(|runner| runner.executor() == "shell");
        shell_runners.for_each(|runner| runner.job.shell_user.clone_from(&self.user));
        settings.listen_address = self.listen_address.clone().or(settings.listen_address.take());
        settings.log_level = self.log.level.unwrap_or(settings.log_level);
        settings.log_format = self.log.format.unwrap_or(settings.log_format);
        Ok(loaded)
    }
}

pub struct Reloader {
    pub source: Source,
    /// Of the file as it was last read. The lock keeps reloads in order.
    pub stamp: Mutex<Stamp>,
    /// `listen_address` and `manager_id` as they were at the start.
    pub fixed: (Option<String>, Option<String>),
    pub state_folder: PathBuf,
    pub rotation: Rotation,
    pub logging: Logging,
    pub tokens: Arc<Tokens>,
    pub gitlab: Arc<gitlab::Client>,
    pub control: Arc<Control>,
    pub health: Arc<Health>,
    pub metrics: Metrics,
    /// To gitlab-runner, on the way back to it.
    pub port_is_lent: watch::Sender<bool>,
}

impl Reloader {
    pub async fn watch(self: Arc<Self>) {
        let mut last_seen = self.source.stamp();
        loop {
            sleep(LOOK_INTERVAL).await;
            // Half of a file can be valid, and would delete the builders of the runners in the other half.
            let seen = self.source.stamp();
            if std::mem::replace(&mut last_seen, seen) == seen && *self.stamp.lock().await != seen {
                let _ = self.reload("a change to the file").await;
            }
        }
    }

    /// Gives a config the tokens rotated since it was written, and shows it as the one in force.
    pub fn adopt(&self, Loaded { settings, warnings }: &mut Loaded) -> Configuration {
        let handover = Handover::read(&self.state_folder);
        handover.into_iter().for_each(|handover| handover.adapt(settings));
        self.port_is_lent.send_replace(handover == Some(Handover::ToGitLabRunner));
        self.rotation.adopt(settings);
        let known = self.health.configuration().warnings;
        warnings.iter().filter(|warning| !known.contains(&warning.to_string())).for_each(|warning| warn!("{warning}"));
        let configuration = Configuration {
            path: absolute(&self.source.path),
            loaded_at: Utc::now(),
            concurrent: settings.concurrent,
            check_interval_seconds: settings.check_interval.as_secs(),
            pools: settings.runners.iter().map(|runner| runner.id.to_string()).collect(),
            warnings: warnings.iter().map(ToString::to_string).collect(),
        };
        self.health.set_configuration(configuration.clone());
        self.metrics.gitlab_runner.config_loaded.with_label_values::<&str>(&[]).inc();
        configuration
    }

    fn read(&self) -> Result<Loaded, Vec<String>> {
        let loaded = self.source.load();
        let loaded = loaded.map_err(|error| error.mistakes.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        let mut lost = self.health.configuration().pools;
        lost.retain(|id| loaded.settings.runners.iter().all(|runner| runner.id.as_str() != id));
        // A start would only skip it, but a runner that works must not be retired for a slip.
        let is_repeat = |rest: &str| rest.strip_prefix('-').is_some_and(|number| number.parse::<u32>().is_ok());
        let is_lost = |id: &str| {
            lost.iter().filter_map(|lost| lost.strip_prefix(id)).any(|rest| rest.is_empty() || is_repeat(rest))
        };
        if let Some((_, mistakes)) = loaded.settings.faulty.iter().find(|(id, _)| is_lost(id.as_str())) {
            return Err(mistakes.clone());
        }
        let Settings { admin_token_file, read_only_token_file, .. } = &loaded.settings;
        let tokens = Tokens::find(admin_token_file.as_deref(), read_only_token_file.as_deref(), &self.state_folder);
        self.tokens.replace(
            tokens
                .map_err(|error| vec![format!("{error:#}. After mending a token's file, run `spotrunner reload`")])?,
        );
        Ok(loaded)
    }

    fn reject(&self, mistakes: &[String], by: &str) {
        let shown = mistakes[..mistakes.len().min(MOST_MISTAKES_SHOWN)].join("\n");
        error!(error = shown, by, "Keeping the old configuration");
        self.metrics.gitlab_runner.config_loading_errors.with_label_values::<&str>(&[]).inc();
        self.health.problems.raise(ProblemKind::ConfigRejected.about(
            "",
            format!("The config file was rejected, and the old config stays in force:\n{shown}"),
            "Correct the file before the next restart, which would fail on it. It is read again when it changes",
        ));
    }

    fn note_what_needs_a_restart(&self, settings: &Settings) {
        self.health.problems.clear_all(ProblemKind::RestartNeeded);
        if (&settings.listen_address, &settings.manager_id) != (&self.fixed.0, &self.fixed.1) {
            const MESSAGE: &str = "A new listen_address or manager_id takes effect at the next start";
            warn!("{MESSAGE}");
            let fix = "Restart the service; running jobs go on. For a new manager_id, `spotrunner drain --wait` first";
            self.health.problems.raise(ProblemKind::RestartNeeded.about("", MESSAGE, fix));
        }
    }
}

#[async_trait]
impl ConfigFile for Reloader {
    async fn reload(&self, by: &str) -> Result<Configuration, Vec<String>> {
        let mut stamp = self.stamp.lock().await;
        *stamp = self.source.stamp();
        let mut loaded = match self.read() {
            Ok(loaded) => loaded,
            Err(mistakes) => {
                self.reject(&mistakes, by);
                self.control.forget_snapshot().await;
                return Err(mistakes);
            }
        };
        self.logging.set(loaded.settings.log_level, loaded.settings.log_format);
        self.health.problems.clear_all(ProblemKind::ConfigRejected);
        self.note_what_needs_a_restart(&loaded.settings);
        let configuration = self.adopt(&mut loaded);
        self.gitlab.forget_connections();
        self.control.tell(Command::Reload(Box::new(loaded.settings))).await;
        info!(by, "Configuration reloaded");
        Ok(configuration)
    }
}

fn absolute(path: &Path) -> String {
    std::path::absolute(path).as_deref().unwrap_or(path).display().to_string()
}
