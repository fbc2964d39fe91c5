//! The checks that make nothing.

use axum::http::StatusCode;
use serde_json::json;
use spotrunner_sandbox::{
    Account, Terms,
    compute::{Call, CloudFault},
};

use super::{Diagnosis, healthy};
use crate::{
    buckets::{SECRET_KEY, ask},
    harness::{FakeJob, Status, TOKEN, World},
    scene::{assert_has, machine},
};

const MEMBER: &str = "--member=serviceAccount:manager@sandbox.iam.gserviceaccount.com";
const KEYLESS_BUCKET: &str = "[runners.cache]\nType = \"gcs\"\n[runners.cache.gcs]\nBucketName = \"caches\"\n";

impl World {
    /// Anything that was changed before is put back.
    fn set_terms(&self, change: impl FnOnce(&mut Terms)) {
        self.google.account.rights.change(|terms| {
            *terms = Terms::default();
            change(terms);
        });
    }

    /// With the credentials of the manager's VM.
    fn diagnose_keyless(&self) -> Diagnosis {
        Diagnosis::of(self, self.spotrunner(&["doctor"]).env_remove("GOOGLE_APPLICATION_CREDENTIALS"))
    }
}

#[test]
fn a_sound_project_passes_with_the_listed_permissions_and_is_left_as_it_was() {
    let world = healthy();
    let job = world.enqueue(FakeJob::new(["true"]));
    world.write_config(&world.pool(&[], &world.bucket("")));
    world.grant_only(&world.listed_permissions(&["required", "optional", "doctor"]));
    let ran = world.complete(&mut world.spotrunner(&["doctor"]));
    assert_eq!((ran.code, ran.stderr.as_str()), (0, ""), "{}", ran.stdout);
    let checks = [
        "credentials",
        "token",
        "permissions",
        "policies",
        "image",
        "zone",
        "machine type",
        "subnet",
        "cache",
        "quota",
    ];
    for check in checks {
        assert_has(&ran.stdout, &[&format!("\n  ok         {check} ")]);
    }
    assert_has(&ran.stdout, &[Account::EMAIL, "\nRunner test\n", "\nProject builds\n", "\nPassed: "]);
    assert_eq!(world.google.storage.answers(), ["GET 404", "PUT 200", "GET 200", "DELETE 204"]);
    assert_eq!((world.google.storage.objects().len(), world.google.compute.all_vms_ever().len()), (0, 0));
    assert_eq!((world.gitlab.job(job).status, world.path("state").exists()), (Status::Pending, false));
}

#[test]
fn each_missing_permission_is_found_and_comes_with_a_grant() {
    let world = healthy();
    world.write_config(&world.pool(&[], KEYLESS_BUCKET));
    for permission in world.listed_permissions(&["required"]) {
        world.set_terms(|terms| terms.revoked = vec![permission.clone()]);
        let diagnosis = world.diagnose_keyless();
        let (check, grant) = match permission.as_str() {
            "iam.serviceAccounts.signBlob" => ("cache", "--role=roles/iam.serviceAccountTokenCreator"),
            name if name.starts_with("storage.") => {
                ("cache", "gcloud storage buckets add-iam-policy-binding gs://caches ")
            }
            "iam.serviceAccounts.actAs" => ("permissions", "add-iam-policy-binding 1234-compute@developer."),
            "compute.images.useReadOnly" => ("permissions", "gcloud projects add-iam-policy-binding cos-cloud "),
            name if name.contains("subnetworks") => {
                ("permissions", "binding default --project=builds --region=europe-north1 ")
            }
            _ => ("permissions", "gcloud projects add-iam-policy-binding builds "),
        };
        let named = if check == "cache" { "gs://caches" } else { &permission };
        diagnosis.exits(1).has("failed", check, &[named, grant, MEMBER]);
    }
    world.set_terms(|terms| terms.revoked = vec!["compute.instances.stop".into(), "storage.objects.list".into()]);
    world.diagnose_keyless().exits(0).has("warning", "permissions", &["instances.stop"]).has(
        "warning",
        "cache",
        &["403"],
    );
}

