//! What the tests of pools share: their config, jobs that wait for the test, and looks at the manager.

use std::{
    fs,
    os::{fd::AsRawFd, unix::net::UnixStream},
};

use nix::unistd::Pid;
use spotrunner_sandbox::compute::{Power, Vm};

use crate::harness::{FakeJob, Manager, TOKEN, World, docker, wait_for, wait_until};

pub const ZONE: &str = "europe-north1-a";
pub const LISTEN: &str = "listen_address = \"127.0.0.1:0\"\n";

/// A `[runners.machine]` table for Spot VMs, with more `options` and `keys`.
pub fn machine(options: &[&str], keys: &str) -> String {
    let zone = format!("google-zone={ZONE}");
    let first = ["google-project=builds", &zone, "google-preemptible", "google-use-internal-ip"];
    let options = [&first, options].concat();
    format!(
        "[runners.machine]\nMachineDriver = \"google\"\nMachineName = \"vm-%s\"\nMachineOptions = {options:?}\n{keys}\n"
    )
}

impl World {
    /// A config with one pool and room for four jobs.
    pub fn pool(&self, options: &[&str], keys: &str) -> String {
        format!("concurrent = 4\n{LISTEN}{}{}", self.runner_as("test", TOKEN, "docker+machine"), machine(options, keys))
    }

    /// Starts a manager that reaches its VMs over SSH, with a pool that runs the test images.
    pub fn start_over_ssh(&self, options: &[&str], keys: &str) -> Manager {
        self.write_config(&self.pool(options, &format!("{keys}\n{}", docker::table_without_loading())));
        self.restart_over_ssh()
    }

    /// A job that counts its start, prints `started`, waits for [`Self::release`], and prints `released`.
    pub fn held_job(&self, name: &str) -> FakeJob {
        let (hold, starts) = (self.path(format!("hold-{name}")), self.path("starts"));
        fs::write(&hold, "").unwrap();
        let wait = format!("while [ -e {hold:?} ]; do sleep 0.1; done");
        FakeJob::new([&format!("echo $CI_JOB_ID >>{starts:?}"), "echo started", &wait, "echo released"])
    }

    /// A job that passes, of a project that is made for it.
    pub fn job_of(&self, project: &str) -> FakeJob {
        self.gitlab.repository(project).unwrap().commit(&[("name", project)]).unwrap();
        FakeJob { project: project.into(), ..FakeJob::new(["true"]) }
    }

    pub fn release(&self, name: &str) {
        fs::remove_file(self.path(format!("hold-{name}"))).unwrap();
    }

    pub fn starts_of(&self, id: u64) -> usize {
        fs::read_to_string(self.path("starts"))
            .unwrap_or_default()
            .lines()
            .filter(|line| line.parse() == Ok(id))
            .count()
    }

    /// Enqueues a held job and waits until its script runs.
    #[track_caller]
    pub fn begin(&self, job: FakeJob) -> u64 {
        let id = self.enqueue(job);
        self.prints(id, "started");
        id
    }

    #[track_caller]
    pub fn passes_a_job(&self) -> u64 {
        let job = self.succeeded(self.enqueue(FakeJob::new(["echo passed"])));
        assert_eq!(job.lines_equal_to("passed"), 1);
        job.id
    }

    /// The VM that the job's log named last.
    #[track_caller]
    pub fn vm_of(&self, id: u64) -> Vm {
        wait_for(&format!("job {id} to name its builder"), || {
            let log = self.gitlab.job(id).log();
            let named =
                self.google.compute.all_vms_ever().into_iter().filter_map(|vm| Some((log.rfind(&vm.name)?, vm)));
            named.max_by_key(|(position, _)| *position).map(|(_, vm)| vm)
        })
    }

    #[track_caller]
    pub fn has_vms(&self, count: usize) -> Vec<Vm> {
        let settled = |vms: &Vec<Vm>| vms.len() == count && vms.iter().all(|vm| vm.power == Power::Running);
        wait_for(&format!("{count} running VMs"), || Some(self.google.compute.vms()).filter(settled))
    }

    #[track_caller]
    pub fn loses(&self, vm: &Vm) {
        wait_until(&format!("{} to be deleted", vm.name), || {
            self.google.compute.vms().iter().all(|other| other.id != vm.id)
        });
    }

    /// The process that listens on a rehearsed VM's socket.
    pub fn agent_of(&self, vm: &Vm) -> Pid {
        let stream = UnixStream::connect(self.path(format!("vms/{}/agent/agent.sock", vm.name))).unwrap();
        let (mut peer, mut size) =
            (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: `peer` and `size` describe the structure that this option fills.
        let result = unsafe {
            libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
        };
        assert!(result == 0 && peer.pid > 1);
        Pid::from_raw(peer.pid)
    }
}

impl Manager {
    pub fn address(&self) -> String {
        let line = self.logs("Serving /metrics");
        let port: String = line.split_once("127.0.0.1:").unwrap().1.chars().take_while(char::is_ascii_digit).collect();
        format!("127.0.0.1:{port}")
    }

    /// The status and body of a GET on `listen_address`.
    pub fn get(&self, path: &str) -> (u16, String) {
        let answer = crate::admin::exchange(&self.address(), &format!("GET {path}"), &[], "");
        (answer.status, answer.body)
    }

    /// The sum of the samples of `spotrunner_NAME` whose labels hold `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let metrics = self.get("/metrics").1;
        let samples =
            metrics.lines().filter(|line| line.starts_with(&format!("spotrunner_{name}{{")) && line.contains(label));
        samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[track_caller]
    pub fn has_builders(&self, state: &str, count: u32) {
        wait_until(&format!("{count} {state} builders"), || {
            self.metric("builders", &format!("{state:?}")) == f64::from(count)
        });
    }

    #[track_caller]
    pub fn becomes_ready(&self, is_ready: bool) -> String {
        let status = if is_ready { 200 } else { 503 };
        wait_for(&format!("/readyz to answer {status}"), || {
            Some(self.get("/readyz"))
                .filter(|answer| answer.0 == status && answer.1 != "starting\n")
                .map(|answer| answer.1)
        })
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
