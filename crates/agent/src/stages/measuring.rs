//! Starts the job's meter, and ends its log with what that found.

use std::{path::Path, thread};

use spotrunner_job::{Failure, Resources};
use spotrunner_sizing::{MemoryLimit, Usage};

use super::Stages;
use crate::{
    executor::Context,
    fault::Fault,
    host::{has_a_socket, mounts_the_socket},
    kernel,
    log::{Log, LogWriter},
    usage::{Allowance, Amount, Source, Summary},
};

/// To ask Docker would slow every job's start.
const USUAL_DOCKER_ROOT: &str = "/var/lib/docker";

impl Stages {
    /// A shell on the manager's own host is not measured, since nothing holds its work together.
    pub(super) fn start_meter(&self) {
        let Context { job, lease, meter, .. } = &*self.context;
        let disk = match &job.settings.docker {
            Some(_) => lease.as_ref().and_then(|lease| lease.docker_root.clone()).unwrap_or(USUAL_DOCKER_ROOT.into()),
            None if job.identity.has_own_host || job.identity.builder_slot.is_some() => {
                Path::new(&job.folders.builds).ancestors().find(|it| it.exists()).unwrap_or("/".as_ref()).into()
            }
            None => return,
        };
        meter.start(Some(disk), lease.clone());
        if let Some(folder) = self.context.shells_cgroup() {
            meter.watch(String::new(), Source::of_cgroup(folder));
        }
    }

    /// Whether the job that ended with this fault is left to the manager, which gives its next run more memory.
    pub fn is_outgrown(&self, fault: &Fault) -> bool {
        self.context.assignment.sizing.may_grow
            && self.context.meter.out_of_memory() == Some(MemoryLimit::Machine)
            && matches!(fault.reason, Failure::Script | Failure::System)
    }

    pub fn sum_up(&self, log: &Log) -> Option<Usage> {
        let (mut usage, share_of_builder) = self.context.meter.read()?;
        let has_socket = match &self.context.job.settings.docker {
            Some(settings) => mounts_the_socket(settings),
            None => self.context.lease.is_some() && has_a_socket(),
        };
        usage.measures = usage.measures.filter(|_| !has_socket && self.script_began);
        let unseen = match has_socket {
            true => "the job can start work through Docker's socket",
            false => "its cgroups cannot be read",
        };
        let sizing = &self.context.assignment.sizing;
        let script = &self.context.meter.script_measures();
        let summary = Summary { usage: &usage, script, had: self.allowance(), sizing, share_of_builder, unseen };
        summary.lack_of_memory().filter(|_| !self.context.explain_kill()).iter().for_each(|text| log.error(text));
        if self.script_began {
            log.line(summary.figures());
            summary.advice().iter().for_each(|advice| log.line(advice));
        }
        Some(usage)
    }

    fn allowance(&self) -> Allowance {
        let job = &self.context.job;
        let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
        let memory = self.context.cgroup().and_then(|it| it.share_bytes()).unwrap_or_else(kernel::memory_bytes);
        let machine = Amount { cores, memory_mib: memory >> 20 };
        let limits = |resources: &Resources| {
            let [nanos, bytes] = [resources.nano_cpus, resources.memory_bytes].map(|it| it.filter(|it| *it > 0));
            let cores = nanos.map_or(f64::INFINITY, |nanos| nanos as f64 / 1e9);
            let cores = resources.cpuset_cpus.as_deref().and_then(count_of_cpus).map_or(cores, |set| cores.min(set));
            machine.least(Amount { cores, memory_mib: bytes.map_or(u64::MAX, |bytes| bytes.unsigned_abs() >> 20) })
        };
        let [script, service] = match &job.settings.docker {
            Some(docker) => [limits(&docker.resources), limits(&docker.service_resources)],
            None => [machine; 2],
        };
        let services = job.services.len();
        let in_all = machine.least(Amount {
            cores: script.cores + service.cores * services as f64,
            memory_mib: script.memory_mib + service.memory_mib * services as u64,
        });
        Allowance { machine, script, in_all, is_shared: !job.identity.has_own_host }
    }
}

/// Of a list such as `0-2,5`.
fn count_of_cpus(list: &str) -> Option<f64> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(f64::from(last.trim().parse::<u16>().ok()?.checked_sub(first.trim().parse().ok()?)?) + 1.0)
    };
    list.split(',').map(count).sum()
}

#[test]
fn a_set_of_cpus_is_counted() {
    assert_eq!(["0", "0-2,5", "", "3-1"].map(count_of_cpus), [Some(1.0), Some(4.0), None, None]);
}
