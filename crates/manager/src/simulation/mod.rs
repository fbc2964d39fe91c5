//! Deterministic simulation: the real manager and store, on a paused clock, against a world in memory.
//!
//! `SIMULATION_SEEDS` sets how many seeds run and `SIMULATION_SEED` the first. One alone shows its log.

mod agent;
mod books;
mod cloud;
mod damage;
mod gitlab;
mod hosts;
mod scenario;
mod service;
mod setup;
mod shared_token;
mod sizes;
mod verdict;
mod world;

use std::{collections::BTreeMap, env, fs, path::Path, sync::Mutex, thread, time::Duration};

use gitlab::Status;
use scenario::{ACTION, Upset};
use service::keep_running;
use setup::{RUNNERS, Setup};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use world::{State, World};

/// Outlasts every fault, and the longest pause that the manager makes after one.
const HORIZON: Duration = Duration::from_secs(3 * 3600);

async fn direct(world: &World, folder: &Path, upsets: mpsc::Sender<Option<Upset>>) {
    let began = Instant::now();
    for (at, upset) in scenario::stage(world) {
        sleep_until(began + at).await;
        upsets.send(Some(upset)).await.unwrap();
    }
    sleep_until(began + ACTION).await;
    upsets.send(Some(Upset::RestoreRunners)).await.unwrap();
    await_floor(world, began + HORIZON / 2).await;
    upsets.send(None).await.unwrap();
    let remains = || {
        let state = world.lock();
        let jobs = state.jobs.iter().filter(|(_, job)| job.status == Status::Pending || job.is_due());
        let machines = state.cloud.machines.iter().filter(|(_, machine)| !machine.is_foreign).map(|(name, _)| name);
        let agents = state.hosts.iter().filter(|(_, host)| host.is_local).map(|(name, _)| name);
        let files = fs::read_dir(folder.join("jobs")).unwrap().map(|entry| format!("{:?}", entry.unwrap().file_name()));
        // What a crash has cut short is finished by the next start.
        let downtime = state.life_began.is_none().then(|| "a manager that is down".into());
        let jobs = jobs.map(|(id, _)| format!("job {id}"));
        jobs.chain(machines.chain(agents).cloned()).chain(files).chain(downtime).collect::<Vec<_>>()
    };
    // Calls may be a minute late, so quiet must last.
    let mut quiet_since = Instant::now();
    while began.elapsed() < HORIZON && quiet_since.elapsed() < Duration::from_secs(60) {
        sleep(Duration::from_secs(10)).await;
        if !remains().is_empty() {
            quiet_since = Instant::now();
        }
    }
    let left = remains();
    world.lock().require(left.is_empty(), || format!("left over: {left:?}"));
}

/// Whatever has happened, each pool comes to stand on its floor with sound builders of the latest shape and image.
async fn await_floor(world: &World, deadline: Instant) {
    let stands = |state: &State| {
        (0..RUNNERS).all(|runner| {
            let members: Vec<_> = state.cloud.members(runner).collect();
            let is_blamed = |name| state.hosts.get(name).is_some_and(|host| host.blamed_at.is_some());
            members.len() as u32 >= state.setup.min_builders * state.setup.pools_of(runner)
                && members.iter().all(|it| it.edition == state.setup.edition() && !is_blamed(&it.vm.name.name))
        })
    };
    while !stands(&world.lock()) && Instant::now() < deadline {
        sleep(Duration::from_secs(10)).await;
    }
    let state = &mut *world.lock();
    state.require(stands(state), || "a pool is below its floor, or has an outdated or faulty builder".into());
}

struct Report {
    trace: Vec<String>,
    violations: Vec<String>,
    tally: BTreeMap<&'static str, u64>,
}

fn simulate(seed: u64) -> Report {
    // In memory, so that the store's syncs cost nothing.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let mut random = fastrand::Rng::with_seed(seed);
        let world = World::new(State::new(Setup::choose(&mut random), random));
        tracing::info!("{:?}", world.lock().setup);
        let (sender, upsets) = mpsc::channel(16);
        tokio::select! {
            biased;
            () = keep_running(&world, folder.path(), upsets) => {}
            () = direct(&world, folder.path(), sender) => {}
        }
        let state = &mut *world.lock();
        state.judge();
        if !state.is_damaged {
            state.audit(folder.path());
        }
        use std::mem::take;
        Report { trace: take(&mut state.trace), violations: take(&mut state.violations), tally: take(&mut state.tally) }
    })
}

fn number_in(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{variable} must be a whole number")))
}

#[test]
fn no_job_is_lost_and_no_vm_leaks() {
    let first = number_in("SIMULATION_SEED");
    let count = number_in("SIMULATION_SEEDS").unwrap_or(if first.is_some() { 1 } else { 300 });
    if count == 1 {
        tracing_subscriber::fmt().without_time().with_target(false).with_test_writer().init();
    }
    let seeds = first.unwrap_or(0)..first.unwrap_or(0) + count;
    let (queue, failures, tally) =
        (Mutex::new(seeds.clone()), Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::new()));
    let work = || {
        while let Some(seed) = { queue.lock().unwrap().next() }.filter(|_| failures.lock().unwrap().len() < 10) {
            let report = std::panic::catch_unwind(|| simulate(seed));
            let report = report.unwrap_or(Report {
                trace: Vec::new(),
                violations: vec!["panic".into()],
                tally: BTreeMap::new(),
            });
            report.tally.into_iter().for_each(|(what, count)| *tally.lock().unwrap().entry(what).or_insert(0) += count);
            failures.lock().unwrap().extend(report.violations.into_iter().next().map(|first| (seed, first)));
        }
    };
    thread::scope(|scope| (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work))));
    let (failures, tally) = (failures.into_inner().unwrap(), tally.into_inner().unwrap());
    println!("seeds {seeds:?}: {tally:#?}");
    let lines: Vec<_> =
        failures.iter().map(|(seed, violation)| format!("SIMULATION_SEED={seed}: {violation}")).collect();
    assert!(lines.is_empty(), "{}", lines.join("\n"));
}

/// A job's runner is out of the config at a restart, or its slots change, before it gets its size.
#[test]
fn rare_seeds_hold() {
    for seed in [2722, 3404, 41_438, 98_643] {
        assert_eq!(simulate(seed).violations, [""; 0], "seed {seed}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        let trace = simulate(seed).trace;
        assert!(trace.len() > 10);
        assert_eq!(trace, simulate(seed).trace, "seed {seed}");
    }
}
