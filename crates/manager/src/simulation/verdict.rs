//! What must hold of each job once a run is over.

use super::{
    gitlab::{SimulatedJob, Status},
    world::State,
};

impl State {
    pub fn judge(&mut self) {
        for (id, job) in self.jobs.clone() {
            let log = String::from_utf8_lossy(&job.log).into_owned();
            if let Err(fault) =
                check_end(&job, &log, self.was_hindered, self.setup.size.is_some()).and_then(|()| check_log(&job, &log))
            {
                self.require(false, || format!("job {id} {fault}; its log:\n{log}"));
            }
            self.count(match job.status {
                Status::Running | Status::Canceling => "jobs lost before they were stored",
                Status::Success => "jobs succeeded",
                Status::Failed("runner_system_failure") => "jobs failed by a fault",
                _ => "jobs failed by script, timed out or canceled",
            });
            if job.log_refused_from.is_some() && !job.is_executing() {
                self.count("jobs reported though their log was refused");
            }
            if job.scripts_started > 1 {
                self.count("jobs rerun");
            } else if log.contains("moves to another builder") {
                self.count("jobs moved");
            }
        }
    }
}

/// Every failure must go back to a fault that the seed has planted.
fn check_end(job: &SimulatedJob, log: &str, was_hindered: bool, has_sizes: bool) -> Result<(), String> {
    // What a log that is cut or mended would have said cannot be told.
    let says = |text| log.contains(text) || job.log_refused_from.is_some() || job.log_damage.is_some();
    let setbacks = log.matches("could not get the job ready").count();
    // Not only the latest of them: an attempt that was given up may fail after the next one.
    let failed_to_start = job.failed_starts.iter().any(|(_, attempt)| Some(*attempt) == job.finished_by);
    let is_justified = match job.status {
        Status::Pending => false,
        Status::Running | Status::Canceling => !job.is_due(),
        Status::Canceled => true,
        Status::Success => job.finished_by.is_some() && !job.fails,
        Status::Failed("script_failure") if job.appetite.is_refused(has_sizes) && !job.is_local => {
            job.spools.is_empty()
        }
        // One builder's word is not enough.
        Status::Failed("script_failure") if failed_to_start => job.is_local || job.failed_starts.len() > 1,
        Status::Failed("script_failure") => job.finished_by.is_some() && (job.fails || job.was_killed),
        Status::Failed("job_execution_timeout") => job.may_time_out,
        Status::Failed("runner_system_failure") => {
            // A fault before the script is a reason to move, and one after it a reason to rerun if asked.
            let could_go_on = job.reruns && !job.is_local && !job.uploads && job.scripts_started < 3;
            // A damaged payload cannot be sent again, and may have lost the variable that asks for that.
            let could_go_on = could_go_on && !job.has_bad_payload;
            let could_go_on = could_go_on && log.matches("runs again").count() < 2 && !says("again twice");
            (job.is_harmed && says("fetching") && !could_go_on)
                || (job.was_killed && says("ran out of memory") && !could_go_on)
                || (was_hindered && says("within max_wait"))
                || (job.has_lost_its_runner && says("removed from the config"))
                || (job.has_forgotten_builder && (says("lost its record of builder") || says("manager's records")))
                || (job.may_be_unrecorded && says("lost its record of this job"))
                || (job.has_bad_payload && says("is damaged"))
        }
        Status::Failed(_) => false,
    };
    if setbacks > 1 {
        return Err("was given a third builder for a fault that is its own".into());
    }
    if is_justified { Ok(()) } else { Err(format!("is {:?} for no good reason", job.status)) }
}

/// Between the manager's own lines stands each attempt's output, with nothing lost, doubled or mixed.
fn check_log(job: &SimulatedJob, log: &str) -> Result<(), String> {
    if job.log_damage.is_some() || job.log_refused_from.is_some() || job.is_written_off {
        return Ok(());
    }
    if log.is_empty() {
        return if job.is_owed && job.status != Status::Canceled { Err("has no log".into()) } else { Ok(()) };
    }
    if !log.starts_with("Running with")
        || log.matches("Running with").count() > 1
        // Without its record, nothing tells that a job has been failed already.
        || log.matches("Job failed").count() > 1 + usize::from(job.may_be_unrecorded)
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
