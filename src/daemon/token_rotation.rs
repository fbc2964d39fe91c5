//! Renews each runner token before it expires, and sees that the new one is not lost.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use chrono::Utc;
use spotrunner_config::{KeptTokens, Runner, Settings, TokenLife};
use spotrunner_gitlab::{ApiError, RunnersApi};
use spotrunner_job::Secret;
use tokio::{
    sync::{Semaphore, mpsc},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use crate::registration::life_of;

const TICK: Duration = Duration::from_secs(2);
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(10);
const SAVE_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(600);
/// However wrong a clock is, a token is not renewed over and over.
const PAUSE_AFTER_ROTATION: Duration = Duration::from_secs(300);

pub enum News {
    /// [`Rotation::settings`] has other tokens than before.
    TokensChanged,
    /// The config file has taken a new token.
    Saved,
    NotSaved,
    /// All that now needs an operator.
    Problems(Vec<String>),
}

#[derive(Clone)]
pub struct Rotation {
    config: PathBuf,
    state_folder: PathBuf,
    known: Arc<Mutex<Known>>,
    /// Its one permit is held from the call to GitLab until the new token is stored.
    turn: Arc<Semaphore>,
}

#[derive(Default)]
struct Known {
    /// With the tokens of the file.
    written: Option<Settings>,
    kept: KeptTokens,
    /// Rotations that the state folder has yet to take.
    unstored: Vec<(Secret, Secret, TokenLife)>,
    /// Why the file lacks a new token, and when to try it again.
    unsaved: Option<(String, Instant)>,
}

/// The last try at one runner's token.
struct Try {
    token: Secret,
    failure: Option<String>,
    pause: Duration,
    next: Instant,
}

impl Rotation {
    pub fn new(config: &Path, state_folder: &Path) -> Self {
        Self {
            config: config.into(),
            state_folder: state_folder.into(),
            known: Arc::default(),
            turn: Arc::new(Semaphore::new(1)),
        }
    }

    /// For every newly loaded config: puts the tokens in force in it, and looks after them from now on.
    pub fn adopt(&self, settings: &mut Settings) {
        // The running task reports a failure.
        let _ = self.synchronise();
        let mut known = self.known();
        known.written = Some(settings.clone());
        known.unsaved.iter_mut().for_each(|(_, next)| *next = Instant::now());
        known.kept.apply(settings);
    }

    /// The settings last adopted, with the tokens in force.
    ///
    /// # Panics
    /// Before [`Self::adopt`].
    pub fn settings(&self) -> Settings {
        let known = self.known();
        let mut settings = known.written.clone().expect("settings are adopted first");
        known.kept.apply(&mut settings);
        settings
    }

    pub async fn run(self, news: mpsc::Sender<News>) {
        let (mut tries, mut reported) = (BTreeMap::new(), Vec::new());
        let mut announced = self.known().kept.clone();
        while !news.is_closed() {
            let mut problems = Vec::from_iter(self.off_thread(Self::synchronise).await.err());
            let kept = self.known().kept.clone();
            if std::mem::replace(&mut announced, kept.clone()) != kept {
                let _ = news.send(News::TokensChanged).await;
            }
            if let Some(outcome) = self.off_thread(Self::save).await {
                let _ = news.send(outcome).await;
            }
            problems.extend(self.known().unsaved.as_ref().map(|(problem, _)| problem.clone()));

            let due = self.due();
            tries.retain(|_, last: &mut Try| {
                last.failure.is_none() || due.iter().any(|(runner, _)| runner.token == last.token)
            });
            let is_ready = |runner: &Runner| tries.get(&runner.id).is_none_or(|last| last.next <= Instant::now());
            if let Some((runner, _)) = due.iter().find(|(runner, is_allowed)| *is_allowed && is_ready(runner)) {
                let outcome = self.rotate(runner).await;
                let last = tries.remove(&runner.id);
                tries.insert(runner.id.clone(), Try::after(runner, outcome, last));
                continue;
            }
            for (runner, is_allowed) in &due {
                problems.extend(expiry_problem(runner, *is_allowed, tries.get(&runner.id)));
            }
            if problems != reported {
                problems.iter().filter(|problem| !reported.contains(*problem)).for_each(|problem| warn!("{problem}"));
                reported = problems.clone();
                let _ = news.send(News::Problems(problems)).await;
            }
            sleep(TICK).await;
        }
    }

    /// Before the process ends: lets a rotation that is under way store its token, and begins no other.
    pub async fn finish(&self) {
        if self.turn.available_permits() == 0 {
            info!("Waiting for GitLab to send the new token");
        }
        let last_turn = timeout(PATIENCE_AT_EXIT, self.turn.acquire()).await;
        self.turn.close();
        if last_turn.is_err() || !self.known().unstored.is_empty() {
            warn!("A new runner token may be lost. If GitLab rejects the old one, run `spotrunner reset-token --pat`");
        }
    }

    /// A runner for each token that is due, and whether all that share the token allow its rotation.
    fn due(&self) -> Vec<(Runner, bool)> {
        let known = self.known();
        let Some(written) = &known.written else { return Vec::new() };
        let mut due = BTreeMap::new();
        for runner in &written.runners {
            let life = known.kept.life_of(&runner.token).unwrap_or(runner.token_life);
            if life.rotation_time().is_some_and(|time| time <= Utc::now()) {
                let mut sharers = written.runners.iter().filter(|other| other.token == runner.token);
                let (mut runner, is_allowed) = (runner.clone(), sharers.all(|it| written.rotates_token_of(it)));
                known.kept.apply_to(&mut runner);
                due.entry(runner.token.expose().to_owned()).or_insert((runner, is_allowed));
            }
        }
        due.into_values().collect()
    }

    async fn rotate(&self, runner: &Runner) -> Result<(), String> {
        let _turn = self.turn.acquire().await.map_err(|_| "the manager is stopping")?;
        // The old token dies with the call, so the place for the new one is tried first.
        let rehearsal = |this: &Self| KeptTokens::change(&this.state_folder, |_| ());
        self.off_thread(rehearsal).await.map_err(|error| format!("{error:#}"))?;
        let reset = async { RunnersApi::new(&runner.server)?.reset_token(&runner.token).await };
        let grant = reset.await.map_err(|error| match error {
            ApiError::TokenRejected => "GitLab no longer accepts it. It has expired, or another manager has rotated \
                 it; `spotrunner reset-token --pat` gets a new one"
                .into(),
            error => error.to_string(),
        })?;
        self.known().unstored.push((runner.token.clone(), grant.token.clone(), life_of(&grant)));
        self.known().unsaved = None;
        // A failure is met again, and reported, in the next round.
        let _ = self.off_thread(Self::synchronise).await;
        info!(
            runner = runner.short_token,
            pool = runner.id.as_str(),
            "Resetting runner authentication token... succeeded"
        );
        Ok(())
    }

    /// Brings the state folder and this process to know the same tokens. `reset-token` writes there too.
    fn synchronise(&self) -> Result<(), String> {
        let mut known = self.known();
        let unstored = known.unstored.clone();
        let add =
            |kept: &mut KeptTokens| unstored.iter().for_each(|(old, new, life)| kept.replace(old, new.clone(), *life));
        add(&mut known.kept);
        let stored = match unstored.is_empty() {
            true => KeptTokens::read(&self.state_folder),
            false => KeptTokens::change(&self.state_folder, add),
        };
        known.kept = stored.map_err(|error| format!("A rotated token would not outlast a restart: {error:#}"))?;
        known.unstored.clear();
        Ok(())
    }

    fn save(&self) -> Option<News> {
        let kept = {
            let mut known = self.known();
            let mut runners = known.written.iter().flat_map(|settings| &settings.runners);
            if !runners.any(|runner| known.kept.has_replaced(&runner.token)) {
                known.unsaved = None;
                return None;
            }
            if known.unsaved.as_ref().is_some_and(|(_, next)| Instant::now() < *next) {
                return None;
            }
            known.kept.clone()
        };
        let result = kept.save_to(&self.config);
        let mut known = self.known();
        match result {
            Ok(changed) => {
                known.written.iter_mut().for_each(|settings| kept.apply(settings));
                known.unsaved = None;
                (changed > 0).then_some(News::Saved)
            }
            Err(error) => {
                let fix = if error.is::<io::Error>() { ". Run `spotrunner save-tokens` as root" } else { "" };
                let problem = format!(
                    "A rotated token is in use and is kept in {}, but the config still has the old one: {error:#}{fix}",
                    KeptTokens::file(&self.state_folder).display()
                );
                let earlier = known.unsaved.replace((problem, Instant::now() + SAVE_PAUSE));
                earlier.is_none().then_some(News::NotSaved)
            }
        }
    }

    /// For work that waits on the disk, or on another writer's lock.
    async fn off_thread<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        let this = self.clone();
        spawn_blocking(move || work(&this)).await.expect("file work neither panics nor is cancelled")
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("nothing panics under this lock")
    }
}

impl Try {
    fn after(runner: &Runner, outcome: Result<(), String>, last: Option<Self>) -> Self {
        let pause = match (&outcome, last.filter(|last| last.failure.is_some())) {
            (Ok(()), _) => PAUSE_AFTER_ROTATION,
            (Err(_), Some(last)) => (last.pause * 2).min(LONGEST_RETRY_PAUSE),
            (Err(_), None) => TICK,
        };
        Self { token: runner.token.clone(), failure: outcome.err(), pause, next: Instant::now() + pause }
    }
}

fn expiry_problem(runner: &Runner, is_allowed: bool, last: Option<&Try>) -> Option<String> {
    let cause = match is_allowed {
        true => format!("rotating it failed: {}", last?.failure.as_ref()?),
        false => "rotation is turned off. Run `spotrunner reset-token`, and give every manager the new token".into(),
    };
    let expiry = runner.token_life.expires_at?.format("%Y-%m-%d %H:%M UTC");
    Some(format!("The token of the runner {:?} lasts until {expiry}, and {cause}", runner.name))
}
