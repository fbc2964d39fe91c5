//! `spotrunner migrate`, under a real systemd.

use std::{env, os::unix::process::CommandExt, process::Child, time::Duration};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use super::{
    machine::{CONFIG, Machine, held_job, in_private_network},
    packages::{begin_on_builder, pool},
};
use crate::{
    harness::{FakeJob, Status, TOKEN, World, wait_until},
    host::{Image, with_hosts},
    scene::{LISTEN, ZONE, assert_has},
};

/// With the settings that `gitlab-runner install` writes.
const OLD_UNIT: &str = r#"[Service]
ExecStart=/usr/bin/gitlab-runner "run" "--working-directory" "/home/gitlab-runner" "--config" "/etc/gitlab-runner/config.toml" "--service" "gitlab-runner" "--user" "gitlab-runner"
Restart=always
RestartSec=0
EnvironmentFile=-/etc/sysconfig/gitlab-runner

[Install]
WantedBy=multi-user.target
"#;
const OLD_DROP_IN: &str = "/etc/systemd/system/gitlab-runner.service.d/env.conf";
/// Everything that a migration may touch, and that its way back must restore.
const SNAPSHOT: &str = "find /etc/gitlab-runner /etc/systemd/system /root /srv ! -name spotrunner.service.d \
     ! -name gitlab-runner.service.d -printf '%p %y %u:%g %m %l\\n' | sort; cat /etc/systemd/system/gitlab-runner.service";
const SHARED_PORT: &str = "listen_address = \"127.0.0.1:9252\"\n";
const HAS_THE_PORT: &str = "curl -sf --max-time 20 http://127.0.0.1:9252/metrics | grep -q spotrunner";
const OLD_IS_FINISHING: &str = "journalctl _SYSTEMD_INVOCATION_ID=$(systemctl show --value --property InvocationID gitlab-runner) \
     | grep -q 'Starting graceful shutdown'";

impl<'a> Machine<'a> {
    /// Nothing is started yet.
    fn with_old_runner(world: &'a World, config: &str) -> Self {
        let machine = Self::boot(world);
        machine.prepare_for_old_runner(config);
        machine.write("/usr/bin/gitlab-runner", include_str!("old_runner.sh"));
        machine.write("/etc/systemd/system/gitlab-runner.service", OLD_UNIT);
        machine.run("chmod 755 /usr/bin/gitlab-runner; chmod 644 /etc/systemd/system/gitlab-runner.service");
        machine
    }

    fn prepare_for_old_runner(&self, config: &str) {
        self.run("useradd --create-home --skel /dev/null gitlab-runner; mkdir -m 700 /etc/gitlab-runner");
        self.write(CONFIG, config);
    }

    fn start_old_and_install_ours(&self) {
        self.run("systemctl daemon-reload; systemctl enable --now gitlab-runner");
        assert_has(&self.run("dpkg --install /packages/*.deb"), &["spotrunner migrate"]);
        assert_eq!(self.states(), ["active", "inactive"]);
    }

    fn states(&self) -> [String; 2] {
        ["gitlab-runner", "spotrunner"].map(|unit| self.property(unit, "ActiveState"))
    }

    fn begin_migration(&self, flags: &str) -> Child {
        self.command(&format!("exec spotrunner migrate --apply {flags} >>/run/migration 2>&1"))
            .process_group(0)
            .spawn()
            .unwrap()
    }

    #[track_caller]
    fn finishes(&self, mut migration: Child) {
        wait_until("the migration to end", || migration.try_wait().unwrap().is_some());
        assert!(migration.wait().unwrap().success(), "{}", self.run("cat /run/migration"));
    }

