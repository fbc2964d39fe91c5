//! Pools of 2,000 builders, in the states that give the planner the most to do.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use spotrunner_pool as pool;
use spotrunner_pool::{
    Builder, Idle, Mode, Outdated, Placement, Policy, ProjectId, Replacement, Reuse, Schedule, Shortage, Situation,
    State, Supply, Variant, WaitingJob,
};

const BUILDERS: usize = 2_000;
const PROJECTS: u64 = 200;
const ZONES: [&str; 3] = ["europe-north1-a", "europe-north1-b", "europe-north1-c"];
const NOW: DateTime<Utc> = DateTime::from_timestamp_nanos(1_800_000_000_000_000_000);

pub struct Case {
    pub name: &'static str,
    policy: Policy,
    supply: Supply,
    /// Each builder has its own copy, as in the manager.
    placements: Vec<Placement>,
    state: fn(usize) -> State,
    outdated: Option<Outdated>,
    replacement: Option<Replacement>,
    waiting: Vec<WaitingJob>,
}

pub fn cases() -> Vec<Case> {
    let idle: fn(usize) -> State = |index| State::Idle { since: NOW - TimeDelta::seconds(index as i64 * 7 % 500) };
    let expired = |index| State::Idle { since: NOW - TimeDelta::seconds(600 + index as i64 * 7 % 500) };
    let working = |index| if index % 10 == 0 { State::Idle { since: NOW } } else { State::Busy };
    let (image, ready) = (Some(Outdated::Image), Some(Replacement::Ready));
    vec![
        Case::new("steady", working),
        Case::new("200 jobs for idle builders", idle).with_jobs(200, 1, false),
        Case::new("1,000 jobs for idle builders", idle).with_jobs(1_000, 1, false),
        Case::new("1,000 jobs for booting builders", |_| State::Booting).with_jobs(1_000, 1, false),
        Case::new("400 jobs that outlast every builder", |_| State::Booting).with_jobs(400, 48, false),
        Case::new("400 protected jobs at limit", idle).with_jobs(400, 1, true).at_limit(),
        Case::new("400 protected jobs in a stock-out", idle).with_jobs(400, 1, true).sold_out(),
        Case::new("mass expiry", expired),
        Case { outdated: image, ..Case::new("mass replacement begins", idle) },
        Case { outdated: image, ..Case::new("mass replacement in a stock-out", idle).at_limit().sold_out() },
        Case { outdated: image, replacement: ready, ..Case::new("mass replacement ends", idle) },
    ]
}

impl Case {
    /// Shows the builders to the planner, as the manager does for each plan, and counts the steps.
    pub fn plan(&self) -> usize {
        let builder = |(index, placement)| {
            let (state, created_at) = ((self.state)(index), NOW - TimeDelta::seconds(index as i64 * 7919 % 36_000));
            Builder {
                placement,
                state,
                slots: pool::Slots::empty(1),
                created_at,
                ends_at: created_at + self.policy.max_age,
                uses: u32::from(!state.is_new()),
                last_project: (!state.is_new()).then_some(ProjectId(index as u64 % PROJECTS)),
                tainted: !state.is_new(),
                unfit: None,
                outdated: self.outdated,
                replacement: self.replacement,
            }
        };
        let builders: &Vec<_> = &self.placements.iter().enumerate().map(builder).collect();
        let Self { policy, supply, waiting, .. } = self;
        let (concurrent, mode) = (2 * BUILDERS as u32, Mode::Serving);
        pool::plan(Situation { policy, supply, builders, waiting, concurrent, mode, now: NOW }).steps.len()
    }

    fn new(name: &'static str, state: fn(usize) -> State) -> Self {
        let placement = |zone: &str| Placement {
            zone: zone.into(),
            machine_type: "n2-standard-4".into(),
            spot: true,
            variant: Variant::default(),
        };
        let policy = Policy {
            sizes: Default::default(),
            schedule: Schedule::constant(Idle { count: 50, time: Duration::from_secs(600), ..Idle::default() }),
            limit: None,
            min_builders: 0,
            max_builds: None,
            max_growth_rate: None,
            placements: ZONES.map(placement).into(),
            on_demand_limit: 0,
            idle_counts_slots: false,
            slots: 1,
            max_age: Policy::DEFAULT_MAX_AGE,
            maintenance: None,
            reuse: Reuse::Protect,
            privileged: true,
        };
        let placements = ZONES.into_iter().cycle().take(BUILDERS).map(placement).collect();
        let (supply, outdated, replacement, waiting) = Default::default();
        Self { name, policy, supply, placements, state, outdated, replacement, waiting }
    }

    fn with_jobs(self, count: u64, hours: i64, protected: bool) -> Self {
        let job = |index| WaitingJob {
            fit: Default::default(),
            project: ProjectId(index * 13 % PROJECTS),
            protected,
            avoids: None,
            deadline: NOW + TimeDelta::hours(hours),
        };
        Self { waiting: (0..count).map(job).collect(), ..self }
    }

    fn at_limit(mut self) -> Self {
        self.policy.limit = Some(BUILDERS as u32);
        self
    }

    fn sold_out(mut self) -> Self {
        for placement in &self.policy.placements {
            self.supply.refused(placement, Shortage::SoldOut, "the zone is sold out".into(), NOW);
        }
        self
    }
}
