use std::{num::NonZeroU16, path::Path, time::Duration};

use chrono::TimeDelta;
use chrono_tz::Tz;
use spotrunner_job::{Failure, Outcome};
use spotrunner_status::{Cost, CostFilter, Prices, Usage};
use tempfile::TempDir;

use super::*;
use crate::{
    BuilderEnd, Claim, EndKind, FaultHook, JobHost,
    tests::{FIRST_BUILDER, FIRST_JOB},
};

mod keeping;
mod metering;
mod sizes;

/// Minutes after noon on 11 January 2027.
fn at(minute: i64) -> DateTime<Utc> {
    "2027-01-11T12:00:00Z".parse::<DateTime<Utc>>().unwrap() + TimeDelta::minutes(minute)
}

/// In memory, so that syncs cost nothing.
fn folder() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// As a manager does at its start.
fn start(folder: &Path, accounting: &Accounting, minute: i64) -> Store {
    // A process that another test is forking holds the lock for an instant.
    let opened = (0..100_000).map(|_| Store::open(folder, FaultHook::default()));
    let store = opened.into_iter().find(|store| !matches!(store, Err(StoreError::InUse))).unwrap().unwrap();
    store.keep_history(accounting, at(minute)).unwrap();
    store
}

/// One builder, whose record changes as the manager changes it.
struct Vm(BuilderRecord);

impl Vm {
    fn ordered(store: &Store, name: &str, minute: i64) -> Self {
        let first: BuilderRecord = serde_json::from_str(FIRST_BUILDER).unwrap();
        let (name, created_at) = (name.into(), at(minute));
        let mut vm = Self(BuilderRecord { name, created_at, access: None, uses: 0, end: None, ..first });
        vm.0.occupants.clear();
        vm.save(store, minute);
        vm
    }

    fn ready(&mut self, minute: i64) -> &mut Self {
        self.0.access = serde_json::from_str::<BuilderRecord>(FIRST_BUILDER).unwrap().access;
        self.0.idle_since = at(minute);
        self
    }

    fn claimed(&mut self, project: &str) -> &mut Self {
        self.0.uses += 1;
        let (claim, slot) =
            (Claim { job: crate::JobKey(self.0.uses.into()), attempt: 0 }, self.0.occupants.free_slot());
        let project = Some(project.into());
        self.0.occupants.push(crate::Occupant {
            claim,
            job_id: None,
            slot,
            protected: false,
            project,
            has_finished: false,
            name: "build".into(),
            held_until: None,
        });
        self
    }

    fn released(&mut self, minute: i64) -> &mut Self {
        self.0.occupants.remove(0);
        if self.0.occupants.is_empty() {
            self.0.idle_since = at(minute);
        }
        self
    }

    fn lost(&mut self, kind: EndKind, minute: i64) -> &mut Self {
        self.0.end = Some(BuilderEnd { kind, cause: String::new(), at: at(minute), diagnosis: None });
        self
    }

    fn save(&mut self, store: &Store, minute: i64) -> &mut Self {
        store.put_builder(&self.0, at(minute)).unwrap();
        self
    }

    fn remove(&self, store: &Store, minute: i64) {
        store.remove_builder(&self.0, at(minute)).unwrap();
    }
}

fn end_job(store: &Store, id: u64, minute: i64) {
    let entry = Some(JobEntry { id, ended_at: at(minute), ..JobEntry::default() });
    let record = JobRecord { entry, outcome: Some(Outcome::Success), ..JobRecord::default() };
    store.put(Table::Jobs, &id.to_string(), &record).unwrap();
    store.remove_job(crate::JobKey(id), Some(at(minute))).unwrap();
}

fn jobs(folder: &Path) -> Vec<JobEntry> {
    History::open(folder).unwrap().jobs(None).map(Result::unwrap).collect()
}

fn builders(folder: &Path) -> Vec<BuilderEntry> {
    History::open(folder).unwrap().builders(None).map(Result::unwrap).collect()
}

fn cost(folder: &Path, minute: i64) -> Cost {
    let filter = CostFilter { days: NonZeroU16::new(1000), ..CostFilter::default() };
    History::open(folder).unwrap().cost(&filter, None, at(minute)).unwrap()
}

/// Busy, booting, idle and lost.
fn minutes(usage: &Usage) -> [i64; 4] {
    usage.vm_hours.parts().map(|hours| (hours * 60.0).round() as i64)
}

fn named(rows: &[Usage]) -> Vec<(&str, [i64; 4])> {
    rows.iter().map(|usage| (usage.name.as_str(), minutes(usage))).collect()
}
