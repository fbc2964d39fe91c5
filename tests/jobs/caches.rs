//! Caches, in the bucket and on the builder.

use std::io::Cursor;

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::{
    artifacts::{CHECK_FILES, FILES_INTACT, MAKE_FILES},
    harness::{Endpoint, FakeJob, GitLabFault, docker, wait_until},
    images,
    runner::{Checks, Runner, bare, in_image},
};

const OBJECTS: &str = "caches/project/1";

fn with_bucket(in_docker: bool, more: &str) -> Runner {
    let runner = Runner::unstarted(in_docker);
    let bucket = runner.bucket(more);
    runner.started(&bucket, "")
}

/// Starts from an empty folder, so that all it finds came from a cache.
fn job(script: &[&str], cache: Value) -> FakeJob {
    bare(script).variable("GIT_STRATEGY", "empty").with(json!({"cache": cache}))
}

#[test]
fn every_format_keeps_modes_times_and_links_and_is_read_by_its_magic() {
    let runner = with_bucket(false, "Shared = true");
    for (format, level) in [("zip", "fastest"), ("zip", "slowest"), ("zipzstd", "default"), ("tarzstd", "fast")] {
        let key = format!("{format}-{level}");
        let maker =
            job(&[MAKE_FILES], json!([{"key": key, "paths": ["out"]}])).variable("CACHE_COMPRESSION_FORMAT", format);
        runner.passes(maker.variable("CACHE_COMPRESSION_LEVEL", level));
        let bytes = runner.google.storage.objects()[&format!("{OBJECTS}/{key}")].clone();
        let method =
            zip::ZipArchive::new(Cursor::new(&bytes)).ok().map(|mut zip| zip.by_name("out/key").unwrap().compression());
        let expected = match (format, level) {
            ("tarzstd", _) => None,
            ("zipzstd", _) => Some(zip::CompressionMethod::Zstd),
            (_, "fastest") => Some(zip::CompressionMethod::Stored),
            _ => Some(zip::CompressionMethod::Deflated),
        };
        assert_eq!(method, expected);
        runner.google.storage.put(&format!("{OBJECTS}/copy"), bytes);
        runner
            .passes(job(&[CHECK_FILES], json!([{"key": "copy", "paths": ["other"], "policy": "pull"}])))
            .shows(&[FILES_INTACT]);
    }
}

#[test]
fn policy_when_and_fallbacks_choose_what_is_read_and_written() {
    let runner = with_bucket(false, "Path = 'p'");
    let entry = |key: &str, more: Value| {
        let mut entry = json!({"key": key, "paths": [key]});
        entry.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        entry
    };
    let caches = json!([
        entry("success", json!({})),
        entry("always", json!({"when": "always"})),
        entry("failure", json!({"when": "on_failure"})),
        entry("pulled", json!({"when": "always", "policy": "pull"})),
        entry("unmatched", json!({"when": "always"})),
        {"key": "../a%2Fb ", "paths": ["always"], "when": "always"},
        {"paths": ["always"], "when": "always"},
        {"key": "pathless", "when": "always"},
    ]);
    runner.run(job(&["touch success always failure pulled; exit 1"], caches)).failed_as("script_failure");
    let names: Vec<_> = runner.google.storage.objects().into_keys().collect();
    assert_eq!(
        names,
        ["a/b", "always", "failure", "test/main"].map(|key| format!("caches/p/runner/firstRunn/project/1/{key}"))
    );

    let finds = |cache: Value, last_resort: &str, expected: &str| {
        let job = job(&["echo found $(ls)"], json!([cache])).variable("CACHE_FALLBACK_KEY", last_resort);
        runner.passes(job.variable("OLDER", "failure")).shows(&[expected]);
    };
    finds(entry("always", json!({"fallback_keys": ["failure"]})), "", "found always");
    finds(entry("new", json!({"fallback_keys": ["absent", "$OLDER", "always"]})), "always", "found failure");
    finds(entry("new", json!({"fallback_keys": ["absent"]})), "always", "found always");
    finds(entry("always", json!({"policy": "push"})), "", "found");
    runner.run(job(&["true"], json!([entry("k", json!({"policy": "shove"}))]))).says(&["\"shove\" is unknown"]);
}

#[test]
fn only_a_changed_cache_of_an_allowed_size_is_uploaded() {
    let runner = with_bucket(false, "Shared = true\nMaxUploadedArchiveSize = 10000");
    let uploads_after = |script: &str| {
        runner.passes(job(&[script], json!([{"key": "k", "paths": ["file"]}])));
        runner.google.storage.answers().iter().filter(|answer| answer.starts_with("PUT")).count()
    };
    assert_eq!(uploads_after("echo one >file; touch -d yesterday file"), 1);
    assert_eq!(uploads_after("grep one file"), 1);
    assert_eq!(uploads_after("grep one file"), 1);
    runner.gitlab.job(3).says(&["This builder's copy is up to date (", "The cache is up to date"]);
    assert_eq!(uploads_after("echo two >file; touch -d tomorrow file"), 2);
    assert_eq!(uploads_after("grep two file; head -c 20000 /dev/urandom >file; touch -d tomorrow file"), 2);
    uploads_after("grep two file");
}

