//! The generated scripts as snapshots, so that a change shows as a diff.

use serde_json::json;
use spotrunner_job::{Assignment, RunnerIdentity};

use super::*;

fn job() -> Job {
    let payload = json!({
        "id": 7,
        "token": "job-token",
        "git_info": {
            "repo_url": "https://gitlab.example.com/group/project.git",
            "ref": "main",
            "sha": "1".repeat(40),
            "depth": 20,
            "refspecs": ["+refs/heads/main:refs/remotes/origin/main"],
        },
        "allow_git_fetch": true,
        "variables": [
            {"key": "GREETING", "value": "it's $CI_BUILDS_DIR"},
            {"key": "GIT_SUBMODULE_STRATEGY", "value": "recursive"},
            {"key": "KEY_FILE", "value": "content", "file": true},
        ],
    });
    let identity =
        RunnerIdentity { working_directory: "/work".into(), short_token: "runner".into(), ..Default::default() };
    Job::new(&Assignment { payload: payload.to_string().into(), identity, ..Assignment::default() }).unwrap()
}

/// Without the exports that differ between machines and releases.
fn stable(script: &str) -> String {
    let varies = ["CI_RUNNER_REVISION", "CI_RUNNER_EXECUTABLE_ARCH"];
    script.split_inclusive('\n').filter(|line| !varies.iter().any(|name| line.contains(name))).collect()
}

#[test]
fn main_script() {
    let step =
        Step { name: "script".into(), script: vec!["echo \"$GREETING\"".into(), "if true; then\n  make\nfi".into()] };
    insta::assert_snapshot!(stable(&main_step(&job(), &step)));
}

#[test]
fn checkout() {
    insta::assert_snapshot!(stable(&git::get_sources(&job(), false).unwrap()));
}
