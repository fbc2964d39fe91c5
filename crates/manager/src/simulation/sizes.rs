//! The sizes of a seed's pools, and what its jobs ask for and need.

use spotrunner_job::{Failure, Outcome};
use spotrunner_protocol::RunId;
use spotrunner_sizing::{Measures, MemoryLimit, Usage};

use super::world::State;

pub const SIZES: &str = r#"sizes = { small = ["e2-small"], large = ["n2-standard-8", "n2d-standard-8"] }"#;
/// In ascending order.
const NAMES: [&str; 3] = ["small", "default", "large"];

fn rank(size: &str) -> usize {
    NAMES.iter().position(|name| *name == size).expect("one of the seed's sizes")
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Appetite {
    /// `SPOTRUNNER_SIZE`.
    pub asks: &'static str,
    /// It runs out of memory on the sizes below this rank.
    pub needs: usize,
}

impl Appetite {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        let asks = ["small", "default", "large", "auto", "giant"].get(random.usize(..16)).copied().unwrap_or_default();
        Self { asks, needs: random.usize(..12).saturating_sub(8) }
    }

    /// On a pool with or without sizes.
    pub fn is_refused(self, has_sizes: bool) -> bool {
        self.asks == "giant" || !has_sizes && ["small", "large"].contains(&self.asks)
    }
}

impl State {
    /// `None` on the manager's host, or for a VM that has just gone.
    fn size_of(&self, host: &str) -> Option<usize> {
        self.cloud.machines.get(host).map(|machine| rank(&machine.size))
    }

    pub fn check_size(&mut self, host: &str, id: RunId) {
        let (job, Some(size)) = (&self.jobs[&id.job], self.size_of(host)) else { return };
        let wish = Some(job.appetite.asks).filter(|asks| !asks.is_empty()).or(self.setup.size).unwrap_or("default");
        // Damage may cost the variable, or what was learnt.
        let least = match wish {
            _ if self.is_damaged || self.setup.size.is_none() => 0,
            "auto" => job.outgrew.map_or(0, |size| size + 1),
            name => rank(name),
        };
        let is_refused = job.appetite.is_refused(self.setup.size.is_some()) && !self.is_damaged;
        self.require(size >= least && !is_refused, || {
            format!("{id:?} asks for {wish}, and got the {} {host}", NAMES[size])
        });
        match (wish, NAMES[size]) {
            ("auto", "small") => self.count("attempts that auto put on a smaller size"),
            ("auto", "large") => self.count("attempts that auto put on a larger size"),
            (wish, size) if wish != "auto" && wish != size => self.count("attempts on a larger builder that was idle"),
            _ => {}
        }
    }

    /// At the script's end: what it used, and its failure if that was too much.
    pub fn measure(&mut self, host: &str, id: RunId) -> (Usage, Option<Outcome>) {
        let size = self.size_of(host).filter(|_| self.setup.size.is_some());
        let is_killed = size.is_some_and(|size| size < self.jobs[&id.job].appetite.needs);
        if is_killed {
            self.count("attempts that ran out of memory");
            self.jobs.entry(id.job).and_modify(|job| job.was_killed = true);
        }
        let out_of_memory = is_killed.then_some(MemoryLimit::Machine);
        let usage = Usage { measures: Some(Measures::steady(9000, 5, 10)), disk_mib: Some(1), out_of_memory };
        (usage, is_killed.then_some(Outcome::Failed { reason: Failure::Script, exit_code: Some(137) }))
    }

    /// The manager has heard of the kill if it has written about it.
    pub fn note_outgrown(&mut self, id: u64) {
        let job = self.jobs.get_mut(&id).unwrap();
        let log = String::from_utf8_lossy(&job.log);
        job.outgrew = NAMES.iter().rposition(|name| log.contains(&format!("ran out of memory on the size {name}")));
    }
}
