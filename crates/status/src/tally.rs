//! Adds VM time up into a [`Cost`].

use std::{collections::BTreeMap, ops::RangeInclusive};

use chrono::NaiveDate;
use chrono_tz::Tz;

use crate::{Cost, Prices, Split, Unpriced, Usage};

const MOST_PROJECTS: usize = 1000;
const LEFT_OUT: [&str; 7] =
    ["network", "disks", "external addresses", "GPUs", "image licences", "cache storage", "the manager's own host"];

/// One kind of machine's time on one day.
pub struct Spent<'a> {
    pub day: NaiveDate,
    pub pool: &'a str,
    pub machine_type: &'a str,
    pub spot: bool,
    /// Empty for time without a job.
    pub project: &'a str,
    /// Busy, booting, idle and lost.
    pub millis: [i64; 4],
}

pub struct Tally<'a> {
    range: RangeInclusive<NaiveDate>,
    zone: Tz,
    prices: &'a Prices,
    total: Usage,
    pools: BTreeMap<String, Usage>,
    projects: BTreeMap<String, Usage>,
    days: BTreeMap<NaiveDate, Usage>,
    unpriced: BTreeMap<(String, bool), f64>,
}

impl<'a> Tally<'a> {
    pub fn new(range: RangeInclusive<NaiveDate>, zone: Tz, prices: &'a Prices) -> Self {
        let (total, pools, projects, days, unpriced) = Default::default();
        Self { range, zone, prices, total, pools, projects, days, unpriced }
    }

    pub fn add(&mut self, spent: &Spent<'_>) {
        let hours = spent.millis.map(|millis| millis as f64 / 3_600_000.0);
        let (vm_hours, price) = (Split::of(hours), self.prices.hourly(spent.machine_type, spent.spot));
        let more = Usage {
            name: String::new(),
            vm_hours,
            money: price.map(|price| Split::of(hours.map(|hours| hours * price))),
            unpriced_vm_hours: if price.is_none() { vm_hours.total } else { 0.0 },
        };
        if price.is_none() {
            *self.unpriced.entry((spent.machine_type.into(), spent.spot)).or_default() += vm_hours.total;
        }
        let project = if spent.project.is_empty() { "(no project)" } else { spent.project };
        self.total.add(&more);
        self.pools.entry(spent.pool.into()).or_default().add(&more);
        self.projects.entry(project.into()).or_default().add(&more);
        self.days.entry(spent.day).or_default().add(&more);
    }

    pub fn finish(self) -> Cost {
        let unpriced = |((machine_type, spot), vm_hours)| Unpriced { machine_type, spot, vm_hours };
        Cost {
            from: *self.range.start(),
            until: *self.range.end(),
            time_zone: self.zone.name().into(),
            currency: (!self.prices.is_empty()).then(|| self.prices.currency.clone()),
            total: Usage { name: "total".into(), ..self.total },
            pools: largest_first(self.pools),
            projects: first_projects(&largest_first(self.projects), MOST_PROJECTS),
            days: self.days.into_iter().map(|(day, usage)| Usage { name: day.to_string(), ..usage }).collect(),
            unpriced: self.unpriced.into_iter().map(unpriced).collect(),
            left_out: LEFT_OUT.map(String::from).into(),
        }
    }
}

/// The rest are summed in one more, so that the rows still add up to the total.
pub fn first_projects(projects: &[Usage], most: usize) -> Vec<Usage> {
    let (first, rest) = projects.split_at(most.min(projects.len()));
    let mut others = Usage { name: "(other projects)".into(), ..Usage::default() };
    rest.iter().for_each(|project| others.add(project));
    first.iter().cloned().chain((!rest.is_empty()).then_some(others)).collect()
}

fn largest_first(named: BTreeMap<String, Usage>) -> Vec<Usage> {
    let mut rows: Vec<_> = named.into_iter().map(|(name, usage)| Usage { name, ..usage }).collect();
    rows.sort_by(|one, other| other.vm_hours.total.total_cmp(&one.vm_hours.total));
    rows
}

impl Usage {
    fn add(&mut self, more: &Self) {
        self.vm_hours.add(&more.vm_hours);
        self.unpriced_vm_hours += more.unpriced_vm_hours;
        if let Some(money) = &more.money {
            self.money.get_or_insert_default().add(money);
        }
    }
}

impl Split {
    fn of([busy, booting, idle, lost]: [f64; 4]) -> Self {
        Self { busy, booting, idle, lost, total: busy + booting + idle + lost }
    }

    fn add(&mut self, more: &Self) {
        *self = Self::of([
            self.busy + more.busy,
            self.booting + more.booting,
            self.idle + more.idle,
            self.lost + more.lost,
        ]);
    }
}
