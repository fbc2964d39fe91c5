use spotrunner_sizing::{Measures, Run, RunEnd, Usage};
use spotrunner_status::{PoolSizes, SizeFilter, SizeReport};

use super::*;

fn entry(name: &str) -> JobEntry {
    let machine = JobMachine {
        zone: String::new(),
        size: "default".into(),
        machine_type: "n2-standard-8".into(),
        spot: true,
        slots: 1,
    };
    let (pool, name) = ("pool".into(), name.into());
    JobEntry { pool, name, placed_at: Some(at(0)), ended_at: at(60), machine: Some(machine), ..JobEntry::default() }
}

/// Of an hour.
fn run_job(store: &Store, name: &str, millicores: u32, end: RunEnd, protected: bool) {
    let (measures, mut entry) = (Some(Measures::steady(3_600_000, millicores, 500)), entry(name));
    entry.note_usage(Some(&Usage { measures: measures.clone(), ..Usage::default() }));
    let run = Run { end, protected, machine_type: "n2-standard-8".into(), slots: 1, measures, was_raised: false };
    let record = JobRecord { entry: Some(entry), outcome: Some(Outcome::Success), ..JobRecord::default() };
    store.put_job_row(JobKey(1), &record, Some(&run)).unwrap();
    store.remove_job(JobKey(1), None).unwrap();
}

fn pool(sizes: &[(&str, &str)], is_auto: bool) -> Accounting {
    let machine_types = sizes.iter().map(|(name, it)| (name.to_string(), vec![it.to_string()])).collect();
    let pool = PoolSizes { machine_types, is_auto, slots: 1, ..PoolSizes::default() };
    Accounting { pools: [("pool".into(), pool)].into(), ..Accounting::default() }
}

#[test]
fn runs_give_way_only_to_their_own_kind_and_outlast_a_restart() {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    run_job(&store, "test 1/2", 1, RunEnd::Passed, true);
    run_job(&store, "test 2/2", 2, RunEnd::OutOfMemory, false);
    (100..160).for_each(|millicores| run_job(&store, "test", millicores, RunEnd::Passed, false));
    run_job(&store, "other", 3, RunEnd::Passed, false);
    drop(store);
    let runs = start(folder.path(), &Accounting::default(), 61).runs_of(&entry("test 7/9")).unwrap();
    let kept = runs.iter().map(|run| run.measures.as_ref().unwrap().mean_millicores);
    assert_eq!(Vec::from_iter(kept), Vec::from_iter((110..160).rev().chain([2, 1])));
}

#[test]
fn a_write_that_is_repeated_stores_its_run_once() {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    let record = JobRecord { entry: Some(entry("test")), outcome: Some(Outcome::Success), ..JobRecord::default() };
    (0..3).for_each(|_| store.put_job_row(JobKey(1), &record, Some(&Run::default())).unwrap());
    assert_eq!(store.runs_of(&entry("test")).unwrap().len(), 1);
}

#[test]
fn the_report_proposes_sizes_where_there_are_none_and_prices_the_saving() {
    let folder = folder();
    let store = start(folder.path(), &pool(&[("default", "template")], false), 0);
    (0..6).for_each(|shard| run_job(&store, &format!("lint {shard}/6"), 500, RunEnd::Passed, false));
    run_job(&store, "build", 8000, RunEnd::Passed, false);
    let report = |config: Option<&Accounting>| -> SizeReport {
        History::open(folder.path()).unwrap().sizes(&SizeFilter::default(), config, at(61)).unwrap()
    };
    let advice = |report: &SizeReport| {
        let jobs = report
            .jobs
            .iter()
            .map(|job| format!("{} {} {:.2} {} {:.2}", job.name, job.runs, job.cost, job.would_do, job.saving));
        Vec::from_iter(jobs).join(", ")
    };
    let unpriced = report(None);
    assert_eq!(advice(&unpriced), "lint 6 73.74 highcpu-2 60.13, build 1 12.29 default 0.00");
    assert!(unpriced.proposals[0].toml.ends_with("[runners.spotrunner.sizes]\n      highcpu-2 = [\"n2-highcpu-2\"]\n"));

    let spot = [("n2-standard-8".into(), 1.0), ("e2-medium".into(), 0.25)].into();
    let prices = Prices { spot, ..Prices::default() };
    let sized = |is_auto| Accounting {
        prices: prices.clone(),
        ..pool(&[("default", "n2-standard-8"), ("small", "e2-medium")], is_auto)
    };
    let priced = report(Some(&sized(false)));
    assert_eq!((advice(&priced).as_str(), priced.unit()), ("lint 6 6.00 small 4.50, build 1 1.00 default 0.00", "USD"));
    assert!(priced.proposals[0].toml.ends_with("size = \"auto\"\n") && report(Some(&sized(true))).proposals.is_empty());
}
