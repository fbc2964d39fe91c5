//! Timeouts and cancels: what still runs, and what is left behind.

use std::fs;

use serde_json::json;

use crate::{
    harness::{FakeJob, Status, docker, wait_until},
    runner::{Checks, Runner, bare, with_both_executors},
};

with_both_executors!(a_cancel_is_graceful_or_final, timeouts_end_a_stage_or_the_job);

/// Prints until it is stopped, so that a cancel is noticed soon, and keeps a cache and an artifact if it fails.
fn endless() -> FakeJob {
    let child =
        "sh -c 'trap \"echo child got TERM; exit\" TERM; echo started; while :; do echo tick; sleep 0.2 & wait; done'";
    let on_failure = json!([{"paths": ["README.md"], "when": "on_failure", "key": "key"}]);
    FakeJob::new([child, "exit 9"])
        .after_script(["echo \"after: $CI_JOB_STATUS\""])
        .variable_with("KEY", "a secret file", &["file"])
        .with(json!({"artifacts": on_failure, "cache": on_failure}))
}

fn a_cancel_is_graceful_or_final(in_docker: bool) {
    let runner = Runner::unstarted(in_docker).started("", "");
    let id = runner.enqueue(endless());
    runner.prints(id, "started");
    runner.gitlab.cancel(id);
    let job = runner.finished(id);
    job.shows(&["child got TERM", "after: canceled", "Created cache"]);
    assert_eq!((job.status, job.artifacts.len()), (Status::Canceled, 1));

    let id = runner.enqueue(endless().after_script(["touch $CI_BUILDS_DIR/after-script-ran"]));
    runner.prints(id, "started");
    runner.gitlab.force_cancel(id);
    wait_until("the job's processes to end", || processes_of(&runner.gitlab.job(id).token) == 0);
    runner.is_tidy();
    let look = "find $CI_BUILDS_DIR -name KEY -o -name after-script-ran | wc -l";
    wait_until("its secret file to go", || runner.passes(FakeJob::new([look])).lines_equal_to("0") == 1);
}

fn processes_of(token: &str) -> usize {
    let environments =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
    environments.filter(|bytes| String::from_utf8_lossy(bytes).contains(token)).count()
}

fn timeouts_end_a_stage_or_the_job(in_docker: bool) {
    let runner = Runner::unstarted(in_docker).started("", "");
    let script = runner.enqueue(endless().variable("RUNNER_SCRIPT_TIMEOUT", "2s"));
    let after = FakeJob::new(["true"]).after_script(["sleep 600"]).variable("RUNNER_AFTER_SCRIPT_TIMEOUT", "1s");
    let after = runner.enqueue(after.variable("RUNNER_SCRIPT_TIMEOUT", "1"));
    let whole = runner.enqueue(FakeJob { timeout_seconds: 12, ..endless().variable("RUNNER_SCRIPT_TIMEOUT", "1h") });

    let job = runner.finished(script);
    job.failed_as("job_execution_timeout").shows(&["after: timedout"]).says(&["RUNNER_SCRIPT_TIMEOUT allows"]);
    assert_eq!(job.artifacts.len(), 1);
    runner.succeeded(after).says(&["\"1\" is not a duration", "after_script failed", "RUNNER_AFTER_SCRIPT_TIMEOUT"]);
    let job = runner.finished(whole);
    job.failed_as("job_execution_timeout").says(&["longer than 12 seconds"]).lacks(&["after: ", "Created cache"]);
    assert_eq!((job.artifacts.len(), processes_of(&job.token)), (0, 0));
}

