//! A pool with what Google says of its template and regions, and the checks of what it names.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use serde_json::Value;
use spotrunner_cloud::{
    Accelerator, Cloud, CloudError, DEFAULT_DISK_GB, Gce, Shape, Survey, architecture,
    inquiry::{Answer, Api, InquiryError},
    project_in, region_of,
};
use spotrunner_config::{Pool, Runner};
use spotrunner_pool::Placement;

use super::{
    google::Google,
    report::{Finding, Status},
};

pub struct Surveyed<'a> {
    pub runner: &'a Runner,
    pub pool: &'a Pool,
    /// With a template's image, disk, address and account filled in.
    pub shape: Shape,
    pub survey: Arc<Survey>,
    pub most_vms: u32,
}

impl<'a> Surveyed<'a> {
    /// Fails if there is nothing that the other checks could go by.
    pub async fn new(
        google: &Google,
        cloud: &Gce,
        runner: &'a Runner,
        pool: &'a Pool,
        concurrent: u32,
    ) -> Result<Self, Finding> {
        let project = &pool.shape.project;
        if !google.is_usable {
            return Err(Finding::unchecked(
                "project",
                format!("nothing was tried in {project}, for want of credentials"),
            ));
        }
        match google.inquiry.get(Api::Compute, &format!("projects/{project}/aggregated/instances?maxResults=1")).await {
            Ok(_) | Err(InquiryError::Denied(..)) => {}
            Err(refusal) => {
                return Err(google.refused(
                    Status::Failed,
                    "project",
                    &format!("cannot use {project}"),
                    &refusal,
                    project,
                ));
            }
        }
        // The image has a check of its own.
        let survey = cloud.survey(&Shape { image: String::new(), ..pool.shape.clone() }).await;
        let survey = survey.map_err(|error| match error {
            CloudError::Rejected(why) | CloudError::Unauthenticated(why) => Finding::failed("placements", why),
            other => Finding::unchecked("placements", other.to_string()).fix("Try again"),
        })?;
        let shape = match &survey.template {
            Some(template) => Shape {
                template: survey.template_path(&pool.shape).cloned(),
                ..from_template(&pool.shape, &template.properties)
            },
            None => pool.shape.clone(),
        };
        let survey = Arc::new(survey);
        let most_vms = pool.surveyed(survey.clone()).policy.most_vms(concurrent);
        Ok(Self { runner, pool, shape, survey, most_vms })
    }

    /// What in its template keeps the pool from growing.
    pub fn check_template(&self) -> Vec<Finding> {
        let Some(template) = &self.survey.template else { return Vec::new() };
        let exclusive = template.exclusive_part().map(|part| {
            Finding::warning(
                "template",
                format!("it has {part}, which two VMs cannot share, so the pool has one at most"),
            )
            .fix("Make a template without it")
        });
        let snapshot = template.restores_snapshot().then(|| {
            Finding::warning(
                "template",
                "it restores a snapshot, which Google allows once in ten minutes for each zone",
            )
            .fix("Make an image of the snapshot, and a template with that")
        });
        exclusive.into_iter().chain(snapshot).collect()
    }

    pub fn image_project(&self) -> &str {
        project_in(&self.shape.image).unwrap_or(&self.shape.project)
    }

    /// `None` for a template that boots from something else, such as a snapshot.
    pub async fn image(&self, google: &Google) -> Option<Answer> {
        let (_, name) = self.shape.image.split_once("global/images/")?;
        Some(google.inquiry.get(Api::Compute, &format!("projects/{}/global/images/{name}", self.image_project())).await)
    }

    pub async fn region(&self, google: &Google, placement: &Placement) -> Answer {
        let path = format!("projects/{}/regions/{}", self.shape.project, region_of(&placement.zone));
        google.inquiry.get(Api::Compute, &path).await
    }

    pub async fn machine_type(&self, google: &Google, Placement { zone, machine_type, .. }: &Placement) -> Answer {
        let path = format!("projects/{}/zones/{zone}/machineTypes/{machine_type}", self.shape.project);
        google.inquiry.get(Api::Compute, &path).await
    }

    pub async fn check_image(&self, google: &Google) -> Option<Finding> {
        let (path, project) = (&self.shape.image, self.image_project());
        let replace = |finding: Finding| {
            let fix = match self.shape.template {
                Some(_) => "Make a template with a current one".into(),
                None => format!("Set google-machine-image to a current one, such as {}", self.pool.suggested_image),
            };
            finding.fix(fix).gcloud("compute images list", [&format!("--project={project}"), "--no-standard-images"])
        };
        let image = match self.image(google).await? {
            Ok(image) => image,
            Err(InquiryError::NotFound(_)) => {
                return Some(replace(Finding::failed("image", format!("{path} does not exist"))));
            }
            Err(refusal) => return Some(google.unchecked("image", &format!("cannot read {path}"), &refusal, project)),
        };
        let (name, size) = (image["name"].as_str().unwrap_or(path), number(&image["diskSizeGb"]).unwrap_or(0));
        let is_arm = image["architecture"].as_str().map(|name| name == "ARM64");
        let mut features = image["guestOsFeatures"].as_array().into_iter().flatten();
        let boots_by_uefi = features.any(|feature| feature["type"] == "UEFI_COMPATIBLE");
        let disk_size = self.shape.disk_size_gb.unwrap_or(DEFAULT_DISK_GB);
        let misfit = self
            .survey
            .placements
            .iter()
            .map(|placement| &placement.machine_type)
            .find(|machine_type| is_arm.is_some_and(|is_arm| is_arm != (architecture(machine_type) == "aarch64")));
        Some(match (image["deprecated"]["state"].as_str(), misfit) {
            (Some("OBSOLETE" | "DELETED"), _) => replace(Finding::failed("image", format!("{name} is obsolete"))),
            (_, Some(machine_type)) => {
                Finding::failed("image", format!("{name} is for another processor than {machine_type}"))
                    .fix("Choose an image and machine types that are all for x86-64, or all for Arm")
            }
            _ if (1..size).contains(&disk_size) => {
                let detail = format!("{name} takes {size} GB, and the disk has {disk_size}");
                Finding::failed("image", detail)
                    .fix(format!("Set google-disk-size to {size} or more, or enlarge the template's disk"))
            }
            _ if self.shape.secure_boot && !boots_by_uefi => {
                Finding::failed("image", format!("{name} does not boot by UEFI, which Secure Boot needs"))
                    .fix("Choose an image with the guest OS feature UEFI_COMPATIBLE, as Google's own have")
            }
            (Some("DEPRECATED"), _) => replace(Finding::warning("image", format!("{name} is deprecated"))),
            _ => Finding::ok("image", format!("{name} of {project}")),
        })
    }

