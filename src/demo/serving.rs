//! `demo --serve`: an invitation to try the page and the commands, and a steady trickle of jobs to try them on.

use std::time::Duration;

use spotrunner_http::AdminToken;
use spotrunner_sandbox::gitlab::{FakeJob, Status};

use super::{Rehearsal, Stage, pipeline, stage};

const BETWEEN_JOBS: Duration = Duration::from_secs(15);
/// A drained manager takes none.
const MOST_QUEUED: usize = 6;
const JOBS: [(&str, u32); 4] = [("compile", 40), ("unit tests", 25), ("lint", 10), ("integration tests", 50)];

pub async fn run(stage: &mut Stage, rehearsal: &Rehearsal) -> anyhow::Result<()> {
    stage.wait("the manager to start", |stage| stage.manager.address.is_some()).await?;
    stage.is_serving = true;
    let invitation = invitation(stage)?;
    stage::print(&invitation);
    if let Err(error) = pipeline::run(stage, rehearsal).await {
        stage.say(&format!("{error:#}"));
    }
    stage.say("Serving, with a new job every 15 s. Ctrl-C ends the demo.");
    stage::print(&invitation);
    for ((name, seconds), token) in JOBS.iter().cycle().zip(rehearsal.tokens().iter().cycle()) {
        if stage.gitlab.count(|job| job.status == Status::Pending) < MOST_QUEUED {
            let job = FakeJob::new(["sh dependencies.sh", &format!("sleep {seconds}")]).cache("serving", &["vendor"]);
            stage.gitlab.enqueue(job.named(*name).for_runner(token))?;
        }
        stage.pause(BETWEEN_JOBS).await?;
    }
    Ok(())
}

fn invitation(stage: &Stage) -> anyhow::Result<String> {
    let (state, address) = (&stage.manager.state, stage.manager.address.as_deref().unwrap_or_default());
    let key = AdminToken::new(&AdminToken::find(None, state)?).page_key();
    let quoted = |path: &std::path::Path| shlex::try_quote(&path.to_string_lossy()).map(String::from);
    let (folder, pid_file) = (quoted(state)?, quoted(&stage.manager.pid_file)?);
    Ok(format!(
        "
  Status page          http://{address}/?key={key}
  In another terminal  export STATE_DIRECTORY={folder}
                       spotrunner status
  Restart the manager  kill $(cat {pid_file})
"
    ))
}
