//! Quota against the most VMs that the file allows.

use serde_json::json;

use super::healthy;
use crate::{
    harness::{TOKEN, World},
    scene::machine,
};

/// A pool of Spot VMs in europe-north1.
fn pool(world: &World, name: &str, limit: u32, options: &[&str], keys: &str) -> String {
    format!("{}limit = {limit}\n{}", world.runner_as(name, TOKEN, "docker+machine"), machine(options, keys))
}

#[test]
fn pools_that_share_a_region_add_up_in_their_own_series_quota() {
    let world = healthy();
    let config = [
        pool(
            &world,
            "a",
            10,
            &["google-machine-type=n2-standard-4", "google-disk-type=pd-ssd", "google-disk-size=50"],
            "",
        ),
        pool(
            &world,
            "b",
            2,
            &["google-machine-type=n2-standard-8", "google-disk-type=pd-balanced", "google-disk-size=10"],
            "",
        ),
        pool(
            &world,
            "c",
            3,
            &[
                "google-machine-type=e2-standard-2",
                "google-use-internal-ip-only",
                "google-disk-type=pd-standard",
                "google-disk-size=10",
            ],
            "",
        ),
    ]
    .concat();
    let exact = [
        ("N2_CPUS", 56, 0),
        ("CPUS", 6, 0),
        ("SSD_TOTAL_GB", 520, 0),
        ("DISKS_TOTAL_GB", 30, 0),
        ("IN_USE_ADDRESSES", 12, 0),
        ("INSTANCES", 15, 0),
    ];
    world.set_quotas(&exact);
    world.diagnose(&config).exits(0).has("ok", "quota", &["CPUS_ALL_REGIONS: the file needs up to 62 of 1000"]);

    world.set_quotas(&exact.map(|(metric, limit, _)| (metric, limit - 1, 2)));
    let diagnosis = world.diagnose(&config);
    for (metric, need, _) in exact {
        let request =
            format!("--quota-id={}-per-project-region --preferred-value={} ", metric.replace('_', "-"), need + 2);
        diagnosis.exits(1).has(
            "failed",
            "quota",
            &[&format!("{metric} in europe-north1: the file needs up to {need} "), &request],
        );
    }
    world.set_quotas(&[("N2_CPUS", 56, 4)]);
    world.diagnose(&config).exits(0).has("warning", "quota", &["with 4 in use"]);
}

#[test]
fn spot_vms_draw_on_preemptible_quota_where_there_is_any() {
    let world = healthy();
    let config =
        pool(&world, "a", 10, &["google-machine-type=n2-standard-4"], "[runners.spotrunner]\non_demand_limit = 2");
    world.set_quotas(&[("PREEMPTIBLE_CPUS", 40, 0), ("N2_CPUS", 8, 0)]);
    world.diagnose(&config).exits(0).has(
        "ok",
        "quota",
        &["PREEMPTIBLE_CPUS in europe-north1: the file needs up to 40 ", "up to 8 of 8"],
    );
    world.set_quotas(&[("PREEMPTIBLE_CPUS", 39, 0), ("N2_CPUS", 7, 0)]);
    world.diagnose(&config).exits(1).has("failed", "quota", &["PREEMPTIBLE_CPUS"]).has(
        "warning",
        "quota",
        &["N2_CPUS", "fall back"],
    );
    world.set_quotas(&[("N2_CPUS", 39, 0)]);
    world.diagnose(&config).exits(1).has("failed", "quota", &["N2_CPUS in europe-north1: the file needs up to 40 "]);
}

