//! Plays GitLab, the cloud and the manager's loop around a planner, jumping from one event to the next.

use std::{cmp::Reverse, collections::BinaryHeap};

use chrono::{DateTime, Utc};
use spotrunner_pool::{Placement, ProjectId, Shortfall, State, Step, WaitingJob};

use crate::{
    Bound, Conditions, DAY, HOUR, Millis, Outcome, Rules, Setup, Slice, TracedJob, date_of,
    outcome::Timeline,
    queue::Queue,
    replayed_pool::{Attempt, ReplayedPool, Vm},
    trace,
    trace::LONGEST_SPAN,
};

/// A manager is running before the first job comes, so its spares get this many boot times, at no cost.
const WARM_UP_BOOTS: Millis = 10;
/// After the last job, surplus builders are paid for until they expire, or for this long.
const LONGEST_TAIL: Millis = DAY;
/// As with GitLab's highest `retry`.
const MOST_ATTEMPTS: u8 = 3;
pub(crate) const MOST_SPARES: u32 = 10_000;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReplayError {
    #[error("jobs are still queued two years after the last one came; raise `concurrent` or `limit`")]
    Overrun,
    #[error("the pool {0} keeps more than the limit of {MOST_SPARES} spare builders; lower IdleCount, or set `limit`")]
    TooManySpares(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    Booted,
    JobEnded,
    Preempted,
}

/// When, to which VM, what, and in which pool.
type Event = Reverse<(Millis, u64, Happening, u32)>;

struct Engine<'a> {
    jobs: &'a [TracedJob],
    setup: &'a Setup,
    conditions: Conditions,
    /// The standard twins of each pool's placements.
    on_demand: &'a [Vec<Placement>],
    pools: Vec<ReplayedPool<'a>>,
    queue: Queue,
    events: BinaryHeap<Event>,
    now: Millis,
    date: DateTime<Utc>,
    arrived: usize,
    /// Jobs that count towards `concurrent`.
    in_flight: u32,
    turns: u64,
    /// Builders, by pool and id, whose job has just ended.
    settling: Vec<(usize, u64)>,
    preemptions: Vec<u8>,
    /// For each job, how often it has run out of memory.
    kills: Vec<u8>,
    random: fastrand::Rng,
    outcome: Outcome,
}

/// `jobs` must be in order of arrival, and not empty. The same input always gives the same outcome.
pub fn replay(jobs: &[TracedJob], setup: &Setup, conditions: Conditions) -> Result<Outcome, ReplayError> {
    replay_ticking(jobs, setup, conditions, None)
}

/// With a `tick` it also plans that often, as the manager does. That is slow, and must change nothing.
pub(crate) fn replay_ticking(
    jobs: &[TracedJob],
    setup: &Setup,
    conditions: Conditions,
    tick: Option<Millis>,
) -> Result<Outcome, ReplayError> {
    if let Some(pool) = setup.pools.iter().find(|pool| pool.policy.most_vms(0) > MOST_SPARES) {
        let spares = pool.policy.spares_for(pool.policy.schedule.largest_idle_count()).max(pool.policy.min_builders);
        if spares > MOST_SPARES {
            return Err(ReplayError::TooManySpares(pool.id.clone()));
        }
    }
    let twin = |placement: &Placement| Placement { spot: false, ..placement.clone() };
    let on_demand: Vec<_> = setup.pools.iter().map(|pool| pool.policy.placements.iter().map(twin).collect()).collect();
    let first = jobs[0].queued_at;
    let longest = jobs.iter().map(|job| job.duration).max().unwrap_or(0);
    let outcome = Outcome {
        waits: vec![0; jobs.len()],
        timeline: Timeline::new(first, trace::span(jobs) + longest),
        lost: 0,
        peak_vms: 0,
        vms_created: 0,
        preempted_attempts: 0,
        jobs_given_up: 0,
        out_of_memory_attempts: 0,
        vm_time: Default::default(),
        queued_behind: Default::default(),
    };
    let engine = Engine {
        jobs,
        setup,
        conditions,
        on_demand: &on_demand,
        pools: setup.pools.iter().map(|pool| ReplayedPool::new(pool, setup.rules)).collect(),
        queue: Queue::new(setup.pools.len()),
        events: BinaryHeap::new(),
        now: first - WARM_UP_BOOTS * conditions.boot,
        date: DateTime::UNIX_EPOCH,
        arrived: 0,
        in_flight: 0,
        turns: 0,
        settling: Vec::new(),
        preemptions: vec![0; jobs.len()],
        kills: vec![0; jobs.len()],
        random: fastrand::Rng::with_seed(1),
        outcome,
    };
    engine.run(tick)
}

