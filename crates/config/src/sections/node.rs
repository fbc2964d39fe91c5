//! What is done on a builder before its first job, and the way there.

use std::{collections::BTreeMap, time::Duration};

use russh::keys::{Algorithm, PublicKey};
use spotrunner_cloud::Shape;
use spotrunner_job::{DockerSettings, EngineSettings, NodeSetup};
use spotrunner_protocol::Jump;
use url::{Host, Url};

use super::shape::is_user_name;
use crate::reader::{options::Options, table::Table};

const LONGEST_COMMAND: usize = 64 * 1024;
const DEFAULT_PREPULL_IMAGES: u32 = 3;

pub(crate) fn engine(options: &Options<'_>) -> EngineSettings {
    let mut flags: Vec<_> =
        options.all("engine-opt").iter().map(|option| format!("--{}", option.value.trim_start_matches('-'))).collect();
    for flag in ["registry-mirror", "insecure-registry", "label"] {
        flags.extend(options.all(&format!("engine-{flag}")).iter().map(|option| format!("--{flag}={}", option.value)));
    }
    flags.extend(options.one("engine-storage-driver").map(|option| format!("--storage-driver={}", option.value)));
    // docker-machine takes "none" to mean that the image has Docker, which is found out here anyway.
    let install_url = options.checked("engine-install-url", |url| url == "none" || is_url(url), "write an https URL");
    EngineSettings {
        install_url: install_url.filter(|url| url != "none"),
        flags,
        environment: options.all("engine-env").iter().filter_map(|option| option.pair('=')).collect(),
    }
}

pub(crate) fn setup(
    own: &Table<'_>,
    options: &Options<'_>,
    shape: &Shape,
    docker: &DockerSettings,
    max_wait: Duration,
) -> NodeSetup {
    let is_asked_by_metadata = |key: &&str| shape.metadata.get(*key).is_some_and(|value| value == "true");
    let awaits_cloud_init = options.is_on("google-cos-wait-for-cloud-init")
        | options.is_on("google-cos-docker-network-readiness-gate")
        | ["gitlab-wait-for-cloud-init", "gitlab-docker-network-readiness-gate"].iter().any(is_asked_by_metadata);
    let common = common_setup(own, Some(docker), max_wait);
    NodeSetup {
        awaits_cloud_init,
        awaits_gpu_driver: common.awaits_gpu_driver || shape.accelerator.is_some(),
        network_check_url: options.advisory(
            "google-cos-docker-network-readiness-url",
            "write an http or https URL",
            |text| is_url(text).then(|| text.into()),
        ),
        ..common
    }
}

/// What needs no machine option.
pub(crate) fn common_setup(own: &Table<'_>, docker: Option<&DockerSettings>, max_wait: Duration) -> NodeSetup {
    let asks_for_gpus = |docker: &DockerSettings| {
        docker.resources.gpus.is_some()
            || docker.service_resources.gpus.is_some()
            || docker.devices.iter().any(|device| device.starts_with("/dev/nvidia"))
    };
    NodeSetup {
        sysctls: sysctls(own),
        awaits_gpu_driver: docker.is_some_and(asks_for_gpus),
        ready_command: own.parsed("ready_command", command),
        patience: max_wait,
        ..NodeSetup::default()
    }
}

pub(crate) fn command(text: &str) -> Result<String, String> {
    if text.len() > LONGEST_COMMAND || text.contains('\0') {
        return Err(format!(
            "write a shell script of at most {} KiB, without a null character",
            LONGEST_COMMAND / 1024
        ));
    }
    Ok(text.to_owned())
}

pub(crate) fn prepull_images(own: &Table<'_>) -> u32 {
    own.count("prepull_images").unwrap_or(DEFAULT_PREPULL_IMAGES)
}

fn is_url(text: &str) -> bool {
    Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}

fn sysctls(own: &Table<'_>) -> BTreeMap<String, String> {
    let is_part =
        |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let mut sysctls = BTreeMap::new();
    for (name, value, place) in own.flattened("sysctls") {
        if !name.contains('.') || !name.split('.').all(is_part) {
            place.error(r#"write a kernel setting's name, such as "vm.max_map_count""#);
        } else if value.is_empty() || value.contains(char::is_control) {
            place.error("write the value on one line");
        }
        sysctls.insert(name, value);
    }
    sysctls
}

pub(crate) fn jump(own: &Table<'_>) -> Option<Jump> {
    let (place, host_key) = (own.parsed("jump_host", login), own.parsed("jump_host_key", host_key));
    match (own.text("jump_host"), own.text("jump_host_key")) {
        (Some(_), None) => own.at("jump_host").error(
            "needs jump_host_key, or anyone could pose as this host; \
             set it to the contents of /etc/ssh/ssh_host_ed25519_key.pub there",
        ),
        (None, Some(_)) => own.at("jump_host_key").error("needs jump_host; add that, or remove this"),
        _ => {}
    }
    place.zip(host_key).map(|((username, host, port), host_key)| Jump { username, host, port, host_key })
}

fn login(text: &str) -> Result<(String, String, u16), String> {
    let url = Url::parse(&format!("ssh://{}", text.trim().trim_start_matches("ssh://"))).ok();
    let url = url.filter(|url| is_user_name(url.username()) && url.password().is_none() && url.path().is_empty());
    let parts = url.and_then(|url| {
        let host = match url.host()? {
            Host::Ipv6(address) => address.to_string(),
            other => other.to_string(),
        };
        Some((url.username().into(), host, url.port().unwrap_or(22)))
    });
    parts.ok_or(r#"write USER@HOST or USER@HOST:PORT, such as "spotrunner@bastion.example.com""#.into())
}

/// Takes a line of a `.pub` file, or of `ssh-keyscan`, which begins with the host's name.
fn host_key(text: &str) -> Result<String, String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let is_usable = |text: &String| {
        PublicKey::from_openssh(text)
            .is_ok_and(|key| matches!(key.algorithm(), Algorithm::Ed25519 | Algorithm::Ecdsa { .. }))
    };
    let key = words.windows(2).map(|pair| pair.join(" ")).find(is_usable);
    key.ok_or(r#"write the host's public Ed25519 or ECDSA key, such as "ssh-ed25519 AAAA…""#.into())
}
