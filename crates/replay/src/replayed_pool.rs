//! One pool in a replay: its builders, the jobs that it has taken, and when its plan could next change.

use std::time::Duration;

use chrono::{DateTime, Utc};
use spotrunner_pool as pool;
use spotrunner_pool::{Builder, Idle, Mode, Placement, Plan, Replacement, Situation, State, Supply, WaitingJob};

use crate::{
    Bound, MINUTE, Millis, PoolSetup, Rules, SECOND, Slice, date_of, docker_machine,
    docker_machine::Intake,
    millis,
    sizing::{Given, Learning},
};

/// How often a pool is planned while something slow is pending: a renewal, a maintenance period or Spot's return.
const REVIEW: Millis = MINUTE;

pub(crate) struct Vm {
    pub id: u64,
    pub created_at: Millis,
    /// The jobs that it runs.
    pub attempts: Vec<Attempt>,
    /// Its time until then is divided among them.
    divided_at: Millis,
    replaces: Option<u64>,
}

pub(crate) struct Attempt {
    pub job: usize,
    pub protected: bool,
    pub given: Given,
    pub ends_at: Millis,
    /// Its share of the VM's time.
    pub used: Millis,
}

impl Vm {
    /// Comes before each change to `attempts`.
    pub fn divide_time(&mut self, now: Millis) {
        let share = (now - std::mem::replace(&mut self.divided_at, now)) / self.attempts.len().max(1) as Millis;
        self.attempts.iter_mut().for_each(|attempt| attempt.used += share);
    }
}

pub(crate) struct ReplayedPool<'a> {
    pub setup: &'a PoolSetup,
    pub supply: Supply,
    pub learning: Learning,
    /// In order of creation, as the planner is shown them. `vms` has the rest of each.
    pub builders: Vec<Builder<'a>>,
    pub vms: Vec<Vm>,
    /// Taken and without a builder, oldest first. `needs` is what the planner is shown of each.
    pub waiting: Vec<(usize, Given)>,
    pub needs: Vec<WaitingJob>,
    pub counts: Slice,
    /// The jobs on its builders.
    pub running: u32,
    /// How many more jobs the last plan allows, and how many have been since.
    pub room: u32,
    pub unplanned: u32,
    pub needs_plan: bool,
    pub last_turn: u64,
    pub next_ask: Millis,
    /// As in the manager, a large pool is not planned again at once.
    rests_until: Millis,
    rules: Rules,
    scheduled: Idle,
    schedule_changes_at: Millis,
    /// No idle builder reaches `IdleTime` before this.
    next_expiry: Millis,
    next_review: Millis,
    stand_ins: u32,
}

impl<'a> ReplayedPool<'a> {
    pub fn new(setup: &'a PoolSetup, rules: Rules) -> Self {
        Self {
            setup,
            supply: Supply::default(),
            learning: Learning::default(),
            builders: Vec::new(),
            vms: Vec::new(),
            waiting: Vec::new(),
            needs: Vec::new(),
            counts: Slice::default(),
            running: 0,
            room: 0,
            unplanned: 0,
            needs_plan: true,
            last_turn: 0,
            next_ask: Millis::MIN,
            rests_until: Millis::MIN,
            rules,
            scheduled: Idle::default(),
            schedule_changes_at: Millis::MIN,
            next_expiry: Millis::MAX,
            next_review: Millis::MAX,
            stand_ins: 0,
        }
    }

    pub fn is_below_limit(&self) -> bool {
        self.setup.most_jobs.is_none_or(|limit| self.running + (self.waiting.len() as u32) < limit)
    }

