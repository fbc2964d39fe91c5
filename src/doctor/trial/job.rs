//! Runs jobs of doctor's own on the trial builder, in the helper image if it has Docker. GitLab never hears of them.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};
use spotrunner_config::Runner;
use spotrunner_job::{Assignment, CacheUrls, DockerSettings, JobSettings, Outcome, PullPolicy, RunnerIdentity};
use spotrunner_job_setup as job_setup;
use spotrunner_link::{Connection, Link};
use spotrunner_protocol::{Frame, FromAgent, RunId, ToAgent};
use tokio::time::{Instant, timeout};

use crate::doctor::report::Finding;

const JOB_TIMEOUT: Duration = Duration::from_secs(150);
const LONGEST_LOG: usize = 256 * 1024;
pub const AGENT_IN_CONTAINER: &str = "/.spotrunner-trial";

pub struct Jobs<'a> {
    pub link: &'a dyn Link,
    pub runner: &'a Runner,
    pub manager_id: &'a str,
    pub count: u64,
}

/// Its script may call `trial`, which is the agent's subcommand, and `say NAME COMMAND…`, for [`Ran::said`].
#[derive(Default)]
pub struct Job {
    pub script: Vec<String>,
    pub variables: Vec<(&'static str, String)>,
    pub services: Vec<Value>,
    /// As in a payload, with its URLs.
    pub cache: Option<(Value, CacheUrls)>,
}

pub struct Ran {
    log: String,
    outcome: anyhow::Result<Outcome>,
    pub time: Duration,
}

impl Ran {
    /// What the command of that name printed, as an error if it failed.
    pub fn said(&self, name: &str) -> Result<&str, String> {
        let after =
            |word: &str| self.log.lines().find_map(|line| line.strip_prefix(&format!("{name} {word}:"))).map(str::trim);
        match (after("says"), after("fails"), &self.outcome) {
            (Some(text), _, Ok(Outcome::Success)) => Ok(text),
            (_, Some(text), _) => Err(text.trim_start_matches("spotrunner-agent: ").into()),
            (.., Err(error)) => Err(format!("{error:#}")),
            _ => Err("the job failed".into()),
        }
    }

    /// For a command that prints two.
    pub fn numbers(&self, name: &str) -> Result<(f64, f64), String> {
        let text = self.said(name)?;
        let pair = text.split_once(' ').and_then(|(first, second)| first.parse().ok().zip(second.parse().ok()));
        pair.ok_or_else(|| text.into())
    }

    pub fn timed(&self, finding: Finding) -> Finding {
        finding.took(self.time)
    }

    pub fn with_log(&self, finding: Finding) -> Finding {
        self.timed(finding).with_end_of(&self.log)
    }
}

impl Jobs<'_> {
    pub fn image(&self) -> String {
        self.runner.job.docker.as_ref().map(DockerSettings::helper_image_name).unwrap_or_default()
    }

    pub fn has_docker(&self) -> bool {
        self.link.has_docker() && self.runner.job.docker.is_some()
    }

    pub async fn run(&mut self, job: Job) -> Ran {
        let (began, mut log) = (Instant::now(), Vec::new());
        self.count += 1;
        let work = async { self.follow(self.assignment(job).await?, &mut log).await };
        let outcome =
            timeout(JOB_TIMEOUT + Duration::from_secs(30), work).await.context("it did not end in time").flatten();
        Ran { log: String::from_utf8_lossy(&log).into(), outcome, time: began.elapsed() }
    }

