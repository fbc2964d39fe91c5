//! What must hold of each job once a run is over.

use super::{
    gitlab::{Job, Status},
    world::State,
};

impl State {
    pub fn judge(&mut self) {
        for (id, job) in self.jobs.clone() {
            let log = String::from_utf8_lossy(&job.log).into_owned();
            if let Err(fault) = check_end(&job, &log).and_then(|()| check_log(&job, &log)) {
                self.require(false, || format!("job {id} {fault}; its log:\n{log}"));
            }
            self.count(match job.status {
                Status::Running | Status::Canceling => "jobs lost before they were stored",
                Status::Success => "jobs succeeded",
                Status::Failed("runner_system_failure") => "jobs failed by a fault",
                _ => "jobs failed by script, timed out or canceled",
            });
            if job.scripts_started > 1 {
                self.count("jobs rerun");
            } else if log.contains("moves to another builder") {
                self.count("jobs moved");
            }
        }
    }
}

fn check_end(job: &Job, log: &str) -> Result<(), String> {
    let is_justified = match job.status {
        Status::Pending => false,
        Status::Running | Status::Canceling => !job.is_owed,
        Status::Canceled => true,
        Status::Success => job.finished_by.is_some() && !job.fails,
        Status::Failed("script_failure") => job.finished_by.is_some() && job.fails,
        Status::Failed("job_execution_timeout") => job.may_time_out,
        Status::Failed("runner_system_failure") if log.contains("within max_wait") => true,
        // A fault before the script is a reason to move, and one after it a reason to rerun if asked.
        Status::Failed("runner_system_failure") => {
            let could_go_on = job.reruns && !job.is_local && !job.uploads && log.matches("runs again").count() < 2;
            job.is_harmed && log.contains("fetching") && !could_go_on
        }
        Status::Failed(_) => false,
    };
    if is_justified { Ok(()) } else { Err(format!("is {:?} for no good reason", job.status)) }
}

/// Between the manager's own lines stands each attempt's output, with nothing lost, doubled or mixed.
fn check_log(job: &Job, log: &str) -> Result<(), String> {
    if log.is_empty() {
        return if job.is_owed && job.status != Status::Canceled { Err("has no log".into()) } else { Ok(()) };
    }
    if !log.starts_with("Running with")
        || log.matches("Running with").count() > 1
        || log.matches("Job failed").count() > 1
    {
        return Err("has a missing or doubled line of the manager's".into());
    }
    // Each hostile builder gets the same slack past the limit of 8 KiB.
    if log.len() > (12 + 16 * job.spools.len().max(1)) * 1024 {
        return Err("has a log far past output_limit".into());
    }
    let attempts: Vec<_> = log.split("\nUsing ").skip(1).collect();
    if job.status != Status::Canceled && job.spools.keys().any(|attempt| *attempt as usize >= attempts.len()) {
        return Err("does not name each of its builders".into());
    }
    for (attempt, text) in (0..).zip(&attempts) {
        let lines = text.split_inclusive('\n').filter(|line| line.starts_with('@'));
        // A hostile builder's own bytes follow the honest ones.
        let shown: String = lines.map(|line| line.split('!').next().unwrap_or_default()).collect();
        let written = String::from_utf8_lossy(job.spools.get(&attempt).map_or(&[], Vec::as_slice));
        let is_told_by_agent = matches!(job.status, Status::Success | Status::Failed("script_failure"));
        let must_be_whole = is_told_by_agent && attempt as usize == attempts.len() - 1;
        if !written.starts_with(shown.trim_end_matches('\n')) || (must_be_whole && shown != written) {
            return Err(format!("shows other output than attempt {attempt} wrote"));
        }
    }
    Ok(())
}