#[test]
fn after_script_sees_a_failure_and_fails_the_job_only_if_asked_to() {
    let runner = Runner::shell("");
    let job = runner.run(
        bare(["exit 7"])
            .after_script(["echo $CI_JOB_STATUS", "exit 5"])
            .variable("AFTER_SCRIPT_IGNORE_ERRORS", "false"),
    );
    assert_eq!(job.shows(&["failed"]).exit_code, Some(7));
    runner.passes(bare(["true"]).after_script(["exit 5"])).says(&["after_script failed"]);
    let job = runner.run(bare(["true"]).after_script(["exit 5"]).variable("AFTER_SCRIPT_IGNORE_ERRORS", "false"));
    assert_eq!(job.failed_as("script_failure").exit_code, Some(5));
}

#[test]
fn a_cancel_or_a_stage_timeout_before_the_script_skips_it() {
    let hold = "pre_get_sources_script = 'echo fetching; while sleep 0.2; do echo tick; done'";
    let runner = Runner::shell(hold);
    let id = runner.enqueue(endless());
    runner.prints(id, "fetching");
    runner.gitlab.cancel(id);
    let job = runner.finished(id);
    assert_eq!(job.sections().join(" "), "prepare_executor prepare_script get_sources cleanup_file_variables");
    assert_eq!((job.status, processes_of(&job.token)), (Status::Canceled, 0));

    let job = Runner::docker(&format!("{hold}\nget_sources_timeout = '1s'"), "").run(endless());
    job.failed_as("job_execution_timeout").says(&["get_sources_timeout"]).lacks(&[
        "started",
        "after: ",
        "Saving cache",
    ]);
}

#[test]
fn a_script_that_ignores_term_is_killed_and_after_script_gets_a_new_container() {
    let runner = Runner::docker("", "");
    let job =
        bare(["touch /outside inside", "trap '' TERM", "echo started", "while :; do echo tick; sleep 1 || true; done"]);
    let id = runner.enqueue(job.after_script(["echo $(ls /outside inside 2>/dev/null)"]));
    runner.prints(id, "started");
    runner.gitlab.cancel(id);
    runner.finished(id).shows(&["inside"]);
}

#[test]
fn a_stage_whose_container_vanished_runs_again_only_if_the_job_asks() {
    let runner = Runner::docker("", "");
    let vanish = |job: FakeJob| {
        let id = runner.enqueue(job);
        runner.prints(id, "started");
        docker::docker(&["rm", "--force", runner.inspect("build")["Id"].as_str().unwrap()]);
        runner.finished(id)
    };
    let job = || bare(["if [ -e seen ]; then echo second run; exit; fi", "touch seen; echo started; sleep 600"]);
    vanish(job().variable("EXECUTOR_JOB_SECTION_ATTEMPTS", "2")).shows(&["second run", "Job succeeded"]);
    vanish(job()).failed_as("runner_system_failure").says(&["Job failed (system failure)"]).lacks(&["second run"]);
}

#[test]
fn a_job_that_runs_out_of_memory_or_disk_is_told_so() {
    let small_disk =
        "volume_driver = 'local'\nvolume_driver_ops = { type = 'tmpfs', device = 'tmpfs', o = 'size=32m' }";
    let runner = Runner::docker("", &format!("memory = '100m'\nmemory_swap = '100m'\n{small_disk}"));
    let job = runner.run(bare(["dd if=/dev/zero of=/dev/null bs=500M count=1"]));
    job.failed_as("script_failure").says(&["ran out of memory", "100 MiB"]).lacks(&["disk space"]);
    assert_eq!(job.exit_code, Some(137));
    runner.run(bare(["cat /dev/zero >filler"])).failed_as("script_failure").says(&["ran out of disk space"]);
}

#[test]
fn prepare_timeout_ends_a_wait_for_services() {
    let runner = Runner::docker("prepare_timeout = '2s'", "wait_for_services_timeout = 600");
    let stuck = json!({"name": crate::images::web(), "variables": [{"key": "AWAIT", "value": "/never"}]});
    runner
        .run(bare(["true"]).with(json!({"services": [stuck]})))
        .failed_as("job_execution_timeout")
        .says(&["prepare_timeout"]);
}
