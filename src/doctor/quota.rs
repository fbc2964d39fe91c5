//! Quota against the most VMs that the file allows. Pools that share a project's region add up.

use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::Value;
use spotrunner_cloud::{
    Disk, includes_gpus,
    inquiry::{Api, InquiryError},
    region_of,
};
use spotrunner_pool::Placement;

use super::{
    google::Google,
    pool::{Surveyed, number},
    report::{Finding, Status},
};

const CHECK: &str = "quota";
const BY_FAMILY: &str = "CPUS_PER_VM_FAMILY";
const ALL_REGIONS: &str = "CPUS_ALL_REGIONS";
const GPUS_IN_ALL_REGIONS: &str = "GPUS_ALL_REGIONS";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Quota {
    /// `None` for the whole project.
    region: Option<String>,
    metric: String,
    /// With [`BY_FAMILY`].
    family: Option<String>,
}

#[derive(Clone, Default)]
struct Demand {
    /// If every builder got its pool's first choice.
    usual: u64,
    /// If every builder went where it uses most of this quota.
    worst: u64,
    /// Some of `worst` is for disks that give way to lesser ones.
    has_default_disks: bool,
    /// For one builder of the size that needs most.
    least: u64,
    size: Option<String>,
}

impl Demand {
    fn of(amount: u64) -> Self {
        Self { usual: amount, worst: amount, ..Self::default() }
    }
}

