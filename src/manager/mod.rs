//! The daemon's loop: it takes jobs, scales the pools, and starts a task for each job and builder.
//!
//! The loop owns the picture and never waits on the outside. Tasks do the waiting and send it events.
//! Every `select!` is biased and every map ordered, so that a simulated run replays exactly.

mod activity;
mod builder;
mod builders;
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
mod report;
mod scaling;
mod services;
#[cfg(test)]
mod simulation;
mod strays;
mod surveying;
mod timetable;
mod trial;
mod warming;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use chrono::{DateTime, Utc};
pub use control::Control;
use event::{Event, Events};
pub use health::Health;
pub use identity::Identity;
pub use overrides::{Change, Refusal, Scope};
pub use picture::Picture;
pub use services::Services;
pub use timetable::Timetable;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tracing::info;
pub use trial::{Trial, TrialNews};

use crate::{
    config::Settings,
    pool::{Mode, Removal, State},
    store::{JobKey, StoreError},
};

const EVENT_QUEUE: usize = 1024;
const LARGE_FLEET: usize = 100;
const REST_FOR_EACH: Duration = Duration::from_micros(40);
/// How long a stopping manager waits for open job requests, each of which may be bringing a job.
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
    last_blackout: Option<Instant>,
    disk_has_room: bool,
    stop: Option<Stop>,
    overrides: overrides::Overrides,
    activity: activity::Activity,
    started_at: DateTime<Utc>,
    events: Events,
    tasks: JoinSet<()>,
}

/// Runs until told to stop. Dropping the future stops every task, and is as safe as a crash.
pub async fn run(
    services: Services,
    settings: Settings,
    mut commands: mpsc::Receiver<Command>,
) -> Result<(), StoreError> {
    let (sender, mut events) = mpsc::channel(EVENT_QUEUE);
    let mut manager = Manager {
        last_key: services.now().timestamp_micros().unsigned_abs(),
        started_at: services.now(),
        services: Arc::new(services),
        settings: settings.clone(),
        lanes: BTreeMap::new(),
        jobs: BTreeMap::new(),
        builders: BTreeMap::new(),
        projects: BTreeSet::new(),
        last_blackout: None,
        disk_has_room: false,
        stop: None,
        overrides: Default::default(),
        activity: Default::default(),
        events: Events(sender),
        tasks: JoinSet::new(),
    };
    manager.configure(settings);
    manager.recall_overrides()?;
    manager.recall_activity();
    manager.resume_jobs()?;
    manager.adopt_builders()?;
    let (mut next_tick, mut batch) = (Instant::now(), Vec::new());
    loop {
        if Instant::now() >= next_tick {
            next_tick = manager.tick();
        }
        let next_ask = manager.decide();
        if manager.has_stopped() {
            manager.save_activity();
            return Ok(());
        }
        // Deciding looks at every job and builder. In a large fleet events gather meanwhile, so that
        // the share of time spent on it stays the same.
        if let size @ LARGE_FLEET.. = manager.jobs.len() + manager.builders.len() {
            sleep(REST_FOR_EACH * size as u32).await;
        }
        tokio::select! {
            biased;
            Some(command) = commands.recv() => {
                manager.obey(command);
                // The next command may be waiting after every rest, and must not keep the events out.
                (0..events.len()).map_while(|_| events.try_recv().ok()).for_each(|event| manager.observe(event));
            }
            _ = events.recv_many(&mut batch, EVENT_QUEUE) => batch.drain(..).for_each(|event| manager.observe(event)),
            () = sleep_until(next_ask.map_or(next_tick, |next_ask| next_ask.min(next_tick))) => {}
        }
    }
}

impl Manager {
    fn observe(&mut self, event: Event) {
        match event {
            Event::Polled { lane, request, answer } => self.polled(&lane, request, answer),
            Event::Surveyed { lane, shape, survey } => self.surveyed(&lane, &shape, survey),
            Event::Builder { name, news } => self.builder_news(&name, news),
            Event::Job { key, news } => self.job_news(key, news),
        }
    }

    fn obey(&mut self, command: Command) {
        let waits_for_jobs = match command {
            Command::Reload(settings) => return self.configure(*settings),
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
        self.stop.get_or_insert(Stop { waits_for_jobs, since: Instant::now(), draining_since: None }).waits_for_jobs =
            waits_for_jobs;
    }

    /// Returns when to tick next: on the wall clock's next second, where periods begin and end.
    fn tick(&mut self) -> Instant {
        while self.tasks.try_join_next().is_some() {}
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
        let is_leaving = self.stop.as_ref().is_some_and(|stop| !stop.waits_for_jobs);
        let placeable = if is_leaving { Vec::new() } else { self.placeable_jobs() };
        self.place_locally(&placeable);
        self.scale(&placeable, mode);
        self.save_builders();
        self.disk_has_room &= !self.services.disk_is_failing.load(Ordering::Relaxed);
        self.services.health.beat(self.readiness());
        (self.stop.is_none() && self.disk_has_room).then(|| self.ask_for_jobs()).flatten()
    }

    fn has_stopped(&mut self) -> bool {
        let Some(stop) = &mut self.stop else { return false };
        let expects_a_job =
            stop.since.elapsed() < REQUEST_GRACE && self.lanes.values().any(|lane| lane.poller.hopeful() > 0);
        if expects_a_job || (stop.waits_for_jobs && !self.jobs.is_empty()) {
            return false;
        }
        let is_deleting = self.builders.values().any(|builder| builder.state() == State::Deleting(Removal::Asked));
        // A deleted or cleaned-up builder that nobody tends would keep running, or keep a job's secrets.
        let is_settling = self.builders.values().any(|builder| builder.state() == State::Settling);
        let is_worth_waiting = (self.settings.shutdown_drain || stop.waits_for_jobs) && (is_deleting || is_settling);
        !is_worth_waiting
            || stop.draining_since.get_or_insert_with(Instant::now).elapsed() >= self.settings.shutdown_timeout
    }
}