    pub async fn check_placements(&self, google: &Google) -> Vec<Finding> {
        let placements = &self.survey.placements;
        let flaws = join_all(placements.iter().map(|placement| self.flaw_of(google, placement))).await;
        let sound = placements.iter().zip(&flaws).filter(|(_, flaw)| flaw.is_none());
        let usable_sizes: BTreeSet<_> = sound.map(|(placement, _)| placement.size()).collect();
        let mut flaws: Vec<_> = flaws.into_iter().flatten().collect();
        if flaws.is_empty() {
            let all = |name: fn(&Placement) -> &str| {
                Vec::from_iter(placements.iter().map(name).collect::<BTreeSet<_>>()).join(", ")
            };
            return [
                Finding::ok("zone", all(|placement| &placement.zone)),
                Finding::ok("machine type", all(|placement| &placement.machine_type)),
            ]
            .into_iter()
            .chain(self.sizes_in_words().map(|sizes| Finding::ok("sizes", sizes)))
            .collect();
        }
        // Nobody expects every zone of a region to offer every series.
        if (self.shape.has_regions() || self.shape.group.as_ref().is_some_and(|group| group.is_regional))
            && usable_sizes.len() == self.pool.policy.sizes.all().len()
        {
            flaws
                .iter_mut()
                .filter(|flaw| flaw.status == Status::Failed)
                .for_each(|flaw| flaw.status = Status::Warning);
        }
        flaws
    }

    fn sizes_in_words(&self) -> Option<String> {
        let sizes = self.pool.surveyed(self.survey.clone()).policy.sizes;
        let each = sizes.all().iter().map(|size| format!("{} is {}", size.name, size.machine_types.join(" or ")));
        sizes.has_choice().then(|| Vec::from_iter(each).join("; "))
    }

    async fn flaw_of(&self, google: &Google, placement: &Placement) -> Option<Finding> {
        let (project, Placement { zone, machine_type, .. }) = (&self.shape.project, placement);
        let (zone_key, type_key) = match self.pool.executor.is_autoscaler() {
            true => ("zones", "type in machine_types"),
            false => ("google-zone", "google-machine-type"),
        };
        let type_key =
            placement.variant.size.as_ref().map_or(type_key.into(), |size| format!("type for the size {size}"));
        let has_zone = |region: &Value| {
            let mut links = region["zones"].as_array().into_iter().flatten().filter_map(Value::as_str);
            links.any(|link| link.rsplit('/').next() == Some(zone))
        };
        match self.region(google, placement).await {
            Ok(region) if has_zone(&region) => {}
            Ok(_) | Err(InquiryError::NotFound(_)) => {
                let finding =
                    Finding::failed("zone", format!("{zone} does not exist")).fix(format!("Correct {zone_key}"));
                return Some(finding.gcloud("compute zones list", [format!("--project={project}")]));
            }
            Err(refusal) => return Some(google.unchecked("zone", "cannot read its region", &refusal, project)),
        }
        Some(match self.machine_type(google, placement).await.err()? {
            InquiryError::NotFound(_) => {
                Finding::failed("machine type", format!("{zone} does not offer {machine_type}"))
                    .fix(format!("Choose a zone that offers it, or another {type_key}"))
                    .gcloud(
                        "compute machine-types list",
                        [format!("--project={project}"), format!("--filter=name={machine_type}")],
                    )
            }
            refusal => google.unchecked("machine type", &format!("cannot read {machine_type}"), &refusal, project),
        })
    }
}

fn from_template(shape: &Shape, properties: &Value) -> Shape {
    let text = |value: &Value| value.as_str().map(String::from);
    let boot_disk = properties["disks"].as_array().into_iter().flatten().find(|disk| disk["boot"] == true);
    let disk = boot_disk.map_or(&Value::Null, |disk| &disk["initializeParams"]);
    let gpu = &properties["guestAccelerators"][0];
    Shape {
        image: text(&disk["sourceImage"]).unwrap_or_default(),
        // Zero leaves it to the image.
        disk_size_gb: Some(number(&disk["diskSizeGb"]).unwrap_or(0)),
        disk_type: text(&disk["diskType"]).or(Some("pd-standard".into())),
        secure_boot: properties["shieldedInstanceConfig"]["enableSecureBoot"] == true,
        accelerator: text(&gpu["acceleratorType"])
            .zip(number(&gpu["acceleratorCount"]))
            .map(|(kind, count)| Accelerator { kind, count }),
        external_address: properties["networkInterfaces"][0]["accessConfigs"][0].is_object(),
        service_account: text(&properties["serviceAccounts"][0]["email"]),
        ..shape.clone()
    }
}

/// Google writes a 64-bit number as text.
pub fn number<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str().map_or_else(|| value.to_string().parse(), str::parse).ok()
}
