//! The container of the job's own image. It is started anew for each script, so files outlast a
//! stage and processes do not. Where the job could not tell, the first start runs beside the checkout.

use std::{sync::Mutex, time::Duration};

use anyhow::anyhow;
use bollard::{
    container::AttachContainerResults,
    errors::Error,
    exec::StartExecOptions,
    models::{ContainerCreateBody, ContainerState, ContainerStateStatusEnum, ExecConfig, ImageInspect},
    query_parameters::{AttachContainerOptions, StopContainerOptions},
};
use futures::{FutureExt, StreamExt, stream};
use spotrunner_job::{Failure, Job, lexical_path::within};
use tokio::{io::AsyncWriteExt, time::sleep};

use super::{
    Context, Engine, Stop,
    engine::{RETURN_PAUSE, Start, is_missing, relay},
};
use crate::{
    executor::GRACE,
    fault::Fault,
    log::{LogWriter, Source},
    script::FIND_SHELL,
};

/// Sends TERM to one process after another, youngest first, so that each can finish before its parent.
const TERMINATE: &str = r#"cd /proc; for pid in [2-9] [1-9]? [1-9]?? [1-9]??? [1-9]???? [1-9]????? [1-9]??????; do
  if [ -d "$pid" ] && [ "$pid" != $$ ]; then youngest_first="$pid $youngest_first"; fi; done
for pid in $youngest_first; do kill -TERM "$pid"; for pause in 0.02 0.1 0.2 0.7 1 1 1 1; do
  if [ -d "$pid" ]; then sleep $pause || sleep 1; fi; done; done"#;
/// Past this, a container that Docker could not stop is left to the final removal.
const STOP_DEADLINE: Duration = Duration::from_secs(30);
/// How long output is still read after an exit, where its end cannot be waited for.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// A shell that waits prints a warning or two at most.
const MOST_EARLY_CHUNKS: usize = 16;

pub struct JobContainer {
    /// `None` once it was stopped or lost: the next script gets a new one.
    id: Option<String>,
    /// The one that the first script ran in.
    first: Option<String>,
    spec: ContainerCreateBody,
    platform: Option<String>,
    /// Its command waits for one line before it does anything.
    is_gated: bool,
    /// The lock only makes this shareable between threads.
    early_start: Mutex<Option<Start>>,
}

impl JobContainer {
    pub async fn create(
        engine: &Engine,
        job: &Job,
        mut spec: ContainerCreateBody,
        image: &ImageInspect,
        platform: Option<String>,
    ) -> Result<Self, Fault> {
        let is_gated = may_start_early(&spec, image, &job.folders.builds);
        if is_gated {
            // Bash reads `BASH_ENV` as it starts, and that may be a file of the checkout.
            spec.cmd = Some(vec!["sh".into(), "-c".into(), format!("read -r _ || exit; {FIND_SHELL}")]);
        }
        let id = engine.create_container("build", spec.clone(), platform.clone()).await?;
        let early_start = is_gated.then(|| engine.start_attached(&id)).into();
        Ok(Self { id: Some(id), first: None, spec, platform, is_gated, early_start })
    }

    /// What is wrong with the image itself is left for the script's stage to report.
    pub async fn confirm_start(&mut self) -> Result<(), Fault> {
        let early_start = self.early_start.get_mut().expect("it is never locked");
        let Some(start) = early_start.take() else { return Ok(()) };
        match start.await {
            Err(error) if !is_missing(&error) && !is_images_fault(&error) => return Err(start_failure(error)),
            started => *early_start = Some(std::future::ready(started).boxed()),
        }
        Ok(())
    }

