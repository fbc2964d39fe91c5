//! Resource Manager, IAM, Organization Policy and Cloud Quotas, as far as `doctor` reads them, and the price list.
//! Each is served under its own name, as in `/iam/v1/…`.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::json;

use crate::{Account, rights::refusal, skus};

const BOOLEAN_CONSTRAINTS: [&str; 7] = [
    "compute.requireShieldedVm",
    "compute.managed.vmExternalIpAccess",
    "compute.requireOsLogin",
    "compute.managed.requireOsLogin",
    "compute.disableGuestAttributesAccess",
    "compute.managed.disableGuestAttributesAccess",
    "compute.disableInstanceDataAccessApis",
];
const LIST_CONSTRAINTS: [&str; 2] = ["compute.vmExternalIpAccess", "compute.trustedImageProjects"];

pub(crate) fn routes(account: Arc<Account>) -> Router {
    Router::new().fallback(answer).with_state(account)
}

async fn answer(
    State(account): State<Arc<Account>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (path, verb) = uri.path().rsplit_once(':').unwrap_or((uri.path(), ""));
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let scopes: &[_] = if segments[0] == "cloudresourcemanager" { &["cloud-platform.read-only"] } else { &[] };
    if let Some(response) = account.turn_away(&headers, segments[0], scopes) {
        return response;
    }
    let denied = |permission| {
        let message = format!("Permission '{permission}' denied on resource '{path}' (or it may not exist).");
        account.rights.lacks(permission).then(|| refusal(StatusCode::FORBIDDEN, "IAM_PERMISSION_DENIED", &message))
    };
    match (method.as_str(), &segments[..], verb) {
        ("POST", ["cloudresourcemanager", "v1", "projects", _], "testIamPermissions") => {
            account.rights.test(&body, true)
        }
        ("POST", ["iam", "v1", "projects", "-", "serviceAccounts", email], "testIamPermissions")
            if email.ends_with(".gserviceaccount.com") =>
        {
            account.rights.test(&body, false)
        }
        ("GET", ["orgpolicy", "v2", "projects", _, "policies", constraint], "getEffectivePolicy") => {
            denied("orgpolicy.policy.get").unwrap_or_else(|| policy(&account, constraint))
        }
        (
            "GET",
            [
                "cloudquotas",
                "v1",
                "projects",
                _,
                "locations",
                "global",
                "services",
                "compute.googleapis.com",
                "quotaInfos",
                "CPUS-PER-VM-FAMILY-per-project-region",
            ],
            "",
        ) => denied("cloudquotas.quotas.get").unwrap_or_else(family_quota),
        ("GET", ["cloudbilling", "v1", "services", "6F81-5844-456A", "skus"], "") => {
            skus::page(uri.query().unwrap_or_default())
        }
        _ => refusal(StatusCode::NOT_FOUND, "NOT_FOUND", "Requested entity was not found."),
    }
}

fn policy(account: &Account, constraint: &str) -> Response {
    let default = if BOOLEAN_CONSTRAINTS.contains(&constraint) {
        json!({ "enforce": false })
    } else if LIST_CONSTRAINTS.contains(&constraint) {
        json!({ "allowAll": true })
    } else {
        return refusal(StatusCode::NOT_FOUND, "NOT_FOUND", "Requested entity was not found.");
    };
    let rule = account.rights.terms().policies.remove(constraint).unwrap_or(default);
    Json(json!({ "name": format!("projects/1234/policies/{constraint}"), "spec": { "rules": [rule] } })).into_response()
}

/// N4 has 24 CPUs in europe-north1 and 200 elsewhere. Other series have none, and a zero is left out.
fn family_quota() -> Response {
    let infos = json!([
        { "dimensions": { "region": "europe-north1", "vm_family": "N4" }, "details": { "value": "24" } },
        { "dimensions": { "vm_family": "N4" }, "details": { "value": "200" } },
        { "details": {} },
    ]);
    Json(json!({ "metric": "compute.googleapis.com/cpus_per_vm_family", "dimensionsInfos": infos })).into_response()
}
