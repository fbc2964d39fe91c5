//! `auto`: the cheapest size that a job's own past runs say will do.

use std::{fmt, time::Duration};

use crate::{Machine, Measures, Run, RunEnd, Sizes};

pub const RUNS_NEEDED: usize = 5;
/// How many passed runs are looked back on.
pub const RUNS_KEPT: usize = 50;
const MEMORY_MARGIN: f64 = 1.3;
const MOST_SLOWDOWN: f64 = 1.1;

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub size: usize,
    pub reason: Reason,
    /// The longest that it has taken, or would on this size.
    pub expected: Option<Duration>,
    /// `default` may stand in for it.
    pub fits_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    UnknownDefault,
    Learning {
        measured: usize,
        protected: bool,
    },
    Unmeasured,
    /// Its last run was on a smaller size, and ended so.
    Setback(RunEnd),
    KeepsFailing,
    NothingCheaper {
        runs: usize,
        memory_mib: u32,
    },
    Fits {
        runs: usize,
        memory_mib: u32,
        slowdown: f64,
    },
    Raised {
        is_largest: bool,
    },
    /// It has grown on a cheaper size that has more memory than `default`.
    AboveDefault {
        memory_mib: u32,
    },
}

/// `runs` are the newest first. A protected ref's job shrinks by protected runs alone, and others only hold it back.
pub fn choose(sizes: &Sizes, slots: u32, runs: &[Run], protected: bool) -> Choice {
    let own = recent(runs.iter().filter(|run| run.protected || !protected));
    let others = recent(runs.iter().filter(|run| !run.protected && protected));
    let default = sizes.all()[0].machine.map(|machine| machine.share(slots));
    let rule = default.map(|default| Rule { sizes, slots, default, own: &own, others: &others });
    let (size, reason) = rule.as_ref().map_or((0, Reason::UnknownDefault), |rule| rule.apply(protected));
    let fits_default = !matches!(reason, Reason::Raised { .. }) && rule.is_none_or(|rule| rule.excess().is_none());
    let cores = sizes.all()[size].machine.map_or(f64::INFINITY, |machine| machine.cores);
    let longest = passed(&own).map(|measures| measures.course.seconds_on(cores)).reduce(f64::max);
    let expected = longest.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Choice { size, reason, expected, fits_default }
}

/// Only passed runs age the others, so no run of failures makes it forget.
fn recent<'a>(runs: impl Iterator<Item = &'a Run>) -> Vec<&'a Run> {
    let mut passes = 0;
    let is_recent = |run: &&Run| {
        let is_recent = passes < RUNS_KEPT;
        passes += usize::from(run.end == RunEnd::Passed);
        is_recent
    };
    runs.take_while(is_recent).collect()
}

fn passed<'a>(runs: &[&'a Run]) -> impl Iterator<Item = &'a Measures> {
    runs.iter().filter(|run| run.end == RunEnd::Passed).flat_map(|run| &run.measures)
}

fn with_margin(memory_mib: u32) -> u32 {
    (f64::from(memory_mib) * MEMORY_MARGIN).ceil() as u32
}

struct Rule<'a> {
    sizes: &'a Sizes,
    slots: u32,
    /// A job's share of it, as is each machine below.
    default: Machine,
    own: &'a [&'a Run],
    others: &'a [&'a Run],
}

