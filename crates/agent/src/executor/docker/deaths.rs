//! Names a service that dies in mid-job, which would otherwise show only as a refused connection.

use std::{sync::Arc, time::Duration};

use bollard::{Docker, models::ContainerState};
use futures::StreamExt;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Context, Engine, Running,
    engine::{RETURN_PAUSE, is_missing},
};
use crate::log::LogWriter;

const LAST_LINES: usize = 20;
/// For Docker to say whether each still runs, and to give its last lines.
const LAST_LOOK: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Deaths {
    watches: JoinSet<()>,
    is_ending: CancellationToken,
}

impl Deaths {
    pub fn watch(&mut self, service: Running, engine: &Engine, context: &Arc<Context>) {
        let (docker, context, is_ending) = (engine.docker.clone(), context.clone(), self.is_ending.clone());
        self.watches.spawn(async move {
            let Some(state) = exit_of(&service.id, &docker, &is_ending).await else { return };
            let (code, settings) = (state.exit_code.unwrap_or(1), context.job.settings.docker.as_ref());
            let limit = settings.and_then(|settings| settings.service_resources.memory_bytes);
            let how = match context.meter.note_exit(&service.id, code, state.oom_killed == Some(true), limit) {
                true => "ran out of memory, and died",
                false if code == 0 => "ended",
                false => "died",
            };
            let name = &service.image;
            context.log.warning(format_args!("The service {name} {how} with exit code {code}. Its last lines follow."));
            service.copy_log(&docker, &context.log, Some(LAST_LINES)).await;
        });
    }

    pub async fn end(&mut self) {
        self.is_ending.cancel();
        timeout(LAST_LOOK, std::mem::take(&mut self.watches).join_all()).await.ok();
    }
}

/// `None` if it outlives the job.
async fn exit_of(id: &str, docker: &Docker, is_ending: &CancellationToken) -> Option<ContainerState> {
    loop {
        // A non-zero exit arrives as an error, and so does a restart of Docker.
        let is_over = is_ending.run_until_cancelled(docker.wait_container(id, None).next()).await.is_none();
        match docker.inspect_container(id, None).await.map(|container| container.state.unwrap_or_default()) {
            Ok(state) if state.running != Some(true) => return Some(state),
            Err(error) if is_missing(&error) => return None,
            _ if is_over => return None,
            _ => sleep(RETURN_PAUSE).await,
        }
    }
}
