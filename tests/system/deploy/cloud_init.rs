//! A manager's first boot: the real cloud-init runs what the Terraform module renders.

use std::{
    fs,
    net::Ipv4Addr,
    process::Command,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode, Uri},
    response::IntoResponse,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use spotrunner_sandbox::Server;

use super::{
    in_project,
    machine::{Machine, in_private_network},
    packages,
    terraform::{test_module, user_data},
};
use crate::{
    harness::{TOKEN, World, docker::output_of, wait_until},
    scene::assert_has,
};

/// Secret Manager and the package's bucket, which admit only the VM's account. The secret may lack a version.
fn start_google_apis(world: &World, secret: Arc<Mutex<Option<String>>>) -> Server {
    let (_, metadata) = world.google.environment().into_iter().find(|(name, _)| *name == "GCE_METADATA_HOST").unwrap();
    let url = format!("http://{metadata}/computeMetadata/v1/instance/service-accounts/default/token");
    let access = output_of(Command::new("curl").args(["--noproxy", "*", "--header", "Metadata-Flavor: Google", &url]));
    let bearer =
        format!("Bearer {}", serde_json::from_str::<Value>(&access).unwrap()["access_token"].as_str().unwrap());
    let package = bytes::Bytes::from(fs::read(packages::deb()).unwrap());
    let answer = async move |uri: Uri, headers: HeaderMap| {
        let secret = secret.lock().unwrap().clone();
        match (uri.path(), secret) {
            _ if headers.get("authorization").is_none_or(|given| *given != bearer) => {
                StatusCode::UNAUTHORIZED.into_response()
            }
            ("/v1/projects/builds/secrets/runner-token/versions/latest:access", Some(secret)) => {
                let payload = json!({ "data": BASE64_STANDARD.encode(secret), "dataCrc32c": "1" });
                Json(json!({ "name": "projects/1/secrets/runner-token/versions/1", "payload": payload }))
                    .into_response()
            }
            (path, _) if path.starts_with("/builds-spotrunner-package/spotrunner-") => package.into_response(),
            _ => StatusCode::NOT_FOUND.into_response(),
        }
    };
    Server::start(Ipv4Addr::LOCALHOST.into(), Router::new().fallback(answer)).unwrap()
}

fn render(world: &World) -> String {
    let module = world.path("module");
    output_of(Command::new("cp").arg("-r").arg(in_project("deploy/terraform")).arg(&module));
    // The module's tests pass this file off as the package.
    fs::copy(packages::deb(), module.join("README.md")).unwrap();
    let states = test_module(&module, &["-filter=tests/examples.tftest.hcl"]);
    user_data(&states["minimal"])[0].replace("https://gitlab.com", &world.gitlab.url())
}

fn first_boot<'a>(world: &'a World, user_data: &str, apis: &Server) -> Machine<'a> {
    let machine = Machine::boot(world);
    let endpoints = format!("STORAGE_EMULATOR_HOST={0} CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER={0}/", apis.url());
    machine.write("/var/lib/cloud/seed/nocloud/user-data", user_data);
    machine.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: first\n");
    // With this one source, cloud-init asks no metadata server.
    machine.write(
        "/etc/cloud/cloud.cfg.d/99_test.cfg",
        "datasource_list: [NoCloud]\nnetwork: {config: disabled}\nssh_genkeytypes: []\n",
    );
    machine.run(&format!("systemctl set-environment {endpoints}; cloud-init init --local; cloud-init init"));
    machine.run("cloud-init single --name runcmd; cloud-init single --name scripts-user");
    machine
}

#[test]
#[ignore = "slow: boots two machines"]
fn slow_a_manager_installs_itself_reads_its_token_and_comes_back_the_same() {
    in_private_network(|world| {
        let secret = Arc::new(Mutex::new(None));
        let (user_data, apis) = (render(world), start_google_apis(world, secret.clone()));
        let identity = |machine: &Machine<'_>| {
            let requests = world.gitlab.runner(TOKEN).requests;
            wait_until("a job request", || world.gitlab.runner(TOKEN).requests > requests);
            let id = machine.run("spotrunner status | grep -o 'spotrunner-1-[0-9a-f]*' | head -n 1");
            (id, world.gitlab.runner(TOKEN).last_request["system_id"].clone())
        };

        let machine = first_boot(world, &user_data, &apis);
        machine.waits_for("journalctl | grep -q 'cannot read projects/builds/secrets/runner-token'");
        *secret.lock().unwrap() = Some(format!("\u{feff}{TOKEN}\r\n"));
        let first = identity(&machine);
        assert!(!first.0.is_empty());
        assert_eq!(
            machine.run(&format!("! grep -rl {TOKEN} /etc /var/lib /var/log; stat -c %a /run/spotrunner-tokens")),
            "600"
        );
        assert_has(&machine.run("spotrunner-boot run check"), &["default"]);

        let version = secret.lock().unwrap().take();
        machine.run("systemctl restart spotrunner");
        assert_eq!(identity(&machine), first);
        machine.run("sed -i 's/.$/x/' /etc/spotrunner/package");
        assert_has(
            &machine.refuses(&format!("STORAGE_EMULATOR_HOST={} spotrunner-boot install", apis.url())),
            &["SHA-256"],
        );
        drop(machine);

        *secret.lock().unwrap() = version;
        assert_eq!(identity(&first_boot(world, &user_data, &apis)), first);
    });
}
