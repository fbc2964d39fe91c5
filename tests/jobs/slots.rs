//! Plays the manager of a shared builder: one connection for each run, and one for releases.

use std::{cell::Cell, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::wire::{Agent, assignment, with_payload};

pub struct Slots {
    attach: Box<dyn Fn() -> Command>,
    pub control: Agent,
    /// Of the jobs that follow.
    pub settings: Value,
    pub working_directory: PathBuf,
    jobs: Cell<u64>,
}

pub struct Run {
    pub id: Value,
    pub connection: Agent,
}

impl Slots {
    /// Prepares the agent that `attach` leads to. `setup` holds the number of slots.
    pub fn prepare(attach: impl Fn() -> Command + 'static, settings: Value, setup: Value) -> Self {
        let mut control = Agent::attach(&mut attach());
        control.send(json!({"type": "prepare", "preparation": {"docker": settings["docker"], "setup": setup}}));
        control.until("ready");
        Self { attach: Box::new(attach), control, settings, working_directory: "/manager".into(), jobs: Cell::new(0) }
    }

    pub fn connect(&self) -> Agent {
        Agent::attach(&mut (self.attach)())
    }

    /// A job of project 1, without a checkout. The keys of `more` replace the payload's, but add to its variables.
    pub fn job(&self, slot: u32, script: &[&str], more: Value) -> Value {
        self.jobs.set(self.jobs.get() + 1);
        let job = assignment(&self.working_directory, "http://gitlab.invalid", script, json!({}));
        let mut job = with_payload(job, |payload| {
            (payload["id"], payload["job_info"]) = (self.jobs.get().into(), json!({"project_id": 1}));
            for (key, value) in more.as_object().unwrap() {
                match payload[key].as_array_mut().filter(|_| key == "variables") {
                    Some(variables) => variables.extend(value.as_array().unwrap().clone()),
                    None => payload[key] = value.clone(),
                }
            }
        });
        job["seat"]["builder_slot"] = slot.into();
        job["seat"]["short_token"] = "token".into();
        // Tests share this machine's Docker.
        job["seat"]["manager_id"] =
            format!("t{:08x}", crc32fast::hash(self.working_directory.as_os_str().as_encoded_bytes())).into();
        (job["settings"], job["time_left"]["secs"]) = (self.settings.clone(), 3000.into());
        job
    }

    pub fn start(&self, job: Value) -> Run {
        let (id, mut connection) = (json!({"job": self.jobs.get(), "attempt": 0}), self.connect());
        connection.begin_as(&id, job);
        Run { id, connection }
    }

    pub fn begin(&self, slot: u32, script: &[&str]) -> Run {
        self.start(self.job(slot, script, json!({})))
    }

    /// Gives the reason why the builder is unfit.
    #[track_caller]
    pub fn release(&mut self, run: &Run) -> Option<String> {
        self.control.send(json!({"type": "release", "run": run.id}));
        let answer = self.control.until("released");
        assert_eq!(answer["run"], run.id);
        answer["unfit"].as_str().map(String::from)
    }

    /// Waits for the run's success, releases it, and gives its log.
    #[track_caller]
    pub fn passes(&mut self, mut run: Run) -> String {
        assert_eq!(run.outcome(), json!(spotrunner_job::Outcome::Success), "{}", run.connection.log);
        assert_eq!(self.release(&run), None);
        std::mem::take(&mut run.connection.log)
    }
}

impl Run {
    /// Waits for a line that begins so, and gives the rest of it.
    #[track_caller]
    pub fn prints(&mut self, start: &str) -> String {
        let rest = |log: &str| {
            log.split_inclusive('\n').find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned()))
        };
        loop {
            let message = self.connection.next_unless(|log| rest(log).is_some()).expect("the agent is still there");
            match rest(&self.connection.log) {
                Some(rest) => return rest,
                None => assert_eq!(message["type"], "ask", "no line begins {start:?}:\n{}", self.connection.log),
            }
        }
    }

    #[track_caller]
    pub fn outcome(&mut self) -> Value {
        self.connection.until("finished")["outcome"].take()
    }

    /// Waits for a failure whose log holds `text`, and gives the outcome.
    #[track_caller]
    pub fn fails_with(&mut self, text: &str) -> Value {
        let (outcome, log) = (self.outcome(), &self.connection.log);
        assert!(log.contains("Job failed") && log.contains(text), "{text:?} is not in:\n{log}");
        outcome
    }
}
