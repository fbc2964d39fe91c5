//! Caches in a real S3 server, and in Cloud Storage without a key.

use std::{fs, net::TcpListener, path::Path, process::Command};

use serde_json::json;

use crate::{
    harness::{FakeJob, Manager, PROGRAM, Record, World, wait_until},
    scene::assert_has,
};

const MINIO: &str = "/var/cache/spotrunner-test/minio-server/bin/minio";
pub const SECRET_KEY: &str = "the/secret+key";
/// Has much of what a signature can trip over.
const KEY: &str = "a  b+c=d&é";

impl World {
    /// Saves a cache, forgets this machine's copy, and gives the job that then tries to read it.
    fn round_trip(&self) -> [Record; 2] {
        let job = |script, policy| {
            let cache = json!({ "cache": [{ "key": KEY, "paths": ["kept"], "policy": policy }] });
            let job = FakeJob::new([script]).variable("GIT_STRATEGY", "empty").with(cache);
            self.succeeded(self.enqueue(job.with(json!({ "runner_info": { "timeout": 86_400 } }))))
        };
        let writer = job("echo $CI_JOB_ID >kept", "push");
        fs::remove_dir_all(self.path("work/cache")).unwrap();
        [writer, job("echo from job $(cat kept)", "pull")]
    }

    #[track_caller]
    fn keeps_a_cache(&self) {
        let [writer, reader] = self.round_trip();
        assert_eq!(reader.lines_equal_to(&format!("from job {}", writer.id)), 1);
        assert!(![writer, reader].iter().any(|job| job.log().contains("X-Amz-") || job.log().contains("WARNING")));
    }

    /// Gives its address too. It has the bucket `caches`, in a region that is not the default one.
    pub fn minio(&self) -> (Manager, String) {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new(MINIO);
        command
            .args(["server", "--address", &address])
            .arg(self.path("minio"))
            .env_clear()
            .env("HOME", self.path("home"));
        command.envs([("MINIO_ROOT_USER", "runner"), ("MINIO_ROOT_PASSWORD", SECRET_KEY), ("MINIO_CI_CD", "on")]);
        command.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_SITE_REGION", "eu-north-1")]);
        command.env("MINIO_KMS_SECRET_KEY", format!("cache-key:{}=", "A".repeat(43))).envs(self.google.environment());
        let server = Manager::spawn(&mut command, self.path("minio.log"));
        wait_until("MinIO to make the bucket", || ask(&address, &["-X", "PUT"], "").starts_with("HTTP/1.1 200"));
        (server, address)
    }
}

/// The answer's head, by a signer that is not ours.
pub fn ask(address: &str, arguments: &[&str], object: &str) -> String {
    let mut curl = Command::new("curl");
    curl.args(["-si", "--noproxy", "*", "--max-time", "20", "--aws-sigv4", "aws:amz:eu-north-1:s3", "--user"]);
    curl.arg(format!("runner:{SECRET_KEY}")).args(arguments).arg(format!("http://{address}/caches{object}"));
    String::from_utf8_lossy(&curl.output().unwrap().stdout).into()
}

#[test]
#[cfg_attr(without_micromamba, ignore = "needs micromamba, to install MinIO")]
fn a_cache_goes_through_a_real_s3_server() {
    let world = World::new();
    let (_minio, address) = world.minio();
    let start = |cache: &str| {
        let runner = world.runner("shell");
        let place = format!("ServerAddress = {address:?}\nBucketName = \"caches\"\nInsecure = true");
        world.write_config(&format!("{runner}[runners.cache]\nType = \"s3\"\n{cache}\n{place}\n"));
        let mut command = world.command(Path::new(PROGRAM));
        world.spawn(command.env("AWS_ACCESS_KEY_ID", "runner").env("AWS_SECRET_ACCESS_KEY", SECRET_KEY))
    };
    let head = |folder: &str| ask(&address, &["--head"], &format!("/{folder}/project/1/a%20%20b%2Bc%3Dd%26%C3%A9"));
    let keys = |secret: &str| format!("AccessKey = \"runner\"\nSecretKey = {secret:?}");

    // The old flat keys, and a region that has to be asked for.
    let manager = start(&format!("Path = \"ci\"\n{}", keys(SECRET_KEY)));
    world.keeps_a_cache();
    assert_has(&head("ci/runner/firstRunn"), &["HTTP/1.1 200"]);
    assert!(!manager.log().contains(SECRET_KEY) && !manager.log().contains("Assuming the region"));
    drop(manager);

    let encryption = "ServerSideEncryption = \"KMS\"\nServerSideEncryptionKeyID = \"cache-key\"";
    let manager = start(&format!(
        "Path = \"b\"\nShared = true\n[runners.cache.s3]\nBucketLocation = \"eu-north-1\"\n{encryption}"
    ));
    world.keeps_a_cache();
    assert_has(&head("b"), &["HTTP/1.1 200", "aws:kms"]);
    drop(manager);

    let _manager = start(&format!("[runners.cache.s3]\nBucketLocation = \"eu-north-1\"\n{}", keys("wrong")));
    assert_has(&world.round_trip()[0].log(), &["Failed to create cache", "SignatureDoesNotMatch"]);
}

#[test]
fn without_a_key_iam_signs_for_as_long_as_its_key_lasts() {
    let world = World::new();
    world.write_config(&(world.runner("shell") + "[runners.cache]\nType = \"gcs\"\ngcs.BucketName = \"caches\"\n"));
    let manager = world.spawn(world.command(Path::new(PROGRAM)).env_remove("GOOGLE_APPLICATION_CREDENTIALS"));
    world.keeps_a_cache();
    assert!(world.google.account.rights.demanded().contains("iam.serviceAccounts.signBlob"));
    assert_eq!((world.google.storage.objects().len(), world.google.storage.longest_validity()), (1, 12 * 3600));

    world.google.account.rights.change(|terms| terms.revoked.push("iam.serviceAccounts.signBlob".into()));
    let cache = json!({ "cache": [{ "key": "k", "paths": ["kept"] }] });
    world.succeeded(world.enqueue(FakeJob::new(["touch kept"]).with(cache)));
    assert_has(&manager.logs("Cannot sign cache URLs"), &["roles/iam.serviceAccountTokenCreator"]);
}
