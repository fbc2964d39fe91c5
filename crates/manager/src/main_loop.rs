//! Passes each event and command to the parts that it concerns, and then has them decide.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use spotrunner_config::Settings;
use spotrunner_pool::Mode;
use spotrunner_status::ProblemKind;
use spotrunner_store::{JobKey, Setback, StoreError};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tracing::info;

use crate::{
    Services,
    admin::{Activity, Command, Steering, View},
    builders::Builders,
    event::{Event, Events, JobNews, Polled},
    intake::Intake,
    jobs::Jobs,
    overrides::Overrides,
    runners::Runners,
    scaling::Scaling,
    stop::Stop,
    tasks::Tasks,
};

const EVENT_QUEUE: usize = 1024;
const LARGE_FLEET: usize = 100;
const REST_FOR_EACH: Duration = Duration::from_micros(40);

pub struct Manager {
    services: Arc<Services>,
    /// Its runners have moved into `runners`.
    settings: Settings,
    runners: Runners,
    jobs: Jobs,
    builders: Builders,
    overrides: Overrides,
    activity: Activity,
    disk_has_room: bool,
    stop: Option<Stop>,
    started_at: DateTime<Utc>,
    pub tasks: Tasks,
}

/// Runs until told to stop. Dropping the future stops every task, and is as safe as a crash.
pub async fn run(services: Services, settings: Settings, commands: mpsc::Receiver<Command>) -> Result<(), StoreError> {
    let (mut manager, events) = Manager::new(services, settings);
    let result = manager.serve(events, commands).await;
    manager.services.reader.close();
    result
}

impl Manager {
    pub fn new(services: Services, settings: Settings) -> (Self, mpsc::Receiver<Event>) {
        let (services, (sender, events)) = (Arc::new(services), mpsc::channel(EVENT_QUEUE));
        let manager = Self {
            settings,
            runners: Runners::new(services.clone()),
            jobs: Jobs::new(services.clone()),
            builders: Builders::new(services.clone()),
            overrides: Overrides::default(),
            activity: Activity::default(),
            disk_has_room: false,
            stop: None,
            started_at: services.now(),
            tasks: Tasks::new(Events(sender)),
            services,
        };
        (manager, events)
    }

