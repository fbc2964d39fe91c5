//! Builders' boot disks: the default, and what happens when a quota refuses it.

use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::json;
use spotrunner_sandbox::compute::Call;

use crate::{
    harness::{FakeJob, TOKEN, World, wait_for, wait_until, wait_until_within},
    scene::{assert_has, machine},
};

fn with_ssd_quota(gigabytes: f64) -> World {
    let world = World::new();
    world.google.compute.change(|it| it.quotas = vec![json!({ "metric": "SSD_TOTAL_GB", "limit": gigabytes })]);
    world
}

#[test]
fn each_series_gets_a_fast_disk_that_it_can_boot_from() {
    for (options, expected) in [
        (&[][..], ("pd-balanced", 30)),
        (&["google-machine-type=e2-small", "google-disk-size=50"], ("pd-balanced", 50)),
        (&["google-machine-type=n4-standard-2"], ("hyperdisk-balanced", 30)),
        (&["google-machine-type=n2-standard-2", "google-disk-type=hyperdisk-balanced"], ("pd-balanced", 30)),
        (&["google-machine-type=z3-highmem-88", "google-disk-type=pd-standard"], ("pd-balanced", 30)),
        (&["google-disk-type=pd-standard", "google-disk-size=10"], ("pd-standard", 10)),
    ] {
        let world = World::new();
        let _manager = world.start(&world.pool(options, "IdleCount = 1"));
        assert_eq!(world.has_vms(1)[0].boot_disk(), expected, "{options:?}");
    }
}

#[test]
fn a_disk_that_the_config_left_open_gives_way_to_the_quota_and_shows_as_a_problem() {
    for (options, quota, expected) in [
        (&[][..], 0.0, ("pd-standard", 10)),
        (&["google-disk-size=50"], 49.0, ("pd-standard", 50)),
        (&["google-disk-type=pd-ssd"], 25.0, ("pd-ssd", 10)),
        (&["google-machine-type=c3-standard-4"], 25.0, ("pd-balanced", 10)),
    ] {
        let world = with_ssd_quota(quota);
        let manager = world.start(&world.pool(options, "MaxBuilds = 1"));
        for _ in 0..2 {
            assert_eq!(world.vm_of(world.passes_a_job()).boot_disk(), expected, "{options:?}");
        }
        assert_eq!(world.google.compute.calls(Call::Insert), 3, "only the first builder is refused");
        assert_eq!(manager.metric("problems", "disk_quota"), 1.0);
        let status = world.complete(&mut world.spotrunner(&["status"])).stdout;
        assert_has(&status, &["SSD_TOTAL_GB", "europe-north1", "google-disk-type"]);
    }
}

#[test]
fn a_restart_does_not_make_a_lost_vm_again_with_the_other_disk() {
    let world = with_ssd_quota(0.0);
    let (manager, compute) = (world.start(&world.pool(&[], "MaxBuilds = 1")), &world.google.compute);
    world.passes_a_job();
    wait_until("its builder to go", || compute.vms().is_empty());
    compute.change(|it| it.boot_time = Duration::from_secs(8));
    let (job, lost) = (world.enqueue(FakeJob::new(["true"])), wait_for("the next builder", || compute.vms().pop()));
    manager.stop(Signal::SIGKILL);
    compute.delete(&lost.name);
    wait_until("that one to go", || compute.vms().is_empty());
    compute.change(|it| (it.quotas, it.boot_time) = (Vec::new(), Duration::ZERO));
    let _manager = world.restart();
    world.succeeded(job);
    assert_eq!(compute.all_vms_ever().iter().filter(|vm| vm.name == lost.name).count(), 1);
}

#[test]
fn a_disk_that_the_config_names_is_never_exchanged() {
    let world = with_ssd_quota(20.0);
    let manager = world.start(&world.pool(&["google-disk-type=pd-balanced", "google-disk-size=30"], "IdleCount = 1"));
    assert_has(&manager.logs("Machine refused"), &["SSD_TOTAL_GB"]);
    wait_until("the problem", || manager.metric("problems", "no_vm") == 1.0);
    assert_eq!((world.google.compute.all_vms_ever().len(), manager.metric("problems", "disk_quota")), (0, 0.0));
}

#[test]
fn default_disks_make_way_for_as_many_builders_as_the_quota_can_hold() {
    let world = with_ssd_quota(40.0);
    let _manager = world.start(&world.pool(&["google-disk-type=pd-ssd"], "IdleCount = 4\nIdleTime = 3600"));
    wait_until_within(Duration::from_secs(400), "four small disks", || {
        Vec::from_iter(world.google.compute.vms().iter().map(|vm| vm.boot_disk().1)) == [10; 4]
    });
}

#[test]
fn a_remembered_shortage_does_not_stop_a_pool_whose_image_needs_the_default_size() {
    let world = with_ssd_quota(0.0);
    let first = world.pool(&[], "IdleCount = 1");
    let manager = world.start(&first);
    wait_until("the shortage", || manager.metric("problems", "disk_quota") == 1.0);
    world.google.compute.change(|conditions| conditions.quotas.clear());
    let large = machine(&["google-machine-image=builds/global/images/twenty-gigabytes"], "IdleCount = 1");
    world.write_config(&(first + &world.runner_as("large", TOKEN, "docker+machine") + &large));
    manager.signal(Signal::SIGHUP);
    assert_eq!(world.has_vms(2)[1].boot_disk(), ("pd-balanced", 30));
}
