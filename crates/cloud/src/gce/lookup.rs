//! Looks up what a shape names: its group, template, image, regions, reserved address and project.

use std::{collections::BTreeMap, net::IpAddr};

use google_cloud_compute_v1::model::guest_os_feature::Type as Feature;

use super::{Clients, refused, unless};
use crate::{CloudError, Location, Shape, Survey, Template, project_in, region_in, region_of, survey::placements};

impl Clients {
    pub(super) async fn survey(&self, shape: &Shape) -> Result<Survey, CloudError> {
        let Some(named) = &shape.group else { return self.survey_plain(shape, "Correct instance_template").await };
        let group = self.group(&shape.project, named).await?;
        let shape =
            Shape { template: Some(group.template.clone()), selections: group.selections(shape), ..shape.clone() };
        let mut survey = self.survey_plain(&shape, "Give the instance group another").await?;
        survey.template.iter_mut().for_each(|template| group.lay_over(template));
        // `check` sees this for a template that the config names.
        let subnetwork = survey.interface(&shape, &survey.placements[0]).subnetwork.unwrap_or_default();
        for (part, path) in [("template", &group.template), ("subnetwork", &subnetwork)] {
            if let Some(region) = region_in(path)
                && let Some(outside) = survey.placements.iter().find(|it| region_of(&it.zone) != region)
            {
                return Err(CloudError::Rejected(format!(
                    "the {part} of {named} is for {region}, so no VM can be made in {}. Remove that from zones",
                    outside.zone
                )));
            }
        }
        Ok(Survey { group: Some(group), ..survey })
    }

    /// `fix` is for a template that does not exist.
    async fn survey_plain(&self, shape: &Shape, fix: &str) -> Result<Survey, CloudError> {
        let template = match &shape.template {
            Some(path) => Some(self.template(path, fix).await?),
            None => None,
        };
        let image = match &template {
            Some(template) => {
                let boot_disk = template.disks().find(|disk| disk["boot"] == true);
                let path = boot_disk.and_then(|disk| disk["initializeParams"]["sourceImage"].as_str());
                self.image(path.unwrap_or_default(), shape, "Make a template with a current one").await?
            }
            None => {
                let fix = "Set google-machine-image to a current one; `spotrunner doctor` suggests one";
                self.image(&shape.image, shape, fix).await?
            }
        };
        let mut zones = BTreeMap::new();
        for selection in &shape.selections {
            if let Location::Region { name, .. } = &selection.location
                && !zones.contains_key(name.as_str())
            {
                zones.insert(name.as_str(), self.zones(&shape.project, name).await?);
            }
        }
        let placements = placements(shape, &zones, template.as_ref());
        if placements.is_empty() {
            return Err(CloudError::Rejected("google-location-zone denies every zone. Allow one".into()));
        }
        let (static_address, metadata) =
            (self.static_address(shape).await?, self.project_metadata(&shape.project).await?);
        let project_script_url = metadata.as_ref().and_then(|items| items.get("startup-script-url").cloned());
        let may_have_project_script =
            project_script_url.is_some() || metadata.is_none_or(|items| items.contains_key("startup-script"));
        Ok(Survey {
            placements,
            image,
            bake: None,
            template,
            group: None,
            static_address,
            project_script_url,
            may_have_project_script,
        })
    }

