//! `spotrunner bake` on test hosts, and the pools that boot from what it makes.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use spotrunner_sandbox::compute::{Call, CloudFault};

use crate::{
    cold_jobs::{publish, registry_with_helper},
    harness::{FakeJob, Ran, TOKEN, World, docker::output_of, registry::PASSWORD, wait_until},
    host::{GATEWAY, Image, with_hosts},
    scene::assert_has,
};

const USES_BAKE: &str = "[runners.spotrunner]\nuse_baked_image = true\n";
const OPTIONS_SECRET: &str = "in-an-engine-option";

impl World {
    fn bake(&self, arguments: &[&str]) -> Ran {
        self.complete(self.spotrunner(&["bake"]).args(arguments))
    }

    fn image_names(&self) -> Vec<String> {
        self.google.compute.images().iter().map(|image| image["name"].as_str().unwrap().into()).collect()
    }

    fn pools_say(&self, text: &str) {
        wait_until(text, || self.complete(&mut self.spotrunner(&["pools"])).stdout.contains(text));
    }
}

#[test]
fn a_pool_rolls_onto_a_bake_of_its_most_used_images_and_back_when_that_is_gone() {
    with_hosts(Image::BARE, |world| {
        let (registry, docker) = registry_with_helper(world);
        let image = publish(&registry, "job");
        let option = format!("engine-opt=label=token={OPTIONS_SECRET}");
        world.write_config(&world.pool(&[&option], &format!("{docker}{USES_BAKE}min_builders = 1")));
        world.grant_only(&world.listed_permissions(&["required", "optional", "bake"]));
        let manager = world.restart_over_ssh();
        world.pools_say("have not been baked");
        let job = || world.succeeded(world.enqueue(FakeJob::new(["true"]).with(json!({"image": {"name": image}}))));
        let first = world.vm_of([job(), job()][1].id);
        let folder = world.path("state");
        wait_until("the image to be noted", || {
            !spotrunner_manager::most_used_images(&folder, &"test".into()).unwrap().is_empty()
        });

        let ran = world.bake(&[]);
        assert_eq!(ran.code, 0, "{}{}", ran.stdout, ran.stderr);
        assert_has(&ran.stdout, &[&format!("Pulling {image}"), "Nothing is left of", "GiB of image storage"]);
        let [name] = &world.image_names()[..] else { panic!("one image") };
        holds_nothing_of_its_builder(world, name);

        manager.signal(Signal::SIGHUP);
        world.loses(&first);
        let second = world.has_vms(1).remove(0);
        assert_eq!(&second.image, name);
        assert_has(&world.on_host(&second, "docker images"), &[&image]);
        world.pools_say(&format!("boots from the baked image {name}"));

        world.google.compute.change(|conditions| conditions.unknown.push(name.clone()));
        world.google.compute.delete(&second.name);
        world.pools_say("boots from its base image: builders failed to boot from");
        assert_eq!(world.vm_of(world.passes_a_job()).image, first.image);
        assert_has(&world.complete(&mut world.spotrunner(&["status"])).stdout, &["spotrunner bake --pool test"]);
    });
}

fn holds_nothing_of_its_builder(world: &World, name: &str) {
    let (archive, disk) = (world.path(format!("vms/{name}.tar")), tempfile::tempdir().unwrap());
    let mut extract = Command::new("tar");
    output_of(extract.args(["--extract", "--exclude=overlay2", "--file"]).arg(archive).current_dir(&disk));
    let basic = "cmVhZGVyOnJlZ2lzdHJ5LXBhc3N3b3Jk";
    let look = format!(
        "grep -rlF -e {PASSWORD} -e {basic} -e {TOKEN} -e {OPTIONS_SECRET} .; grep -rl 'ssh-ed25519.* spotrunner' .; ls etc/ssh | grep ssh_host
        grep ^spotrunner etc/passwd etc/shadow etc/group; ls home; cat etc/machine-id; ls var/lib/docker/containers; :"
    );
    assert_eq!(output_of(Command::new("sh").args(["-c", &look]).current_dir(&disk)), "");
    assert!(disk.path().join("var/lib/docker/image").exists());
}

