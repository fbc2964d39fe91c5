//! `register`, `verify`, `unregister`, `list` and `reset-token`.

use std::{
    fs::{self, Permissions},
    io::Write,
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::{sys::signal, unistd::Pid};
use serde_json::{Value, json};

use crate::{
    harness::{Endpoint, GitLab, GitLabFault, PROGRAM, TOKEN, World, wait_until},
    scene::assert_has,
};

const SHELL: [&str; 4] = ["-n", "--executor", "shell", "--url"];

impl World {
    /// The command on this world's config and state.
    pub fn subcommand(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(PROGRAM);
        command.arg(name).args(arguments).env_clear().envs(self.google.environment());
        command.env("CONFIG_FILE", self.path("config.toml")).env("STATE_DIRECTORY", self.path("state"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[track_caller]
    pub fn does(&self, name: &str, arguments: &[&str]) -> String {
        ends_with(0, self.subcommand(name, arguments).spawn().unwrap())
    }

    #[track_caller]
    pub fn refuses(&self, name: &str, arguments: &[&str]) -> String {
        let report = ends_with(1, self.subcommand(name, arguments).spawn().unwrap());
        assert!(!report.contains(TOKEN) && !report.contains(GitLab::REGISTRATION_TOKEN), "{report}");
        report
    }

    pub fn config(&self) -> String {
        fs::read_to_string(self.path("config.toml")).unwrap()
    }

    fn runners(&self) -> Vec<Value> {
        let file: toml::Table = self.config().trim_start_matches('\u{feff}').parse().unwrap();
        json!(file)["runners"].as_array().cloned().unwrap_or_default()
    }

    fn shell_registration(&self, more: &[&str]) -> Command {
        self.subcommand("register", &[&SHELL[..], &[self.gitlab.url().as_str()], more].concat())
    }

    /// Registers a runner with an off-peak schedule and a bucket, and gives the report.
    fn registers_a_pool(&self) -> String {
        let flags = "--non-interactive|--description=night and day|--executor=docker+machine|--tag-list=linux,large|\
            --locked=false|--maximum-timeout|3600|--docker-image=alpine:3|--docker-privileged|--docker-pull-policy=never|\
            --docker-volumes=/certs|--docker-sysctls=net.ipv4.ip_forward:1|--feature-flags=FF_TIMESTAMPS:false|\
            --machine-idle-nodes=3|--machine-idle-time=900|--machine-machine-driver=google|--machine-machine-name=ci-%s|\
            --machine-machine-options=google-zone=us-east1-b|--machine-machine-options=google-scopes=a,b|\
            --machine-off-peak-periods=* * 0-6,19-23 * * * *|--machine-off-peak-periods=* * * * * sun *|\
            --machine-off-peak-timezone=America/New_York|--machine-off-peak-idle-count=0|\
            --machine-off-peak-idle-time=30|--cache-type=gcs|--cache-shared|--cache-gcs-bucket-name=caches";
        let mut command = self.subcommand("register", &flags.split('|').collect::<Vec<_>>());
        command.env("CI_SERVER_URL", self.gitlab.url()).env("REGISTRATION_TOKEN", GitLab::REGISTRATION_TOKEN);
        command.env("MACHINE_OPTIONS", "google-project=builds").env("RUNNER_LIMIT", "5").env("DOCKER_IMAGE", "loses");
        ends_with(0, command.spawn().unwrap())
    }
}

/// All that it printed.
#[track_caller]
fn ends_with(code: i32, child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(code), "{report}");
    report
}

#[test]
fn flags_and_variables_make_a_pool_with_a_registration_token() {
    let world = World::new();
    let report = world.registers_a_pool();
    let token = world.gitlab.tokens().pop().unwrap();
    assert_has(&report, &["Runner registered successfully", "limit is 5, but `concurrent = 1`"]);
    assert!(!report.contains(&token));
    let sent = world.gitlab.runner(&token).registration;
    let fields = ["description", "tag_list", "locked", "run_untagged", "maximum_timeout"].map(|key| &sent[key]);
    assert_eq!(json!(fields), json!(["night and day", "linux,large", false, false, 3600]));

    let runner = &world.runners()[0];
    assert_eq!((&runner["token"], &runner["id"], &runner["limit"]), (&json!(token), &json!(2), &json!(5)));
    let docker = json!({
        "image": "alpine:3", "privileged": true, "pull_policy": ["never"], "volumes": ["/certs", "/cache"],
        "sysctls": { "net.ipv4.ip_forward": "1" },
    });
    assert_eq!((&runner["docker"], &runner["feature_flags"]), (&docker, &json!({ "FF_TIMESTAMPS": false })));
    assert_eq!(runner["cache"], json!({ "Type": "gcs", "Shared": true, "gcs": { "BucketName": "caches" } }));
    let options = json!(["google-project=builds", "google-zone=us-east1-b", "google-scopes=a,b"]);
    assert_eq!(runner["machine"]["MachineOptions"], options);
    for (at, idle) in [("2027-01-13T12:00:00-05:00", [3, 900]), ("2027-01-13T19:00:00-05:00", [0, 30])] {
        let report: Value = serde_json::from_str(&world.does("check", &["--json", "--at", at])).unwrap();
        assert_eq!(["idle_count", "idle_time_seconds"].map(|key| report["runners"][0][key].clone()), idle);
    }
    assert_eq!(fs::metadata(world.path("config.toml")).unwrap().mode() & 0o777, 0o600);
}

#[test]
#[ignore = "needs a gitlab-runner binary, named in GITLAB_RUNNER"]
fn gitlab_runner_loads_what_register_wrote() {
    let peer = std::env::var("GITLAB_RUNNER").expect("GITLAB_RUNNER names a gitlab-runner binary");
    let world = World::new();
    world.registers_a_pool();
    world.does("reset-token", &["--all-runners"]);
    let says = |command: &str| {
        let mut peer = Command::new(&peer);
        peer.args([command, "--config"]).arg(world.path("config.toml")).env_clear().env("HOME", world.path("home"));
        ends_with(
            0,
            peer.envs(world.google.environment()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
        )
    };
    assert_has(&says("list"), &["night and day", "docker+machine", &world.gitlab.tokens()[1]]);
    assert_has(&says("verify"), &["is alive"]);
}

#[test]
fn a_created_token_is_verified_as_the_manager_that_will_run() {
    let world = World::new();
    fs::write(world.path("config.toml"), "").unwrap();
    let with = |more: &[&str]| world.shell_registration(more).spawn().unwrap();
    assert_has(&ends_with(1, with(&["--token", TOKEN, "--tag-list", "a"])), &["leave out --tag-list"]);
    assert_eq!(world.gitlab.calls(Endpoint::Runners), 0);
    assert_has(&ends_with(0, with(&["-r", TOKEN, "--paused"])), &["Ignoring --paused", "is valid"]);
    assert!(world.gitlab.runner(TOKEN).cancels_gracefully);

    let _manager = world.restart();
    world.passes_a_job();
    let id = fs::read_to_string(world.path(".runner_system_id")).unwrap();
    assert_eq!(Vec::from_iter(world.gitlab.runner(TOKEN).managers), [id]);
}

#[test]
fn an_existing_system_id_is_the_one_that_gitlab_sees() {
    let world = World::new();
    fs::write(world.path(".runner_system_id"), "r_LeftByTheOld\n").unwrap();
    ends_with(0, world.shell_registration(&["--token", TOKEN]).spawn().unwrap());
    let _manager = world.restart();
    world.passes_a_job();
    assert_eq!(Vec::from_iter(world.gitlab.runner(TOKEN).managers), ["r_LeftByTheOld"]);
}

#[test]
fn the_questions_come_in_gitlab_runners_order() {
    let world = World::new();
    let answer = |answers: String| {
        let mut child = world.subcommand("register", &[]).spawn().unwrap();
        child.stdin.take().unwrap().write_all(answers.as_bytes()).unwrap();
        child
    };
    let start = format!("{}\n{}\nasked\ntag\n\n", world.gitlab.url(), GitLab::REGISTRATION_TOKEN);
    assert_has(&ends_with(1, answer(start.clone())), &["add --non-interactive"]);
    assert_eq!(world.gitlab.tokens(), [TOKEN]);
    let report = ends_with(0, answer(start + "kubernetes\ndocker+machine\n\nalpine\r\nbuilds\neurope-north1-a\n"));
    assert_has(&report, &["\"kubernetes\" is not one of"]);
    assert_has(
        &world.does("check", &[]),
        &["Runner \"asked\"", "Spot e2-standard-2 in europe-north1-a", "image: alpine"],
    );
}

#[test]
fn a_template_fills_in_what_the_flags_leave_out() {
    let world = World::new();
    let template = world.path("template.toml");
    let text = "concurrent = 9\n[[runners]]\ntoken = \"ignored\"\nexecutor = \"docker\"\n# Why so few.\nlimit = 1\n\
                [runners.Docker]\nIMAGE = \"loses\" # Or the flag's.\nvolumes = [\"/data:/cache\"]\n\
                [[runners.Docker.services]]\nname = \"redis\"\n";
    let url = world.gitlab.url();
    let flags = ["-n", "-u", &url, "-t", TOKEN, "--docker-image=wins", "--template-config", template.to_str().unwrap()];
    fs::write(&template, format!("{text}[[runners]]\n")).unwrap();
    assert_has(&world.refuses("register", &flags), &["exactly one"]);
    fs::write(&template, text).unwrap();
    assert_has(&world.does("register", &flags), &["`concurrent` is not copied"]);
    let docker = json!({ "IMAGE": "wins", "volumes": ["/data:/cache"], "services": [{ "name": "redis" }] });
    assert_eq!((&world.runners()[0]["Docker"], &world.runners()[0]["token"]), (&docker, &json!(TOKEN)));
    assert_has(&world.config(), &["# Why so few.\nlimit = 1\n", "# Or the flag's."]);
}

#[test]
fn a_failed_registration_leaves_the_file_and_gitlab_as_they_were() {
    let world = World::new();
    world.write_config(&world.runner("shell"));
    let before = world.config();
    let fails = |more: &[&str], reason: &str| {
        let mut command = world.shell_registration(&[&["-r", GitLab::REGISTRATION_TOKEN], more].concat());
        assert_has(&ends_with(1, command.spawn().unwrap()), &[reason]);
        assert_eq!((world.config(), world.gitlab.tokens()), (before.clone(), vec![TOKEN.into()]));
    };
    fails(&["-r", "wrong"], "forbidden");
    fails(&["-t", "glrt-unknown"], "rejected the runner token");
    fails(&["--executor=kubernetes"], "is not one of");
    fails(&["--executor=docker"], "--docker-image is needed");
    fails(&["--limit=many"], "--limit: write a whole number");
    fails(&["--executor=docker+machine", "--docker-image=a", "--machine-machine-driver=google"], "google-project");
    fails(&["--maximum-timeout=5"], "maximum_timeout needs to be at least 10 minutes");
    fails(&["--config=/proc/nowhere/config.toml"], "nothing was registered");
    world.gitlab.fail(Endpoint::Runners, GitLabFault::Status(500), 1);
    fails(&[], "500");
    world.gitlab.configure(|options| options.allows_registration = false);
    fails(&[], "turned registration tokens off");
}

#[test]
fn a_registration_that_cannot_be_written_is_taken_back_and_an_interrupt_loses_none() {
    let world = World::new();
    let begin = || {
        world.write_config(&world.runner("shell"));
        world.gitlab.fail(Endpoint::Runners, GitLabFault::HoldAnswer, 1);
        let child = world.shell_registration(&["-r", GitLab::REGISTRATION_TOKEN]).spawn().unwrap();
        wait_until("GitLab to make the runner", || world.gitlab.tokens().len() == 2);
        child
    };
    let child = begin();
    world.write_config("half written = ");
    world.gitlab.heal();
    assert_has(&ends_with(1, child), &["not valid TOML", "taken back"]);
    assert_eq!(world.gitlab.tokens(), [TOKEN]);

    let child = begin();
    signal::kill(Pid::from_raw(child.id() as i32), signal::SIGINT).unwrap();
    world.gitlab.heal();
    ends_with(0, child);
    assert_has(&world.config(), &[&world.gitlab.tokens()[1]]);
}

#[test]
fn writers_at_once_keep_each_others_runners_and_all_that_the_file_had() {
    let world = World::new();
    let original =
        format!("\u{feff}# Ours.\nfuture_key = 1\n\n{}# The end.\n", world.runner("shell")).replace('\n', "\r\n");
    let target = world.path("work/real.toml");
    fs::write(&target, &original).unwrap();
    chown(&target, Some(1234), Some(4321)).unwrap();
    fs::set_permissions(&target, Permissions::from_mode(0o640)).unwrap();
    symlink("work/real.toml", world.path("config.toml")).unwrap();

    let register = |_| world.shell_registration(&["-r", GitLab::REGISTRATION_TOKEN]).spawn().unwrap();
    (0..6).map(register).collect::<Vec<_>>().into_iter().for_each(|child| drop(ends_with(0, child)));
    let text = world.config();
    assert!(text.starts_with(&original) && !text.replace("\r\n", "").contains('\n'), "{text:?}");
    assert_eq!(world.gitlab.tokens().iter().filter(|token| text.contains(*token)).count(), 7);
    let file = fs::metadata(&target).unwrap();
    assert_eq!((file.uid(), file.gid(), file.mode() & 0o777), (1234, 4321, 0o640));
    assert!(world.path("config.toml").is_symlink());
    assert_eq!(fs::read_dir(world.path("work")).unwrap().count(), 1);
}

#[test]
fn verify_fails_only_on_a_rejection_and_list_keeps_tokens_to_itself() {
    let world = World::new();
    world.gitlab.add_runner("an-older-kind-of-token");
    let (old, gone) =
        (world.runner_as("old", "an-older-kind-of-token", "ssh"), world.runner_as("gone", "glrt-x", "shell"));
    world.write_config(&format!("concurrent = 0\n{}{gone}{old}", world.runner("shell")));
    let listing = world.does("list", &[]);
    assert_has(&listing, &["Executor=ssh", "Token=firstRunn...", "gone"]);
    assert!(!listing.contains(TOKEN));
    assert_has(&world.does("list", &["--show-tokens"]), &[TOKEN]);

    assert_has(&world.refuses("verify", &[]), &["is valid", "is not valid", "is alive"]);
    assert!(!world.does("verify", &["--name", "old"]).contains("is valid"));
    assert_has(&world.refuses("verify", &["--name", "absent"]), &["no runner matches"]);
    world.gitlab.go_down(GitLabFault::HangUp);
    assert_has(&world.does("verify", &["--delete"]), &["Verifying runner... failed"]);
    assert_eq!(world.runners().len(), 3);
    world.gitlab.heal();
    world.gitlab.fail(Endpoint::Runners, GitLabFault::Status(429), 1);
    assert!(!world.does("verify", &["--delete"]).contains("failed"));
    assert_eq!(world.config(), format!("check_interval = 1\nconcurrent = 0\n{}{old}", world.runner("shell")));
}

#[test]
fn unregister_deletes_a_registered_runner_and_only_the_manager_of_a_created_one() {
    let world = World::new();
    ["first-registered", "second-registered", "in-no-file"].iter().for_each(|token| world.gitlab.add_runner(token));
    let twins = ["first-registered", "second-registered"].map(|token| world.runner_as("twin", token, "shell")).concat();
    let sharer = world.runner_as("sharer", "second-registered", "shell");
    world.write_config(&format!("{}{twins}{sharer}{}", world.runner("shell"), world.runner_as("gone", "x", "shell")));
    world.does("verify", &["-t", TOKEN]);
    assert_eq!(world.gitlab.runner(TOKEN).managers.len(), 1);

    assert_has(&world.refuses("unregister", &["--name", "twin"]), &["2 runners are named", "--token"]);
    assert_has(&world.does("unregister", &["--name", "sharer"]), &["GitLab is left as it is"]);
    world.does("unregister", &["--token", "first-registered"]);
    world.does("unregister", &["--url", &world.gitlab.url(), "--token", "in-no-file"]);
    assert_eq!((world.gitlab.tokens(), world.runners().len()), (vec![TOKEN.into(), "second-registered".into()], 3));
    assert_has(&world.refuses("unregister", &["--all-runners"]), &["forbidden", "verify --delete"]);
    assert_eq!((world.gitlab.tokens(), world.gitlab.runner(TOKEN).managers.len()), (vec![TOKEN.into()], 0));
    assert_eq!(world.runners().iter().map(|runner| &runner["name"]).collect::<Vec<_>>(), ["gone"]);
    assert_has(&world.does("verify", &["--delete"]), &["drain and stop it"]);
}

#[test]
fn reset_token_gives_every_sharer_the_new_token_even_once_the_old_is_dead() {
    let world = World::new();
    world.gitlab.configure(|options| options.token_lifetime = Some(Duration::from_secs(86_400)));
    world.write_config(&[world.runner("shell"), world.runner_as("sharer", TOKEN, "shell")].concat());
    let report = world.does("reset-token", &["--all-runners"]);
    let token = world.gitlab.tokens().remove(0);
    assert!(token != TOKEN && !report.contains(&token));
    assert_eq!(world.config().matches(&token).count(), 2);
    let expiry = world.gitlab.runner(&token).token_expires_at.unwrap().format("token_expires_at = %FT%TZ");
    assert_has(&world.config(), &[&expiry.to_string()]);

    world.write_config(&world.runner("shell"));
    assert_has(&world.refuses("reset-token", &["-n", "test"]), &["--pat"]);
    assert_has(&world.refuses("reset-token", &["-n", "test", "--pat", "wrong"]), &["--id"]);
    assert_has(&world.refuses("reset-token", &["-n", "test", "-i", "1", "--pat", "wrong"]), &["401"]);
    world.does("reset-token", &["-n", "test", "-i", "1", "--pat", GitLab::OWNERS_ACCESS_TOKEN]);
    assert_has(&world.does("verify", &[]), &["is valid"]);
}
