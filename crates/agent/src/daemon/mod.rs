//! The long-lived agent: it holds a run for each of its slots, and serves any manager that connects.

mod baking;
mod connection;
mod launch;
mod release;
mod run;
mod socket;
mod warming;

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
pub use launch::start;
use run::Run;
use socket::Home;
pub use socket::attach;
use spotrunner_job::{Assignment, DockerSettings, Preparation};
use spotrunner_protocol::{HostStep, MANAGER_ROOTS, RunId};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use warming::Warming;

use crate::{
    Program,
    executor::docker::PrivateImages,
    host,
    host::{Notice, OwnHost, Unfit},
    log::Masks,
    task::OUTAGE_SECONDS,
};

const TICK: Duration = Duration::from_millis(500);
const PATIENCE_ON_MANAGERS_HOST: Duration = Duration::from_secs(86_400);
/// Long enough to tell the manager, and short enough not to hold up the shutdown.
const FAREWELL: Duration = Duration::from_secs(5);
const TEAR_DOWN_LIMIT: Duration = Duration::from_secs(180);
const WIPE_LIMIT: Duration = Duration::from_secs(600);
/// Far more than any builder has slots.
const MOST_RUNS: usize = 256;

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The folder for the agent's socket and log
    #[arg(long)]
    dir: PathBuf,
    /// Exit after one job
    #[arg(long)]
    once: bool,
    /// Tell the manager when this VM is preempted or shut down
    #[arg(long)]
    watch_preemption: bool,
    /// Install Docker, and prune and wipe the disk as needed, if this is the VM with that id
    #[arg(long, value_name = "INSTANCE_ID")]
    own_host: Option<String>,
    /// The user that the manager logs in as, who runs the `instance` executor's jobs.
    #[arg(long, hide = true, env = "SUDO_USER", default_value = "root")]
    login: String,
    #[arg(long, hide = true, env = "SPOTRUNNER_ABANDONED_AFTER_SECONDS", default_value_t = 1800)]
    abandoned_after_seconds: u64,
    #[arg(long, hide = true, env = "SPOTRUNNER_OUTAGE_SECONDS", default_value_t = OUTAGE_SECONDS)]
    outage_seconds: u64,
    #[arg(long, hide = true, default_value_t = 120)]
    sick_after_seconds: u64,
}

struct Agent {
    options: Options,
    program: Program,
    notice: Notice,
    own_host: Option<OwnHost>,
    sick: watch::Sender<Option<Unfit>>,
    /// For the secrets of the builder's own settings.
    masks: Mutex<Masks>,
    /// The first job's, by which a relative `cache_dir` is found.
    working_directory: OnceLock<PathBuf>,
    manager_roots: Mutex<String>,
    /// Its disk is becoming an image, so no job may reach it.
    is_scrubbed: AtomicBool,
    slots: AtomicU32,
    runs: Mutex<BTreeMap<RunId, Arc<Run>>>,
    /// A late `Start` must not bring one of these back, nor a late `Release` end a later run.
    released: Mutex<VecDeque<RunId>>,
    /// Set once Docker was made ready, and from then on it is watched.
    docker: watch::Sender<Option<DockerSettings>>,
    /// One `Prepare`, or `Release` of the whole builder, at a time.
    upkeep: tokio::sync::Mutex<()>,
    managers: watch::Sender<usize>,
    exit: CancellationToken,
    /// Something of a job is left on the host.
    untidy: AtomicBool,
    warming: Warming,
    private_images: PrivateImages,
}

pub async fn serve(options: Options, program: Program) -> anyhow::Result<()> {
    let home = Home::open(&options.dir)?;
    let Some(_lock) = home.lock()? else { return Ok(()) };
    let mut terminate = signal(SignalKind::terminate())?;
    let own_host = match &options.own_host {
        Some(id) => OwnHost::confirm(id, &options.login, &options.dir).await,
        None => None,
    };
    let listener = home.listen()?;
    let manager_roots = std::fs::read_to_string(options.dir.join(MANAGER_ROOTS)).unwrap_or_default();
    let agent = Arc::new(Agent {
        notice: Notice::new(options.watch_preemption),
        options,
        program,
        own_host,
        sick: watch::Sender::new(None),
        manager_roots: Mutex::new(manager_roots),
        is_scrubbed: AtomicBool::new(false),
        slots: AtomicU32::new(1),
        runs: Mutex::default(),
        masks: Mutex::default(),
        working_directory: OnceLock::new(),
        released: Mutex::default(),
        docker: watch::Sender::new(None),
        upkeep: tokio::sync::Mutex::new(()),
        managers: watch::Sender::new(0),
        exit: CancellationToken::new(),
        untidy: AtomicBool::new(false),
        warming: Warming::default(),
        private_images: PrivateImages::default(),
    });
    tokio::spawn(agent.clone().watch_docker());
    let accepting = agent.clone();
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(connection::serve(accepting.clone(), stream))),
                Err(_) => sleep(TICK).await,
            }
        }
    });
    tokio::select! {
        () = agent.exit.cancelled() => {}
        () = agent.until_unwanted(&home) => {}
        _ = terminate.recv() => if agent.options.watch_preemption {
            agent.notice.shutting_down().await;
            sleep(FAREWELL).await;
        },
    }
    timeout(TEAR_DOWN_LIMIT, agent.end_all()).await.ok();
    Ok(())
}

