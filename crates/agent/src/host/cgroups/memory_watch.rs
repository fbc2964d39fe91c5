//! Points the kernel at the job that is furthest over its share of memory. Left alone, it would kill the largest
//! single process, which may be that of a job within its share.

use std::{
    fs,
    sync::{Arc, Mutex, Weak, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use super::Cgroup;
use crate::kernel::unreclaimable;

/// This `oom_score_adj` outweighs any other process's size.
const FIRST_TO_GO: &str = "1000";
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// About as fast as a core can be given fresh memory.
const BYTES_A_SECOND: f64 = 2e9;
/// A mark is inherited, so a process that forks as it is cleared needs another round.
const CLEARING_ROUNDS: u8 = 4;

pub struct MemoryWatch(Arc<Mutex<Vec<Weak<Cgroup>>>>);

struct Mark {
    job: Weak<Cgroup>,
    rounds_left: u8,
}

impl MemoryWatch {
    /// On a thread of its own, which no job's output holds up.
    pub fn start() -> Self {
        let jobs = Arc::default();
        let watched = Arc::clone(&jobs);
        thread::spawn(move || watch(&watched));
        Self(jobs)
    }

    pub fn add(&self, job: &Arc<Cgroup>) {
        let mut jobs = self.0.lock().expect("never poisoned");
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(job));
    }
}

fn watch(jobs: &Mutex<Vec<Weak<Cgroup>>>) {
    let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
    let (mut marked, mut former, mut last_round) = (Weak::new(), Vec::<Mark>::new(), Instant::now());
    loop {
        let running: Vec<_> = jobs.lock().expect("never poisoned").iter().filter_map(Weak::upgrade).collect();
        let uses: Vec<_> = running.iter().map(|job| (job.sample(), job.share_bytes)).collect();
        // What a job that is dead has left in a tmpfs, no kill can free.
        let living = running.iter().zip(&uses).map(|(job, used)| if job.has_processes() { *used } else { (0, 0) });
        let chosen =
            furthest_over(&Vec::from_iter(living)).map_or_else(Weak::new, |index| Arc::downgrade(&running[index]));
        if !chosen.ptr_eq(&marked) || last_round.elapsed() >= LONGEST_PAUSE {
            if let Some(job) = chosen.upgrade() {
                // systemd undoes this when it reloads.
                job.make_indivisible().ok();
                job.set_scores(FIRST_TO_GO);
            }
            former.retain(|mark| mark.rounds_left > 0 && !mark.job.ptr_eq(&chosen));
            if !chosen.ptr_eq(&marked) {
                former.push(Mark { job: std::mem::replace(&mut marked, chosen), rounds_left: CLEARING_ROUNDS });
            }
            for mark in &mut former {
                mark.job.upgrade().iter().for_each(|job| job.set_scores("0"));
                mark.rounds_left -= 1;
            }
            last_round = Instant::now();
        }
        // The next look comes before the memory that is left could be used up.
        let limit = running.iter().map(|job| job.limit_bytes).min().unwrap_or(u64::MAX);
        let left = limit.saturating_sub(uses.iter().map(|(used, _)| used).sum());
        let shortest = SHORTEST_PAUSE.max(Duration::from_millis(running.len() as u64)).min(LONGEST_PAUSE);
        drop(running);
        thread::sleep(Duration::from_secs_f64(left as f64 / BYTES_A_SECOND / cores).clamp(shortest, LONGEST_PAUSE));
    }
}

/// Of each job's use and share.
fn furthest_over(jobs: &[(u64, u64)]) -> Option<usize> {
    let excesses = jobs.iter().map(|(used, share)| used.saturating_sub(*share)).enumerate();
    excesses.filter(|(_, excess)| *excess > 0).max_by_key(|(_, excess)| *excess).map(|(index, _)| index)
}

impl Cgroup {
    fn sample(&self) -> u64 {
        let used = unreclaimable(&self.read("memory.current"), &self.read("memory.stat"));
        self.peak_bytes.fetch_max(used, Ordering::Relaxed);
        used
    }

    fn set_scores(&self, score: &str) {
        // A process may have ended since it was listed.
        self.processes().for_each(|process| drop(fs::write(format!("/proc/{process}/oom_score_adj"), score)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_over_its_share_is_chosen_and_page_cache_does_not_count() {
        assert_eq!(furthest_over(&[(100, 100), (3, 100)]), None);
        assert_eq!(furthest_over(&[(120, 100), (150, 100), (99, 100)]), Some(1));
        let stat = "anon 50\nfile 900\nshmem 100\ninactive_file 500\nactive_file 300\nslab_reclaimable 40\nslab 50\n";
        assert_eq!(unreclaimable("1000\n", stat), 160);
    }
}
