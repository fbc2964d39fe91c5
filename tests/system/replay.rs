//! `simulate` and `tune` as a user runs them, and `simulate` beside the running daemon.

use std::{
    fs::{self, File},
    time::Duration,
};

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::{
    harness::{FakeJob, Manager, Ran, TOKEN, World, wait_until},
    scene::{assert_has, machine},
};

const ORIGIN: &str = "--origin 2027-01-04T00:00:00Z";

/// In the test's folder, with no config named by the environment.
fn run(world: &World, line: &str) -> Ran {
    let mut command = world.spotrunner(&line.split(' ').collect::<Vec<_>>());
    world.complete(command.current_dir(world.path("")).env_remove("CONFIG_FILE").env("TZ", "Asia/Tokyo"))
}

#[track_caller]
fn json(world: &World, line: &str) -> Value {
    let ran = run(world, &format!("{line} --json"));
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    serde_json::from_str(&ran.stdout).unwrap()
}

#[track_caller]
fn refuses(world: &World, line: &str, parts: &[&str]) {
    let ran = run(world, line);
    assert!(ran.code != 0 && ran.stdout.is_empty(), "{}", ran.stdout);
    assert_has(&ran.stderr, parts);
}

fn write_trace(world: &World, jobs: impl IntoIterator<Item = (f64, f64)>) {
    let rows: String = jobs.into_iter().map(|(at, duration)| format!("{at},{duration}\n")).collect();
    fs::write(world.path("trace.csv"), format!("queued_at,duration_seconds\n{rows}")).unwrap();
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

/// Compares a replay with what the daemon did for these jobs. Returns the time of a boot.
fn replays_alike(world: &World, manager: &Manager, ids: &[u64]) -> f64 {
    wait_until("every job to be in the history", || json(world, "history").as_array().unwrap().len() == ids.len());
    // The fake's own clock says how long each job was queued, and the history when it then had a builder.
    let (history, start) = (json(world, "history"), world.gitlab.job(ids[0]).queued_at);
    let moment = |value: &Value| value.as_str().unwrap().parse::<DateTime<Utc>>().unwrap();
    let (mut jobs, mut waits) = (Vec::new(), Vec::new());
    for entry in history.as_array().unwrap() {
        let record = world.gitlab.job(entry["id"].as_u64().unwrap());
        let taken = (moment(&entry["placed_at"]) - moment(&entry["taken_at"])).as_seconds_f64();
        waits.push((record.taken_at.unwrap() - record.queued_at).as_secs_f64() + taken);
        // Each a moment after the last, to keep their order.
        let arrival = (record.queued_at - start).as_secs_f64() + (record.id - ids[0]) as f64 / 100.0;
        jobs.push((arrival, number(&entry["duration_seconds"])));
    }
    write_trace(world, jobs);
    let boot = manager.metric("boot_seconds_sum", "") / manager.metric("boot_seconds_count", "");
    let result = &json(world, &format!("simulate -c config.toml --trace trace.csv --boot {boot}"))["results"][0];
    assert_eq!(result["vms_created"], world.google.compute.all_vms_ever().len(), "{result}");
    assert_eq!(result["peak_vms"], world.google.compute.most_vms(), "{result}");
    let (real, replayed) = (waits.iter().sum::<f64>() / waits.len() as f64, number(&result["wait_mean_seconds"]));
    // The daemon also polls once a second. Another rule for a burst would be off by a boot or more.
    assert!((real - replayed).abs() < boot / 2.0 && replayed > boot / 3.0, "{waits:?}, and {result}");
    println!("A boot of {boot:.2} s; mean waits of {real:.2} s in the daemon and {replayed:.2} s replayed");
    boot
}

#[test]
fn a_replay_of_jobs_that_share_builders_makes_as_many_vms_and_waits_alike() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.boot_time = Duration::from_secs(4));
    let config = world.pool(&[], "IdleCount = 1\nIdleTime = 600\n[runners.spotrunner]\njobs_per_builder = 2");
    let manager = world.start(&config.replace("concurrent = 4", "concurrent = 7"));
    manager.has_builders("idle", 1);
    // Two jobs take the spare, and five boot three builders.
    let mut ids = world.gitlab.enqueue_all(vec![world.held_job("all"); 7]).unwrap();
    ids.iter().for_each(|id| world.prints(*id, "started"));
    manager.has_builders("idle", 1);
    world.release("all");
    ids.iter().for_each(|id| drop(world.succeeded(*id)));
    ids.push(world.passes_a_job());
    replays_alike(&world, &manager, &ids);
    let report = json(&world, "simulate -c config.toml --trace trace.csv --boot 4");
    assert_eq!(report["results"][0]["vms_created"], 5);
    assert_has(&report["notes"].to_string(), &["does not model them slowing each other"]);
}

