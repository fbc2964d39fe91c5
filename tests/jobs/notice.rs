//! The agent's promises to the manager: grants, repeats, and news of the VM's end.

use std::{
    fs,
    path::{Path, PathBuf},
};

use axum::{Router, extract::RawQuery, routing::get};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use spotrunner_job::roots_checksum;
use spotrunner_sandbox::Server;

use crate::{
    harness::{wait_for, wait_until},
    wire::{Agent, NO_METADATA, assignment, run_id},
};

/// Says that the VM is preempted once `flag` exists, but never answers a long poll.
fn slow_metadata(flag: &Path) -> Server {
    let flag = flag.to_owned();
    let preempted = move |RawQuery(query): RawQuery| async move {
        if query.is_some() {
            std::future::pending::<()>().await;
        }
        ([("etag", "1")], if flag.exists() { "TRUE" } else { "FALSE" })
    };
    Server::start([127, 0, 0, 1].into(), Router::new().route("/computeMetadata/v1/instance/preempted", get(preempted)))
        .unwrap()
}

pub fn pid_in(file: &Path) -> Pid {
    Pid::from_raw(wait_for("the script to start", || fs::read_to_string(file).ok()?.trim().parse().ok()))
}

pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn an_agent_greets_with_the_checksum_of_the_roots_that_came_with_its_upload() {
    let (folder, roots) = (tempfile::tempdir().unwrap(), "-----BEGIN CERTIFICATE-----\n");
    fs::create_dir(folder.path().join("agent")).unwrap();
    fs::write(folder.path().join("agent/manager-roots"), roots).unwrap();
    assert_eq!(Agent::start(folder.path(), &[], NO_METADATA).hello()["roots"], roots_checksum(roots));
}

#[test]
fn a_script_waits_for_its_grant_and_runs_once_however_often_it_is_started() {
    let folder = tempfile::Builder::new().prefix(&"long".repeat(30)).tempdir().unwrap();
    let start = json!({"type": "start", "run": run_id(), "assignment": assignment(folder.path(), "", &["echo ran >>~/runs"], json!({}))});
    let attach = |offset| json!({"type": "attach", "run": run_id(), "offset": offset});
    let mut first = Agent::start(folder.path(), &[], NO_METADATA);
    [json!({"type": "from_the_future"}), start.clone(), attach(0)].into_iter().for_each(|message| first.send(message));
    assert_eq!(first.until("ask")["grant"], "script");

    let mut second = Agent::start(folder.path(), &[], NO_METADATA);
    [start.clone(), attach(first.log.len())].into_iter().for_each(|message| second.send(message));
    assert_eq!(second.until("ask")["grant"], "script");
    assert!(!folder.path().join("runs").exists());
    second.send(json!({"type": "grant", "run": run_id(), "grant": "script"}));
    let before = first.log.clone();
    assert_eq!([&first.until("finished")["outcome"], &second.until("finished")["outcome"]], ["success"; 2]);
    assert_eq!(before + &second.log, first.log);

    second.send(json!({"type": "release"}));
    second.until("ready");
    [start, attach(0)].into_iter().for_each(|message| second.send(message));
    second.until("no_such_run");
    assert_eq!(fs::read_to_string(folder.path().join("runs")).unwrap(), "ran\n");
}

#[test]
fn a_script_that_dies_before_the_notice_arrives_is_not_called_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let metadata = slow_metadata(&folder.path().join("preempted"));
    let start = || Agent::start(folder.path(), &["--watch-preemption"], &metadata.address().to_string());
    let (mut agent, uploads) = (start(), json!({"artifacts": [{"paths": ["*"], "when": "always"}]}));
    agent.begin(assignment(folder.path(), "", &["touch ~/preempted", "exit 143"], uploads));
    assert_eq!(agent.until("going_down")["preempted"], true);
    assert_eq!(start().until("going_down")["preempted"], true);
    agent.send(json!({"type": "release"}));
    agent.until("ready");
    assert!(!agent.log.contains("Job failed") && !agent.log.contains("Uploading"), "{}", agent.log);
}

#[test]
fn term_is_a_shutdown_and_ends_the_job_without_a_verdict() {
    let folder = tempfile::tempdir().unwrap();
    let metadata = slow_metadata(&folder.path().join("never"));
    let mut agent = Agent::start(folder.path(), &["--watch-preemption"], &metadata.address().to_string());
    agent.begin(assignment(folder.path(), "", &["echo $PPID >~/agent-pid", "sleep 600"], json!({})));
    kill(pid_in(&folder.path().join("agent-pid")), Signal::SIGTERM).unwrap();
    assert_eq!(agent.until("going_down")["preempted"], false);
    assert_eq!(agent.next(), None);
}

