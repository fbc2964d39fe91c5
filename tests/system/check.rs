//! `spotrunner check`, and `run` on a broken config.

use std::process::Command;

use serde_json::Value;

use crate::{
    harness::{Endpoint, PROGRAM, World},
    scene::{assert_has, machine},
};

/// The exit code, and stdout followed by stderr.
fn check(config: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> (i32, String) {
    let output =
        Command::new(PROGRAM).env_clear().args(["check", "--config"]).arg(config).args(arguments).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_examples_are_usable_and_described_in_plain_words() {
    for name in ["autoscaler", "example", "private-network", "tiers"] {
        let (code, report) = check(format!("config/{name}.toml"), &["--at", "2027-01-13T12:00:00Z"]);
        assert_eq!(code, 0, "{report}");
        insta::assert_snapshot!(name, report);
    }
}

#[test]
fn off_peak_keys_hold_to_the_second_in_summer_and_winter() {
    let world = World::new();
    let keys = "IdleCount = 1\nIdleTime = 600\nOffPeakTimezone = \"Europe/Helsinki\"\nOffPeakIdleTime = 120\n\
                OffPeakPeriods = [\"* * 0-9,16-23 * * mon-fri *\", \"* * * * * sat,sun *\"]";
    world.write_config(&world.pool(&[], keys));
    let in_force = |at: String| {
        let report: Value =
            serde_json::from_str(&check(world.path("config.toml"), &["--json", "--at", &at]).1).unwrap();
        assert_eq!(report["most_vms"], 5);
        assert_eq!(report["most_vcpus"], 5);
        ["idle_count", "idle_time_seconds"].map(|key| report["runners"][0][key].as_u64().unwrap())
    };
    for (weekday, saturday, offset) in [("2027-01-13", "2027-01-16", "+02:00"), ("2027-07-14", "2027-07-17", "+03:00")]
    {
        let edges =
            ["09:59:59", "10:00:00", "15:59:59", "16:00:00"].map(|time| in_force(format!("{weekday}T{time}{offset}")));
        assert_eq!(edges, [[0, 120], [1, 600], [1, 600], [0, 120]]);
        assert_eq!(in_force(format!("{saturday}T12:00:00{offset}")), [0, 120]);
    }
}

#[test]
fn a_broken_config_is_refused_whole_before_anything_starts() {
    let world = World::new();
    let broken = machine(&["google-disk-size=big"], "IdleCount = -1");
    let mut manager = world.start(&format!("concurrent = \"2\"\n{}{broken}", world.runner("docker+machine")));
    assert_eq!(manager.exit().code(), Some(1));
    let (code, report) = check(world.path("config.toml"), &[]);
    assert_eq!(code, 1);
    for text in [manager.log(), report] {
        assert_has(
            &text,
            &[
                "config.toml:2: concurrent",
                ":11: runners.machine.MachineOptions: google-disk-size",
                ":12: runners.machine.IdleCount",
            ],
        );
    }
    assert_eq!(world.gitlab.calls(Endpoint::Request), 0);
    assert!(!world.path("state").exists());
    assert_has(&check(world.path("absent.toml"), &[]).1, &["absent.toml", "--config"]);
}

#[test]
fn the_settings_that_make_jobs_privileged_are_named() {
    let world = World::new();
    world.write_config(&world.pool(&[], "[runners.docker]\ncap_add = ['SYS_ADMIN']\nvolumes = ['/etc:/host']"));
    let report = check(world.path("config.toml"), &[]).1;
    assert_has(&report, &["never follows an unprotected ref's", "count as privileged because of cap_add, volumes"]);
}

#[test]
fn who_can_see_whom_on_a_shared_builder_is_said() {
    let world = World::new();
    let shared = |keys: &str| world.pool(&[], &format!("[runners.spotrunner]\njobs_per_builder = 3\n{keys}"));
    let privileged = "[runners.docker]\nprivileged = true";
    for (config, expected) in [
        (shared(""), ["none sees another's checkout", "any job may run beside any other\n"]),
        (
            shared(privileged),
            ["each can take it over", "different projects, but a protected ref's job never runs beside"],
        ),
        (shared(&format!("reuse = 'any'\n{privileged}")), ["the others' files and secrets", "a protected ref's too"]),
        (shared("reuse = 'same-project'"), ["in containers of their own", "all of one project\n"]),
        (
            world.autoscaler("instance", "capacity_per_instance = 3"),
            ["as one user, so each can read", "never runs beside"],
        ),
    ] {
        world.write_config(&config);
        let report = check(world.path("config.toml"), &[]).1;
        assert_has(&report, &["up to 3 jobs run on a builder at once", expected[0], expected[1]]);
    }
    world.write_config(&world.autoscaler("instance", "capacity_per_instance = 3\nmax_use_count = 1"));
    let report = check(world.path("config.toml"), &[]).1;
    assert!(report.contains("one to a builder") && !report.contains("Sharing"), "{report}");
}

#[test]
fn what_will_fail_jobs_is_a_warning_and_fails_a_strict_check() {
    let world = World::new();
    world.write_config(&world.pool(&["google-no-service-account"], ""));
    assert_eq!(check(world.path("config.toml"), &["--strict"]).0, 0);
    let small = ["google-machine-type=n2-standard-2"];
    for (config, warning) in [
        (
            world.pool(&[], "[runners.spotrunner]\nmax_wait = 600"),
            r#"has no unit, so it counts as seconds; write "600s""#,
        ),
        (world.pool(&[], "[runners.spotrunner]\nmax_wait = '2s'"), "no VM boots that fast"),
        (world.pool(&["google-machine-type=n2-standrd-2"], ""), "did you mean `standard`?"),
        (world.pool(&[], "[spotrunner.prices.regions.us-east1.spot]\nn2-standard2 = 1"), "this price is never used"),
        (world.pool(&[], "[runners.docker]\nallowed_image = ['a']"), "the restriction is not in force"),
        (
            world.pool(&[], "[spotrunner.prices.regions.europe-nort1.spot]\ne2-small = 1"),
            "did you mean `europe-north1`?",
        ),
        (world.pool(&small, "[runners.docker]\ncpus = '8'"), "Docker refuses the job's container"),
    ] {
        world.write_config(&config);
        let [(code, report), (strict, _)] =
            [&[][..], &["--strict"]].map(|flags| check(world.path("config.toml"), flags));
        assert!((code, strict) == (0, 1) && report.contains(warning), "{report}");
    }
}
