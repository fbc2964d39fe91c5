//! A state folder that the first release wrote.
//!
//! In `format-1`, job 1 is in the history, job 2 has ended with its result undelivered, and job 3 waits for a builder.

use std::{fs, path::Path};

use chrono::Utc;
use serde_json::Value;

use crate::{
    admin::Api,
    harness::{FakeJob, Status, World},
    scene::assert_has,
};

#[test]
fn a_folder_of_format_1_opens_whole() {
    let (world, old) = (World::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/system/format-1"));
    world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 3]).unwrap();
    world.gitlab.force_cancel(1);
    fs::create_dir_all(world.path("state/jobs")).unwrap();
    fs::copy(old.join("state.db"), world.path("state/state.db")).unwrap();
    for file in fs::read_dir(old.join("jobs")).unwrap().map(Result::unwrap) {
        let mut text = fs::read_to_string(file.path()).unwrap();
        // Only GitLab's address and the time are brought up to date.
        if file.path().extension().unwrap() == "payload" {
            let (receipt, payload) = text.split_once('\n').unwrap();
            let [mut receipt, job] = [receipt, payload].map(|json| serde_json::from_str::<Value>(json).unwrap());
            (receipt["server"]["url"], receipt["taken_at"]) =
                (world.gitlab.url().into(), Utc::now().to_rfc3339().into());
            world.gitlab.with_job(job["id"].as_u64().unwrap(), |record| {
                (record.status, record.token) = (Status::Running, job["token"].as_str().unwrap().into());
            });
            text = format!("{receipt}\n{payload}");
        }
        fs::write(world.path("state/jobs").join(file.file_name()), text).unwrap();
    }

    let manager = world.start(&format!("spotrunner.history_days = 3650\n{}", world.pool(&[], "IdleTime = 600")));
    let (ended, waiting) = (world.finished(2), world.succeeded(3));
    assert_eq!((ended.exit_code, ended.lines_equal_to("second"), waiting.lines_equal_to("third")), (Some(3), 1, 1));
    assert!(!manager.log().contains("damaged") && !manager.log().contains("has lost"));
    assert_eq!(Api::of(&world, &manager).get("/pools/test")["override"]["idle_count"], 0);
    assert_has(&world.complete(&mut world.spotrunner(&["history"])).stdout, &["first-job"]);
    assert_has(&world.output_of("jobs 1"), &["(first-job)", "Attempt 1 placed on"]);
    assert_has(&world.output_of("cost --by job --days 3650"), &["(unknown job)"]);
}
