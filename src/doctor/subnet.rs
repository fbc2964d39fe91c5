//! The subnetworks that a pool's builders would be in.

use futures::future::join_all;
use spotrunner_cloud::{
    inquiry::{Api, InquiryError},
    project_in, region_in, region_of,
};
use spotrunner_pool::Placement;

use super::{google::Google, pool::Surveyed, report::Finding};

/// Google keeps the first two and the last two of each range.
const RESERVED_ADDRESSES: u64 = 4;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subnet {
    pub project: String,
    pub region: String,
    pub name: String,
}

impl Subnet {
    pub fn path(&self) -> String {
        format!("projects/{}/regions/{}/subnetworks/{}", self.project, self.region, self.name)
    }

    /// How a `gcloud` command names it.
    pub fn arguments(&self) -> Vec<String> {
        vec![self.name.clone(), format!("--project={}", self.project), format!("--region={}", self.region)]
    }
}

impl Surveyed<'_> {
    /// Each once.
    pub async fn subnets(&self, google: &Google) -> Vec<Result<Subnet, Finding>> {
        let mut distinct = Vec::new();
        for found in join_all(self.survey.placements.iter().map(|placement| self.subnet(google, placement))).await {
            if !distinct.contains(&found) {
                distinct.push(found);
            }
        }
        distinct
    }

    async fn subnet(&self, google: &Google, placement: &Placement) -> Result<Subnet, Finding> {
        let (interface, region) = (self.survey.interface(&self.shape, placement), region_of(&placement.zone));
        let named = |path: &str| Subnet {
            project: project_in(path).unwrap_or(&self.shape.project).into(),
            region: region_in(path).unwrap_or(region).into(),
            name: path.rsplit('/').next().unwrap_or_default().into(),
        };
        if let Some(subnet) = interface.subnetwork.as_deref().map(named) {
            let detail = format!("{} is in {}, and a builder in {region} cannot use it", subnet.name, subnet.region);
            let fix = "Give google-subnetwork as a bare name, which is looked for in each zone's region";
            return if subnet.region == region { Ok(subnet) } else { Err(Finding::failed("subnet", detail).fix(fix)) };
        }
        let Subnet { project, name, .. } = named(interface.network.as_deref().unwrap_or("default"));
        let unusable = |why: &str| {
            Finding::failed("subnet", format!("the network {name} of {project} {why}"))
                .fix("Name a subnetwork with google-subnetwork, or in the template")
                .gcloud(
                    "compute networks subnets list",
                    [format!("--project={project}"), format!("--regions={region}")],
                )
        };
        match google.inquiry.get(Api::Compute, &format!("projects/{project}/global/networks/{name}")).await {
            Ok(network) if network["autoCreateSubnetworks"] == true => {
                let links = network["subnetworks"].as_array().into_iter().flatten().filter_map(|link| link.as_str());
                let in_region = links.map(named).filter(|subnet| subnet.region == region);
                // The automatic one has the network's name, unless that was taken.
                in_region
                    .min_by_key(|subnet| subnet.name != name)
                    .ok_or_else(|| unusable(&format!("has no subnetwork in {region}")))
            }
            Ok(_) => Err(unusable("is a custom one, so Google picks no subnetwork by itself")),
            Err(InquiryError::NotFound(_)) => Err(unusable("does not exist")),
            Err(refusal) => {
                Err(google.unchecked("subnet", &format!("cannot read the network {name}"), &refusal, &project))
            }
        }
    }

    pub async fn check_subnets(&self, google: &Google) -> Vec<Finding> {
        let check = async |found| match found {
            Ok(subnet) => self.check_subnet(google, &subnet).await,
            Err(finding) => finding,
        };
        join_all(self.subnets(google).await.into_iter().map(check)).await
    }

    async fn check_subnet(&self, google: &Google, subnet: &Subnet) -> Finding {
        let Subnet { project, region, name } = subnet;
        let found = match google.inquiry.get(Api::Compute, &subnet.path()).await {
            Ok(found) => found,
            Err(InquiryError::NotFound(_)) => {
                return Finding::failed("subnet", format!("{project} has no subnetwork {name} in {region}"))
                    .fix("Correct google-subnetwork, or the template. Under Shared VPC, give its whole path")
                    .gcloud("compute networks subnets list", [format!("--project={project}")]);
            }
            Err(refusal) => return google.unchecked("subnet", &format!("cannot read {name}"), &refusal, project),
        };
        let range = found["ipCidrRange"].as_str().unwrap_or("without IPv4");
        let prefix = range.split_once('/').and_then(|(_, length)| length.parse::<u32>().ok()).unwrap_or(32).min(32);
        let addresses = (1_u64 << (32 - prefix)).saturating_sub(RESERVED_ADDRESSES);
        let detail = format!("{name} in {region}, {range}");
        let with = |flag: String| subnet.arguments().into_iter().chain([flag]);
        if addresses < self.most_vms.into() {
            let wanted = (u64::from(self.most_vms) + RESERVED_ADDRESSES).next_power_of_two().ilog2();
            Finding::failed("subnet", format!("{detail}, has {addresses} addresses for up to {} VMs", self.most_vms))
                .fix("Enlarge it, or lower `limit`")
                .gcloud(
                    "compute networks subnets expand-ip-range",
                    with(format!("--prefix-length={}", 32_u32.saturating_sub(wanted))),
                )
        } else if !self.shape.external_address && found["privateIpGoogleAccess"] != true {
            Finding::warning(
                "subnet",
                format!("{detail}, lacks Private Google Access, and builders have no external address"),
            )
            .fix("Turn it on, for caches. GitLab and registries need Cloud NAT or a proxy, which --boot tries")
            .gcloud("compute networks subnets update", with("--enable-private-ip-google-access".into()))
        } else {
            Finding::ok("subnet", detail)
        }
    }
}
