//! A config, as a replay sees it.

use std::{collections::BTreeSet, path::Path};

use anyhow::ensure;
use spotrunner_cloud::region_of;
use spotrunner_config as config;
use spotrunner_config::{Runner, Settings};
use spotrunner_replay::{Bound, PoolSetup, Rules, Setup, millis};
use spotrunner_sizing::Wish;

use super::Input;

const MOST_NAMES_SHOWN: usize = 5;

#[derive(Clone)]
pub struct Scenario {
    /// The file's path.
    pub name: String,
    pub settings: Settings,
    pub setup: Setup,
    ignores_off_peak: bool,
}

impl Scenario {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Self::new(path.display().to_string(), config::load(path)?.settings)
    }

    pub fn new(name: String, settings: Settings) -> anyhow::Result<Self> {
        let pool = |runner: &Runner| {
            Some(PoolSetup {
                id: runner.id.to_string(),
                name: runner.name.clone(),
                policy: runner.pool.as_ref()?.policy.clone(),
                most_jobs: runner.limit,
                gap: if runner.strict_check_interval { millis(settings.check_interval) } else { 0 },
            })
        };
        let pools: Vec<_> = settings.runners.iter().filter_map(pool).collect();
        ensure!(
            !pools.is_empty(),
            "{name} has no pool to replay; it needs a runner whose executor is docker+machine, docker-autoscaler or instance"
        );
        let setup = Setup { rules: Rules::Spotrunner, concurrent: settings.concurrent, pools };
        Ok(Self { name, settings, setup, ignores_off_peak: false })
    }

    pub fn under(&self, rules: Rules) -> Self {
        match rules {
            Rules::Spotrunner => self.clone(),
            Rules::DockerMachine => Self {
                setup: self.setup.clone().under_docker_machine(),
                ignores_off_peak: self.setup.pools.iter().any(|pool| pool.policy.schedule.is_from_off_peak_keys()),
                ..self.clone()
            },
        }
    }

    /// If it has such a pool, drops the others, and gives that pool's id and name.
    pub(super) fn keep_only(&mut self, name: &str) -> Vec<String> {
        let Some(index) = self.setup.pool_named(name) else { return Vec::new() };
        let pool = self.setup.pools.swap_remove(index);
        let names = vec![pool.id.clone(), pool.name.clone()];
        self.setup.pools = vec![pool];
        names
    }

    /// The ids of the pools that have `[runners.machine]`, and of those that have `[runners.autoscaler]`.
    pub fn ids_by_kind(&self) -> [Vec<&str>; 2] {
        [false, true].map(|is_autoscaler| {
            let pools = self.setup.pools.iter().filter(|pool| pool.policy.idle_counts_slots == is_autoscaler);
            pools.map(|pool| pool.id.as_str()).collect()
        })
    }

    /// In the first region that a pool has for the machine type.
    pub fn price(&self, machine_type: &str, spot: bool) -> Option<f64> {
        let mut placements = self.setup.pools.iter().flat_map(|pool| &pool.policy.placements);
        let region = placements.find(|it| it.machine_type == machine_type).map_or("", |it| region_of(&it.zone));
        self.settings.accounting.prices.hourly_in(region, machine_type, spot)
    }

    /// As the config words it.
    pub fn setting(&self, bound: Bound) -> String {
        let of = |index: usize, setting: fn(&PoolSetup) -> String| match &self.setup.pools[..] {
            [only] => setting(only),
            pools => format!("{} of {}", setting(&pools[index]), pools[index].id),
        };
        match bound {
            Bound::Concurrent => format!("concurrent = {}", self.setup.concurrent),
            Bound::Jobs(pool) => of(pool, |it| format!("limit = {}", it.most_jobs.unwrap_or_default())),
            Bound::Vms(pool) => of(pool, |it| {
                let key = if it.policy.limit == it.most_jobs { "limit" } else { "max_instances" };
                format!("{key} = {}", it.policy.limit.unwrap_or_default())
            }),
            Bound::GrowthRate(pool) => {
                of(pool, |it| format!("MaxGrowthRate = {}", it.policy.max_growth_rate.unwrap_or_default()))
            }
            Bound::CheckInterval(pool) => of(pool, |_| "strict_check_interval".into()),
            Bound::IdleCount(pool) => of(pool, |_| "IdleCount".into()),
        }
    }

    /// Where the replay may not be what the user takes it for.
    pub fn notes(&self, input: &Input) -> Vec<String> {
        let Self { settings, setup, .. } = self;
        let policies = || setup.pools.iter().map(|pool| &pool.policy);
        let local = settings.runners.iter().filter(|runner| runner.pool.is_none()).map(|runner| runner.name.as_str());
        let left_out: BTreeSet<_> = local.chain(settings.skipped.iter().map(String::as_str)).collect();
        let named: BTreeSet<_> = input.trace.jobs().iter().filter_map(|job| job.pool.as_deref()).collect();
        let strangers: BTreeSet<_> = named.iter().copied().filter(|name| setup.pool_named(name).is_none()).collect();
        let mut notes = Vec::new();
        let mut note = |applies: bool, text: String| notes.extend(applies.then_some(text));
        note(!left_out.is_empty(), format!("Runners that have no pool get no jobs here: {}", list(&left_out)));
        note(
            !strangers.is_empty() && (named.len() > 1 || setup.pools.len() > 1),
            format!("Jobs of runners that the config lacks go to any pool; --pool picks one: {}", list(&strangers)),
        );
        note(
            named.is_empty() && setup.pools.len() > 1,
            "The trace names no runners, so the pools take its jobs in turn".into(),
        );
        note(
            !input.trace.is_dated && policies().any(|policy| policy.schedule.grain_seconds().is_some()),
            "The config has a schedule and the trace no dates, so it begins on a Monday at 00:00 UTC; give --origin"
                .into(),
        );
        note(
            policies().any(|policy| policy.new_slots() > 1),
            "Jobs that share a builder last as recorded: the replay does not model them slowing each other".into(),
        );
        let jobs = || input.trace.jobs().iter();
        let is_measured = jobs().any(|job| job.millicores.or(job.memory_mib).is_some());
        let can_learn = jobs().any(|job| job.name.is_some() && job.millicores.and(job.memory_mib).is_some());
        let is_auto = policies().any(|policy| policy.sizes.usual == Wish::Auto && policy.sizes.has_choice());
        note(
            is_auto && !can_learn,
            "No job has all of name, cpu_cores and memory_mib, so `auto` leaves each on default".into(),
        );
        note(
            is_auto && can_learn,
            "A trace has only a job's mean use of CPU. A manager also sees its bursts, and so may choose larger sizes"
                .into(),
        );
        note(
            is_measured && policies().any(|policy| policy.sizes.all().iter().any(|size| size.machine.is_none())),
            "On a machine type that is not known here, such as a template's, no job is slowed or runs out of memory. \
             `auto` needs to know that of default. Name the type in a copy of the config, with google-machine-type, \
             or with machine_types beside [runners.autoscaler]"
                .into(),
        );
        note(
            self.ignores_off_peak,
            "gitlab-runner has ignored the OffPeak keys since 14.0, and so do its rules here".into(),
        );
        note(
            input.conditions.preemption_rate > 0.0 && !policies().any(|policy| policy.placements[0].spot),
            "No pool has google-preemptible or spot = true, so nothing is preempted".into(),
        );
        note(
            setup.rules == Rules::DockerMachine && policies().any(|policy| policy.idle_counts_slots),
            "docker-autoscaler's own rules are not modelled. docker+machine's know no max_instances and share no builder, \
             so that row is not what the file costs today"
                .into(),
        );
        note(
            setup.rules == Rules::Spotrunner
                && settings.runners.iter().any(|runner| millis(runner.max_wait) <= input.conditions.boot),
            "A boot takes longer than max_wait, so a manager would fail the jobs that wait for one here".into(),
        );
        notes
    }
}

fn list(names: &BTreeSet<&str>) -> String {
    let shown: Vec<_> =
        names.iter().take(MOST_NAMES_SHOWN).map(|name| format!("{:?}", format!("{name:.80}"))).collect();
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
