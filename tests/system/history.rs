//! What the history and the cost say of jobs that have really run.

use std::{process::Stdio, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    admin::{Api, exchange},
    harness::{FakeJob, World, wait_for},
    scene::assert_has,
};

const ACCOUNTING: &str = "spotrunner.time_zone = \"Asia/Tokyo\"\n\
    spotrunner.prices = { currency = \"<EUR>\", spot = { N1-Standard-1 = 3600 } }\n";

impl World {
    #[track_caller]
    pub fn output_of(&self, words: &str) -> String {
        let ran = self.complete(&mut self.spotrunner(&words.split(' ').collect::<Vec<_>>()));
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        ran.stdout
    }

    #[track_caller]
    pub fn json_of(&self, words: &str) -> Value {
        serde_json::from_str(&self.output_of(&format!("{words} --json"))).unwrap()
    }

    #[track_caller]
    fn rows_of(&self, words: &str, count: usize) -> Value {
        wait_for("the history", || Some(self.json_of(words)).filter(|rows| rows.as_array().unwrap().len() == count))
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_job_is_counted_once_through_a_kill_and_a_preemption_with_the_manager_running_or_not() {
    let world = World::new();
    let manager = world.start(&format!("{ACCOUNTING}{}", world.pool(&[], "")));
    let queued = json!({ "job_info": { "time_in_queue_seconds": 90 } });
    let id = world.begin(world.held_job("job").named("=1+1").variable("SPOTRUNNER_RERUN", "always").with(queued));
    let first = world.vm_of(id);
    let live = Api::of(&world, &manager).get("/cost");
    assert!(number(&live["total"]["vm_hours"]["busy"]) > 0.0, "{live}");

    manager.stop(Signal::SIGKILL);
    let manager = world.restart();
    world.google.compute.preempt(&first.name, Duration::ZERO);
    wait_for("the rerun", || (world.starts_of(id) == 2).then_some(()));
    world.release("job");
    world.succeeded(id);
    let (jobs, builders) = (world.rows_of("history", 1), world.rows_of("history --builders", 2));

    let job = &jobs[0];
    let facts = ["id", "name", "pool", "builder", "attempts", "preemptions", "outcome"].map(|key| &job[key]);
    assert_eq!(json!(facts), json!([id, "=1+1", "test", world.vm_of(id).name, 2, 1, "success"]));
    let times = ["queued_at", "taken_at", "placed_at", "started_at", "ended_at"]
        .map(|key| job[key].as_str().unwrap().parse::<chrono::DateTime<chrono::Utc>>().unwrap());
    assert!(times.is_sorted() && (times[1] - times[0]).num_seconds() == 90, "{job}");
    let ended = |how: &str| builders.as_array().unwrap().iter().find(|it| it["ending"] == how).unwrap();
    let (preempted, retired) = (ended("preempted"), ended("retired"));
    assert!(number(&preempted["lost_seconds"]) > 0.0 && number(&preempted["busy_seconds"]) == 0.0, "{preempted}");
    assert!(number(&retired["busy_seconds"]) >= number(&job["duration_seconds"]), "{retired}");
    assert!(number(&preempted["boot_seconds"]) >= number(&preempted["boot_prepare_seconds"]), "{preempted}");

    let api = Api::of(&world, &manager);
    let cost = api.get("/cost?days=2");
    assert_eq!(cost["time_zone"], "Asia/Tokyo");
    let project = cost["projects"].as_array().unwrap().iter().find(|it| it["name"] == job["project"]).unwrap();
    // At this price a second costs 1.
    for (part, seconds) in [("lost", &preempted["lost_seconds"]), ("busy", &retired["busy_seconds"])] {
        assert!((number(&project["money"][part]) - number(seconds)).abs() < 0.01, "{cost}");
    }
    let token_file = world.path("state/admin.token").display().to_string();
    assert_eq!(world.json_of(&format!("cost --url {} --token-file {token_file}", api.address))["total"], cost["total"]);
    let page = || exchange(&api.address, "GET /", &[&format!("Authorization: Bearer {}", api.token)], "").body;
    let page = wait_for("the page to show the cost", || Some(page()).filter(|page| page.contains("by project")));
    assert_has(&page, &["&lt;EUR&gt;", job["project"].as_str().unwrap(), "Asia/Tokyo", "network"]);

    manager.stop(Signal::SIGKILL);
    assert_eq!((world.json_of("history"), &world.json_of("cost")["total"]), (jobs, &cost["total"]));
    let (sheet, token) = (world.output_of("history --days 1"), world.gitlab.job(id).token);
    assert!(sheet.contains(&format!("\n{id},'=1+1,test,")) && !sheet.contains(&token), "{sheet}");
    assert_has(&world.output_of("cost"), &["LOST", "<EUR>", "(no project)", "Left out"]);
    world.write_config(&format!("spotrunner.prices.standard.other = 1\n{}", world.pool(&[], "")));
    let repriced = world.output_of(&format!("cost --config {}", world.path("config.toml").display()));
    assert_has(&repriced, &["add n1-standard-1 to [spotrunner.prices.spot]"]);
}

#[test]
fn a_local_job_has_no_builder_and_bad_input_is_told_its_cause() {
    let world = World::new();
    for (words, cause) in [
        (&["history"][..], "no manager has used it"),
        (&["cost"], "no manager has used it"),
        (&["cost", "--days", "0"], "from 1 to"),
        (&["history", "--days", "7d"], "without a unit"),
        (&["cost", "--until", "31-01-27"], "such as 2027-01-31"),
    ] {
        let ran = world.complete(&mut world.spotrunner(words));
        assert!(ran.code != 0 && ran.stderr.contains(cause), "{}", ran.stderr);
    }
    let _manager = world.start(&world.runner("shell"));
    world.run(FakeJob::new(["exit 3"]));
    let job = &world.rows_of("history", 1)[0];
    assert_eq!((&job["builder"], &job["outcome"]), (&Value::Null, &json!("script")));
    assert_has(&world.output_of("cost"), &["No builder has run"]);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(world.spotrunner(&["history"]).stdout(Stdio::from(writer)).status().unwrap().success());
}
