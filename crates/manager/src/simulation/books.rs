//! What must hold of the history once a run is over.

use std::{collections::BTreeMap, path::Path, time::Duration};

use spotrunner_status::CostFilter;
use spotrunner_store::{BuilderEntry, History, JobEntry, builders_in};

use super::{gitlab::Status, world::State};

impl State {
    pub fn audit(&mut self, folder: &Path) {
        let history = History::open(folder).unwrap();
        let jobs: Vec<_> = history.jobs(None).map(Result::unwrap).collect();
        let builders: Vec<_> = history.builders(None).map(Result::unwrap).collect();
        self.audit_jobs(&jobs);
        let live: Vec<_> = builders_in(folder).unwrap().into_iter().map(|record| record.name.to_string()).collect();
        self.audit_builders(&builders, &live);
        let by_builder: f64 = builders.iter().map(|builder| lifetime(builder).as_secs_f64()).sum();
        let now = self.now() + self.clock_error;
        let by_day = history.cost(&CostFilter::default(), None, now).unwrap().total.vm_hours.total * 3600.0;
        let agree = !live.is_empty() || (by_builder - by_day).abs() < 1.0;
        self.require(agree, || format!("the builders have {by_builder} s, and the days {by_day} s"));
    }

    fn audit_jobs(&mut self, entries: &[JobEntry]) {
        for (id, job) in self.jobs.clone() {
            let found: Vec<_> = entries.iter().filter(|entry| entry.id == id).collect();
            let is_true = match found[..] {
                [] => job.log.is_empty(),
                [entry] => {
                    let times = [Some(entry.taken_at), entry.placed_at, entry.started_at, Some(entry.ended_at)];
                    let has_outcome = match job.status {
                        Status::Success => entry.outcome == "success" && entry.started_at.is_some(),
                        Status::Failed("script_failure") => ["script", "configuration"].contains(&&*entry.outcome),
                        Status::Failed("runner_system_failure") => entry.outcome == "system",
                        _ => true,
                    };
                    let has_attempts = job.finished_by.is_none_or(|attempt| attempt < entry.attempts);
                    has_outcome && has_attempts && times.iter().flatten().is_sorted()
                }
                _ => false,
            };
            self.require(is_true, || format!("job {id} is {:?}, and the history has {found:?}", job.status));
        }
    }

    fn audit_builders(&mut self, entries: &[BuilderEntry], live: &[String]) {
        let by_name: BTreeMap<_, _> = entries.iter().map(|entry| (&entry.name, entry)).collect();
        self.require(by_name.len() == entries.len(), || "a builder is in the history twice".into());
        let is_recorded = |name: &String| by_name.contains_key(name) || live.contains(name);
        let mut used = self.hosts.iter().filter(|(_, host)| !host.is_local).map(|(name, _)| name);
        let missing = used.find(|name| !is_recorded(name)).cloned();
        self.require(missing.is_none(), || format!("the history lacks {missing:?}"));
        for entry in entries {
            let span = entry.ended_at.and_then(|end| (end - entry.created_at).to_std().ok());
            let fits = span.is_some_and(|span| lifetime(entry) <= span + Duration::from_millis(1));
            self.require(fits && entry.ending.is_some(), || format!("the history has {entry:?}"));
        }
    }
}

fn lifetime(builder: &BuilderEntry) -> Duration {
    builder.booting + builder.busy + builder.idle + builder.lost + builder.deleting
}