#[test]
fn a_replay_of_the_daemons_own_jobs_makes_as_many_vms_and_waits_alike() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.boot_time = Duration::from_secs(4));
    let manager = world.start(&world.pool(&[], "IdleCount = 1\nIdleTime = 600"));
    manager.has_builders("idle", 1);
    // One job takes the spare, three boot their own, and the fifth waits for `concurrent`.
    let mut ids = world.gitlab.enqueue_all(["a", "b", "c", "d", "e"].map(|name| world.held_job(name))).unwrap();
    ids[..4].iter().for_each(|id| world.prints(*id, "started"));
    manager.has_builders("idle", 1);
    ["a", "b", "c", "d", "e"].into_iter().for_each(|name| world.release(name));
    ids.iter().for_each(|id| drop(world.succeeded(*id)));
    // These find warm builders.
    let made = world.google.compute.all_vms_ever().len();
    manager.has_builders("idle", made as u32);
    ids.extend(world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 2]).unwrap());
    let boot = replays_alike(&world, &manager, &ids);

    assert_eq!(json(&world, "simulate -c config.toml")["boot_source"], "assumed", "no builder has ended yet");
    assert_eq!(run(&world, "drain --wait").code, 0);
    wait_until("the builders to be in the history", || json(&world, "history --builders")[made - 1].is_object());
    let own = json(&world, "simulate -c config.toml");
    assert!((number(&own["boot_seconds"]) - boot).abs() < 0.1 && own["results"][0]["jobs"] == 7, "{own}");
    fs::write(world.path("export.csv"), run(&world, "history").stdout).unwrap();
    let exported = json(&world, "simulate -c config.toml --trace export.csv");
    assert_eq!(exported["results"], own["results"]);
}

#[test]
fn configs_and_rules_are_compared_in_a_table_as_json_and_on_a_page() {
    let world = World::new();
    let prices = "[spotrunner.prices.spot]\nn2-standard-2 = 2\n";
    world.write_config(&(world.pool(&["google-machine-type=n2-standard-2"], "IdleCount = 1") + prices));
    let local = world.runner_as("<b>local", TOKEN, "shell");
    fs::write(world.path("<i>.toml"), world.pool(&[], "") + &local).unwrap();
    write_trace(&world, [(0.0, 3600.0); 3]);
    let line = "simulate --config config.toml --config <i>.toml --trace trace.csv --rules spotrunner,docker-machine";

    let results = &json(&world, line)["results"];
    let column = |key: &str| [0, 1, 2, 3].map(|row| number(&results[row][key]));
    assert_eq!((column("wait_mean_seconds"), column("wait_p95_seconds")), ([30., 45., 45., 45.], [45., 90., 45., 45.]));
    assert_eq!([column("jobs"), column("busy_vm_hours"), column("peak_vms")], [[3.; 4], [3.; 4], [4., 4., 3., 3.]]);
    assert_eq!((column("spare_vm_hours")[2], &results[2]["cost"]), (0.0375, &Value::Null));
    assert!((number(&results[0]["cost"]) - 2.0 * column("total_vm_hours")[0]).abs() < 0.01);

    let text = run(&world, &format!("{line} --html page.html")).stdout;
    assert_has(&text, &["3 jobs of trace.csv", "45 s, as assumed", "30.0 s", "docker-machine", "USD", "no jobs here"]);
    let page = fs::read_to_string(world.path("page.html")).unwrap();
    assert_has(&page, &["&lt;i&gt;.toml under docker-machine", "&lt;b&gt;local", "30.0 s"]);
    assert_eq!(page.matches("<svg").count(), 8);
    ["<script", "src=", "http:", "https:", "<b>", TOKEN]
        .iter()
        .for_each(|text| assert!(!page.contains(text), "{text}"));
}

