//! `secrets:` from Google Secret Manager.

use std::sync::atomic::{AtomicBool, Ordering};

use axum::{
    Json, Router,
    extract::Path,
    http::{HeaderMap, StatusCode},
    routing::{get, post},
};
use base64::prelude::*;
use serde_json::{Value, json};
use spotrunner_sandbox::Server;

use crate::{
    harness::FakeJob,
    runner::{Checks, Runner, bare},
};

const AUDIENCE: &str = "//iam.googleapis.com/projects/42/locations/global/workloadIdentityPools/pool/providers/gitlab";

async fn exchange(Json(request): Json<Value>) -> (StatusCode, Json<Value>) {
    match request["audience"] == AUDIENCE && request["subjectToken"] == "the.id.token" {
        true => (StatusCode::OK, Json(json!({"access_token": "federated"}))),
        false => {
            (StatusCode::BAD_REQUEST, Json(json!({"error_description": format!("bad {}", request["subjectToken"])})))
        }
    }
}

async fn access(
    Path((project, name, version)): Path<(String, String, String)>,
    headers: HeaderMap,
) -> (StatusCode, Json<Value>) {
    if headers["authorization"] != "Bearer federated" || name == "absent" {
        return (StatusCode::NOT_FOUND, Json(json!({"error": {"message": "Secret not found."}})));
    }
    if name == "echoed" {
        return (StatusCode::FORBIDDEN, Json(json!({"error": {"message": format!("No right to {project}.")}})));
    }
    static WAS_ASKED: AtomicBool = AtomicBool::new(false);
    if name == "flaky" && !WAS_ASKED.swap(true, Ordering::Relaxed) {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(json!({})));
    }
    let value = format!("hunter2 $HOME {project} {version}");
    let checksum = crc32c::crc32c(value.as_bytes()) + u32::from(name == "damaged");
    (
        StatusCode::OK,
        Json(json!({"payload": {"data": BASE64_STANDARD.encode(value), "dataCrc32c": checksum.to_string()}})),
    )
}

fn secret(name: &str, version: Value, file: Option<bool>) -> Value {
    let server = json!({
        "project_number": "42",
        "workload_identity_federation_pool_id": "pool",
        "workload_identity_federation_provider_id": "gitlab",
        "jwt": "$ID_TOKEN",
    });
    json!({"file": file, "gcp_secret_manager": {"name": name, "version": version, "server": server}})
}

#[test]
fn secrets_are_read_with_the_jobs_token_and_masked() {
    let routes = Router::new().route("/v1/token", post(exchange));
    let routes = routes.route("/v1/projects/{project}/secrets/{name}/versions/{version}", get(access));
    let google = Server::start([127, 0, 0, 1].into(), routes).unwrap();
    let endpoints =
        ["STS", "SECRETMANAGER"].map(|api| (format!("CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}"), google.url()));
    let runner = Runner::unstarted(false).started_with("", |command| _ = command.envs(endpoints));
    let asking = |job: FakeJob, secrets: Value| {
        job.variable_with("ID_TOKEN", "the.id.token", &["masked"]).with(json!({"secrets": secrets}))
    };

    let secrets = json!({
        "FILE": secret("$CI_JOB_NAME", Value::Null, None),
        "PLAIN": secret("projects/7/secrets/other", 3.into(), Some(false)),
        "NOVEL": {"provider_of_the_future": {}},
    });
    let job = runner.passes(asking(bare(["cut -c 9- $FILE; echo ${PLAIN#* }", "echo $PLAIN, $(cat $FILE)"]), secrets));
    job.shows(&["$HOME 42 latest:access", "$HOME 7 3:access", "[MASKED], [MASKED]"]).says(&["NOVEL names no provider"]);
    assert_eq!(job.lacks(&["hunter2"]).sections()[0], "resolve_secrets");

    let one = |name| asking(bare(["true"]), json!({"KEY": secret(name, Value::Null, None)}));
    runner.run(one("absent")).failed_as("runner_configuration_error").says(&[
        "KEY",
        "Secret not found",
        "secretAccessor",
    ]);
    runner
        .passes(one("absent").variable("FF_SECRET_RESOLVING_FAILS_IF_MISSING", "false"))
        .says(&["KEY does not exist"]);
    let again = one("flaky").variable("SECRETS_RETRIEVAL_ATTEMPTS", "2");
    runner.passes(again.variable("FF_USE_EXPONENTIAL_BACKOFF_STAGE_RETRY", "false"));
    runner.run(one("damaged")).failed_as("runner_external_dependency_failure").says(&["damaged"]);
    runner
        .run(one("test").variable("ID_TOKEN", "another.token"))
        .says(&["token service", "audience"])
        .lacks(&["another.token"]);
    let path = "projects/hunter3/secrets/echoed";
    runner.run(one("$NAME").variable("NAME", path)).says(&["No right to hunter3."]);
    runner.run(one("$NAME").variable_with("NAME", path, &["masked"])).says(&["403", "left out"]).lacks(&["hunter3"]);
}
