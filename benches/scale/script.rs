//! What a job prints. The log follows from the job's number and the clock, so no builder has to keep it.

use std::{
    io::Write,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub const LINE_BYTES: u64 = 100;
const LINE_INTERVAL: Duration = Duration::from_millis(100);
/// GitLab's fake holds every log in memory.
pub const LONGEST_FLOOD_BYTES: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Script {
    job: u64,
    began: OnceLock<Instant>,
    is_flooding: AtomicBool,
    flood_lines: AtomicU64,
    is_ending: AtomicBool,
    all_lines: OnceLock<u64>,
}

impl Script {
    pub fn of(job: u64) -> Self {
        Self { job, ..Self::default() }
    }

    pub fn begin(&self) {
        self.began.get_or_init(Instant::now);
    }

    pub fn has_begun(&self) -> bool {
        self.began.get().is_some()
    }

    pub fn end(&self) {
        self.is_ending.store(true, Relaxed);
    }

    /// `None` while it runs.
    pub fn all_lines(&self) -> Option<u64> {
        self.all_lines.get().copied()
    }

    /// How many it has printed. A script that was told to end does so here, so that its reader never runs past it.
    pub fn lines(&self) -> u64 {
        let paced = |began: &Instant| began.elapsed().div_duration_f64(LINE_INTERVAL) as u64 + 1;
        let lines = self.began.get().map_or(0, paced) + self.flood_lines.load(Relaxed);
        if self.is_ending.load(Relaxed) { *self.all_lines.get_or_init(|| lines) } else { lines }
    }

    pub fn set_flooding(&self, is_flooding: bool) {
        self.is_flooding.store(is_flooding, Relaxed);
    }

    /// A flooding script is always this many lines ahead of its reader. Says whether it is flooding.
    pub fn flood(&self, lines: u64) -> bool {
        let is_flooding = self.is_flooding.load(Relaxed) && self.flood_bytes() < LONGEST_FLOOD_BYTES;
        self.flood_lines.fetch_add(if is_flooding { lines } else { 0 }, Relaxed);
        is_flooding
    }

    pub fn flood_bytes(&self) -> u64 {
        self.flood_lines.load(Relaxed) * LINE_BYTES
    }

    pub fn text(&self, lines: Range<u64>) -> Vec<u8> {
        let mut text = Vec::with_capacity(((lines.end - lines.start) * LINE_BYTES) as usize);
        for line in lines {
            let end = text.len() + LINE_BYTES as usize - 1;
            write!(text, "job {} line {line} ", self.job).expect("a vector takes all");
            text.extend_from_slice(&[b'.'; LINE_BYTES as usize][..end - text.len()]);
            text.push(b'\n');
        }
        text
    }

    /// How long ago the first line that `trace` lacks was printed. Not for a script that has flooded.
    pub fn lag(&self, trace: &[u8]) -> Option<Duration> {
        let arrived = self.part_of(trace).len() as u64 / LINE_BYTES;
        let has_all = self.all_lines().is_some_and(|all| arrived >= all);
        self.began.get().filter(|_| !has_all).map(|began| (*began + LINE_INTERVAL * arrived as u32).elapsed())
    }

    /// Whether `trace` ends with all that the script printed, byte for byte and once.
    pub fn is_whole_in(&self, trace: &[u8]) -> bool {
        self.all_lines().is_some_and(|all| all > 0 && self.part_of(trace) == self.text(0..all))
    }

    /// What follows the manager's own lines.
    fn part_of<'a>(&self, trace: &'a [u8]) -> &'a [u8] {
        let start = format!("\njob {} line ", self.job);
        trace.windows(start.len()).position(|window| window == start.as_bytes()).map_or(&[], |at| &trace[at + 1..])
    }
}
