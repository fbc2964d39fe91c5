//! Artifacts up and down.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::{Multipart, Path, Query, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use bytes::Bytes;

use super::{Artifact, Shared, header, refusal, updates::live_job};

type Parameters = Query<BTreeMap<String, String>>;

pub(super) async fn upload(
    State(shared): State<Arc<Shared>>,
    Path(id): Path<u64>,
    Query(mut query): Parameters,
    headers: HeaderMap,
    form: Multipart,
) -> Response {
    let Some((file_name, bytes)) = file_in(form).await else {
        return refusal(StatusCode::BAD_REQUEST, "file is missing");
    };
    let mut ledger = shared.ledger();
    if bytes.len() > ledger.options.largest_artifact {
        return refusal(StatusCode::PAYLOAD_TOO_LARGE, "Request Entity Too Large");
    }
    let job = match live_job(&mut ledger, id, header(&headers, "job-token")) {
        Ok(job) => job,
        Err(refusal) => return *refusal,
    };
    let format = query.remove("artifact_format").unwrap_or("zip".into());
    let artifact = Artifact { file_name, format, expire_in: query.remove("expire_in"), bytes: bytes.clone() };
    let stored = job.artifacts.entry(query.remove("artifact_type").unwrap_or("archive".into())).or_insert(artifact);
    match stored.bytes == bytes {
        true => StatusCode::CREATED.into_response(),
        false => refusal(StatusCode::BAD_REQUEST, "another artifact of this type exists"),
    }
}

async fn file_in(mut form: Multipart) -> Option<(String, Bytes)> {
    let part = form.next_field().await.ok()?.filter(|part| part.name() == Some("file"))?;
    Some((part.file_name()?.into(), part.bytes().await.ok()?))
}

pub(super) async fn download(
    State(shared): State<Arc<Shared>>,
    Path(id): Path<u64>,
    Query(query): Parameters,
    headers: HeaderMap,
) -> Response {
    let url = {
        let ledger = shared.ledger();
        if !ledger.is_live_token(header(&headers, "job-token")) {
            return refusal(StatusCode::UNAUTHORIZED, "Unauthorized");
        }
        ledger.options.public_url.clone()
    };
    match archive(&shared, id) {
        None => refusal(StatusCode::NOT_FOUND, "Not found"),
        Some(bytes) if query.get("direct_download").is_some_and(|value| value == "true") => {
            let location = format!("{url}/object-storage/{id}/{}", crc32fast::hash(&bytes));
            (StatusCode::FOUND, [("location", location)]).into_response()
        }
        Some(bytes) => bytes.into_response(),
    }
}

/// Where a direct download leads: it needs no token, only its signature.
pub(super) async fn stored(State(shared): State<Arc<Shared>>, Path((id, signature)): Path<(u64, u32)>) -> Response {
    let bytes = archive(&shared, id).filter(|bytes| crc32fast::hash(bytes) == signature);
    bytes.ok_or((StatusCode::FORBIDDEN, "<Error><Code>AccessDenied</Code></Error>")).into_response()
}

fn archive(shared: &Shared, id: u64) -> Option<Bytes> {
    Some(shared.ledger().job(id)?.artifacts.get("archive")?.bytes.clone())
}