    pub async fn run(&mut self, engine: &Engine, context: &Context, script: &str, stop: &Stop) -> Result<i32, Fault> {
        let mut attempts = context.job.variables.get("EXECUTOR_JOB_SECTION_ATTEMPTS").parse().unwrap_or(1).clamp(1, 10);
        let script = if self.is_gated { &format!("\n{script}") } else { script };
        loop {
            let id = match self.id.take() {
                Some(id) => id,
                None => engine.create_container("build", self.spec.clone(), self.platform.clone()).await?,
            };
            self.first.get_or_insert_with(|| id.clone());
            let early_start = self.early_start.get_mut().expect("it is never locked").take();
            let ended = tokio::select! {
                ended = converse(engine, &id, early_start, context, script) => ended,
                () = self.stop_when_asked(engine, &id, stop) => Err(Error::RequestTimeoutError),
            };
            attempts -= 1;
            match ended {
                _ if stop.asked.is_cancelled() => return Ok(1),
                Ok(state) => {
                    let code = self.explain(&id, &state, context);
                    self.id = Some(id);
                    return Ok(code);
                }
                Err(error) if is_missing(&error) && attempts > 0 => {
                    context.log.warning("The job's container has vanished. Running this stage again in a new one.");
                }
                Err(error) => return Err(start_failure(error)),
            }
        }
    }

    /// Its shell then waits for a script that never comes.
    pub async fn hold(&self, engine: &Engine) -> anyhow::Result<()> {
        let id = self.first.as_ref().ok_or_else(|| anyhow!("no script has run"))?;
        Ok(engine.docker.start_container(id, None).await?)
    }

    /// The user and group that scripts run as.
    pub async fn user_ids(&self, engine: &Engine, image: &ImageInspect) -> Result<(u32, u32), Fault> {
        let user = self.spec.user.as_ref().or(image.config.as_ref().and_then(|config| config.user.as_ref()));
        // Such an image need not have `id`.
        if user.is_none_or(|user| user.split(':').all(|name| matches!(name, "" | "0" | "root"))) {
            return Ok((0, 0));
        }
        let command = ["sh", "-c", "id -u; id -g"].map(String::from);
        let spec = ContainerCreateBody { entrypoint: Some(command.into()), cmd: Some(Vec::new()), ..self.spec.clone() };
        let id = engine.create_container("user", spec, self.platform.clone()).await?;
        let streams = engine.start_attached(&id).await.map_err(start_failure)?;
        let printed: Vec<_> =
            streams.output.take(16).map(|chunk| chunk.map(|it| it.to_string()).unwrap_or_default()).collect().await;
        match printed.concat().split_whitespace().map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok([uid, gid]) => Ok((*uid, *gid)),
            _ => {
                Err(Fault::new(Failure::Configuration, "FF_DISABLE_UMASK_FOR_DOCKER_EXECUTOR needs `id` in the image"))
            }
        }
    }

    async fn stop_when_asked(&self, engine: &Engine, id: &str, stop: &Stop) {
        stop.asked.cancelled().await;
        let stop = async {
            // With the host's processes in view, only Docker may choose whom to signal.
            if self.spec.host_config.as_ref().is_none_or(|host| host.pid_mode.is_none()) {
                let cmd = Some(["sh", "-c", TERMINATE].map(String::from).into());
                let exec = ExecConfig { cmd, user: Some("0".into()), ..Default::default() };
                if let Ok(exec) = engine.docker.create_exec(id, exec).await {
                    let detached = StartExecOptions { detach: true, ..Default::default() };
                    engine.docker.start_exec(&exec.id, Some(detached)).await.ok();
                }
                sleep(GRACE).await;
            }
            let options = StopContainerOptions { t: Some(GRACE.as_secs() as i32), signal: None };
            engine.docker.stop_container(id, Some(options)).await.ok();
            std::future::pending::<()>().await;
        };
        tokio::time::timeout(STOP_DEADLINE, stop).await.ok();
    }

    /// The summary at the log's end names a lack of memory.
    fn explain(&self, id: &str, state: &ContainerState, context: &Context) -> i32 {
        let (code, limit) = (state.exit_code.unwrap_or(1), self.spec.host_config.as_ref().and_then(|host| host.memory));
        let has_run_out = context.explain_kill()
            || code != 0 && context.meter.note_exit(id, code, state.oom_killed == Some(true), limit);
        if code == 137 && !has_run_out && context.meter.out_of_memory().is_none() {
            context.log.warning("A process was killed, which most often means that it ran out of memory.");
        }
        code as i32
    }
}

