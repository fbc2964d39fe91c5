//! Pulling images: credentials and policies.

use std::{env, fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::{
    harness::{
        FakeJob,
        docker::{self, BUSYBOX, TOOLS, docker},
        registry::{PASSWORD, Registry, USER},
    },
    runner::{Checks, Runner, bare, in_image},
};

const CONFIGURATION: &str = "runner_configuration_error";

/// Pushes `source` as `path`, and leaves this machine without that name.
pub fn publish(registry: &Registry, source: &str, path: &str) -> String {
    let (name, folder) = (format!("{}/{path}", registry.host), registry.folder.path());
    fs::write(folder.join("config.json"), registry.login(PASSWORD).to_string()).unwrap();
    docker(&["tag", source, &name]);
    docker(&["--config", folder.to_str().unwrap(), "push", &name]);
    docker(&["rmi", &name]);
    name
}

fn pulling(image: &str, policies: &[&str]) -> FakeJob {
    in_image(bare(["command -v git || echo busybox"]), image).with(json!({"image": {"pull_policy": policies}}))
}

fn start(helper: &str) -> Runner {
    let runner = Runner::unstarted(true);
    let path = format!("{}:{}", runner.path("home").display(), env::var("PATH").unwrap());
    let table = format!(
        "[runners.docker]\nhelper_image = {helper:?}\npull_policy = 'if-not-present'\n\
        allowed_pull_policies = ['always', 'if-not-present', 'never']"
    );
    runner.started_with(&table, |command| _ = command.env("PATH", path))
}

#[test]
fn credentials_come_from_the_variable_then_the_manager_then_gitlab() {
    let (runner, registry) = (start(TOOLS), Registry::start([127, 0, 0, 1].into()));
    let image = publish(&registry, BUSYBOX, "team/app");
    let job = || pulling(&image, &["always"]);
    let from_gitlab = |password| json!({"credentials": [{"type": "registry", "url": registry.host, "username": USER, "password": password}]});
    let with_variable = |config: Value| job().variable_with("DOCKER_AUTH_CONFIG", &config.to_string(), &["raw"]);
    let manager_has = |config: Value| {
        fs::create_dir_all(runner.path("home/.docker")).unwrap();
        fs::write(runner.path("home/.docker/config.json"), config.to_string()).unwrap();
    };
    runner.run(job()).says(&[&format!("Job failed: the image {image} cannot be pulled")]);
    runner.passes(job().with(from_gitlab(PASSWORD))).says(&["credentials from GitLab"]).lacks(&[PASSWORD]);
    manager_has(registry.login(PASSWORD));
    runner.passes(job().with(from_gitlab("wrong"))).says(&["credentials from the manager's Docker config"]);
    manager_has(registry.login("wrong"));
    runner.passes(with_variable(registry.login(PASSWORD))).says(&["credentials from DOCKER_AUTH_CONFIG"]);

    let (helper, asked) = (runner.path("home/docker-credential-test"), runner.path("asked"));
    fs::write(&helper, format!("#!/bin/sh\ncat >{asked:?}\necho '{}'", json!({"Username": USER, "Secret": PASSWORD})))
        .unwrap();
    fs::set_permissions(helper, fs::Permissions::from_mode(0o755)).unwrap();
    runner.run(with_variable(json!({"credsStore": "test"}))).says(&["only helpers that the manager's", "Job failed"]);
    assert!(!asked.exists());
    let config = fs::read_to_string(runner.path("config.toml")).unwrap();
    let own =
        format!("environment = ['DOCKER_AUTH_CONFIG={}']\nexecutor", json!({"credHelpers": {&registry.host: "test"}}));
    for config in [config.replacen("executor", &own, 1), config] {
        fs::write(runner.path("config.toml"), &config).unwrap();
        assert_eq!(runner.complete(&mut runner.spotrunner(&["reload"])).code, 0);
        assert_eq!(runner.run(job()).lines_equal_to("busybox") == 1, config.contains("credHelpers"));
    }
    fs::remove_file(&asked).unwrap();
    manager_has(json!({"credHelpers": {&registry.host: "test"}}));
    runner.passes(job()).shows(&["busybox"]);
    assert_eq!(fs::read_to_string(asked).unwrap(), registry.host);
    docker(&["rmi", &image]);
}

#[test]
fn policies_are_tried_in_order_and_a_dead_registry_is_tried_again() {
    docker::table();
    let mut registry = Registry::start([127, 0, 0, 1].into());
    let (image, helper) = (publish(&registry, BUSYBOX, "app:1"), publish(&registry, TOOLS, "helper:v19.3.0"));
    let (runner, login) =
        (start(&helper.replace("19.3.0", "${CI_RUNNER_VERSION}")), registry.login(PASSWORD).to_string());
    let run = |image: &str, policies| runner.run(pulling(image, policies).variable("DOCKER_AUTH_CONFIG", &login));
    run(&image, &["never"]).failed_as(CONFIGURATION).says(&["not on this builder"]);
    run(&format!("{image}0"), &[]).failed_as(CONFIGURATION).says(&["name, tag and platform"]);
    docker(&["tag", TOOLS, &image]);
    run(&image, &[]).shows(&["/usr/bin/git"]).lacks(&[&format!("Pulling docker image {image}")]);
    run(&image, &["always"]).shows(&["busybox"]);

    registry.stop();
    let ids =
        [&["always"][..], &["always", "if-not-present"]].map(|policies| runner.enqueue(pulling(&image, policies)));
    let failed = runner.finished(ids[0]);
    assert_eq!(failed.failed_as("runner_external_dependency_failure").log().matches("Trying again").count(), 2);
    runner.succeeded(ids[1]).says(&["Trying the pull policy if-not-present"]).shows(&["busybox"]);
    docker(&["rmi", &image, &helper]);
}
