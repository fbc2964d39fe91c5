//! `check` and `demo` on the examples that use every pool setting.

use std::process::Command;

use serde_json::{Value, json};

use crate::{
    harness::{PROGRAM, World, docker::output_of},
    scene::assert_has,
};

fn command(subcommand: &str, example: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args([subcommand, "--config", &format!("{}/config/{example}.toml", env!("CARGO_MANIFEST_DIR"))]);
    command
}

#[test]
fn check_describes_each_setting_in_words_and_as_json() {
    let check = |example, arguments: &[&str]| output_of(command("check", example).env_clear().args(arguments));
    assert_has(
        &check("tiers", &[]),
        &[
            "else Spot n2-standard-2 in europe-west4-* on pd-balanced",
            "at least 2 builders, busy or idle",
            "always 4 builders: a static cluster",
            "from projects/my-project/global/instanceTemplates/large-builder",
            "sets vm.max_map_count = 262144",
            "waits for ready_command; a builder that takes over 10 min is replaced",
            "for its age or image, in \"* * 2-5 * * sun *\" (Europe/Amsterdam)",
            "1 nvidia-tesla-t4",
            "waits for the GPU driver; a builder that takes over 20 min is replaced",
        ],
    );
    assert_has(&check("private-network", &[]), &["through spotrunner@bastion.example.com:22"]);
    for (at, is_open) in [("2027-01-10T02:00:00+01:00", true), ("2027-01-10T06:00:00+01:00", false)] {
        let report: Value = serde_json::from_str(&check("tiers", &["--json", "--at", at])).unwrap();
        let large = &report["runners"][1];
        let shown = [&large["maintenance"]["open"], &large["min_builders"], &large["has_ready_command"]];
        assert_eq!(shown, [&json!(is_open), &json!(4), &json!(true)]);
    }
}

#[test]
fn demo_gets_its_jobs_through_with_any_of_them_set() {
    for (example, expected) in [("tiers", "the pool keeps min_builders = 2"), ("private-network", "creates private-")] {
        let world = World::new();
        let mut command = command("demo", example);
        let mut demo = world.spawn(command.env("TMPDIR", world.path("work")).envs(world.google.environment()));
        assert!(demo.exit().success());
        assert_has(&demo.log(), &[expected, "jobs passed"]);
    }
}
