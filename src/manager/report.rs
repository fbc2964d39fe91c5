//! The loop's picture as gauges and as readiness.

use std::collections::BTreeMap;

use prometheus::IntGaugeVec;

use super::{Manager, jobs::Stage, lanes::Lane};
use crate::pool::{Removal, State};

const JOB_STATES: [&str; 3] = ["waiting", "running", "reporting"];
const BUILDER_STATES: [&str; 6] = ["booting", "idle", "busy", "unreachable", "deleting", "delete_stuck"];

impl Manager {
    pub(super) fn report(&mut self) {
        let jobs = self.jobs.values().map(|job| {
            let state = match job.stage {
                Stage::Taken { has_host: false } | Stage::Waiting(_) => "waiting",
                Stage::Taken { has_host: true } | Stage::Running => "running",
                Stage::Reporting { .. } => "reporting",
            };
            (job.lane.as_str(), state)
        });
        self.shown_jobs.update(&self.services.metrics.jobs, self.lanes.keys(), &JOB_STATES, jobs);
        let builders = self.builders.values().map(|builder| {
            let state = match builder.state() {
                State::Ordered { .. } | State::Booting => "booting",
                State::Idle { .. } => "idle",
                State::Busy | State::Settling => "busy",
                State::Unreachable => "unreachable",
                State::Deleting(removal) if removal == Removal::Stuck || builder.fate.is_delete_failing() => {
                    "delete_stuck"
                }
                State::Deleting(_) => "deleting",
            };
            (builder.record.pool.as_str(), state)
        });
        let pools = self.lanes.iter().filter(|(_, lane)| lane.runner.pool.is_some()).map(|(id, _)| id);
        self.shown_builders.update(&self.services.metrics.builders, pools, &BUILDER_STATES, builders);
    }

    /// The port is open to all, so the reasons are general; the log has the details.
    pub(super) fn readiness(&self) -> Result<(), String> {
        if self.stop.is_some() {
            return Err("stopping".into());
        }
        if !self.disk_has_room {
            return Err("the state folder's disk is full or failing".into());
        }
        let trouble = |lane: &Lane| match &lane.hold {
            _ if lane.poller.problem.is_some() => {
                Some(format!("{}: GitLab is unreachable or rejects the token", lane.runner.id))
            }
            Some(hold) if hold.is_fault() && lane.room == 0 => Some(format!("{}: no VM can be had", lane.runner.id)),
            _ => None,
        };
        let troubles: Option<Vec<_>> = self.lanes.values().filter(|lane| !lane.is_retired).map(trouble).collect();
        troubles.map_or(Ok(()), |troubles| Err(format!("no runner can work ({})", troubles.join("; "))))
    }
}

/// A gauge's values by pool and state, as last set.
#[derive(Default)]
pub struct Shown(BTreeMap<(String, &'static str), i64>);

impl Shown {
    fn update<'a>(
        &mut self,
        gauge: &IntGaugeVec,
        pools: impl Iterator<Item = &'a String>,
        states: &[&'static str],
        members: impl Iterator<Item = (&'a str, &'static str)>,
    ) {
        let mut counts: BTreeMap<_, _> =
            pools.flat_map(|pool| states.iter().map(|state| ((pool.as_str(), *state), 0))).collect();
        members.for_each(|member| *counts.entry(member).or_default() += 1);
        if self
            .0
            .iter()
            .map(|((pool, state), count)| ((pool.as_str(), *state), *count))
            .eq(counts.iter().map(|(labels, count)| (*labels, *count)))
        {
            return;
        }
        // Resetting the gauge instead would let a scrape see it empty.
        for (pool, state) in self.0.keys().filter(|(pool, state)| !counts.contains_key(&(pool.as_str(), *state))) {
            let _ = gauge.remove_label_values(&[pool.as_str(), state]);
        }
        counts.iter().for_each(|((pool, state), count)| gauge.with_label_values(&[pool, state]).set(*count));
        self.0 = counts.into_iter().map(|((pool, state), count)| ((pool.into(), state), count)).collect();
    }
}