#[test]
fn newer_series_have_their_limit_in_cloud_quotas() {
    let world = healthy();
    let n4 = |limit| pool(&world, "a", limit, &["google-machine-type=n4-standard-4", "google-zone=europe-west1-b"], "");
    world.diagnose(&n4(6)).exits(0).has(
        "ok",
        "quota",
        &["N4 in europe-north1: the file needs up to 24 of 24", "of 200", "HDB_TOTAL_GB"],
    );
    let request = "--quota-id=CPUS-PER-VM-FAMILY-per-project-region --preferred-value=28 --email=YOUR_ADDRESS --dimensions=region=europe-north1,vm_family=N4";
    world.diagnose(&n4(7)).exits(1).has("failed", "quota", &[request]);
    world.diagnose(&pool(&world, "a", 1, &["google-machine-type=c4-standard-4"], "")).has(
        "failed",
        "quota",
        &["C4", "4 of 0"],
    );
    world.google.account.rights.change(|terms| terms.disabled_apis = vec!["cloudquotas".into()]);
    world.diagnose(&n4(6)).exits(3).has("unchecked", "quota", &["services enable cloudquotas.googleapis.com"]);
}

#[test]
fn a_quota_that_google_does_not_list_is_not_passed() {
    let world = healthy();
    let config = pool(&world, "a", 3, &["google-accelerator=count=2,type=nvidia-tesla-t4"], "");
    world.diagnose(&config).exits(3).has(
        "unchecked",
        "quota",
        &["NVIDIA_T4_GPUS in europe-north1 is not listed", "up to 6"],
    );
    world.set_quotas(&[("NVIDIA_T4_GPUS", 1, 0), ("PREEMPTIBLE_NVIDIA_T4_GPUS", 6, 0)]);
    world.diagnose(&config).exits(0);
}

#[test]
fn a_quota_that_refuses_only_the_default_disk_is_a_warning() {
    let world = healthy();
    let config = |options| pool(&world, "a", 10, options, "");
    world.set_quotas(&[("SSD_TOTAL_GB", 100, 0)]);
    world.diagnose(&config(&[])).exits(0).has("warning", "quota", &["SSD_TOTAL_GB", "up to 300 ", "slower or smaller"]);
    world.diagnose(&config(&["google-disk-type=pd-ssd"])).exits(0);
    world.set_quotas(&[("SSD_TOTAL_GB", 99, 0)]);
    world.diagnose(&config(&["google-disk-type=pd-ssd"])).exits(1).has("failed", "quota", &["SSD_TOTAL_GB"]);
}

#[test]
fn gpus_also_count_against_the_quota_for_all_regions() {
    let world = healthy();
    world.set_quotas(&[("NVIDIA_T4_GPUS", 6, 0)]);
    let none = json!({ "metric": "GPUS_ALL_REGIONS", "limit": 0.0, "usage": 0.0 });
    world.google.compute.change(|conditions| conditions.global_quotas.push(none));
    world.diagnose(&pool(&world, "a", 3, &[], "")).exits(0);
    world.diagnose(&pool(&world, "a", 3, &["google-accelerator=count=2,type=nvidia-tesla-t4"], "")).exits(1).has(
        "failed",
        "quota",
        &["GPUS_ALL_REGIONS: the file needs up to 6 of 0", "--quota-id=GPUS-ALL-REGIONS-per-project "],
    );
}

#[test]
fn each_size_must_be_offered_and_fit_its_quota() {
    let world = healthy();
    let config = pool(
        &world,
        "a",
        10,
        &["google-machine-type=e2-standard-2"],
        "[runners.spotrunner]\nsizes.large = ['n2-standard-16']",
    );
    world.diagnose(&config).has("ok", "sizes", &["large is n2-standard-16"]).has(
        "ok",
        "quota",
        &["N2_CPUS", "up to 160"],
    );
    world.set_quotas(&[("N2_CPUS", 24, 0)]);
    world.diagnose(&config).exits(0).has("warning", "quota", &["N2_CPUS", "every job gets the size"]);
    world.set_quotas(&[("N2_CPUS", 8, 0)]);
    world.diagnose(&config).exits(1).has("failed", "quota", &["Not one builder of the size large fits"]);
    world.google.compute.change(|conditions| conditions.unknown.push("n2-standard-16".into()));
    world.diagnose(&config).exits(1).has("failed", "machine type", &["another type for the size large"]);
}
