//! Runner tokens that expire.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command, time::Duration};

use chrono::{TimeDelta, Utc};
use nix::sys::signal::Signal;

use crate::{
    harness::{Endpoint, GitLabFault, Manager, PROGRAM, TOKEN, World, wait_for, wait_until},
    scene::{LISTEN, assert_has},
};

impl World {
    /// A config whose token has this many of its 100 hours left.
    fn ageing(&self, hours_left: i64, top: &str) -> String {
        self.gitlab.configure(|options| options.token_lifetime = Some(Duration::from_secs(100 * 3600)));
        let [start, end] =
            [hours_left - 100, hours_left].map(|hours| (Utc::now() + TimeDelta::hours(hours)).format("%FT%TZ"));
        format!(
            "{LISTEN}{top}\n{}token_obtained_at = {start} # Noted.\ntoken_expires_at = {end}\n",
            self.runner("shell")
        )
    }

    fn new_token(&self) -> String {
        wait_for("the token to be reset", || self.gitlab.tokens().pop().filter(|token| token != TOKEN))
    }

    /// With the config on a read-only mount, as under the systemd unit.
    fn start_confined(&self) -> Manager {
        let mut run = self.command(Path::new(PROGRAM));
        let script = r#"mount --bind -o ro "$0" "$0" && exec "$@""#;
        let mut confined = Command::new("unshare");
        confined.args(["--mount", "sh", "-c", script]).arg(self.path("config.toml")).arg(PROGRAM);
        confined.args(run.arg("--rehearse").arg(self.path("vms")).get_args()).current_dir(self.path("work"));
        self.spawn(confined.env_clear().envs(run.get_envs().filter_map(|(name, value)| Some((name, value?)))))
    }
}

#[test]
fn a_token_is_rotated_once_in_its_last_quarter_and_no_job_notices() {
    let world = World::new();
    let manager = world.start(&world.ageing(26, "concurrent = 2"));
    let running = world.begin(world.held_job("across"));
    assert_eq!(world.gitlab.calls(Endpoint::Runners), 0);

    world.gitlab.fail(Endpoint::Runners, GitLabFault::Status(500), 1);
    let due = world.ageing(24, "concurrent = 2");
    world.write_config(&due);
    manager.signal(Signal::SIGHUP);
    manager.logs("rotating it failed: GitLab answered 500");
    let token = world.new_token();
    wait_until("the file to take the token", || world.config().contains(&token));
    assert_has(&world.config(), &["Z # Noted.\n"]);
    world.passes_a_job();
    world.release("across");
    world.succeeded(running);
    assert!(!manager.log().contains(&token));
    assert_has(&manager.get("/metrics").1, &["gitlab_runner_configuration_saved_total 1"]);

    // Configuration management puts the old file back.
    manager.stop(Signal::SIGTERM);
    let _manager = world.start(&due);
    world.passes_a_job();
    assert_eq!((world.gitlab.tokens(), world.gitlab.calls(Endpoint::Runners)), (vec![token], 2));
}

#[test]
fn a_token_that_the_file_cannot_take_outlasts_reloads_and_a_crash() {
    let world = World::new();
    world.write_config(&world.ageing(1, ""));
    let before = world.config();
    let manager = world.start_confined();
    let token = world.new_token();
    assert_has(&manager.logs("still has the old one"), &["Read-only file system", "save-tokens"]);
    manager.signal(Signal::SIGHUP);
    manager.logs("Configuration reloaded");
    world.passes_a_job();
    assert_has(&manager.get("/metrics").1, &["gitlab_runner_configuration_saving_error_total 1"]);
    manager.stop(Signal::SIGKILL);

    let manager = world.start_confined();
    world.passes_a_job();
    manager.becomes_ready(true);
    let status = || String::from_utf8(world.subcommand("status", &[]).output().unwrap().stdout).unwrap();
    wait_until("status to show the problem", || status().contains("still has the old one"));
    assert_eq!((world.config(), world.gitlab.tokens()), (before, vec![token.clone()]));
    assert_eq!(fs::metadata(world.path("state/tokens.json")).unwrap().mode() & 0o777, 0o600);
    assert_has(&world.does("verify", &["--token", TOKEN]), &["is valid"]);
    world.does("save-tokens", &[]);
    assert_has(&world.config(), &[&token]);
}

#[test]
fn a_token_from_a_variable_stays_out_of_the_file_and_reset_token_reaches_the_manager() {
    let world = World::new();
    world.write_config(&world.ageing(1, "").replace(TOKEN, "${RUNNERS_TOKEN}"));
    let before = world.config();
    let manager = world.spawn(world.command(Path::new(PROGRAM)).env("RUNNERS_TOKEN", TOKEN));
    let first = world.new_token();
    manager.logs("takes its token from a variable");
    world.passes_a_job();

    let reset = world.subcommand("reset-token", &["--all-runners"]).env("RUNNERS_TOKEN", TOKEN).output().unwrap();
    assert!(reset.status.success() && world.new_token() != first, "{reset:?}");
    world.passes_a_job();
    assert_eq!(world.config(), before);
}

#[test]
fn a_stop_waits_for_the_token_that_is_on_its_way() {
    let world = World::new();
    world.gitlab.fail(Endpoint::Runners, GitLabFault::HoldAnswer, 1);
    let mut manager = world.start(&world.ageing(1, ""));
    world.new_token();
    manager.signal(Signal::SIGTERM);
    manager.logs("Waiting for GitLab to send the new token");
    world.gitlab.heal();
    assert!(manager.exit().success());
    let _manager = world.restart();
    world.passes_a_job();
}

#[test]
fn with_rotation_off_the_expiry_is_only_reported() {
    for (top, runner) in [
        ("[spotrunner]\nrotate_tokens = false", ""),
        ("", "[runners.feature_flags]\nFF_DISABLE_AUTOMATIC_TOKEN_ROTATION = true"),
    ] {
        let world = World::new();
        let manager = world.start(&(world.ageing(1, top) + runner));
        manager.logs("rotation is turned off");
        assert_eq!((world.gitlab.tokens(), world.gitlab.calls(Endpoint::Runners)), (vec![TOKEN.into()], 0));
    }
}