#[test]
fn a_bake_that_fails_or_is_interrupted_leaves_nothing_and_only_its_own_older_images_are_deleted() {
    with_hosts(Image::BARE, |world| {
        let (registry, docker) = registry_with_helper(world);
        let compute = &world.google.compute;
        world.write_config(&format!("{}\n[spotrunner]\nmanager_id = 'ours'", world.pool(&[], &docker)));
        let plant = |name: &str, day: u32, labels: Value| {
            let made = format!("2020-01-0{day}T00:00:00Z");
            compute.plant_image(json!({"name": name, "status": "READY", "creationTimestamp": made, "labels": labels}));
        };
        let of =
            |manager, pool| json!({"spotrunner-manager": manager, "spotrunner-pool": pool, "spotrunner-bake": "0"});
        plant("unlabelled", 1, json!({}));
        plant("by-hand", 1, json!({"spotrunner-manager": "ours", "spotrunner-pool": "test"}));
        plant("theirs", 1, of("theirs", "test"));
        plant("of-another-pool", 1, of("ours", "other"));
        plant("older", 2, of("ours", "test"));
        plant("old", 3, of("ours", "test"));
        let before = world.image_names();

        let missing = world.bake(&["--pool", "test", "--image", &format!("{}/missing", registry.host)]);
        assert_has(&missing.stderr, &["missing cannot be baked"]);
        assert_eq!((missing.code, compute.vms().len()), (1, 0));

        let mut interrupted = world.spawn(&mut world.spotrunner(&["bake", "--pool", "test"]));
        interrupted.logs("port 22 is open");
        interrupted.signal(Signal::SIGTERM);
        assert_eq!((interrupted.exit().code(), compute.vms().len(), world.image_names()), (Some(1), 0, before));

        compute.fail(Call::InsertImage, CloudFault::LoseAnswer, 1);
        let ran = world.bake(&["--pool", "test"]);
        assert_has(&ran.stdout, &["Deleted the older image older", "set use_baked_image = true"]);
        let after = world.image_names();
        assert_eq!(after[..5], ["unlabelled", "by-hand", "theirs", "of-another-pool", "old"]);
        assert_eq!((ran.code, after.len(), compute.vms().len()), (0, 6, 0));
    });
}

#[test]
fn a_passing_failure_ends_the_bake_and_a_vm_that_cannot_be_deleted_keeps_its_run_limit() {
    with_hosts(Image::BARE, |world| {
        let ((registry, docker), compute) = (registry_with_helper(world), &world.google.compute);
        let fails = |image: &str, environment: &str, cause: &str| {
            let docker = docker.replacen("\nimage =", &format!("\nimage = '{image}' #"), 1);
            let config = world.pool(&[], &format!("{docker}{USES_BAKE}"));
            world.write_config(&config.replacen("executor", &format!("environment = [{environment}]\nexecutor"), 1));
            let ran = world.bake(&[]);
            assert_has(&ran.stderr, &[&format!("{image} cannot be baked"), cause]);
            assert_eq!((ran.code, world.image_names().len(), compute.vms().len()), (1, 0, 0));
        };
        compute.fail(Call::Delete, CloudFault::MissingPermission, 3);
        fails(&format!("{GATEWAY}:9/job"), "", "can reach the registry");
        assert_eq!((compute.calls(Call::Delete), compute.calls(Call::Stop)), (4, 0));

        let broken = format!("'DOCKER_AUTH_CONFIG={}'", json!({"credHelpers": {&registry.host: "absent"}}));
        fails(&format!("{}/missing", registry.host), &broken, "Not using the credential helper");
    });
}

#[test]
fn what_cannot_be_baked_is_refused_before_a_vm_is_made() {
    let world = World::new();
    let refuses = |arguments: &[&str], cause: &str| {
        let ran = world.bake(arguments);
        assert!(ran.code != 0 && ran.stderr.contains(cause), "{}", ran.stderr);
    };
    world.write_config(&world.pool(&[], "[runners.spotrunner]\nuse_baked_images = true"));
    refuses(&[], "no pool has use_baked_image");
    refuses(&[], "use_baked_images");
    refuses(&[], "no manager has kept its state in");
    world.google.compute.fail(Call::ListImages, CloudFault::MissingPermission, 1);
    refuses(&["--pool", "test"], "its images cannot be listed");
    refuses(&["--pool", "other"], "The config has test");
    refuses(&["--pool", "test", "--image", "a b"], "repeat --image");
    world.google.account.rights.change(|terms| terms.revoked = vec!["compute.images.create".into()]);
    refuses(&["--pool", "test"], "lacks compute.images.create");

    let disk = json!({"boot": true, "autoDelete": true, "initializeParams": {"sourceSnapshot": "global/snapshots/s"}});
    let template = json!({"machineType": "n2-standard-2", "disks": [disk], "networkInterfaces": [{}]});
    world.google.compute.change(|conditions| drop(conditions.templates.insert("t".into(), template)));
    world.write_config(&world.pool(&[], &format!("{USES_BAKE}instance_template = 't'")));
    refuses(&[], "boots from a snapshot");

    let interface = json!({"networkIP": "10.0.0.5"});
    let disk = json!({"boot": true, "autoDelete": true, "initializeParams": {"sourceImage": "projects/cos-cloud/global/images/family/cos-stable"}});
    let template = json!({"machineType": "n2-standard-2", "disks": [disk], "networkInterfaces": [interface]});
    world.google.compute.change(|conditions| drop(conditions.templates.insert("t".into(), template)));
    refuses(&[], "has a fixed address");
    assert_eq!(world.google.compute.calls(Call::Insert), 0);
}

#[test]
fn root_bakes_with_no_more_rights_than_the_state_folders_owner() {
    let (world, nobody) = (World::new(), nix::unistd::User::from_name("nobody").unwrap().unwrap());
    world.write_config(&world.pool(&[], USES_BAKE));
    fs::set_permissions(world.path("config.toml"), PermissionsExt::from_mode(0o600)).unwrap();
    fs::create_dir_all(world.path("state")).unwrap();
    chown(world.path("state"), Some(nobody.uid.as_raw()), None).unwrap();
    let ran = world.bake(&[]);
    assert_has(&(ran.stdout + &ran.stderr), &["Running as nobody", "Permission denied"]);
}
