//! The `google-*` options that say what a VM looks like.

use std::{collections::BTreeMap, net::Ipv4Addr};

use spotrunner_cloud::{Accelerator, Shape};

use super::{image, selections};
use crate::reader::{options::Options, table::Table};

const DEFAULT_SCOPES: [&str; 3] = ["devstorage.read_only", "logging.write", "monitoring.write"];
pub(crate) const TAG: &str = "docker-machine";
pub(crate) const DEFAULT_USERNAME: &str = "spotrunner";
/// Metadata that spotrunner sets itself, with its value.
const RESERVED_METADATA: [(&str, &str); 2] = [("enable-oslogin", "FALSE"), ("enable-guest-attributes", "TRUE")];
const LARGEST_METADATA_VALUE: u64 = 256 * 1024;
/// Compute Engine allows 64, and spotrunner adds its own.
const MOST_LABELS: usize = 56;

pub(crate) fn read(options: &Options<'_>, own: &Table<'_>) -> Shape {
    let project = project(options);
    let template = own.parsed("instance_template", |text| template_path(text, &project));
    let selections = selections::read(options, template.is_some());
    let merged = Shape {
        spot: options.is_on("google-preemptible"),
        connect_to_internal_address: options.is_on("google-use-internal-ip") || own.in_use("jump_host").is_some(),
        tags: tags(options),
        labels: labels(options),
        metadata: metadata(options),
        username: username(options),
        secure_boot: own.is_on("secure_boot"),
        project,
        selections,
        template,
        ..Shape::default()
    };
    if merged.template.is_some() { merged } else { without_template(options, merged) }
}

/// Those that hold for every pool, whatever its executor.
pub(crate) fn add_own_keys(shape: Shape, own: &Table<'_>) -> Shape {
    let preemption_notice =
        own.duration_like("preemption_notice", r#""120s", the only notice that Compute Engine offers"#);
    if preemption_notice.is_some_and(|notice| notice != Shape::LONG_NOTICE) {
        own.at("preemption_notice").error(r#"Compute Engine offers only "120s"; write that, or remove this"#);
    }
    Shape { preemption_notice, uses_baked_image: own.is_on("use_baked_image"), ..shape }
}

fn without_template(options: &Options<'_>, merged: Shape) -> Shape {
    let internal_only = options.is_on("google-use-internal-ip-only");
    let is_size = |text: &str| text.parse().is_ok_and(|size: u32| (10..=65536).contains(&size));
    let disk_size = options.checked("google-disk-size", is_size, "write a number of gigabytes from 10 to 65536");
    let provisioned =
        |name| options.advisory(name, "write a number", |text| text.parse().ok()).filter(|count| *count > 0);
    let policy = |text: &str| Some(text.to_ascii_uppercase()).filter(|name| name == "MIGRATE" || name == "TERMINATE");
    let (service_account, scopes) = identity(options);
    Shape {
        image: image::read(options, &merged.selections),
        disk_size_gb: disk_size.and_then(|size| size.parse().ok()),
        disk_type: options.checked("google-disk-type", is_resource_name, "write a disk type, such as pd-balanced"),
        disk_iops: provisioned("google-provisioned-iops"),
        disk_throughput: provisioned("google-provisioned-throughput"),
        min_cpu_platform: options.one("google-min-cpu-platform").map(|option| option.value),
        accelerator: options
            .advisory("google-accelerator", "write count=1,type=nvidia-tesla-t4", accelerator)
            .filter(|accelerator| accelerator.count > 0),
        maintenance_policy: options.advisory("google-maintenance-policy", "write MIGRATE or TERMINATE", policy),
        network: options.checked("google-network", is_path, "write a name or a path").unwrap_or("default".into()),
        subnetwork: options.checked("google-subnetwork", is_path, "write a name or a path"),
        external_address: !internal_only,
        static_address: static_address(options, internal_only),
        connect_to_internal_address: merged.connect_to_internal_address || internal_only,
        service_account,
        scopes,
        ..merged
    }
}

pub(crate) fn template_path(text: &str, own_project: &str) -> Result<String, String> {
    let text = text.trim();
    let (project, rest) = match text.split_once("projects/") {
        Some((_, path)) => path.split_once('/').unwrap_or_default(),
        None => (own_project, text),
    };
    let (scope, name) = rest.split_once("/instanceTemplates/").unwrap_or(("global", rest));
    let is_scope = scope == "global" || scope.strip_prefix("regions/").is_some_and(is_resource_name);
    match is_scope && is_resource_name(name) && (project == own_project || is_project(project)) {
        true => Ok(format!("projects/{project}/{scope}/instanceTemplates/{name}")),
        false => Err(
            "write a global template's name, or a path such as projects/PROJECT/regions/REGION/instanceTemplates/NAME"
                .into(),
        ),
    }
}

fn accelerator(text: &str) -> Option<Accelerator> {
    let (mut kind, mut count) = (None, 1);
    for part in text.split(',') {
        match part.split_once('=').map(|(key, value)| (key.trim(), value.trim()))? {
            ("type", name) if is_resource_name(name) => kind = Some(name.into()),
            ("count", number) => count = number.parse().ok().filter(|count| *count <= 64)?,
            _ => return None,
        }
    }
    Some(Accelerator { kind: kind?, count })
}

fn static_address(options: &Options<'_>, internal_only: bool) -> Option<String> {
    let fits = |text: &str| is_resource_name(text) || text.parse::<Ipv4Addr>().is_ok();
    let address = options.checked("google-address", fits, "write a reserved external address, or its name")?;
    if internal_only {
        options.place.warn("google-address has no effect: google-use-internal-ip-only leaves out the external address");
    }
    (!internal_only).then_some(address)
}

pub(crate) fn is_path(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/".contains(&byte))
}

pub(crate) fn is_user_name(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('-') && name.len() <= 32 && is_label_value(&name.replace('.', "-"))
}

pub(crate) fn is_resource_name(text: &str) -> bool {
    text.starts_with(|letter: char| letter.is_ascii_lowercase())
        && !text.ends_with('-')
        && text.len() <= 63
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}

pub(crate) fn is_label_value(text: &str) -> bool {
    text.len() <= 63
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte))
}