    fn payload(&self, job: &Job) -> anyhow::Result<Value> {
        let mut agent = self.link.agent_command();
        if self.has_docker() {
            agent = vec![AGENT_IN_CONTAINER.into()];
        }
        let trial = format!(r#"trial() {{ {} trial "$@"; }}"#, shlex::try_join(agent.iter().map(String::as_str))?);
        let say = r#"say() { name=$1; shift; text=$("$@" 2>&1) && word=says || word=fails; echo "$name $word: $(echo "$text" | tr '\n' ' ')"; }"#;
        let variables = job.variables.iter().cloned().chain([("GIT_STRATEGY", "empty".into())]);
        let variables =
            variables.map(|(key, value)| json!({ "key": key, "value": value, "public": true, "raw": true }));
        Ok(json!({
            "id": self.count,
            "job_info": { "name": "doctor" },
            "image": { "name": self.image(), "entrypoint": [""] },
            "variables": Vec::from_iter(variables),
            "services": job.services,
            "cache": Vec::from_iter(job.cache.iter().map(|(cache, _)| cache)),
            "steps": [{ "name": "script", "script": ([&[trial, say.into()], &job.script[..]].concat()) }],
        }))
    }

    fn docker(&self) -> Option<DockerSettings> {
        let mut docker = self.runner.job.docker.clone()?;
        docker.volumes.extend(self.link.agent_command().first().map(|path| format!("{path}:{AGENT_IN_CONTAINER}:ro")));
        // What a runner adds to or asks of real jobs' images does not fit the helper image.
        Some(DockerSettings {
            allowed_images: Vec::new(),
            allowed_services: Vec::new(),
            allowed_users: Vec::new(),
            allowed_pull_policies: Vec::new(),
            pull_policy: vec![PullPolicy::IfNotPresent],
            disable_entrypoint_overwrite: false,
            services: Vec::new(),
            user: None,
            ..docker
        })
    }

    async fn assignment(&self, job: Job) -> anyhow::Result<Assignment> {
        let runner = self.runner;
        let by_key =
            |(cache, urls): (Value, _)| BTreeMap::from([(cache["key"].as_str().unwrap_or_default().into(), urls)]);
        let mut assignment = Assignment {
            payload: self.payload(&job)?.to_string().into(),
            settings: JobSettings {
                docker: self.docker(),
                shell: runner.job.shell.clone().filter(|_| runner.job.docker.is_none()),
                output_limit_bytes: LONGEST_LOG as u64 / 2,
                environment: runner.job.environment.clone(),
                builds_dir: runner.job.builds_dir.clone(),
                feature_flags: runner.job.feature_flags.clone(),
                ..Default::default()
            },
            identity: RunnerIdentity {
                manager_id: self.manager_id.into(),
                runner_name: runner.name.clone(),
                short_token: runner.short_token.clone(),
                gitlab_url: runner.server.url.clone(),
                ..Default::default()
            },
            tls: runner.server.read_tls()?,
            time_left: JOB_TIMEOUT,
            cache_urls: job.cache.map(by_key),
            ..Default::default()
        };
        self.link.adapt(&mut assignment);
        job_setup::complete(&mut assignment, Default::default()).await.map_err(|refusal| anyhow!(refusal.message))?;
        Ok(assignment)
    }

    /// Leaves the builder ready for the next.
    async fn follow(&self, assignment: Assignment, log: &mut Vec<u8>) -> anyhow::Result<Outcome> {
        let (run, mut connection) = (RunId { job: self.count, attempt: 1 }, Connection::open(self.link).await?);
        let start = connection.encode_start(run, Box::new(assignment))?;
        connection.write(start).await?;
        connection.send(ToAgent::Attach { run, offset: 0 }).await?;
        let mut ended = None;
        loop {
            match connection.next().await? {
                Frame::Log { bytes, .. } => {
                    ensure!(log.len() + bytes.len() <= LONGEST_LOG, "its log is too long");
                    log.extend_from_slice(&bytes);
                }
                Frame::Message(FromAgent::Ask { grant, .. }) => connection.send(ToAgent::Grant { run, grant }).await?,
                Frame::Message(FromAgent::Finished { outcome, .. }) => {
                    ended = Some(outcome);
                    connection.send(ToAgent::Release { run: Some(run) }).await?;
                }
                Frame::Message(FromAgent::Ready) => return ended.context("the agent has dropped the job"),
                Frame::Message(FromAgent::Sick { cause } | FromAgent::NotReady { cause, .. }) => bail!(cause),
                Frame::Message(FromAgent::GoingDown { .. }) => bail!("the builder is going down"),
                Frame::Message(FromAgent::NoSuchRun { .. }) => bail!("the agent does not know the job"),
                Frame::Message(_) => {}
            }
        }
    }
}
