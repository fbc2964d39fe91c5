//! What a pool's VMs are made from and where: templates, regions, selections and reserved addresses.

use serde_json::{Value, json};
use spotrunner_sandbox::compute::{Call, Vm};

use crate::{
    harness::{FakeJob, Status, World},
    scene::{ZONE, assert_has},
};

fn template() -> Value {
    json!({
        "machineType": "n2-standard-8",
        "disks": [
            {
                "boot": true,
                "autoDelete": true,
                "diskEncryptionKey": { "kmsKeyName": "projects/keys/locations/global/keyRings/ci/cryptoKeys/disks" },
                "initializeParams": { "sourceImage": "projects/builds/global/images/family/own", "diskType": "pd-ssd" },
            },
            { "type": "SCRATCH", "autoDelete": true, "initializeParams": { "diskType": "local-ssd" } },
        ],
        "networkInterfaces": [{ "network": "projects/host/global/networks/shared" }],
        "shieldedInstanceConfig": { "enableSecureBoot": true },
        "notInventedYet": { "on": true },
        "labels": { "team": "ci", "spotrunner-manager": "another" },
        "tags": { "items": ["own", "docker-machine"] },
        "metadata": { "items": [
            { "key": "startup-script", "value": "echo own" },
            { "key": "user-data", "value": "#cloud-config" },
            { "key": "ssh-keys", "value": "ann:ssh-ed25519 AAAA" },
        ] },
        "scheduling": { "preemptible": true, "automaticRestart": false, "minNodeCpus": 2, "notInventedYet": 1 },
    })
}

fn with_template(world: &World, properties: Value, options: &[&str], keys: &str) -> String {
    world.google.compute.change(|conditions| drop(conditions.templates.insert("builder".into(), properties)));
    let config = world.pool(options, &format!("[runners.spotrunner]\ninstance_template = \"builder\"\n{keys}"));
    // The template alone says that its VMs are Spot, and have only an internal address.
    config.replace(r#", "google-preemptible", "google-use-internal-ip""#, "")
}

fn in_region(world: &World, options: &[&str], keys: &str) -> String {
    world.pool(options, keys).replace(&format!("google-zone={ZONE}"), "google-region=europe-north1")
}

#[track_caller]
fn assert_made_with(vm: &Vm, fields: &[(&str, Value)]) {
    for (pointer, expected) in fields {
        assert_eq!(vm.body.pointer(pointer).unwrap_or(&Value::Null), expected, "{pointer}");
    }
}

#[test]
fn a_template_gives_the_whole_shape_and_keeps_its_own_labels_metadata_and_scheduling() {
    let world = World::new();
    let config = with_template(&world, template(), &["google-label=cost:builds", "google-tags=ci"], "");
    let _manager = world.start(&format!("spotrunner.manager_id = \"one\"\n{config}"));
    let job = world.passes_a_job();
    let (vm, own) = (world.vm_of(job), template());
    assert_has(&world.gitlab.job(job).log(), &["Spot n2-standard-8 in europe-north1-a"]);
    let kept =
        ["/disks/0/diskEncryptionKey", "/disks/1", "/networkInterfaces", "/shieldedInstanceConfig", "/notInventedYet"];
    let in_scheduling = ["/scheduling/minNodeCpus", "/scheduling/notInventedYet"];
    for pointer in kept.into_iter().chain(in_scheduling) {
        assert_made_with(&vm, &[(pointer, own.pointer(pointer).unwrap().clone())]);
    }
    assert_made_with(
        &vm,
        &[
            (
                "/labels",
                json!({ "team": "ci", "cost": "builds", "spotrunner-manager": "one", "spotrunner-pool": "test" }),
            ),
            ("/tags/items", json!(["docker-machine", "ci", "own"])),
            ("/scheduling/provisioningModel", json!("SPOT")),
            ("/scheduling/maxRunDuration/seconds", json!("86400")),
        ],
    );
    assert_eq!(
        [vm.metadata("spotrunner-user-startup-script"), vm.metadata("user-data")],
        [Some("echo own"), Some("#cloud-config")]
    );
    assert_has(vm.metadata("ssh-keys").unwrap(), &["spotrunner:ssh-ed25519 ", "\nann:ssh-ed25519 AAAA"]);
}

#[test]
fn a_spot_template_falls_back_on_standard_vms() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.sold_out = vec!["SPOT".into()]);
    let config = with_template(&world, template(), &[], "on_demand_limit = 1");
    let _manager = world
        .start(&config.replace("\"builder\"", "\"projects/builds/regions/europe-north1/instanceTemplates/builder\""));
    let vm = world.vm_of(world.passes_a_job());
    assert_made_with(
        &vm,
        &[("/scheduling/provisioningModel", json!("STANDARD")), ("/scheduling/preemptible", json!(false))],
    );
}

