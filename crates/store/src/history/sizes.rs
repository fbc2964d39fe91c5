//! Sets each job's use against its machine, and against the size that would do.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use spotrunner_sizing::{AUTO, DEFAULT, Machine, Reason, Run, Sizes, choose, job_name, propose};
use spotrunner_status::{Accounting, JobSize, PoolSizes, Prices, Proposal, SizeFilter, SizeReport};

use super::{Fact, History, JobEntry, JobMachine, rows, runs};
use crate::StoreError;

const USUAL_DAYS: u16 = 30;
const MOST_JOBS: usize = 1000;
/// Job names can be generated. Those past this many count only towards the total.
const MOST_NAMES: usize = 20_000;

/// One job's runs in the period.
#[derive(Default)]
struct Sum {
    shown: JobSize,
    project_id: u64,
    latest: JobMachine,
    /// Each run has its slot's share of the builder.
    hours: f64,
    measured: u32,
    /// It names its own size, which `auto` would not change.
    asks: bool,
    bill: Bill,
}

#[derive(Clone, Copy, Default)]
struct Bill {
    money: f64,
    vcpu_hours: f64,
    lacks_price: bool,
}

impl History {
    /// `config` stands in for the manager's own.
    pub fn sizes(
        &self,
        filter: &SizeFilter,
        config: Option<&Accounting>,
        now: DateTime<Utc>,
    ) -> Result<SizeReport, StoreError> {
        let days = filter.days.map_or(USUAL_DAYS, Into::into);
        let Some(database) = &self.database else { return Ok(SizeReport { days, ..SizeReport::default() }) };
        let own = Fact::read(database)?.accounting;
        let Accounting { prices, pools, .. } = config.unwrap_or(&own);
        let (mut sums, mut total, mut defaults) = (BTreeMap::<_, Sum>::new(), Bill::default(), BTreeMap::new());
        for job in self.jobs(Some(now - TimeDelta::days(days.into()))) {
            let job = job?;
            let (Some(machine), Some(held)) = (&job.machine, job.held()) else { continue };
            let hours = held.as_secs_f64() / 3600.0 / f64::from(machine.slots.max(1));
            total.add(hours, machine, prices);
            if machine.size == DEFAULT {
                defaults.insert(job.pool.clone(), machine.machine_type.clone());
            }
            let key = (job.pool.clone(), job.project_id, job_name(&job.name).to_owned());
            if sums.len() < MOST_NAMES || sums.contains_key(&key) {
                sums.entry(key).or_default().add(&job, machine, hours, prices);
            }
        }
        let currency = (!total.lacks_price && !prices.is_empty()).then(|| prices.currency.clone());
        let cost = |bill: Bill| if currency.is_some() { bill.money } else { bill.vcpu_hours };
        let mut sums: Vec<_> = sums.into_values().collect();
        sums.iter_mut().for_each(|sum| sum.shown.cost = cost(sum.bill));
        sums.sort_by(|one, other| other.shown.cost.total_cmp(&one.shown.cost));
        sums.truncate(MOST_JOBS);

        let (has_runs, mut proposals) = (database.table_exists(None, rows::RUNS)?, Vec::new());
        for (id, pool) in pools.iter().filter(|_| has_runs) {
            let mut jobs = Vec::new();
            for sum in sums.iter_mut().filter(|sum| sum.shown.pool == *id) {
                let runs = runs::read(database, id, sum.project_id, &sum.shown.name)?;
                jobs.push((sum, runs));
            }
            let prices = currency.as_ref().map(|_| prices);
            proposals.extend(
                advise(pool, defaults.get(id), prices, &mut jobs).map(|toml| Proposal { pool: id.clone(), toml }),
            );
        }
        let jobs: Vec<_> = sums.into_iter().map(|sum| sum.shown).collect();
        Ok(SizeReport {
            days,
            cost: cost(total),
            saving: jobs.iter().map(|job| job.saving).sum(),
            currency,
            jobs,
            proposals,
        })
    }
}

impl Bill {
    fn add(&mut self, hours: f64, machine: &JobMachine, prices: &Prices) {
        let price = prices.hourly(&machine.machine_type, machine.spot);
        self.money += hours * price.unwrap_or(0.0);
        self.vcpu_hours += hours * Machine::of(&machine.machine_type).map_or(1.0, Machine::weight);
        self.lacks_price |= price.is_none();
    }
}

