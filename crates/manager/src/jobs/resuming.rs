//! Takes up the jobs that an earlier process has stored.

use std::{io::ErrorKind, time::Duration};

use futures::future::join_all;
use spotrunner_gitlab::Server;
use spotrunner_job::Ticket;
use spotrunner_store::{Condition, JobKey, Receipt, StoreError};

use super::{Jobs, task};
use crate::{
    Services,
    containment::contain,
    runners::Runners,
    taken_job::{Origin, TakenJob},
    tasks::Tasks,
};

const MOST_CRASHES: usize = 2;
/// A script has 10 s to end, and the start must not look stuck.
const AGENT_PATIENCE: Duration = Duration::from_secs(20);

impl Jobs {
    /// True if the database has fallen behind the jobs' own files.
    pub async fn resume(&mut self, runners: &Runners, tasks: &mut Tasks) -> Result<bool, StoreError> {
        let (mut found, mut unreadable, mut unplaced, mut is_behind) = (Vec::new(), Vec::new(), Vec::new(), false);
        for key in self.services.store.job_keys()? {
            self.reserve_key(key);
            let is_poison = self.services.reader.crashes_of(key) >= MOST_CRASHES;
            let services = self.services.clone();
            let read = contain(self.services.reader.read(key, async move { read(&services, key, is_poison) })).await;
            match read.unwrap_or(Ok(None))? {
                Some((receipt, ticket)) => {
                    let stored = self.services.store.job(key, &receipt)?;
                    is_behind |= matches!(stored.condition, Condition::Restored | Condition::Lost);
                    unplaced.extend((stored.condition == Condition::Lost).then_some(key));
                    let origin = if is_poison { Origin::Poison } else { Origin::Stored };
                    found.push((TakenJob::new(key, receipt, ticket, origin), stored.record.host));
                }
                None => unreadable.push(key),
            }
        }
        // Nothing holds the slots of these jobs, so they must have left their folders before another is placed.
        let keys = unreadable.iter().chain(&unplaced);
        join_all(keys.map(|key| task::end_local_agents(&self.services, *key, AGENT_PATIENCE))).await;
        unreadable.into_iter().for_each(|key| self.write_off(key, tasks));
        // Only now, so that a start which fails has begun nothing.
        for (job, host) in found {
            self.admit(&job.receipt.runner.clone(), job, host, runners, tasks);
        }
        Ok(is_behind)
    }

    /// Without its payload a job has no token, so GitLab cannot be told anything.
    fn write_off(&self, key: JobKey, tasks: &mut Tasks) {
        if let Some(record) = self.services.store.unfinished_job(key) {
            let job = record.entry.map_or("a job".into(), |entry| format!("job {} of {}", entry.id, entry.project));
            self.services.report_damage(
                &format!("jobs/{key}.payload"),
                &format!("The payload of {job} is lost or damaged, so the job is stopped and cannot be reported"),
                "If GitLab shows the job as running, cancel it there and retry it",
            );
        }
        let services = self.services.clone();
        tasks.spawn(|_| async move { task::clear_away(&services, key, None).await });
    }
}

fn read(services: &Services, key: JobKey, is_poison: bool) -> Result<Option<(Receipt<Server>, Ticket)>, StoreError> {
    let most = if is_poison { Ticket::HEAD_BYTES as u64 } else { u64::MAX };
    let found = match services.store.payload(key, most) {
        Ok((receipt, payload)) => Ticket::read(payload.expose().as_bytes()).map(|ticket| (receipt, ticket)),
        Err(StoreError::Io(error)) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(StoreError::Io(error)) if error.raw_os_error() == Some(libc::EIO) => None,
        Err(StoreError::Record(_)) => None,
        Err(error) => return Err(error),
    };
    if found.is_none() && services.store.unfinished_job(key).is_none() {
        tracing::error!("A job was cut off while it was being stored. GitLab will fail it for lack of updates");
    }
    Ok(found)
}