#[test]
fn a_missing_scope_is_not_taken_for_a_missing_role() {
    let world = healthy();
    world.write_config(&world.pool(&[], KEYLESS_BUCKET));
    let widen = "gcloud compute instances set-service-account manager --project=sandbox --zone=europe-north1-a \
                 --service-account=manager@sandbox.iam.gserviceaccount.com --scopes=cloud-platform\n";
    for scope in ["devstorage.read_only", "compute.readonly"] {
        world.set_terms(|terms| terms.scopes = vec![scope.into()]);
        let diagnosis = world.diagnose_keyless();
        diagnosis.exits(1).has("failed", "credentials", &[scope, "a missing scope", widen]).has(
            "unchecked",
            "project",
            &[],
        );
        assert!(!json!(diagnosis.checks).to_string().contains("--role"));
    }
    // Enough for docker-machine and for builders, but not for asking IAM or signing.
    world.set_terms(|terms| terms.scopes = vec!["compute".into()]);
    world.diagnose_keyless().has("ok", "zone", &[]).has("unchecked", "permissions", &[widen]).has(
        "failed",
        "cache",
        &[widen],
    );
    // A key file's tokens do not depend on the VM's scopes.
    world.diagnose(&world.pool(&[], "")).exits(0);
}

#[test]
fn a_grant_on_the_resource_alone_counts_and_is_never_called_missing_when_it_cannot_be_seen() {
    let world = healthy();
    let subnet = "google-subnetwork=projects/host/regions/europe-north1/subnetworks/shared";
    let config = world.pool(&[subnet, "google-service-account=builder@builds.iam.gserviceaccount.com"], "");
    let narrow =
        ["compute.subnetworks.use", "iam.serviceAccounts.actAs", "compute.images.useReadOnly"].map(String::from);
    world.set_terms(|terms| terms.on_resource_alone = narrow.to_vec());
    world.diagnose(&config).exits(0).has("ok", "permissions", &["subnetwork shared", "service account builder@"]);

    world.google.account.rights.change(|terms| {
        (terms.revoked, terms.disabled_apis) = (vec!["compute.subnetworks.list".into()], vec!["iam".into()]);
    });
    let fixes = ["add-iam-policy-binding host ", "gcloud services enable iam.googleapis.com --project=1234"];
    world.diagnose(&config).exits(3).has("unchecked", "permissions", &fixes);

    world.google.account.rights.change(|terms| terms.revoked.push("compute.projects.get".into()));
    let in_own_project = world.diagnose(&world.pool(&[], ""));
    in_own_project.exits(3).has("unchecked", "permissions", &["subnetwork default", "default service account"]);

    world.set_terms(|terms| terms.disabled_apis = vec!["iam".into()]);
    world.diagnose(&config).exits(0);
}

#[test]
fn what_cannot_be_checked_does_not_pass() {
    let world = healthy();
    let config = world.pool(&[], "");
    world.set_terms(|terms| terms.disabled_apis = vec!["cloudresourcemanager".into()]);
    world.diagnose(&config).exits(3).has(
        "unchecked",
        "permissions",
        &["services enable cloudresourcemanager.googleapis.com"],
    );
    world.set_terms(|terms| terms.revoked = vec!["orgpolicy.policy.get".into(), "compute.regions.get".into()]);
    let diagnosis = world.diagnose(&config);
    diagnosis.exits(3).has("unchecked", "policies", &["roles/orgpolicy.policyViewer"]);
    diagnosis.has("unchecked", "zone", &["roles/compute.viewer"]).has("unchecked", "quota", &["compute.regions.get"]);
    world.set_terms(|terms| terms.disabled_apis = vec!["compute".into()]);
    world.diagnose(&config).exits(1).has("failed", "project", &["services enable compute.googleapis.com"]);

    world.set_terms(|_| {});
    world.google.compute.fail(Call::Image, CloudFault::RateLimited, 2);
    world.diagnose(&config).exits(0);
    world.google.compute.fail(Call::Image, CloudFault::Unavailable, 3);
    world.diagnose(&config).exits(3).has("unchecked", "image", &["503"]);

    let mut doctor = world.spotrunner(&["doctor"]);
    doctor.env_remove("GOOGLE_APPLICATION_CREDENTIALS").env("GCE_METADATA_HOST", "127.0.0.1:9");
    Diagnosis::of(&world, &mut doctor).exits(1).has("failed", "credentials", &["Connection refused"]);

    std::fs::write(world.path("key.json"), "{}").unwrap();
    world.diagnose(&config).exits(1).has("failed", "credentials", &["GOOGLE_APPLICATION_CREDENTIALS"]).has(
        "ok",
        "token",
        &[],
    );
}

