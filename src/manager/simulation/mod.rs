//! Deterministic simulation: the real manager and store, on a paused clock, against a world in memory.
//!
//! `SIMULATION_SEEDS` sets how many seeds run and `SIMULATION_SEED` the first. One alone shows its log.

mod agent;
mod books;
mod cloud;
mod gitlab;
mod hosts;
mod scenario;
mod verdict;
mod world;

use std::{
    collections::BTreeMap,
    env, fs,
    path::Path,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use gitlab::Status;
use scenario::{ACTION, MANAGER_ID, Setup, Upset};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use world::{Reach, State, World};

use super::{Command, Identity, Services};
use crate::{
    cloud::{CacheSigner, Paced},
    metrics::Metrics,
    store::{Fuse, Store, StoreError},
};

/// Outlasts every fault, and the longest pause that the manager makes after one.
const HORIZON: Duration = Duration::from_secs(3 * 3600);

fn services(world: &World, folder: &Path) -> Services {
    let (life, mut random) = {
        let mut state = world.lock();
        (state.life, state.random.fork())
    };
    let reach = Arc::new(Reach { world: world.clone(), life });
    let (disk, clock, metrics) = (reach.clone(), world.clone(), Metrics::default());
    let fuse = Fuse(Some(Arc::new(move || disk.write())));
    // A process that another test is forking holds the lock for an instant.
    let opened =
        (0..100_000).map(|_| Store::open(folder, fuse.clone())).find(|store| !matches!(store, Err(StoreError::InUse)));
    Services {
        store: opened.expect("the last life has let go of the store").unwrap(),
        cloud: Paced::new(reach.clone(), metrics.clone(), random.fork()),
        signer: CacheSigner::default(),
        gitlab: reach.clone(),
        hosts: reach,
        clock: Box::new(move || {
            let state = clock.lock();
            state.now() + state.clock_error
        }),
        random: Mutex::new(random),
        identity: Identity { system_id: "s_000000000000".into(), manager_id: MANAGER_ID.into() },
        working_directory: "/builds".into(),
        metrics,
        health: Arc::default(),
        disk_is_failing: Default::default(),
        knockers: Arc::default(),
    }
}

/// Plays the service manager: starts the manager again whenever it ends.
async fn keep_running(world: &World, folder: &Path, mut upsets: mpsc::Receiver<Option<Upset>>) {
    loop {
        let (commands, receiver) = mpsc::channel(16);
        let settings = world.lock().setup.settings();
        let mut manager = tokio::spawn(super::run(services(world, folder), settings, receiver));
        loop {
            let upset = tokio::select! {
                biased;
                () = world.crash.notified() => break,
                ended = &mut manager => {
                    // A store that cannot be written at the start ends the manager, and a panic must end the test.
                    let _ = ended.unwrap();
                    break;
                }
                Some(upset) = upsets.recv() => upset,
            };
            let state = &mut *world.lock();
            state.note(format!("upset: {upset:?}"));
            match upset {
                Some(Upset::Kill) => break state.count("kills"),
                Some(Upset::CrashSoon) => state.writes_until_crash = Some(state.random.u32(..12)),
                Some(Upset::Upgrade) => state.agent_build += 1,
                Some(Upset::Rename) if state.setup.token == 0 => state.setup.name += 1,
                Some(Upset::RotateToken) if state.setup.name == 0 => state.setup.token += 1,
                Some(Upset::Reshape) => state.setup.shape += 1,
                Some(Upset::NewImage) => state.setup.image += 1,
                None => (state.setup.idle_count, state.setup.min_builders) = (0, 0),
                Some(_) => {}
            }
            let command = match upset {
                Some(Upset::CrashSoon) => continue,
                Some(Upset::Restart | Upset::Upgrade) => Command::Terminate,
                Some(_) if state.one_in(2) => Command::Terminate,
                _ => Command::Reload(Box::new(state.setup.settings())),
            };
            state.count(if matches!(command, Command::Terminate) { "restarts and upgrades" } else { "reloads" });
            let _ = commands.try_send(command);
        }
        manager.abort();
        let downtime = {
            let mut state = world.lock();
            state.life += 1;
            state.note("the manager is down".into());
            if state.one_in(10) { state.millis(10_000..120_000) } else { state.millis(10..3000) }
        };
        sleep(downtime).await;
    }
}

async fn direct(world: &World, folder: &Path, upsets: mpsc::Sender<Option<Upset>>) {
    let began = Instant::now();
    for (at, upset) in scenario::stage(world) {
        sleep_until(began + at).await;
        upsets.send(Some(upset)).await.unwrap();
    }
    sleep_until(began + ACTION).await;
    await_floor(world, began + HORIZON / 2).await;
    upsets.send(None).await.unwrap();
    let remains = || {
        let state = world.lock();
        let jobs =
            state.jobs.iter().filter(|(_, job)| job.status == Status::Pending || (job.is_executing() && job.is_owed));
        let machines = state.cloud.machines.iter().filter(|(_, machine)| !machine.is_foreign).map(|(name, _)| name);
        let agents = state.hosts.iter().filter(|(_, host)| host.is_local).map(|(name, _)| name);
        let files = fs::read_dir(folder.join("jobs")).unwrap().map(|entry| format!("{:?}", entry.unwrap().file_name()));
        jobs.map(|(id, _)| format!("job {id}")).chain(machines.chain(agents).cloned()).chain(files).collect::<Vec<_>>()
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

/// Whatever has happened, the pool comes to stand on its floor with builders of the latest shape and image.
async fn await_floor(world: &World, deadline: Instant) {
    let stands = |state: &State| {
        let pool = format!("pool-{}", state.setup.name);
        let members: Vec<_> = state.cloud.machines.values().filter(|it| it.pool == pool && !it.is_released).collect();
        members.len() as u32 >= state.setup.min_builders && members.iter().all(|it| it.edition == state.setup.edition())
    };
    while !stands(&world.lock()) && Instant::now() < deadline {
        sleep(Duration::from_secs(10)).await;
    }
    let state = &mut *world.lock();
    state.require(stands(state), || "the pool is below its floor, or has an outdated builder".into());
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
        state.audit(folder.path());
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

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        let trace = simulate(seed).trace;
        assert!(trace.len() > 10);
        assert_eq!(trace, simulate(seed).trace, "seed {seed}");
    }
}