impl Engine<'_> {
    fn run(mut self, tick: Option<Millis>) -> Result<Outcome, ReplayError> {
        let (first, last) = (self.jobs[0].queued_at, self.jobs[self.jobs.len() - 1].queued_at);
        let mut tail_ends_at = None;
        loop {
            self.date = date_of(self.now);
            let is_due = |pool: &ReplayedPool<'_>, now| tick.is_some() || pool.wakes_at() <= now;
            self.pools.iter_mut().filter(|pool| is_due(pool, self.now)).for_each(|pool| pool.wake(self.now));
            self.observe();
            self.decide();
            let mut counts = Slice::default();
            self.pools.iter().for_each(|pool| counts += pool.counts);
            let running: u32 = self.pools.iter().map(|pool| pool.running).sum();
            counts.waiting = self.queue.len() as i64 + i64::from(self.in_flight - running);
            self.outcome.peak_vms = self.outcome.peak_vms.max(counts.vms() as u32);
            if self.arrived == self.jobs.len() && counts.waiting + counts.busy == 0 {
                let end = *tail_ends_at.get_or_insert(self.now + LONGEST_TAIL);
                if self.now >= end || !self.pools.iter().any(ReplayedPool::has_expiry_pending) {
                    for pool in 0..self.pools.len() {
                        self.remove(pool, &Vec::from_iter(0..self.pools[pool].vms.len()));
                    }
                    return Ok(self.outcome);
                }
            }
            let next = self.next_moment().min(tick.map(|tick| self.now + tick).unwrap_or(Millis::MAX));
            let next = next.min(tail_ends_at.unwrap_or(Millis::MAX));
            if next > last + LONGEST_SPAN {
                return Err(ReplayError::Overrun);
            }
            self.outcome.timeline.record(self.now.max(first), next, counts);
            self.blame_the_queue(next - self.now);
            self.now = next;
        }
    }

    fn blame_the_queue(&mut self, time: Millis) {
        let Self { queue, pools, outcome, .. } = self;
        for (index, pool) in pools.iter().enumerate().filter(|_| queue.len() > 0) {
            let (is_full, bound) = (self.in_flight >= self.setup.concurrent, pool.bound(index, self.now));
            // Raising one of two limits that are both reached would not help.
            let bounds =
                [is_full.then_some(Bound::Concurrent), bound.filter(|it| !is_full || *it == Bound::Jobs(index))];
            // A job that any pool may take waits behind each of them.
            let (own, anyones) = queue.lengths_for(index);
            let waited = (own as Millis * time).saturating_add(anyones as Millis * time / pools.len() as Millis);
            for bound in bounds.into_iter().flatten().filter(|_| waited > 0) {
                *outcome.queued_behind.entry(bound).or_default() += waited;
            }
        }
    }

    fn next_moment(&self) -> Millis {
        let arrival = self.jobs.get(self.arrived).map(|job| job.queued_at);
        let event = self.events.peek().map(|Reverse((at, ..))| *at);
        let asks = self.pools.iter().map(|pool| pool.next_ask).filter(|at| *at > self.now);
        self.pools
            .iter()
            .map(ReplayedPool::wakes_at)
            .chain(asks)
            .chain(arrival)
            .chain(event)
            .min()
            .unwrap_or(Millis::MAX)
    }

    fn observe(&mut self) {
        while let Some(&Reverse((_, id, happening, index))) = self.events.peek().filter(|event| event.0.0 <= self.now) {
            self.events.pop();
            let (index, pool) = (index as usize, &mut self.pools[index as usize]);
            let Some(slot) = pool.find(id) else { continue };
            pool.needs_plan = true;
            match happening {
                Happening::Booted => pool.set_state(slot, State::Idle { since: self.date }),
                Happening::JobEnded => {
                    self.settling.push((index, id));
                    self.finish_attempt(index, slot);
                }
                Happening::Preempted => self.preempt(index, slot),
            }
        }
        while self.jobs.get(self.arrived).is_some_and(|job| job.queued_at <= self.now) {
            self.enqueue(self.arrived);
            self.arrived += 1;
        }
    }

    fn enqueue(&mut self, job: usize) {
        self.outcome.waits[job] -= self.now;
        self.queue.push(job, self.jobs[job].pool.as_ref().and_then(|name| self.setup.pool_named(name)));
    }

    fn end_attempt(&mut self) {
        if self.in_flight == self.setup.concurrent && self.setup.rules == Rules::DockerMachine {
            self.pools.iter_mut().for_each(|pool| pool.needs_plan = true);
        }
        self.in_flight -= 1;
    }

    /// A job that `auto` would give more memory is tried again, as with `retry`.
    fn finish_attempt(&mut self, pool: usize, slot: usize) {
        let pool = &mut self.pools[pool];
        let Attempt { job, given, .. } = pool.end_attempt(slot, self.now);
        let (placement, policy) = (pool.builders[slot].placement, &pool.setup.policy);
        pool.learning.note(&self.jobs[job], given, &placement.machine_type, policy);
        self.end_attempt();
        if self.jobs[job].fate_on(&placement.machine_type).is_out_of_memory {
            self.outcome.out_of_memory_attempts += 1;
            self.kills[job] += 1;
            let may_grow =
                given.is_auto && policy.size_of(placement).is_some_and(|it| policy.sizes.has_more_memory_than(it));
            if may_grow && self.kills[job] < MOST_ATTEMPTS {
                self.enqueue(job);
            }
        }
    }

    /// The warm-up is free.
    fn remove(&mut self, pool: usize, slots: &[usize]) -> Vec<Vm> {
        let billed = |(Placement { machine_type, spot, .. }, vm): (&Placement, Vm)| {
            let time = self.now - vm.created_at.max(self.jobs[0].queued_at);
            *self.outcome.vm_time.entry((machine_type.clone(), *spot)).or_default() += time.max(0);
            vm
        };
        self.pools[pool].remove(slots).into_iter().map(billed).collect()
    }

    fn preempt(&mut self, pool: usize, slot: usize) {
        self.pools[pool].supply.preempted(self.date);
        let mut vm = self.remove(pool, &[slot]).remove(0);
        vm.divide_time(self.now);
        for Attempt { job, used, .. } in vm.attempts {
            self.end_attempt();
            self.outcome.lost += used;
            self.outcome.preempted_attempts += 1;
            self.preemptions[job] += 1;
            match self.preemptions[job] < MOST_ATTEMPTS {
                true => self.enqueue(job),
                false => self.outcome.jobs_given_up += 1,
            }
        }
    }

    fn decide(&mut self) {
        // The manager asks for the next job while a builder is still cleaning up after the last.
        if self.setup.rules == Rules::Spotrunner {
            self.take_jobs();
            if self.queue.len() > 0 && !self.settling.is_empty() {
                self.plan();
                self.take_jobs();
            }
        }
        for (pool, id) in self.settling.drain(..) {
            let pool = &mut self.pools[pool];
            pool.find(id).into_iter().for_each(|slot| pool.settle(slot, self.date));
            pool.needs_plan = true;
        }
        loop {
            self.plan();
            self.take_jobs();
            if !self.pools.iter().any(|pool| pool.is_due(self.now)) {
                return;
            }
        }
    }

    /// As the manager does: within `concurrent`, `limit` and the plan's room, and in turn between the runners.
    fn take_jobs(&mut self) {
        while self.queue.len() > 0 && self.in_flight < self.setup.concurrent {
            let is_willing = |(index, pool): &(usize, &mut ReplayedPool<'_>)| {
                let has_room = pool.unplanned < pool.room && pool.is_below_limit();
                has_room && pool.next_ask <= self.now && self.queue.has_job_for(*index)
            };
            let willing = self.pools.iter_mut().enumerate().filter(is_willing);
            let Some((index, pool)) = willing.min_by_key(|(_, pool)| pool.last_turn) else { return };
            let Some(job) = self.queue.pop(index) else { return };
            let TracedJob { project, protected, duration, timeout, .. } = self.jobs[job];
            let deadline = date_of(self.now + timeout.max(self.conditions.boot + duration));
            let given = pool.learning.give(&self.jobs[job], &pool.setup.policy);
            pool.waiting.push((job, given));
            pool.needs.push(WaitingJob {
                project: ProjectId(project),
                protected,
                deadline,
                avoids: None,
                fit: given.fit,
            });
            (self.turns, self.in_flight) = (self.turns + 1, self.in_flight + 1);
            (pool.last_turn, pool.next_ask) = (self.turns, self.now + pool.setup.gap);
            (pool.unplanned, pool.needs_plan) = (pool.unplanned + 1, true);
        }
    }

    fn plan(&mut self) {
        for index in 0..self.pools.len() {
            if self.pools[index].is_due(self.now) {
                self.plan_lane(index);
            }
        }
    }

    fn plan_lane(&mut self, index: usize) {
        let concurrent = self.setup.concurrent;
        let plan = self.pools[index].plan(concurrent, self.in_flight < concurrent, self.date);
        let (mut served, mut deleted) = (Vec::new(), Vec::new());
        for step in &plan.steps {
            match step {
                Step::Assign { job, builder } => {
                    self.assign(index, *job, *builder);
                    served.push(*job);
                }
                Step::Create { placement, life, why } => self.create(index, placement, *life, *why),
                Step::Delete { builder, .. } => deleted.push(*builder),
            }
        }
        served.sort_unstable();
        deleted.sort_unstable();
        self.remove(index, &deleted);
        let pool = &mut self.pools[index];
        pool.note_served(&served);
        // The plan counted the deleted builders towards the pool's bounds.
        pool.needs_plan = !deleted.is_empty() && (pool.setup.policy.limit.is_some() || plan.hold.is_some());
        pool.set_review(self.now);
    }

    fn assign(&mut self, index: usize, place: usize, slot: usize) {
        let pool = &mut self.pools[index];
        let (job, given) = pool.waiting[place];
        let protected = self.jobs[job].protected;
        let duration = self.jobs[job].fate_on(&pool.builders[slot].placement.machine_type).duration;
        pool.builders[slot].admit(&pool.needs[place], &pool.setup.policy);
        pool.set_state(slot, State::Busy);
        pool.running += 1;
        pool.vms[slot].divide_time(self.now);
        pool.vms[slot].attempts.push(Attempt { job, protected, given, ends_at: self.now + duration, used: 0 });
        self.outcome.waits[job] += self.now;
        self.events.push(Reverse((self.now + duration, pool.vms[slot].id, Happening::JobEnded, index as u32)));
    }

    fn create(&mut self, index: usize, placement: &Placement, life: std::time::Duration, why: Shortfall) {
        let (id, pool) = (self.outcome.vms_created, &mut self.pools[index]);
        let mut offered = pool.setup.policy.placements.iter().chain(&self.on_demand[index]);
        let placement = offered.find(|offered| *offered == placement).expect("a plan uses the policy's placements");
        let replaces = if let Shortfall::Replaces { builder, .. } = why { Some(builder) } else { None };
        pool.add(id, placement, life, replaces, self.now);
        self.outcome.vms_created += 1;
        self.events.push(Reverse((self.now + self.conditions.boot, id, Happening::Booted, index as u32)));
        if placement.spot && self.conditions.preemption_rate > 0.0 {
            let hours = -(1.0 - self.random.f64()).ln() / self.conditions.preemption_rate;
            let at = self.now.saturating_add((hours * HOUR as f64).ceil() as Millis);
            self.events.push(Reverse((at, id, Happening::Preempted, index as u32)));
        }
    }
}
