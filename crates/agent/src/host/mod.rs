//! The machine under the agent. All that changes it is a method of [`OwnHost`], which exists only
//! after the metadata server has confirmed that this is the VM that the manager created.

mod cgroups;
mod claims;
mod disk;
mod install;
mod instance;
mod lease;
mod metadata;
mod networks;
mod notice;
mod readiness;
mod scrub;
mod unfit;

use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    pin::pin,
    process::Stdio,
    sync::OnceLock,
    time::Duration,
};

use anyhow::{Context, ensure};
use bollard::{Docker, models::SystemInfo};
pub use cgroups::Cgroup;
use cgroups::Cgroups;
use claims::Claims;
use disk::Baseline;
pub use disk::{has_a_socket, mounts_the_socket};
use instance::Instance;
pub use lease::Lease;
use metadata::Metadata;
use networks::Networks;
pub use notice::Notice;
pub use readiness::fetch;
use spotrunner_job::{DockerSettings, EngineSettings, MIRROR_FLAG, Preparation};
use spotrunner_protocol::HostStep;
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};
pub use unfit::{Unfit, masks_for};

use crate::executor::docker::{Pull, connect, runner_policies};

/// Docker may still be starting, on a machine that is busy booting.
const DOCKER_START_DEADLINE: Duration = Duration::from_secs(180);
const COMMAND_DEADLINE: Duration = Duration::from_secs(600);
const AGENT_ATTRIBUTE: &str = "instance/guest-attributes/spotrunner/agent";
const ABANDONED_ATTRIBUTE: &str = "instance/guest-attributes/spotrunner/abandoned";
/// Google allows ten uses of a VM's guest attributes a minute, the manager's among them.
const MARK_PAUSE: Duration = Duration::from_secs(60);
const MARK_TRIES: u32 = 30;
/// Patience with Docker is counted in this many steps, so that a stall of the agent itself uses up only one.
const STEPS: u32 = 24;
pub const UNCONFIRMED: &str = "the metadata server does not confirm that this is the VM";

/// What is in a `OnceLock` is set when the builder is first ready, if it needs that.
#[derive(Default)]
pub struct OwnHost {
    instance_id: String,
    login: String,
    /// The agent's.
    folder: PathBuf,
    claims: Claims,
    baseline: OnceLock<Baseline>,
    docker_root: OnceLock<Option<PathBuf>>,
    cgroups: OnceLock<Cgroups>,
    networks: OnceLock<Networks>,
    instance: OnceLock<Instance>,
}

impl OwnHost {
    pub async fn confirm(instance_id: &str, login: &str, folder: &Path) -> Option<Self> {
        let metadata = Metadata::new();
        let mut answer = metadata.get("instance/id").await;
        for _ in 0..4 {
            if answer.is_err() {
                sleep(Duration::from_millis(500)).await;
                answer = metadata.get("instance/id").await;
            }
        }
        if !answer.as_ref().is_ok_and(|id| id == instance_id) {
            eprintln!(
                "this is not instance {instance_id}, so it is left unchanged: the metadata server gave {answer:?}"
            );
            return None;
        }
        // A manager that has lost its state learns from these that the VM once got an agent.
        tokio::spawn(async move {
            // The boot's own writes may have used up this minute's.
            sleep(MARK_PAUSE).await;
            metadata.put(AGENT_ATTRIBUTE, "started").await
        });
        tell_console("spotrunner: agent started\n");
        Some(Self { instance_id: instance_id.into(), login: login.into(), folder: folder.into(), ..Self::default() })
    }

    /// Tells any manager that the VM may be deleted. To power it off would clear its run limit.
    pub async fn mark_abandoned(&self) {
        // The console serves where guest attributes are turned off.
        tell_console("spotrunner: builder abandoned\n");
        let metadata = Metadata::new();
        for _ in 0..MARK_TRIES {
            let Err(error) = metadata.put(ABANDONED_ATTRIBUTE, "true").await else { return };
            eprintln!("marking the VM as abandoned: {error}");
            sleep(MARK_PAUSE).await;
        }
    }
}

fn tell_console(line: &str) {
    let console = File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open("/dev/ttyS0");
    console.and_then(|mut console| console.write_all(line.as_bytes())).ok();
}

/// For `doctor --report`, and for whoever reads the console of a builder that failed.
fn tell_console_of(info: SystemInfo) {
    let [version, driver, system, kernel] =
        [info.server_version, info.driver, info.operating_system, info.kernel_version].map(Option::unwrap_or_default);
    tell_console(&format!("spotrunner: Docker {version} with {driver}, on {system} with Linux {kernel}\n"));
}

