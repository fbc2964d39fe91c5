//! The daemon's loop: it takes jobs, scales the pools, and starts a task for each job and builder.
//!
//! The loop owns the picture and never waits on the outside. Tasks do the waiting and send it events.
//! Every `select!` is biased and every map ordered, so that a simulated run replays exactly.

mod activity;
mod builder;
mod builders;
mod containment;
mod control;
mod event;
mod health;
mod identity;
mod intake;
mod job;
mod jobs;
mod lanes;
mod overrides;
mod picture;
mod poller;
mod problems;
mod reader;
mod report;
mod resuming;
mod scaling;
mod services;
mod silence;
#[cfg(test)]
mod simulation;
mod strays;
mod surveying;
mod system_id;
mod timetable;
mod trial;
mod warming;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use chrono::{DateTime, Utc};
pub use containment::{contain, is_panic_contained};
pub use control::Control;
use event::{Event, Events};
pub use health::Health;
pub use identity::Identity;
pub use overrides::{Change, Refusal, Scope};
pub use picture::Picture;
pub use reader::Reader;
pub use services::Services;
use spotrunner_config::Settings;
use spotrunner_pool::{Mode, Removal, State};
use spotrunner_status::ProblemKind;
use spotrunner_store::{JobKey, StoreError};
pub use system_id::{random_system_id, save_system_id, system_id};
pub use timetable::Timetable;
use tokio::{
    sync::{mpsc, oneshot},
    task::{JoinError, JoinSet},
    time::{Instant, sleep, sleep_until},
};
use tracing::{info, warn};
pub use trial::{Trial, TrialNews};

const EVENT_QUEUE: usize = 1024;
const LARGE_FLEET: usize = 100;
const REST_FOR_EACH: Duration = Duration::from_micros(40);
/// How long `Terminate` waits for open job requests, each of which may be bringing a job.
const REQUEST_GRACE: Duration = Duration::from_secs(5);

pub enum Command {
    Reload(Box<Settings>),
    /// Take no more jobs, and exit when the running ones are reported.
    Quit,
    /// Exit now. The next start picks up the jobs.
    Terminate,
    Describe(oneshot::Sender<Picture>),
    Change {
        change: Change,
        by: String,
        reply: oneshot::Sender<Result<(), Refusal>>,
    },
}

struct Stop {
    waits_for_jobs: bool,
    since: Instant,
    /// When nothing but the deleting of idle builders was left to wait for.
    draining_since: Option<Instant>,
}

pub struct Manager {
    services: Arc<Services>,
    /// Its runners have moved into `lanes`.
    settings: Settings,
    lanes: BTreeMap<String, lanes::Lane>,
    jobs: BTreeMap<JobKey, jobs::Job>,
    builders: BTreeMap<String, builders::Builder>,
    /// The projects that are being searched for strays.
    projects: BTreeSet<String>,
    last_key: JobKey,
    /// When each pool, or all of them, last had none but silent builders.
    blackouts: BTreeMap<String, Instant>,
    disk_has_room: bool,
    stop: Option<Stop>,
    overrides: overrides::Overrides,
    activity: activity::Activity,
    started_at: DateTime<Utc>,
    events: Events,
    tasks: JoinSet<()>,
}

/// Runs until told to stop. Dropping the future stops every task, and is as safe as a crash.
pub async fn run(services: Services, settings: Settings, commands: mpsc::Receiver<Command>) -> Result<(), StoreError> {
    let (mut manager, events) = Manager::new(services, settings);
    let result = manager.serve(events, commands).await;
    manager.services.reader.close();
    result
}

impl Manager {
    fn new(services: Services, settings: Settings) -> (Self, mpsc::Receiver<Event>) {
        let (sender, events) = mpsc::channel(EVENT_QUEUE);
        let manager = Self {
            last_key: services.now().timestamp_micros().unsigned_abs(),
            started_at: services.now(),
            services: Arc::new(services),
            settings,
            lanes: BTreeMap::new(),
            jobs: BTreeMap::new(),
            builders: BTreeMap::new(),
            projects: BTreeSet::new(),
            blackouts: BTreeMap::new(),
            disk_has_room: false,
            stop: None,
            overrides: Default::default(),
            activity: Default::default(),
            events: Events(sender),
            tasks: JoinSet::new(),
        };
        (manager, events)
    }

    async fn serve(
        &mut self,
        mut events: mpsc::Receiver<Event>,
        mut commands: mpsc::Receiver<Command>,
    ) -> Result<(), StoreError> {
        self.take_up_state().await?;
        let (mut next_tick, mut batch) = (self.tick(), Vec::new());
        // A stop that came during the start must not wait for requests that need never be made.
        (0..commands.len()).map_while(|_| commands.try_recv().ok()).for_each(|command| self.obey(command));
        loop {
            if Instant::now() >= next_tick {
                next_tick = self.tick();
            }
            let next_ask = self.decide();
            if self.has_stopped() {
                self.save_activity();
                return Ok(());
            }
            // Deciding looks at every job and builder. In a large fleet events gather meanwhile, so that
            // the share of time spent on it stays the same.
            if let size @ LARGE_FLEET.. = self.jobs.len() + self.builders.len() {
                sleep(REST_FOR_EACH * size as u32).await;
            }
            tokio::select! {
                biased;
                Some(command) = commands.recv() => {
                    self.obey(command);
                    // The next command may be waiting after every rest, and must not keep the events out.
                    (0..events.len()).map_while(|_| events.try_recv().ok()).for_each(|event| self.observe(event));
                }
                _ = events.recv_many(&mut batch, EVENT_QUEUE) => batch.drain(..).for_each(|event| self.observe(event)),
                () = sleep_until(next_ask.map_or(next_tick, |next_ask| next_ask.min(next_tick))) => {}
            }
        }
    }