impl Rule<'_> {
    fn apply(&self, protected: bool) -> (usize, Reason) {
        self.raised().unwrap_or_else(|| match self.shrunk(protected) {
            (0, reason) => self.kept_above_default().unwrap_or((0, reason)),
            shrunk => shrunk,
        })
    }

    fn shrunk(&self, protected: bool) -> (usize, Reason) {
        if let Some(end) = [self.own, self.others].into_iter().find_map(|runs| self.setback(runs)) {
            return (0, Reason::Setback(end));
        }
        let mut latest = self.own.iter().filter(|run| run.end == RunEnd::Passed).take(RUNS_NEEDED);
        let runs = passed(self.own).count();
        if latest.any(|run| run.measures.is_none()) {
            return (0, Reason::Unmeasured);
        } else if runs < RUNS_NEEDED {
            return (0, Reason::Learning { measured: runs, protected });
        }
        let memory_mib = self.measures().map(|measures| measures.memory_mib).max().unwrap_or(0);
        let needed = self.all().map(|run| self.memory_needed(run)).max().unwrap_or(0);
        let will_do = |size: usize, machine: Machine| {
            self.price(size) < self.price(0)
                && machine.memory_mib >= needed
                && self.slowdown(machine) <= MOST_SLOWDOWN
                && !self.may_lack_cores(machine)
        };
        match self.cheapest(|size, machine| will_do(size, machine) && !self.keeps_failing_on(size)) {
            Some((size, machine)) => (size, Reason::Fits { runs, memory_mib, slowdown: self.slowdown(machine) }),
            None if self.cheapest(will_do).is_some() => (0, Reason::KeepsFailing),
            None => (0, Reason::NothingCheaper { runs, memory_mib }),
        }
    }

    /// A job that ran out of memory on `default` stays above it for as long as it needs to.
    fn raised(&self) -> Option<(usize, Reason)> {
        let has_outgrown_default = |run: &&Run| match run.end {
            RunEnd::OutOfMemory => run.given().is_some_and(|given| given.memory_mib >= self.default.memory_mib),
            _ => run.was_raised && self.memory_needed(run) > self.default.memory_mib,
        };
        let outgrown = self.own.iter().copied().filter(has_outgrown_default);
        // Even if a job's share of `default` has grown since, its log has promised it a larger size.
        let whole = |run: &Run| Machine::of(&run.machine_type).map(|it| it.share(self.slots).memory_mib);
        let latest = self.own.iter().take_while(|run| run.end != RunEnd::Passed);
        let mut killed = latest.filter(|run| run.end == RunEnd::OutOfMemory);
        let promised =
            killed.any(|run| whole(run) >= Some(self.default.memory_mib)).then_some(self.default.memory_mib + 1);
        let needed = outgrown.map(|run| self.memory_needed(run)).chain(promised).max()?;
        let most = self.machines().map(|(_, machine)| machine.memory_mib).max()?;
        let has_memory = |machine: Machine| machine.memory_mib >= needed.min(most);
        let slowdown = |machine| Rule { others: &[], ..*self }.slowdown(machine);
        let least = self.machines().filter(|(_, machine)| has_memory(*machine)).map(|(_, machine)| slowdown(machine));
        let bearable = least.reduce(f64::min)?.max(MOST_SLOWDOWN);
        let (size, _) = self.cheapest(|_, machine| has_memory(machine) && slowdown(machine) <= bearable)?;
        Some((if most > self.default.memory_mib { size } else { 0 }, Reason::Raised { is_largest: needed > most }))
    }

    /// Its peak, if `default` cannot hold that.
    fn excess(&self) -> Option<u32> {
        passed(self.own).map(|measures| measures.memory_mib).max().filter(|peak| *peak > self.default.memory_mib)
    }

    /// To go back to `default` must not take away memory that the job uses.
    fn kept_above_default(&self) -> Option<(usize, Reason)> {
        let memory_mib = self.excess()?;
        let (size, _) = self.cheapest(|size, machine| {
            self.price(size) < self.price(0)
                && machine.memory_mib >= memory_mib
                && self.runs_on(size).any(|run| run.end == RunEnd::Passed)
        })?;
        Some((size, Reason::AboveDefault { memory_mib }))
    }

    /// Until it has passed on `default` or above. A parallel job that was still on the smaller size does not count.
    fn setback(&self, runs: &[&Run]) -> Option<RunEnd> {
        let mut since_it_passed = runs.iter().take_while(|run| run.end != RunEnd::Passed || self.was_smaller(run));
        since_it_passed.find(|run| self.was_short(run)).map(|run| run.end)
    }

    fn was_smaller(&self, run: &Run) -> bool {
        run.given().is_some_and(|given| given.memory_mib < self.default.memory_mib)
    }

    fn was_short(&self, run: &Run) -> bool {
        run.end == RunEnd::OutOfMemory || run.end == RunEnd::Stalled && self.was_smaller(run)
    }

    fn memory_needed(&self, run: &Run) -> u32 {
        let too_little = run.given().filter(|_| self.was_short(run)).map(|given| given.memory_mib);
        with_margin(run.measures.as_ref().map(|measures| measures.memory_mib).max(too_little).unwrap_or(0))
    }

    /// Of the run that would suffer most, since parallel jobs wait for their slowest.
    fn slowdown(&self, machine: Machine) -> f64 {
        let finished = passed(self.own).chain(passed(self.others));
        finished.map(|measures| measures.course.slowdown(machine.cores, self.default.cores)).fold(1.0, f64::max)
    }

    /// A run that used all its cores does not show how many it wanted, so now and then it gets more.
    fn may_lack_cores(&self, machine: Machine) -> bool {
        let cores = |run: &Run| run.given().map_or(0.0, |given| given.cores);
        let mut measured = self.own.iter().filter(|run| run.end == RunEnd::Passed).filter(|run| run.measures.is_some());
        let is_cramped = |run: &&Run| run.measures.as_ref().is_some_and(|it| it.course.saturates(cores(run)));
        machine.cores < self.default.cores
            && measured.clone().all(|run| cores(run) <= machine.cores)
            && measured.find(|run| cores(run) == machine.cores).is_some_and(is_cramped)
    }

    /// Some programs size themselves by the machine, and then fail without the kernel's help.
    /// The first failures in a row are more often a commit's, so the size is soon tried once more.
    fn keeps_failing_on(&self, size: usize) -> bool {
        let since = self.own.iter().take_while(|run| !(self.is_on(size, run) && run.end == RunEnd::Passed));
        let (mut passes, mut passes_after_failures) = (0, Vec::new());
        for run in since {
            passes += usize::from(run.end == RunEnd::Passed);
            passes_after_failures.extend(self.is_on(size, run).then_some(passes));
        }
        match passes_after_failures[..] {
            [latest, .., first] => latest < RUNS_NEEDED || latest != first,
            _ => false,
        }
    }

    fn is_on(&self, size: usize, run: &Run) -> bool {
        self.sizes.all()[size].machine_types.contains(&run.machine_type)
    }

    fn runs_on(&self, size: usize) -> impl Iterator<Item = &Run> {
        self.own.iter().copied().filter(move |run| self.is_on(size, run))
    }

    fn all(&self) -> impl Iterator<Item = &Run> {
        self.own.iter().chain(self.others).copied()
    }

    fn measures(&self) -> impl Iterator<Item = &Measures> {
        self.all().flat_map(|run| &run.measures)
    }

    fn machines(&self) -> impl Iterator<Item = (usize, Machine)> {
        self.sizes.choices().map(|(size, machine)| (size, machine.share(self.slots)))
    }

    fn price(&self, size: usize) -> f64 {
        self.sizes.all()[size].price.unwrap_or(f64::INFINITY)
    }

    fn cheapest(&self, will_do: impl Fn(usize, Machine) -> bool) -> Option<(usize, Machine)> {
        let able = self.machines().filter(|(size, machine)| will_do(*size, *machine));
        able.min_by(|(one, _), (other, _)| self.price(*one).total_cmp(&self.price(*other)))
    }
}

