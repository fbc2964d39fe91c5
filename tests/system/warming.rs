//! Idle builders pull the pool's most used images.

use std::fs;

use serde_json::json;

use crate::{
    harness::{
        FakeJob,
        docker::TOOLS,
        registry::{PASSWORD, Registry, USER},
        wait_until,
    },
    host::{GATEWAY, Image, with_hosts},
};

#[test]
fn a_new_builder_pulls_the_images_that_need_no_jobs_credentials() {
    with_hosts(Image::PLAIN, |world| {
        let registry = Registry::start(GATEWAY.into());
        // Equals are taken in the order of their names, so the job's own would come first.
        let [own, shared] = ["own", "shared"].map(|path| format!("{}/{path}", registry.host));
        fs::create_dir_all(world.path("home/.docker")).unwrap();
        let login = json!({"auths": {&shared: {"username": USER, "password": PASSWORD}}});
        fs::write(world.path("home/.docker/config.json"), login.to_string()).unwrap();
        let option = format!("engine-insecure-registry={}", registry.host);
        let manager =
            world.start_over_ssh(&[&option], "MaxBuilds = 2\nIdleTime = 600\n[runners.spotrunner]\nmin_builders = 1");
        manager.has_builders("idle", 1);
        let first = world.agent_starts_on(0);
        let publish = format!(
            "docker login --username {USER} --password {PASSWORD} {} 2>&1
             for name in {own} {shared}; do docker tag {TOOLS} $name; docker push $name; done",
            registry.host
        );
        world.on_host(&first, &publish);

        let from_gitlab = json!({"type": "registry", "url": registry.host, "username": USER, "password": PASSWORD});
        let service = json!({"name": shared, "command": ["true"]});
        let images = json!({"image": {"name": own}, "services": [service], "credentials": [from_gitlab]});
        for _ in 0..2 {
            manager.has_builders("idle", 1);
            world.succeeded(world.enqueue(FakeJob::new(["true"]).with(images.clone())));
        }
        let second = world.agent_starts_on(1);
        let agent_log = || world.on_host(&second, "cat /var/lib/google/spotrunner/state/agent.log");
        wait_until("the shared image to be pulled", || agent_log().contains(&format!("for {shared} with digest")));
        assert!(!agent_log().contains(&own), "{}", agent_log());
        let job = world.succeeded(world.enqueue(FakeJob::new(["true"]).with(json!({"image": {"name": shared}}))));
        assert!(job.log().contains(&second.name) && !job.log().contains("Pulling"), "{}", job.log());
    });
}
