//! A job whose Docker hangs, dies or drops its connections, and one whose agent is killed.

use std::{
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{io::copy_bidirectional, net::UnixListener, runtime::Runtime, sync::watch};

use crate::{
    harness::{
        docker::{self, TOOLS},
        wait_until,
    },
    wire::{Agent, NO_METADATA, assignment, cloning, run_id},
};

const SCRIPT: &str = "touch /meeting/started; until [ -e /meeting/go ]; do sleep 0.05; done";

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Open,
    /// What has begun goes on, and new requests wait.
    Slow,
    Hung,
    Cut,
}

/// An agent that reaches this machine's Docker through a relay, which the test can stall or cut.
struct Scene {
    agent: Agent,
    way: watch::Sender<Way>,
    name: String,
    _relay: Runtime,
    folder: TempDir,
}

async fn relay(socket: PathBuf, way: watch::Receiver<Way>) {
    let listener = UnixListener::bind(socket).unwrap();
    while let Ok((mut client, _)) = listener.accept().await {
        let mut way = way.clone();
        tokio::spawn(async move {
            way.wait_for(|way| *way != Way::Slow).await.ok();
            let mut engine = tokio::net::UnixStream::connect("/var/run/docker.sock").await.unwrap();
            let mut copy = std::pin::pin!(copy_bidirectional(&mut client, &mut engine));
            loop {
                let now = *way.borrow_and_update();
                tokio::select! {
                    biased;
                    () = async {}, if now == Way::Cut => return,
                    Ok(()) = way.changed() => {}
                    _ = &mut copy, if now != Way::Hung => return,
                    else => return,
                }
            }
        });
    }
}

impl Scene {
    /// Returns once the job has made the file `started`.
    fn new(patience: u32, script: &[&str], change: impl FnOnce(Value) -> Value) -> Self {
        docker::table();
        let (folder, way, runtime) =
            (tempfile::tempdir().unwrap(), watch::Sender::new(Way::Open), Runtime::new().unwrap());
        let socket = folder.path().join("docker.sock");
        runtime.spawn(relay(socket.clone(), way.subscribe()));
        wait_until("the relay to listen", || socket.exists());
        let (id, mut job) = (format!("t{:08x}", fastrand::u32(..)), assignment(folder.path(), "", script, json!({})));
        job["seat"]["manager_id"] = id.clone().into();
        job["settings"] = json!({"docker": {
            "host": format!("unix://{}", socket.display()),
            "image": TOOLS,
            "helper_image": TOOLS,
            "pull_policy": ["never"],
            "disable_cache": true,
            "volumes": [format!("{}:/meeting", folder.path().display())],
        }});
        let mut agent = Agent::start(folder.path(), &[&format!("--sick-after-seconds={patience}")], NO_METADATA);
        agent.begin(change(job));
        wait_until("the job to start", || folder.path().join("started").exists());
        Self { agent, way, name: format!("name=spotrunner-{id}-"), _relay: runtime, folder }
    }

    fn go(&self) {
        std::fs::write(self.folder.path().join("go"), "").unwrap();
    }

    fn containers(&self, kind: &str) -> String {
        let kind = format!("label=com.gitlab.gitlab-runner.{kind}");
        docker::docker(&["ps", "--all", "--quiet", "--filter", &self.name, "--filter", &kind])
    }

    /// The job's `finished`. Then Docker is back, and the job's containers must go.
    fn finished(&mut self) -> Value {
        let finished = self.agent.until("finished");
        self.way.send_replace(Way::Open);
        self.is_tidy();
        finished
    }

    fn is_tidy(&self) {
        wait_until("the job's containers and volumes to go", || {
            self.containers("managed").is_empty()
                && docker::docker(&["volume", "ls", "--quiet", "--filter", &self.name]).is_empty()
        });
    }

    #[track_caller]
    fn fails_saying(&mut self, text: &str) {
        let (finished, log) = (self.finished(), &self.agent.log);
        assert_eq!(
            (&finished["outcome"]["failed"]["reason"], finished.get("setback")),
            (&json!("system"), None),
            "{log}"
        );
        assert!(log.contains(&format!("Job failed (system failure): {text}")), "{log}");
    }
}

