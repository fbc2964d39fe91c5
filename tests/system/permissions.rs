//! Ties the list of IAM permissions to the calls that the daemon makes.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;
use spotrunner_sandbox::compute::{Call, CloudFault, Power};

use crate::harness::{World, docker::output_of, wait_until};

impl World {
    /// What `doctor --permissions` lists for the config, with any of these needs.
    pub fn listed_permissions(&self, needs: &[&str]) -> BTreeSet<String> {
        let mut command = self.spotrunner(&["doctor", "--permissions", "--json"]);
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
    compute.fail(Call::GuestAttributes, CloudFault::MissingPermission, 1);
    let _manager = world.restart();
    let first = world.vm_of(world.passes_a_job());

    compute.fail(Call::Delete, CloudFault::Unavailable, 3);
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

#[test]
fn a_template_a_region_and_a_reserved_address_each_need_their_own() {
    let template = serde_json::json!({
        "machineType": "n2-standard-2",
        "disks": [{ "boot": true, "autoDelete": true, "initializeParams": { "sourceImage": "global/images/own" } }],
        "networkInterfaces": [{ "network": "global/networks/default" }],
    });
    for (option, keys, own) in [
        ("google-region=europe-north1", "", &["regions.get"][..]),
        ("google-address=fixed", "", &["addresses.get", "addresses.use"]),
        ("google-tags=ci", "instance_template = \"t\"", &["instanceTemplates.get", "instanceTemplates.useReadOnly"]),
    ] {
        let world = World::new();
        world.google.compute.change(|conditions| {
            conditions.templates.insert("t".into(), template.clone());
            conditions.addresses.insert("fixed".into(), [127, 0, 0, 9].into());
        });
        let machine = format!("MachineDriver = \"google\"\nMachineOptions = [\"google-project=builds\", {option:?}]");
        let runner = world.runner("docker+machine");
        world.write_config(&format!("{runner}limit = 1\n[runners.machine]\n{machine}\n[runners.spotrunner]\n{keys}"));
        let required = world.listed_permissions(&["required"]);
        world.grant_only(&required);
        let _manager = world.restart();
        world.passes_a_job();
        let demanded = world.google.account.rights.demanded();
        for permission in own.iter().map(|name| format!("compute.{name}")) {
            assert!(required.contains(&permission) && demanded.contains(&permission), "{permission}");
        }
    }
}