impl Agent {
    fn start(self: &Arc<Self>, id: RunId, assignment: Assignment) {
        let mut runs = self.runs.lock().expect("never poisoned");
        let is_closed = runs.len() >= MOST_RUNS || self.is_scrubbed.load(Ordering::Relaxed);
        if is_closed || runs.contains_key(&id) || self.was_released(id) {
            return;
        }
        let earlier = if self.is_shared() { BTreeMap::new() } else { std::mem::take(&mut *runs) };
        self.working_directory.get_or_init(|| assignment.identity.working_directory.clone());
        runs.insert(id, Run::start(self.clone(), id, assignment, earlier.into_values().collect()));
    }

    fn manager_roots(&self) -> MutexGuard<'_, String> {
        self.manager_roots.lock().expect("never poisoned")
    }

    fn is_shared(&self) -> bool {
        self.slots.load(Ordering::Relaxed) > 1
    }

    fn held(&self, id: RunId) -> Option<Arc<Run>> {
        self.runs.lock().expect("never poisoned").get(&id).cloned()
    }

    fn all_held(&self) -> Vec<Arc<Run>> {
        self.runs.lock().expect("never poisoned").values().cloned().collect()
    }

    async fn prepare(self: &Arc<Self>, preparation: &Preparation) -> Result<(), Unfit> {
        let _upkeep = self.upkeep.lock().await;
        if self.options.own_host.is_some() && self.own_host.is_none() {
            // Its jobs would run as root, and in the manager's folders.
            if preparation.docker.is_none() {
                return Err(Unfit::new(HostStep::SetUp, host::UNCONFIRMED));
            }
            eprintln!("preparing without changing this machine, which is not confirmed to be the manager's VM");
        }
        *self.masks.lock().expect("never poisoned") = host::masks_for(preparation);
        let prepared = host::prepare(self.own_host.as_ref(), preparation, |docker| self.pull_expected(docker));
        prepared.await.map_err(|unfit| self.masked(unfit))?;
        self.notice.set_length(preparation.setup.notice);
        self.docker.send_replace(preparation.docker.clone());
        self.slots.store(preparation.setup.slots, Ordering::Relaxed);
        Ok(())
    }

    async fn watch_docker(self: Arc<Self>) {
        let mut prepared = self.docker.subscribe();
        let Ok(Some(settings)) = prepared.wait_for(Option::is_some).await.map(|it| it.clone()) else { return };
        let cause = host::until_docker_fails(&settings, self.docker_patience(), || false).await;
        self.fall_sick(Unfit::new(HostStep::CheckDocker, cause));
    }

    fn docker_patience(&self) -> Duration {
        Duration::from_secs(self.options.sick_after_seconds)
    }

    /// The first cause stands.
    fn fall_sick(&self, unfit: Unfit) {
        let unfit = self.masked(unfit);
        eprintln!("{}: {}", unfit.step, unfit.cause);
        self.sick.send_if_modified(|sick| sick.is_none() && sick.replace(unfit).is_none());
    }

    fn masked(&self, unfit: Unfit) -> Unfit {
        unfit.masked(&self.masks.lock().expect("never poisoned"))
    }

    /// A job's masked log and its result are kept, for a manager that comes back after all.
    async fn abandon(&self, host: &OwnHost) {
        let cause = format!("the builder was wiped after {} s without a manager", self.options.abandoned_after_seconds);
        self.fall_sick(Unfit::new(HostStep::AwaitManager, &cause));
        let (runs, docker) = (self.all_held(), self.docker.borrow().clone());
        runs.iter().for_each(|run| run.orders.give_up(&cause));
        timeout(TEAR_DOWN_LIMIT, join_all(runs.iter().map(|run| run.torn_down.cancelled()))).await.ok();
        let folder = self.working_directory.get().cloned().unwrap_or_default();
        let wiped = timeout(WIPE_LIMIT, host.wipe(docker.as_ref(), &folder.to_string_lossy())).await;
        if let Err(error) = wiped.unwrap_or_else(|late| Err(late.into())) {
            eprintln!("wiping the builder: {error:#}");
        }
        host.mark_abandoned().await;
    }

    /// Returns when the agent's folder has gone, or no manager will be back. An own host is abandoned instead.
    async fn until_unwanted(&self, home: &Home) {
        let (mut managers, mut wanted, mut own_host) =
            (self.managers.subscribe(), Instant::now(), self.own_host.as_ref());
        while home.exists() {
            sleep(TICK).await;
            let visited = managers.has_changed().unwrap_or(false) | (*managers.borrow_and_update() > 0);
            // The clock starts anew when a script ends, so that its result has time to be fetched.
            if visited || self.all_held().iter().any(|run| run.is_working()) {
                wanted = Instant::now();
            }
            match own_host {
                Some(host) if wanted.elapsed().as_secs() >= self.options.abandoned_after_seconds => {
                    self.abandon(host).await;
                    own_host = None;
                }
                _ if self.options.once && wanted.elapsed() >= PATIENCE_ON_MANAGERS_HOST => return,
                _ => {}
            }
        }
    }
}
