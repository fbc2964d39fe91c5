//! `spotrunner run`: wires the manager to the real world and turns signals into commands.

use std::{
    env,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, Mutex},
};

use anyhow::{Context, ensure};
use clap::Args;
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{User, geteuid},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing::{error, info, warn};

use super::{ConfigPath, logging::Logging};
use crate::{
    cloud::{CacheSigner, Gce, Paced},
    config::{self, ConfigError, Loaded},
    gitlab, http,
    link::RealHosts,
    manager::{self, Command, Health, Identity, Services},
    metrics::Metrics,
    store::{Fuse, Store},
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    /// Where builders and jobs in flight are recorded [default: /var/lib/spotrunner for root, else $XDG_STATE_HOME/spotrunner]
    #[arg(long, env = "STATE_DIRECTORY", value_name = "FOLDER")]
    state_dir: Option<PathBuf>,
    /// Run the shell executor's jobs as this user
    #[arg(short, long, value_name = "NAME", value_parser = reachable_user)]
    user: Option<String>,
    /// Treat each VM as the folder of its name under this one, as the sandbox makes them
    #[cfg_attr(feature = "sandbox", arg(long, hide = true))]
    #[cfg_attr(not(feature = "sandbox"), arg(skip))]
    rehearse: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> ExitCode {
    let loaded = match load(&arguments.config.path, &arguments.user) {
        Ok(loaded) => loaded,
        Err(error) => {
            eprintln!("{error}");
            return ExitCode::FAILURE;
        }
    };
    let logging = Logging::start(loaded.settings.log_level, loaded.settings.log_format);
    // A second worker keeps signals and /healthz answered while the first waits on the disk.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(serve(arguments, loaded, logging));
        // Shutting it down drops Google's token refresher, which makes a call still under way panic.
        std::mem::forget(runtime);
        result
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            error!(error = format!("{error:#}"), "Cannot run");
            ExitCode::FAILURE
        }
    }
}

async fn serve(arguments: Arguments, Loaded { settings, warnings }: Loaded, logging: Logging) -> anyhow::Result<()> {
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let metrics = Metrics::default();
    let gitlab = Arc::new(gitlab::Client::new(metrics.clone()));
    let commands =
        listen_for_signals(arguments.config.path.clone(), arguments.user, &settings, logging, gitlab.clone())?;
    // Each job holds a few sockets and files, and the usual soft limit is 1,024.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files.min(65_536), most_files)?;

    let folder = arguments.state_dir.map_or_else(default_state_folder, Ok)?;
    let in_folder = || format!("cannot use the state folder {} (see --state-dir)", folder.display());
    let store = Store::open(&folder, Fuse::default()).with_context(in_folder)?;
    let identity =
        Identity::find(&arguments.config.path, settings.manager_id.as_deref(), &store).with_context(in_folder)?;
    let needs_agent = settings.runners.iter().any(|runner| runner.job.docker.is_some());
    let hosts = RealHosts::new(store.folder(), needs_agent, arguments.rehearse)?;
    let health = Arc::new(Health::default());
    if let Some(address) = &settings.listen_address {
        let listener =
            TcpListener::bind(address).await.with_context(|| format!("cannot listen on listen_address {address}"))?;
        info!(address = %listener.local_addr()?, "Serving /metrics, /healthz and /readyz");
        tokio::spawn(http::serve(listener, metrics.clone(), health.clone()));
    }
    let (version, runners) = (env!("CARGO_PKG_VERSION"), settings.runners.len());
    info!(version, runners, manager_id = identity.manager_id, state = %store.folder().display(), "Starting spotrunner");
    let services = Services {
        store,
        cloud: Paced::new(Arc::new(Gce::default()), metrics.clone(), fastrand::Rng::new()),
        signer: CacheSigner::default(),
        gitlab,
        hosts: Arc::new(hosts),
        clock: Box::new(chrono::Utc::now),
        random: Mutex::new(fastrand::Rng::with_seed(uuid::Uuid::new_v4().as_u64_pair().0)),
        identity,
        working_directory: env::current_dir().context("cannot find the working directory")?,
        metrics,
        health,
        disk_is_failing: Default::default(),
    };
    manager::run(services, settings, commands).await.with_context(in_folder)
}

fn load(path: &Path, user: &Option<String>) -> Result<Loaded, ConfigError> {
    let mut loaded = config::load(path)?;
    let shell_runners = loaded.settings.runners.iter_mut().filter(|runner| runner.job.docker.is_none());
    shell_runners.for_each(|runner| runner.job.shell_user.clone_from(user));
    Ok(loaded)
}

fn reachable_user(name: &str) -> anyhow::Result<String> {
    let user = User::from_name(name)?.context("there is no such user; create it, or leave the flag out")?;
    ensure!(geteuid().is_root() || geteuid() == user.uid, "only root can run jobs as another user");
    Ok(user.name)
}

fn default_state_folder() -> anyhow::Result<PathBuf> {
    if geteuid().is_root() {
        return Ok("/var/lib/spotrunner".into());
    }
    let base = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(base.context("there is no home folder to keep state in; give --state-dir")?.join("spotrunner"))
}

fn listen_for_signals(
    path: PathBuf,
    user: Option<String>,
    first: &config::Settings,
    logging: Logging,
    gitlab: Arc<gitlab::Client>,
) -> anyhow::Result<mpsc::Receiver<Command>> {
    let (mut hangup, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let fixed = (first.listen_address.clone(), first.manager_id.clone());
    let reload = move || {
        let Loaded { settings, warnings } =
            load(&path, &user).inspect_err(|error| error!(%error, "Keeping the old configuration")).ok()?;
        logging.set(settings.log_level, settings.log_format);
        warnings.iter().for_each(|warning| warn!("{warning}"));
        if (&settings.listen_address, &settings.manager_id) != (&fixed.0, &fixed.1) {
            warn!("A new listen_address or manager_id takes effect at the next start");
        }
        gitlab.forget_connections();
        info!("Configuration reloaded");
        Some(Command::Reload(Box::new(settings)))
    };
    let (sender, receiver) = mpsc::channel(8);
    tokio::spawn(async move {
        loop {
            let command = tokio::select! {
                _ = hangup.recv() => reload(),
                _ = quit.recv() => Some(Command::Quit),
                _ = terminate.recv() => Some(Command::Terminate),
                _ = interrupt.recv() => Some(Command::Terminate),
            };
            if let Some(command) = command
                && sender.send(command).await.is_err()
            {
                break;
            }
        }
    });
    Ok(receiver)
}