/// Old projects have a domain in front, as in `example.com:builds`.
pub(crate) fn is_project(text: &str) -> bool {
    text.split(['.', ':']).all(|part| !part.is_empty() && is_label_value(part))
}

fn project(options: &Options<'_>) -> String {
    options.checked("google-project", is_project, "write the project's id, such as my-project").unwrap_or_else(|| {
        options.place.error(r#"the project is missing; add "google-project=PROJECT_ID""#);
        String::new()
    })
}

fn identity(options: &Options<'_>) -> (Option<String>, Vec<String>) {
    let is_account = |text: &str| text == "default" || (text.contains('@') && !text.contains([',', ' ']));
    let account = options.checked("google-service-account", is_account, "write an e-mail address, or default");
    let scopes = options.one("google-scopes");
    if options.is_on("google-no-service-account") {
        if account.is_some() || scopes.is_some() {
            options.place.warn("google-no-service-account wins over google-service-account and google-scopes");
        }
        return (None, Vec::new());
    }
    let account = account.unwrap_or("default".into());
    if account == "default" {
        options.place.warn(
            "builders get the project's default service account, and any job can use it; \
             add \"google-no-service-account\", or name a narrow one with google-service-account",
        );
    }
    let in_full = |scope: &str| match scope.contains('/') {
        true => scope.to_owned(),
        false => format!("https://www.googleapis.com/auth/{scope}"),
    };
    let scopes = scopes.map_or(DEFAULT_SCOPES.map(in_full).into(), |scopes| scopes.comma_list().map(in_full).collect());
    (Some(account), scopes)
}

fn username(options: &Options<'_>) -> String {
    let name = options.checked("google-username", is_user_name, "write a Linux user name, such as builder");
    if name.as_deref() == Some("root") {
        options
            .place
            .warn(format!("Google's images refuse google-username=root, so the user `{DEFAULT_USERNAME}` is used"));
    }
    name.filter(|name| name != "root").unwrap_or(DEFAULT_USERNAME.into())
}

fn tags(options: &Options<'_>) -> Vec<String> {
    let mut tags = vec![TAG.to_owned()];
    let Some(option) = options.one("google-tags") else { return tags };
    if !option.comma_list().all(is_resource_name) || option.comma_list().count() > 63 {
        option.reject("write up to 63 tags with commas between them, each of a-z, 0-9 and `-`, starting with a letter");
        return tags;
    }
    for tag in option.comma_list() {
        if !tags.iter().any(|known| known == tag) {
            tags.push(tag.into());
        }
    }
    tags
}

fn labels(options: &Options<'_>) -> BTreeMap<String, String> {
    let mut labels = BTreeMap::new();
    for option in options.all("google-label") {
        let Some((key, value)) = option.pair(':') else { continue };
        if key.starts_with("spotrunner-") {
            option.reject("labels that start with `spotrunner-` mark which manager owns a VM, so choose another key");
        } else if !key.starts_with(char::is_lowercase) || !is_label_value(&key) || !is_label_value(&value) {
            option.reject("write KEY:VALUE, each at most 63 of a-z, 0-9, `_` and `-`, the key starting with a letter");
        }
        labels.insert(key, value);
    }
    if labels.len() > MOST_LABELS {
        options.place.error(format!("google-label may be given at most {MOST_LABELS} times"));
    }
    labels
}

fn metadata(options: &Options<'_>) -> BTreeMap<String, String> {
    let inline = options.all("google-metadata").into_iter().filter_map(|option| Some((option.pair('=')?, option)));
    let from_files = options.all("google-metadata-from-file").into_iter().filter_map(|option| {
        let (key, path) = option.pair('=')?;
        let path = option.place.file_name(path);
        let text = option
            .place
            .read_file(&path, LARGEST_METADATA_VALUE)
            .and_then(|bytes| String::from_utf8(bytes).map_err(std::io::Error::other))
            .map_err(|error| format!("cannot read {}: {error}; builders are not made without it", path.display()));
        Some(((key, option.place.accept(text)?), option))
    });
    let mut metadata = BTreeMap::new();
    for ((key, value), option) in inline.chain(from_files).filter(|((_, value), _)| !value.is_empty()) {
        if let Some((_, needed)) = RESERVED_METADATA.iter().find(|(reserved, _)| *reserved == key) {
            if !value.eq_ignore_ascii_case(needed) {
                option
                    .place
                    .error(format!("spotrunner needs {key}={needed} to reach its builders; remove this option"));
            }
        } else if !is_label_value(&key.to_ascii_lowercase()) || value.len() as u64 > LARGEST_METADATA_VALUE {
            option.reject("write a key of letters, digits, `_` and `-`, and a value of at most 256 KiB");
        } else {
            metadata.insert(key, value);
        }
    }
    metadata
}