#[test]
fn with_another_compute_engine_google_itself_is_not_asked() {
    let world = healthy();
    world.write_config(&world.pool(&[], ""));
    let mut doctor = world.spotrunner(&["doctor"]);
    // Should a call leave all the same, it ends at this test's own server.
    doctor.env("HTTPS_PROXY", world.google.storage.url());
    let variable = "CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER";
    Diagnosis::of(&world, doctor.env_remove(variable)).exits(3).has(
        "unchecked",
        "permissions",
        &[variable, "not asked"],
    );
    assert_eq!(world.google.storage.answers(), [""; 0]);
}

#[test]
fn organisation_policies_fail_only_where_they_stop_a_builder() {
    let world = healthy();
    let (config, enforced) = (world.pool(&[], ""), json!({ "enforce": true }));
    let under = |policies: &[(&str, &serde_json::Value)], config: &str| {
        world.set_terms(|terms| {
            terms.policies = policies.iter().map(|&(name, rule)| (name.into(), rule.clone())).collect()
        });
        world.diagnose(config)
    };
    let trusting = |project: &str| json!({ "values": { "allowedValues": [format!("projects/{project}")] } });
    let no_addresses = ("compute.vmExternalIpAccess", &json!({ "denyAll": true }));
    for policy in [
        ("compute.requireOsLogin", &enforced),
        ("compute.managed.requireOsLogin", &enforced),
        ("compute.managed.disableGuestAttributesAccess", &enforced),
        ("compute.managed.vmExternalIpAccess", &enforced),
        ("compute.requireShieldedVm", &enforced),
        ("compute.trustedImageProjects", &trusting("debian-cloud")),
        ("compute.vmExternalIpAccess", &trusting("builds/zones/europe-north1-a/instances/manager")),
        no_addresses,
    ] {
        let lift = format!("gcloud org-policies reset {} --project=builds", policy.0);
        under(&[policy], &config).exits(1).has("failed", "policies", &[&lift]);
    }
    let no_attributes = ("compute.disableGuestAttributesAccess", &enforced);
    under(&[no_attributes], &config).exits(0).has("ok", "policies", &["serial console"]);
    under(&[no_attributes, ("compute.disableInstanceDataAccessApis", &enforced)], &config).exits(1);
    let shielded = ("compute.requireShieldedVm", &enforced);
    under(&[shielded], &config).has("failed", "policies", &["secure_boot = true"]);
    let harmless = [
        no_addresses,
        ("compute.managed.vmExternalIpAccess", &enforced),
        shielded,
        ("compute.trustedImageProjects", &trusting("cos-cloud")),
    ];
    under(&harmless, &world.pool(&["google-use-internal-ip-only"], "[runners.spotrunner]\nsecure_boot = true"))
        .exits(0)
        .has("warning", "subnet", &["--enable-private-ip"]);
}

