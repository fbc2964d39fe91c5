//! An agent with several slots. What it does to a builder of its own is in the system tests.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::{
    harness::{
        docker::{self, BUSYBOX, TOOLS, docker},
        registry::{PASSWORD, Registry, USER},
    },
    pulls::publish,
    runner::with_both_executors,
    slots::Slots,
    wire::{AGENT, Agent, NO_METADATA},
};

with_both_executors!(nothing_that_befalls_a_job_touches_its_neighbour, jobs_of_one_project_share_no_folder);

/// Builds and caches are in the host's folder under both executors, and its path is in `$HOST`.
fn agent(slots: u32, in_docker: bool) -> (TempDir, Slots) {
    let folder = tempdir().unwrap();
    let path = folder.path().to_owned();
    let mut settings = json!({
        "builds_dir": path.join("builds"), "cache_dir": path.join("cache"), "custom_build_dir": true,
        "environment": [["HOST", path]],
    });
    if in_docker {
        docker::table();
        let volumes = [format!("{0}:{0}", path.display())];
        settings["docker"] =
            json!({"image": TOOLS, "helper_image": TOOLS, "pull_policy": ["if-not-present"], "volumes": volumes});
    }
    drop(Agent::start(&path, &[], NO_METADATA));
    let attach = move || {
        let mut command = Command::new(AGENT);
        command.arg("attach").arg("--dir").arg(path.join("agent"));
        command
    };
    let mut slots = Slots::prepare(attach, settings, json!({"slots": slots}));
    slots.working_directory = folder.path().into();
    (folder, slots)
}

const HELD: [&str; 2] = ["echo started", "until [ -e $HOST/go ]; do sleep 0.1; done"];

fn let_go(folder: &Path) {
    fs::write(folder.join("go"), "").unwrap();
}

fn nothing_that_befalls_a_job_touches_its_neighbour(in_docker: bool) {
    let (folder, mut slots) = agent(4, in_docker);
    let mut neighbour = slots.begin(0, &HELD);
    neighbour.prints("started");
    // Nobody reads its connection from here on.
    let mut flood = slots.begin(1, &["echo started", "yes flood"]);
    flood.prints("started");

    let mut canceled = slots.begin(2, &HELD);
    canceled.prints("started");
    canceled.connection.send(json!({"type": "cancel", "run": canceled.id, "how": "abort"}));
    canceled.fails_with("canceled");
    let mut late = slots.job(3, &HELD, json!({}));
    late["time_left"]["secs"] = 1.into();
    let mut late = slots.start(late);
    late.fails_with("took longer");

    let stranger = json!({"job": 99, "attempt": 0});
    let ids = [&flood.id, &canceled.id, &late.id, &stranger, &flood.id];
    ids.iter().for_each(|id| slots.control.send(json!({"type": "release", "run": id})));
    let mut answers = ids.map(|_| slots.control.until("released"));
    let mut expected = ids.map(|id| json!({"type": "released", "run": id}));
    let by_job = |answer: &Value| answer["run"]["job"].as_u64();
    answers.sort_by_key(by_job);
    expected.sort_by_key(by_job);
    assert_eq!(answers, expected);

    // A start that was delayed past its release stays without effect.
    let mut delayed = slots.connect();
    delayed.begin_as(&stranger, slots.job(1, &HELD, json!({})));
    delayed.until("no_such_run");
    let_go(folder.path());
    assert!(!slots.passes(neighbour).contains("flood"));
}

#[test]
fn with_one_slot_a_start_ends_the_run_before_it() {
    let (_folder, mut slots) = agent(1, false);
    let mut first = slots.begin(0, &HELD);
    first.prints("started");
    let mut second = slots.begin(0, &HELD);
    first.fails_with("canceled");
    second.prints("started");
    slots.control.send(json!({"type": "release", "run": second.id}));
    slots.control.until("ready");
}

fn jobs_of_one_project_share_no_folder(in_docker: bool) {
    for clone_path in ["", "$CI_BUILDS_DIR/go/src/app"] {
        let (folder, mut slots) = agent(2, in_docker);
        let check = r#"[ "$(cat mine $FILE)" = $CI_JOB_NAME$CI_JOB_NAME ]"#;
        let script = ["printf $CI_JOB_NAME >mine", "echo in $PWD", HELD[1], check];
        let runs = [0, 1].map(|slot| {
            let variables = json!([
                {"key": "GIT_CLONE_PATH", "value": clone_path},
                {"key": "CI_JOB_NAME", "value": format!("job{slot}")},
                {"key": "FILE", "value": format!("job{slot}"), "file": true},
            ]);
            let more = json!({"variables": variables, "cache": [{"key": "shared", "paths": ["mine"]}]});
            let mut run = slots.start(slots.job(slot, &script, more));
            assert_eq!(run.prints("in ").ends_with("/go/src/app"), !clone_path.is_empty());
            run
        });
        let_go(folder.path());
        runs.into_iter().for_each(|run| drop(slots.passes(run)));

        // Both saved the one local cache at once, and it is whole.
        let more = json!({"cache": [{"key": "shared", "paths": ["mine"]}]});
        let reader = slots.start(slots.job(2, &["grep -x 'job[01]' mine"], more));
        slots.passes(reader);
    }
}

#[test]
fn an_image_that_one_project_logged_in_for_is_not_there_for_another() {
    let (_folder, mut slots) = agent(2, true);
    let registry = Registry::start([127, 0, 0, 1].into());
    let image = publish(&registry, BUSYBOX, "private");
    let start = |slots: &Slots, project: u64, logs_in: bool| {
        let mut job = slots.job(0, &["true"], json!({"image": {"name": image}, "job_info": {"project_id": project}}));
        if logs_in {
            job["registry_logins"] = json!({&image: {"username": USER, "password": PASSWORD}});
        }
        slots.start(job)
    };
    assert!(slots.passes(start(&slots, 1, true)).contains("Pulling"));
    let mut stranger = start(&slots, 2, false);
    stranger.fails_with("cannot be pulled");
    assert_eq!(slots.release(&stranger), None);
    assert!(!slots.passes(start(&slots, 1, true)).contains("Pulling"));
    assert!(slots.passes(start(&slots, 2, true)).contains("Pulling"));
    docker(&["rmi", &image]);
}