    /// Why it takes no job now. `index` is its own.
    pub fn bound(&self, index: usize, now: Millis) -> Option<Bound> {
        let policy = &self.setup.policy;
        let reasons = [
            (!self.is_below_limit(), Bound::Jobs(index)),
            (self.next_ask > now, Bound::CheckInterval(index)),
            (policy.limit.is_some_and(|most| self.counts.vms() >= most.into()), Bound::Vms(index)),
            (policy.max_growth_rate.is_some_and(|most| self.counts.booting >= most.into()), Bound::GrowthRate(index)),
            (self.rules == Rules::DockerMachine, Bound::IdleCount(index)),
        ];
        reasons.into_iter().find_map(|(applies, bound)| applies.then_some(bound))
    }

    pub fn is_due(&self, now: Millis) -> bool {
        self.needs_plan && now >= self.rests_until
    }

    pub fn plan(&mut self, concurrent: u32, is_below_concurrent: bool, now: DateTime<Utc>) -> Plan {
        let Self { setup: PoolSetup { policy, .. }, supply, builders, needs: waiting, .. } = &*self;
        let situation = Situation { policy, supply, builders, waiting, concurrent, mode: Mode::Serving, now };
        let plan = match self.rules {
            Rules::Spotrunner => pool::plan(situation),
            Rules::DockerMachine => {
                let may_ask = is_below_concurrent && self.is_below_limit();
                docker_machine::plan(situation, Intake { just_taken: self.unplanned as usize, may_ask })
            }
        };
        (self.room, self.unplanned, self.needs_plan) = (plan.room, 0, false);
        self.rests_until = now.timestamp_millis() + millis(pool::rest(self.builders.len() + self.needs.len()));
        plan
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.vms.binary_search_by_key(&id, |vm| vm.id).ok()
    }

    pub fn add(&mut self, id: u64, placement: &'a Placement, life: Duration, replaces: Option<usize>, now: Millis) {
        let ordered = Builder::ordered(placement, self.setup.policy.slots, life, date_of(now));
        self.builders.push(Builder { state: State::Booting, ..ordered });
        let replaces = replaces.map(|slot| self.vms[slot].id);
        self.vms.push(Vm { id, created_at: now, attempts: Vec::new(), divided_at: now, replaces });
        self.counts.booting += 1;
        self.stand_ins += u32::from(self.stands_in(placement));
        self.tell_predecessor(self.vms.len() - 1, Some(Replacement::UnderWay));
    }

    /// `slots` are in ascending order.
    pub fn remove(&mut self, slots: &[usize]) -> Vec<(&'a Placement, Vm)> {
        slots.iter().for_each(|slot| self.tell_predecessor(*slot, None));
        let builders = take_out(&mut self.builders, slots);
        for builder in &builders {
            self.running -= builder.slots.running;
            *self.count_of(builder.state) -= 1;
            self.stand_ins -= u32::from(self.stands_in(builder.placement));
        }
        builders.iter().map(|builder| builder.placement).zip(take_out(&mut self.vms, slots)).collect()
    }

    /// `places` in `waiting` are in ascending order.
    pub fn note_served(&mut self, places: &[usize]) {
        take_out(&mut self.waiting, places);
        take_out(&mut self.needs, places);
    }

    pub fn set_state(&mut self, slot: usize, state: State) {
        let earlier = std::mem::replace(&mut self.builders[slot].state, state);
        *self.count_of(earlier) -= 1;
        *self.count_of(state) += 1;
        if earlier.is_new() {
            self.tell_predecessor(slot, Replacement::by(state));
        }
        if let State::Idle { since } = state {
            self.next_expiry = self.next_expiry.min(since.timestamp_millis() + millis(self.scheduled.time));
        }
    }

    /// The builder goes on settling until [`Self::settle`].
    pub fn end_attempt(&mut self, slot: usize, now: Millis) -> Attempt {
        let (vm, slots) = (&mut self.vms[slot], &mut self.builders[slot].slots);
        vm.divide_time(now);
        let ended = vm.attempts.iter().position(|attempt| attempt.ends_at <= now).expect("an event for each attempt");
        let ended = vm.attempts.remove(ended);
        (slots.running, slots.settling, self.running) = (slots.running - 1, slots.settling + 1, self.running - 1);
        if vm.attempts.is_empty() {
            self.set_state(slot, State::Settling);
        }
        ended
    }

