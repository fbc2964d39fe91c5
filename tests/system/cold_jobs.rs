//! What a builder without images does side by side for its first job.

use std::{fs, path::Path, process::Command};

use serde_json::json;
use spotrunner_sandbox::compute::{Call, Vm};

use crate::{
    harness::{
        FakeJob, PROGRAM, World,
        docker::{self, TOOLS},
        registry::{PASSWORD, Registry},
        wait_until,
    },
    host::{AGENT_HOME, GATEWAY, Image, with_hosts},
    scene::assert_has,
};

/// A registry with `helper` in it, to which the runner has a login, and the `[runners.docker]` that names it.
pub fn registry_with_helper(world: &World) -> (Registry, String) {
    let registry = Registry::start(GATEWAY.into());
    fs::create_dir_all(world.path("home/.docker")).unwrap();
    fs::write(world.path("home/.docker/config.json"), registry.login(PASSWORD).to_string()).unwrap();
    let helper = publish(&registry, "helper");
    (registry, format!("[runners.docker]\nimage = {helper:?}\nhelper_image = {helper:?}\n"))
}

pub fn publish(registry: &Registry, path: &str) -> String {
    registry.publish(path, &[&docker::archive(TOOLS)])
}

/// It writes no secret to its disk, so this looks through its memory.
fn agent_holds(world: &World, vm: &Vm, secret: &str) -> bool {
    let search = format!(
        r#"cd /proc/$(systemctl show --value -p MainPID spotrunner-agent)
        grep ' rw-p ' maps | while IFS='- ' read -r from to _; do
            dd if=mem bs=4096 skip=$((0x$from / 4096)) count=$(((0x$to - 0x$from) / 4096)) status=none || :
        done | grep -acF {secret} || :"#
    );
    world.on_host(vm, &search) != "0"
}

#[test]
fn a_waiting_jobs_images_are_pulled_beside_the_helper_and_its_secrets_wait_for_the_builder_to_be_ready() {
    with_hosts(Image::BARE, |world| {
        let (helpers, docker) = registry_with_helper(world);
        let others = Registry::start(GATEWAY.into());
        let [image, service] = ["job", "service"].map(|path| publish(&others, path));
        let mut logins = helpers.login(PASSWORD);
        logins["auths"][&others.host] = others.login(PASSWORD)["auths"][&others.host].clone();
        fs::write(world.path("home/.docker/config.json"), logins.to_string()).unwrap();
        helpers.signal(nix::sys::signal::SIGSTOP);
        world.write_config(&world.pool(&[], &docker));
        let manager = world.restart_over_ssh();
        let images = json!({"image": {"name": image}, "services": [{"name": service, "command": ["true"]}]});
        let id = world.enqueue(FakeJob::new(["echo started", "sleep 600"]).with(images));

        let vm = world.agent_starts_on(0);
        wait_until("both images", || world.on_host(&vm, "docker images").matches(&others.host).count() == 2);
        manager.has_builders("booting", 1);
        let token = world.gitlab.job(id).token;
        assert!(!agent_holds(world, &vm, &token));
        helpers.signal(nix::sys::signal::SIGCONT);
        wait_until("the script", || world.gitlab.job(id).lines_equal_to("started") == 1);
        assert!(agent_holds(world, &vm, &token));
    });
}

