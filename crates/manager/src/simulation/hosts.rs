//! The machines that agents run on, and the way to them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use spotrunner_link::{EarlyPulls, Hosts, Link, LinkError, Stream};
use spotrunner_protocol::{Access, Jump, RunId};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    agent::{self, Run},
    world::{Reach, Spell, State},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hostility {
    EndlessLog,
    HugeFrame,
    Garbage,
    OtherJob,
    Flood,
}

pub struct Host {
    opens_at: Instant,
    /// Which step of its boot fails.
    pub boot_fault: Option<u8>,
    pub is_on: bool,
    pub is_local: bool,
    pub has_agent: bool,
    pub has_other_key: bool,
    /// When sshd's penalties against the manager run out, and which of its lives earned them.
    penalized: (Instant, u64),
    pub cut_off_until: Instant,
    /// Whether by preemption.
    pub going_down: Option<bool>,
    /// A long notice of its preemption has begun.
    pub has_notice: bool,
    pub is_sick: bool,
    /// It cannot clean up after a job.
    pub is_untidy: bool,
    /// It fails every job before the script, and does not know it.
    pub cannot_start_jobs: bool,
    /// A job that it failed has started elsewhere.
    pub blamed_at: Option<Instant>,
    /// Its record was damaged.
    pub is_forgotten: bool,
    pub last_visit: Instant,
    pub hostility: Option<Hostility>,
    /// It has met a fault that entitles the manager to give it up.
    pub is_harmed: bool,
    /// It was there when the manager lost the way to every builder.
    pub was_cut_off: bool,
    /// The jobs that it held then.
    pub cut_off_with: Vec<u64>,
    /// Its agent is of a release that knows of one job at a time.
    pub has_early_agent: bool,
    pub slots: u32,
    pub runs: BTreeMap<RunId, Run>,
    /// These outlast a crash of the agent.
    pub unreleased: Vec<RunId>,
    pub released: Vec<RunId>,
    pub uses: u32,
    pub is_tainted: bool,
    pub changed: Arc<Notify>,
}

impl Host {
    pub fn new(boot: Duration, boot_fault: Option<u8>) -> Self {
        Self {
            opens_at: Instant::now() + boot,
            boot_fault,
            is_on: true,
            is_local: false,
            has_agent: false,
            has_other_key: false,
            penalized: (Instant::now(), 0),
            cut_off_until: Instant::now(),
            going_down: None,
            has_notice: false,
            is_sick: false,
            is_untidy: false,
            cannot_start_jobs: false,
            blamed_at: None,
            is_forgotten: false,
            last_visit: Instant::now(),
            hostility: None,
            is_harmed: false,
            was_cut_off: false,
            cut_off_with: Vec::new(),
            has_early_agent: false,
            slots: 1,
            runs: BTreeMap::new(),
            unreleased: Vec::new(),
            released: Vec::new(),
            uses: 0,
            is_tainted: false,
            changed: Arc::default(),
        }
    }

    pub fn published_key(&self) -> Option<String> {
        (Instant::now() >= self.opens_at && self.boot_fault != Some(1)).then(|| "ssh-ed25519 key".into())
    }

    /// The jobs that would be lost to nothing but the manager's own doing. One whose script has yet to start moves
    /// away from a sick builder.
    pub fn healthy_jobs(&self) -> impl Iterator<Item = u64> {
        let is_healthy = |run: &&Run| !self.is_harmed && run.outcome.is_none() && (run.has_begun || !self.is_sick);
        self.runs.values().filter(is_healthy).map(|run| run.id.job)
    }

    pub fn is_abandoned(&self) -> bool {
        let is_in_script = self.runs.values().any(|run| run.is_in_script);
        self.has_agent && !is_in_script && self.last_visit.elapsed() > Duration::from_secs(30 * 60)
    }

    pub fn begin_shutdown(&mut self, preempted: bool) {
        self.going_down.get_or_insert(preempted);
        self.changed.notify_waiters();
    }

    pub fn power_off(&mut self) {
        (self.is_on, self.runs) = (false, BTreeMap::new());
    }
}