#[test]
fn each_wrong_name_is_reported_with_a_way_to_find_the_right_one() {
    let world = healthy();
    world
        .google
        .compute
        .change(|conditions| conditions.unknown = ["gone", "n2-standard-3", "typo"].map(String::from).into());
    let options = [
        "google-zone=europe-north1-z",
        "google-machine-type=n2-standard-3",
        "google-machine-image=builds/global/images/gone",
        "google-subnetwork=typo",
    ];
    world
        .diagnose(&world.pool(&options, ""))
        .exits(1)
        .has("failed", "zone", &["europe-north1-z does not exist", "gcloud compute zones list"])
        .has("failed", "machine type", &["europe-north1-a does not offer n2-standard-3", "machine-types list"])
        .has("failed", "image", &["gone does not exist", "gcloud compute images list --project=builds"])
        .has("failed", "subnet", &["no subnetwork typo in europe-north1", "subnets list"]);
    let custom = world.diagnose(&world.pool(&["google-network=ours"], ""));
    assert_eq!(custom.has("failed", "subnet", &["custom", "google-subnetwork"]).says("unchecked", "permissions"), "");
    world.diagnose(&world.pool(&["google-zone=asia-east1-a"], "")).has(
        "failed",
        "subnet",
        &["no subnetwork in asia-east1"],
    );
    let crowded = world.diagnose(&world.pool(&["google-subnetwork=small"], "IdleCount = 1"));
    crowded.has("failed", "subnet", &["4 addresses for up to 5 VMs", "expand-ip-range small", "--prefix-length=28"]);
}

#[test]
fn an_image_must_be_current_and_fit_the_machine_and_the_disk() {
    let world = healthy();
    let with = |image: &str, machine_type: &str| {
        let options = [
            format!("google-machine-image=builds/global/images/{image}"),
            format!("google-machine-type={machine_type}"),
        ];
        world.diagnose(&world.pool(&[&options[0], &options[1]], ""))
    };
    with("deprecated", "e2-small").exits(0).has("warning", "image", &["is deprecated"]);
    with("obsolete", "e2-small").exits(1).has("failed", "image", &["is obsolete", "cos-stable"]);
    with("large-arm", "e2-small").has("failed", "image", &["another processor than e2-small"]);
    with("large-arm", "t2a-standard-2").has("failed", "image", &["takes 50 GB", "google-disk-size"]);
    with("bios", "e2-small").exits(0);
    let bios =
        world.pool(&["google-machine-image=builds/global/images/bios"], "[runners.spotrunner]\nsecure_boot = true");
    world.diagnose(&bios).exits(1).has("failed", "image", &["UEFI"]);
}

#[test]
fn a_cache_that_the_config_describes_wrongly_fails() {
    let world = healthy();
    for cache in ["type = \"azure\"", "Type = \"gcs\"\ngcs.BucketName = \"gs://caches\""] {
        world.diagnose(&format!("{}[runners.cache]\n{cache}", world.runner("shell"))).exits(1).has(
            "failed",
            "cache",
            &[],
        );
    }
}

#[test]
fn a_template_is_checked_by_what_it_holds() {
    let world = healthy();
    let disk = json!({ "sourceImage": "projects/images/global/images/own", "diskSizeGb": "200", "diskType": "pd-ssd" });
    let template = json!({
        "machineType": "n2-standard-8",
        "disks": [{ "boot": true, "autoDelete": true, "initializeParams": disk }],
        "networkInterfaces": [{ "subnetwork": "projects/host/regions/europe-north1/subnetworks/shared" }],
    });
    let config = world.pool(&[], "[runners.spotrunner]\ninstance_template = \"builder\"");
    world.diagnose(&config).exits(1).has("failed", "placements", &["builder does not exist"]);
    world.google.compute.change(|conditions| drop(conditions.templates.insert("builder".into(), template)));
    world.set_terms(|terms| terms.revoked = vec!["iam.serviceAccounts.actAs".into()]);
    let diagnosis = world.diagnose(&config);
    diagnosis.exits(0).has("ok", "image", &["own of images"]).has("ok", "subnet", &["shared"]);
    diagnosis.has(
        "ok",
        "quota",
        &[
            "N2_CPUS in europe-north1: the file needs up to 32 ",
            "SSD_TOTAL_GB in europe-north1: the file needs up to 800 ",
        ],
    );
    assert!(!diagnosis.says("ok", "quota").contains("ADDRESSES"));
    world.set_terms(|terms| terms.revoked = vec!["compute.instanceTemplates.useReadOnly".into()]);
    world.diagnose(&config).exits(1).has("failed", "permissions", &["instanceTemplates.useReadOnly"]);
}

