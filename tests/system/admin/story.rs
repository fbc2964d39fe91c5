//! One job, from GitLab's queue to its result, for those who have only the read-only token.

use std::{fs, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;

use super::{
    Api,
    browser::{Browser, ENTER},
};
use crate::{
    harness::{World, wait_until},
    scene::assert_has,
};

#[test]
fn a_job_is_told_while_it_runs_and_after_a_restart_with_each_attempt_and_its_events() {
    let world = World::new();
    let top = "spotrunner.time_zone = 'Asia/Tokyo'\nspotrunner.prices.regions.europe-north1.spot.n1-standard-1 = 3600";
    let manager = world.start(&format!("{top}\n{}{}", world.pool(&[], "IdleTime = 600"), world.bucket("")));
    let mut job = world.held_job("job").named("<b>build").variable("SPOTRUNNER_RERUN", "always").cache("key", &["out"]);
    job.script.push("seq 999 >out".into());
    let id = world.begin(job.with(json!({ "job_info": { "time_in_queue_seconds": 90 } })));
    let (first, words) = (world.vm_of(id).name, format!("jobs #{id}"));
    assert_has(&world.output_of(&words), &["running: step_script", "+1m 30s", &first, "get_sources", "+09:00"]);

    world.google.compute.preempt(&first, Duration::ZERO);
    wait_until("the rerun", || world.starts_of(id) == 2);
    world.release("job");
    world.succeeded(id);
    manager.logs("Job succeeded");
    manager.stop(Signal::SIGTERM);
    let manager = world.restart();
    let token = fs::read_to_string(world.path("state/read-only.token")).unwrap().trim().into();
    let api = Api { address: manager.address(), token };

    let story = api.get(&format!("/jobs/{id}"));
    let of_attempts = |key: &str| json!([story["attempts"][0][key], story["attempts"][1][key]]);
    assert_eq!(of_attempts("builder"), json!([first, world.vm_of(id).name]));
    assert_eq!(of_attempts("ending"), json!(["preempted", "success"]));
    assert_eq!(story["attempts"][0]["stages"].as_array().unwrap().last().unwrap()["name"], "step_script");
    let caches = &story["attempts"][1]["caches"];
    assert!(caches["misses"] == 1 && caches["saves"] == 1 && caches["bytes_uploaded"].as_u64() > Some(500), "{caches}");
    let [cost, hours] = ["cost", "vm_hours"].map(|key| story[key].as_f64().unwrap());
    assert!(cost > 0.0 && (cost - 3600.0 * hours).abs() < 1e-6, "{story}");
    let told = [
        "(<b>build): succeeded",
        "Attempt 1 was preempted",
        "archive_cache",
        "1 missed, 1 saved",
        "project_path=group/",
    ];
    assert_has(&world.output_of(&words), &told);

    assert_has(&world.output_of(&format!("events --since 1h --job {id}")), &["received", "Job succeeded"]);
    let since = story["ended_at"].as_str().unwrap();
    let later = world.output_of(&format!("events --since {since}"));
    assert!(later.contains("Starting spotrunner") && !later.contains("Job placed"), "{later}");
    assert_eq!(story["url"], format!("{}/group/project/-/jobs/{id}", world.gitlab.url().trim_end_matches('/')));
    assert_has(&api.call("GET /jobs/999", "").body, &["404", "knows no job 999"]);

    let browser = Browser::open(&world);
    browser.visit(&format!("http://{}/?job={id}", api.address));
    browser.press(&format!("{}{ENTER}", api.token));
    browser.shows("h1", "<b>build");
    assert_has(&browser.shows("#attempts", "Attempt 2"), &[&first, "step_script", "uploaded"]);
    assert_has(&browser.shows("#timeline", "Queued in GitLab"), &["Asia/Tokyo", "USD"]);
    for width in [1200, 360] {
        browser.emulate(width, "light");
        assert_eq!(browser.value("document.documentElement.scrollWidth"), width, "nothing sticks out");
        browser.screenshot(&format!("job-{width}"));
    }
}

#[test]
fn a_job_that_gitlab_has_ended_keeps_its_stages() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], ""));
    let id = world.begin(world.held_job("job"));
    world.gitlab.force_cancel(id);
    let story = Api::of(&world, &manager).until(&format!("/jobs/{id}"), |story| story["outcome"] == "canceled");
    assert_has(&story["attempts"][0]["stages"].to_string(), &["get_sources"]);
}
