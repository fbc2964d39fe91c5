//! IAM's `signBlob`, for the one account.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::post,
};
use base64::prelude::*;
use serde_json::{Value, json};

use crate::{Account, rights::refusal};

pub(crate) fn routes(account: Arc<Account>) -> Router {
    Router::new().route("/iamcredentials/v1/projects/-/serviceAccounts/{call}", post(sign)).with_state(account)
}

async fn sign(
    State(account): State<Arc<Account>>,
    Path(call): Path<String>,
    headers: HeaderMap,
    Json(body): Json<Value>,
) -> Response {
    if let Some(refusal) = account.turn_away(&headers, "iamcredentials", &["iam"]) {
        return refusal;
    }
    if call.strip_suffix(":signBlob") != Some(Account::EMAIL) || account.rights.lacks("iam.serviceAccounts.signBlob") {
        let message = "Permission 'iam.serviceAccounts.signBlob' denied on resource (or it may not exist).";
        return refusal(StatusCode::FORBIDDEN, "IAM_PERMISSION_DENIED", message);
    }
    match body["payload"].as_str().and_then(|text| account.sign(&BASE64_STANDARD.decode(text).ok()?)) {
        Some(signature) => {
            Json(json!({ "keyId": "1", "signedBlob": BASE64_STANDARD.encode(signature) })).into_response()
        }
        None => refusal(StatusCode::BAD_REQUEST, "INVALID_ARGUMENT", "The payload is not Base64."),
    }
}
