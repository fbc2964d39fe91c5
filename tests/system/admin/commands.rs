//! The commands, as an operator types them.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{Api, exchange, operator};
use crate::{
    harness::{Manager, PROGRAM, World, wait_until},
    scene::assert_has,
};

#[track_caller]
fn printed(command: &mut Command, succeeds: bool) -> String {
    let output = command.output().unwrap();
    let (out, err) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert_eq!(output.status.success(), succeeds, "{out}{err}");
    if succeeds { out } else { err }
}

#[test]
fn the_listings_are_aligned_and_a_jobs_name_stays_text() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600").replace("concurrent = 4", "concurrent = 1"));
    let id = world.begin(world.held_job("job").named("odd\tname\n\x1b[2J"));
    let say = |words| printed(&mut operator(&world, words), true);
    let jobs = say("jobs");
    let [heads, row, note] = jobs.lines().collect::<Vec<_>>()[..] else { panic!("{jobs}") };
    assert_eq!([heads.find("NAME"), heads.find("LINK")], [row.find("odd name [2J"), row.find("http://")]);
    assert_eq!(note, "test leaves jobs in GitLab's queue: the manager has as many jobs as `concurrent` allows (1)");
    assert_has(&say("status"), &["spotrunner is healthy", "Jobs: 1 running", "config.toml"]);
    assert_has(&say("builders"), &[&world.vm_of(id).name, "busy"]);
    assert_has(&say("scale test 1 --for 2h"), &["test keeps 1 idle, by override until"]);
    assert_has(&say("pools"), &["serving", "1 (override until"]);
    assert_has(&say("scale test --clear"), &["test keeps 0 idle, by IdleCount"]);
    assert_has(&say("resume"), &["There was no drain of the manager"]);
    say("drain --pool test");
    assert_has(&say("scale test --clear"), &["after `spotrunner resume --pool test`"]);
    assert_has(&say("resume --pool test"), &["Ended the drain of pool test"]);
    assert_has(&say("events --pool test"), &["Creating machine: a job is waiting", "by=admin.sock"]);
    assert_has(&say("reload"), &["Reloaded", "Its pools: test"]);
    assert_eq!(serde_json::from_str::<Value>(&say("jobs --json")).unwrap()["jobs"][0]["id"], json!(id));

    let remote = format!("pools --url {}", manager.address());
    assert_has(&printed(&mut operator(&world, &remote), false), &["--token-file"]);
    assert_has(
        &printed(operator(&world, &remote).env("SPOTRUNNER_ADMIN_TOKEN", "wrong"), false),
        &["rejects this token"],
    );
    assert_has(
        &printed(operator(&world, &remote).arg("--token-file").arg(world.path("state/admin.token")), true),
        &["test"],
    );
    world.release("job");
    world.succeeded(id);
}

#[test]
fn a_command_that_fails_says_why() {
    let world = World::new();
    let fails = |words| printed(&mut operator(&world, words), false);
    assert_has(&fails("status"), &["no manager answers at", "state/admin.sock", "--state-dir"]);
    let manager = world.start(&world.pool(&[], ""));
    manager.becomes_ready(true);
    assert_has(&fails("scale tset 2"), &["no pool `tset`", "`test`"]);
    assert_has(&fails("scale test 2 --for 2"), &["such as 2h"]);
    assert_has(&fails("scale test 10001"), &["at most 10000 idle builders"]);
    assert_has(&fails("scale test 2 --for 9000h"), &["--for", "366 days"]);
    world.write_config("concurrent = -1");
    assert_has(&fails("reload"), &["old config stays", "\n  ", "config.toml:2: concurrent"]);
    assert_has(
        &printed(&mut operator(&world, "status"), true),
        &["with problems", "Problem: The config file", "Fix: "],
    );
    manager.stop(Signal::SIGKILL);
    assert_has(&fails("drain"), &["no manager answers at"]);
}

#[test]
fn drain_and_follow_wait_through_a_restart() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let id = world.begin(world.held_job("job"));
    let spawn = |words, log| Manager::spawn(&mut operator(&world, words), world.path(log));
    assert_has(&printed(&mut operator(&world, "drain --pool test --wait --timeout 1s"), false), &["gave up", "1 job"]);
    let builder = format!("drain --wait --builder {}", world.vm_of(id).name);
    let mut drains = [spawn("drain --wait", "whole"), spawn(&builder, "single")];
    let follower = spawn("events --follow", "events");
    drains[0].logs("1 job and 1 builder left");
    drains[1].logs(&format!("it runs job {id}"));
    follower.logs("Job placed");

    manager.stop(Signal::SIGTERM);
    drains[0].logs("does not answer");
    let _manager = world.restart();
    follower.logs("Still drained");
    assert!(drains.iter_mut().all(Manager::is_running));
    world.release("job");
    assert!(drains.iter_mut().all(|drain| drain.exit().success()));
    assert_has(&drains[0].log(), &["Drained the manager"]);
    assert_eq!(world.google.compute.vms().len(), 0);
    world.succeeded(id);
    follower.logs("Job succeeded");
    assert_eq!(follower.log().matches("Job placed").count(), 1);
    assert_has(&printed(&mut operator(&world, "resume"), true), &["`spotrunner resume --pool test`"]);
}

#[test]
fn the_served_demo_can_be_opened_drained_restarted_and_resumed() {
    let world = World::new();
    let demo = world.spawn(Command::new(PROGRAM).args(["demo", "--serve"]).env("TMPDIR", world.path("work")));
    let after = |label| demo.logs(label).split_once(label).unwrap().1.trim().trim_end_matches(')').to_owned();
    let (link, state, pid_file) = (after("Status page"), after("STATE_DIRECTORY="), after("$(cat"));
    let (address, path) = link["http://".len()..].split_once('/').unwrap();
    assert_eq!(exchange(address, &format!("GET /{path}"), &[], "").status, 200);
    let api = Api {
        address: address.into(),
        token: fs::read_to_string(format!("{state}/admin.token")).unwrap().trim().into(),
    };
    assert!(!demo.log().contains(&api.token));

    let say = |words| printed(operator(&world, words).env("STATE_DIRECTORY", &state), true);
    say("drain");
    let pid = || fs::read_to_string(&pid_file).unwrap().trim().parse().ok();
    let first = pid().unwrap();
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(first), Signal::SIGTERM).unwrap();
    wait_until("the manager to return", || demo.log().matches("/metrics").count() == 2);
    assert!(pid() != Some(first) && api.get("/status")["drain"]["since"].is_string());
    assert_has(&say("drain --wait"), &["Drained the manager"]);
    say("resume");
    demo.logs("`test` passed");
    demo.stop(Signal::SIGINT);
}

#[test]
fn the_completions_and_the_man_page_know_every_command() {
    let world = World::new();
    let script = printed(&mut operator(&world, "completions bash"), true);
    let mut bash = Command::new("bash").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let attempt =
        "COMP_WORDS=(spotrunner drain --wa); COMP_CWORD=2; _spotrunner spotrunner --wa drain; echo $COMPREPLY";
    writeln!(bash.stdin.take().unwrap(), "{script}\n{attempt}").unwrap();
    assert_eq!(bash.wait_with_output().unwrap().stdout, b"--wait\n");
    let page = printed(&mut operator(&world, "man"), true);
    assert_has(
        &page,
        &[".TH spotrunner 1", "spotrunner scale", r"\-\-for", "spotrunner run", "CONFIG_FILE", ".SH SIGNALS"],
    );
    assert!(!page.contains("rehearse") && !page.contains(world.path("").to_str().unwrap()));
}
