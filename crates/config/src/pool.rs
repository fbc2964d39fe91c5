//! What a runner's pool is, once read and checked.

use std::{collections::BTreeMap, env, sync::Arc};

use sha2::{Digest, Sha256};
use spotrunner_cloud::{Shape, Survey, Template, Vm, architecture, region_of};
use spotrunner_job::{EngineSettings, NodeSetup};
use spotrunner_pool::Policy;
use spotrunner_protocol::{Access, Jump};
use spotrunner_sizing::{DEFAULT, Sizes};
use spotrunner_status::Prices;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolExecutor {
    DockerMachine,
    DockerAutoscaler,
    /// Jobs run in the builder's own shell.
    Instance,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub executor: PoolExecutor,
    /// Until there is a `survey`, its placements are those of [`Survey::offline`].
    pub policy: Policy,
    pub shape: Shape,
    pub engine: EngineSettings,
    pub setup: NodeSetup,
    pub jump: Option<Jump>,
    /// How many of its most used images an idle builder pulls.
    pub prepull_images: u32,
    /// `MachineName`: at most 44 characters of `[a-z0-9-]` around one `%s`, which becomes 19 more.
    pub name_template: String,
    /// The settings for which `policy.privileged` is set.
    pub takeover_keys: Vec<&'static str>,
    /// `delete_instances_on_shutdown`.
    pub shutdown_drain: bool,
    /// A current public image on which the pool's settings work.
    pub suggested_image: &'static str,
    pub survey: Option<Arc<Survey>>,
    /// The file's.
    pub prices: Prices,
}

/// Stands for the VM's name in `MachineOptionsWithName`. It is as long as one, so it passes the same checks.
pub(crate) fn sample_name(name_template: &str) -> String {
    name_template.replace("%s", "0000000000-00000000")
}

impl PoolExecutor {
    pub fn name(self) -> &'static str {
        match self {
            Self::DockerMachine => "docker+machine",
            Self::DockerAutoscaler => "docker-autoscaler",
            Self::Instance => "instance",
        }
    }

    /// Its pool is described by `[runners.autoscaler]`, and not by `[runners.machine]`.
    pub fn is_autoscaler(self) -> bool {
        self != Self::DockerMachine
    }
}

impl Pool {
    /// Completed by what the cloud says of its shape.
    pub fn surveyed(&self, survey: Arc<Survey>) -> Self {
        let mut pool = self.clone();
        pool.policy.placements.clone_from(&survey.placements);
        pool.list_sizes();
        pool.setup.awaits_gpu_driver |= survey.template.as_ref().is_some_and(Template::has_accelerators);
        pool.setup.awaits_start_up_scripts =
            survey.usable_bake().is_some() && survey.may_have_start_up_script(&pool.shape);
        let of_template = survey.template.as_ref().and_then(Template::preemption_notice);
        pool.setup.notice = pool.shape.preemption_notice.or(of_template).unwrap_or_default();
        if survey.template.as_ref().and_then(Template::exclusive_part).is_some() {
            (pool.policy.limit, pool.policy.min_builders) = (Some(1), pool.policy.min_builders.min(1));
        }
        Self { survey: Some(survey), ..pool }
    }

    /// After each change to the placements or prices. A size keeps its place in the list.
    pub(crate) fn list_sizes(&mut self) {
        let (policy, mut types) = (&mut self.policy, BTreeMap::<String, Vec<String>>::new());
        for placement in &policy.placements {
            let known = types.entry(placement.size().into()).or_default();
            known.extend((!known.contains(&placement.machine_type)).then(|| placement.machine_type.clone()));
        }
        let (usual, spot) = (policy.sizes.usual, policy.placements.first().is_some_and(|first| first.spot));
        let region = policy.placements.first().map_or("", |first| region_of(&first.zone));
        let price = |name: &str| self.prices.hourly_in(region, name, spot);
        policy.sizes = Sizes::new(types.remove(DEFAULT).unwrap_or_default(), types, price);
        policy.sizes.usual = usual;
    }

    /// With the VM's name where `MachineOptionsWithName` asks for it.
    pub fn for_vm(&self, name: &str) -> Self {
        let (mut pool, sample) = (self.clone(), sample_name(&self.name_template));
        let named = |text: &String| text.replace(&sample, name);
        let in_map = |map: &BTreeMap<_, _>| map.iter().map(|(key, value)| (named(key), named(value))).collect();
        (pool.shape.labels, pool.shape.metadata) = (in_map(&self.shape.labels), in_map(&self.shape.metadata));
        let values = pool.engine.environment.iter_mut().map(|(_, value)| value);
        pool.shape.tags.iter_mut().chain(&mut pool.engine.flags).chain(values).for_each(|text| *text = named(text));
        pool
    }

    /// Changes when a builder made now would differ from an earlier one in more than its placement or image.
    ///
    /// It may differ between releases, which replace each other's builders anyway.
    pub fn fingerprint(&self) -> Option<String> {
        let survey = self.survey.as_ref()?;
        let shape = Shape { selections: Vec::new(), spot: false, key_file: None, throttle: None, ..self.shape.clone() };
        // A bake counts as an image.
        let shape = Shape { uses_baked_image: false, ..shape };
        let setup = NodeSetup { patience: Default::default(), awaits_start_up_scripts: false, ..self.setup.clone() };
        let template = survey.template.as_ref().map(|template| template.id);
        let overlay = survey.group.as_ref().map(|group| (&group.labels, &group.metadata));
        let parts = (self.executor, shape, template, overlay, &survey.static_address, &self.engine, setup, &self.jump);
        Some(hex::encode(&Sha256::digest(format!("{parts:?}"))[..8]))
    }

    /// Whether the survey, refusals and failed boots of one hold for the other. Unlike the fingerprint, this
    /// counts the placements.
    pub fn boots_like(&self, other: &Self) -> bool {
        let commands = |setup: &NodeSetup| [setup.ready_command.clone(), setup.first_command.clone()];
        (&self.shape, &self.engine, &self.setup.sysctls, commands(&self.setup), &self.jump)
            == (&other.shape, &other.engine, &other.setup.sysctls, commands(&other.setup), &other.jump)
    }

    /// The way to a running VM, without its host keys. `None` if it lacks the address.
    pub fn access_to(&self, vm: &Vm, machine_type: &str) -> Option<Access> {
        let address = match &vm.external_address {
            Some(address) if !self.shape.connect_to_internal_address => address,
            None if !self.shape.connect_to_internal_address && !self.shape.has_template() => return None,
            _ => vm.internal_address.as_ref()?,
        };
        Some(Access {
            instance_id: vm.instance_id,
            address: address.clone(),
            username: self.shape.username.clone(),
            host_keys: Vec::new(),
            jump: self.jump.clone(),
            foreign_architecture: foreign_architecture(machine_type).map(String::from),
        })
    }

    /// Set if any builder's processor is of another kind than the manager's.
    pub fn foreign_architecture(&self) -> Option<&'static str> {
        self.policy.placements.iter().find_map(|placement| foreign_architecture(&placement.machine_type))
    }
}

fn foreign_architecture(machine_type: &str) -> Option<&'static str> {
    Some(architecture(machine_type)).filter(|name| *name != env::consts::ARCH)
}
