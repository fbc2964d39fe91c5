//! `doctor` on a pool that has an instance group.

use serde_json::json;

use super::{Diagnosis, healthy};
use crate::{autoscaler::with_own_key, scene::ZONE};

#[test]
fn what_the_group_still_has_is_named_with_the_commands_that_empty_it() {
    let world = healthy();
    let config = world.autoscaler("docker-autoscaler", "");
    let empty = world.diagnose(&config);
    empty.exits(0).has("ok", "group", &["is empty", "instanceTemplates/first"]).has("ok", "machine type", &["n2-"]);

    let selections = json!({ "arm": { "machineTypes": ["t2a-standard-2"], "disks": [{ "boot": true }] } });
    let more = json!({
        "targetSize": 2,
        "targetStoppedSize": 1,
        "status": { "autoscaler": "projects/builds/zones/europe-north1-a/autoscalers/ci" },
        "instanceFlexibilityPolicy": { "instanceSelections": selections },
    });
    world.set_group(ZONE, more);
    let gcloud = |verb, flags| {
        format!("gcloud compute instance-groups managed {verb} ci --project=builds --zone={ZONE}{flags}\n")
    };
    let commands = gcloud("stop-autoscaling", "")
        + &gcloud("resize", " --size=0")
        + &gcloud("update", " --stopped-size=0 --suspended-size=0");
    world.diagnose(&config).exits(0).has("warning", "group", &["3 VMs and an autoscaler", &commands, "not used: arm"]);
}

#[test]
fn a_group_that_is_missing_or_may_not_be_read_fails() {
    let world = healthy();
    let config = world.autoscaler("instance", "");
    world.diagnose(&config.replace("'ci'", "'other'")).exits(1).has(
        "failed",
        "placements",
        &["other in", "plugin_config"],
    );
    world.google.account.rights.change(|terms| terms.revoked = vec!["compute.instanceGroupManagers.get".into()]);
    world.diagnose(&config).exits(1).has("failed", "placements", &["compute.instanceGroupManagers.get"]);
}

#[test]
fn an_instance_builder_is_tried_with_the_runners_own_credentials() {
    let world = healthy();
    world.write_config(&with_own_key(&world, &world.autoscaler("instance", "")));
    let mut doctor = world.spotrunner(&["doctor", "--boot", "--rehearse"]);
    Diagnosis::of(&world, doctor.arg(world.path("vms")))
        .exits(0)
        .has("ok", "credentials", &["manager@sandbox", "own.json"])
        .has("ok", "job", &["in the builder's shell"])
        .has("ok", "delete", &["nothing is left"]);
}
