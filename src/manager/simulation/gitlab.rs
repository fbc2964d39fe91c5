//! GitLab in memory.

use std::time::Duration;

use async_trait::async_trait;
use serde_json::json;
use tokio::time::sleep;

use super::world::{Reach, Spell, State, World};
use crate::gitlab::{Answer, ApiError, GitLab, JobAddress, JobRequest, Offer, Server, Update, Verdict};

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
pub struct Job {
    pub is_local: bool,
    pub project: u64,
    pub protected: bool,
    pub reruns: bool,
    pub timeout: u64,
    pub lines: u32,
    pub fails: bool,
    pub uploads: bool,
    pub status: Status,
    pub log: Vec<u8>,
    /// The manager has stored it, so nothing excuses its loss.
    pub is_owed: bool,
    pub is_noted: bool,
    /// What each attempt's agent has written.
    pub spools: std::collections::BTreeMap<u32, Vec<u8>>,
    pub scripts_started: u32,
    pub has_uploaded: bool,
    /// The attempt whose agent saw it to its end.
    pub finished_by: Option<u32>,
    /// A host of its own met a fault.
    pub is_harmed: bool,
    /// Its timeout may have come early or late to a manager whose clock jumped.
    pub may_time_out: bool,
}

impl Job {
    pub fn is_executing(&self) -> bool {
        matches!(self.status, Status::Running | Status::Canceling)
    }

    pub fn is_wanted(&self) -> bool {
        self.status == Status::Running && !self.may_time_out
    }

    fn payload(&self, id: u64) -> String {
        let rerun = json!({ "key": "SPOTRUNNER_RERUN", "value": if self.reruns { "always" } else { "never" } });
        let payload = json!({
            "id": id,
            "token": format!("job-token-{id}"),
            "job_info": { "name": "test", "project_id": self.project },
            "git_info": { "repo_url": "http://gitlab.test/group/project.git", "ref": "main", "sha": "0".repeat(40), "protected": self.protected },
            "runner_info": { "timeout": self.timeout },
            "variables": [rerun],
            "steps": [{ "name": "script", "script": ["true"] }],
        });
        payload.to_string()
    }
}

impl State {
    fn offer(&mut self, is_local: bool, last_update: Option<String>) -> (Offer, Option<u64>) {
        let (version, long_polling) = (self.queue_version.to_string(), self.setup.long_polling);
        let next = self.jobs.iter_mut().find(|(_, job)| job.status == Status::Pending && job.is_local == is_local);
        match next.filter(|_| last_update.as_ref() != Some(&version)) {
            Some((&id, job)) => {
                job.status = Status::Running;
                let payload = job.payload(id);
                self.note(format!("job {id} is handed out"));
                (Offer::Job(payload.into()), Some(id))
            }
            None => (Offer::Nothing { last_update: Some(version), long_polling }, None),
        }
    }

    fn conclude(&mut self, id: u64, update: &Update) -> Verdict {
        let Update::Final { failure_reason, checksum, bytes, .. } = update else { return Verdict::Accepted };
        let job = self.jobs.get_mut(&id).unwrap();
        if !std::mem::replace(&mut job.is_noted, true) {
            return Verdict::Repeat;
        }
        let is_whole = (crc32fast::hash(&job.log), job.log.len() as u64) == (*checksum, *bytes);
        job.status = match failure_reason {
            _ if job.status == Status::Canceling => Status::Canceled,
            Some(reason) => Status::Failed(reason),
            None => Status::Success,
        };
        let status = job.status.clone();
        self.note(format!("job {id} ends as {status:?}"));
        self.require(is_whole, || format!("job {id}'s checksum does not match its log"));
        Verdict::Accepted
    }
}

impl Reach {
    async fn send<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut State) -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let guarded = |state: &mut State, _: &World| (!state.is(Spell::GitLabDown)).then(|| effect(state));
        self.call(Spell::GitLabFlaky, guarded).await.flatten().ok_or(ApiError::unavailable("GitLab answered 502"))
    }

    async fn about_job(
        &self,
        id: u64,
        effect: impl FnOnce(&mut State) -> Verdict + Send + 'static,
    ) -> Result<Answer, ApiError> {
        self.send(move |state| {
            let verdict = if state.jobs[&id].is_executing() { effect(state) } else { Verdict::Over };
            let interval = Some(Duration::from_secs(if verdict == Verdict::Repeat { 1 } else { 3 + 57 * (id % 2) }));
            Answer { verdict, canceling: state.jobs[&id].status == Status::Canceling, interval }
        })
        .await
    }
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
        let (is_local, last_update) = (request.executor == "shell", request.last_update.clone());
        let (offer, id) = self.send(move |state| state.offer(is_local, last_update)).await?;
        self.world.lock().just_handed_over = id;
        Ok(offer)
    }

    async fn patch_trace(&self, job: &JobAddress, offset: u64, bytes: Vec<u8>) -> Result<Answer, ApiError> {
        let id = job.id;
        self.about_job(id, move |state| {
            let job = state.jobs.get_mut(&id).unwrap();
            job.is_owed = true;
            if offset != job.log.len() as u64 {
                return Verdict::ResumeAt(job.log.len() as u64);
            }
            job.log.extend(bytes);
            Verdict::Accepted
        })
        .await
    }

    async fn update_job(&self, job: &JobAddress, update: &Update) -> Result<Answer, ApiError> {
        let (id, update) = (job.id, update.clone());
        self.about_job(id, move |state| state.conclude(id, &update)).await
    }
}
