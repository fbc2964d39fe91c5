//! The machines that the commands know: the state folder's builders, other managers', and docker-machine's leftovers.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow, bail};
use spotrunner_cloud::{AgentMark, Cloud, Gce, Power, Vm, VmName};
use spotrunner_config as config;
use spotrunner_config::{Pool, Settings};
use spotrunner_pool::Placement;
use spotrunner_store as store;
use spotrunner_store::{BuilderRecord, StoreError};
use tokio::{sync::OnceCell, time::timeout};

use super::{labelled, legacy};
use crate::flags::{ConfigPath, StateDir};

pub const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Source {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
}

/// Reads the config only when it must, so that most commands work without one.
pub struct Fleet {
    pub folder: PathBuf,
    pub cloud: Gce,
    config: PathBuf,
    settings: std::sync::OnceLock<Result<Settings, String>>,
    legacy: OnceCell<Vec<Machine>>,
    labelled: OnceCell<Vec<Machine>>,
}

#[derive(Clone)]
pub struct Machine {
    pub name: VmName,
    pub pool: String,
    /// From its label, if it was found by that.
    pub manager_id: Option<String>,
    pub placement: Placement,
    pub origin: Origin,
    pub state: State,
    pub vm: Option<Vm>,
    /// The one that the manager connects to.
    pub address: Option<String>,
}

#[derive(Clone)]
pub enum Origin {
    Builder(Box<BuilderRecord>),
    /// A builder that the state folder lacks: another manager's, or a stray.
    Labelled {
        is_abandoned: bool,
    },
    Legacy {
        has_current_token: bool,
    },
}

#[derive(Clone, PartialEq)]
pub enum State {
    Unasked,
    Starting,
    Running,
    Stopped,
    Gone,
    Error(String),
    Timeout,
}

impl Fleet {
    pub fn new(source: Source) -> Self {
        let fleet = Self {
            folder: source.state.of_service(),
            cloud: Gce::default(),
            config: source.config.path,
            settings: Default::default(),
            legacy: OnceCell::new(),
            labelled: OnceCell::new(),
        };
        // A config that cannot be read is reported by whatever needs more of it.
        let runners = fleet.settings().into_iter().flat_map(|settings| &settings.runners);
        runners.flat_map(|runner| &runner.pool).for_each(|pool| fleet.cloud.use_credentials_of(&pool.shape));
        fleet
    }

    pub fn settings(&self) -> anyhow::Result<&Settings> {
        let load = || {
            config::load_current(&self.config, &self.folder)
                .map(|loaded| loaded.settings)
                .map_err(|error| error.to_string())
        };
        self.settings.get_or_init(load).as_ref().map_err(|error| anyhow!("{error}"))
    }

    /// `None` if the pool has left the config.
    pub fn pool_of(&self, machine: &Machine) -> anyhow::Result<Option<&Pool>> {
        let runner = self.settings()?.runners.iter().find(|runner| runner.id.as_str() == machine.pool);
        Ok(runner.and_then(|runner| runner.pool.as_ref()))
    }

    /// As recorded, without asking the cloud.
    pub fn builders(&self) -> anyhow::Result<Vec<Machine>> {
        let unreadable = |error: StoreError| {
            let fix = match error {
                StoreError::Io(_) | StoreError::Database(_) => "; run this as its owner or as root, or see --state-dir",
                _ => "",
            };
            let what = format!("cannot read the state folder {}{fix}", self.folder.display());
            anyhow::Error::from(error).context(what)
        };
        let machine = |record: BuilderRecord| Machine {
            name: VmName {
                project: record.project.clone(),
                zone: record.placement.zone.clone(),
                name: record.name.to_string(),
            },
            pool: record.pool.to_string(),
            manager_id: None,
            placement: record.placement.clone(),
            state: State::Unasked,
            vm: None,
            address: record.access.as_ref().map(|access| access.address.clone()),
            origin: Origin::Builder(Box::new(record)),
        };
        let records = store::builders_in(&self.folder).map_err(unreadable)?;
        for record in &records {
            record.key_file.iter().for_each(|file| self.cloud.fall_back_on_key(&record.project, file));
        }
        Ok(records.into_iter().map(machine).collect())
    }

    pub async fn legacy(&self, patience: Duration) -> anyhow::Result<&Vec<Machine>> {
        let find = async || {
            let late = || format!("Compute Engine did not list the VMs within {} s", patience.as_secs());
            timeout(patience, legacy::find(&self.cloud, self.settings()?)).await.with_context(late)?
        };
        self.legacy.get_or_try_init(find).await
    }

    async fn labelled(&self, patience: Duration) -> anyhow::Result<&Vec<Machine>> {
        let find = async || {
            let late = || format!("Compute Engine did not list the VMs within {} s", patience.as_secs());
            timeout(patience, labelled::find(&self.cloud, self.settings()?)).await.with_context(late)?
        };
        self.labelled.get_or_try_init(find).await
    }