/// For pools that are all in `project`.
pub async fn check(google: &Google, project: &str, pools: &[&Surveyed<'_>]) -> Vec<Finding> {
    let (mut total, mut findings) = (BTreeMap::<Quota, Demand>::new(), Vec::new());
    for (demands, unread) in join_all(pools.iter().map(|pool| pool.demands(google))).await {
        findings.extend(unread);
        for (quota, demand) in demands {
            let sum = total.entry(quota).or_default();
            (sum.usual, sum.worst) = (sum.usual.saturating_add(demand.usual), sum.worst.saturating_add(demand.worst));
            sum.has_default_disks |= demand.has_default_disks;
            if demand.least > sum.least {
                (sum.least, sum.size) = (demand.least, demand.size);
            }
        }
    }
    let judged = join_all(total.iter().map(|(quota, demand)| quota.judge(google, project, demand.clone()))).await;
    findings.into_iter().chain(judged.into_iter().flatten()).collect()
}

impl Surveyed<'_> {
    /// With a finding if some of it is unknown.
    async fn demands(&self, google: &Google) -> (BTreeMap<Quota, Demand>, Option<Finding>) {
        let placements = &self.survey.placements;
        let standard_vms = self.pool.policy.on_demand_limit.min(self.most_vms);
        let fallbacks = placements.iter().filter(|placement| placement.spot && standard_vms > 0);
        let fallbacks = fallbacks.map(|placement| (Placement { spot: false, ..placement.clone() }, standard_vms));
        let options: Vec<_> =
            placements.iter().map(|placement| (placement.clone(), self.most_vms)).chain(fallbacks).collect();
        let read = async |(placement, _): &(Placement, u32)| {
            tokio::try_join!(self.region(google, placement), self.machine_type(google, placement))
        };
        // Another type or region may have other quota.
        let is_only_way = |own: &Placement| {
            let mut of_size = placements.iter().filter(|other| other.size() == own.size());
            of_size.all(|it| it.machine_type == own.machine_type && region_of(&it.zone) == region_of(&own.zone))
        };
        let usual = self.pool.policy.sizes.usual_name();
        let first_choice = placements.iter().position(|placement| placement.size() == usual).unwrap_or(0);
        let (mut demands, mut unread) = (BTreeMap::<Quota, Demand>::new(), None);
        let facts = join_all(options.iter().map(read)).await;
        for (index, ((placement, vms), facts)) in options.iter().zip(facts).enumerate() {
            match facts {
                Ok((region, machine_type)) => {
                    for (quota, each) in self.use_of_one_vm(placement, &region, &machine_type) {
                        let (demand, vms) = (demands.entry(quota).or_default(), u64::from(*vms));
                        demand.worst = demand.worst.max(each.worst * vms);
                        demand.usual += if index == first_choice { each.usual * vms } else { 0 };
                        if !placement.is_default() && is_only_way(placement) && each.usual > demand.least {
                            (demand.least, demand.size) = (each.usual, placement.variant.size.clone());
                        }
                        demand.has_default_disks |= each.has_default_disks;
                    }
                }
                // Reported as a wrong zone or machine type.
                Err(InquiryError::NotFound(_)) => {}
                Err(refusal) => {
                    let what = format!("cannot work out what the pool {} needs", self.runner.id);
                    unread = Some(google.unchecked(CHECK, &what, &refusal, &self.shape.project));
                }
            }
        }
        (demands, unread)
    }

    fn use_of_one_vm(&self, placement: &Placement, region: &Value, machine_type: &Value) -> Vec<(Quota, Demand)> {
        let regional = |metric: &str| Quota {
            region: Some(region_of(&placement.zone).into()),
            metric: metric.into(),
            family: None,
        };
        // Spot VMs draw on the standard quota only where the project has no preemptible one.
        let for_spot = |metric: &str| {
            let metric = format!("PREEMPTIBLE_{metric}");
            (placement.spot && listed(region, &metric).is_some_and(|(limit, _)| limit > 0)).then(|| regional(&metric))
        };
        let mut uses = vec![(regional("INSTANCES"), 1)];
        if !includes_gpus(&placement.machine_type) {
            let series = placement.machine_type.split('-').next().unwrap_or_default().to_uppercase();
            let standard = match series.as_str() {
                "N1" | "E2" | "F1" | "G1" | "CUSTOM" => regional("CPUS"),
                "N2" | "N2D" | "C2" | "C2D" | "C3" | "T2A" | "T2D" | "M1" | "M2" | "M3" => {
                    regional(&format!("{series}_CPUS"))
                }
                _ => Quota { family: Some(series), ..regional(BY_FAMILY) },
            };
            let cpus = machine_type["guestCpus"].as_u64().unwrap_or(0);
            uses.push((for_spot("CPUS").unwrap_or(standard), cpus));
            uses.push((Quota { region: None, ..regional(ALL_REGIONS) }, cpus));
        }
        let built_in = &machine_type["accelerators"][0];
        let built_in = built_in["guestAcceleratorType"].as_str().zip(built_in["guestAcceleratorCount"].as_u64());
        let attached = self.shape.accelerator.as_ref().map(|gpu| (gpu.kind.as_str(), gpu.count.into()));
        if let Some((kind, count)) = attached.or(built_in) {
            let metric = format!("{}_GPUS", kind.replace("tesla-", "").replace('-', "_").to_uppercase());
            uses.push((for_spot(&metric).unwrap_or(regional(&metric)), count));
            uses.push((Quota { region: None, ..regional(GPUS_IN_ALL_REGIONS) }, count));
        }
        uses.extend(self.shape.external_address.then(|| (regional("IN_USE_ADDRESSES"), 1)));
        let disks = self.use_of_one_disk(placement).into_iter().map(|(metric, demand)| (regional(metric), demand));
        uses.into_iter().map(|(quota, amount)| (quota, Demand::of(amount))).chain(disks).collect()
    }

    fn use_of_one_disk(&self, placement: &Placement) -> Vec<(&'static str, Demand)> {
        // A template may leave the size to the image, and Google's images take 10 GB.
        let size = |disk: Disk| u64::from(disk.size_gb.max(10));
        let disk = self.shape.disk(placement);
        let Some(modest) = self.shape.modest_disk(placement) else {
            return vec![(disk.quota(), Demand::of(size(disk)))];
        };
        let is_same_quota = modest.quota() == disk.quota();
        vec![
            (disk.quota(), Demand { usual: 0, worst: size(disk), has_default_disks: true, ..Demand::default() }),
            (
                modest.quota(),
                Demand { usual: if is_same_quota { size(modest) } else { 0 }, ..Demand::of(size(modest)) },
            ),
        ]
    }
}

