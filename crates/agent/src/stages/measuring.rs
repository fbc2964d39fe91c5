//! Starts the job's meter, and ends its log with what that found.

use std::{path::Path, thread};

use spotrunner_job::Failure;
use spotrunner_sizing::{MemoryLimit, Usage};

use super::Stages;
use crate::{
    executor::Context,
    fault::Fault,
    host::{SOCKETS, mounts_the_socket},
    kernel,
    log::{Log, LogWriter},
    usage::{Allowance, Source, Summary},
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
            meter.watch(String::new(), Source::CgroupV2(folder));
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
            None => self.context.lease.is_some() && SOCKETS.iter().any(|socket| Path::new(socket).exists()),
        };
        usage.measures = usage.measures.filter(|_| !has_socket && self.script_began);
        let unseen = match has_socket {
            true => "the job can start work through Docker's socket",
            false => "the cgroups of its containers cannot be read",
        };
        let sizing = &self.context.assignment.sizing;
        let summary = Summary { usage: &usage, had: self.allowance(), sizing, share_of_builder, unseen };
        summary.lack_of_memory().filter(|_| !self.context.explain_kill()).iter().for_each(|text| log.error(text));
        if self.script_began {
            log.line(summary.figures());
            summary.advice().iter().for_each(|advice| log.line(advice));
        }
        Some(usage)
    }

    fn allowance(&self) -> Allowance {
        let job = &self.context.job;
        // Of all the job's containers together, unless one has no limit.
        let cap = |limit: fn(&spotrunner_job::Resources) -> Option<i64>| {
            let docker = job.settings.docker.as_ref()?;
            let services = job.services.iter().map(|_| limit(&docker.service_resources));
            services.chain([limit(&docker.resources)]).map(|it| it.filter(|it| *it > 0)).sum::<Option<i64>>()
        };
        let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
        let memory = self.context.cgroup().and_then(|it| it.share_bytes()).unwrap_or_else(kernel::memory_bytes);
        let capped_cores = cap(|it| it.nano_cpus).map(|nanos| nanos as f64 / 1e9).filter(|cap| *cap < cores);
        let capped_memory = cap(|it| it.memory_bytes).map(i64::unsigned_abs).filter(|cap| *cap < memory);
        Allowance {
            cores: capped_cores.unwrap_or(cores),
            memory_mib: capped_memory.unwrap_or(memory) >> 20,
            are_cores_capped: capped_cores.is_some(),
            is_memory_capped: capped_memory.is_some(),
            is_shared: !job.identity.has_own_host,
        }
    }
}
