//! Everything outside the manager, in memory, and the unreliable network in between.

use std::{
    collections::BTreeMap,
    future::pending,
    io,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use chrono::{DateTime, TimeDelta, Utc};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, sleep},
};

use super::{cloud::CloudState, damage::Damage, gitlab::SimulatedJob, hosts::Host, setup::Setup};

/// A fault that lasts for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spell {
    GitLabDown,
    GitLabFlaky,
    /// Something in front of GitLab answers in its place.
    Proxy,
    CloudDown,
    CloudFlaky,
    RateLimited,
    SoldOut(&'static str),
    OverQuota,
    Forbidden,
    DeletesFail,
    StaleLists,
    BootsFail,
    BuildersCutOff,
    DiskFull,
}

pub struct State {
    pub setup: Setup,
    pub random: fastrand::Rng,
    pub began: Instant,
    pub cloud: CloudState,
    pub jobs: BTreeMap<u64, SimulatedJob>,
    pub queue_version: u64,
    pub hosts: BTreeMap<String, Host>,
    pub spells: BTreeMap<Spell, Instant>,
    /// How far the manager's wall clock is off.
    pub clock_error: TimeDelta,
    /// Counts the manager's starts and ends. Calls from an earlier life go nowhere.
    pub life: u64,
    /// `None` while it is down.
    pub life_began: Option<Instant>,
    /// Those of its job requests that GitLab is not holding.
    pub open_requests: u32,
    pub coming_damage: Option<Damage>,
    pub is_damaged: bool,
    /// The first life with a new database. A VM that an earlier one has ordered is a stray, even if it is made later.
    pub first_life_of_database: Option<u64>,
    /// A fault was planted that can keep jobs from getting builders.
    pub was_hindered: bool,
    pub writes_until_crash: Option<u32>,
    /// The job whose payload the manager's next write will store.
    pub just_handed_over: Option<u64>,
    pub agent_build: u32,
    pub trace: Vec<String>,
    pub violations: Vec<String>,
    pub tally: BTreeMap<&'static str, u64>,
}

#[derive(Clone)]
pub struct World {
    state: Arc<Mutex<State>>,
    pub crash: Arc<Notify>,
}

impl State {
    pub fn new(setup: Setup, random: fastrand::Rng) -> Self {
        Self {
            setup,
            random,
            began: Instant::now(),
            cloud: CloudState::default(),
            jobs: BTreeMap::new(),
            queue_version: 0,
            hosts: BTreeMap::new(),
            spells: BTreeMap::new(),
            clock_error: TimeDelta::zero(),
            life: 0,
            life_began: None,
            open_requests: 0,
            coming_damage: None,
            is_damaged: false,
            first_life_of_database: None,
            was_hindered: false,
            writes_until_crash: None,
            just_handed_over: None,
            agent_build: 0,
            trace: Vec::new(),
            violations: Vec::new(),
            tally: BTreeMap::new(),
        }
    }

    pub fn now(&self) -> DateTime<Utc> {
        DateTime::from_timestamp(1_800_000_000, 0).unwrap() + self.began.elapsed()
    }

    pub fn is(&self, spell: Spell) -> bool {
        self.spells.get(&spell).is_some_and(|end| Instant::now() < *end)
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub fn millis(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    pub fn note(&mut self, what: String) {
        let line = format!("{:8.3} {what}", self.began.elapsed().as_secs_f64());
        tracing::info!("{line}");
        self.trace.push(line);
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn require(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds {
            let violation = otherwise();
            self.note(format!("VIOLATION: {violation}"));
            self.violations.push(violation);
        }
    }
}

impl World {
    pub fn new(state: State) -> Self {
        Self { state: Arc::new(Mutex::new(state)), crash: Arc::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn later(&self, delay: Duration, effect: impl FnOnce(&mut State, &World) + Send + 'static) {
        let world = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            effect(&mut world.lock(), &world);
        });
    }
}

/// The world as one life of the manager reaches it.
#[derive(Clone)]
pub struct Reach {
    pub world: World,
    pub life: u64,
}

impl Reach {
    pub async fn halt_if_dead(&self) {
        if self.world.lock().life != self.life {
            pending::<()>().await;
        }
    }

    /// A request that has left takes effect whatever becomes of its sender. While `flaky` lasts, it may
    /// be late, or it or its answer lost, which gives `None`.
    pub async fn call<T: Send + 'static>(
        &self,
        flaky: Spell,
        effect: impl FnOnce(&mut State, &World) -> T + Send + 'static,
    ) -> Option<T> {
        self.halt_if_dead().await;
        let (there, back, fault) = {
            let mut state = self.world.lock();
            let fault = if state.is(flaky) { state.random.u32(..8) } else { u32::MAX };
            let there = if fault == 0 { state.millis(1000..50_000) } else { state.millis(1..150) };
            let back = if fault == 1 { state.millis(1000..50_000) } else { state.millis(1..150) };
            (there, back, fault)
        };
        let (sender, answer) = oneshot::channel();
        self.world.later(there, move |state, world| drop(sender.send((fault != 2).then(|| effect(state, world)))));
        let answer = answer.await.unwrap();
        sleep(back).await;
        self.halt_if_dead().await;
        answer.filter(|_| fault != 3)
    }

    /// Comes before each of the store's writes.
    pub fn write(&self) -> io::Result<()> {
        let mut state = self.world.lock();
        if state.life == self.life && state.writes_until_crash == Some(0) {
            state.note("the manager crashes before a write".into());
            state.count("crashes before a write");
            (state.life, state.writes_until_crash) = (state.life + 1, None);
            self.world.crash.notify_one();
        }
        let handed_over = state.just_handed_over.take();
        if state.life != self.life || state.is(Spell::DiskFull) {
            return Err(io::ErrorKind::StorageFull.into());
        }
        state.writes_until_crash = state.writes_until_crash.map(|left| left - 1);
        if let Some(job) = handed_over.and_then(|id| state.jobs.get_mut(&id)) {
            job.is_owed = true;
        }
        Ok(())
    }
}
