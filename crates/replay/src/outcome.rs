//! What a replay found.

use std::{collections::BTreeMap, ops::AddAssign};

use serde::Serialize;

use crate::{HOUR, MINUTE, Millis, SECOND};

/// Each divides an hour.
const WIDTHS: [Millis; 6] = [SECOND, 10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR];
const ENOUGH_SLICES: Millis = 400;

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// For each job of the trace: in GitLab's queue, and taken but without a builder.
    pub waits: Vec<Millis>,
    pub timeline: Timeline,
    /// The part of the builders' busy time that went into attempts that were preempted.
    pub lost: Millis,
    pub peak_vms: u32,
    pub vms_created: u64,
    pub preempted_attempts: u64,
    /// Preempted on every attempt.
    pub jobs_given_up: u64,
    pub out_of_memory_attempts: u64,
    /// By machine type, and whether it is Spot.
    pub vm_time: BTreeMap<(String, bool), Millis>,
    /// The jobs' time in GitLab's queue, by what kept them there.
    pub queued_behind: BTreeMap<Bound, Millis>,
}

/// A setting that leaves jobs in GitLab's queue. The number is a pool's place in the setup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bound {
    Concurrent,
    Jobs(usize),
    Vms(usize),
    GrowthRate(usize),
    CheckInterval(usize),
    /// docker+machine asks for a job only when a machine is idle.
    IdleCount(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    pub start: Millis,
    pub width: Millis,
    pub slices: Vec<Slice>,
}

/// Counts of builders and jobs; in a timeline, each is multiplied by the time for which it held.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slice {
    pub busy: i64,
    pub idle: i64,
    pub booting: i64,
    pub waiting: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Figures {
    pub jobs: usize,
    pub wait_mean_seconds: f64,
    pub wait_median_seconds: f64,
    pub wait_p95_seconds: f64,
    pub wait_max_seconds: f64,
    pub busy_vm_hours: f64,
    /// Booting and idle together.
    pub spare_vm_hours: f64,
    pub booting_vm_hours: f64,
    pub idle_vm_hours: f64,
    pub lost_vm_hours: f64,
    pub total_vm_hours: f64,
    pub peak_vms: u32,
    pub vms_created: u64,
    pub preempted_attempts: u64,
    pub jobs_given_up: u64,
    pub out_of_memory_attempts: u64,
}

impl Outcome {
    pub fn figures(&self) -> Figures {
        let mut total = Slice::default();
        self.timeline.slices.iter().for_each(|slice| total += *slice);
        let hours = |time: Millis| (time as f64 / HOUR as f64 * 1e6).round() / 1e6;
        let [wait_median_seconds, wait_p95_seconds, wait_max_seconds] = self.wait_percentiles([50, 95, 100]);
        let mean = self.waits.iter().sum::<Millis>() as f64 / self.waits.len() as f64;
        Figures {
            jobs: self.waits.len(),
            wait_mean_seconds: mean.round() / SECOND as f64,
            wait_median_seconds,
            wait_p95_seconds,
            wait_max_seconds,
            busy_vm_hours: hours(total.busy - self.lost),
            spare_vm_hours: hours(total.spare()),
            booting_vm_hours: hours(total.booting),
            idle_vm_hours: hours(total.idle),
            lost_vm_hours: hours(self.lost),
            total_vm_hours: hours(total.vms()),
            peak_vms: self.peak_vms,
            vms_created: self.vms_created,
            preempted_attempts: self.preempted_attempts,
            jobs_given_up: self.jobs_given_up,
            out_of_memory_attempts: self.out_of_memory_attempts,
        }
    }

    /// `None` unless every VM has a price for an hour.
    pub fn cost(&self, price: impl Fn(&str, bool) -> Option<f64>) -> Option<f64> {
        let costs =
            self.vm_time.iter().map(|((name, spot), time)| Some(price(name, *spot)? * *time as f64 / HOUR as f64));
        costs.sum()
    }

    /// For each percentage, the shortest wait, in seconds, that so many of the jobs do not exceed.
    pub fn wait_percentiles<const N: usize>(&self, percentages: [usize; N]) -> [f64; N] {
        let mut waits = self.waits.clone();
        waits.sort_unstable();
        percentages.map(|percent| waits[(waits.len() * percent).div_ceil(100).max(1) - 1] as f64 / SECOND as f64)
    }
}

impl Timeline {
    pub(crate) fn new(first: Millis, span: Millis) -> Self {
        let width = WIDTHS.into_iter().rfind(|width| span / width >= ENOUGH_SLICES).unwrap_or(SECOND);
        Self { start: first - first.rem_euclid(width), width, slices: Vec::new() }
    }

    pub(crate) fn record(&mut self, mut from: Millis, until: Millis, counts: Slice) {
        while from < until {
            let index = (from - self.start) / self.width;
            let time = until.min(self.start + (index + 1) * self.width) - from;
            if index as usize >= self.slices.len() {
                self.slices.resize(index as usize + 1, Slice::default());
            }
            let Slice { busy, idle, booting, waiting } = counts;
            self.slices[index as usize] +=
                Slice { busy: busy * time, idle: idle * time, booting: booting * time, waiting: waiting * time };
            from += time;
            self.coarsen();
        }
    }

    /// A backlog can take far longer to clear than the trace lasts.
    fn coarsen(&mut self) {
        if self.width == HOUR || (self.slices.len() as Millis) < 1000 * ENOUGH_SLICES {
            return;
        }
        let start = self.start - self.start.rem_euclid(HOUR);
        let mut hours = Vec::new();
        for (index, slice) in self.slices.iter().enumerate() {
            let hour = ((self.start + index as Millis * self.width - start) / HOUR) as usize;
            hours.resize(hour + 1, Slice::default());
            hours[hour] += *slice;
        }
        *self = Self { start, width: HOUR, slices: hours };
    }
}

impl Slice {
    pub fn spare(&self) -> i64 {
        self.idle + self.booting
    }

    pub fn vms(&self) -> i64 {
        self.busy + self.spare()
    }
}

impl AddAssign for Slice {
    fn add_assign(&mut self, other: Self) {
        self.busy += other.busy;
        self.idle += other.idle;
        self.booting += other.booting;
        self.waiting += other.waiting;
    }
}
