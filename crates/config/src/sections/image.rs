//! `google-machine-image`: the default, the public images that have ended, and one to put in their place.

use spotrunner_cloud::{Selection, architecture};

use super::shape::{is_project, is_resource_name};
use crate::{Pool, reader::options::Options};

/// Container-Optimized OS's oldest milestone that is still supported.
const OLDEST_MILESTONE: u32 = 121;
const OLDEST_UBUNTU_LTS: u32 = 2204;
const OLDEST_UBUNTU_INTERIM: u32 = 2610;
const OLDEST_DEBIAN: u32 = 12;

pub(crate) fn read(options: &Options<'_>, selections: &[Selection]) -> String {
    let Some(option) = options.one("google-machine-image") else {
        return format!("projects/{}", container_optimized(is_arm(selections)));
    };
    let path = match option.value.split_once("/projects/") {
        Some((_, path)) if option.value.starts_with("http") => path,
        _ => option.value.trim_start_matches('/').trim_start_matches("projects/"),
    };
    let fits = path.split_once("/global/images/").is_some_and(|(project, name)| {
        is_project(project) && is_resource_name(name.strip_prefix("family/").unwrap_or(name))
    });
    if !fits {
        option.reject("write PROJECT/global/images/NAME or PROJECT/global/images/family/FAMILY");
    }
    format!("projects/{path}")
}

fn is_arm(selections: &[Selection]) -> bool {
    let first_type = selections.first().and_then(|selection| selection.machine_type.as_deref());
    first_type.is_some_and(|name| architecture(name) == "aarch64")
}

fn container_optimized(is_arm: bool) -> &'static str {
    if is_arm { "cos-cloud/global/images/family/cos-arm64-stable" } else { "cos-cloud/global/images/family/cos-stable" }
}

/// A current image with a package manager and a writable root: Debian for those who have it, and otherwise Ubuntu.
pub(crate) fn general_purpose(image: &str, selections: &[Selection]) -> &'static str {
    match (image.starts_with("projects/debian-cloud/"), is_arm(selections)) {
        (true, false) => "debian-cloud/global/images/family/debian-13",
        (true, true) => "debian-cloud/global/images/family/debian-13-arm64",
        (false, false) => "ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64",
        (false, true) => "ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-arm64",
    }
}

pub(crate) fn suggested(image: &str, selections: &[Selection], suits_container_optimized: bool) -> &'static str {
    match suits_container_optimized {
        true => container_optimized(is_arm(selections)),
        false => general_purpose(image, selections),
    }
}

pub(crate) fn warn_if_ended(Pool { shape, suggested_image, .. }: &Pool, options: &Options<'_>) {
    let path = shape.image.trim_start_matches("projects/").split_once("/global/images/");
    let (Some((project, name)), Some(place)) = (path, options.in_use("google-machine-image")) else { return };
    if !has_ended(project, name) {
        return;
    }
    let successor = general_purpose(&shape.image, &shape.selections);
    let more = match successor == *suggested_image {
        true => String::new(),
        false if successor.starts_with(project) => {
            format!(", which has Docker built in, or use {successor}")
        }
        false => ", which has Docker built in".into(),
    };
    place.warn(format!(
        "this image is past its end of life, and may be gone; write \
         \"google-machine-image={suggested_image}\"{more}"
    ));
}

/// The release is the first number in a family's or an image's name, as in `cos-arm64-113-lts`.
fn has_ended(project: &str, name: &str) -> bool {
    let Some(release) = name.split('-').find_map(|part| part.parse::<u32>().ok()) else {
        return project == "coreos-cloud";
    };
    match project {
        "coreos-cloud" => true,
        "cos-cloud" => release < OLDEST_MILESTONE,
        // Long-term releases come in April of even years.
        "ubuntu-os-cloud" if release % 200 == 4 => release < OLDEST_UBUNTU_LTS,
        "ubuntu-os-cloud" => release < OLDEST_UBUNTU_INTERIM,
        "debian-cloud" => release < OLDEST_DEBIAN,
        "centos-cloud" => release < 9,
        "rhel-cloud" => release < 8,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::has_ended;

    #[test]
    fn an_images_end_goes_by_its_release_however_its_name_is_built() {
        for (project, ended, current) in [
            (
                "cos-cloud",
                "family/cos-117-lts cos-arm64-113-18244-85-5 cos-stable-105-17412-1-2 cos-69-1",
                "family/cos-stable family/cos-arm64-121-lts",
            ),
            (
                "ubuntu-os-cloud",
                "family/ubuntu-2504-amd64 ubuntu-minimal-2004-focal-v20220110 family/ubuntu-2210",
                "family/ubuntu-2204-lts ubuntu-2604-v1 family/ubuntu-2610-amd64",
            ),
            ("debian-cloud", "family/debian-9 debian-11-bullseye-v20240110", "family/debian-12-arm64"),
            ("coreos-cloud", "family/coreos-stable", ""),
            ("builds", "", "cos-69 ubuntu-1604"),
        ] {
            ended.split_whitespace().for_each(|name| assert!(has_ended(project, name), "{name}"));
            current.split_whitespace().for_each(|name| assert!(!has_ended(project, name), "{name}"));
        }
    }
}