/// `may_pull` is called once other images may be pulled beside the helper.
pub async fn prepare(
    own_host: Option<&OwnHost>,
    preparation: &Preparation,
    may_pull: impl FnOnce(Docker),
) -> Result<(), Unfit> {
    let Preparation { docker, engine, setup, helper_login, .. } = preparation;
    let Some(settings) = docker else {
        let Some(host) = own_host else { return Ok(()) };
        return host.prepare_instance(engine, setup).await;
    };
    match own_host {
        Some(host) => {
            host.await_start_up(engine, setup).await?;
            host.install_docker(engine).await.map_err(at(HostStep::InstallDocker))?;
            if !is_configured_already(engine, settings).await? {
                host.configure_docker(engine).await.map_err(at(HostStep::ConfigureDocker))?;
            }
            // Some settings exist only once Docker has loaded its kernel modules.
            await_docker(settings).await?;
            host.clamp_segment_size().await;
            host.set_up(engine, setup).await?;
        }
        None if setup.waits() > 0 || !setup.sysctls.is_empty() => {
            return Err(Unfit::new(HostStep::SetUp, UNCONFIRMED));
        }
        None => {}
    }
    // What was waited for may have restarted Docker, or have been what the pull needs.
    let docker = await_docker(settings).await?;
    if let Some(host) = own_host {
        host.record_baseline(&docker).await.map_err(at(HostStep::Inventory))?;
        may_pull(docker.clone());
    }
    let helper = settings.common_helper_image();
    let pull_helper = async {
        let Some(name) = &helper else { return Ok(()) };
        let pull = Pull { name, policies: &runner_policies(settings), platform: None, login: helper_login.as_ref() };
        let pulled = pull.run(&docker, &|line| eprintln!("{line}")).await;
        pulled.map(drop).map_err(|fault| Unfit::new(HostStep::PullHelper, fault.message))
    };
    let Some(host) = own_host else { return pull_helper.await };
    let look_around = async {
        let info = docker.info().await.map_err(|error| Unfit::new(HostStep::Inventory, error))?;
        host.docker_root.get_or_init(|| info.docker_root_dir.clone().map(Into::into));
        if setup.slots > 1 {
            host.cgroups.get_or_init(|| Cgroups::for_docker(&info, engine, setup.slots));
            host.survey_networks(&docker).await;
        }
        tell_console_of(info);
        Ok(())
    };
    tokio::try_join!(pull_helper, look_around)?;
    if let Some((url, helper)) = setup.network_check_url.as_ref().zip(helper) {
        host.await_container_network(url, &helper, setup).await.map_err(at(HostStep::ContainerNetwork))?;
    }
    Ok(())
}

fn at(step: HostStep) -> impl Fn(anyhow::Error) -> Unfit {
    move |error| Unfit::new(step, error)
}

/// Saves a restart where the only options are mirrors that Docker tries first anyway, as on Container-Optimized OS.
async fn is_configured_already(engine: &EngineSettings, settings: &DockerSettings) -> Result<bool, Unfit> {
    let wanted: Option<Vec<_>> = engine.flags.iter().map(|flag| flag.strip_prefix(MIRROR_FLAG)).collect();
    let Some(wanted) = wanted.filter(|_| engine.environment.is_empty()) else { return Ok(false) };
    if wanted.is_empty() {
        return Ok(true);
    }
    let info = timeout(DOCKER_START_DEADLINE, await_docker(settings).await?.info()).await.ok().and_then(Result::ok);
    let mirrors = info.and_then(|info| info.registry_config?.mirrors).unwrap_or_default();
    let plain = |url: &str| url.trim_end_matches('/').to_owned();
    Ok(mirrors.iter().take(wanted.len()).map(|url| plain(url)).eq(wanted.into_iter().map(plain)))
}

async fn await_docker(settings: &DockerSettings) -> Result<Docker, Unfit> {
    let deadline = Instant::now() + DOCKER_START_DEADLINE;
    loop {
        match timeout(DOCKER_START_DEADLINE, connect(settings)).await.context("Docker does not answer").flatten() {
            Ok(docker) => return Ok(docker),
            Err(error) if Instant::now() >= deadline => return Err(Unfit::new(HostStep::StartDocker, error)),
            Err(_) => sleep(Duration::from_millis(250)).await,
        }
    }
}

/// Returns the cause, once Docker has been silent for `patience` or has refused for a quarter of that.
/// `is_heard` says whether Docker has given another sign of life since it was last called.
pub async fn until_docker_fails(
    settings: &DockerSettings,
    patience: Duration,
    mut is_heard: impl FnMut() -> bool,
) -> String {
    let (step, mut refusals) = (patience / STEPS, 0);
    loop {
        sleep(step).await;
        let (mut question, mut silent_steps) = (pin!(connect(settings)), 0);
        let answer = loop {
            match timeout(step, &mut question).await {
                Ok(answer) => break answer,
                Err(_) if is_heard() => silent_steps = 0,
                Err(_) => silent_steps += 1,
            }
            if silent_steps == STEPS {
                return format!("Docker has not answered for {} s", patience.as_secs());
            }
        };
        refusals = if answer.is_ok() || is_heard() { 0 } else { refusals + 1 };
        if let Some(error) = answer.err().filter(|_| refusals >= STEPS / 4) {
            return format!("Docker has stopped: {}", error.root_cause());
        }
    }
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Runs `code` with `arguments` as `$1` and so on, and gives what it printed.
async fn shell(code: &str, arguments: &[&str]) -> anyhow::Result<String> {
    shell_with(&[], code, arguments).await
}

/// As [`shell`], with the proxies that `environment` names.
async fn shell_with(environment: &[(String, String)], code: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let mut command = Command::new("/bin/sh");
    for (name, value) in environment.iter().filter(|(name, _)| name.to_ascii_lowercase().ends_with("_proxy")) {
        // Docker reads either case, but apt only the lower.
        command.env(name.to_ascii_lowercase(), value).env(name.to_ascii_uppercase(), value);
    }
    command.args(["-ec", &format!("exec 2>&1; PATH=$PATH:/usr/sbin:/sbin; {code}"), "sh"]).args(arguments);
    let output = timeout(COMMAND_DEADLINE, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = output.context("it took more than 10 minutes")??;
    let printed = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    let tail = match printed.len().checked_sub(1000) {
        // From a word's start, since half a secret would not be masked.
        Some(cut) => printed[printed.ceil_char_boundary(cut)..].trim_start_matches(|c: char| !c.is_whitespace()),
        None => &printed,
    };
    ensure!(output.status.success(), "{}: {tail}", output.status);
    Ok(printed)
}
