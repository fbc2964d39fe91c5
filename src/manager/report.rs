//! The loop's picture as gauges and as readiness.

use std::collections::BTreeMap;

use prometheus::IntGaugeVec;

use super::{Manager, jobs::Stage, lanes::Lane};
use crate::pool::{Removal, State};

const JOB_STATES: [&str; 3] = ["waiting", "running", "reporting"];
const BUILDER_STATES: [&str; 6] = ["booting", "idle", "busy", "unreachable", "deleting", "delete_stuck"];

impl Manager {
    pub(super) fn report(&self) {
        let jobs = self.jobs.values().map(|job| {
            let state = match job.stage {
                Stage::Taken { has_host: false } | Stage::Waiting(_) => "waiting",
                Stage::Taken { has_host: true } | Stage::Running => "running",
                Stage::Reporting { .. } => "reporting",
            };
            (job.lane.as_str(), state)
        });
        set_counts(&self.services.metrics.jobs, self.lanes.keys(), &JOB_STATES, jobs);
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
        set_counts(&self.services.metrics.builders, pools, &BUILDER_STATES, builders);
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

fn set_counts<'a>(
    gauge: &IntGaugeVec,
    pools: impl Iterator<Item = &'a String>,
    states: &[&'a str],
    members: impl Iterator<Item = (&'a str, &'a str)>,
) {
    let mut counts: BTreeMap<_, _> =
        pools.flat_map(|pool| states.iter().map(|state| ((pool.as_str(), *state), 0))).collect();
    members.for_each(|member| *counts.entry(member).or_default() += 1);
    // Resetting the gauge instead would let a scrape see it empty.
    for metric in prometheus::core::Collector::collect(gauge).iter().flat_map(|family| family.get_metric()) {
        if let [pool, state] = metric.get_label()
            && !counts.contains_key(&(pool.value(), state.value()))
        {
            let _ = gauge.remove_label_values(&[pool.value(), state.value()]);
        }
    }
    for ((pool, state), count) in counts {
        gauge.with_label_values(&[pool, state]).set(count);
    }
}
