//! `[runners.cache.s3]`, and the keys that stood directly in `[runners.cache]` before it.

use spotrunner_cloud::{S3, S3Server, Service};
use url::Url;

use super::cache::bucket_name;
use crate::reader::table::Table;

pub(crate) const OLD_KEYS: [&str; 6] =
    ["ServerAddress", "AccessKey", "SecretKey", "BucketName", "BucketLocation", "Insecure"];
const ENCRYPTIONS: [(&str, &str); 6] = [
    ("S3", "AES256"),
    ("AES256", "AES256"),
    ("KMS", "aws:kms"),
    ("aws:kms", "aws:kms"),
    ("DSSE-KMS", "aws:kms:dsse"),
    ("aws:kms:dsse", "aws:kms:dsse"),
];

pub(crate) fn read(cache: &Table<'_>) -> Option<(String, Service)> {
    let s3 = cache.table("s3");
    // A new key that is written false still wins; an empty one is a template's leaving.
    let is_new = |key| s3.in_use(key).is_some() || (key == "Insecure" && s3.switch(key).is_some());
    let holder = |key| if is_new(key) || cache.in_use(key).is_none() { &s3 } else { cache };
    let (outdone, taken): (Vec<_>, Vec<_>) = OLD_KEYS.into_iter().partition(|key| is_new(key));
    cache.without_effect(&outdone, "[runners.cache.s3] sets it too, and wins");
    let taken: Vec<_> = taken.into_iter().filter(|key| cache.in_use(key).is_some()).collect();
    if let Some(first) = taken.first() {
        cache.at(first).warn(format!(
            "takes effect here, though gitlab-runner has ignored it since 12.0; move {} to [runners.cache.s3]",
            taken.join(", ")
        ));
    }
    s3.without_effect(
        &["RoleARN", "UploadRoleARN", "AssumeRoleMaxConcurrency", "DisableAssumeRoleCredentialsCaching"],
        "no role is assumed; each URL is signed with the access key, for one object",
    );

    let is_insecure = holder("Insecure").is_on("Insecure");
    let address = holder("ServerAddress").parsed("ServerAddress", |address| server(address, is_insecure));
    let server = match address.filter(|url| url.as_str() != "https://s3.amazonaws.com/") {
        Some(url) => {
            s3.without_effect(&["DualStack", "Accelerate"], "ServerAddress names the server");
            S3Server::At(url)
        }
        None => {
            S3Server::Amazon { dual_stack: s3.switch("DualStack").unwrap_or(true), accelerate: s3.is_on("Accelerate") }
        }
    };
    let (region, path_style) = (holder("BucketLocation").text("BucketLocation"), s3.switch("PathStyle"));
    let (name, encryption) = (bucket_name(holder("BucketName"), |_| true), encryption(&s3));

    let is_written = s3.choice("AuthenticationType", &[("access-key", true), ("iam", false)]).unwrap_or(true);
    let written = holder("AccessKey").text("AccessKey").zip(holder("SecretKey").text("SecretKey"));
    let variable = |name| cache.place.reading.variable(name);
    let ambient = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
    let keys = written.filter(|_| is_written).map(|keys| (keys, s3.text("SessionToken")));
    s3.tolerate(&["SessionToken"]);
    let Some(((access_key, secret_key), token)) = keys.or(ambient.map(|keys| (keys, variable("AWS_SESSION_TOKEN"))))
    else {
        let fix = "write AccessKey and SecretKey without AuthenticationType, or set AWS_ACCESS_KEY_ID and \
                   AWS_SECRET_ACCESS_KEY for the service";
        s3.at("AccessKey")
            .disable_bucket("no key is in force, and AWS's roles and profiles are not supported", Some(fix));
        return None;
    };
    let (secret_key, session_token) = (secret_key.into(), token.map(Into::into));
    Some((name?, Service::S3(S3 { server, region, path_style, access_key, secret_key, session_token, encryption })))
}

fn server(address: &str, is_insecure: bool) -> Result<Url, String> {
    let scheme = if is_insecure { "http" } else { "https" };
    let url = if address.contains("://") { Url::parse(address) } else { Url::parse(&format!("{scheme}://{address}")) };
    let is_plain =
        |url: &Url| matches!(url.scheme(), "http" | "https") && !url.authority().contains('@') && url.query().is_none();
    url.ok().filter(is_plain).ok_or(r#"write a host and perhaps a port, such as "cache.example.com:9000""#.into())
}

fn encryption(s3: &Table<'_>) -> Vec<(&'static str, String)> {
    let kind = s3.choice("ServerSideEncryption", &ENCRYPTIONS);
    let mut headers = Vec::from_iter(kind.map(|kind| ("x-amz-server-side-encryption", kind.into())));
    if kind.is_some_and(|kind| kind.starts_with("aws:kms")) {
        headers
            .extend(s3.text("ServerSideEncryptionKeyID").map(|id| ("x-amz-server-side-encryption-aws-kms-key-id", id)));
    } else {
        s3.without_effect(&["ServerSideEncryptionKeyID"], r#"ServerSideEncryption is not "KMS" or "DSSE-KMS""#);
    }
    headers
}
