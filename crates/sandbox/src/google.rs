//! One Google Cloud project, and the variables that lead a manager to it.

use std::{io, net::IpAddr, sync::Arc};

use axum::{
    Json, Router,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::json;

use crate::{
    Account, Server, Storage,
    compute::{Compute, Machines},
    governance, sign_blob,
};

pub struct Google {
    pub account: Arc<Account>,
    pub compute: Compute,
    pub storage: Storage,
    governance: Server,
    /// That of the manager's own VM.
    metadata: Server,
}

impl Google {
    pub fn start(ip: IpAddr, machines: Arc<dyn Machines>) -> io::Result<Self> {
        let account = Arc::new(Account::new()?);
        let holder = account.clone();
        let token = async move |headers| {
            let token = json!({ "access_token": holder.access_token(), "expires_in": 3599, "token_type": "Bearer" });
            let refusal = (StatusCode::UNAUTHORIZED, "The service account is disabled.");
            metadata_answer(&headers, if holder.rights.terms().is_disabled { Err(refusal) } else { Ok(Json(token)) })
        };
        let own = "/computeMetadata/v1/instance/service-accounts/default";
        let holder = account.clone();
        let scopes = async move |headers| metadata_answer(&headers, holder.rights.terms().scope_urls());
        let zone = async |headers| metadata_answer(&headers, "projects/1234/zones/europe-north1-a");
        let routes = Router::new()
            .route("/computeMetadata/v1/instance/name", get(async |headers| metadata_answer(&headers, "manager")))
            .route("/computeMetadata/v1/instance/zone", get(zone))
            .route("/computeMetadata/v1/project/project-id", get(async |headers| metadata_answer(&headers, "sandbox")))
            .route(&format!("{own}/scopes"), get(scopes))
            .route(&format!("{own}/token"), get(token))
            .route(&format!("{own}/email"), get(async |headers| metadata_answer(&headers, Account::EMAIL)));
        Ok(Self {
            compute: Compute::start(ip, account.clone(), machines)?,
            storage: Storage::start(ip, account.clone())?,
            governance: Server::start(
                ip,
                governance::routes(account.clone()).merge(sign_blob::routes(account.clone())),
            )?,
            metadata: Server::start(ip, routes)?,
            account,
        })
    }

    pub fn environment(&self) -> Vec<(&'static str, String)> {
        let governed = |variable, api| (variable, format!("{}/{api}/", self.governance.url()));
        vec![
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDRESOURCEMANAGER", "cloudresourcemanager"),
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAM", "iam"),
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_IAMCREDENTIALS", "iamcredentials"),
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_ORGPOLICY", "orgpolicy"),
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDQUOTAS", "cloudquotas"),
            governed("CLOUDSDK_API_ENDPOINT_OVERRIDES_CLOUDBILLING", "cloudbilling"),
            ("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("{}/compute/v1/", self.compute.url())),
            ("STORAGE_EMULATOR_HOST", self.storage.url()),
            ("GCE_METADATA_HOST", self.metadata.address().to_string()),
        ]
    }
}

pub(crate) fn is_metadata_request(headers: &HeaderMap) -> bool {
    headers.get("metadata-flavor").is_some_and(|flavor| flavor == "Google")
}

pub(crate) fn metadata_answer(headers: &HeaderMap, answer: impl IntoResponse) -> Response {
    match is_metadata_request(headers) {
        true => ([("metadata-flavor", "Google")], answer).into_response(),
        false => (StatusCode::FORBIDDEN, "The header Metadata-Flavor: Google is missing.").into_response(),
    }
}
