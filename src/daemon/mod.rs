//! `spotrunner run`: wires the manager to the real world.

mod memory;
mod panics;
mod reload;
mod signals;
mod systemd;
mod token_news;
mod token_rotation;

use std::{env, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, ensure};
use clap::Args;
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::geteuid,
};
use reload::{Reloader, Source, Stamp};
use signals::Signals;
use spotrunner_agent::name_service::Account;
use spotrunner_config as config;
use spotrunner_config::Loaded;
use spotrunner_gitlab as gitlab;
use spotrunner_http as http;
use spotrunner_http::Tokens;
use spotrunner_manager as manager;
use spotrunner_manager::{Control, Health, Identity, Services};
use spotrunner_metrics::Metrics;
use spotrunner_store::{FaultHook, Store};
use tokio::sync::mpsc;
use tracing::{error, info};

use crate::{
    daemon::token_rotation::Rotation,
    flags::{ConfigPath, LogFlags, StateDir},
    handover::Handover,
    logging::Logging,
};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
    /// Run the shell executor's jobs as this user
    #[arg(short, long, value_name = "NAME", value_parser = reachable_user)]
    user: Option<String>,
    /// Change to this folder first; the shell executor keeps its builds and caches there
    #[arg(short = 'd', long, value_name = "FOLDER")]
    working_directory: Option<PathBuf>,
    /// Overrides the config's listen_address
    #[arg(long, env = "LISTEN_ADDRESS", value_name = "HOST:PORT")]
    listen_address: Option<String>,
    /// Has no effect; gitlab-runner's units pass it
    #[arg(short = 'n', long, value_name = "NAME")]
    service: Option<String>,
    /// Has no effect: the log goes to stderr, and from there to the journal
    #[arg(long, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    syslog: Option<Option<String>>,
    /// Treat each VM as the folder of its name under this one, as the sandbox makes them
    #[cfg_attr(feature = "sandbox", arg(long, hide = true))]
    #[cfg_attr(not(feature = "sandbox"), arg(skip))]
    rehearse: Option<PathBuf>,
}

pub fn run(arguments: Arguments, log: &LogFlags) -> ExitCode {
    let caught = Signals::catch().context("cannot catch signals");
    let (mut signals, (source, stamp, loaded)) = match caught.and_then(|it| Ok((it, load(&arguments, log)?))) {
        Ok(loaded) => loaded,
        Err(error) => {
            eprintln!("{error:#}");
            return ExitCode::FAILURE;
        }
    };
    memory::tune_allocator();
    let logging = Logging::start(loaded.settings.log_level, loaded.settings.log_format);
    panics::end_the_process();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(serve(arguments, (source, stamp), loaded, logging, &mut signals));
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

fn load(arguments: &Arguments, log: &LogFlags) -> anyhow::Result<(Source, Stamp, Loaded)> {
    if let Some(folder) = &arguments.working_directory {
        env::set_current_dir(folder).with_context(|| format!("cannot use --working-directory {}", folder.display()))?;
    }
    let address = arguments.listen_address.as_deref().filter(|address| !address.is_empty());
    let address = address.map(config::listen_address).transpose().map_err(anyhow::Error::msg);
    let source = Source {
        path: arguments.config.path.clone(),
        user: arguments.user.clone(),
        listen_address: address.context("--listen-address")?,
        log: log.choice()?,
    };
    let (stamp, loaded) = (source.stamp(), source.load()?);
    Ok((source, stamp, loaded))
}

async fn serve(
    arguments: Arguments,
    file: (Source, Stamp),
    mut loaded: Loaded,
    logging: Logging,
    signals: &mut Signals,
) -> anyhow::Result<()> {
    let settings = &loaded.settings;
    // Each job holds a few sockets and files, and the usual soft limit is 1,024.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files.min(65_536), most_files)?;

    let folder = arguments.state.path()?;
    let in_folder = || format!("cannot use the state folder {} (see --state-dir)", folder.display());
    let store = Store::open(&folder, FaultHook::default()).with_context(in_folder)?;
    let identity =
        Identity::find(&arguments.config.path, settings.manager_id.as_deref(), &store).with_context(in_folder)?;
    let needs_agent = settings.runners.iter().any(|runner| runner.job.docker.is_some() || runner.pool.is_some());
    let hosts = crate::folder_hosts::or_real(arguments.rehearse, store.folder(), needs_agent)?;
    let tokens =
        Tokens::find(settings.admin_token_file.as_deref(), settings.read_only_token_file.as_deref(), store.folder())?;

    let (metrics, health) = (Metrics::default().with_process(), Arc::new(Health::new(logging.events())));
    logging.count_in(metrics.gitlab_runner.errors.clone());
    let (sender, commands) = mpsc::channel(8);
    let reloader = Arc::new(Reloader {
        source: file.0,
        stamp: file.1.into(),
        fixed: (settings.listen_address.clone(), settings.manager_id.clone()),
        state_folder: store.folder().into(),
        rotation: Rotation::new(&arguments.config.path, store.folder()),
        logging,
        tokens: Arc::new(tokens),
        gitlab: Arc::new(gitlab::Client::new(metrics.clone())),
        control: Arc::new(Control::new(sender)),
        health: health.clone(),
        metrics: metrics.clone(),
        port_is_lent: Default::default(),
    });
    reloader.adopt(&mut loaded);
    listen(&reloader)?;
    tokio::spawn(reloader.clone().watch());
    tokio::spawn(token_news::follow(reloader.clone()));
    let rotation = reloader.rotation.clone();
    tokio::spawn(systemd::report(reloader.control.clone()));

    let (version, runners) = (env!("CARGO_PKG_VERSION"), loaded.settings.runners.len());
    info!(version, runners, manager_id = identity.manager_id, state = %store.folder().display(), "Starting spotrunner");
    let here = env::current_dir().context("cannot find the working directory")?;
    let services =
        Services { gitlab: reloader.gitlab.clone(), health, ..Services::real(store, hosts, identity, here, metrics)? };
    let result = tokio::select! {
        biased;
        never = signals.obey(&reloader) => match never {},
        result = manager::run(services, loaded.settings, commands) => result,
    };
    rotation.finish().await;
    result.with_context(in_folder)
}

/// Opens the admin socket, and the port if there is one.
fn listen(reloader: &Arc<Reloader>) -> anyhow::Result<()> {
    let folder = &reloader.state_folder;
    let socket =
        http::socket::listen(folder).with_context(|| format!("cannot make a socket in {}", folder.display()))?;
    let bind = |address: &String| {
        http::Port::bind(address, Handover::read(folder).is_some(), reloader.port_is_lent.subscribe())
            .with_context(|| format!("cannot listen on listen_address {address}"))
    };
    let port = reloader.fixed.0.as_ref().map(bind).transpose()?;
    let backend = http::Backend {
        control: reloader.control.clone(),
        health: reloader.health.clone(),
        metrics: reloader.metrics.clone(),
        ledger: http::Ledger::new(folder.clone()),
        tokens: reloader.tokens.clone(),
        config_file: reloader.clone(),
    };
    Ok(http::serve(backend, socket, port)?)
}

fn reachable_user(name: &str) -> anyhow::Result<String> {
    let user = Account::named(name)?.context("there is no such user; create it, or leave the flag out")?;
    ensure!(geteuid().is_root() || geteuid() == user.uid, "only root can run jobs as another user");
    Ok(name.into())
}
