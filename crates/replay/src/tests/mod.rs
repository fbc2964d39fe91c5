mod docker_machine;
mod reading;
mod replays;
mod sizes;
mod tuning;

use std::time::Duration;

use spotrunner_pool::{Idle, Placement, Policy, Reuse, Schedule, Section, Variant};

use super::*;

/// Monday 2027-01-04, 00:00 UTC.
const MONDAY: Millis = 1_799_020_800_000;
const CALM: Conditions = Conditions { boot: 45 * SECOND, preemption_rate: 0.0 };

fn idle(count: u32, seconds: u64) -> Idle {
    Idle { count, time: Duration::from_secs(seconds), ..Idle::default() }
}

fn section(period: &str, idle: Idle) -> Section {
    Section { periods: vec![period.parse().unwrap()], zone: chrono_tz::Europe::Helsinki, idle }
}

fn keeping(count: u32, seconds: u64) -> Setup {
    let placement = Placement { zone: "a".into(), machine_type: "n2".into(), spot: true, variant: Variant::default() };
    let policy = Policy {
        schedule: Schedule::constant(idle(count, seconds)),
        limit: None,
        min_builders: 0,
        max_builds: None,
        max_growth_rate: None,
        placements: vec![placement],
        sizes: Default::default(),
        on_demand_limit: 0,
        idle_counts_slots: false,
        slots: 1,
        max_age: Policy::DEFAULT_MAX_AGE,
        maintenance: None,
        reuse: Reuse::Protect,
        privileged: true,
    };
    let pool = PoolSetup { id: "first".into(), name: "First".into(), policy, most_jobs: None, gap: 0 };
    Setup { rules: Rules::Spotrunner, concurrent: 1000, pools: vec![pool] }
}

impl Setup {
    fn with(mut self, change: impl Fn(&mut Policy)) -> Self {
        for pool in &mut self.pools {
            change(&mut pool.policy);
            pool.most_jobs = pool.policy.limit;
        }
        self
    }

    fn with_second_pool(mut self) -> Self {
        self.pools.push(PoolSetup { id: "second".into(), name: "Second".into(), ..self.pools[0].clone() });
        self
    }
}

/// Each is its arrival and its duration, in seconds.
fn jobs(rows: &[(i64, i64)]) -> Vec<TracedJob> {
    rows.iter().map(|(at, duration)| TracedJob::new(MONDAY + at * SECOND, duration * SECOND)).collect()
}

/// The waits, the spare VM-seconds and the number of VMs made.
fn played(jobs: &[TracedJob], setup: &Setup) -> (Vec<i64>, i64, u64) {
    let outcome = replay(jobs, setup, CALM).unwrap();
    let spare = (outcome.figures().spare_vm_hours * 3600.0).round() as i64;
    (outcome.waits.iter().map(|wait| wait / SECOND).collect(), spare, outcome.vms_created)
}
