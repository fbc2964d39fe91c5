//! Compute Engine in memory.

use std::{collections::BTreeMap, time::Duration};

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use spotrunner_cloud::{
    AgentMark, Bake, Cloud, CloudError, Console, Operation, OperationState, Order, Power, Shape, Survey, Vm, VmName,
};
use tokio::time::sleep;
use uuid::Uuid;

use super::{
    hosts::Host,
    world::{Reach, Spell, State, World},
};

#[derive(Default)]
pub struct CloudState {
    pub machines: BTreeMap<String, Machine>,
    operations: Vec<OperationState>,
    requests: BTreeMap<Uuid, Operation>,
    preemptions: BTreeMap<u64, DateTime<Utc>>,
    last_list: Vec<Vm>,
    made: u64,
}

pub struct Machine {
    pub vm: Vm,
    pub manager: String,
    /// The runner whose settings it was made with.
    pub runner: Option<usize>,
    pub spot: bool,
    pub size: String,
    /// The `Setup::edition` that was in force when it was made.
    pub edition: (u32, u32),
    /// Its stop or delete was accepted, so it counts towards no limit.
    pub is_released: bool,
    /// Someone else's, or in use by a second manager with the same id.
    pub is_foreign: bool,
    /// Its record was damaged, so the manager cannot count it.
    pub is_forgotten: bool,
}

impl CloudState {
    /// The VMs that count towards the runner's limits.
    pub fn members(&self, runner: usize) -> impl Iterator<Item = &Machine> {
        self.machines.values().filter(move |it| it.runner == Some(runner) && !it.is_released && !it.is_forgotten)
    }
}

impl State {
    pub fn add_machine(&mut self, name: VmName, manager: &str, runner: Option<usize>, spot: bool) -> &mut Machine {
        self.cloud.made += 1;
        let address = Some(format!("10.0.0.{}", self.cloud.made));
        let vm = Vm {
            name,
            instance_id: self.cloud.made,
            power: Power::Starting,
            created_at: Some(self.now()),
            network: None,
            internal_address: address.clone(),
            external_address: address,
        };
        let machine = Machine {
            vm,
            manager: manager.into(),
            runner,
            spot,
            size: "default".into(),
            edition: self.setup.edition(),
            is_released: false,
            is_foreign: false,
            is_forgotten: false,
        };
        self.cloud.machines.entry(machine.vm.name.name.clone()).insert_entry(machine).into_mut()
    }

    /// Takes the VM down after `notice`, or with no warning to its guest.
    pub fn end_machine(&mut self, world: &World, name: &str, notice: Option<Duration>, preempted: bool, deletes: bool) {
        let now = self.now();
        let Some(machine) = self.cloud.machines.get_mut(name) else { return };
        machine.is_released = true;
        if machine.vm.power != Power::Stopped {
            machine.vm.power = Power::Stopping;
        }
        if preempted {
            self.cloud.preemptions.insert(machine.vm.instance_id, now);
        }
        if let Some(host) = self.hosts.get_mut(name).filter(|_| notice.is_some()) {
            host.begin_shutdown(preempted);
        }
        let name = name.to_owned();
        world.later(notice.unwrap_or_default(), move |state, _| {
            state.hosts.get_mut(&name).into_iter().for_each(Host::power_off);
            state.cloud.machines.get_mut(&name).into_iter().for_each(|machine| machine.vm.power = Power::Stopped);
            if deletes {
                state.cloud.machines.remove(&name);
            }
        });
    }

    fn begin(&mut self, world: &World, vm: &VmName, takes: Duration, result: OperationState) -> Operation {
        let index = self.cloud.operations.len();
        self.cloud.operations.push(OperationState::Pending);
        world.later(takes, move |state, _| state.cloud.operations[index] = result);
        Operation { vm: vm.clone(), name: index.to_string() }
    }