    /// Interrupts a migration while the old runner has a job, then finishes it. Gives the log of a job run meanwhile.
    fn move_over_in_mid_job(&self, world: &World) -> String {
        let id = begin_on_old_runner(world, self);
        let migration = self.begin_migration("");
        self.waits_for(OLD_IS_FINISHING);
        assert_has(&self.refuses("spotrunner migrate --apply"), &["another `spotrunner migrate"]);
        let beside = world.succeeded(world.enqueue(FakeJob::new(["echo $CI_CONCURRENT_ID in $PWD"]))).log();
        interrupt(migration);
        assert_has(&self.refuses("spotrunner migrate --apply --timeout 1s"), &["still finishing its jobs"]);
        assert_eq!(self.states(), ["active", "active"]);
        self.refuses(HAS_THE_PORT);

        let migration = self.begin_migration("");
        self.run("touch /run/released");
        world.succeeded(id);
        self.finishes(migration);
        assert_eq!(self.states(), ["inactive", "active"]);
        assert_eq!(self.property("gitlab-runner", "LoadState"), "masked");
        self.waits_for(HAS_THE_PORT);
        self.run("rm /run/released");
        beside
    }

    /// The same for the way back, once `migration` has got as far as to leave spotrunner with the job `id`.
    fn move_back_in_mid_job(&self, world: &World, migration: Child, id: u64, release: impl FnOnce()) {
        wait_until("both to run", || self.states() == ["active", "active"]);
        interrupt(migration);
        self.run(
            "touch /run/old-released; systemctl is-enabled spotrunner gitlab-runner | grep -c '^enabled' | grep 2",
        );
        assert!(!world.succeeded(world.enqueue(FakeJob::new(["true"]))).log().contains("with spotrunner"));
        assert_eq!(world.gitlab.job(id).status, Status::Running);
        self.refuses(HAS_THE_PORT);

        let migration = self.begin_migration("--back");
        release();
        world.succeeded(id);
        self.finishes(migration);
        assert_eq!(self.states(), ["active", "inactive"]);
        assert_eq!(self.property("gitlab-runner", "NRestarts"), "0");
        self.run("touch /run/released; test ! -e /var/lib/spotrunner/handover");
        world.succeeded(world.enqueue(held_job()));
    }
}

fn begin_on_old_runner(world: &World, machine: &Machine<'_>) -> u64 {
    machine.run("rm -f /run/released");
    let id = world.enqueue(held_job());
    wait_until("the old runner to take the job", || world.gitlab.job(id).status == Status::Running);
    id
}

fn interrupt(mut migration: Child) {
    killpg(Pid::from_raw(migration.id() as i32), Signal::SIGKILL).unwrap();
    migration.wait().unwrap();
}