impl Sum {
    fn add(&mut self, job: &JobEntry, machine: &JobMachine, hours: f64, prices: &Prices) {
        let (earlier, given) =
            (&self.shown, Machine::of(&machine.machine_type).map(|it| it.share(machine.slots.max(1))));
        self.measured += u32::from(job.millicores.is_some());
        let with_this = |millicores: u32| {
            let mean = earlier.cpu_cores.unwrap_or(0.0);
            mean + (f64::from(millicores) / 1000.0 - mean) / f64::from(self.measured)
        };
        self.shown = JobSize {
            pool: job.pool.clone(),
            project: job.project.clone(),
            name: job_name(&job.name).into(),
            runs: earlier.runs + 1,
            cpu_cores: job.millicores.map(with_this).or(earlier.cpu_cores),
            memory_mib: earlier.memory_mib.max(job.memory_mib),
            out_of_memory_runs: earlier.out_of_memory_runs + u32::from(job.out_of_memory == Some(true)),
            size: machine.size.clone(),
            machine_type: machine.machine_type.clone(),
            given_cores: given.map(|given| given.cores),
            given_memory_mib: given.map(|given| given.memory_mib),
            would_do: machine.size.clone(),
            reason: "its pool has left the config".into(),
            ..JobSize::default()
        };
        (self.project_id, self.latest, self.asks) = (job.project_id, machine.clone(), job.asked_size.is_some());
        self.hours += hours;
        self.bill.add(hours, machine, prices);
    }
}

/// Fills in what would do for each job, and returns what the config needs for that.
fn advise(
    pool: &PoolSizes,
    seen_default: Option<&String>,
    prices: Option<&Prices>,
    jobs: &mut [(&mut Sum, Vec<Run>)],
) -> Option<String> {
    let (mut named, slots) = (pool.machine_types.clone(), pool.slots.max(1));
    // Only the builders tell a template's machine type.
    let is_known = |types: &Vec<String>| types.iter().all(|name| Machine::of(name).is_some());
    let default = named.remove(DEFAULT).filter(is_known).unwrap_or(Vec::from_iter(seen_default.cloned()));
    let mut toml = format!("  [runners.spotrunner]\n    size = \"{AUTO}\"\n");
    let is_complete = pool.is_auto && !named.is_empty();
    if named.is_empty() {
        let least = Machine { cores: pool.least_cores, memory_mib: pool.least_memory_mib, vcpus: 0 };
        let costs: Vec<_> = jobs.iter().map(|(sum, runs)| (sum.shown.cost, runs.as_slice())).collect();
        toml += "    [runners.spotrunner.sizes]\n";
        for machine_type in propose(&default, slots, least, &costs) {
            let name = machine_type.split_once('-').map_or("", |(_, name)| name);
            toml += &format!("      {name} = [\"{machine_type}\"]\n");
            named.insert(name.into(), vec![machine_type.clone()]);
        }
    }
    let spot = jobs.first().is_some_and(|(sum, _)| sum.latest.spot);
    let price = |name: &str| prices?.hourly(name, spot);
    let (sizes, mut would_change) = (Sizes::new(default, named, price), false);
    for (sum, runs) in jobs {
        let choice = choose(&sizes, slots, runs, false);
        let size = &sizes.all()[choice.size];
        let weight = |name: &str| Machine::of(name).map(Machine::weight);
        // A type without a price is taken to cost in proportion to the one that the job has.
        let by_weight = |name: &str| {
            Some(
                weight(name)?
                    * price(&sum.latest.machine_type)
                        .map_or(Some(1.0), |own| Some(own / weight(&sum.latest.machine_type)?))?,
            )
        };
        let hourly = size.machine_types.first().and_then(|name| price(name).or_else(|| by_weight(name)));
        let cores = size.machine.map_or(f64::INFINITY, |machine| machine.cores);
        let courses = || runs.iter().flat_map(|run| &run.measures).map(|measures| &measures.course);
        let (now, then) =
            courses().fold((1e-9, 1e-9), |(now, then), it| (now + it.seconds(), then + it.seconds_on(cores)));
        (sum.shown.would_do, sum.shown.reason) = (size.name.clone(), choice.reason.to_string());
        sum.shown.lacks_runs = matches!(choice.reason, Reason::Learning { .. } | Reason::Unmeasured);
        if sum.asks && !choice.reason.is_by_use() {
            sum.shown.would_do.clone_from(&sum.latest.size);
        } else if let Some(hourly) = hourly.filter(|_| size.name != sum.latest.size) {
            sum.shown.saving = sum.shown.cost - hourly * sum.hours * then / now;
            would_change |= !sum.asks;
        }
    }
    (would_change && !is_complete && sizes.has_choice()).then_some(toml)
}