#[test]
fn a_jobs_files_are_fetched_while_its_image_is_on_its_way_unless_a_service_may_be_their_proxy() {
    with_hosts(Image::BARE, |world| {
        let (_registry, docker) = registry_with_helper(world);
        let slow = Registry::start(GATEWAY.into());
        let image = publish(&slow, "job");
        slow.signal(nix::sys::signal::SIGSTOP);
        world.write_config(&world.pool(&[], &docker));
        let _manager = world.restart_over_ssh();
        let job = FakeJob::new(["cat README.md"]).variable("DOCKER_AUTH_CONFIG", &slow.login(PASSWORD).to_string());
        let id = world.enqueue(job.with(json!({"image": {"name": image}})));
        let log = || world.gitlab.job(id).log();
        wait_until("the checkout", || log().contains("Checking out"));
        slow.signal(nix::sys::signal::SIGCONT);
        assert_has(&world.succeeded(id).log(), &["while its images are pulled", &image]);

        let service = json!({"name": publish(&slow, "proxy"), "alias": "gateway", "command": ["true"]});
        let job = FakeJob::new(["true"]).variable("DOCKER_AUTH_CONFIG", &slow.login(PASSWORD).to_string());
        let job = job.variable("FTP_PROXY", "http://gateway:3128").with(json!({"services": [service]}));
        assert!(!world.succeeded(world.enqueue(job)).log().contains("while its images are pulled"));
    });
}

#[test]
fn an_image_that_does_not_exist_fails_the_job_without_a_wait_for_its_checkout() {
    with_hosts(Image::BARE, |world| {
        let (registry, docker) = registry_with_helper(world);
        // It takes connections, and never answers.
        let git = std::net::TcpListener::bind((GATEWAY, 0)).unwrap();
        let config = world.pool(&[], &docker);
        let clone_url = format!("clone_url = 'http://{}'\n[runners.machine]", git.local_addr().unwrap());
        world.write_config(&config.replace("[runners.machine]", &clone_url));
        let _manager = world.restart_over_ssh();
        let job =
            world.run(FakeJob::new(["true"]).with(json!({"image": {"name": format!("{}/missing", registry.host)}})));
        assert_has(&job.log(), &["Job failed", "manifest unknown"]);
    });
}

#[test]
fn an_images_own_files_in_the_builds_folder_reach_the_job() {
    with_hosts(Image::BARE, |world| {
        let (registry, docker) = registry_with_helper(world);
        fs::create_dir_all(world.path("layer/builds")).unwrap();
        fs::write(world.path("layer/builds/seed"), "seeded\n").unwrap();
        docker::output_of(
            Command::new("tar").args(["-cf", "layer.tar", "-C", "layer", "builds"]).current_dir(world.path("")),
        );
        let image = registry.publish("job", &[&docker::archive(TOOLS), &world.path("layer.tar")]);
        // With a login of its own, the job's image is not pulled ahead of it.
        let login = registry.login(PASSWORD).to_string();
        let runners =
            registry.login(PASSWORD).to_string().replace(&registry.host, &format!("{}/helper", registry.host));
        fs::write(world.path("home/.docker/config.json"), runners).unwrap();
        world.write_config(&world.pool(&[], &format!("IdleTime = 600\n{docker}")));
        let _manager = world.restart_over_ssh();
        let job = FakeJob::new(["cat /builds/seed README.md"]).variable("DOCKER_AUTH_CONFIG", &login);
        // This one fills the volume, and fails before any image could have seeded it.
        let missing = json!({"image": {"name": format!("{}/missing", registry.host)}});
        assert_has(&world.run(job.clone().with(missing)).log(), &["while its images are pulled", "Job failed"]);
        let job = world.succeeded(world.enqueue(job.with(json!({"image": {"name": image}}))));
        assert_has(&job.log(), &["set up again", "seeded"]);
        assert_eq!(world.google.compute.calls(Call::Insert), 1);
    });
}

#[test]
fn a_builder_keeps_the_roots_that_only_the_managers_machine_trusts() {
    with_hosts(Image::PLAIN, |world| {
        let authority = world.use_https();
        world.write_config(&world.pool(&[], &format!("IdleTime = 600\n{}", docker::table_without_loading())));
        let _manager = world.spawn(world.command(Path::new(PROGRAM)).env("SSL_CERT_FILE", &authority));
        world.succeeded(world.enqueue(FakeJob::new(["touch made"]).artifacts(&["made"])));
        let held = world.on_host(&world.has_vms(1)[0], &format!("cat {AGENT_HOME}/state/manager-roots"));
        assert_eq!(held, fs::read_to_string(authority).unwrap().trim());
    });
}
