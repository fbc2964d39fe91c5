//! Speaks to an agent as a manager does, for what a manager would hide.

use std::{
    io::{Read, Write},
    path::Path,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use crate::harness::{docker::output_of, slowness};

pub const AGENT: &str = env!("CARGO_BIN_EXE_spotrunner-agent");
pub const NO_METADATA: &str = "127.0.0.1:9";

/// One connection. The agent itself ends when its folder is removed.
pub struct Agent {
    bridge: Child,
    pub log: String,
}

pub fn run_id() -> Value {
    json!({"job": 1, "attempt": 0})
}

/// A job for the shell, in `folder`, without a checkout.
pub fn assignment(folder: &Path, gitlab: &str, script: &[&str], mut payload: Value) -> Value {
    payload["id"] = 1.into();
    payload["token"] = "job-token".into();
    payload["steps"] = json!([{"name": "script", "script": script}]);
    payload["variables"] = json!([{"key": "GIT_STRATEGY", "value": "none"}]);
    let seat = json!({"working_directory": folder, "gitlab_url": gitlab});
    json!({"payload": payload.to_string(), "seat": seat, "time_left": {"secs": 80, "nanos": 0}})
}

/// Changes the payload inside an assignment.
pub fn with_payload(mut assignment: Value, change: impl FnOnce(&mut Value)) -> Value {
    let mut payload = serde_json::from_str(assignment["payload"].as_str().unwrap()).unwrap();
    change(&mut payload);
    assignment["payload"] = payload.to_string().into();
    assignment
}

/// Gives the job a checkout from that address.
pub fn cloning(assignment: Value, url: &str) -> Value {
    with_payload(assignment, |payload| {
        payload["variables"] = json!([{"key": "GIT_CHECKOUT", "value": "false"}]);
        payload["git_info"] = json!({"repo_url": url, "refspecs": ["+refs/heads/*:refs/remotes/origin/*"]});
    })
}

impl Agent {
    pub fn start(folder: &Path, options: &[&str], metadata: &str) -> Self {
        let mut start = Command::new(AGENT);
        start.arg("start").args(options).arg("--dir").arg(folder.join("agent"));
        output_of(start.env("GCE_METADATA_HOST", metadata).env("HOME", folder));
        Self::attach(Command::new(AGENT).arg("attach").arg("--dir").arg(folder.join("agent")))
    }

    pub fn attach(command: &mut Command) -> Self {
        Self { bridge: command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), log: String::new() }
    }

    pub fn send(&mut self, message: Value) {
        self.send_text(&message.to_string());
    }

    pub fn send_text(&mut self, body: &str) {
        let frame = [&(body.len() as u32 + 1).to_be_bytes()[..], &[0], body.as_bytes()].concat();
        self.bridge.stdin.as_mut().unwrap().write_all(&frame).unwrap();
    }

    /// Starts the run with all grants given, and follows it.
    pub fn begin(&mut self, assignment: Value) {
        self.begin_as(&run_id(), assignment);
    }

    pub fn begin_as(&mut self, run: &Value, assignment: Value) {
        self.send(json!({"type": "start", "run": run, "assignment": assignment}));
        for grant in ["script", "uploads"] {
            self.send(json!({"type": "grant", "run": run, "grant": grant}));
        }
        self.send(json!({"type": "attach", "run": run, "offset": 0}));
    }

    /// The first message of a connection.
    pub fn hello(&mut self) -> Value {
        serde_json::from_slice(&self.frame().expect("the agent is there")[1..]).unwrap()
    }

    fn frame(&mut self) -> Option<Vec<u8>> {
        let (output, mut length) = (self.bridge.stdout.as_mut().unwrap(), [0; 4]);
        output.read_exact(&mut length).ok()?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        output.read_exact(&mut frame).unwrap();
        Some(frame)
    }

    /// The next message but for heartbeats and progress, of which too many fail the test. `None` once the agent has gone.
    pub fn next(&mut self) -> Option<Value> {
        self.next_unless(|_| false)
    }

    /// As [`Self::next`], but gives `null` as soon as the log is `enough`.
    pub fn next_unless(&mut self, enough: impl Fn(&str) -> bool) -> Option<Value> {
        let mut heartbeats = 0;
        loop {
            if enough(&self.log) {
                return Some(Value::Null);
            }
            let frame = self.frame()?;
            if frame[0] == 1 {
                self.log += std::str::from_utf8(&frame[9..]).unwrap();
                continue;
            }
            let message: Value = serde_json::from_slice(&frame[1..]).unwrap();
            if !matches!(message["type"].as_str(), Some("heartbeat" | "hello" | "progress")) {
                return Some(message);
            }
            heartbeats += 1;
            assert!(heartbeats < 45 * slowness(), "the agent has nothing more to say. Its log:\n{}", self.log);
        }
    }

    /// The `finished` of an agent of its own for this job.
    pub fn run(folder: &Path, options: &[&str], assignment: Value) -> (Value, String) {
        let mut agent = Self::start(folder, options, NO_METADATA);
        agent.begin(assignment);
        let finished = agent.until("finished");
        agent.send(json!({"type": "release"}));
        agent.until("ready");
        (finished, std::mem::take(&mut agent.log))
    }

    /// Skips only requests for grants, which may cross with the grants themselves.
    #[track_caller]
    pub fn until(&mut self, kind: &str) -> Value {
        loop {
            let message = self.next().expect("the agent is still there");
            if message["type"] == kind {
                return message;
            }
            assert_eq!(message["type"], "ask", "waiting for {kind}, but got {message}");
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.bridge.kill().ok();
        self.bridge.wait().ok();
    }
}