    pub fn settle(&mut self, slot: usize, now: DateTime<Utc>) {
        let builder = &mut self.builders[slot];
        builder.slots.settling = 0;
        builder.slots.has_protected = self.vms[slot].attempts.iter().any(|attempt| attempt.protected);
        if builder.state == State::Settling {
            self.set_state(slot, State::Idle { since: now });
        }
    }

    /// The manager plans every second. With no event, only these moments can give another plan.
    pub fn wakes_at(&self) -> Millis {
        let change = self.schedule_changes_at.min(self.next_expiry).min(self.next_review);
        if self.needs_plan { self.rests_until } else { change.max(self.rests_until) }
    }

    pub fn has_expiry_pending(&self) -> bool {
        let (busy, policy) = (self.counts.busy as u32, &self.setup.policy);
        let kept = policy.spares_for(self.scheduled.target(busy)).max(policy.min_builders.saturating_sub(busy));
        self.counts.spare() > kept.into()
    }

    pub fn wake(&mut self, now: Millis) {
        self.needs_plan = true;
        if now >= self.schedule_changes_at {
            self.read_schedule(now);
        }
        let idle_time = millis(self.scheduled.time);
        let expired_since = date_of(now - idle_time);
        let idle = self.builders.iter().filter_map(Builder::idle_since).filter(|since| *since > expired_since);
        self.next_expiry = idle.min().map_or(Millis::MAX, |since| since.timestamp_millis() + idle_time);
    }

    pub fn set_review(&mut self, now: Millis) {
        let Some(oldest) = self.vms.first().filter(|_| self.rules == Rules::Spotrunner) else {
            self.next_review = Millis::MAX;
            return;
        };
        let policy = &self.setup.policy;
        let renewal = oldest.created_at + millis(policy.max_age) - policy.renewal_lead().num_milliseconds();
        let is_pending = renewal <= now || policy.maintenance.is_some() || self.stand_ins > 0;
        self.next_review = if is_pending { now + REVIEW - now.rem_euclid(REVIEW) } else { renewal };
    }

    /// A period can only be asked about one moment, so this steps ahead, though only so far.
    fn read_schedule(&mut self, now: Millis) {
        const MOST_STEPS: Millis = 100;
        let schedule = &self.setup.policy.schedule;
        self.scheduled = schedule.at(date_of(now));
        self.schedule_changes_at = schedule.grain_seconds().map_or(Millis::MAX, |seconds| {
            let grain = Millis::from(seconds) * SECOND;
            let ahead = |steps| now - now.rem_euclid(grain) + steps * grain;
            let change = (1..MOST_STEPS).map(ahead).find(|moment| schedule.at(date_of(*moment)) != self.scheduled);
            change.unwrap_or(ahead(MOST_STEPS))
        });
    }

    fn stands_in(&self, placement: &Placement) -> bool {
        placement.spot != self.setup.policy.placements[0].spot
    }

    fn tell_predecessor(&mut self, slot: usize, replacement: Option<Replacement>) {
        if let Some(predecessor) = self.vms[slot].replaces.and_then(|id| self.find(id)) {
            self.builders[predecessor].replacement = replacement;
        }
    }

    fn count_of(&mut self, state: State) -> &mut i64 {
        match state {
            State::Busy => &mut self.counts.busy,
            State::Booting => &mut self.counts.booting,
            _ => &mut self.counts.idle,
        }
    }
}

fn take_out<T>(items: &mut Vec<T>, places: &[usize]) -> Vec<T> {
    let (Some(&first), Some(&last)) = (places.first(), places.last()) else { return Vec::new() };
    let (mut places, mut place) = (places.iter().peekable(), first..);
    items.extract_if(first..=last, |_| place.next().is_some_and(|place| places.next_if_eq(&&place).is_some())).collect()
}