#[test]
fn a_damaged_cache_is_a_miss_and_a_failed_upload_keeps_the_good_one() {
    let runner = with_bucket(false, "Shared = true");
    let (name, cache) = (format!("{OBJECTS}/k"), |policy| json!([{"key": "k", "paths": ["*"], "policy": policy}]));
    runner.passes(job(&["echo good >a; head -c 100000 /dev/urandom >b"], cache("push")));
    let good = runner.google.storage.objects()[&name].clone();

    runner.google.storage.fail(StatusCode::SERVICE_UNAVAILABLE, 3);
    runner.passes(job(&["echo worse >a; touch -d tomorrow a"], cache("push"))).says(&["Failed to create cache", "503"]);
    assert_eq!(runner.google.storage.objects()[&name], good);
    runner.google.storage.fail(StatusCode::SERVICE_UNAVAILABLE, 1);
    runner.passes(job(&["cat a"], cache("pull"))).shows(&["good"]);

    let mut flipped = good.to_vec();
    flipped[good.len() / 2] ^= 1;
    for damaged in [good.slice(..good.len() / 2), flipped.into()] {
        runner.google.storage.put(&name, damaged);
        runner.passes(job(&["echo found $(ls)"], cache("pull"))).says(&["Failed to extract cache"]).shows(&["found"]);
    }
}

#[test]
fn hashed_keys_find_the_cache_from_before_the_switch() {
    let runner = with_bucket(false, "Shared = true");
    let with_key = |script| job(&[script], json!([{"key": "abc", "paths": ["file"]}]));
    runner.passes(with_key("echo old >file"));
    runner.passes(with_key("grep old file; echo new >file").variable("FF_HASH_CACHE_KEYS", "true"));
    runner.passes(with_key("grep new file").variable("FF_HASH_CACHE_KEYS", "true"));
    let hashed = format!("{OBJECTS}/ba/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    assert_eq!(runner.google.storage.objects().into_keys().collect::<Vec<_>>(), [format!("{OBJECTS}/abc"), hashed]);
}

#[test]
fn without_a_bucket_the_cache_lasts_as_long_as_its_volume_and_keeps_its_owner() {
    let script = ["echo found $(stat -c %u file 2>/dev/null) $(ls /cache/group/*/k 2>/dev/null)", "touch file"];
    let job = || in_image(job(&script, json!([{"key": "k", "paths": ["file"]}])), &images::non_root());
    for (keys, second_finds) in
        [("volumes = ['/cache']", "found 1000 cache.zip"), ("volumes = ['/cache']\ndisable_cache = true", "found")]
    {
        let runner = Runner::unstarted(true).started_with(&(docker::table() + keys), |_| {});
        runner.passes(job()).shows(&["found"]);
        runner.passes(job()).shows(&[second_finds]);
    }
}

#[test]
fn a_key_is_data_and_a_restore_can_be_tried_again() {
    let runner = with_bucket(false, "Shared = true");
    let key = "it's `a` (é) key?#&%41;*";
    let with_key = |script| job(&[script], json!([{"key": key, "paths": ["file"]}]));
    runner.passes(with_key("echo kept >file"));
    assert_eq!(runner.google.storage.objects().into_keys().collect::<Vec<_>>(), [format!("{OBJECTS}/{key}")]);
    // Three tries, each under both of the key's names.
    runner.google.storage.fail(StatusCode::BAD_GATEWAY, 6);
    let patient = with_key("cat file").variable("RESTORE_CACHE_ATTEMPTS", "2");
    runner
        .passes(patient.variable("FF_USE_EXPONENTIAL_BACKOFF_STAGE_RETRY", "0"))
        .says(&["Failed to extract"])
        .shows(&["kept"]);
}

#[test]
fn a_large_cache_is_restored_from_parts() {
    let runner = with_bucket(false, "Shared = true");
    let make = ["mkdir out; head -c 30000000 /dev/urandom >out/file; md5sum out/file >out/sum"];
    runner
        .passes(job(&make, json!([{"key": "large", "paths": ["out"]}])).variable("CACHE_COMPRESSION_LEVEL", "fastest"));
    let storage = &runner.google.storage;
    storage.put(&format!("{OBJECTS}/copy"), storage.objects()[&format!("{OBJECTS}/large")].clone());
    let check = job(&["md5sum -c out/sum"], json!([{"key": "copy", "paths": ["out"], "policy": "pull"}]));
    runner.passes(check).shows(&["out/file: OK"]);
    assert_eq!(storage.answers().iter().filter(|answer| answer.contains("206")).count(), 2, "{:?}", storage.answers());
}

#[test]
fn the_download_does_not_wait_for_the_checkout() {
    let (runner, cache) = (with_bucket(true, ""), json!([{"key": "k", "paths": ["made"]}]));
    runner.passes(job(&["echo kept >made"], cache.clone()));
    let downloads = || runner.google.storage.answers().iter().filter(|answer| answer.starts_with("GET")).count();
    let before = downloads();
    runner.gitlab.fail(Endpoint::Git, GitLabFault::HoldAnswer, 1);
    let id = runner.enqueue(FakeJob::new(["cat made README.md"]).with(json!({"cache": cache})));
    wait_until("the bucket to be asked", || downloads() > before);
    runner.gitlab.heal();
    runner.succeeded(id).shows(&["kept"]);
}
