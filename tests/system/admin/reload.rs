//! Reloads, and what `run` takes from its flags and tells systemd.

use std::{fs, os::unix::net::UnixDatagram, path::Path, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, operator};
use crate::{
    harness::{FakeJob, PROGRAM, World},
    scene::{LISTEN, assert_has},
};

#[test]
fn a_changed_file_is_loaded_and_a_bad_one_is_a_problem_while_the_job_runs_on() {
    let world = World::new();
    let config = world.pool(&[], "IdleTime = 600");
    let manager = world.start(&config);
    let api = Api::of(&world, &manager);
    let id = world.begin(world.held_job("job"));

    world.write_config(&config.replace("concurrent = 4", "concurrent = \"many\""));
    assert_has(api.problem("config_rejected")["message"].as_str().unwrap(), &["config.toml:2: concurrent"]);
    let answer = api.call("POST /reload", "");
    assert_eq!(answer.status, 422);
    assert_has(answer.json()["mistakes"][0].as_str().unwrap(), &["config.toml:2: concurrent"]);
    assert_eq!(api.get("/status")["config"]["concurrent"], 4);
    world.passes_a_job();

    // In place, as an editor would.
    fs::write(world.path("config.toml"), config.replace("concurrent = 4", "concurrent = 7")).unwrap();
    assert_eq!(api.until("/status", |status| status["config"]["concurrent"] == 7)["problems"], json!([]));
    world.write_config(&config.replace("127.0.0.1:0", "127.0.0.2:0"));
    api.problem("restart_needed");
    world.release("job");
    world.succeeded(id);
    assert_eq!(world.starts_of(id), 1);
}

#[test]
fn run_takes_the_flags_of_gitlab_runners_units() {
    let world = World::new();
    world.write_config(&format!("log_format = \"text\"\nlisten_address = \"192.0.2.1:1\"\n{}", world.runner("shell")));
    let usual = world.command(Path::new(PROGRAM));
    let mut command = std::process::Command::new(PROGRAM);
    command.env_clear().envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(["--log-format", "json", "-l", "warning", "run", "--config", "../config.toml", "--working-directory"]);
    command.arg(world.path("home")).args(["--service", "gitlab-runner", "--syslog", "--listen-address", "127.0.0.1:0"]);
    let manager = world.spawn(&mut command);
    let job = world.run(FakeJob::new(["pwd", "false"]));
    assert_has(&job.log(), &[world.path("home/builds").to_str().unwrap()]);
    assert_eq!(serde_json::from_str::<Value>(&manager.logs("Job failed")).unwrap()["level"], "warning");
    assert!(!manager.log().contains("Job placed"));
    let events = String::from_utf8(operator(&world, "events").output().unwrap().stdout).unwrap();
    assert_has(&events, &["Job placed", "address=127.0.0.1:"]);
}

#[test]
fn systemd_hears_of_the_start_the_load_and_the_stop() {
    let world = World::new();
    world.write_config(&format!("{LISTEN}{}", world.runner("shell")));
    let systemd = UnixDatagram::bind(world.path("notify")).unwrap();
    systemd.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let hear = |wanted: &str| {
        let messages = (0..60).map(|_| {
            let mut message = [0; 1024];
            let length = systemd.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..length]).into_owned()
        });
        { messages }.find(|message| message.contains(wanted)).unwrap()
    };
    let manager = world.spawn(world.command(Path::new(PROGRAM)).env("NOTIFY_SOCKET", world.path("notify")));
    assert_has(&hear("STATUS="), &["READY=1", "WATCHDOG=1"]);
    let id = world.begin(world.held_job("job"));
    assert_has(&hear("Jobs: 1 running"), &["STATUS=healthy", "WATCHDOG=1"]);
    world.release("job");
    world.succeeded(id);
    manager.stop(Signal::SIGTERM);
    hear("STOPPING=1");
}

#[test]
fn a_state_folder_with_a_long_path_still_has_its_socket() {
    let world = World::new();
    world.write_config(&world.runner("shell"));
    let folder = world.path("deep/".repeat(30));
    let manager = world.spawn(world.command(Path::new(PROGRAM)).env("STATE_DIRECTORY", &folder));
    manager.logs("Starting spotrunner");
    assert!(operator(&world, "status").env("STATE_DIRECTORY", folder).output().unwrap().status.success());
}
