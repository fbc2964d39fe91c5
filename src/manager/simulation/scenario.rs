//! What a seed stands for: a configuration, neighbours, jobs and faults.

use std::{path::Path, time::Duration};

use chrono::TimeDelta;
use tokio::time::Instant;

use super::{
    gitlab::{Job, Status},
    hosts::Hostility,
    world::{Spell, State, World},
};
use crate::{
    cloud::{Power, VmName},
    config::{self, Settings},
};

pub const MANAGER_ID: &str = "ours";
/// Jobs and faults begin within this time.
pub const ACTION: Duration = Duration::from_secs(150);
const JUMP_HOST: &str = r#", jump_host = "ci@jump.test", jump_host_key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcH""#;
const ZONES: [&str; 2] = ["europe-north1-a", "europe-north1-b"];

#[derive(Clone, Debug)]
pub struct Setup {
    pub concurrent: u32,
    pub limit: u32,
    pub max_builds: u32,
    pub on_demand_limit: u32,
    pub long_polling: bool,
    pub idle_count: u32,
    pub min_builders: u32,
    pub has_jump_host: bool,
    /// Raised for each change of the shape, and of the image behind the family.
    pub shape: u32,
    pub image: u32,
    idle_time: u32,
    max_growth_rate: u32,
    request_concurrency: u32,
    pub name: u32,
    pub token: u32,
}

impl Setup {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        let limit = random.u32(..5);
        Self {
            concurrent: random.u32(1..6),
            limit,
            min_builders: random.u32(..6).saturating_sub(2).min(if limit == 0 { 3 } else { limit }),
            has_jump_host: random.u32(..4) == 0,
            shape: 0,
            image: 0,
            max_builds: random.u32(..3),
            on_demand_limit: random.u32(..2),
            long_polling: random.bool(),
            idle_count: random.u32(..3),
            idle_time: random.u32(..40),
            max_growth_rate: random.u32(..4),
            request_concurrency: random.u32(1..4),
            name: 0,
            token: 0,
        }
    }

    pub fn edition(&self) -> (u32, u32) {
        (self.shape, self.image)
    }

    pub fn settings(&self) -> Settings {
        let Self {
            concurrent,
            limit,
            max_builds,
            on_demand_limit,
            min_builders,
            shape,
            idle_count,
            idle_time,
            max_growth_rate,
            name,
            token,
            ..
        } = self;
        let ([first, second], requests) = (ZONES, self.request_concurrency);
        let jump = if self.has_jump_host { JUMP_HOST } else { "" };
        let text = format!(
            r#"
            concurrent = {concurrent}
            [[runners]]
            name = "pool-{name}"
            url = "http://gitlab.test"
            token = "pool-token-{token}"
            executor = "docker+machine"
            limit = {limit}
            request_concurrency = {requests}
            output_limit = 8
            feature_flags = {{ FF_TIMESTAMPS = false }}
            docker = {{ image = "alpine", privileged = true }}
            spotrunner = {{ on_demand_limit = {on_demand_limit}, min_builders = {min_builders}{jump} }}
            [runners.machine]
            MachineDriver = "google"
            MachineName = "ci-%s"
            MachineOptions = ["google-project=simulated", "google-zone={first}", "google-zone={second}", "google-preemptible", "google-label=shape:{shape}"]
            IdleCount = {idle_count}
            IdleTime = {idle_time}
            MaxBuilds = {max_builds}
            MaxGrowthRate = {max_growth_rate}
            [[runners]]
            name = "local"
            url = "http://gitlab.test"
            token = "local-token"
            executor = "shell"
            output_limit = 8
            feature_flags = {{ FF_TIMESTAMPS = false }}
            "#
        );
        config::parse(&text, Path::new("/nonexistent/config.toml")).unwrap().settings
    }
}

/// What befalls the manager itself.
#[derive(Clone, Copy, Debug)]
pub enum Upset {
    Kill,
    CrashSoon,
    Restart,
    Upgrade,
    Rename,
    RotateToken,
    Reshape,
    NewImage,
}

/// Sets the jobs and the outside faults going, and returns the manager's upsets in order of time.
pub fn stage(world: &World) -> Vec<(Duration, Upset)> {
    let mut state = world.lock();
    add_neighbours(&mut state);
    let moment = |state: &mut State| state.millis(0..ACTION.as_millis() as u64);
    let burst = moment(&mut state) / 2;
    for id in 1..=state.random.u64(3..10) {
        let at = if state.one_in(2) { burst } else { moment(&mut state) };
        world.later(at, move |state, _| enqueue(state, id));
    }
    for _ in 0..state.random.u32(..9) {
        let jobs = state.random.usize(..3);
        world.later(moment(&mut state), move |state, world| lie_in_wait(state, world, jobs));
    }
    use Upset::*;
    let kinds = [
        Kill,
        Kill,
        CrashSoon,
        CrashSoon,
        CrashSoon,
        CrashSoon,
        Restart,
        Upgrade,
        Rename,
        RotateToken,
        Reshape,
        NewImage,
    ];
    let mut upsets: Vec<_> =
        (0..state.random.u32(..9)).map(|_| (moment(&mut state), state.random.choice(kinds).unwrap())).collect();
    upsets.sort_by_key(|(at, _)| *at);
    upsets
}

