//! What the reference set-up's `privileged = true` is for: building and pushing images.

use axum::{Router, routing::get};
use serde_json::json;
use spotrunner_sandbox::Server;

use crate::{
    harness::{
        FakeJob, World,
        docker::{self, TOOLS, output_of},
        registry::{PASSWORD, Registry, USER},
        wait_until,
    },
    runner::{Checks, bare},
    second_engine::SecondEngine,
    wire::{AGENT, Agent},
};

const IMAGE: &str = "docker:dind";
const DOWNLOAD_BYTES: usize = 20_000_000;
const MAKE_IMAGE: &str = r#"
printf %s "$1" >/entrypoint; chmod +x /entrypoint
tar -c -C / --exclude=usr/share --exclude=usr/libexec --exclude='usr/bin/containerd-shim-runc-v1' \
    bin sbin lib* etc usr entrypoint | docker import --change 'ENTRYPOINT ["/entrypoint"]' \
    --change 'EXPOSE 2375 2376' --change 'VOLUME /var/lib/docker /tmp' - docker:dind"#;

#[test]
fn images_are_built_and_pushed_across_a_narrow_link_with_and_without_tls() {
    let engine = SecondEngine::start();
    output_of(engine.command("sh").args(["-ec", MAKE_IMAGE, "sh", include_str!("dind_entrypoint.sh")]));
    let (world, registry) = (World::on(engine.gateway), Registry::start(engine.gateway));
    let large = async || {
        std::iter::repeat_with(|| fastrand::u128(..).to_le_bytes())
            .take(DOWNLOAD_BYTES / 16)
            .collect::<Vec<_>>()
            .concat()
    };
    let routes = Router::new().route("/large", get(large)).route("/computeMetadata/v1/instance/id", get(async || "77"));
    let server = Server::start(engine.gateway, routes.route("/small", get(async || "small\n"))).unwrap();
    let settings = format!(
        "host = 'unix://{}'\nprivileged = true\nvolumes = ['/certs/client']\ndisable_cache = true",
        engine.socket().display()
    );
    let _manager = world.start(&format!(
        "concurrent = 2\n{}{}{settings}",
        world.runner("docker"),
        docker::table_without_loading()
    ));

    let url = server.url();
    let fetch = |path| format!("wget -qO- {url}/{path}");
    let probe = || {
        bare([
            "mount -t tmpfs none /tmp",
            &fetch("small"),
            &format!("timeout 3 {} | head -c 9000 | wc -c || true", fetch("large")),
        ])
    };
    let prepare = |instance: &str| {
        let folder = format!("/run/agent-{instance}");
        let mut start = engine.command(AGENT);
        output_of(
            start
                .args(["start", "--dir", &folder, "--own-host", instance])
                .env("GCE_METADATA_HOST", server.address().to_string()),
        );
        let mut agent = Agent::attach(engine.command(AGENT).args(["attach", "--dir", &folder]));
        agent.send(
            json!({"type": "prepare", "preparation": {"docker": {"helper_image": TOOLS, "pull_policy": ["never"]}}}),
        );
        agent.until("ready");
    };
    // An agent leaves alone a machine that is not the one it was told of, so large packets are still lost.
    prepare("78");
    world.succeeded(world.enqueue(probe())).shows(&["small", "0"]);
    prepare("77");

    let repository = world.gitlab.repository(crate::harness::GitLab::PROJECT).unwrap();
    std::fs::copy(docker::archive(docker::BUSYBOX), repository.folder.join("base.tar")).unwrap();
    repository
        .commit(&[("Dockerfile", &format!("FROM scratch\nADD base.tar /\nRUN wget -qO /large {url}/large\n"))])
        .unwrap();
    let build = |tag: &str, certificates| {
        let name = format!("{}/built:{tag}", registry.host);
        let service = json!({"name": IMAGE, "command": ["dockerd", format!("--insecure-registry={}", registry.host)]});
        let job = FakeJob::new([
            "echo $DOCKER_HOST",
            &format!("docker build --quiet --tag {name} ."),
            &format!("docker run --rm {name} stat -c %s /large"),
            &format!("echo {PASSWORD} | docker login --username {USER} --password-stdin {}", registry.host),
            &format!("docker push --quiet {name}"),
        ]);
        job.variable("DOCKER_TLS_CERTDIR", certificates).with(json!({"image": {"name": IMAGE}, "services": [service]}))
    };
    let jobs = [
        ("tls", build("tls", "/certs"), 2376),
        ("plain", build("plain", "").variable("FF_NETWORK_PER_BUILD", "1"), 2375),
    ];
    for (tag, id, port) in jobs.map(|(tag, job, port)| (tag, world.enqueue(job), port)) {
        world.succeeded(id).shows(&[&format!("tcp://docker:{port}"), &DOWNLOAD_BYTES.to_string()]);
        assert!(
            registry
                .folder
                .path()
                .join("data/docker/registry/v2/repositories/built/_manifests/tags")
                .join(tag)
                .exists()
        );
    }
    let leftovers = "docker ps --all --quiet; docker volume ls --quiet; docker network ls --quiet --filter type=custom";
    wait_until("the jobs' containers, volumes and networks to go", || engine.shell(leftovers).is_empty());
}

#[test]
fn a_newer_engine_takes_a_mac_address_a_platform_and_privilege_for_services_alone() {
    let engine = SecondEngine::start();
    let world = World::on(engine.gateway);
    let settings = format!(
        "host = 'unix://{}'\nmac_address = '02:00:00:00:00:42'\nservices_privileged = true\n\
        wait_for_services_timeout = -1\nvolume_keep = true",
        engine.socket().display()
    );
    let _manager = world.start(&format!("{}{}{settings}", world.runner("docker"), docker::table_without_loading()));
    let service = json!({"name": TOOLS, "command": ["sh", "-c", "mount -t tmpfs none /tmp && touch /builds/mounted"]});
    let platform = if cfg!(target_arch = "aarch64") { "linux/arm64" } else { "linux/amd64" };
    let platform = json!({"executor_opts": {"docker": {"platform": platform}}});
    let script = [
        "cat /sys/class/net/eth0/address /proc/1/comm",
        "until [ -e /builds/mounted ]; do sleep 0.1; done",
        "mount -t tmpfs none /tmp || echo refused",
    ];
    let job = world.succeeded(
        world.enqueue(
            bare(script)
                .variable("FF_USE_INIT_WITH_DOCKER_EXECUTOR", "1")
                .with(json!({"services": [service], "image": platform})),
        ),
    );
    job.shows(&["02:00:00:00:00:42", "docker-init", "refused"]).lacks(&["Waiting for services"]);
}
