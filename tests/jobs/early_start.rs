//! The job's container may start beside the checkout, and no job can tell.

use serde_json::json;

use crate::{
    harness::{
        FakeJob, GitLab,
        docker::{TOOLS, docker},
        wait_until,
    },
    images,
    runner::{Checks, Runner, in_image},
};

/// The hook runs in the helper container, and keeps the checkout waiting for as long as `command` takes.
fn before_checkout(job: FakeJob, command: &str) -> FakeJob {
    job.with(json!({"hooks": [{"name": "pre_get_sources_script", "script": [command]}]}))
}

#[test]
fn a_container_that_started_early_reads_the_checkout_and_survives_being_killed_while_it_waits() {
    let runner = Runner::docker("", "");
    runner.gitlab.repository(GitLab::PROJECT).unwrap().commit(&[("env.sh", "GREETING=hello")]).unwrap();
    for is_killed in [false, true] {
        let job = FakeJob::new(["echo $GREETING"]).after_script(["echo $GREETING again"]);
        let job = job.variable("BASH_ENV", "$CI_PROJECT_DIR/env.sh").variable("GIT_STRATEGY", "clone");
        // Bash warns of this as it starts.
        let job = job.variable("LC_ALL", "xx_XX");
        let id = runner.enqueue(before_checkout(job, "echo held; until [ -e /go ]; do sleep 0.1; done"));
        runner.prints(id, "held");
        wait_until("the job's container to start", || !runner.running("build").is_empty());
        if is_killed {
            docker(&["kill", &runner.running("build")]);
        }
        docker(&["exec", &runner.running("predefined"), "touch", "/go"]);
        runner.succeeded(id).shows(&["hello", "hello again"]);
    }
}

#[test]
fn an_entrypoint_a_working_folder_and_a_mount_in_the_project_come_after_the_checkout() {
    let project = format!("/builds/{}", GitLab::PROJECT);
    let job = |script: &str| before_checkout(FakeJob::new([script]).variable("GIT_STRATEGY", "clone"), "sleep 1");
    let runner = Runner::docker("", "");
    let entrypoint = ["sh", "-c", "test -e $CI_PROJECT_DIR/README.md && exec \"$@\"", "sh"];
    runner.passes(job("echo entered").with(json!({"image": {"name": TOOLS, "entrypoint": entrypoint}})));
    let image = images::derive("workdir", TOOLS, &[], &[&format!("WORKDIR {project}")]);
    runner.passes(in_image(job("ls /proc/1/cwd/"), &image)).shows(&["README.md"]);

    let runner = Runner::docker("", &format!("tmpfs = {{ '{project}/scratch' = 'rw' }}"));
    runner.passes(job("grep scratch /proc/mounts"));
}

#[test]
fn a_new_volume_takes_the_mode_of_the_images_folder() {
    let runner = Runner::docker("", "volumes = ['/tmp']");
    runner.passes(FakeJob::new(["stat -c %a /tmp"])).shows(&["1777"]);
}