fn add_neighbours(state: &mut State) {
    let long_ago = Some(state.now() - TimeDelta::minutes(29));
    let neighbours = [
        ("of-another-manager", "theirs", Power::Stopped, true),
        ("of-a-clone", MANAGER_ID, Power::Running, true),
        ("stopped-stray", MANAGER_ID, Power::Stopped, false),
        ("stray-without-agent", MANAGER_ID, Power::Running, false),
    ];
    for (name, manager, power, is_foreign) in neighbours {
        let name = VmName { project: "simulated".into(), zone: ZONES[0].into(), name: name.into() };
        let machine = state.add_machine(name, manager, "elsewhere", true);
        (machine.vm.power, machine.vm.created_at, machine.is_foreign) = (power, long_ago, is_foreign);
    }
}

fn enqueue(state: &mut State, id: u64) {
    let is_short = state.one_in(12);
    let job = Job {
        is_local: state.one_in(6),
        project: state.random.u64(1..3),
        protected: state.one_in(4),
        reruns: state.one_in(2),
        timeout: if is_short { 30 } else { 7200 },
        may_time_out: is_short,
        lines: state.random.u32(..12),
        fails: state.one_in(5),
        uploads: state.one_in(2),
        ..Job::default()
    };
    state.note(format!("job {id} is queued"));
    state.jobs.insert(id, job);
    state.queue_version += 1;
}

/// Most faults matter only while jobs run, so they wait for that.
fn lie_in_wait(state: &mut State, world: &World, jobs: usize) {
    if state.hosts.values().filter(|host| host.healthy_job().is_some()).count() >= jobs {
        strike(state, world);
    } else if state.began.elapsed() < ACTION {
        world.later(Duration::from_secs(3), move |state, world| lie_in_wait(state, world, jobs));
    }
}

fn strike(state: &mut State, world: &World) {
    match state.random.u32(..20) {
        0..=7 => cast_spell(state),
        8..=16 => harm_host(state, world),
        17 => {
            state.clock_error = TimeDelta::seconds(state.random.i64(-1800..1800));
            state.note(format!("the manager's clock is off by {}", state.clock_error));
            state.count("clock jumps");
        }
        _ => {
            let running: Vec<_> =
                state.jobs.iter().filter(|(_, job)| job.status == Status::Running).map(|(id, _)| *id).collect();
            let Some(id) = state.random.choice(running) else { return };
            let status = if state.one_in(2) { Status::Canceling } else { Status::Canceled };
            state.note(format!("job {id} is set to {status:?}"));
            state.jobs.get_mut(&id).unwrap().status = status;
        }
    }
}

fn cast_spell(state: &mut State) {
    use Spell::*;
    let choices: [&[Spell]; 15] = [
        &[GitLabDown],
        &[GitLabFlaky],
        &[CloudDown],
        &[CloudFlaky],
        &[CloudFlaky, StaleLists],
        &[RateLimited],
        &[SoldOut(ZONES[0])],
        &[SoldOut(ZONES[0]), SoldOut(ZONES[1])],
        &[OverQuota],
        &[Forbidden],
        &[DeletesFail],
        &[BootsFail],
        &[BuildersCutOff],
        &[BuildersCutOff, CloudDown, GitLabDown],
        &[DiskFull],
    ];
    let spells = state.random.choice(choices).unwrap();
    let span = if state.one_in(if spells.contains(&BuildersCutOff) { 2 } else { 8 }) {
        state.millis(100_000..700_000)
    } else {
        state.millis(1000..80_000)
    };
    state.note(format!("{spells:?} for {span:?}"));
    state.count("outages, stock-outs and other spells");
    for spell in spells {
        let end = state.spells.entry(*spell).or_insert_with(Instant::now);
        *end = (Instant::now() + span).max(*end);
    }
    // With the cloud in reach, a lone silent builder cannot be told from a hung one, unless its jump host is silent too.
    if spells == [BuildersCutOff] && !state.setup.has_jump_host {
        for host in state.hosts.values_mut().filter(|host| !host.is_local) {
            (host.was_cut_off, host.cut_off_with) = (true, host.run.as_ref().map(|run| run.id.job));
        }
    }
}

fn harm_host(state: &mut State, world: &World) {
    let is_target = |name: &&String| state.hosts[*name].is_on;
    let names: Vec<_> = state.hosts.keys().filter(is_target).cloned().collect();
    let Some(name) = state.random.choice(names) else { return };
    let kind = if state.hosts[&name].is_local { 0 } else { state.random.u32(..14) };
    let (notice, span, deletes) = (state.millis(500..30_000), state.millis(1000..250_000), state.one_in(2));
    use Hostility::*;
    let hostility = state.random.choice([EndlessLog, HugeFrame, Garbage, OtherJob, Flood]);
    mark_harmed(state, &name);
    let host = state.hosts.get_mut(&name).unwrap();
    host.changed.notify_waiters();
    let what = match kind {
        0 => {
            (host.has_agent, host.run) = (false, None);
            "agent crashes"
        }
        1 | 2 => {
            host.cut_off_until = Instant::now() + span;
            "partitions"
        }
        3 => {
            host.is_sick = true;
            "sick builders"
        }
        4 | 5 => {
            host.hostility = hostility;
            "hostile builders"
        }
        6 => {
            (host.has_other_key, host.cut_off_until) = (true, Instant::now() + Duration::from_secs(12));
            "changed host keys"
        }
        7 => {
            state.end_machine(world, &name, Some(notice), false, deletes);
            "VMs ended by someone else"
        }
        _ => {
            state.end_machine(world, &name, (kind < 11).then_some(notice), true, deletes);
            "preemptions"
        }
    };
    state.note(format!("{what}: {name}"));
    state.count(what);
}

fn mark_harmed(state: &mut State, name: &str) {
    let host = state.hosts.get_mut(name).unwrap();
    host.is_harmed = true;
    if let Some(run) = &host.run {
        state.jobs.get_mut(&run.id.job).unwrap().is_harmed = true;
    }
}
