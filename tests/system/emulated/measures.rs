//! What jobs use, as cgroup v2 counts it.

use serde_json::json;

use super::{
    guests::{in_guest, with_guest},
    step,
};
use crate::{
    harness::{
        FakeJob, docker,
        measures::{figure, is_within_a_tenth, known_use},
    },
    scene::assert_has,
};

#[test]
#[ignore = "emulated: boots a QEMU guest"]
fn emulated_jobs_are_measured_within_a_tenth() {
    with_guest("{}", |world| {
        let keys = "IdleTime = 3600\n[runners.spotrunner]\nmax_wait = '20m'";
        let docker = format!("{}privileged = true\nwait_for_services_timeout = 150", docker::table_without_loading());
        world.write_config(&world.pool(&[], &format!("{keys}\n{docker}")));
        let _manager = world.restart_over_ssh();
        let log_of = |job| world.succeeded(world.enqueue(job)).log();
        step("a known use", || is_within_a_tenth(&log_of(known_use(60, 400)), 400));

        let log = step("large files", || {
            log_of(FakeJob::new(["head -c 600000000 /dev/zero >large; sync; sleep 1; rm large"]))
        });
        println!("{}", log.lines().find(|line| line.starts_with("CPU: ")).unwrap());
        assert!(figure(&log, "Memory: peak ") < 60.0 && (515.0..630.0).contains(&figure(&log, "Disk: ")), "{log}");

        in_guest("sh /seed/dind_image.sh");
        let inner = FakeJob::new([
            "tar c /usr/bin/busybox /usr/bin/sh /usr/bin/dd /usr/bin/sleep | docker import - small",
            "docker run --network none small sh -c 'dd if=/dev/zero bs=800M count=1 | sleep 60; true'",
        ]);
        let images =
            json!({"image": {"name": "docker:dind"}, "services": [{"name": "docker:dind", "command": ["dockerd"]}]});
        let memory = figure(&step("Docker-in-Docker", || log_of(inner.with(images))), "Memory: peak ");
        println!("{memory} MiB for 800 and a second Docker");
        assert!((800.0..950.0).contains(&memory));

        let hog = "dd if=/dev/zero of=/dev/null bs=1000M count=99";
        let killed = step("out of memory", || world.run(FakeJob::new([format!("{hog} & {hog} & wait -n")])));
        assert_has(&killed.log(), &["The job ran out of memory on the whole machine"]);
    });
}
