//! Adds VM time up into a [`Cost`].

use std::{collections::BTreeMap, ops::RangeInclusive};

use chrono::NaiveDate;
use chrono_tz::Tz;

use crate::{Cost, CostFilter, Grouping, Portion, Prices, Split, Unpriced, Usage};

const MOST_PROJECTS: usize = 1000;
const MOST_ROWS: usize = 20_000;
/// Job names can be generated. Those past this many are summed for their project.
const MOST_JOBS: usize = 20_000;
const LEFT_OUT: [&str; 7] =
    ["network", "disks", "external addresses", "GPUs", "image licences", "cache storage", "the manager's own host"];

/// One kind of machine's time on one day.
#[derive(Clone, Copy)]
pub struct Spent<'a> {
    pub day: NaiveDate,
    pub pool: &'a str,
    pub machine_type: &'a str,
    pub spot: bool,
    /// Empty for time without a job.
    pub project: &'a str,
    /// Each is empty if it is not known.
    pub region: &'a str,
    pub job: &'a str,
    /// Busy, booting, idle and lost.
    pub millis: [i64; 4],
}

pub struct Tally<'a> {
    range: RangeInclusive<NaiveDate>,
    zone: Tz,
    prices: &'a Prices,
    by: Option<Grouping>,
    shares_idle: bool,
    total: Usage,
    pools: BTreeMap<String, Usage>,
    days: BTreeMap<String, Usage>,
    /// By pool, and then by project and job. Jobs are told apart only if they are asked for.
    users: BTreeMap<String, BTreeMap<(String, String), Usage>>,
    jobs: usize,
    unpriced: BTreeMap<(String, bool), f64>,
    spot_saving: Option<f64>,
}

impl<'a> Tally<'a> {
    pub fn new(filter: &CostFilter, today: NaiveDate, zone: Tz, prices: &'a Prices) -> Self {
        let (total, pools, days, users, jobs, unpriced) = Default::default();
        let (range, by, shares_idle) = (filter.range(today), filter.by, filter.share_idle == Some(true));
        let spot_saving = (!prices.is_empty()).then_some(0.0);
        Self { range, zone, prices, by, shares_idle, total, pools, days, users, jobs, unpriced, spot_saving }
    }

    pub fn add(&mut self, spent: &Spent<'_>) {
        let hours = spent.millis.map(|millis| millis as f64 / 3_600_000.0);
        let price_of = |spot| self.prices.hourly_in(spent.region, spent.machine_type, spot);
        let (vm_hours, price) = (Split::of(hours), price_of(spent.spot));
        let portion = Portion { vm_hours: vm_hours.total, money: vm_hours.total * price.unwrap_or(0.0) };
        let (spot, standard) = if spent.spot { (portion, Portion::default()) } else { (Portion::default(), portion) };
        let more = Usage {
            name: String::new(),
            vm_hours,
            money: price.map(|price| Split::of(hours.map(|hours| hours * price))),
            unpriced_vm_hours: if price.is_none() { vm_hours.total } else { 0.0 },
            spot,
            standard,
        };
        if spent.spot {
            let saving = price.and(price_of(false)).map(|full| full * (vm_hours.total - vm_hours.lost) - spot.money);
            self.spot_saving = self.spot_saving.zip(saving).map(|(sum, more)| sum + more);
        }
        if price.is_none() {
            *self.unpriced.entry((spent.machine_type.into(), spent.spot)).or_default() += vm_hours.total;
        }
        self.total.add(&more);
        self.pools.entry(spent.pool.into()).or_default().add(&more);
        self.days.entry(spent.day.to_string()).or_default().add(&more);
        let users = self.users.entry(spent.pool.into()).or_default();
        let mut user =
            (spent.project.to_owned(), if self.by == Some(Grouping::Job) { spent.job } else { "" }.to_owned());
        if !user.1.is_empty() && !users.contains_key(&user) {
            self.jobs += 1;
            user.1 = if self.jobs > MOST_JOBS { "(other jobs)".into() } else { user.1 };
        }
        users.entry(user).or_default().add(&more);
    }

    pub fn finish(mut self) -> Cost {
        self.users.values_mut().filter(|_| self.shares_idle).for_each(share_idle);
        let sum_by = |name: fn(&str, &str) -> String| {
            let users = self.users.values().flatten();
            largest_first(users.map(|((project, job), usage)| match project.as_str() {
                "" => ("(no project)".into(), usage),
                project => (name(project, job), usage),
            }))
        };
        let (projects, pools) = (sum_by(|project, _| project.into()), largest_first(named(&self.pools)));
        let days = Vec::from_iter(named(&self.days).map(|(name, usage)| Usage { name, ..usage.clone() }));
        let rows = match self.by {
            None => Vec::new(),
            Some(Grouping::Project) => projects.clone(),
            Some(Grouping::Pool) => pools.clone(),
            Some(Grouping::Day) => days.clone(),
            Some(Grouping::Group) => {
                sum_by(|project, _| project.rsplit_once('/').map_or("(no group)", |it| it.0).into())
            }
            Some(Grouping::Job) => {
                sum_by(|project, job| format!("{project}: {}", if job.is_empty() { "(unknown job)" } else { job }))
            }
        };
        let unpriced = |((machine_type, spot), vm_hours)| Unpriced { machine_type, spot, vm_hours };
        Cost {
            from: *self.range.start(),
            until: *self.range.end(),
            time_zone: self.zone.name().into(),
            currency: (!self.prices.is_empty()).then(|| self.prices.currency.clone()),
            total: Usage { name: "total".into(), ..self.total },
            pools,
            projects: first_projects(&projects, MOST_PROJECTS),
            days,
            by: self.by,
            rows: first(&rows, MOST_ROWS, "(others)"),
            share_idle: self.shares_idle,
            spot_saving: self.spot_saving,
            unpriced: self.unpriced.into_iter().map(unpriced).collect(),
            left_out: LEFT_OUT.map(String::from).into(),
        }
    }
}