#[test]
fn bad_input_is_refused_with_its_cause_and_nothing_is_overwritten() {
    let world = World::new();
    world.write_config(&world.pool(&[], ""));
    fs::write(world.path("local.toml"), world.runner("shell")).unwrap();
    fs::write(world.path("bad.csv"), "queued_at;duration_seconds\r\n1;2\r\n3;soon\r\n").unwrap();
    File::create(world.path("huge.csv")).unwrap().set_len(1 << 40).unwrap();
    write_trace(&world, [(0.0, 1.0)]);
    let cases: [(&str, &[&str]); 9] = [
        ("--trace bad.csv", &["bad.csv", "row 3", "\"soon\""]),
        ("--trace huge.csv", &["limit of 256 MiB"]),
        ("--trace none.csv", &["none.csv", "No such file"]),
        ("--boot 5", &["history", "give --trace"]),
        ("--trace trace.csv --boot -1", &["from 0 to 3600"]),
        ("--trace trace.csv --preemption-rate 5", &["from 0 to 1"]),
        ("--trace trace.csv --pool other", &["\"other\""]),
        ("--trace trace.csv -c local.toml", &["local.toml has no pool"]),
        ("--trace trace.csv --html ./trace.csv", &["would overwrite"]),
    ];
    cases.iter().for_each(|(flags, parts)| refuses(&world, &format!("simulate -c config.toml {flags}"), parts));
    refuses(&world, "tune --trace trace.csv --mean-wait 20s", &["too short to tell", "1 job over"]);
    refuses(&world, "tune --trace trace.csv --mean-wait 20s --output config.toml", &["overwrites nothing"]);
    refuses(&world, "tune --trace trace.csv", &["--mean-wait", "--p95-wait"]);
    assert!(!world.path("state").exists());
}

#[test]
fn what_tune_prints_passes_check_and_replays_to_its_figures() {
    let world = World::new();
    // Three jobs an hour, from 9 to 19 in Tokyo.
    let hours = (0..12 * 24).filter(|hour| hour % 24 < 10);
    write_trace(&world, hours.flat_map(|hour| [(f64::from(hour * 3600 + 100 + hour * 7919 % 3000), 300.0); 3]));
    let trace = format!("--trace trace.csv {ORIGIN}");
    let replays_alike = |config: &str, report: &Value| {
        assert_eq!(json(&world, &format!("check -c {config}"))["usable"], true);
        let split = report["split_at"].as_str().unwrap();
        for (part, flags) in
            [("earlier", format!(" --until {split}")), ("later", format!(" --from {split}")), ("whole", "".into())]
        {
            let result = &json(&world, &format!("simulate -c {config} {trace}{flags}"))["results"][0];
            report[part].as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&result[key], value, "{key}"));
        }
    };

    let (printed, report) =
        (run(&world, &format!("tune --mean-wait 2s {trace}")), json(&world, &format!("tune --mean-wait 2s {trace}")));
    assert_has(
        &printed.stdout,
        &["target of 2.0 s is met", "Wait against cost", "Timezone = \"Asia/Tokyo\"", "% fewer"],
    );
    assert_has(&printed.stderr, &["Step 1 of 3", "Step 3 of 3"]);
    assert!(printed.stdout.ends_with(report["toml"].as_str().unwrap()));
    fs::write(world.path("printed.toml"), &printed.stdout).unwrap();
    replays_alike("printed.toml", &report);

    let head = format!("concurrent = 4\n{}limit = 3\n", world.runner("docker+machine"));
    world.write_config(&(head.clone() + &machine(&[], "IdleCount = 3\nIdleScaleFactor = 0.5\nMaxBuilds = 4")));
    let before = fs::read(world.path("config.toml")).unwrap();
    let report = json(&world, &format!("tune --p95-wait 10 -c config.toml {trace} --pool test --output copy.toml"));
    assert!(report["verdict"] == "met" && number(&report["present_on_later"]["wait_p95_seconds"]) > 10.0, "{report}");
    replays_alike("copy.toml", &report);
    let keys = report["toml"].as_str().unwrap().replace("[runners.machine]\n", "MaxBuilds = 4\n");
    fs::write(world.path("pasted.toml"), head + &machine(&[], &keys)).unwrap();
    replays_alike("pasted.toml", &report);
    assert_eq!(fs::read(world.path("config.toml")).unwrap(), before);

    world.write_config(&world.autoscaler("instance", "capacity_per_instance = 2\npolicy = [{ idle_count = 9 }]"));
    let report = json(&world, &format!("tune --p95-wait 10 -c config.toml {trace} --pool test --output policies.toml"));
    replays_alike("policies.toml", &report);
    fs::write(
        world.path("pasted.toml"),
        world.autoscaler("instance", "capacity_per_instance = 2") + report["toml"].as_str().unwrap(),
    )
    .unwrap();
    replays_alike("pasted.toml", &report);

    fs::write(world.path("narrow.toml"), world.runner("docker+machine") + &machine(&[], "")).unwrap();
    refuses(&world, &format!("tune --mean-wait 20s -c narrow.toml {trace}"), &["cannot be met", "concurrent = 1"]);
}