fn movable(mut job: Value) -> Value {
    job["may_move"] = true.into();
    job
}

fn listener_on(socket: &Path) -> Pid {
    let stream = UnixStream::connect(socket).unwrap();
    let (mut peer, mut size) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `peer` and `size` describe the structure that this option fills.
    let result = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
    };
    assert!(result == 0 && peer.pid > 1);
    Pid::from_raw(peer.pid)
}

#[test]
fn a_hung_docker_ends_a_started_job_as_a_system_failure() {
    let mut scene = Scene::new(6, &[SCRIPT], movable);
    scene.way.send_replace(Way::Hung);
    scene.fails_saying("Docker has not answered for 6 s");
}

#[test]
fn a_canceled_job_has_less_patience_with_a_hung_docker() {
    let mut scene = Scene::new(12, &[SCRIPT], movable);
    scene.way.send_replace(Way::Hung);
    scene.agent.send(json!({"type": "cancel", "run": run_id(), "how": "graceful"}));
    scene.fails_saying("Docker has not answered for 3 s");
}

#[test]
fn a_docker_that_still_carries_the_jobs_output_is_only_slow() {
    let script =
        "touch /meeting/started; until [ -e /meeting/go ]; do echo tick | tee -a /meeting/ticks; sleep 0.1; done";
    let mut scene = Scene::new(5, &[script], movable);
    scene.way.send_replace(Way::Slow);
    let ticks = || std::fs::read_to_string(scene.folder.path().join("ticks")).unwrap_or_default().lines().count();
    let enough = ticks() + 70;
    wait_until("more ticks than the agent has patience", || ticks() > enough);
    scene.way.send_replace(Way::Open);
    scene.go();
    assert_eq!(scene.finished()["outcome"], "success", "{}", scene.agent.log);
}

#[test]
fn a_dead_docker_ends_a_started_job_as_a_system_failure() {
    let mut scene = Scene::new(8, &[SCRIPT], movable);
    scene.way.send_replace(Way::Cut);
    scene.fails_saying("Docker has stopped");
}

#[test]
fn a_docker_that_hangs_during_the_checkout_is_a_setback() {
    let mut scene = Scene::new(6, &["true"], |mut job| {
        job["settings"]["pre_get_sources_script"] = SCRIPT.into();
        movable(cloning(job, "http://127.0.0.1:9/a/b.git"))
    });
    scene.way.send_replace(Way::Hung);
    assert_eq!(scene.finished()["setback"], "getting the sources failed: Docker has not answered for 6 s");
}

#[test]
fn a_job_outlasts_a_docker_that_drops_its_connections_and_keeps_its_containers() {
    let script = ["touch /meeting/started; until [ -e /meeting/go ]; do echo tick; sleep 0.05; done", "exit 0"];
    let mut scene = Scene::new(120, &script, movable);
    let helper = scene.containers("type=predefined");
    scene.way.send_replace(Way::Cut);
    wait_until("the helper to lose its input", || {
        docker::docker(&["inspect", "-f", "{{.State.Running}}", &helper]) == "false"
    });
    scene.way.send_replace(Way::Open);
    scene.go();
    assert_eq!(scene.finished()["outcome"], "success", "{}", scene.agent.log);
    assert!(scene.agent.log.contains("Going on in a new helper container"), "{}", scene.agent.log);
}

#[test]
fn a_script_that_dies_with_all_containers_has_not_failed_by_itself() {
    let mut scene = Scene::new(120, &[SCRIPT], movable);
    for kind in ["type=predefined", "type=build"] {
        docker::docker(&["kill", &scene.containers(kind)]);
    }
    scene.fails_saying("Docker was restarted");
}

#[test]
fn an_agent_that_is_killed_takes_its_containers_along() {
    let scene = Scene::new(120, &[SCRIPT], movable);
    assert!(!scene.containers("type=build").is_empty());
    kill(listener_on(&scene.folder.path().join("agent/agent.sock")), Signal::SIGKILL).unwrap();
    scene.is_tidy();
}