#[test]
fn a_template_that_keeps_the_pool_from_growing_or_lacks_secure_boot_is_reported() {
    let world = healthy();
    let template = json!({
        "machineType": "n2-standard-2",
        "disks": [{ "boot": true, "autoDelete": true, "initializeParams": { "sourceSnapshot": "global/snapshots/warm" } }],
        "networkInterfaces": [{ "network": "global/networks/default", "networkIP": "10.0.0.9" }],
    });
    world.google.compute.change(|conditions| drop(conditions.templates.insert("builder".into(), template)));
    world.set_terms(|terms| terms.policies = [("compute.requireShieldedVm".into(), json!({ "enforce": true }))].into());
    world
        .diagnose(&world.pool(&[], "[runners.spotrunner]\ninstance_template = \"builder\""))
        .has("warning", "template", &["a fixed address", "once in ten minutes"])
        .has("ok", "quota", &["INSTANCES in europe-north1: the file needs up to 1 "])
        .has("failed", "policies", &["--shielded-secure-boot"]);
}

#[test]
fn every_runner_is_checked_and_one_without_a_pool_needs_no_google() {
    let world = healthy();
    let runners =
        [world.runner("shell"), world.bucket(""), world.runner_as("stale", "glrt-t1_revokedLongAgo", "shell")];
    world.write_config(&runners.concat());
    world.google.storage.fail(StatusCode::SERVICE_UNAVAILABLE, 2);
    let diagnosis =
        Diagnosis::of(&world, world.spotrunner(&["doctor"]).env("GOOGLE_APPLICATION_CREDENTIALS", "/missing"));
    diagnosis.exits(1).has("ok", "token", &[]).has("failed", "token", &["rejects it"]).has(
        "unchecked",
        "cache",
        &["503"],
    );
    assert_eq!(diagnosis.checks.iter().find(|it| it["status"] == "failed").unwrap()["subject"], "Runner stale");
    assert!(
        diagnosis.checks.iter().all(|it| it["check"] != "credentials")
            && !json!(diagnosis.checks).to_string().contains("LongAgo")
    );

    let refused = world.complete(&mut world.spotrunner(&["doctor", "--boot"]));
    assert!(refused.code == 1 && refused.stderr.contains("needs a runner with a pool"), "{}", refused.stderr);
    world.write_config(&(world.runner_as("small", TOKEN, "docker+machine") + &machine(&[], "")));
    assert_has(
        &world.complete(&mut world.spotrunner(&["doctor", "--boot", "large"])).stderr,
        &["no pool \"large\"", "has small"],
    );
}

#[test]
fn the_configs_text_stays_one_word_in_a_command() {
    let world = healthy();
    world.set_terms(|terms| terms.revoked = vec!["iam.serviceAccounts.actAs".into()]);
    let diagnosis =
        world.diagnose(&world.pool(&["google-service-account=$(id);/?@builds.iam.gserviceaccount.com"], ""));
    diagnosis.has(
        "failed",
        "permissions",
        &["add-iam-policy-binding '$(id);/?@builds.iam.gserviceaccount.com' --member"],
    );
}

#[test]
#[cfg_attr(without_micromamba, ignore = "needs micromamba, to install MinIO")]
fn a_real_s3_server_gets_a_round_trip() {
    let world = World::new();
    let (_minio, address) = world.minio();
    let with = |bucket: &str, secret: &str| {
        let place = format!("ServerAddress = {address:?}\nBucketName = {bucket:?}\nBucketLocation = \"eu-north-1\"");
        let access = format!("Insecure = true\nAccessKey = \"runner\"\nSecretKey = {secret:?}");
        let runner = world.runner("shell");
        world.diagnose(&format!("{runner}[runners.cache]\nType = \"s3\"\n[runners.cache.s3]\n{place}\n{access}"))
    };
    with("caches", SECRET_KEY).exits(0).has("ok", "cache", &["wrote, read and deleted", "s3://caches"]);
    assert_has(&ask(&address, &[], "?list-type=2"), &["<KeyCount>0</KeyCount>"]);
    with("caches", "mistyped").exits(1).has("failed", "cache", &["SignatureDoesNotMatch", "key is still valid"]);
    with("missing", SECRET_KEY).exits(1).has("failed", "cache", &["NoSuchBucket", "BucketName"]);
}
