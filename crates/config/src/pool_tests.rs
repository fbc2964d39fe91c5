use std::{fs, path::Path};

use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    ConfigError, Loaded, Pool, parse_with,
    sections::{autoscaler, machine},
};

const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcH";

/// A pool with `limit = 3`, these options, and `own` in `[runners.spotrunner]`.
fn file(options: &[&str], own: &str) -> String {
    let options = [&["google-project=builds"], options].concat();
    format!(
        "[[runners]]\nurl = \"https://gitlab.test\"\ntoken = \"t\"\nexecutor = \"docker+machine\"\nlimit = 3\n\
         [runners.machine]\nMachineDriver = \"google\"\nMachineOptions = {options:?}\n[runners.spotrunner]\n{own}"
    )
}

fn read(options: &[&str], own: &str, variables: &[(&str, &str)]) -> Result<Loaded, ConfigError> {
    let variable = |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string());
    parse_with(&file(options, own), Path::new("config.toml"), &variable)
}

fn pool(options: &[&str], own: &str, variables: &[(&str, &str)]) -> Pool {
    read(options, own, variables).unwrap().settings.runners.remove(0).pool.unwrap()
}

fn zones(options: &[&str], variables: &[(&str, &str)]) -> String {
    let placements = pool(options, "", variables).policy.placements;
    placements.into_iter().map(|placement| placement.zone).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_examples_load_without_a_warning_and_show_every_setting() {
    let mut all = String::new();
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../config")).unwrap();
    for path in files.map(|entry| entry.unwrap().path()).filter(|path| path.extension().unwrap() == "toml") {
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(parse_with(&text, &path, &|_| None).unwrap().warnings, []);
        all += &text;
    }
    for key in machine::OWN_KEYS.iter().chain(&autoscaler::OWN_KEYS) {
        assert!(all.contains(&format!("\n    {key} = ")), "no example sets {key}");
    }
}

#[test]
fn settings_that_contradict_each_other_are_refused_with_both_named() {
    let regional = r#"instance_template = "projects/builds/regions/us-east1/instanceTemplates/t""#;
    let cases: [(&[&str], &str, [&str; 2]); 14] = [
        (&[], "instance_template = 't'\nsecure_boot = true", ["secure_boot", "instance_template"]),
        (&[], "min_builders = 4", ["min_builders = 4", "limit = 3"]),
        (&["google-address=egress"], "min_builders = 2", ["min_builders", "google-address"]),
        (&["google-machine-type=e2-small"], "instance_template = 't'", ["google-machine-type", "instance_template"]),
        (&["google-no-service-account"], "instance_template = 't'", ["google-no-service-account", "instance_template"]),
        (&["google-zone=us-west1-a"], regional, ["instance_template", "google-zone"]),
        (&[], "jump_host = 'ci@bastion'", ["jump_host:", "jump_host_key"]),
        (&[], &format!("jump_host_key = '{KEY}'"), ["jump_host_key:", "needs jump_host"]),
        (&["google-zone=us-east1-b", "google-location-zone=us-east1-c"], "", ["google-location-zone", "google-zone;"]),
        (&["google-region=us-east1", "google-location-zone=us-west1-a"], "", ["us-west1-a", "region us-east1"]),
        (&["google-location-zone=us-west1-a:DENY"], "", ["google-location-zone", "google-region"]),
        (
            &["google-address=egress", "google-zone=us-east1-b", "google-zone=us-west1-a"],
            "",
            ["google-address", "google-zone"],
        ),
        (
            &["google-flex-selection=machine-type=e2-small,subnetwork=regions/us-west1/subnetworks/s"],
            "",
            ["subnetwork", "region=us-west1"],
        ),
        (&["google-use-existing"], "", ["google-use-existing", "not supported"]),
    ];
    for (options, own, named) in cases {
        let error = read(options, own, &[]).unwrap_err();
        assert!(error.mistakes.len() == 1 && named.iter().all(|name| error.to_string().contains(name)), "{error}");
    }
}

#[test]
fn a_bad_value_is_refused_with_its_fix() {
    let cases: [(&[&str], &str, &str); 10] = [
        (&["google-preemptible"], "preemption_notice = '60s'", "offers only \"120s\""),
        (&["google-preemptible"], "preemption_notice = '120'", "write \"120s\", the only notice"),
        (&[], "instance_template = 'zones/z/instanceTemplates/t'", "write a global template's name"),
        (&[], "sysctls = { '../../etc/passwd' = 'x' }", "write a kernel setting's name"),
        (&[], "sysctls.vm.swappiness = true", "sysctls.vm.swappiness"),
        (&[], "jump_host = 'bastion'", "write USER@HOST"),
        (&[], "jump_host_key = 'SHA256:abc'", "Ed25519 or ECDSA"),
        (&[], "maintenance_periods = ['* * 25 * * * *']", "`25` is not valid as the hour"),
        (&["google-flex-selection=disk-type=pd-ssd"], "", "add machine-type=TYPE"),
        (&["google-flex-selection=machine-type=e2-small,zones=a"], "", "its keys are machine-type"),
    ];
    for (options, own, fix) in cases {
        let error = read(options, own, &[]).unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}

#[test]
fn what_cannot_take_effect_as_written_is_warned_of() {
    let cases: [(&[&str], &str, &str); 17] = [
        (
            &["google-machine-type=g2-standard-4", "google-machine-image=ours/global/images/cuda"],
            "secure_boot = true",
            "refuses a GPU driver",
        ),
        (
            &["google-machine-image=ubuntu-os-cloud/global/images/family/ubuntu-1804-lts"],
            "",
            "or use ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64",
        ),
        (&["google-machine-type=n4-standard-2", "google-disk-type=pd-ssd"], "", "so it gets hyperdisk-balanced"),
        (&["google-provisioned-iops=3000"], "", "no effect on pd-balanced; n1-standard-1 cannot boot from Hyperdisk"),
        (&["google-machine-type=n2-standard-2", "google-disk-type=hyperdisk-balanced"], "", "so it gets pd-balanced"),
        (&["google-disk-type=pd-standard"], "", "30 GB of pd-standard is rated at 45 writes and 3.6 MiB a second"),
        (&["google-machine-type=e2-small", "google-maintenance-policy=TERMINATE"], "", "needs MIGRATE"),
        (&["google-accelerator=type=nvidia-l4"], "", "give them devices and volumes"),
        (&["google-accelerator=t4"], "", "write count=1,type="),
        (
            &["google-accelerator=type=nvidia-l4", "google-machine-image=ours/global/images/cuda"],
            "",
            "add gpus = \"all\"",
        ),
        (&["google-accelerator=type=nvidia-l4"], "", "NVIDIA's driver, which this image lacks"),
        (&["google-preemptible", "google-maintenance-policy=MIGRATE"], "", "need TERMINATE"),
        (&["google-machine-type=t2a-standard-1", "google-machine-type=e2-small"], "", "no image boots on both"),
        (&["google-address=192.0.2.1"], "", "held to one"),
        (&["google-zone=us-east1-b", "google-region=us-east1"], "", "google-region: has no effect"),
        (&["google-cos-tls-via-metadata", "swarm-master"], "", "Docker's port is never opened"),
        (&[], "maintenance_periods = ['* * 2-4 * * sun *']\nmaintenance_timezone = 'UTC'", "write max_age = \"169h\""),
    ];
    for (options, own, expected) in cases {
        let warnings = read(options, own, &[]).unwrap().warnings;
        assert!(warnings.iter().any(|warning| warning.to_string().contains(expected)), "{warnings:#?}");
    }
}

#[test]
fn what_cannot_work_on_container_optimized_os_is_named_and_it_is_then_not_recommended() {
    let warnings = |image: &str, option: &str, docker: &str| {
        let options = ["google-no-service-account", image, option].into_iter().filter(|it| !it.is_empty());
        let warnings = read(&Vec::from_iter(options), &format!("[runners.docker]\n{docker}"), &[]).unwrap().warnings;
        warnings.iter().map(ToString::to_string).collect::<String>()
    };
    let ended = "google-machine-image=ubuntu-os-cloud/global/images/family/ubuntu-1804-lts";
    for (option, docker, expected) in [
        ("", "volumes = ['/cache:/cache']", "the volume /cache is on the read-only root"),
        ("", "volumes = ['/etc/../etcetera:/x:ro']", "read-only root"),
        ("", "volumes = ['/usr/local/cache:/cache']", "read-only root"),
        ("", "volumes = ['/tmp/builds:/builds:rw']", "in memory"),
        ("", "cache_dir = '/var/cache/runner'", "cache_dir /var/cache/runner is on a noexec mount"),
        ("", "cache_dir = 'cache'", "working directory"),
        ("engine-opt=data-root=/data", "", "data-root /data"),
        ("google-metadata=startup-script=set -e;apt-get install -y make", "", "startup-script runs apt-get"),
        ("", "gpus = 'all'", "through devices and volumes"),
    ] {
        let on_default = warnings("", option, docker);
        assert!(on_default.contains(expected) && on_default.contains("ubuntu-2404-lts-amd64"), "{on_default}");
        let on_ubuntu = warnings(ended, option, docker);
        assert!(
            on_ubuntu.contains("ubuntu-2404") && !on_ubuntu.contains("cos-stable") && !on_ubuntu.contains(expected)
        );
    }
    let harmless =
        "volumes = ['/cache', 'named:/n', '/var/run/docker.sock:/s', '/lib/modules:/m:ro', '/mnt/disks/ssd:/d']";
    let script = "google-metadata=startup-script=docker run debian apt-get update";
    assert_eq!(warnings("", script, harmless), "");
    assert!(warnings(ended, script, harmless).contains("cos-stable"));
}

#[test]
fn regions_and_their_zones_become_placements() {
    let region = ["google-bulk-insert", "google-region=us-east1"];
    let with = |more: &[&str]| zones(&[&region, more].concat(), &[]);
    assert_eq!(with(&[]), "us-east1-*");
    let listed = ["google-location-zone=us-east1-d", "google-location-zone=us-east1-b:allow"];
    assert_eq!(with(&listed), "us-east1-d us-east1-b");
    let selections = [
        "google-flex-selection=machine-type=a",
        "google-flex-selection=machine-type=b,zone=us-east1-c",
        "google-flex-selection=machine-type=c,region=us-west1",
    ];
    assert_eq!(with(&[&listed[..], &selections].concat()), "us-east1-d us-east1-b us-east1-c us-west1-*");
}

#[test]
fn docker_machines_variables_stand_for_options_that_the_file_leaves_out() {
    assert_eq!(zones(&[], &[("GOOGLE_REGION", "us-east1")]), "us-central1-a");
    assert_eq!(zones(&[], &[("GOOGLE_REGION", "us-east1"), ("GOOGLE_BULK_INSERT", "true")]), "us-east1-*");
    assert_eq!(zones(&["google-region=us-east1"], &[("GOOGLE_ZONE", "us-west1-a")]), "us-east1-*");
    let variables = [
        ("MACHINE_DOCKER_INSTALL_URL", "https://install.test"),
        ("ENGINE_REGISTRY_MIRROR", "https://a.test,https://b.test"),
        ("GOOGLE_ACCELERATOR", "count=2, type=nvidia-l4"),
        ("GOOGLE_COS_DOCKER_NETWORK_READINESS_GATE", "true"),
        ("GOOGLE_SKIP_FIREWALL_CREATE", "true"),
    ];
    let Pool { engine, shape, setup, .. } = pool(&[], "", &variables);
    assert_eq!(engine.install_url.unwrap(), "https://install.test");
    assert_eq!(engine.flags, ["--registry-mirror=https://a.test", "--registry-mirror=https://b.test"]);
    assert_eq!((shape.accelerator.unwrap().count, setup.awaits_gpu_driver, setup.awaits_cloud_init), (2, true, true));
    let warnings = format!("{:?}", read(&[], "", &variables).unwrap().warnings);
    assert!(warnings.contains("$GOOGLE_SKIP_FIREWALL_CREATE"), "{warnings}");
}

#[test]
fn the_vms_name_goes_only_where_one_vm_may_differ_from_the_next() {
    let with_name = |option: &str| {
        let text = file(&[], "").replace("[runners.spotrunner]", &format!("MachineOptionsWithName = [{option:?}]"));
        parse_with(&text, Path::new("config.toml"), &|_| None)
    };
    let pool = with_name("engine-label=vm=%s").unwrap().settings.runners.remove(0).pool.unwrap();
    assert_eq!(pool.for_vm("builder-1").engine.flags, ["--label=vm=builder-1"]);
    let too_long = format!("google-label=vm:{}%s", "a".repeat(40));
    for (option, fix) in
        [("google-zone=%s", "only these"), ("google-label=a:b", "needs a %s"), (&too_long, "at most 63")]
    {
        assert!(with_name(option).unwrap_err().to_string().contains(fix), "{option}");
    }
}

#[test]
fn a_jump_hosts_key_is_read_as_its_tools_print_it() {
    for written in [format!("{KEY} root@bastion\r\n"), format!("# bastion:22 SSH-2.0\nbastion {KEY}")] {
        let pool = pool(&[], &format!("jump_host = 'ci@[2001:db8::1]:2222'\njump_host_key = {written:?}"), &[]);
        let jump = pool.jump.unwrap();
        assert_eq!((jump.host.as_str(), jump.port, jump.host_key.as_str()), ("2001:db8::1", 2222, KEY));
        assert!(pool.shape.connect_to_internal_address);
    }
}

#[test]
fn only_what_changes_a_builder_changes_the_fingerprint() {
    let fingerprint =
        |options: &[&str], own: &str| pool(options, own, &[]).surveyed(Default::default()).fingerprint().unwrap();
    let plain = fingerprint(&[], "");
    assert_eq!(plain, fingerprint(&["google-zone=us-east1-b"], "min_builders = 2\nmax_wait = '1m'\nmax_age = '9h'"));
    for (options, own) in
        [(&["google-label=a:b"][..], ""), (&["engine-opt=mtu=1400"], ""), (&[], "ready_command = 'true'")]
    {
        assert_ne!(plain, fingerprint(options, own));
    }
}

#[test]
fn a_recipe_changes_with_what_is_on_the_disk_and_not_with_where_it_runs() {
    let recipe = |options: &[&str], own: &str, image: &str| {
        let survey = spotrunner_cloud::Survey { image: Some(image.into()), ..Default::default() };
        read(options, own, &[]).unwrap().settings.runners[0].recipe(&survey).unwrap()
    };
    let plain = recipe(&[], "", "base");
    let elsewhere = ["google-zone=us-east1-b", "google-machine-type=n2-standard-8", "google-label=a:b"];
    assert_eq!(plain, recipe(&elsewhere, "use_baked_image = true\njobs_per_builder = 2", "base"));
    assert_ne!(plain, recipe(&[], "", "newer"));
    for option in ["google-disk-size=20", "engine-opt=data-root=/d", "google-metadata=startup-script=true"] {
        assert_ne!(plain, recipe(&[option], "", "base"), "{option}");
    }
}

#[test]
fn a_runner_that_takes_over_a_pools_id_does_not_get_its_bakes() {
    let recipe = |id: &str| {
        let (text, image) = (file(&[], "").replace("limit = 3", id), Some("base".into()));
        let loaded = parse_with(&text, Path::new("config.toml"), &|_| None).unwrap();
        loaded.settings.runners[0].recipe(&spotrunner_cloud::Survey { image, ..Default::default() }).unwrap()
    };
    assert_ne!(recipe("id = 7"), recipe("id = 8"));
    assert_eq!(recipe("id = 'seven'"), recipe(""));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_pool_that_is_accepted_has_a_place_for_its_vms(
        options in proptest::collection::vec(
            "google-(flex-selection|region|location-zone|accelerator|address)=((machine-type|zone|region|disk-iops|count|type)=)?(us-east1(-b)?(:DENY)?|[a-zé0-9:/-]{0,6})(,(zone|region)=us-(east|west)1(-b)?(:DENY)?){0,2}",
            0..3,
        ),
        own in "((instance_template|jump_host|jump_host_key) = '(projects/)?[a-zé0-9@:/\\[\\] -]{0,12}')?",
    ) {
        if let Ok(loaded) = read(&options.iter().map(String::as_str).collect::<Vec<_>>(), &own, &[]) {
            prop_assert!(!loaded.settings.runners[0].pool.as_ref().unwrap().policy.placements.is_empty());
        }
    }
}

#[test]
fn content_in_the_place_of_a_files_name_is_not_quoted() {
    let error = read(&["google-metadata-from-file=startup-script=#!/bin/sh\nlogin s3cr3t"], "", &[]).unwrap_err();
    assert!(!format!("{error:?}").contains("s3cr3t"), "{error}");

    let cache =
        "[runners.cache]\nType = 'gcs'\ngcs = { BucketName = 'cache', CredentialsFile = '{\"key\": \"s3cr3t\"}' }";
    let loaded = read(&[], cache, &[]).unwrap();
    assert!(
        loaded.warnings.iter().any(|it| it.to_string().contains("content, and not its name")),
        "{:?}",
        loaded.warnings
    );
    assert!(!format!("{:?} {:?}", loaded.warnings, loaded.settings).contains("s3cr3t"));
}