    /// Those that the state folder holds come with their records.
    pub async fn of_all_managers(&self, patience: Duration) -> anyhow::Result<Vec<Machine>> {
        let (mut machines, own) = (self.labelled(patience).await?.clone(), self.builders()?);
        for machine in &mut machines {
            if let Some(builder) = own.iter().find(|builder| builder.name == machine.name) {
                *machine = Machine { manager_id: machine.manager_id.take(), ..builder.clone() };
            }
        }
        Ok(machines)
    }

    pub async fn named(&self, name: &str) -> anyhow::Result<Machine> {
        let is_meant = |machine: &&Machine| machine.name.name == name;
        if let Some(builder) = self.builders()?.iter().find(is_meant) {
            return Ok(builder.clone());
        }
        let elsewhere =
            || format!("the machine {name:?} does not exist in the state folder, and cannot be looked for elsewhere");
        let mut found: Vec<_> =
            self.labelled(6 * PATIENCE).await.with_context(elsewhere)?.iter().filter(is_meant).collect();
        if legacy::could_be(name) {
            found.extend(self.legacy(6 * PATIENCE).await.with_context(elsewhere)?.iter().filter(is_meant));
        }
        match found[..] {
            [machine] => Ok(machine.clone()),
            [] => bail!(
                "the machine {name:?} does not exist. `spotrunner machine ls [--all-managers|--legacy]` lists those that do"
            ),
            _ => bail!("VMs in several zones are named {name:?}. Use gcloud, which takes a zone"),
        }
    }

    pub async fn observed(&self, name: &str) -> anyhow::Result<Machine> {
        Ok(self.observe(self.named(name).await?, PATIENCE).await)
    }

    pub async fn observe(&self, mut machine: Machine, patience: Duration) -> Machine {
        if matches!(machine.origin, Origin::Labelled { .. }) && machine.state == State::Running {
            // Without an answer it is not known to be abandoned, which is the safe side.
            let mark = timeout(patience, self.cloud.agent_mark(&machine.name)).await;
            machine.origin = Origin::Labelled { is_abandoned: matches!(mark, Ok(Ok(AgentMark::Abandoned))) };
        }
        let Some(record) = machine.record() else { return machine };
        let is_on_order = record.access.is_none() && record.end.is_none();
        match timeout(patience, self.cloud.get(&machine.name)).await {
            Ok(Ok(Some(vm))) => {
                let pool = || self.pool_of(&machine).ok().flatten();
                machine.address = machine
                    .address
                    .clone()
                    .or_else(|| Some(pool()?.access_to(&vm, &machine.placement.machine_type)?.address));
                (machine.state, machine.vm) = (vm.power.into(), Some(vm));
            }
            Ok(Ok(None)) => machine.state = if is_on_order { State::Starting } else { State::Gone },
            Ok(Err(error)) => machine.state = State::Error(error.to_string()),
            Err(_) => machine.state = State::Timeout,
        }
        machine
    }
}

impl Machine {
    pub fn record(&self) -> Option<&BuilderRecord> {
        match &self.origin {
            Origin::Builder(record) => Some(record),
            Origin::Labelled { .. } | Origin::Legacy { .. } => None,
        }
    }

    /// `None` if only another manager could tell.
    pub fn is_busy(&self) -> Option<bool> {
        match &self.origin {
            Origin::Builder(record) => Some(!record.occupants.is_empty()),
            Origin::Labelled { is_abandoned: false } if self.state != State::Stopped => None,
            Origin::Labelled { .. } | Origin::Legacy { .. } => Some(false),
        }
    }

    /// With the cloud out of reach the record must do, since that is when a builder needs looking at.
    pub fn running_address(&self) -> anyhow::Result<&str> {
        let name = &self.name.name;
        match (&self.state, &self.address) {
            (State::Running, Some(address)) => Ok(address),
            (State::Running, None) => bail!("{name} has no address of the kind that its pool connects to"),
            (State::Error(_) | State::Timeout, Some(address)) => {
                eprintln!("warning: Compute Engine did not say whether {name} runs, so its last known address is used");
                Ok(address)
            }
            (State::Error(cause), None) => bail!("cannot learn the address of {name}: {cause}"),
            (State::Timeout, None) => {
                bail!("cannot learn the address of {name}: Compute Engine did not answer in time")
            }
            _ => bail!("{name} is not running"),
        }
    }
}

impl State {
    /// docker-machine's word for it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Unasked | Self::Gone => "",
            Self::Starting => "Starting",
            Self::Running => "Running",
            Self::Stopped => "Stopped",
            Self::Error(_) => "Error",
            Self::Timeout => "Timeout",
        }
    }
}

impl From<Power> for State {
    fn from(power: Power) -> Self {
        match power {
            Power::Starting => Self::Starting,
            Power::Running => Self::Running,
            Power::Stopping | Power::Stopped => Self::Stopped,
        }
    }
}