#[test]
fn a_pool_moves_over_and_back_in_mid_job_despite_interruptions() {
    with_hosts(Image::PLAIN, |world| {
        let cache = "[runners.cache]\nType = \"gcs\"\n[runners.cache.gcs]\nBucketName = \"caches\"\n";
        let config = format!(
            "{}{cache}CredentialsFile = \"/srv/keys/cache key.json\"",
            pool(world).replace(TOKEN, "$RUNNER_TOKEN").replace(LISTEN, SHARED_PORT)
        );
        let machine = Machine::with_old_runner(world, &config);
        let key = world.google.account.key_file();
        for (path, text) in [
            ("/srv/keys/cache key.json", key.as_str()),
            ("/root/keys/google.json", &key),
            ("/root/.docker/config.json", "{}"),
            ("/root/private", "not for the service"),
            ("/etc/gitlab-runner/.runner_system_id", "s_0123456789ab"),
            ("/etc/sysconfig/gitlab-runner", "GOOGLE_APPLICATION_CREDENTIALS=\"/root/keys/google.json\"\n"),
            (
                OLD_DROP_IN,
                &format!(
                    "[Service]\nEnvironment=RUNNER_TOKEN={TOKEN} 'ODD=\"a\" $b\\\\ 5%%\\nc'\nExecStop=/bin/touch /run/unregistered"
                ),
            ),
        ] {
            machine.write(path, text);
        }
        machine.run("chmod 700 /srv/keys");
        machine.start_old_and_install_ours();
        let before = machine.run(SNAPSHOT);

        let plan = machine.run("spotrunner migrate");
        assert_has(
            &plan,
            &["RUNNER_TOKEN", "read  /srv/keys/cache key.json", "QUIT", "ExecStop", "Nothing was changed"],
        );
        assert_eq!(machine.run(SNAPSHOT), before);
        machine.move_over_in_mid_job(world);
        assert!(
            !machine.run("cat /run/migration; systemctl show spotrunner; test ! -e /run/unregistered").contains(TOKEN)
                && !plan.contains(TOKEN)
        );

        let process = machine.property("spotrunner", "MainPID");
        assert_has(&machine.run(&format!("cat /proc/{process}/environ")), &["\0ODD=\"a\" $b\\ 5%\nc\0"]);
        assert_eq!(machine.run(". /etc/spotrunner/environment; printf %s \"$ODD\""), "\"a\" $b\\ 5%\nc");
        let as_the_service =
            format!("nsenter --target {process} --mount setpriv --reuid spotrunner --regid spotrunner --clear-groups");
        machine.run(&format!("{as_the_service} cat /root/.docker/config.json"));
        machine.refuses(&format!("{as_the_service} ls /root/private"));
        machine.refuses(&format!("{as_the_service} touch {CONFIG}"));
        world.succeeded(world.enqueue(FakeJob::new(["echo kept >cached"]).cache("key", &["cached"])));
        assert_eq!(world.google.storage.objects().len(), 1);
        assert_eq!(world.gitlab.runner(TOKEN).last_request["system_id"], "s_0123456789ab");

        let (id, release) = begin_on_builder(world);
        machine.move_back_in_mid_job(world, machine.begin_migration("--back"), id, release);
        assert!(world.google.compute.vms().is_empty());
        assert_eq!(machine.run(SNAPSHOT), before);
        assert_has(&machine.run("spotrunner migrate --back --apply"), &["nothing to undo"]);

        // The drain of the way back does not outlast a second move.
        machine.run("spotrunner migrate --apply");
        let requests = world.gitlab.runner(TOKEN).requests;
        wait_until("spotrunner to ask for jobs", || world.gitlab.runner(TOKEN).requests > requests);
    });
}

fn shell_runner(world: &World) -> String {
    format!("concurrent = 3\n{SHARED_PORT}{}", world.runner("shell"))
}

