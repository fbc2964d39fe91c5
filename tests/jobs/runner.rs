//! A manager with one runner, and what the tests ask of a job's record.

use std::{ops::Deref, path::Path, process::Command, thread};

use serde_json::{Value, json};

use crate::harness::{FakeJob, Manager, PROGRAM, Record, Status, World, docker, wait_until};

/// Dropping it checks that its jobs have left nothing in Docker but the volumes that are meant to be kept.
pub struct Runner {
    manager: Option<Manager>,
    world: World,
    id: String,
    in_docker: bool,
}

impl Runner {
    pub fn shell(keys: &str) -> Self {
        Self::unstarted(false).started(keys, "")
    }

    /// `docker_keys` follow the usual ones of `[runners.docker]`.
    pub fn docker(keys: &str, docker_keys: &str) -> Self {
        Self::unstarted(true).started(keys, docker_keys)
    }

    pub fn unstarted(in_docker: bool) -> Self {
        let world = if in_docker {
            docker::table();
            World::on(docker::bridge_address())
        } else {
            World::new()
        };
        Self { manager: None, world, id: format!("t{:08x}", fastrand::u32(..)), in_docker }
    }

    pub fn started(self, keys: &str, docker_keys: &str) -> Self {
        let table = if self.in_docker { docker::table() + docker_keys } else { String::new() };
        self.started_with(&format!("{keys}\n{table}"), |_| {})
    }

    /// `tables` is all of the runner's config but its head.
    pub fn started_with(mut self, tables: &str, change: impl FnOnce(&mut Command)) -> Self {
        let head = self.world.runner(if self.in_docker { "docker" } else { "shell" });
        self.world.write_config(&format!("concurrent = 3\n[spotrunner]\nmanager_id = {:?}\n{head}{tables}", self.id));
        let mut command = self.world.command(Path::new(PROGRAM));
        // A server that is away gets its three tries, and no more time.
        change(command.env("SPOTRUNNER_OUTAGE_SECONDS", "0"));
        self.manager = Some(self.world.spawn(&mut command));
        self
    }

    #[track_caller]
    pub fn passes(&self, job: FakeJob) -> Record {
        self.succeeded(self.enqueue(job))
    }

    /// What Docker holds under this runner's names: `container`, `network` or `volume`.
    pub fn owned(&self, kind: &str) -> Vec<String> {
        let filter = format!("name=spotrunner-{}-", self.id);
        let all = (kind == "container").then_some("--all");
        let arguments: Vec<_> = [kind, "ls", "--quiet", "--filter", &filter].into_iter().chain(all).collect();
        docker::docker(&arguments).lines().map(String::from).collect()
    }

    pub fn kept_volumes(&self) -> Vec<String> {
        let filter = format!("label=spotrunner.manager={}", self.id);
        docker::docker(&["volume", "ls", "--quiet", "--filter", &filter]).lines().map(String::from).collect()
    }

    /// The id of the job's one running container of this kind, or nothing.
    pub fn running(&self, kind: &str) -> String {
        let filters = [format!("name=spotrunner-{}-", self.id), format!("label=com.gitlab.gitlab-runner.type={kind}")];
        docker::docker(&["ps", "--quiet", "--filter", &filters[0], "--filter", &filters[1]])
    }

    /// Docker's description of that container.
    pub fn inspect(&self, kind: &str) -> Value {
        serde_json::from_str::<Value>(&docker::docker(&["inspect", &self.running(kind)])).unwrap()[0].take()
    }

    pub fn is_tidy(&self) {
        wait_until("the jobs' containers, networks and volumes to go", || {
            ["container", "network", "volume"].iter().all(|kind| self.owned(kind).is_empty())
        });
    }
}

impl Deref for Runner {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if self.in_docker && !thread::panicking() {
            self.is_tidy();
            self.kept_volumes().iter().for_each(|volume| drop(docker::docker(&["volume", "rm", volume])));
        }
    }
}

impl Checks for Record {
    fn shows(&self, wanted: &[&str]) -> &Self {
        let log = self.log();
        let mut lines = log.lines();
        for line in wanted {
            assert!(lines.any(|other| other == *line), "job {} lacks the line {line:?}, or has it too early", self.id);
        }
        self
    }

    fn says(&self, texts: &[&str]) -> &Self {
        let log = self.log();
        for text in texts {
            let is_said = log.lines().any(|line| !line.starts_with("$ ") && line.contains(text));
            assert!(is_said, "job {} does not say {text:?}", self.id);
        }
        self
    }

    fn lacks(&self, texts: &[&str]) -> &Self {
        for line in self.log().lines().filter(|line| !line.starts_with("$ ")) {
            assert!(!texts.iter().any(|text| line.contains(text)), "job {} says {line:?}", self.id);
        }
        self
    }

    fn failed_as(&self, reason: &str) -> &Self {
        assert_eq!((self.status, self.failure_reason.as_deref()), (Status::Failed, Some(reason)), "job {}", self.id);
        self
    }

    fn sections(&self) -> Vec<String> {
        let trace = String::from_utf8_lossy(&self.trace);
        let names = |edge: &str| -> Vec<String> {
            let marks = trace.split(edge).skip(1).filter_map(|rest| rest.lines().next()?.split_once("\r\x1b[0K"));
            let marks = marks.filter_map(|(mark, _)| mark.split_once(':'));
            marks.filter(|(time, _)| time.parse::<u64>().is_ok()).map(|(_, name)| name.into()).collect()
        };
        assert_eq!(names("section_start:").len(), names("section_end:").len());
        names("section_start:")
    }
}

pub trait Checks {
    /// Whole lines, in this order.
    #[track_caller]
    fn shows(&self, lines: &[&str]) -> &Self;
    /// Text within lines other than the shown commands.
    #[track_caller]
    fn says(&self, texts: &[&str]) -> &Self;
    #[track_caller]
    fn lacks(&self, texts: &[&str]) -> &Self;
    #[track_caller]
    fn failed_as(&self, reason: &str) -> &Self;
    fn sections(&self) -> Vec<String>;
}

/// A job that needs no checkout, on a GitLab that knows every reason for failure.
pub fn bare<Line: ToString>(script: impl IntoIterator<Item = Line>) -> FakeJob {
    let reasons = ["runner_configuration_error", "runner_external_dependency_failure", "image_pull_failure"];
    FakeJob::new(script).variable("GIT_STRATEGY", "none").with(json!({ "features": { "failure_reasons": reasons } }))
}

pub fn in_image(job: FakeJob, name: &str) -> FakeJob {
    job.with(json!({ "image": { "name": name } }))
}

/// Makes one test for each executor from a function of `in_docker`.
macro_rules! with_both_executors {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            fn shell() {
                super::$name(false);
            }

            #[test]
            fn docker() {
                super::$name(true);
            }
        }
    )+};
}
pub(crate) use with_both_executors;
