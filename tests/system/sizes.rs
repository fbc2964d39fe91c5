//! Jobs that name their size, and jobs that `auto` sizes.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    admin::{Api, exchange},
    harness::{
        FakeJob, World, docker,
        measures::{is_within_a_tenth, known_use},
        wait_for,
    },
    host::{Image, with_hosts},
    scene::assert_has,
};

const SIZES: &str = "sizes = { small = ['e2-standard-2'], large = ['n2-standard-16', 'n2d-standard-16'] }";
const DEFAULT_TYPE: [&str; 1] = ["google-machine-type=n2-standard-4"];
/// Stands for a VM's memory, which a test host shares with this machine.
const LIMIT_JOBS: &str = r#"ready_command = """cd /sys/fs/cgroup; if [ -d memory ]; then mkdir memory/vm; \
    echo 100M >memory/vm/memory.limit_in_bytes; else mkdir vm; echo 100M >vm/memory.max; fi""""#;

fn sized(world: &World, machine_keys: &str, keys: &str) -> String {
    world.pool(&DEFAULT_TYPE, &format!("{machine_keys}\n[runners.spotrunner]\n{SIZES}\n{keys}"))
}

/// Named after its size, since a job that is known to be short is lent a larger builder.
fn asking(size: &str) -> FakeJob {
    FakeJob::new(["sleep 0.3"]).named(format!("job {:?}", size.trim().chars().next())).variable("SPOTRUNNER_SIZE", size)
}

impl World {
    /// That on which the job passes, as Compute Engine was asked for it.
    #[track_caller]
    fn type_for(&self, job: FakeJob) -> String {
        self.vm_of(self.succeeded(self.enqueue(job)).id).machine_type().into()
    }
}

#[test]
fn a_job_gets_the_size_that_it_names_and_any_other_name_fails_it_without_a_boot() {
    let world = World::new();
    let manager =
        world.start(&sized(&world, "IdleTime = 600", "").replace("[runners.machine]", "limit = 1\n[runners.machine]"));
    for wrong in ["s3cr3t".into(), "s3cr3t".repeat(999)] {
        let log = world.run(asking(&wrong)).log();
        assert!(log.contains("one of: default, large, small, auto") && !log.contains("s3cr3t"), "{log}");
    }
    assert!(world.google.compute.all_vms_ever().is_empty());
    // Each makes way for the next.
    let types = [" Large ", "small", ""].map(|size| world.type_for(asking(size)));
    assert_eq!(types, ["n2-standard-16", "e2-standard-2", "n2-standard-4"]);
    assert_eq!(Api::of(&world, &manager).get("/builders")["builders"][0]["size"], "default");
    let sizes = || Value::from_iter(world.json_of("history").as_array().unwrap().iter().map(|row| row["size"].clone()));
    wait_for("the history", || (sizes() == json!([null, null, "large", "small", "default"])).then_some(()));
}

#[test]
fn a_sold_out_size_says_so_holds_up_no_other_and_falls_back_on_its_own_types() {
    let world = World::new();
    world
        .google
        .compute
        .change(|conditions| conditions.sold_out = vec!["n2-standard-16".into(), "n2d-standard-16".into()]);
    let manager = world.start(&sized(&world, "", ""));
    let (api, waiting) = (Api::of(&world, &manager), world.enqueue(asking("large")));
    api.until("/status", |status| status["problems"].to_string().contains("wait for the size large"));
    assert_eq!(world.type_for(asking("")), "n2-standard-4");
    manager.stop(Signal::SIGKILL);
    world.google.compute.change(|conditions| conditions.sold_out.truncate(1));
    let _manager = world.restart();
    let log = world.succeeded(waiting).log();
    assert_has(&log, &["Waiting for a builder: Compute Engine gives no VM", "(Spot n2d-standard-16 in"]);
    assert_eq!(log.matches("Size: large").count(), 1);
}

#[test]
fn a_job_whose_size_is_removed_while_it_waits_is_told_so() {
    let world = World::new();
    let sold_out = vec!["n2-standard-16".into(), "n2d-standard-16".into()];
    world.google.compute.change(|conditions| conditions.sold_out = sold_out);
    let manager = world.start(&sized(&world, "", ""));
    let (api, waiting) = (Api::of(&world, &manager), world.enqueue(asking("large")));
    api.until("/status", |status| status["problems"].to_string().contains("wait for the size large"));
    world.write_config(&world.pool(&DEFAULT_TYPE, ""));
    api.ok("POST /reload", "");
    assert_has(&world.succeeded(waiting).log(), &["of the size default, since large has left the runner's config"]);
}

#[test]
fn sizes_vary_the_template_of_a_group() {
    let world = World::new();
    let _manager = world
        .start(&world.autoscaler("instance", &format!("capacity_per_instance = 2\n[runners.spotrunner]\n{SIZES}")));
    assert_eq!(["large", "default"].map(|size| world.type_for(asking(size))), ["n2-standard-16", "n2-standard-2"]);
}

#[test]
fn the_report_comes_first_and_its_settings_shrink_a_job_after_a_restart_but_not_for_a_protected_ref() {
    let world = World::new();
    let prices = "spotrunner.prices.spot = { n2-standard-4 = 3600 }\n";
    let config = |keys| prices.to_owned() + &world.pool(&DEFAULT_TYPE, keys);
    let manager = world.start(&config("IdleTime = 600"));
    let shard = |number| {
        FakeJob::new(["sleep 0.3"]).named(format!("<lint> {number}/5")).with(json!({"git_info": {"protected": false}}))
    };
    for id in world.gitlab.enqueue_all((1..=5).map(shard)).unwrap() {
        assert_has(&world.succeeded(id).log(), &["CPU: mean 0.", " Cost: ", " USD."]);
    }
    let api = Api::of(&world, &manager);
    let report = api.until("/sizes", |report| report["jobs"][0]["runs"] == 5);
    assert_eq!((&report["jobs"][0]["would_do"], &report["currency"]), (&json!("highcpu-2"), &json!("USD")));
    let page = || exchange(&api.address, "GET /", &[&format!("Authorization: Bearer {}", api.token)], "").body;
    assert_has(
        &wait_for("the page", || Some(page()).filter(|page| page.contains("highcpu-2"))),
        &["&lt;lint&gt;<", "of 4"],
    );
    manager.stop(Signal::SIGTERM);

    let printed = world.output_of("sizes");
    let pasted = &printed[printed.find("\n  [runners.spotrunner]").unwrap()..];
    let _manager = world.start(&(config("MaxBuilds = 1") + pasted));
    assert_eq!(world.type_for(shard(1)), "n2-highcpu-2");
    assert_has(
        &world.gitlab.job(6).log(),
        &["Size: highcpu-2 (n2-highcpu-2), chosen by `auto` since the job's last 5 runs"],
    );
    assert_eq!(world.type_for(shard(1).with(json!({"git_info": {"protected": true}}))), "n2-standard-4");
}

#[test]
fn a_shell_on_a_builder_is_measured_by_its_processes() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    is_within_a_tenth(&world.succeeded(world.enqueue(known_use(4, 200))).log(), 200);
}

#[test]
fn a_job_that_runs_out_of_memory_on_a_chosen_size_gets_a_larger_one_or_fails_so_that_gitlab_retries() {
    with_hosts(Image::PLAIN, |world| {
        let keys = format!("size = 'auto'\n{LIMIT_JOBS}\n{}cgroup_parent = '/vm'", docker::table_without_loading());
        world.write_config(&sized(world, "IdleTime = 600", &keys));
        let manager = world.restart_over_ssh();
        let hog = |name| {
            let job = FakeJob::new(["echo started", "touch made", "exec dd if=/dev/zero of=/dev/null bs=300M count=1"]);
            job.named(name).with(json!({"artifacts": [{"paths": ["made"], "when": "always"}]}))
        };
        let first = world.run(hog("once"));
        assert_eq!((first.failure_reason.as_deref(), first.artifacts.len()), (Some("runner_system_failure"), 1));
        assert_has(
            &first.log(),
            &["on the whole machine", "on the size default, which `auto` chose. Its next run gets a larger"],
        );
        // No size has more than this one, so a retry would be in vain.
        let retried = world.run(hog("once"));
        assert_eq!(retried.failure_reason.as_deref(), Some("script_failure"));
        assert_has(&retried.log(), &["Size: large", "since the job has run out of memory on `default`"]);

        let rerun = world.run(hog("twice").variable("SPOTRUNNER_RERUN", "always"));
        assert_eq!(
            (rerun.lines_equal_to("started"), rerun.log().matches("Job failed").count(), rerun.artifacts.len()),
            (2, 1, 1)
        );
        assert_has(&rerun.log(), &["Size: default", "runs again from the start", "Size: large"]);
        assert_eq!(
            (manager.metric("job_out_of_memory_total", "machine"), world.google.compute.all_vms_ever().len()),
            (4.0, 2)
        );
    });
}
