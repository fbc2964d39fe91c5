//! Finance's questions: who spent what, on all managers, at today's prices.

use std::fs;

use serde_json::Value;

use crate::{
    admin::Api,
    harness::{Manager, World},
    scene::assert_has,
};

const PRICES: &str = "spotrunner.prices = { spot.n1-standard-1 = 3600, standard.n1-standard-1 = 14400 }\n";

/// Has run the jobs, and has no builder left.
fn manager_after(world: &World, id: &str, jobs: &[(&str, &str)]) -> Manager {
    let manager =
        world.start(&format!("spotrunner.manager_id = {id:?}\n{PRICES}{}", world.pool(&[], "IdleTime = 600")));
    for (project, name) in jobs {
        world.succeeded(world.enqueue(world.job_of(project).named(*name)));
    }
    world.output_of("drain --wait");
    manager
}

fn names(cost: &Value) -> Vec<&str> {
    let mut names = Vec::from_iter(cost["rows"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()));
    names.sort();
    names
}

#[test]
fn cost_is_grouped_shared_out_exported_and_summed_over_managers() {
    let (world, other) = (World::new(), World::new());
    let first = manager_after(&world, "first", &[("web/shop", "=build"), ("data/etl", "test")]);
    let second = manager_after(&other, "second", &[("web/blog", "test")]);
    assert_eq!(names(&world.json_of("cost --by group")), ["(no project)", "data", "web"]);
    assert_eq!(names(&world.json_of("cost --by job --share-idle")), ["data/etl: test", "web/shop: =build"]);
    assert_has(&world.output_of("cost --by pool"), &["STANDARD", "Spot saved"]);

    let number = |value: &Value| value.as_f64().unwrap();
    let own = world.json_of("cost");
    let total = number(&own["total"]["money"]["total"]);
    assert!((number(&own["spot_saving"]) - 3.0 * total).abs() < 1e-6, "{own}");
    let sheet = world.output_of("cost --by job --share-idle --csv");
    assert_has(&sheet, &["project,job,busy_vm_hours,", "\nweb/shop,'=build,"]);
    let in_sheet: f64 = sheet.lines().skip(1).map(|row| row.split(',').nth(12).unwrap().parse::<f64>().unwrap()).sum();
    assert!((in_sheet - total).abs() < 0.001, "{sheet}");

    let at = |world: &World, manager| {
        format!(
            "--url {} --token-file {}",
            Api::of(world, manager).address,
            world.path("state/read-only.token").display()
        )
    };
    let (here, there) = (at(&world, &first), at(&other, &second));
    let sum = world.json_of(&format!("cost --by group --share-idle {here} {there}"));
    assert_eq!(names(&sum), ["data", "web"]);
    let more = number(&other.json_of("cost")["total"]["money"]["total"]);
    assert!((number(&sum["total"]["money"]["total"]) - total - more).abs() < 1e-6, "{sum}");
    drop(second);
    for (flags, cause) in
        [(format!("{here} {here}"), "give each once"), (format!("{here} {there}"), "no manager answers")]
    {
        let ran = world.complete(world.spotrunner(&["cost"]).args(flags.split(' ')));
        assert!(ran.code == 1 && ran.stdout.is_empty() && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn prices_are_googles_for_each_region_and_can_be_pasted_into_the_config() {
    let world = World::new();
    let config = world
        .pool(&["google-zone=europe-west4-a", "google-machine-type=n2-standard-2", "google-no-service-account"], "");
    world.write_config(&config);
    let toml = world.output_of("prices --currency eur");
    let tables =
        [("north1.spot", "0.014"), ("north1.standard", "0.056"), ("west4.spot", "0.021"), ("west4.standard", "0.084")];
    for (table, price) in tables {
        assert_has(&toml, &[&format!("regions.europe-{table}]\n    n2-standard-2 = {price}000\n")]);
    }
    world.write_config(&(config.clone() + &toml));
    world.output_of("check --strict");
    fs::write(world.path("trace.csv"), "queued_at,duration_seconds\n0,360000\n").unwrap();
    let replayed = &world.json_of(&format!("simulate --trace {}", world.path("trace.csv").display()))["results"][0];
    assert!(replayed["cost"] == 1.4 && replayed["currency"] == "EUR", "{replayed}");

    world.write_config(&config.replace("n2-standard-2", "t2d-standard-2"));
    let ran = world.complete(&mut world.spotrunner(&["prices"]));
    assert!(ran.code == 3 && ran.stderr.contains("no spot price that fits t2d-standard-2"), "{}", ran.stderr);
}
