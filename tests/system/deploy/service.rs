//! systemd/spotrunner.service and its drop-ins, under a real systemd.

use std::{path::Path, time::Duration};

use super::{
    machine::{CONFIG, Machine, held_job, in_private_network},
    packages::pool,
};
use crate::{
    harness::{FakeJob, PROGRAM, TOKEN, docker, wait_until},
    scene::assert_has,
};

const DROP_INS: &str = "/etc/systemd/system/spotrunner.service.d";

impl Machine<'_> {
    fn add_drop_in(&self, name: &str) {
        self.run(&format!("install -D -m 644 -t {DROP_INS} /usr/share/spotrunner/{name}; systemctl daemon-reload"));
    }
}

#[test]
fn the_packaged_service_is_confined_reloads_and_is_restarted_when_it_hangs() {
    in_private_network(|world| {
        let machine = Machine::with_package(world);
        assert_eq!(
            ["ActiveState", "UnitFileState"].map(|name| machine.property("spotrunner", name)),
            ["inactive", "disabled"]
        );
        assert_eq!(machine.run("systemd-analyze verify --man=no spotrunner.service"), "");
        let security = machine.run("systemd-analyze security spotrunner.service | tail -n 1");
        assert!(security.split(' ').find_map(|word| word.parse::<f32>().ok()).unwrap() <= 2.0, "{security}");

        // A new token is used only once the held request has been answered.
        world.gitlab.configure(|options| options.long_poll = Duration::ZERO);
        machine.write(CONFIG, &pool(world));
        machine.write(&format!("{DROP_INS}/impatient.conf"), "[Service]\nWatchdogSec=8\nRestartSec=0\n");
        // With Type=notify the first command returns only once the second can work.
        machine.run("systemctl daemon-reload; systemctl enable --now spotrunner; spotrunner status");
        let process = machine.property("spotrunner", "MainPID");
        assert_eq!(machine.run(&format!("ps -o user:20= -p {process}")), "spotrunner");
        assert_has(&machine.run(&format!("cat /proc/{process}/status")), &["NoNewPrivs:\t1", "Seccomp:\t2"]);
        machine.waits_for("systemctl show --property StatusText spotrunner | grep -q '0 running'");

        let second = "glrt-t1_secondRunnerOfTheTest";
        world.gitlab.add_runner(second);
        machine.write(CONFIG, "concurrent = \"many\"");
        machine.refuses("systemctl reload spotrunner");
        machine.write(CONFIG, &pool(world).replace(TOKEN, second));
        machine.run("systemctl reload spotrunner");
        wait_until("the new token to be used", || world.gitlab.runner(second).requests > 0);

        let fed = machine.property("spotrunner", "WatchdogTimestampMonotonic");
        wait_until("the watchdog to be fed", || machine.property("spotrunner", "WatchdogTimestampMonotonic") != fed);
        assert_eq!(machine.property("spotrunner", "MainPID"), process);
        machine.run(&format!("kill -STOP {process}"));
        machine.waits_for("systemctl show --property NRestarts spotrunner | grep -qx NRestarts=1; spotrunner status");
        assert_has(&machine.run("journalctl --unit spotrunner"), &["Watchdog timeout"]);
        assert_eq!(machine.run("find /var/lib/spotrunner ! -user spotrunner; stat -c %a /var/lib/spotrunner"), "700");
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_a_shell_job_is_unconfined_and_outlives_a_restart_and_a_crash() {
    in_private_network(|world| {
        let machine = Machine::with_package(world);
        machine.run("useradd --create-home gitlab-runner");
        machine.add_drop_in("local-shell.conf");
        machine.write(CONFIG, &world.runner("shell"));
        machine.run("systemctl start spotrunner");
        let id = world.begin(held_job());
        machine.run("systemctl restart spotrunner; systemctl kill --kill-who=main --signal=KILL spotrunner");
        machine.waits_for("systemctl show --property NRestarts spotrunner | grep -qx NRestarts=1; touch /run/released");
        assert_eq!(world.succeeded(id).lines_equal_to("started"), 1);

        let confinement = "grep -e CapBnd -e NoNewPrivs -e Seccomp /proc/self/status; umask; wc -l </proc/self/mounts";
        let script = format!(
            "({confinement}) >/tmp/job; id -un; ! cat {CONFIG} && ! spotrunner status --state-dir /var/lib/spotrunner"
        );
        assert_eq!(world.succeeded(world.enqueue(FakeJob::new([script]))).lines_equal_to("gitlab-runner"), 1);
        let of_a_plain_service = machine.run(&format!("systemd-run --quiet --pipe sh -c '{confinement}'"));
        assert_eq!(machine.run("cat /tmp/job"), of_a_plain_service);
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_a_docker_job_outlives_a_restart() {
    let images = docker::table();
    in_private_network(move |world| {
        // The engine is the one outside, so the agent that it mounts must have the same path on both sides.
        let programs = world.path("programs");
        std::fs::create_dir(&programs).unwrap();
        for name in ["spotrunner", "spotrunner-agent"] {
            std::fs::copy(Path::new(PROGRAM).with_file_name(name), programs.join(name)).unwrap();
        }
        let machine = Machine::boot_with(
            world,
            &["--bind=/var/run/docker.sock:/run/docker.sock", &format!("--bind={}", programs.display())],
        );
        machine
            .run("groupadd --non-unique --gid $(stat -c %g /run/docker.sock) docker; dpkg --install /packages/*.deb");
        machine.write(
            &format!("{DROP_INS}/path.conf"),
            &format!("[Service]\nExecStart=\nExecStart={}/spotrunner run\n", programs.display()),
        );
        machine.add_drop_in("local-docker.conf");
        machine.write(
            CONFIG,
            &format!(
                "{}{images}volumes = [\"{}:/gate\"]\ndisable_cache = true",
                world.runner("docker"),
                programs.display()
            ),
        );
        machine.run("systemctl start spotrunner");

        let job = FakeJob::new(["echo started", "until [ -e /gate/open ]; do sleep 0.1; done"]);
        let id = world.begin(job.variable("GIT_STRATEGY", "none"));
        machine.run(&format!("systemctl restart spotrunner; touch {}/open", programs.display()));
        assert_eq!(world.succeeded(id).lines_equal_to("started"), 1);
        // The agent removes the job's containers before it exits.
        machine.waits_for("! pgrep --full 'spotrunner-agent serv[e]'");
    });
}