    async fn take_up_state(&mut self) -> Result<(), StoreError> {
        self.configure(self.settings.clone());
        if let Some(place) = self.services.store.set_aside() {
            self.services.report_damage(
                "state.db",
                "state.db was damaged, so the manager has begun a new one. Drains, overrides and the history are gone. Earlier builders are strays, and their running jobs fail",
                &format!("Check the disk, and repeat any drain or override. The old file is in {}", place.display()),
            );
        }
        self.recall_overrides()?;
        self.recall_activity();
        let is_behind = self.resume_jobs().await?;
        self.adopt_builders(is_behind)
    }

    fn observe(&mut self, event: Event) {
        match event {
            Event::Polled { request, answer } => self.polled(request, answer),
            Event::Surveyed { lane, shape, survey } => self.surveyed(&lane, &shape, survey),
            Event::Builder { name, news } => self.builder_news(&name, news),
            Event::Job { key, news } => self.job_news(key, news),
        }
    }

    fn obey(&mut self, command: Command) {
        let waits_for_jobs = match command {
            Command::Reload(settings) => {
                self.services.health.problems.clear_all(ProblemKind::DamagedState);
                return self.configure(*settings);
            }
            Command::Describe(reply) => {
                let picture = self.picture();
                self.report(&picture);
                return drop(reply.send(picture));
            }
            Command::Change { change, by, reply } => return drop(reply.send(self.change(change, &by))),
            Command::Quit => self.stop.as_ref().is_none_or(|stop| stop.waits_for_jobs),
            Command::Terminate => false,
        };
        let what = if waits_for_jobs {
            "exiting once the running ones end"
        } else {
            "leaving the running ones to the next start"
        };
        info!(jobs = self.jobs.len(), "Taking no more jobs, and {what}");
        if waits_for_jobs && self.open_requests(true) > 0 {
            info!("Waiting for GitLab to answer the open job requests, which a long poll does within a minute");
        }
        if self.stop.as_ref().is_none_or(|stop| stop.waits_for_jobs != waits_for_jobs) {
            self.stop = Some(Stop { waits_for_jobs, since: Instant::now(), draining_since: None });
        }
        // The same signal may have killed programs that the jobs' tasks wait for, which must decide nothing.
        if self.is_leaving() {
            self.jobs.values().for_each(|job| job.task.abort());
        }
    }

    fn is_leaving(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| !stop.waits_for_jobs)
    }

    /// A request that looks held may be one that a slow GitLab is finding a job for.
    fn open_requests(&self, held_too: bool) -> u32 {
        self.lanes.values().map(|lane| if held_too { lane.poller.open() } else { lane.poller.hopeful() }).sum()
    }

    /// Returns when to tick next: on the wall clock's next second, where periods begin and end.
    fn tick(&mut self) -> Instant {
        while let Some(ended) = self.tasks.try_join_next() {
            if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
                std::panic::resume_unwind(panic);
            }
        }
        assert!(!self.services.reader.is_stuck(), "the reading of a job does not end");
        self.disk_has_room = self.services.check_disk();
        self.drop_finished_lanes();
        self.watch_for_blackout();
        self.expire_overrides();
        self.sample_activity();
        self.warm_idle_builders();
        Instant::now() + Duration::from_millis(1001 - u64::from(self.services.now().timestamp_subsec_millis() % 1000))
    }

    /// Returns when a job request is next due.
    fn decide(&mut self) -> Option<Instant> {
        let mode = match self.stop {
            None => Mode::Serving,
            Some(_) if self.settings.shutdown_drain => Mode::Emptying,
            Some(_) => Mode::Finishing,
        };
        let placeable = if self.is_leaving() { Vec::new() } else { self.placeable_jobs() };
        self.place_locally(&placeable);
        self.scale(&placeable, mode);
        self.save_builders();
        self.disk_has_room &= self.services.disk_fault().is_none();
        self.services.health.beat(self.readiness());
        (self.stop.is_none() && self.disk_has_room).then(|| self.ask_for_jobs()).flatten()
    }

    fn has_stopped(&mut self) -> bool {
        let (open, hopeful) = (self.open_requests(true), self.open_requests(false));
        let Some(stop) = &mut self.stop else { return false };
        let is_waiting = match stop.waits_for_jobs {
            true => open > 0 || !self.jobs.is_empty(),
            false => hopeful > 0 && stop.since.elapsed() < REQUEST_GRACE,
        };
        if is_waiting {
            return false;
        }
        if hopeful > 0 && stop.draining_since.is_none() {
            warn!(
                "GitLab has not answered a job request in time. If it has handed over a job, it will fail that for lack of updates"
            );
        }
        let is_deleting = self.builders.values().any(|builder| builder.state() == State::Deleting(Removal::Asked));
        // A deleted or cleaned-up builder that nobody tends would keep running, or keep a job's secrets.
        let is_settling = self.builders.values().any(|builder| builder.state() == State::Settling);
        let is_worth_waiting = (self.settings.shutdown_drain || stop.waits_for_jobs) && (is_deleting || is_settling);
        !is_worth_waiting
            || stop.draining_since.get_or_insert_with(Instant::now).elapsed() >= self.settings.shutdown_timeout
    }
}
