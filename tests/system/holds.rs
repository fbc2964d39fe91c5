//! A failed job that keeps its container and builder.

use nix::sys::signal::Signal;

use crate::{
    admin::Api,
    harness::{FakeJob, World, docker},
    host::{Image, with_hosts},
    scene::assert_has,
};

const VARIABLE: &str = "SPOTRUNNER_HOLD_ON_FAILURE";

fn failing(hold: &str) -> FakeJob {
    FakeJob::new(["echo in the checkout >clue", "echo in the container >/tmp/clue", "exit 3"]).variable(VARIABLE, hold)
}

#[test]
fn a_held_job_can_be_entered_through_a_restart_and_its_builder_serves_no_other_and_then_goes() {
    with_hosts(Image::PLAIN, |world| {
        let manager = world.start_over_ssh(&[], "IdleTime = 600\n[runners.spotrunner]\nmax_hold = '20m'");
        let held = world.run(failing("3h").after_script(["true"]));
        let (id, vm) = (held.id.to_string(), world.vm_of(held.id));
        assert_eq!(held.exit_code, Some(3));
        assert_has(
            &held.log(),
            &["cut to this runner's `max_hold`", "held for up to 20 min", &format!("ssh --job {id}")],
        );
        manager.logs("Job held");
        manager.stop(Signal::SIGTERM);
        let manager = world.restart_over_ssh();

        let enter =
            || world.complete(&mut world.spotrunner(&["machine", "ssh", "--job", &id, "cat clue /tmp/clue; exit 7"]));
        let next = world.run(failing("1s"));
        assert_ne!(world.vm_of(next.id).id, vm.id);
        world.loses(&world.vm_of(next.id));
        let inside = enter();
        assert_eq!(
            (inside.code, inside.stdout.as_str()),
            (7, "in the checkout\nin the container\n"),
            "{}",
            inside.stderr
        );
        assert_has(&world.output_of("builders"), &[&format!("holds job {id} for 1")]);
        assert!(Api::of(world, &manager).get(&format!("/jobs/{id}"))["held"]["until"].is_string());

        world.output_of("drain --wait");
        assert_eq!(world.google.compute.vms().len(), 0);
        assert_has(&enter().stderr, &["no builder runs or holds job", VARIABLE]);
    });
}

#[test]
fn a_hold_that_is_not_allowed_or_has_no_unit_is_warned_of() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], "IdleTime = 600"));
    for (hold, warning) in [("15m", "this runner has no `max_hold`"), ("15", "Write one such as 15m")] {
        assert_has(&world.run(FakeJob::new(["false"]).variable(VARIABLE, hold)).log(), &[warning]);
    }
}

#[test]
fn a_hold_gives_way_to_a_job_that_a_quota_leaves_no_other_vm() {
    with_hosts(Image::PLAIN, |world| {
        world.google.compute.change(|conditions| conditions.quota = Some(1));
        let manager = world.start_over_ssh(&[], "[runners.spotrunner]\nmax_hold = '1h'\nmax_wait = '60s'");
        world.run(failing("1h"));
        world.enqueue(FakeJob::new(["true"]));
        manager.logs("a waiting job needs its place");
    });
}

#[test]
fn holds_leave_a_vm_for_other_jobs_and_end_with_a_stop_that_empties_the_pool() {
    with_hosts(Image::PLAIN, |world| {
        let keys = format!("[runners.spotrunner]\nmax_hold = '1h'\n{}", docker::table_without_loading());
        let config = world.pool(&[], &keys).replace("[runners.machine]", "limit = 2\n[runners.machine]");
        world.write_config(&format!("machine.shutdown_drain.enabled = true\n{config}"));
        let manager = world.restart_over_ssh();
        let [first, second] = [(); 2].map(|()| world.vm_of(world.run(failing("1h")).id));
        manager.logs("the pool holds too many jobs");
        world.loses(&first);
        assert_eq!(world.has_vms(1)[0].id, second.id);
        manager.stop(Signal::SIGQUIT);
        world.has_vms(0);
    });
}
