//! Whether GitLab knows the runner.

use serde_json::Value;
use spotrunner_config::Runner;
use spotrunner_gitlab::{ApiError, RunnerManager, RunnersApi};

use super::report::Finding;

pub async fn check(runner: &Runner, system_id: &str) -> Finding {
    // Without features, GitLab keeps what it knows of the program that now serves this runner.
    let manager = RunnerManager { system_id, executor: runner.executor(), features: Value::Null };
    let verified = async { RunnersApi::new(&runner.server)?.verify(&runner.token, &manager).await };
    let url = &runner.server.url;
    match verified.await {
        Ok(grant) => match grant.and_then(|grant| grant.expires_at) {
            Some(end) => Finding::ok("token", format!("{url} accepts it until {}", end.format("%Y-%m-%d %H:%M UTC"))),
            None => Finding::ok("token", format!("{url} accepts it")),
        },
        Err(ApiError::TokenRejected) => Finding::failed("token", format!("{url} rejects it"))
            .fix("Create a runner in GitLab under CI/CD > Runners, and put its token in `token`"),
        Err(error) => Finding::failed("token", format!("{url} could not be asked: {error}"))
            .fix("Check `url`, `tls-ca-file` and this machine's way to GitLab"),
    }
}