impl Cost {
    /// Adds another manager's report on the same days, in the same currency.
    pub fn add(&mut self, other: &Self) {
        let merged =
            |own: &[Usage], more: &[Usage]| largest_first(own.iter().chain(more).map(|it| (it.name.clone(), it)));
        let in_order = |mut rows: Vec<Usage>| {
            rows.sort_by(|one, other| one.name.cmp(&other.name));
            rows
        };
        let saving = |cost: &Self| if cost.total.spot.vm_hours > 0.0 { cost.spot_saving } else { Some(0.0) };
        self.currency = self.currency.take().or(other.currency.clone());
        self.spot_saving =
            saving(self).zip(saving(other)).filter(|_| self.currency.is_some()).map(|(own, more)| own + more);
        self.total.add(&other.total);
        self.pools = merged(&self.pools, &other.pools);
        self.projects = merged(&self.projects, &other.projects);
        self.days = in_order(merged(&self.days, &other.days));
        self.rows = if self.by == Some(Grouping::Day) { self.days.clone() } else { merged(&self.rows, &other.rows) };
        for more in &other.unpriced {
            match self.unpriced.iter_mut().find(|own| (&own.machine_type, own.spot) == (&more.machine_type, more.spot))
            {
                Some(own) => own.vm_hours += more.vm_hours,
                None => self.unpriced.push(more.clone()),
            }
        }
    }
}

/// Over the whole period, since a day off has idle time and nobody to share it. A pool that nobody used keeps its own.
fn share_idle(users: &mut BTreeMap<(String, String), Usage>) {
    let used: f64 = users.iter().filter(|((project, _), _)| !project.is_empty()).map(|(_, it)| it.vm_hours.total).sum();
    let Some(spare) = (used > 0.0).then(|| users.remove(&Default::default())).flatten() else { return };
    users.values_mut().for_each(|usage| usage.add_share(&spare, usage.vm_hours.total / used));
}

/// The rest are summed in one more, so that the rows still add up to the total.
pub fn first_projects(projects: &[Usage], most: usize) -> Vec<Usage> {
    first(projects, most, "(other projects)")
}

fn first(rows: &[Usage], most: usize, rest_name: &str) -> Vec<Usage> {
    let (first, rest) = rows.split_at(most.min(rows.len()));
    let mut others = Usage { name: rest_name.into(), ..Usage::default() };
    rest.iter().for_each(|row| others.add(row));
    first.iter().cloned().chain((!rest.is_empty()).then_some(others)).collect()
}

fn named(sums: &BTreeMap<String, Usage>) -> impl Iterator<Item = (String, &Usage)> {
    sums.iter().map(|(name, usage)| (name.clone(), usage))
}

/// Sums those that have one name.
fn largest_first<'u>(parts: impl Iterator<Item = (String, &'u Usage)>) -> Vec<Usage> {
    let mut sums = BTreeMap::<String, Usage>::new();
    parts.for_each(|(name, usage)| sums.entry(name).or_default().add(usage));
    let mut rows: Vec<_> = sums.into_iter().map(|(name, usage)| Usage { name, ..usage }).collect();
    rows.sort_by(|one, other| other.vm_hours.total.total_cmp(&one.vm_hours.total));
    rows
}

impl Usage {
    fn add(&mut self, more: &Self) {
        self.add_share(more, 1.0);
    }

    fn add_share(&mut self, more: &Self, share: f64) {
        self.vm_hours.add(&more.vm_hours, share);
        self.unpriced_vm_hours += share * more.unpriced_vm_hours;
        if let Some(money) = &more.money {
            self.money.get_or_insert_default().add(money, share);
        }
        for (own, more) in [(&mut self.spot, more.spot), (&mut self.standard, more.standard)] {
            (own.vm_hours, own.money) = (own.vm_hours + share * more.vm_hours, own.money + share * more.money);
        }
    }
}

impl Split {
    fn of([busy, booting, idle, lost]: [f64; 4]) -> Self {
        Self { busy, booting, idle, lost, total: busy + booting + idle + lost }
    }

    fn add(&mut self, more: &Self, share: f64) {
        let (own, more) = (self.parts(), more.parts());
        *self = Self::of(std::array::from_fn(|part| own[part] + share * more[part]));
    }
}

#[cfg(test)]
mod tests;