#[test]
fn an_agent_whose_folder_has_gone_kills_its_job_and_exits() {
    let folder = tempfile::tempdir().unwrap();
    let mut agent = Agent::start(folder.path(), &["--once"], NO_METADATA);
    agent.begin(assignment(
        folder.path(),
        "",
        &["sleep 600 & echo $PPID >~/agent-pid; echo $! >~/job-pid", "wait"],
        json!({}),
    ));
    let pids = ["job-pid", "agent-pid"].map(|name| pid_in(&folder.path().join(name)));
    assert!(pids.into_iter().all(is_alive));
    fs::remove_dir_all(folder.path().join("agent")).unwrap();
    wait_until("both to end", || !pids.into_iter().any(is_alive));
}

#[test]
fn a_docker_that_falls_silent_makes_the_builder_sick() {
    let folder = tempfile::tempdir().unwrap();
    let hang = folder.path().join("hang");
    let flag = hang.clone();
    let engine = move || async move {
        if flag.exists() {
            std::future::pending::<()>().await;
        }
        json!({"ApiVersion": "1.41", "Id": "sha256:0"}).to_string()
    };
    let engine = Server::start([127, 0, 0, 1].into(), Router::new().fallback(engine)).unwrap();
    let mut agent = Agent::start(folder.path(), &["--sick-after-seconds=5"], NO_METADATA);
    let docker = json!({"host": format!("tcp://{}", engine.address()), "pull_policy": ["never"]});
    agent.send(json!({"type": "prepare", "preparation": {"docker": docker}}));
    agent.until("ready");
    fs::write(hang, "").unwrap();
    assert_eq!(agent.until("sick")["cause"], "Docker has not answered for 5 s");
    agent.send(json!({"type": "release"}));
    assert_eq!(agent.until("not_ready")["step"], "checking Docker");
}

#[test]
fn an_agent_that_is_killed_takes_its_script_along() {
    let folder = tempfile::tempdir().unwrap();
    let mut agent = Agent::start(folder.path(), &["--once"], NO_METADATA);
    let script = ["trap '' TERM HUP", "sleep 600 & echo $PPID >~/agent-pid; echo $! >~/job-pid", "wait"];
    agent.begin(assignment(folder.path(), "", &script, json!({})));
    let job = pid_in(&folder.path().join("job-pid"));
    kill(pid_in(&folder.path().join("agent-pid")), Signal::SIGKILL).unwrap();
    wait_until("the script's child to end", || !is_alive(job));
}

#[test]
fn a_delayed_release_leaves_the_next_job_alone() {
    let folder = tempfile::tempdir().unwrap();
    let mut agent = Agent::start(folder.path(), &[], NO_METADATA);
    let release = json!({"type": "release", "run": {"job": 7, "attempt": 0}});
    agent.send(release.clone());
    agent.until("ready");
    agent.begin(assignment(folder.path(), "", &["until [ -e ~/go ]; do sleep 0.05; done"], json!({})));
    agent.send(release);
    agent.until("ready");
    fs::write(folder.path().join("go"), "").unwrap();
    assert_eq!(agent.until("finished")["outcome"], "success", "{}", agent.log);

    agent.send(json!({"type": "release", "run": run_id()}));
    agent.until("ready");
    agent.send(json!({"type": "attach", "run": run_id(), "offset": 0}));
    agent.until("no_such_run");
}

#[test]
fn a_message_that_cannot_be_read_is_reported_without_its_text() {
    let folder = tempfile::tempdir().unwrap();
    let mut agent = Agent::start(folder.path(), &[], NO_METADATA);
    agent.send_text(r#"{"type": "start", "run": "SECRET"}"#);
    let told = agent.until("sick")["cause"].to_string();
    assert_eq!(agent.next(), None);
    for text in [told, fs::read_to_string(folder.path().join("agent/agent.log")).unwrap()] {
        assert!(text.contains("cannot read what the manager sent") && !text.contains("SECRET"), "{text}");
    }
}

#[test]
fn a_log_that_cannot_be_read_back_holds_up_no_result() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Agent::start(folder.path(), &[], NO_METADATA);
    let mut first = start();
    first.begin(assignment(folder.path(), "", &["echo $PPID >~/agent-pid"], json!({})));
    first.until("finished");
    let open_files = fs::read_dir(format!("/proc/{}/fd", pid_in(&folder.path().join("agent-pid")))).unwrap();
    let is_spool = |path: &PathBuf| {
        fs::read_link(path)
            .is_ok_and(|file| file.starts_with(folder.path()) && file.to_string_lossy().ends_with("(deleted)"))
    };
    fs::write(open_files.map(|entry| entry.unwrap().path()).find(is_spool).unwrap(), "").unwrap();

    let mut second = start();
    second.send(json!({"type": "attach", "run": run_id(), "offset": 0}));
    let mut kinds = [(); 2].map(|()| second.next().unwrap()["type"].to_string());
    kinds.sort();
    assert_eq!(kinds, [r#""finished""#, r#""sick""#]);
    assert!(second.log.contains("This part of the log was lost") && second.log.len() == first.log.len());
}
