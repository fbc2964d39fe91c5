//! Machine types that cannot exist. Google adds series, so one that is not known here is taken on trust.

use crate::reader::findings::{Place, suggestion};

const NO_VM: &str = "no VM of it can be made";
const KINDS: [&str; 3] = ["standard", "highmem", "highcpu"];
const SHARED_CORE: [&str; 5] = ["e2-micro", "e2-small", "e2-medium", "f1-micro", "g1-small"];
/// The series that Google no longer extends, with their counts of vCPUs.
const COUNTS: [(&str, &[u32]); 9] = [
    ("e2", &[2, 4, 8, 16, 32]),
    ("n1", &[1, 2, 4, 8, 16, 32, 64, 96]),
    ("n2", &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128]),
    ("n2d", &[2, 4, 8, 16, 32, 48, 64, 80, 96, 128, 224]),
    ("t2a", &[1, 2, 4, 8, 16, 32, 48]),
    ("t2d", &[1, 2, 4, 8, 16, 32, 48, 60]),
    ("c2", &[4, 8, 16, 30, 60]),
    ("c2d", &[2, 4, 8, 16, 32, 56, 112]),
    ("c3", &[4, 8, 22, 44, 88, 176, 192]),
];

/// For a type that builders are to have.
pub(crate) fn doubt_for_vms(place: &Place<'_>, name: &str) {
    doubt(place, name, NO_VM);
}

pub(crate) fn doubt(place: &Place<'_>, name: &str, consequence: &str) {
    if let Some(fault) = fault_of(name) {
        place.warn(format!("there is no machine type {:?}, so {consequence}; {fault}", format!("{name:.64}")));
    }
}

pub(crate) fn fault_of(name: &str) -> Option<String> {
    let like = || Some("write one such as n2-standard-2".into());
    match name.split('-').collect::<Vec<_>>()[..] {
        _ if SHARED_CORE.contains(&name) => None,
        ["custom", vcpus, memory, ..] | [_, "custom", vcpus, memory, ..] => {
            let has_vcpus = ["micro", "small", "medium"].contains(&vcpus) || vcpus.parse().is_ok_and(is_count);
            let is_whole = has_vcpus && memory.parse().is_ok_and(|mib: u32| mib > 0 && mib.is_multiple_of(256));
            (!is_whole).then(|| "a custom type has 1 vCPU or an even number, and a multiple of 256 MiB".into())
        }
        // Those of GPUs and TPUs are named by their chips.
        [_, kind, size, ..] if kind.ends_with("gpu") || size.ends_with('t') => None,
        [series @ ("t2a" | "t2d" | "c2"), "highmem" | "highcpu", ..] => {
            Some(format!("{series} has only `standard` types"))
        }
        ["e2", "highmem", "32"] => Some("e2-highmem has at most 16 vCPUs".into()),
        [series, kind, vcpus, ..] if KINDS.contains(&kind) => {
            let counts = COUNTS.iter().find(|(known, _)| *known == series).map(|(_, counts)| *counts);
            match (vcpus.parse(), counts) {
                (Ok(vcpus), Some(counts)) if counts.contains(&vcpus) => None,
                (_, Some(counts)) => {
                    Some(format!("{series} has {} vCPUs", Vec::from_iter(counts.iter().map(u32::to_string)).join(", ")))
                }
                (Ok(vcpus), None) if !is_count(vcpus) => Some("a type has 1 vCPU or an even number".into()),
                (Ok(_), None) => None,
                (Err(_), None) => like(),
            }
        }
        [_, kind, _, ..] => suggestion(kind, KINDS).strip_prefix("; ").map(String::from),
        _ => like(),
    }
}

fn is_count(vcpus: u32) -> bool {
    vcpus == 1 || vcpus > 0 && vcpus.is_multiple_of(2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_exist_is_doubted() {
        let real = "n2-standard-2 e2-micro n1-ultramem-40 c3-standard-192-metal c4a-highcpu-1 c3-standard-4-lssd a2-highgpu-1g \
            n2-custom-4-8192 custom-1-1024 e2-custom-small-2048 n2d-custom-2-65536-ext n9-standard-6 m3-megamem-64 g2-standard-12 \
            ct5lp-hightpu-4t ct6e-standard-4t";
        for name in real.split_whitespace() {
            assert_eq!(fault_of(name), None, "{name}");
        }
        for (name, fault) in [
            ("n2-standrd-2", "did you mean `standard`?"),
            ("n2-standard-3", "n2 has 2, 4, 8,"),
            ("n2-standard-6", "n2 has 2, 4, 8,"),
            ("t2d-highmem-4", "only `standard`"),
            ("n4-highmem-3", "an even number"),
            ("n2-standard2", "such as n2-standard-2"),
            ("e2-large", "such as n2-standard-2"),
            ("n2-custom-4-8000", "256 MiB"),
            ("", "such as n2-standard-2"),
        ] {
            assert!(fault_of(name).is_some_and(|said| said.contains(fault)), "{name}: {:?}", fault_of(name));
        }
    }
}