    pub async fn serve(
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
            if self
                .stop
                .as_mut()
                .is_some_and(|stop| stop.is_over(&self.settings, &self.runners, &self.jobs, &self.builders))
            {
                self.activity.save(&self.services);
                return Ok(());
            }
            // Deciding looks at every job and builder. In a large fleet events gather meanwhile, so that
            // the share of time spent on it stays the same.
            if let size @ LARGE_FLEET.. = self.jobs.iter().len() + self.builders.iter().len() {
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
        self.overrides = Overrides::recall(&self.services)?;
        for id in self.runners.ids().filter(|id| self.overrides.drain_of(id).is_some()) {
            info!(pool = id.as_str(), "Still drained, until `spotrunner resume`");
        }
        self.activity.recall(&self.services);
        let is_behind = self.jobs.resume(&self.runners, &mut self.tasks).await?;
        self.builders.adopt(is_behind, &self.runners, &mut self.jobs, &mut self.tasks)
    }

    fn configure(&mut self, mut settings: Settings) {
        let new_ids = self.runners.configure(std::mem::take(&mut settings.runners), &mut self.tasks);
        self.services.written(self.services.store.keep_history(&settings.accounting, self.services.now()));
        self.settings = settings;
        // The next job finds out whether the new settings have fixed it.
        self.services.health.problems.clear_all(ProblemKind::Cache);
        self.jobs.relabel(&self.runners, &new_ids);
        self.builders.relabel(&self.runners, &new_ids, &mut self.tasks);
    }

    fn observe(&mut self, event: Event) {
        match event {
            Event::Polled { request, answer } => self.polled(request, answer),
            Event::Surveyed { runner, shape, survey } => {
                _ = self.runners.get_mut(&runner).map(|it| it.surveyed(&shape, survey))
            }
            Event::Builder { name, news } => self.builders.hear(&name, news, &mut self.runners),
            Event::Job { key, news } => self.hear_of_job(key, news),
        }
    }

    fn polled(&mut self, request: JobKey, answer: Polled) {
        let Some(runner) = self.runners.with_request(request) else { return };
        runner.poller.answered(request, &answer, &runner.config, self.settings.check_interval);
        let id = runner.config.id.clone();
        // The job is stored, so a manager that is leaving can leave it to the next start.
        if let (Polled::Job(job), false) = (answer, self.is_leaving()) {
            self.jobs.admit(&id, *job, None, &self.runners, &mut self.tasks);
        }
    }

    fn hear_of_job(&mut self, key: JobKey, news: JobNews) {
        let Some(job) = self.jobs.get(key) else { return };
        match news {
            JobNews::NeedsHost(request) => {
                let lease = self.builders.reclaim(&job.taken, &request, &job.runner_id, &mut self.runners);
                self.jobs.await_host(key, request, lease, &self.runners);
            }
            JobNews::Pulled(images) => {
                if let Some(runner) = self.runners.get_mut(&job.runner_id).filter(|it| it.config.pool.is_some()) {
                    runner.image_uses.note(images);
                }
            }
            JobNews::Blames(Setback { builder, cause }) => {
                self.builders.mark_unfit(&builder, format!("it failed a job that another could run: {cause}"));
            }
            JobNews::LeftItsFolders => self.jobs.free_slot(key),
            JobNews::Vacated => {
                self.builders.release(key, job.taken.ticket.id);
                self.jobs.begin_reporting(key);
            }
            JobNews::Reported => {
                self.builders.release(key, job.taken.ticket.id);
                self.jobs.remove(key);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Reload(settings) => {
                self.services.health.problems.clear_all(ProblemKind::DamagedState);
                self.configure(*settings);
            }
            Command::Describe(reply) => {
                let snapshot = self.view().snapshot();
                self.view().report(&snapshot);
                drop(reply.send(snapshot));
            }
            Command::Change { change, by, reply } => {
                let Self { services, runners, builders, overrides, .. } = self;
                drop(reply.send(Steering { services, runners, builders, overrides }.apply(change, &by)));
            }
            Command::Quit => self.begin_stop(!self.is_leaving()),
            Command::Terminate => self.begin_stop(false),
        }
    }

    fn begin_stop(&mut self, waits_for_jobs: bool) {
        let what = if waits_for_jobs {
            "exiting once the running ones end"
        } else {
            "leaving the running ones to the next start"
        };
        info!(jobs = self.jobs.iter().len(), "Taking no more jobs, and {what}");
        if waits_for_jobs && self.runners.open_requests() > 0 {
            info!("Waiting for GitLab to answer the open job requests, which a long poll does within a minute");
        }
        if self.stop.as_ref().is_none_or(|stop| stop.waits_for_jobs != waits_for_jobs) {
            self.stop = Some(Stop::new(waits_for_jobs));
        }
        // The same signal may have killed programs that the jobs' tasks wait for, which must decide nothing.
        if self.is_leaving() {
            self.jobs.abort_tasks();
        }
    }

    fn is_leaving(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| !stop.waits_for_jobs)
    }

    /// Returns when to tick next: on the wall clock's next second, where periods begin and end.
    fn tick(&mut self) -> Instant {
        self.tasks.reap();
        assert!(!self.services.reader.is_stuck(), "the reading of a job does not end");
        self.disk_has_room = self.services.check_disk();
        self.runners.drop_finished(|id| self.jobs.iter().any(|job| job.runner_id == *id));
        self.builders.watch_for_blackout();
        self.overrides.expire(self.services.now(), |name| self.builders.get(name).is_some());
        self.activity.sample(&self.services, &self.jobs, &self.builders);
        self.builders.warm(&self.runners);
        Instant::now() + Duration::from_millis(1001 - u64::from(self.services.now().timestamp_subsec_millis() % 1000))
    }

    /// Returns when a job request is next due.
    fn decide(&mut self) -> Option<Instant> {
        let mode = match self.stop {
            None => Mode::Serving,
            Some(_) if self.settings.shutdown_drain => Mode::Emptying,
            Some(_) => Mode::Finishing,
        };
        let (concurrent, is_leaving) = (self.settings.concurrent, self.is_leaving());
        let Self { services, runners, jobs, builders, overrides, tasks, .. } = self;
        jobs.return_runners(runners);
        let placeable =
            if is_leaving { Vec::new() } else { jobs.placeable(concurrent, |job| builders.may_be_running(job)) };
        jobs.place_locally(&placeable, runners);
        Scaling { services, runners, jobs, builders, overrides, tasks, concurrent, mode }.run(&placeable);
        builders.save();
        builders.note_used_projects(runners);

        self.disk_has_room &= self.services.disk_fault().is_none();
        self.services.health.beat(self.view().readiness());
        if self.stop.is_some() || !self.disk_has_room {
            return None;
        }
        let Self { services, runners, jobs, overrides, tasks, .. } = self;
        Intake { services, runners, jobs, overrides, tasks, concurrent }.run()
    }

    fn view(&self) -> View<'_> {
        View {
            services: &self.services,
            runners: &self.runners,
            jobs: &self.jobs,
            builders: &self.builders,
            overrides: &self.overrides,
            activity: &self.activity,
            concurrent: self.settings.concurrent,
            is_stopping: self.stop.is_some(),
            disk_has_room: self.disk_has_room,
            started_at: self.started_at,
        }
    }
}
