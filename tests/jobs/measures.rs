//! What a job's log and the history say that it used.

use serde_json::{Value, json};

use crate::{
    harness::{
        FakeJob,
        docker::TOOLS,
        measures::{figure, holding, is_within_a_tenth, known_use},
        wait_for,
    },
    runner::{Checks, Runner},
};

fn with_service(job: FakeJob, script: &str) -> FakeJob {
    job.with(json!({"services": [{"name": TOOLS, "alias": "store", "command": ["sh", "-c", script]}]}))
}

fn history(runner: &Runner, rows: usize) -> Vec<Value> {
    let read =
        || serde_json::from_str::<Vec<Value>>(&runner.complete(&mut runner.spotrunner(&["history", "--json"])).stdout);
    wait_for("the history", || read().ok().filter(|found| found.len() == rows))
}

#[test]
fn a_known_use_is_measured_within_a_tenth_with_that_of_its_service() {
    let runner = Runner::docker("", "wait_for_services_timeout = -1");
    let log = runner.passes(with_service(known_use(6, 200), &format!("{}; sleep 999", holding(100)))).log();
    is_within_a_tenth(&log, 300);
    assert!(log.trim_end().ends_with("Job succeeded") && !log.contains("The service"), "{log}");
    let row = &history(&runner, 1)[0];
    assert_eq!(
        (row["memory_mib"].as_f64(), &row["out_of_memory"]),
        (Some(figure(&log, "Memory: peak ")), &json!(false))
    );
    assert!((row["cpu_cores"].as_f64().unwrap() - figure(&log, "CPU: mean ")).abs() < 0.006, "{row}");
}

#[test]
fn a_job_that_only_writes_files_shows_little_memory() {
    let runner = Runner::docker("", "");
    let log = runner.passes(FakeJob::new(["head -c 500000000 /dev/zero >large; sync; sleep 0.5"])).log();
    assert!(figure(&log, "Memory: peak ") < 50.0 && figure(&log, "Disk: ") > 200.0, "{log}");
}

#[test]
fn a_service_that_dies_in_mid_job_is_named_with_its_last_lines() {
    let runner =
        Runner::docker("", "wait_for_services_timeout = -1\nservice_memory = '30m'\nservice_memory_swap = '30m'");
    let when_told = |end| format!("seq 100; until [ -e $CI_PROJECT_DIR/go ]; do sleep 0.1; done; {end}");
    let dies = |end| {
        let id = runner.enqueue(with_service(FakeJob::new(["touch go; sleep 999"]), &when_told(end)));
        let log =
            wait_for("its last lines", || Some(runner.gitlab.job(id).log()).filter(|log| log.contains("] 100\n")));
        runner.gitlab.cancel(id);
        assert!(log.contains("] 90\n") && !log.contains("] 70\n"), "{log}");
        runner.finished(id)
    };
    dies("rm $CI_PROJECT_DIR/go; exit 3")
        .says(&[&format!("The service {TOOLS} died with exit code 3")])
        .lacks(&["out of memory"]);
    dies("exec dd if=/dev/zero of=/dev/null bs=90M count=1")
        .says(&["ran out of memory, and died", "at a container's limit"]);
    assert_eq!(
        history(&runner, 2).iter().map(|row| row["out_of_memory"].clone()).collect::<Value>(),
        json!([false, true])
    );
}

#[test]
fn a_secret_that_begins_above_a_dead_services_last_lines_is_masked() {
    let runner = Runner::docker("", "wait_for_services_timeout = -1");
    let key = Vec::from_iter((0..30).map(|line| format!("line-{line}-of-the-key"))).join("\n");
    let job = FakeJob::new(["echo \"$KEY\" >draft; mv draft key; sleep 999"]).variable_with("KEY", &key, &["masked"]);
    let id = runner
        .enqueue(with_service(job, "until cat $CI_PROJECT_DIR/key 2>/dev/null; do sleep 0.1; done; echo last words"));
    let log =
        wait_for("its last lines", || Some(runner.gitlab.job(id).log()).filter(|log| log.contains("] last words")));
    runner.gitlab.cancel(id);
    assert!(log.contains("[MASKED]") && !log.contains("of-the-key"), "{log}");
    runner.finished(id);
}

#[test]
fn a_job_with_dockers_socket_is_unmeasured() {
    let runner = Runner::docker("", "volumes = ['/var/run/docker.sock:/var/run/docker.sock']");
    runner
        .passes(FakeJob::new(["true"]).variable("SPOTRUNNER_SIZE", "large"))
        .says(&["unmeasured, since", "makes no VMs"]);
    let row = &history(&runner, 1)[0];
    assert!(row["cpu_cores"].is_null() && row["memory_mib"].is_null() && row["size"].is_null(), "{row}");
}
