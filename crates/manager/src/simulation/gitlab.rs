//! GitLab in memory.

use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;
use spotrunner_gitlab::{Answer, ApiError, GitLab, JobAddress, JobRequest, Offer, Reply, Server, Update};
use tokio::time::{Instant, sleep};

use super::{
    damage::Damage,
    setup::runner_of,
    world::{Reach, Spell, State, World},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Status {
    #[default]
    Pending,
    Running,
    Canceling,
    Canceled,
    Success,
    Failed(&'static str),
}

#[derive(Clone, Debug, Default)]
pub struct SimulatedJob {
    /// The one runner whose tags it has.
    pub runner: usize,
    /// The executor that took it was `shell`.
    pub is_local: bool,
    pub project: u64,
    pub protected: bool,
    pub reruns: bool,
    pub timeout: u64,
    pub lines: u32,
    pub fails: bool,
    pub uploads: bool,
    pub appetite: super::sizes::Appetite,
    pub was_killed: bool,
    /// The rank of the largest size that the manager has seen it run out of memory on.
    pub outgrew: Option<usize>,
    /// Its own fault, such as a mistyped image, fails it before the script on any builder.
    pub cannot_start: bool,
    /// A firewall lets no log past this offset through.
    pub log_refused_from: Option<usize>,
    pub status: Status,
    pub taken_at: Option<Instant>,
    pub canceled_at: Option<Instant>,
    pub log: Vec<u8>,
    /// The manager has stored it, so nothing excuses its loss.
    pub is_owed: bool,
    pub is_noted: bool,
    /// What each attempt's agent has written.
    pub spools: std::collections::BTreeMap<u32, Vec<u8>>,
    pub scripts_started: u32,
    pub has_uploaded: bool,
    /// The last attempt whose agent saw it to its end.
    pub finished_by: Option<u32>,
    /// A host of its own met a fault.
    pub is_harmed: bool,
    /// Its timeout may have come early or late to a manager whose clock jumped.
    pub may_time_out: bool,
    /// The hosts on which it failed before its script, with the attempt.
    pub failed_starts: Vec<(String, u32)>,
    /// The attempt whose agent on the manager's host has crashed.
    pub crashed_locally: Option<u32>,
    /// A manager has started without its runner.
    pub has_lost_its_runner: bool,
    pub has_forgotten_builder: bool,
    pub may_be_unrecorded: bool,
    pub has_bad_payload: bool,
    pub log_damage: Option<Damage>,
    /// Its token went with its payload.
    pub is_written_off: bool,
}

impl SimulatedJob {
    pub fn is_executing(&self) -> bool {
        matches!(self.status, Status::Running | Status::Canceling)
    }

    pub fn is_wanted(&self) -> bool {
        self.status == Status::Running && !self.may_time_out && !self.is_written_off && !self.may_be_unrecorded
    }

    /// The manager owes GitLab its final state.
    pub fn is_due(&self) -> bool {
        self.is_executing() && self.is_owed && !self.is_written_off
    }

    fn payload(&self, id: u64) -> String {
        let rerun = json!({ "key": "SPOTRUNNER_RERUN", "value": if self.reruns { "always" } else { "never" } });
        let rest = json!({
            "job_info": { "name": "test", "project_id": self.project },
            "git_info": { "repo_url": "http://gitlab.test/group/project.git", "ref": "main", "sha": "0".repeat(40), "protected": self.protected },
            "runner_info": { "timeout": self.timeout },
            "variables": [rerun, { "key": "SPOTRUNNER_SIZE", "value": self.appetite.asks }],
            "steps": [{ "name": "script", "script": ["true"] }],
        });
        format!(r#"{{"id":{id},"token":"job-token-{id}",{}"#, &rest.to_string()[1..])
    }
}

impl State {
    fn offer(&mut self, runner: usize, is_local: bool, last_update: Option<String>) -> (Offer, Option<u64>) {
        let (version, long_polling) = (self.queue_version.to_string(), self.setup.long_polling);
        let next = self.jobs.iter_mut().find(|(_, job)| job.status == Status::Pending && job.runner == runner);
        match next.filter(|_| last_update.as_ref() != Some(&version)) {
            Some((&id, job)) => {
                (job.status, job.is_local, job.taken_at) = (Status::Running, is_local, Some(Instant::now()));
                let payload = job.payload(id);
                self.note(format!("job {id} is handed out"));
                (Offer::Job(payload.into()), Some(id))
            }
            None => (Offer::Nothing { last_update: Some(version), long_polling }, None),
        }
    }

    /// Returns the answer's status.
    fn conclude(&mut self, id: u64, update: &Update) -> u16 {
        let Update::Final { failure_reason, log, .. } = update else { return 200 };
        let job = self.jobs.get_mut(&id).unwrap();
        if log.is_some() && !std::mem::replace(&mut job.is_noted, true) {
            return 202;
        }
        let is_whole = match log {
            // A log that has lost only what was never synced cannot be told from a whole one.
            _ if matches!(job.log_damage, Some(Damage::CutLog)) => true,
            // A result may arrive after the next start, having lost the record, has added to the log.
            Some(log) if job.may_be_unrecorded => {
                job.log.get(..log.bytes as usize).is_some_and(|sent| crc32fast::hash(sent) == log.checksum)
            }
            Some(log) => (crc32fast::hash(&job.log), job.log.len() as u64) == (log.checksum, log.bytes),
            None => job.log_refused_from.is_some() || job.log_damage.is_some() || job.may_be_unrecorded,
        };
        job.status = match failure_reason {
            _ if job.status == Status::Canceling => Status::Canceled,
            Some(reason) => Status::Failed(reason),
            None => Status::Success,
        };
        let status = job.status.clone();
        self.note(format!("job {id} ends as {status:?}"));
        self.require(is_whole, || format!("job {id}'s checksum is missing, or does not match its log"));
        200
    }
}

impl Reach {
    /// `Err` is an answer from something in front of GitLab.
    async fn send<T: Send + 'static>(&self, effect: impl FnOnce(&mut State) -> T + Send + 'static) -> Result<T, Reply> {
        let guarded = |state: &mut State, _: &World| match () {
            () if state.is(Spell::GitLabDown) => Err(page(502)),
            () if state.is(Spell::Proxy) => Err(page(state.random.choice([200, 202, 403, 404, 413]).unwrap())),
            () => Ok(effect(state)),
        };
        self.call(Spell::GitLabFlaky, guarded).await.unwrap_or_else(|| Err(page(504)))
    }

    async fn about_job(
        &self,
        id: u64,
        effect: impl FnOnce(&mut State) -> Result<u16, Reply> + Send + 'static,
    ) -> Reply {
        let answer = self.send(move |state| {
            if !state.jobs[&id].is_executing() {
                // GitLab has no status for a job that was erased.
                let headers = if id.is_multiple_of(2) { &[("Job-Status", "canceled")][..] } else { &[] };
                return Ok(Reply::new(403, headers, r#"{"message":"403 Forbidden - Job is not running"}"#));
            }
            let code = effect(state)?;
            let job = &state.jobs[&id];
            let status = if job.status == Status::Canceling { "canceling" } else { "running" };
            let interval = if job.is_noted { 1 } else { 3 + 57 * (id % 2) }.to_string();
            let range = format!("0-{}", job.log.len());
            let headers = [("Range", &*range), ("Job-Status", status), ("X-GitLab-Trace-Update-Interval", &interval)];
            Ok(Reply::new(code, &headers[..if code == 416 { 1 } else { 3 }], ""))
        });
        let (Ok(reply) | Err(reply)) = answer.await.flatten();
        reply
    }
}

fn page(status: u16) -> Reply {
    Reply::new(status, &[], "<html></html>")
}

#[async_trait]
impl GitLab for Reach {
    async fn request_job(&self, _: &Server, request: &JobRequest) -> Result<Offer, ApiError> {
        let is_held = || {
            let state = self.world.lock();
            state.setup.long_polling && request.last_update == Some(state.queue_version.to_string())
        };
        if is_held() {
            for _ in (0..25).take_while(|_| is_held()) {
                sleep(Duration::from_secs(2)).await;
            }
            return Ok(Offer::Nothing { last_update: None, long_polling: true });
        }
        let (runner, is_local) = (runner_of(request.token.expose()), request.executor == "shell");
        let last_update = request.last_update.clone();
        self.world.lock().open_requests += 1;
        let answer = self.send(move |state| state.offer(runner, is_local, last_update)).await;
        // A busy GitLab takes seconds to find a job.
        if self.world.lock().one_in(12) {
            let delay = self.world.lock().millis(2000..15_000);
            sleep(delay).await;
            self.halt_if_dead().await;
        }
        let mut state = self.world.lock();
        state.open_requests -= 1;
        let (offer, id) = answer.map_err(|reply| reply.refusal())?;
        state.just_handed_over = id;
        Ok(offer)
    }

    async fn patch_trace(&self, job: &JobAddress, offset: u64, bytes: Vec<u8>) -> Result<Answer, ApiError> {
        let id = job.id;
        let append = move |state: &mut State| {
            let job = state.jobs.get_mut(&id).unwrap();
            job.is_owed = true;
            if job.log_refused_from.is_some_and(|first| offset as usize + bytes.len() > first) {
                return Err(page(403));
            } else if offset != job.log.len() as u64 {
                return Ok(416);
            }
            job.log.extend(bytes);
            Ok(202)
        };
        self.about_job(id, append).await.to_patch()
    }

    async fn update_job(&self, job: &JobAddress, update: &Update) -> Result<Answer, ApiError> {
        let (id, update) = (job.id, update.clone());
        self.about_job(id, move |state| Ok(state.conclude(id, &update))).await.to_update()
    }
}