    fn insert(&mut self, world: &World, order: &Order, life: u64) -> Result<Option<Operation>, CloudError> {
        if self.is(Spell::Forbidden) {
            return Err(CloudError::Rejected("Required 'compute.instances.create' permission".into()));
        }
        if let Some(first) = self.cloud.requests.get(&order.request_id) {
            return Ok(Some(first.clone()));
        }
        let name = order.vm.name.clone();
        if self.cloud.machines.contains_key(&name) {
            return Ok(None);
        }
        let runner: usize = order.shape.labels["runner"].parse().unwrap();
        let is_forgotten = self.first_life_of_database.is_some_and(|first| life < first);
        let in_use = || self.cloud.members(runner).filter(|_| !is_forgotten);
        let (count, standard) = (in_use().count() as u32, in_use().filter(|other| !other.spot).count() as u32);
        let is_hit = |name: &str| name == order.vm.zone || name == order.placement.size();
        let is_dry =
            self.spells.keys().any(|spell| matches!(spell, Spell::SoldOut(name) if is_hit(name) && self.is(*spell)));
        let takes = self.millis(1000..8000);
        let result = if is_dry && order.placement.spot {
            OperationState::Failed(CloudError::SoldOut("sold out".into()))
        } else if self.is(Spell::OverQuota) && count >= 1 {
            OperationState::Failed(CloudError::OverQuota("Quota 'CPUS' exceeded".into()))
        } else if self.is(Spell::OverQuota) && !order.has_modest_disk {
            OperationState::Failed(CloudError::OverDiskQuota { quota: "SSD_TOTAL_GB", advice: "Quota exceeded".into() })
        } else {
            let pools = self.setup.pools_of(runner);
            let (limit, on_demand_limit) = (self.setup.limit * pools, self.setup.on_demand_limit * pools);
            self.require(limit == 0 || count < limit, || format!("{name} is VM {} under limit = {limit}", count + 1));
            self.require(order.placement.spot || standard < on_demand_limit, || {
                format!("{name} exceeds on_demand_limit")
            });
            let is_first = !self.hosts.contains_key(&name);
            self.require(is_first, || format!("{name} was made twice"));
            self.count("VMs made");
            let machine = self.add_machine(order.vm.clone(), &order.manager_id, Some(runner), order.placement.spot);
            (machine.is_forgotten, machine.size) = (is_forgotten, order.placement.size().into());
            let mut host =
                Host::new(takes + self.millis(0..8000), self.is(Spell::BootsFail).then(|| self.random.u8(..4)));
            host.has_early_agent = self.one_in(12);
            self.hosts.insert(name.clone(), host);
            let booted = name.clone();
            world.later(takes, move |state, _| {
                if let Some(machine) = state.cloud.machines.get_mut(&booted).filter(|it| it.vm.power == Power::Starting)
                {
                    machine.vm.power = Power::Running;
                }
            });
            OperationState::Done
        };
        self.note(format!("insert {name} as {}: {result:?}", order.placement));
        let operation = self.begin(world, &order.vm, takes, result);
        self.cloud.requests.insert(order.request_id, operation.clone());
        Ok(Some(operation))
    }

    fn take_down(&mut self, world: &World, vm: &VmName, deletes: bool) -> Result<Option<Operation>, CloudError> {
        let name = &vm.name;
        if deletes && self.is(Spell::DeletesFail) {
            return Err(CloudError::Unanswered("Internal error".into()));
        }
        let Some(machine) = self.cloud.machines.get(name) else { return Ok(None) };
        let is_foreign = machine.is_foreign;
        self.note(format!("{} {name}", if deletes { "delete" } else { "stop" }));
        self.require(!is_foreign, || format!("the foreign VM {name} was touched"));
        let victim = self
            .hosts
            .get(name)
            .filter(|host| !host.is_abandoned())
            .and_then(|host| host.healthy_jobs().find(|id| self.jobs[id].is_wanted()));
        let was_cut_off = self.hosts.get(name).is_some_and(|host| host.was_cut_off);
        // A builder whose record is lost, or whose job is, cannot speak for the others.
        let is_fellow = |host: &&Host| {
            host.runs.keys().any(|run| self.jobs[&run.job].is_wanted() && host.cut_off_with.contains(&run.job))
                && !host.is_harmed
                && !host.is_forgotten
                && host.going_down.is_none()
        };
        let is_excused = was_cut_off && self.hosts.values().filter(is_fellow).count() < 2;
        for run in self.hosts.get(name).filter(|_| is_excused).into_iter().flat_map(|host| host.runs.keys()) {
            self.jobs.get_mut(&run.job).unwrap().is_harmed = true;
        }
        self.require(victim.is_none() || is_excused, || format!("{name} was taken down under job {victim:?}"));
        let takes = self.millis(1000..15_000);
        self.end_machine(world, name, Some(takes), false, deletes);
        Ok(Some(self.begin(world, vm, takes + Duration::from_millis(1), OperationState::Done)))
    }
}