#[test]
fn a_template_that_is_missing_or_would_leak_disks_makes_no_vm_and_takes_no_job() {
    let world = World::new();
    let compute = &world.google.compute;
    let config = with_template(&world, template(), &[], "");
    compute.change(|conditions| conditions.templates.clear());
    let job = world.enqueue(FakeJob::new(["true"]));
    let manager = world.start(&config);
    manager.logs("instanceTemplates/builder does not exist. Correct instance_template");
    let mut leaking = template();
    leaking["disks"][0]["autoDelete"] = json!(false);
    with_template(&world, leaking, &[], "");
    manager.logs("has a disk without auto-delete");
    assert_eq!((compute.calls(Call::Insert), world.gitlab.job(job).status), (0, Status::Pending));
    with_template(&world, template(), &[], "");
    world.succeeded(job);
}

#[test]
fn flexible_selections_are_tried_in_order_over_the_zones_of_their_regions() {
    let world = World::new();
    let sold_out = |entries: &[&str]| {
        world
            .google
            .compute
            .change(|conditions| conditions.sold_out = entries.iter().map(|entry| entry.to_string()).collect());
    };
    let options = [
        "google-bulk-insert",
        "google-location-zone=europe-north1-a:DENY",
        "google-network=projects/host/global/networks/shared",
        "google-subnetwork=north",
        "google-provisioned-throughput=200",
        "google-flex-selection=machine-type=n4-standard-2,disk-type=hyperdisk-balanced,disk-iops=4000",
        "google-flex-selection=machine-type=n2-standard-2,disk-type=pd-ssd,region=europe-west4,subnetwork=west",
    ];
    sold_out(&["europe-north1-b"]);
    let _manager = world.start(&in_region(&world, &options, "MaxBuilds = 1"));
    assert_made_with(
        &world.vm_of(world.passes_a_job()),
        &[
            ("/machineType", json!("zones/europe-north1-c/machineTypes/n4-standard-2")),
            ("/disks/0/initializeParams/diskType", json!("zones/europe-north1-c/diskTypes/hyperdisk-balanced")),
            ("/disks/0/initializeParams/provisionedIops", json!("4000")),
            ("/disks/0/initializeParams/provisionedThroughput", json!("200")),
            ("/networkInterfaces/0/subnetwork", json!("projects/host/regions/europe-north1/subnetworks/north")),
        ],
    );
    sold_out(&["n4-standard-2"]);
    assert_made_with(
        &world.vm_of(world.passes_a_job()),
        &[
            ("/disks/0/initializeParams/diskType", json!("zones/europe-west4-a/diskTypes/pd-ssd")),
            ("/disks/0/initializeParams/provisionedThroughput", Value::Null),
            ("/networkInterfaces/0/network", json!("projects/host/global/networks/shared")),
            ("/networkInterfaces/0/subnetwork", json!("projects/host/regions/europe-west4/subnetworks/west")),
        ],
    );
}

#[test]
fn a_reserved_address_and_the_vms_own_name_go_to_one_builder_at_a_time() {
    let world = World::new();
    let compute = &world.google.compute;
    compute.change(|conditions| conditions.addresses = [("egress".into(), [127, 0, 0, 9].into())].into());
    let options = ["google-address=egress", "google-machine-type=c4-standard-2", "google-disk-type=pd-standard"];
    let keys = r#"IdleTime = 600
        MachineOptionsWithName = ["google-label=vm:%s", "google-metadata=motd=100%% %s"]"#;
    let _manager = world.start(&world.pool(&options, keys));
    let jobs = world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 2]).unwrap();
    jobs.into_iter().for_each(|id| drop(world.succeeded(id)));
    let vm = world.has_vms(1).remove(0);
    assert_eq!((compute.calls(Call::Insert), vm.reserved_address()), (1, Some("127.0.0.9")));
    assert_eq!(vm.metadata("motd").unwrap(), format!("100% {}", vm.name));
    assert_made_with(
        &vm,
        &[
            ("/labels/vm", json!(vm.name)),
            ("/disks/0/initializeParams/labels", vm.body["labels"].clone()),
            ("/disks/0/initializeParams/diskType", json!(format!("zones/{ZONE}/diskTypes/hyperdisk-balanced"))),
        ],
    );
}