fn shell_runner_moves_over_and_back(world: &World, machine: &Machine<'_>) {
    machine.start_old_and_install_ours();
    let before = machine.run(SNAPSHOT);
    // gitlab-runner's job has the folder of slot 0.
    assert_has(&machine.move_over_in_mid_job(world), &["3 in /home/gitlab-runner/builds/firstRunn/3/"]);
    let place = world.succeeded(world.enqueue(FakeJob::new(["echo $(id -un) in $PWD", "cat /proc/self/cgroup"]))).log();
    assert_has(&place, &["gitlab-runner in /home/gitlab-runner/builds/firstRunn/0/", "spotrunner.service"]);

    let in_its_folder = world.begin(FakeJob::new(["echo started", "until [ -e /run/gone ]; do sleep 0.1; done"]));
    let migration = machine.begin_migration("--back");
    machine.waits_for("journalctl -u spotrunner | grep -q 'Leaving listen_address'");
    machine.run("spotrunner reload");
    let id = world.begin(held_job());
    assert_eq!(machine.states(), ["inactive", "active"]);
    machine.run("touch /run/gone");
    world.succeeded(in_its_folder);
    machine.move_back_in_mid_job(world, migration, id, || drop(machine.run("touch /run/released")));
    assert_eq!(machine.run(SNAPSHOT), before);
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_a_shell_runner_keeps_its_user_and_folder() {
    in_private_network(|world| {
        shell_runner_moves_over_and_back(world, &Machine::with_old_runner(world, &shell_runner(world)))
    });
}

#[test]
#[ignore = "needs a gitlab-runner binary, named in GITLAB_RUNNER"]
fn the_real_gitlab_runner_is_replaced_and_restored() {
    let peer = env::var("GITLAB_RUNNER").expect("GITLAB_RUNNER names a gitlab-runner binary");
    in_private_network(move |world| {
        let machine = Machine::boot_with(world, &[&format!("--bind-ro={peer}:/usr/bin/gitlab-runner")]);
        machine.prepare_for_old_runner(&shell_runner(world));
        machine.run("gitlab-runner install --user gitlab-runner --working-directory /home/gitlab-runner");
        shell_runner_moves_over_and_back(world, &machine);
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_the_way_back_hands_over_a_rotated_token_and_survives_an_upgrade_of_the_old_package() {
    in_private_network(|world| {
        // Three quarters of this token's life are over.
        let life = "token_obtained_at = 1700-01-01T00:00:00Z\ntoken_expires_at = 2100-01-01T00:00:00Z\nexecutor";
        let machine = Machine::with_old_runner(world, &pool(world).replacen("executor", life, 1));
        machine.start_old_and_install_ours();
        assert_has(&machine.run("spotrunner migrate --apply"), &["may rotate a token", "no new job starts"]);
        wait_until("the token to be rotated", || world.gitlab.tokens() != [TOKEN]);
        machine.waits_for(&format!("grep -q {} /var/lib/spotrunner/tokens.json", world.gitlab.tokens()[0]));
        machine.run(&format!("grep -q {TOKEN} {CONFIG}"));

        // What gitlab-runner's post-install script does.
        machine.run("chmod 700 /etc/gitlab-runner; rm /etc/systemd/system/gitlab-runner.service");
        machine.write("/etc/systemd/system/gitlab-runner.service", &format!("# newer\n{OLD_UNIT}"));
        machine.run("systemctl daemon-reload; systemctl start gitlab-runner");
        assert_eq!(machine.states(), ["inactive", "active"]);
        machine.refuses("systemctl restart spotrunner");
        machine.run("echo EDITED=1 >>/etc/spotrunner/environment; spotrunner migrate --apply; spotrunner status");
        machine.run("grep -q EDITED /etc/spotrunner/environment");

        // A service that cannot start does not bar the way back.
        machine.run("chmod 700 /etc/gitlab-runner; systemctl stop spotrunner");
        assert_has(&machine.run("spotrunner migrate --back --apply"), &["cannot be drained"]);
        machine.run("grep -q newer /etc/systemd/system/gitlab-runner.service; touch /run/released");
        world.succeeded(world.enqueue(held_job()));
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_a_half_done_move_is_undone_without_harm_to_the_job() {
    in_private_network(|world| {
        let machine = Machine::with_old_runner(world, &pool(world));
        machine.start_old_and_install_ours();
        let (before, id) = (machine.run(SNAPSHOT), begin_on_old_runner(world, &machine));
        machine.refuses("spotrunner migrate --apply --timeout 1s");
        machine.refuses("spotrunner migrate --back --apply --timeout 1s");
        machine.run("touch /run/released; spotrunner migrate --back --apply");
        world.succeeded(id);
        assert_eq!(machine.states(), ["active", "inactive"]);
        assert_eq!(machine.run(SNAPSHOT), before);
        assert_eq!(machine.property("gitlab-runner", "Restart"), "always");
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn slow_a_config_in_a_home_folder_an_own_user_and_a_low_port_are_carried_over() {
    in_private_network(|world| {
        let machine = Machine::with_old_runner(world, &pool(world));
        machine.start_old_and_install_ours();
        // A new token is used only once the held request has been answered.
        world.gitlab.configure(|options| options.long_poll = Duration::ZERO);
        for (old_user, folder, user) in
            [("root", "/root/ci 100%", "spotrunner"), ("gitlab-runner", "/home/gitlab-runner", "gitlab-runner")]
        {
            machine
                .run(&format!("install -d -m 700 '{folder}'; cp {CONFIG} '{folder}'; chown -R {old_user} '{folder}'"));
            let command = format!("/usr/bin/gitlab-runner run --config '{folder}/config.toml' --listen-address :80")
                .replace('%', "%%");
            machine.write(OLD_DROP_IN, &format!("[Service]\nUser={old_user}\nExecStart=\nExecStart={command}"));
            machine.run("systemctl daemon-reload; spotrunner migrate --apply; curl --fail http://127.0.0.1:80/healthz");
            assert_eq!(machine.property("spotrunner", "User"), user);

            let token = format!("glrt-t1_addedLaterFor{}", user.len());
            world.gitlab.add_runner(&token);
            machine.run(&format!("sed -i s/{TOKEN}/{token}/ '{folder}/config.toml'"));
            wait_until("the replaced config to be read", || world.gitlab.runner(&token).requests > 0);
            machine.run("spotrunner migrate --back --apply");
        }
    });
}

#[test]
#[ignore = "slow: boots a machine"]
fn the_plan_says_what_an_instance_group_still_has() {
    in_private_network(|world| {
        let config = world.autoscaler("docker-autoscaler", "");
        world.set_group(ZONE, serde_json::json!({ "targetSize": 2 }));
        let config = config.replace("name = 'ci'", "name = 'ci', credentials_file = '/root/keys/compute.json'");
        let machine = Machine::with_old_runner(world, &config);
        machine.write("/root/keys/compute.json", &world.google.account.key_file());
        machine.start_old_and_install_ours();
        let plan = machine.run("spotrunner migrate");
        assert_has(&plan, &["read  /root/keys/compute.json", "has 2 VMs.", "managed resize ci --project=builds"]);
        assert!(!plan.contains("docker-machine") && plan.contains("needs more permissions"), "{plan}");
        world.google.compute.change(|conditions| conditions.templates.clear());
        assert_has(&machine.refuses("spotrunner migrate --apply"), &["could make no VM"]);
    });
}

#[test]
fn what_would_do_harm_is_refused_before_gitlab_runner_is_touched() {
    in_private_network(|world| {
        let machine = Machine::with_old_runner(world, &pool(world));
        machine.start_old_and_install_ours();
        let process = machine.property("gitlab-runner", "MainPID");
        let refusal = |flags: &str| machine.refuses(&format!("spotrunner migrate --apply {flags}"));
        let with_authority =
            |path: &str| pool(world).replacen("executor", &format!("tls-ca-file = {path:?}\nexecutor"), 1);

        assert_has(&machine.refuses("runuser -u gitlab-runner spotrunner migrate"), &["use sudo"]);
        assert_has(&refusal("--service runner"), &["runner.service is missing", "--service"]);
        machine.run(
            "systemd-run --unit other sleep 1000; systemd-run --unit wrapped sh -c 'sleep 1000; gitlab-runner run'",
        );
        assert_has(&refusal("--service other"), &["is not `gitlab-runner run"]);
        assert_has(&refusal("--service wrapped"), &["does not catch QUIT"]);
        machine.write(CONFIG, &format!("{}{}", pool(world), world.runner_as("windows", "glrt-t1_other", "ssh")));
        assert_has(&refusal(""), &["windows", "--drop-skipped-runners"]);
        machine.run("spotrunner migrate --drop-skipped-runners");
        machine.write(CONFIG, &with_authority("ca.crt"));
        assert_has(&refusal(""), &["write ca.crt as /home/gitlab-runner/ca.crt"]);
        machine.run("install -m 640 -g adm /etc/ssl/certs/ca-certificates.crt /srv/ca.crt");
        machine.write(CONFIG, &with_authority("/srv/ca.crt"));
        assert_has(&refusal(""), &["/srv/ca.crt", "shut out its present group"]);
        machine.write(CONFIG, &pool(world));
        machine.write(
            "/etc/systemd/system/spotrunner.service.d/override.conf",
            "[Service]\nExecStart=\nExecStart=/usr/bin/spotrunner run -c /srv/trial.toml",
        );
        assert_has(&refusal(""), &["another drop-in sets ExecStart", "override.conf"]);

        assert_eq!(machine.property("gitlab-runner", "MainPID"), process);
        assert_eq!(machine.property("gitlab-runner", "Restart"), "always");
    });
}
