//! The long-lived agent: it holds one run, and serves any manager that connects.

mod connection;
mod launch;
mod run;
mod socket;
mod warming;

use std::{
    collections::VecDeque,
    path::PathBuf,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

pub use launch::start;
use run::Run;
use socket::Home;
pub use socket::attach;
use spotrunner_job::{Assignment, DockerSettings, Preparation};
use spotrunner_protocol::{Cancel, HostStep, RunId};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use warming::Warming;

use crate::{
    Program, host,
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
/// Far more jobs than can pass while one message is delayed.
const RELEASES_REMEMBERED: usize = 256;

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
    run: watch::Sender<Option<Arc<Run>>>,
    /// A late `Start` must not bring one of these back, nor a late `Release` end a later run.
    released: Mutex<VecDeque<RunId>>,
    /// Set once Docker was made ready, and from then on it is watched.
    docker: watch::Sender<Option<DockerSettings>>,
    /// One `Prepare` or `Release` at a time.
    upkeep: tokio::sync::Mutex<()>,
    managers: watch::Sender<usize>,
    exit: CancellationToken,
    untidy: AtomicBool,
    warming: Warming,
}

pub async fn serve(options: Options, program: Program) -> anyhow::Result<()> {
    let home = Home::open(&options.dir)?;
    let Some(_lock) = home.lock()? else { return Ok(()) };
    let mut terminate = signal(SignalKind::terminate())?;
    let own_host = match &options.own_host {
        Some(id) => OwnHost::confirm(id).await,
        None => None,
    };
    let listener = home.listen()?;
    let agent = Arc::new(Agent {
        notice: Notice::new(options.watch_preemption),
        options,
        program,
        own_host,
        sick: watch::Sender::new(None),
        run: watch::Sender::new(None),
        masks: Mutex::default(),
        working_directory: OnceLock::new(),
        released: Mutex::default(),
        docker: watch::Sender::new(None),
        upkeep: tokio::sync::Mutex::new(()),
        managers: watch::Sender::new(0),
        exit: CancellationToken::new(),
        untidy: AtomicBool::new(false),
        warming: Warming::default(),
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
    timeout(TEAR_DOWN_LIMIT, agent.end_run()).await.ok();
    Ok(())
}

impl Agent {
    fn start(self: &Arc<Self>, id: RunId, assignment: Assignment) {
        let earlier = self.run.borrow().clone();
        if earlier.as_ref().is_some_and(|run| run.id == id) || self.was_released(id) {
            return;
        }
        self.working_directory.get_or_init(|| assignment.identity.working_directory.clone());
        self.run.send_replace(Some(Run::start(self.clone(), id, assignment, earlier)));
    }

    fn held(&self, id: RunId) -> Option<Arc<Run>> {
        self.run.borrow().clone().filter(|run| run.id == id)
    }

    async fn prepare(&self, preparation: &Preparation) -> Result<(), Unfit> {
        let _upkeep = self.upkeep.lock().await;
        if self.options.own_host.is_some() && self.own_host.is_none() {
            eprintln!("preparing without changing this machine, which is not confirmed to be the manager's VM");
        }
        *self.masks.lock().expect("never poisoned") = host::masks_for(preparation);
        host::prepare(self.own_host.as_ref(), preparation).await.map_err(|unfit| self.masked(unfit))?;
        self.docker.send_replace(preparation.docker.clone());
        Ok(())
    }

    async fn release(&self, meant: Option<RunId>) -> Result<(), Unfit> {
        let _upkeep = self.upkeep.lock().await;
        if let Some(meant) = meant {
            let holds_another = self.run.borrow().as_ref().is_some_and(|run| run.id != meant);
            if holds_another && self.was_released(meant) {
                return Ok(());
            }
            self.note_release(meant);
        }
        // Without Docker, the cleaning up would only use up its time.
        let mut sick = self.sick.subscribe();
        let has_ended = tokio::select! {
            biased;
            ended = timeout(TEAR_DOWN_LIMIT, self.end_run()) => ended.is_ok(),
            _ = sick.wait_for(Option::is_some) => false,
        };
        if let Some(unfit) = self.sick.borrow().clone() {
            return Err(unfit);
        }
        if !has_ended || self.untidy.load(Ordering::Relaxed) {
            return Err(Unfit::new(HostStep::CleanUp, "the last job's containers could not all be removed"));
        }
        let docker = self.docker.borrow().clone();
        match self.own_host.as_ref().zip(docker) {
            Some((host, docker)) => host.make_room(&docker).await.map_err(|unfit| self.masked(unfit)),
            None => Ok(()),
        }
    }

    fn was_released(&self, id: RunId) -> bool {
        self.released.lock().expect("never poisoned").contains(&id)
    }

    fn note_release(&self, id: RunId) {
        let mut released = self.released.lock().expect("never poisoned");
        released.retain(|known| *known != id);
        released.push_front(id);
        released.truncate(RELEASES_REMEMBERED);
    }

    async fn end_run(&self) {
        let Some(run) = self.run.borrow().clone() else { return };
        run.orders.cancel(Cancel::Abort);
        run.torn_down.cancelled().await;
        self.note_release(run.id);
        self.run.send_if_modified(|held| held.take_if(|held| held.id == run.id).is_some());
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
        let (run, docker) = (self.run.borrow().clone(), self.docker.borrow().clone());
        if let Some(run) = run {
            run.orders.give_up(&cause);
            timeout(TEAR_DOWN_LIMIT, run.torn_down.cancelled()).await.ok();
        }
        if let Some(docker) = docker {
            let folder = self.working_directory.get().cloned().unwrap_or_default();
            let wiped = timeout(WIPE_LIMIT, host.wipe(&docker, &folder.to_string_lossy())).await;
            if let Err(error) = wiped.unwrap_or_else(|late| Err(late.into())) {
                eprintln!("wiping the builder: {error:#}");
            }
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
            if visited || self.run.borrow().as_ref().is_some_and(|run| run.is_working()) {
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