impl State {
    /// OpenSSH's `PerSourcePenalties`. A manager cannot know what it owed before a restart.
    fn penalize(&mut self, name: &str, life: u64, seconds: u64) {
        let (now, host) = (Instant::now(), self.hosts.get_mut(name).unwrap());
        let owed = if host.penalized.1 == life { host.penalized.0 - now } else { Duration::ZERO };
        let owed = owed + Duration::from_secs(seconds);
        host.penalized = (now + owed, life);
        self.require(owed <= Duration::from_secs(15), || format!("sshd on {name} shuts the manager out"));
    }

    pub fn can_reach(&self, name: &str) -> bool {
        self.hosts.get(name).is_some_and(|host| {
            let is_open = Instant::now() >= host.opens_at.max(host.cut_off_until) && host.boot_fault != Some(0);
            host.is_local || (host.is_on && is_open && !self.is(Spell::BuildersCutOff))
        })
    }
}

struct Path {
    reach: Reach,
    name: String,
    is_local: bool,
}

impl Path {
    async fn log_in(&self) -> Result<(), LinkError> {
        sleep(Duration::from_millis(40)).await;
        self.reach.halt_if_dead().await;
        if self.is_local {
            return Ok(());
        }
        if !self.reach.world.lock().can_reach(&self.name) {
            sleep(Duration::from_secs(15)).await;
            return Err(LinkError::Unreachable("timed out".into()));
        }
        let mut state = self.reach.world.lock();
        let (error, penalty) = match &state.hosts[&self.name] {
            host if host.has_other_key => (LinkError::WrongHostKey, 1),
            host if host.boot_fault == Some(2) => (LinkError::LoginRefused, 5),
            _ => return Ok(()),
        };
        state.penalize(&self.name, self.reach.life, penalty);
        Err(error)
    }
}

#[async_trait]
impl Link for Path {
    async fn install(&self, _: &EarlyPulls) -> Result<(), LinkError> {
        self.log_in().await?;
        let local = || Host { is_local: true, ..Host::new(Duration::ZERO, None) };
        self.reach.world.lock().hosts.entry(self.name.clone()).or_insert_with(local).has_agent = true;
        Ok(())
    }

    async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
        self.log_in().await?;
        if !self.reach.world.lock().hosts.get(&self.name).is_some_and(|host| host.has_agent) {
            return Err(LinkError::NoAgent);
        }
        let (near, far) = tokio::io::duplex(4096);
        tokio::spawn(agent::converse(self.reach.clone(), self.name.clone(), far));
        Ok(Box::new(near))
    }

    fn discard(&self) {
        let mut state = self.reach.world.lock();
        if state.life == self.reach.life && self.is_local {
            state.hosts.remove(&self.name);
        }
    }
}

#[async_trait]
impl Hosts for Reach {
    fn public_key(&self) -> String {
        "ssh-ed25519 manager".into()
    }

    fn agent_build(&self) -> String {
        self.world.lock().agent_build.to_string()
    }

    async fn check_way(&self, jump: Option<&Jump>, _: Option<&str>) -> Result<(), String> {
        if jump.is_some() && self.world.lock().is(Spell::BuildersCutOff) {
            sleep(Duration::from_secs(10)).await;
            return Err("the jump host does not answer".into());
        }
        Ok(())
    }

    async fn knock(&self, name: &str, _: &Access) -> Result<(), LinkError> {
        if self.world.lock().can_reach(name) {
            self.world.lock().penalize(name, self.life, 1);
            return Ok(());
        }
        sleep(Duration::from_secs(1)).await;
        Err(LinkError::Unreachable("timed out".into()))
    }

    fn vm(&self, name: &str, _: &Access) -> Arc<dyn Link> {
        Arc::new(Path { reach: self.clone(), name: name.into(), is_local: false })
    }

    fn local(&self, name: &str) -> Arc<dyn Link> {
        Arc::new(Path { reach: self.clone(), name: name.into(), is_local: true })
    }
}
