//! Passes each event and command to the parts that it concerns, and then has them decide.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures::future::OptionFuture;
use spotrunner_config::Settings;
use spotrunner_pool::Mode;
use spotrunner_status::ProblemKind;
use spotrunner_store::{JobKey, Setback, StoreError};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tracing::info;

use crate::{
    Services,
    admin::{Activity, Command, EventKeeper, Steering, View},
    agenda::Agenda,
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

pub struct Manager {
    services: Arc<Services>,
    /// Its runners have moved into `runners`.
    settings: Settings,
    runners: Runners,
    jobs: Jobs,
    builders: Builders,
    overrides: Overrides,
    activity: Activity,
    event_keeper: EventKeeper,
    agenda: Agenda,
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
            event_keeper: EventKeeper::default(),
            agenda: Agenda::default(),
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
        let (mut next_tick, mut batch) = (self.tick().await, Vec::new());
        // A stop that came during the start must not wait for requests that need never be made.
        for command in (0..commands.len()).map_while(|_| commands.try_recv().ok()) {
            self.obey(command).await;
        }
        loop {
            if Instant::now() >= next_tick {
                next_tick = self.tick().await;
            }
            self.plan();
            let next_ask = self.take_jobs();
            if self
                .stop
                .as_mut()
                .is_some_and(|stop| stop.is_over(&self.settings, &self.runners, &self.jobs, &self.builders))
            {
                self.builders.flush().await;
                let events = OptionFuture::from(self.event_keeper.save(&self.services));
                tokio::join!(biased; events, self.activity.save(&self.services));
                return Ok(());
            }
            let next_turn = [next_ask, self.agenda.next_due()].into_iter().flatten().fold(next_tick, Instant::min);
            tokio::select! {
                biased;
                () = self.builders.save() => {}
                Some(command) = commands.recv() => {
                    self.obey(command).await;
                    // The next command may be waiting at every turn, and must not keep the events out.
                    (0..events.len()).map_while(|_| events.try_recv().ok()).for_each(|event| self.observe(event));
                }
                _ = events.recv_many(&mut batch, EVENT_QUEUE) => batch.drain(..).for_each(|event| self.observe(event)),
                () = sleep_until(next_turn) => {}
            }
        }
    }

    async fn take_up_state(&mut self) -> Result<(), StoreError> {
        self.event_keeper.recall(&self.services);
        self.configure(self.settings.clone()).await;
        if let Some(place) = self.services.store.set_aside() {
            self.services.report_damage(
                "state.db",
                "state.db was damaged, so the manager has begun a new one. Drains, overrides and the history are gone. Earlier builders are strays, and their running jobs fail",
                &format!("Check the disk, and repeat any drain or override. The old file is in {}", place.display()),
            );
        }
        self.overrides = Overrides::recall(&self.services)?;
        self.overrides.date_undated(&self.services).await;
        for id in self.runners.ids().filter(|id| self.overrides.drain_of(id).is_some()) {
            info!(pool = id.as_str(), "Still drained, until `spotrunner resume`");
        }
        self.activity.recall(&self.services);
        self.runners.recall_images();
        let is_behind = self.jobs.resume(&self.runners, &mut self.tasks).await?;
        self.builders.adopt(is_behind, &self.runners, &mut self.jobs, &mut self.tasks)
    }

    async fn configure(&mut self, mut settings: Settings) {
        let new_ids = self.runners.configure(std::mem::take(&mut settings.runners), &mut self.tasks);
        let (accounting, now) = (settings.accounting.clone(), self.services.now());
        let kept = self.services.writer.in_database(move |store| store.keep_history(&accounting, now)).await;
        self.services.written(kept);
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
                self.agenda.note([&runner]);
                if let Some(runner) = self.runners.get_mut(&runner) {
                    runner.surveyed(&shape, survey);
                }
            }
            Event::Builder { name, news } => {
                self.agenda.note(self.builders.get(&name).map(|builder| &builder.record.pool));
                self.builders.hear(&name, news, &mut self.runners);
            }
            Event::Job { key, news } => self.hear_of_job(key, news),
        }
    }

    fn polled(&mut self, request: JobKey, answer: Polled) {
        let Some(runner) = self.runners.with_request(request) else { return };
        runner.poller.answered(request, &answer, &runner.config, self.settings.check_interval);
        match &answer {
            Polled::Job(job) => job.ticket.queued_for.into_iter().for_each(|wait| runner.queueing.note_taken(wait)),
            Polled::Nothing { .. } => runner.queueing.note_empty_queue(),
            Polled::Failed(_) => {}
        }
        let id = runner.config.id.clone();
        // The job is stored, so a manager that is leaving can leave it to the next start.
        if let (Polled::Job(job), false) = (answer, self.is_leaving()) {
            self.jobs.admit(&id, *job, None, &self.runners, &mut self.tasks);
            self.note_loads();
        }
    }

    fn note_loads(&mut self) {
        let census = self.jobs.census();
        for runner in self.runners.iter_mut() {
            runner.note_load(census.of(&runner.config.id).counted, census.all.counted, self.settings.concurrent);
        }
    }

    fn hear_of_job(&mut self, key: JobKey, news: JobNews) {
        let Some(job) = self.jobs.get(key) else { return };
        if news.concerns_the_plan() {
            self.agenda.note(self.builders.of_job(key).map(|builder| &builder.record.pool).chain([&job.runner_id]));
            self.agenda.note(self.jobs.census().runners().filter(|_| self.jobs.exceed(self.settings.concurrent)));
        }
        match news {
            JobNews::NeedsHost(request) => {
                let lease = self.builders.reclaim(&job.taken, &request, &job.runner_id, &mut self.runners);
                // The pool's next plan may be a moment away.
                if let Some(runner) = self.runners.get_mut(&job.runner_id).filter(|_| lease.is_none()) {
                    runner.room = runner.room.saturating_sub(1);
                }
                self.jobs.await_host(key, request, lease, &self.runners);
            }
            JobNews::Attempt(news) => {
                if let Some(runner) = self.runners.get_mut(&job.runner_id) {
                    runner.hear(news);
                }
            }
            JobNews::Held(builder, until) => self.builders.hold(&builder, key, until),
            JobNews::Blames(Setback { builder, cause }) => {
                self.builders.mark_unfit(&builder, format!("it failed a job that another could run: {cause}"));
            }
            JobNews::NeedsStandby(is_needed) => self.jobs.set_standby(key, is_needed),
            JobNews::LeftItsFolders => self.jobs.free_slot(key),
            JobNews::Vacated => {
                self.builders.release(key, job.taken.ticket.id);
                self.jobs.begin_reporting(key);
            }
            JobNews::Reported => {
                self.builders.release(key, job.taken.ticket.id);
                if let Some(runner) = self.runners.get_mut(&job.runner_id) {
                    runner.streaks.cut_logs.note(job.taken.log_delivery.fault().filter(|fault| fault.is_final));
                }
                self.jobs.remove(key);
            }
        }
    }

    async fn obey(&mut self, command: Command) {
        let may_change = !matches!(command, Command::Describe(_));
        match command {
            Command::Reload(settings) => {
                self.services.health.problems.clear_all(ProblemKind::DamagedState);
                self.configure(*settings).await;
            }
            Command::Describe(reply) => {
                let snapshot = self.view().snapshot();
                self.view().report(&snapshot);
                drop(reply.send(snapshot));
            }
            Command::Change { change, by, reply } => {
                let Self { services, runners, builders, overrides, .. } = self;
                drop(reply.send(Steering { services, runners, builders, overrides }.apply(change, &by).await));
            }
            Command::Quit => self.begin_stop(!self.is_leaving()),
            Command::Terminate => self.begin_stop(false),
        }
        if may_change {
            self.note_all_pools();
            // No job is taken by a plan from before the change.
            self.agenda.end_rests();
        }
    }

    /// With those that only a job or a builder still names.
    fn note_all_pools(&mut self) {
        let of_builders = self.builders.iter().map(|builder| &builder.record.pool);
        self.agenda.note(self.runners.ids().chain(self.jobs.census().runners()).chain(of_builders));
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

    fn end_holds(&mut self) {
        let stop = self.stop.as_ref().map(|_| self.settings.shutdown_drain);
        self.builders.end_holds(&self.runners, &self.jobs, &self.overrides, stop);
    }

    fn is_leaving(&self) -> bool {
        self.stop.as_ref().is_some_and(|stop| !stop.waits_for_jobs)
    }

    /// Returns when to tick next: on the wall clock's next second, where periods begin and end.
    async fn tick(&mut self) -> Instant {
        self.tasks.reap();
        assert!(!self.services.reader.is_stuck(), "the reading of a job does not end");
        self.disk_has_room = self.services.check_disk().await;
        self.runners.drop_finished(|id| self.jobs.census().of(id).total > 0);
        self.jobs.note_late_results();
        self.note_loads();
        for runner in self.runners.iter_mut() {
            runner.streaks.keep_builders(|name| self.builders.get(name).is_some_and(|it| it.record.end.is_none()));
        }
        self.end_holds();
        self.builders.retry_saving();
        self.builders.note_used_projects(&self.runners);
        self.builders.watch_for_blackout();
        self.overrides.expire(self.services.now(), |name| self.builders.get(name).is_some());
        if self.activity.sample(&self.services, &self.jobs, &self.builders) {
            self.tasks.spawn(|_| self.activity.save(&self.services));
        }
        if let Some(saving) = self.disk_has_room.then(|| self.event_keeper.save(&self.services)).flatten() {
            self.tasks.spawn(|_| saving);
        }
        self.runners.save_images(&mut self.tasks);
        self.builders.warm(&self.runners);
        self.note_all_pools();
        Instant::now() + Duration::from_millis(1001 - u64::from(self.services.now().timestamp_subsec_millis() % 1000))
    }

    fn plan(&mut self) {
        // The exit is decided by the last plan.
        if self.is_leaving() || self.stop.is_some() && self.jobs.iter().len() == 0 {
            self.end_holds();
            self.agenda.end_rests();
        }
        let due = self.agenda.take_due();
        if due.is_empty() {
            return;
        }
        let mode = match self.stop {
            None => Mode::Serving,
            Some(_) if self.settings.shutdown_drain => Mode::Emptying,
            Some(_) => Mode::Finishing,
        };
        let (concurrent, is_leaving) = (self.settings.concurrent, self.is_leaving());
        let Self { services, runners, jobs, builders, overrides, tasks, agenda, .. } = self;
        jobs.return_runners(runners);
        let mut queues =
            if is_leaving { Default::default() } else { jobs.queues(concurrent, |job| builders.may_be_running(job)) };
        let mut scaling = Scaling { services, runners, jobs, builders, overrides, tasks, concurrent, mode };
        for id in due {
            let rest = scaling.run(&id, queues.remove(&id).unwrap_or_default());
            agenda.rest(id, rest);
        }
    }

    /// Returns when a job request is next due.
    fn take_jobs(&mut self) -> Option<Instant> {
        // Nothing can move on, so `/healthz` and the watchdog must see it as they would a loop that is stuck.
        if self.services.writer.is_stuck() {
            return None;
        }
        self.disk_has_room &= self.services.disk_fault().is_none();
        self.services.health.beat(self.view().readiness());
        if self.stop.is_some() || !self.disk_has_room {
            return None;
        }
        let Self { services, runners, jobs, overrides, tasks, settings, .. } = self;
        Intake { services, runners, jobs, overrides, tasks, concurrent: settings.concurrent }.run()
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
            queue_warning: self.settings.queue_warning,
            zone: self.settings.accounting.zone.name(),
            is_stopping: self.stop.is_some(),
            disk_has_room: self.disk_has_room,
            started_at: self.started_at,
        }
    }
}