impl Reason {
    /// Whether the job's use is known to suit the size, as opposed to `default` standing in.
    pub fn is_by_use(self) -> bool {
        matches!(self, Self::Fits { .. } | Self::Raised { .. } | Self::AboveDefault { .. })
    }
}

/// Follows "since".
impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UnknownDefault => {
                write!(formatter, "the vCPUs and memory of the pool's own machine type are not known")
            }
            Self::Learning { measured, protected } => {
                let refs = if protected { " on protected refs" } else { "" };
                write!(formatter, "the job has {measured} of the {RUNS_NEEDED} measured runs{refs} that `auto` needs")
            }
            Self::Unmeasured => write!(formatter, "some of the job's work could not be measured"),
            Self::Setback(RunEnd::Stalled) => write!(formatter, "the job's builder broke down on a smaller size"),
            Self::Setback(_) => write!(formatter, "the job has just run out of memory"),
            Self::KeepsFailing => {
                write!(formatter, "the job has failed twice in a row on the cheaper sizes that suit it")
            }
            Self::Fits { runs, memory_mib, slowdown: ..1.005 } => {
                write!(
                    formatter,
                    "the job's last {runs} runs used at most {memory_mib} MiB, and would be as fast on it"
                )
            }
            Self::NothingCheaper { runs, memory_mib } => {
                write!(
                    formatter,
                    "no cheaper size will do for the job's last {runs} runs, which used up to {memory_mib} MiB"
                )
            }
            Self::Fits { runs, memory_mib, slowdown } => write!(
                formatter,
                "the job's last {runs} runs used at most {memory_mib} MiB, and would take at most {:.0}% longer on it",
                (slowdown - 1.0) * 100.0
            ),
            Self::AboveDefault { memory_mib } => {
                write!(formatter, "the job has used {memory_mib} MiB, which `default` does not have")
            }
            Self::Raised { is_largest: false } => write!(formatter, "the job has run out of memory on `default`"),
            Self::Raised { is_largest: true } => {
                write!(formatter, "the job has run out of memory, and no size has more")
            }
        }
    }
}