    /// `None` without the permission, which is optional.
    async fn project_metadata(&self, project: &str) -> Result<Option<BTreeMap<String, String>>, CloudError> {
        let items = match self.projects.get().set_project(project).send().await.map_err(refused) {
            Ok(found) => found.common_instance_metadata.unwrap_or_default().items,
            Err(CloudError::Rejected(_)) => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(Some(items.into_iter().filter_map(|item| item.key.zip(item.value)).collect()))
    }

    async fn template(&self, path: &str, fix: &str) -> Result<Template, CloudError> {
        let (project, name) = (project_in(path).unwrap_or_default(), last_segment(path));
        let found = match region_in(path) {
            None => self.templates.get().set_project(project).set_instance_template(name).send().await,
            Some(region) => {
                let call = self.region_templates.get().set_project(project).set_region(region);
                call.set_instance_template(name).send().await
            }
        };
        let unusable = |why: &str| CloudError::Rejected(format!("the instance template {path} {why}"));
        let found = unless(404, found)?.ok_or_else(|| unusable(&format!("does not exist. {fix}")))?;
        let properties = serde_json::to_value(found.properties).map_err(|error| unusable(&error.to_string()))?;
        let template = Template { id: found.id.unwrap_or_default(), properties };
        flaw(&template).map_or(Ok(template), |why| Err(unusable(why)))
    }

    async fn image(&self, path: &str, shape: &Shape, fix: &str) -> Result<Option<String>, CloudError> {
        let Some((_, name)) = path.split_once("global/images/") else { return Ok(None) };
        let project = project_in(path).unwrap_or(&shape.project);
        let found = match name.strip_prefix("family/") {
            Some(family) => self.images.get_from_family().set_project(project).set_family(family).send().await,
            None => self.images.get().set_project(project).set_image(name).send().await,
        };
        let is_forbidden = found.as_ref().is_err_and(|error| error.http_status_code() == Some(403));
        let unusable = |why: &str| Err(CloudError::Rejected(format!("the image {path} {why}. {fix}")));
        match unless(404, found) {
            Ok(None) => unusable("does not exist"),
            Ok(Some(image)) if image.guest_os_features.iter().any(|it| it.r#type == Some(Feature::Windows)) => {
                Err(CloudError::Rejected(format!("the image {path} is Windows, which is not supported. Use Linux")))
            }
            Ok(Some(image)) => {
                match image.deprecated.and_then(|status| status.state).as_ref().and_then(|state| state.name()) {
                    Some("OBSOLETE" | "DELETED") => unusable("is obsolete"),
                    // A name can be used again, and an id cannot.
                    _ => Ok(Some(format!("{} ({})", image.name.unwrap_or_default(), image.id.unwrap_or_default()))),
                }
            }
            // Using an image takes another permission than reading it, so the create call is the judge.
            Err(CloudError::Rejected(_)) if is_forbidden => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn zones(&self, project: &str, region: &str) -> Result<Vec<String>, CloudError> {
        let found = unless(404, self.regions.get().set_project(project).set_region(region).send().await)?;
        let unknown =
            || CloudError::Rejected(format!("the region {region} does not exist. Correct google-region or zones"));
        let mut zones: Vec<_> = found.ok_or_else(unknown)?.zones.iter().map(|link| last_segment(link).into()).collect();
        zones.sort();
        Ok(zones)
    }

    async fn static_address(&self, shape: &Shape) -> Result<Option<String>, CloudError> {
        match (&shape.static_address, shape.selections.first()) {
            (Some(name), Some(selection)) if name.parse::<IpAddr>().is_err() => {
                let call = self.addresses.get().set_project(&shape.project).set_region(selection.location.region());
                Ok(call.set_address(name).send().await.map_err(refused)?.address)
            }
            (address, _) => Ok(address.clone()),
        }
    }
}

/// What makes a template unfit for VMs that come and go.
fn flaw(template: &Template) -> Option<&'static str> {
    let mut made_with_the_vm = template.disks().filter(|disk| disk["initializeParams"].is_object());
    if made_with_the_vm.any(|disk| disk["autoDelete"] != true) {
        Some("has a disk without auto-delete, which every builder would leave behind. Make one with auto-delete")
    } else if template.disks().any(|disk| disk["source"].is_string() && disk["autoDelete"] == true) {
        Some("attaches a disk with auto-delete, which the first builder would take with it. Make one that keeps it")
    } else if template.disks().any(|disk| disk["initializeParams"]["diskName"].is_string()) {
        Some("names a disk, which two builders cannot both have. Make one whose disks have no name")
    } else if template.properties["scheduling"]["terminationTime"].is_string() {
        Some("has a termination time, which cannot be combined with max_age. Make one without it")
    } else {
        None
    }
}

pub(super) fn last_segment(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}