impl Reach {
    async fn ask<T: Send + 'static>(
        &self,
        effect: impl FnOnce(&mut State, &World) -> Result<T, CloudError> + Send + 'static,
    ) -> Result<T, CloudError> {
        let guarded = |state: &mut State, world: &World| match () {
            () if state.is(Spell::CloudDown) => Err(CloudError::Unanswered("no route".into())),
            () if state.is(Spell::RateLimited) && !state.one_in(4) => {
                Err(CloudError::RateLimited("Rate Limit Exceeded".into()))
            }
            () => effect(state, world),
        };
        self.call(Spell::CloudFlaky, guarded).await.unwrap_or(Err(CloudError::Unanswered("connection reset".into())))
    }

    async fn read<T: Send + 'static>(&self, vm: &VmName, view: fn(&State, &str) -> T) -> Result<T, CloudError> {
        let name = vm.name.clone();
        self.ask(move |state, _| Ok(view(state, &name))).await
    }
}

#[async_trait]
impl Cloud for Reach {
    async fn create(&self, order: &Order) -> Result<Option<Operation>, CloudError> {
        let (order, life) = (order.clone(), self.life);
        self.ask(move |state, world| state.insert(world, &order, life)).await
    }

    async fn delete(&self, vm: &VmName) -> Result<Option<Operation>, CloudError> {
        let vm = vm.clone();
        self.ask(move |state, world| state.take_down(world, &vm, true)).await
    }

    async fn stop(&self, vm: &VmName) -> Result<(), CloudError> {
        let vm = vm.clone();
        self.ask(move |state, world| state.take_down(world, &vm, false).map(drop)).await
    }

    async fn outcome(&self, operation: &Operation) -> Result<OperationState, CloudError> {
        let index: usize = operation.name.parse().unwrap();
        sleep(Duration::from_secs(2)).await;
        self.ask(move |state, _| Ok(state.cloud.operations[index].clone())).await
    }

    async fn get(&self, vm: &VmName) -> Result<Option<Vm>, CloudError> {
        self.read(vm, |state, name| state.cloud.machines.get(name).map(|machine| machine.vm.clone())).await
    }

    async fn list(&self, _: &str, manager_id: &str) -> Result<Vec<Vm>, CloudError> {
        let id = manager_id.to_owned();
        let list = move |state: &mut State, _: &World| {
            if !state.is(Spell::StaleLists) {
                let ours = state.cloud.machines.values().filter(|machine| machine.manager == id);
                state.cloud.last_list = ours.map(|machine| machine.vm.clone()).collect();
            }
            Ok(state.cloud.last_list.clone())
        };
        self.ask(list).await
    }

    async fn published_keys(&self, vm: &VmName) -> Result<Vec<String>, CloudError> {
        self.read(vm, |state, name| state.hosts.get(name).and_then(Host::published_key).into_iter().collect()).await
    }

    async fn agent_mark(&self, vm: &VmName) -> Result<AgentMark, CloudError> {
        let mark = |state: &State, name: &str| match state.hosts.get(name) {
            _ if state.cloud.machines.get(name).is_some_and(|machine| machine.is_foreign) => AgentMark::Started,
            Some(host) if host.is_abandoned() => AgentMark::Abandoned,
            Some(host) if host.has_agent => AgentMark::Started,
            _ => AgentMark::None,
        };
        self.read(vm, mark).await
    }

    async fn console(&self, vm: &VmName, _: i64) -> Result<Console, CloudError> {
        let key = |state: &State, name: &str| state.hosts.get(name).and_then(Host::published_key);
        let text = self.read(vm, key).await?.map(|key| format!("spotrunner-host-key {key} .\n"));
        Ok(Console { text: text.unwrap_or_default(), next: 0 })
    }

    async fn preempted_at(&self, _: &VmName, instance_id: u64) -> Result<Option<DateTime<Utc>>, CloudError> {
        self.ask(move |state, _| Ok(state.cloud.preemptions.get(&instance_id).copied())).await
    }

    async fn bakes(&self, _: &str, _: &str) -> Result<Vec<Bake>, CloudError> {
        self.ask(|_, _| Ok(Vec::new())).await
    }

    async fn survey(&self, shape: &Shape) -> Result<Survey, CloudError> {
        let survey = Survey::offline(shape);
        self.ask(move |state, _| Ok(Survey { image: Some(state.setup.image.to_string()), ..survey })).await
    }
}