impl Quota {
    /// The limit and what is in use. `None` if Google lists no such quota.
    async fn read(&self, google: &Google, project: &str) -> Result<Option<(u64, u64)>, InquiryError> {
        let within = self.region.as_ref().map(|region| format!("/regions/{region}")).unwrap_or_default();
        let holder = google.inquiry.get(Api::Compute, &format!("projects/{project}{within}")).await?;
        if let Some(found) = listed(&holder, &self.metric) {
            return Ok(Some(found));
        }
        if self.family.is_none() {
            return Ok(None);
        }
        // Only Cloud Quotas has the newer series, and it does not say how much is in use.
        let path = format!("projects/{project}/locations/global/services/{}/quotaInfos/{}", Api::Compute, self.id());
        let info = google.inquiry.get(Api::Quotas, &path).await?;
        let fits = |entry: &&Value| {
            let has = |key: &str, value: &Option<String>| {
                entry["dimensions"][key].as_str().is_none_or(|it| Some(it) == value.as_deref())
            };
            has("region", &self.region) && has("vm_family", &self.family)
        };
        // The most specific comes first. A zero is left out, and -1 is no limit.
        let entry = info["dimensionsInfos"].as_array().into_iter().flatten().find(fits);
        Ok(entry
            .map(|entry| (number::<i64>(&entry["details"]["value"]).unwrap_or(0).try_into().unwrap_or(u64::MAX), 0)))
    }

    /// Its name in Cloud Quotas.
    fn id(&self) -> String {
        format!("{}-per-project{}", self.metric.replace('_', "-"), if self.region.is_some() { "-region" } else { "" })
    }

    async fn judge(&self, google: &Google, project: &str, demand: Demand) -> Option<Finding> {
        let Demand { usual, worst, has_default_disks, least, size } = demand;
        let family = self.family.as_ref().map(|family| format!(" for {family}")).unwrap_or_default();
        let region = self.region.as_ref().map(|region| format!(" in {region}")).unwrap_or_default();
        let name = format!("{}{family}{region}", self.metric);
        let (limit, usage) = match self.read(google, project).await {
            Ok(Some(found)) => found,
            // Only some projects have these.
            Ok(None) if self.region.is_none() => return None,
            Ok(None) => {
                let finding =
                    Finding::unchecked(CHECK, format!("{name} is not listed, and the file needs up to {worst}"));
                return Some(finding.fix("Look it up under IAM & Admin > Quotas"));
            }
            Err(refusal) => return Some(google.unchecked(CHECK, &format!("cannot read {name}"), &refusal, project)),
        };
        let in_use = if self.family.is_none() { format!(", with {usage} in use") } else { String::new() };
        let supply = if limit == u64::MAX { "no limit".into() } else { format!("{limit}{in_use}") };
        let detail = format!("{name}: the file needs up to {worst} of {supply}");
        let too_large =
            size.as_ref().map(|size| format!(". Not one builder of the size {size} fits")).unwrap_or_default();
        let (status, note) = match () {
            () if least > limit => (Status::Failed, too_large.as_str()),
            () if usual > limit => (Status::Failed, ""),
            () if worst > limit && has_default_disks => {
                (Status::Warning, ". Beyond it, builders get a slower or smaller disk")
            }
            () if worst > limit && size.is_some() => (
                Status::Warning,
                ". That is only if every job gets the size that needs most, or the pools fall back on it",
            ),
            () if worst > limit => (Status::Warning, ". That is only if the pools fall back on it"),
            () if worst.saturating_add(usage) > limit => {
                (Status::Warning, ". That fits only if what is in use is builders")
            }
            () => return Some(Finding::ok(CHECK, detail)),
        };
        let dimensions = self.region.iter().map(|region| format!("region={region}"));
        let dimensions: Vec<_> =
            dimensions.chain(self.family.iter().map(|family| format!("vm_family={family}"))).collect();
        let mut request = vec![
            format!("--project={project}"),
            format!("--service={}", Api::Compute),
            format!("--quota-id={}", self.id()),
            format!("--preferred-value={}", worst.saturating_add(usage)),
            "--email=YOUR_ADDRESS".into(),
        ];
        request.extend((!dimensions.is_empty()).then(|| format!("--dimensions={}", dimensions.join(","))));
        let finding = Finding::new(status, CHECK, format!("{detail}{note}")).fix("Lower `limit`, or ask for more");
        Some(finding.gcloud("beta quotas preferences create", request))
    }
}

/// The limit and usage of a metric among a region's or a project's quotas.
fn listed(holder: &Value, metric: &str) -> Option<(u64, u64)> {
    let quota = holder["quotas"].as_array()?.iter().find(|quota| quota["metric"] == metric)?;
    let limit = quota["limit"].as_f64().unwrap_or(0.0);
    Some((if limit < 0.0 { u64::MAX } else { limit as u64 }, quota["usage"].as_f64().unwrap_or(0.0) as u64))
}
