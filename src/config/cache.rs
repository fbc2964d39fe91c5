//! `[runners.cache]`.

use std::path::PathBuf;

use super::table::Table;
use crate::cloud::{Bucket, SigningKey};

const LOCAL_ONLY: &str = "caches stay on the machine that made them";

pub(super) fn read(cache: Table<'_>) -> Option<Bucket> {
    let kind = cache.text("Type").unwrap_or_default();
    if !["gcs", "gcsv2"].contains(&kind.to_ascii_lowercase().as_str()) {
        if !kind.is_empty() {
            cache.at("Type").warn(format!(r#"{kind:?} is not supported, so {LOCAL_ONLY}; use Type = "gcs""#));
        } else if ["gcs", "s3", "azure"].iter().any(|key| cache.in_use(key).is_some()) {
            cache.at("Type").warn(format!(r#"is not set, so {LOCAL_ONLY}; write Type = "gcs""#));
        }
        cache.skip();
        return None;
    }
    cache.without_effect(&["s3", "azure"], r#"Type is "gcs""#);
    let gcs = cache.table("gcs");
    if gcs.text("UniverseDomain").is_some_and(|domain| domain != "googleapis.com") {
        gcs.refuse(&["UniverseDomain"], "remove it to use a bucket in googleapis.com");
    }
    let bucket = Bucket {
        name: gcs.text("BucketName").unwrap_or_default(),
        path: cache.text("Path").unwrap_or_default().trim_matches('/').into(),
        shared: cache.is_on("Shared"),
        signing_key: signing_key(&gcs),
    };
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_.".contains(&byte);
    if bucket.name.is_empty() || !bucket.name.bytes().all(allowed) {
        gcs.at("BucketName").warn(format!("names no bucket, so {LOCAL_ONLY}; write the bare name, without gs://"));
        return None;
    }
    Some(bucket)
}

fn signing_key(gcs: &Table<'_>) -> SigningKey {
    match (gcs.text("CredentialsFile").map(PathBuf::from), gcs.text("AccessID"), gcs.text("PrivateKey")) {
        (Some(path), ..) => {
            gcs.without_effect(&["AccessID", "PrivateKey"], "CredentialsFile is set too, and wins");
            gcs.at("CredentialsFile").expect_file(&path, "Jobs run without the shared cache until it can");
            SigningKey::File(path)
        }
        (None, Some(email), Some(key)) => SigningKey::Inline { email, private_key: key.into() },
        (None, ..) => {
            gcs.without_effect(&["AccessID", "PrivateKey"], "a signing key needs both AccessID and PrivateKey");
            SigningKey::Default
        }
    }
}
