//! The organisation policies that can stand in a builder's way.

use futures::future::join_all;
use serde_json::Value;
use spotrunner_cloud::inquiry::Api;

use super::{google::Google, pool::Surveyed, report::Finding};

pub const CHECK: &str = "policies";
const OS_LOGIN: [&str; 2] = ["compute.requireOsLogin", "compute.managed.requireOsLogin"];
/// Leaves guest attributes empty.
const NO_ATTRIBUTES: &str = "compute.disableGuestAttributesAccess";
/// Refuses a VM that asks for them.
const NO_ASKING_FOR_ATTRIBUTES: &str = "compute.managed.disableGuestAttributesAccess";
const NO_CONSOLE: &str = "compute.disableInstanceDataAccessApis";
const EXTERNAL_ADDRESSES: &str = "compute.vmExternalIpAccess";
const TRUSTED_IMAGES: &str = "compute.trustedImageProjects";
const NO_EXTERNAL_ADDRESSES: &str = "compute.managed.vmExternalIpAccess";
const SHIELDED_VM: &str = "compute.requireShieldedVm";
const ALL: [&str; 9] = [
    OS_LOGIN[0],
    OS_LOGIN[1],
    NO_ATTRIBUTES,
    NO_ASKING_FOR_ATTRIBUTES,
    NO_CONSOLE,
    EXTERNAL_ADDRESSES,
    NO_EXTERNAL_ADDRESSES,
    TRUSTED_IMAGES,
    SHIELDED_VM,
];

impl Surveyed<'_> {
    pub async fn check_policies(&self, google: &Google) -> Vec<Finding> {
        let project = &self.shape.project;
        let read = async |constraint| {
            let path = format!("projects/{project}/policies/{constraint}:getEffectivePolicy");
            (constraint, google.inquiry.get(Api::OrgPolicy, &path).await)
        };
        let policies = join_all(ALL.map(read)).await;
        let rules = |constraint: &str| {
            let policy =
                policies.iter().find(|(name, _)| *name == constraint).and_then(|(_, policy)| policy.as_ref().ok());
            policy.and_then(|policy| policy["spec"]["rules"].as_array()).map_or(&[][..], Vec::as_slice)
        };
        let is_enforced = |constraint: &str| rules(constraint).iter().any(|rule| rule["enforce"] == true);
        let forbids = |constraint: &str, effect: &str, other_way: &str| {
            Finding::failed(CHECK, format!("{constraint} {effect}"))
                .fix(format!("{other_way}Have an organisation policy administrator lift it for the project"))
                .gcloud("org-policies reset", [constraint, &format!("--project={project}")])
        };
        let mut findings = Vec::new();
        for constraint in OS_LOGIN.into_iter().filter(|constraint| is_enforced(constraint)) {
            findings.push(forbids(
                constraint,
                "is enforced, and builders need OS Login off to accept the manager's key",
                "",
            ));
        }
        if is_enforced(NO_ASKING_FOR_ATTRIBUTES) {
            findings.push(forbids(NO_ASKING_FOR_ATTRIBUTES, "is enforced, and builders ask for guest attributes", ""));
        }
        match (is_enforced(NO_ATTRIBUTES), is_enforced(NO_CONSOLE)) {
            (true, true) => {
                let effect = format!("and {NO_CONSOLE} are both enforced, so no builder's host key can be read");
                findings.push(forbids(NO_ATTRIBUTES, &effect, ""));
            }
            (true, false) => {
                let detail = format!("{NO_ATTRIBUTES} is enforced, so host keys are read from the serial console");
                findings.push(Finding::ok(CHECK, detail));
            }
            _ => {}
        }
        for constraint in [EXTERNAL_ADDRESSES, NO_EXTERNAL_ADDRESSES] {
            if self.shape.external_address && (is_enforced(constraint) || !allows(rules(constraint), None)) {
                let other_way = match self.shape.template {
                    Some(_) => "Make a template with --no-address, and use Cloud NAT. Or: ",
                    None => "Add google-use-internal-ip-only, with Cloud NAT. Or: ",
                };
                findings.push(forbids(constraint, "gives new VMs no external address", other_way));
            }
        }
        if is_enforced(SHIELDED_VM) && !self.shape.secure_boot {
            let other_way = match self.shape.template {
                Some(_) => "Make a template with --shielded-secure-boot. Or: ",
                None => "Set secure_boot = true in [runners.spotrunner]. Or: ",
            };
            findings.push(forbids(SHIELDED_VM, "is enforced, and builders have Secure Boot off", other_way));
        }
        let image_project = format!("projects/{}", self.image_project());
        if !self.shape.image.is_empty() && !allows(rules(TRUSTED_IMAGES), Some(&image_project)) {
            let other_way = "Choose a trusted image, in google-machine-image or the template. Or: ";
            findings.push(forbids(TRUSTED_IMAGES, &format!("does not allow the images of {image_project}"), other_way));
        }
        let unread: Vec<_> =
            policies.iter().filter_map(|(name, policy)| Some((*name, policy.as_ref().err()?))).collect();
        if let Some((first, refusal)) = unread.first() {
            let what = if unread.len() == 1 {
                first
            } else {
                "those on OS Login, guest attributes, addresses, images and Shielded VM"
            };
            findings.push(google.unchecked(CHECK, &format!("cannot read {what}"), refusal, project));
        } else if findings.is_empty() {
            findings.push(Finding::ok(
                CHECK,
                "none on OS Login, guest attributes, addresses, images or Shielded VM is in the way",
            ));
        }
        findings
    }
}

/// `None` is a value that no list can hold, such as a future VM's name. A whole folder's values get the benefit of the doubt.
fn allows(rules: &[Value], value: Option<&str>) -> bool {
    let listed = |list| {
        let entries = rules.iter().filter_map(|rule| rule["values"][list].as_array()).flatten();
        entries.filter_map(Value::as_str).map(|entry| entry.trim_start_matches("is:")).collect::<Vec<_>>()
    };
    let (allowed, denied) = (listed("allowedValues"), listed("deniedValues"));
    let is_allowed =
        allowed.is_empty() || allowed.iter().any(|entry| Some(*entry) == value || entry.starts_with("under:"));
    let has = |flag| rules.iter().any(|rule| rule[flag] == true);
    !has("denyAll") && !denied.iter().any(|entry| Some(*entry) == value) && (has("allowAll") || is_allowed)
}