#[test]
fn a_long_wait_is_put_down_to_its_limit() {
    let world = World::new();
    write_trace(&world, [(0.0, 600.0); 8]);
    let pool = world.pool(&[], "IdleTime = 600");
    for (config, setting) in
        [(pool.replace("[runners.machine]", "limit = 2\n[runners.machine]"), "limit = 2"), (pool, "concurrent = 4")]
    {
        world.write_config(&config);
        let line = "simulate -c config.toml --trace trace.csv --boot 0";
        let result = &json(&world, line)["results"][0];
        assert_eq!(result["wait_seconds_by_limit"], serde_json::json!({ setting: result["wait_mean_seconds"] }));
        assert_has(&run(&world, line).stdout, &[&format!("behind {setting}")]);
    }
}

#[test]
fn tune_says_first_that_its_advice_costs_more_and_gives_ranges_that_hold_the_following_days() {
    let world = World::new();
    world.write_config(&(world.pool(&[], "") + "[spotrunner.prices.spot]\nn1-standard-1 = 2\n"));
    let (mut random, mut at) = (fastrand::Rng::with_seed(1), 0.0);
    let mut arrive = || {
        at -= 900.0 * (1.0 - random.f64()).ln();
        (at, 300.0)
    };
    write_trace(&world, std::iter::repeat_with(&mut arrive).take_while(|(at, _)| *at < 8.0 * 86_400.0));
    let (trace, cut) = (format!("--trace trace.csv {ORIGIN}"), "2027-01-10T00:00:00Z");
    let line = format!("tune --mean-wait 20s -c config.toml {trace} --until {cut}");
    let printed = run(&world, &line).stdout;
    assert!(printed.starts_with("# These settings cost "), "{printed}");
    assert_has(&printed, &["# Now: ", "# After: ", " USD and ", "five times in six"]);

    let report = json(&world, &format!("{line} --output tuned.toml"));
    assert!(
        report["costs_more"] == true
            && number(&report["after"]["cost_per_day"]) > number(&report["now"]["cost_per_day"])
    );
    let following = &json(&world, &format!("simulate -c tuned.toml {trace} --from {cut}"))["results"][0];
    for (key, figure) in [
        ("wait_range_seconds", number(&following["wait_mean_seconds"])),
        ("cost_range_per_day", number(&following["cost"]) / 2.0),
    ] {
        let (low, high) = (number(&report[key][0]), number(&report[key][1]));
        assert!(low < figure && figure < high && high - low < figure, "{key}: {figure} and {report}");
    }
}