/// Whether a start before the checkout is the same to the job as one after it. An entrypoint or a health
/// check could look at the checkout, and the checkout could remove a folder that the container stands on.
fn may_start_early(spec: &ContainerCreateBody, image: &ImageInspect, builds: &str) -> bool {
    let config = image.config.clone().unwrap_or_default();
    let entrypoint = spec.entrypoint.as_ref().or(config.entrypoint.as_ref());
    let tmpfs = spec.host_config.iter().flat_map(|host| &host.tmpfs).flat_map(|mounts| mounts.keys());
    let mut folders = tmpfs.chain(config.volumes.iter().flatten()).chain(&config.working_dir);
    let preloads = spec.env.iter().chain(&config.env).flatten().any(|pair| pair.starts_with("LD_PRELOAD="));
    entrypoint.into_iter().flatten().all(String::is_empty)
        && config.healthcheck.is_none()
        && !preloads
        && folders.all(|folder| within(builds, folder).is_none())
}

/// Whatever ended a container while it waited is not the script's failure.
fn unless_ended(mut streams: AttachContainerResults) -> Option<AttachContainerResults> {
    let mut printed = Vec::new();
    while let Some(chunk) = streams.output.next().now_or_never() {
        printed.push(Ok(chunk?.ok()?));
        if printed.len() == MOST_EARLY_CHUNKS {
            break;
        }
    }
    Some(AttachContainerResults { output: stream::iter(printed).chain(streams.output).boxed(), ..streams })
}

async fn converse(
    engine: &Engine,
    id: &str,
    early_start: Option<Start>,
    context: &Context,
    script: &str,
) -> Result<ContainerState, Error> {
    let waiting = match early_start {
        Some(start) => unless_ended(start.await?),
        None => None,
    };
    let AttachContainerResults { mut input, output } = match waiting {
        Some(streams) => streams,
        None => engine.start_attached(id).await?,
    };
    context.meter.follow(id);
    let feed = async {
        // A container that ended early has its own exit code to report.
        input.write_all(script.as_bytes()).await.ok();
        input.shutdown().await.ok();
        std::future::pending().await
    };
    // A wait that begins after the exit is answered only once Docker has taken the container's network down.
    let mut exit = engine.docker.wait_container(id, None);
    tokio::select! {
        (exit, ()) = futures::future::join(exit.next(), relay(output, context.log.output(Source::Script))) => {
            if matches!(exit, Some(Ok(exit)) if exit.status_code == 0) {
                return Ok(ContainerState { exit_code: Some(0), ..Default::default() });
            }
        }
        () = feed => {}
    }
    loop {
        // A non-zero exit arrives as an error above, so the state is what counts.
        let state = engine.state(id).await?;
        if state.status == Some(ContainerStateStatusEnum::REMOVING) {
            return Err(Error::DockerResponseServerError {
                status_code: 404,
                message: "the container was removed".into(),
            });
        }
        if state.running != Some(true) {
            return Ok(state);
        }
        follow_again(engine, id, context).await;
    }
}

/// Docker has restarted and left the container running, or has yet to record its exit.
async fn follow_again(engine: &Engine, id: &str, context: &Context) {
    let options = AttachContainerOptions { stream: true, stdout: true, stderr: true, ..Default::default() };
    let copy = async {
        if let Ok(streams) = engine.docker.attach_container(id, Some(options)).await {
            relay(streams.output, context.log.output(Source::Script)).await;
        }
    };
    // An attachment that comes just after the exit waits for the next start.
    let exit = async {
        engine.docker.wait_container(id, None).next().await;
        sleep(LAST_OUTPUT).await;
    };
    tokio::select! {
        () = copy => sleep(RETURN_PAUSE).await,
        () = exit => {}
    }
}

/// An image that lacks its shell, entrypoint or user would fail on any builder.
fn is_images_fault(error: &Error) -> bool {
    let text = error.to_string();
    ["executable file not found", "unable to find user", "unable to find group", "exec: "]
        .iter()
        .any(|it| text.contains(it))
}

fn start_failure(error: Error) -> Fault {
    if is_images_fault(&error) {
        let advice = "The image needs `sh`, and any user or entrypoint that the job names.";
        return Fault::new(Failure::Configuration, format!("the job's container cannot start: {error}. {advice}"));
    }
    anyhow!(error).context("running the job's container").into()
}
