//! Ties the list of IAM permissions to the calls that the daemon makes.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;
use spotrunner::sandbox::compute::{Call, Fault, Power};

use crate::harness::{PROGRAM, World, docker::output_of, wait_until};

impl World {
    /// What `doctor --permissions` lists for the config, with any of these needs.
    pub fn listed_permissions(&self, needs: &[&str]) -> BTreeSet<String> {
        let mut command = std::process::Command::new(PROGRAM);
        command.env_clear().args(["doctor", "--permissions", "--json", "--config"]).arg(self.path("config.toml"));
        let listed: Value = serde_json::from_str(&output_of(&mut command)).unwrap();
        let listed = listed["permissions"].as_array().unwrap().iter();
        let wanted = listed.filter(|permission| needs.iter().any(|need| permission["need"] == *need));
        wanted.map(|permission| permission["name"].as_str().unwrap().into()).collect()
    }

    pub fn grant_only(&self, permissions: &BTreeSet<String>) {
        self.google.account.rights.change(|terms| terms.only = Some(permissions.iter().cloned().collect()));
    }
}

/// Takes the daemon through every kind of call with just the listed permissions, all of which it must need.
fn needs_exactly_the_listed_permissions(options: &[&str]) {
    let world = World::new();
    let compute = &world.google.compute;
    world.write_config(&world.pool(options, "IdleCount = 1\nIdleTime = 600"));
    let listed = world.listed_permissions(&["required", "optional"]);
    world.grant_only(&listed);
    // The host key is then looked for on the console too.
    compute.fail(Call::GuestAttributes, Fault::MissingPermission, 1);
    let _manager = world.restart();
    let first = world.vm_of(world.passes_a_job());

    compute.fail(Call::Delete, Fault::Unavailable, 3);
    nix::sys::signal::kill(world.agent_of(&first), nix::sys::signal::SIGKILL).unwrap();
    wait_until("the VM to be halted", || compute.calls(Call::Stop) > 0);
    world.loses(&first);
    let second = world.vm_of(world.passes_a_job());
    compute.preempt(&second.name, Duration::ZERO);
    wait_until("the preemption to be looked up", || compute.calls(Call::ListOperations) > 0);
    wait_until("a new builder", || compute.vms().iter().any(|vm| vm.id > second.id && vm.power == Power::Running));
    assert_eq!(world.google.account.rights.demanded(), listed);
}

#[test]
fn a_plain_pool_needs_exactly_the_listed_permissions() {
    needs_exactly_the_listed_permissions(&[]);
}

#[test]
fn a_pool_without_an_account_or_an_external_address_needs_fewer() {
    let image = "google-machine-image=builds/global/images/own";
    needs_exactly_the_listed_permissions(&["google-no-service-account", "google-use-internal-ip-only", image]);
}

#[test]
fn jobs_run_with_the_required_permissions_alone() {
    let world = World::new();
    world.write_config(&world.pool(&[], ""));
    world.grant_only(&world.listed_permissions(&["required"]));
    let _manager = world.restart();
    world.passes_a_job();
    world.has_vms(0);
}
