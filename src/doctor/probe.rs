//! A job of doctor's own, which GitLab never hears of: git in the helper image, through the agent.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::json;
use spotrunner_config::Runner;
use spotrunner_job::{Assignment, DockerSettings, JobSettings, Outcome, PullPolicy, RunnerIdentity};
use spotrunner_job_setup as job_setup;
use spotrunner_link::{Connection, Link};
use spotrunner_protocol::{Frame, FromAgent, RunId, ToAgent};
use tokio::time::{Instant, timeout};

use super::report::Finding;

const JOB_TIMEOUT: Duration = Duration::from_secs(150);
const LONGEST_LOG: usize = 256 * 1024;
const GIT_MARK: &str = "git says: ";
const GITLAB_MARK: &str = "GitLab says: ";
/// Without a login, GitLab's refusal is what shows that git got through.
const SCRIPT: [&str; 5] = [
    "git init --quiet probe && cd probe",
    "git -c user.name=doctor -c user.email=doctor@localhost commit --quiet --allow-empty --message probe",
    r#"echo "git says: $(git --version)""#,
    r#"for pair in "CAINFO=$CI_SERVER_TLS_CA_FILE" "CERT=$CI_SERVER_TLS_CERT_FILE" "KEY=$CI_SERVER_TLS_KEY_FILE"; do [ -z "${pair#*=}" ] || export "GIT_SSL_$pair"; done"#,
    r#"echo "GitLab says: $(LC_ALL=C GIT_TERMINAL_PROMPT=0 timeout 30 git ls-remote "$PROBE_URL" 2>&1 | tr '\n' ' ')""#,
];

pub async fn run(link: &dyn Link, runner: &Runner, manager_id: &str) -> Vec<Finding> {
    let (began, mut log) = (Instant::now(), Vec::new());
    let gitlab = runner.job.clone_url.as_deref().filter(|url| url.starts_with("http")).unwrap_or(&runner.server.url);
    let job = async { follow(link, assignment(link, runner, manager_id, gitlab).await?, &mut log).await };
    let outcome = timeout(JOB_TIMEOUT + Duration::from_secs(30), job).await.context("it did not end in time").flatten();
    let log = String::from_utf8_lossy(&log);
    let said = |mark| log.lines().find_map(|line| line.strip_prefix(mark)).map(str::trim);
    let image = runner.job.docker.as_ref().map(DockerSettings::helper_image_name).unwrap_or_default();
    let (Ok(Outcome::Success), Some(git), Some(answer)) = (&outcome, said(GIT_MARK), said(GITLAB_MARK)) else {
        let cause = outcome.err().map(|error| format!(": {error:#}")).unwrap_or_default();
        let finding = Finding::failed("job", format!("a trial job in {image} failed{cause}")).with_end_of(&log);
        return vec![
            finding
                .took(began.elapsed())
                .fix("helper_image needs sh and git. Check the rest of [runners.docker] against the log"),
        ];
    };
    let job = Finding::ok("job", format!("the agent and {git} work in {image}")).took(began.elapsed());
    let is_through =
        ["could not read Username", "Authentication failed", "' not found"].iter().any(|it| answer.contains(it));
    let way = match answer {
        _ if is_through => Finding::ok("gitlab", "git on the builder reaches GitLab"),
        _ => Finding::failed("gitlab", format!("git on the builder does not reach GitLab: {}", if answer.is_empty() { "no answer in 30 s" } else { answer }))
            .fix("Without an external address, builders need Cloud NAT. If they know GitLab by another address, set `clone_url`"),
    };
    vec![job, way]
}

async fn assignment(link: &dyn Link, runner: &Runner, manager_id: &str, gitlab: &str) -> anyhow::Result<Assignment> {
    let docker = runner.job.docker.clone().context("the runner has no [runners.docker]")?;
    let variable = |key, value: &str| json!({ "key": key, "value": value, "public": true, "raw": true });
    let payload = json!({
        "id": 1,
        "job_info": { "name": "doctor" },
        "image": { "name": docker.helper_image_name(), "entrypoint": [""] },
        "variables": [
            variable("GIT_STRATEGY", "none"),
            variable("PROBE_URL", &format!("{}/spotrunner/doctor.git", gitlab.trim_end_matches('/'))),
        ],
        "steps": [{ "name": "script", "script": SCRIPT }],
    });
    // What a runner adds to or asks of real jobs' images does not fit the helper image.
    let docker = DockerSettings {
        allowed_images: Vec::new(),
        allowed_users: Vec::new(),
        allowed_pull_policies: Vec::new(),
        pull_policy: vec![PullPolicy::IfNotPresent],
        services: Vec::new(),
        user: None,
        ..docker
    };
    let mut assignment = Assignment {
        payload: payload.to_string().into(),
        settings: JobSettings {
            docker: Some(docker),
            output_limit_bytes: LONGEST_LOG as u64 / 2,
            environment: runner.job.environment.clone(),
            builds_dir: runner.job.builds_dir.clone(),
            ..Default::default()
        },
        identity: RunnerIdentity {
            manager_id: manager_id.into(),
            runner_name: runner.name.clone(),
            short_token: runner.short_token.clone(),
            gitlab_url: runner.server.url.clone(),
            ..Default::default()
        },
        tls: runner.server.read_tls()?,
        time_left: JOB_TIMEOUT,
        ..Default::default()
    };
    link.adapt(&mut assignment);
    job_setup::complete(&mut assignment).await.map_err(|refusal| anyhow!(refusal.message))?;
    Ok(assignment)
}

async fn follow(link: &dyn Link, assignment: Assignment, log: &mut Vec<u8>) -> anyhow::Result<Outcome> {
    let (run, mut connection) = (RunId { job: 1, attempt: 1 }, Connection::open(link).await?);
    connection.send(ToAgent::Start { run, assignment: Box::new(assignment) }).await?;
    connection.send(ToAgent::Attach { run, offset: 0 }).await?;
    loop {
        match connection.next().await? {
            Frame::Log { bytes, .. } => {
                ensure!(log.len() + bytes.len() <= LONGEST_LOG, "its log is too long");
                log.extend_from_slice(&bytes);
            }
            Frame::Message(FromAgent::Ask { grant, .. }) => connection.send(ToAgent::Grant { run, grant }).await?,
            Frame::Message(FromAgent::Finished { outcome, .. }) => return Ok(outcome),
            Frame::Message(FromAgent::Sick { cause }) => bail!(cause),
            Frame::Message(FromAgent::GoingDown { .. }) => bail!("the builder is going down"),
            Frame::Message(FromAgent::NoSuchRun { .. }) => bail!("the agent does not know the job"),
            Frame::Message(_) => {}
        }
    }
}
