//! The keys of `[spotrunner]` about history and cost.

use std::collections::{BTreeMap, BTreeSet};

use spotrunner_cloud::region_of;
use spotrunner_sizing::Wish;
use spotrunner_status::{Accounting, PoolSizes, Prices, RegionPrices};

use super::{machine_types, schedule, selections::is_region};
use crate::{
    Runner,
    reader::{findings::suggestion, table::Table},
};

const MOST_DAYS: u32 = 3650;
const LONGEST_CURRENCY: usize = 16;
/// Far above any VM's price in any currency, and far below where a sum would overflow.
const HIGHEST_PRICE: f64 = 1e9;

pub(crate) fn read(own: &Table<'_>, runners: &[Runner]) -> Accounting {
    let usual = Accounting::default();
    let mut pools = runners.iter().filter_map(|runner| runner.pool.as_ref());
    let zone = match own.in_use("time_zone") {
        Some(_) => schedule::zone(own, "time_zone"),
        None => pools.find_map(|pool| Some(pool.policy.schedule.sections().first()?.zone)).unwrap_or(usual.zone),
    };
    let bounded = |key, most: u32| {
        let count = u32::try_from(own.integer(key)?).ok().filter(|count| (1..=most).contains(count));
        own.at(key).accept(count.ok_or_else(|| format!("write a number from 1 to {most}")))
    };
    Accounting {
        zone,
        pools: runners.iter().filter_map(|runner| Some((runner.id.to_string(), sizes_of(runner)?))).collect(),
        prices: prices(&own.table("prices"), runners),
        days: bounded("history_days", MOST_DAYS).unwrap_or(usual.days),
        rows: bounded("history_rows", 10 * usual.rows).unwrap_or(usual.rows),
    }
}

fn sizes_of(runner: &Runner) -> Option<PoolSizes> {
    let policy = &runner.pool.as_ref()?.policy;
    let limits = || runner.job.docker.iter().flat_map(|docker| [&docker.resources, &docker.service_resources]);
    Some(PoolSizes {
        machine_types: policy.sizes.all().iter().map(|size| (size.name.clone(), size.machine_types.clone())).collect(),
        is_auto: policy.sizes.usual == Wish::Auto,
        slots: policy.slots,
        least_cores: limits().flat_map(|limit| limit.nano_cpus).max().unwrap_or(0) as f64 / 1e9,
        least_memory_mib: (limits().flat_map(|limit| limit.memory_bytes).max().unwrap_or(0).max(0) >> 20) as u32,
    })
}

fn prices(table: &Table<'_>, runners: &[Runner]) -> Prices {
    let currency = table.parsed("currency", |text| {
        let is_short = text.chars().count() <= LONGEST_CURRENCY && !text.contains(char::is_control);
        is_short.then(|| text.into()).ok_or(format!(r#"write at most {LONGEST_CURRENCY} characters, such as "EUR""#))
    });
    Prices {
        currency: currency.unwrap_or(Prices::default().currency),
        spot: by_machine_type(table, "spot"),
        standard: by_machine_type(table, "standard"),
        regions: by_region(table, runners),
    }
}

fn by_region(table: &Table<'_>, runners: &[Runner]) -> BTreeMap<String, RegionPrices> {
    let (mut regions, written) = (BTreeMap::new(), table.named_tables("regions"));
    let placements = runners.iter().flat_map(|runner| &runner.pool).flat_map(|pool| &pool.policy.placements);
    let used = BTreeSet::from_iter(placements.map(|placement| region_of(&placement.zone)));
    let is_unpriced = |region: &&str| !written.iter().any(|(name, _)| name.trim().eq_ignore_ascii_case(region));
    for (name, own) in &written {
        let name = name.trim().to_lowercase();
        // Another manager's config may need it, so only a likely slip is named. Regions differ by their numbers.
        let area = |region: &str| region.trim_end_matches(char::is_numeric).to_owned();
        let hint = suggestion(&name, used.iter().copied().filter(is_unpriced).filter(|it| area(it) != area(&name)));
        if !hint.is_empty() && !used.contains(name.as_str()) {
            own.place.warn(format!("no pool is in this region, so these prices are never used{hint}"));
        }
        let prices = RegionPrices { spot: by_machine_type(own, "spot"), standard: by_machine_type(own, "standard") };
        if !is_region(&name) {
            own.place.error("write a region, such as europe-north1, and not a zone");
        } else if regions.insert(name, prices).is_some() {
            own.place.error("this region has prices already, in other letter case; keep one of them");
        }
    }
    regions
}

fn by_machine_type(table: &Table<'_>, key: &str) -> BTreeMap<String, f64> {
    let written = table.map(key, |value| {
        let price = Some(value.number()?).filter(|price| *price <= HIGHEST_PRICE);
        let price = value.place.accept(price.ok_or("write the price of one VM for one hour"))?;
        Some((price, value.place.clone()))
    });
    let mut prices = BTreeMap::new();
    for (machine_type, (price, place)) in written {
        machine_types::doubt(&place, &machine_type.trim().to_lowercase(), "this price is never used");
        if prices.insert(machine_type.trim().to_lowercase(), price).is_some() {
            place.error("this machine type has a price already, in other letter case; keep one of them");
        }
    }
    prices
}
