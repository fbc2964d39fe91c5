//! Measures what a job uses, five times a second.

mod source;
mod summary;
mod tally;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use nix::sys::statvfs::statvfs;
use source::Reading;
pub use source::Source;
use spotrunner_sizing::{Measures, MemoryLimit, Usage};
pub use summary::{Allowance, Amount, Summary};
use tally::Tally;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use crate::{host::Lease, kernel};

const PAUSE: Duration = Duration::from_millis(200);
/// While memory climbs, since a program often ends soon after its peak.
const SHORT_PAUSE: Duration = Duration::from_millis(25);
/// A new peak counts as climbing if it is higher by this part, so a job's short pauses are few in all.
const CLIMB: u64 = 32;
/// The machine's count of kills includes other jobs', so it explains only an exit that follows this soon, or twice that.
const KILL_TO_EXIT: Duration = Duration::from_secs(2);

/// It does nothing until it is started.
#[derive(Clone, Default)]
pub struct Meter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By a container's id or a process's, each with its last reading.
    sources: BTreeMap<String, (Source, Reading)>,
    tally: Tally,
    /// Of the script's container alone, to which `cpus` and `memory` apply.
    script_tally: Tally,
    /// `None` until it is started.
    sampled_at: Option<Instant>,
    is_in_script: bool,
    /// The source that runs the script. The time that it takes to start and to go is not the script's.
    script: String,
    has_seen_work: bool,
    out_of_memory: Option<MemoryLimit>,
    /// The machine's, at two moments. The later one is `kills_read_at`.
    kills: [u64; 2],
    kills_read_at: Option<Instant>,
    disk: Option<Disk>,
    lease: Option<Arc<Lease>>,
    /// Its time, divided among the jobs that were on the builder.
    share_of_builder: Duration,
}

struct Disk {
    path: PathBuf,
    /// Pruning may lower it.
    least_bytes: u64,
    growth_bytes: u64,
}

impl Meter {
    /// `disk` is any folder of the disk that the job writes to. It ends when the last clone is dropped.
    pub fn start(&self, disk: Option<PathBuf>, lease: Option<Arc<Lease>>) {
        let mut state = self.state();
        state.disk = disk.map(|path| Disk { path, least_bytes: u64::MAX, growth_bytes: 0 });
        (state.lease, state.sampled_at, state.kills) = (lease, Some(Instant::now()), [kernel::kills(); 2]);
        let state = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            while let Some(pause) = state.upgrade().map(|state| Self(state).state().sample()) {
                sleep(pause).await;
            }
        });
    }

    /// After each of its starts, which begins its counters anew.
    pub fn watch_container(&self, id: &str) {
        let (meter, id) = (self.clone(), id.to_owned());
        if let Some((_, last)) = self.state().sources.get_mut(&id) {
            return *last = Reading::default();
        }
        spawn_blocking(move || Source::of_container(&id).map(|source| meter.watch(id, source)));
    }

    pub fn watch(&self, name: String, source: Source) {
        let mut state = self.state();
        if state.sampled_at.is_some() {
            state.has_seen_work |= source.read().is_some();
            state.sources.entry(name).or_insert((source, Reading::default()));
        }
    }

    pub fn set_in_script(&self, is_in_script: bool) {
        let mut state = self.state();
        if state.sampled_at.is_some() {
            state.sample();
            state.is_in_script = is_in_script;
        }
    }

    /// As a script is handed to that source.
    pub fn follow(&self, name: &str) {
        let mut state = self.state();
        if state.sampled_at.is_some() {
            state.sample();
            state.script = name.into();
        }
    }

    /// For a container that has exited, and may have gone before a sample saw the kill. Under cgroup v1, Docker
    /// misses a kill for the whole machine's memory.
    pub fn note_exit(&self, id: &str, code: i64, docker_saw_kill: bool, limit_bytes: Option<i64>) -> bool {
        let mut state = self.state();
        let was_killed =
            docker_saw_kill || code == 137 && state.sampled_at.is_some() && kernel::kills() > state.kills[0];
        let others = state.sources.iter().filter(|(other, _)| *other != id).map(|(_, (_, last))| last.memory_bytes);
        let left = kernel::memory_bytes().saturating_sub(others.sum());
        let limit = match limit_bytes.is_some_and(|limit| limit.unsigned_abs() < left / 10 * 9) {
            true => MemoryLimit::Container,
            false => MemoryLimit::Machine,
        };
        state.out_of_memory = state.out_of_memory.or(was_killed.then_some(limit));
        was_killed
    }

    pub fn note_lack_of_machine_memory(&self) {
        self.state().out_of_memory = Some(MemoryLimit::Machine);
    }

    pub fn out_of_memory(&self) -> Option<MemoryLimit> {
        self.state().out_of_memory
    }

    /// With the job's share of its builder's time. `None` if it was never started.
    pub fn read(&self) -> Option<(Usage, Duration)> {
        let mut state = self.state();
        state.sampled_at?;
        state.sample();
        let usage = Usage {
            measures: state.has_seen_work.then(|| state.tally.clone().measures()),
            disk_mib: state.disk.as_ref().filter(|_| state.has_seen_work).map(|disk| (disk.growth_bytes >> 20) as u32),
            out_of_memory: state.out_of_memory,
        };
        Some((usage, state.share_of_builder))
    }

    pub fn script_measures(&self) -> Measures {
        self.state().script_tally.clone().measures()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl State {
    /// Returns the pause until the next.
    fn sample(&mut self) -> Duration {
        let now = Instant::now();
        let time = now - self.sampled_at.replace(now).unwrap_or(now);
        let (mut cpu, mut memory_bytes, mut script_runs) = (Duration::ZERO, 0, false);
        self.sources.retain(|name, (source, last)| {
            let Some(reading) = source.read() else {
                last.memory_bytes = 0;
                // Its number may go to another process.
                return !matches!(source, Source::Process(_));
            };
            (cpu, memory_bytes) = (cpu + reading.cpu.saturating_sub(last.cpu), memory_bytes + reading.memory_bytes);
            if *name == self.script && self.is_in_script {
                self.script_tally.add(time, reading.cpu.saturating_sub(last.cpu), reading.memory_bytes, true);
                script_runs = true;
            }
            self.out_of_memory = self.out_of_memory.or(reading.out_of_memory);
            *last = Reading { cpu: reading.cpu.max(last.cpu), ..reading };
            true
        });
        let is_climbing = memory_bytes > self.tally.peak_bytes + self.tally.peak_bytes / CLIMB;
        self.tally.add(time, cpu, memory_bytes, script_runs);
        self.share_of_builder += time / self.lease.as_ref().map_or(1, |lease| lease.claim.jobs().max(1));
        if self.kills_read_at.is_none_or(|at| now - at >= KILL_TO_EXIT) {
            (self.kills, self.kills_read_at) = ([self.kills[1], kernel::kills()], Some(now));
        }
        self.disk = self.disk.take().and_then(Disk::sampled);
        if is_climbing { SHORT_PAUSE } else { PAUSE }
    }
}

impl Disk {
    fn sampled(self) -> Option<Self> {
        let disk = statvfs(&self.path).ok()?;
        let used = disk.blocks().saturating_sub(disk.blocks_free()) * disk.fragment_size();
        let least_bytes = self.least_bytes.min(used);
        Some(Self { least_bytes, growth_bytes: self.growth_bytes.max(used - least_bytes), ..self })
    }
}
