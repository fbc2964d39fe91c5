//! What gitlab-runner's autoscaler leaves in its instance groups, which spotrunner never changes.

use std::{collections::BTreeMap, mem::ManuallyDrop, path::PathBuf, time::Duration};

use anyhow::bail;
use futures::future::try_join_all;
use spotrunner_cloud::{Cloud, CloudError, Gce, Group, GroupSurvey, Shape};
use spotrunner_config::Settings;
use tokio::time::timeout;

const PATIENCE: Duration = Duration::from_secs(15);
const MORE_PERMISSIONS: &str = "spotrunner makes VMs itself, and so needs more permissions than gitlab-runner's plugin. \
    Before --apply, run `spotrunner doctor`, which tries them.";

/// `variables` are the old service's, whose credentials are known to reach the groups. Fails if a template is unusable.
pub fn notes(settings: &Settings, variables: &BTreeMap<String, String>) -> anyhow::Result<Vec<String>> {
    let shapes = settings.runners.iter().flat_map(|runner| &runner.pool).map(|pool| &pool.shape);
    let groups: Vec<_> = shapes.filter_map(|shape| Some((shape, shape.group.as_ref()?))).collect();
    if groups.is_empty() {
        return Ok(Vec::new());
    }
    let usual = variables.get("GOOGLE_APPLICATION_CREDENTIALS").filter(|path| !path.is_empty()).map(PathBuf::from);
    let look = async |(shape, group): (&Shape, &Group)| {
        let cloud = Gce::for_shapes([&Shape { key_file: shape.key_file.clone().or(usual.clone()), ..shape.clone() }]);
        let found = match timeout(PATIENCE, cloud.group(&shape.project, group)).await {
            Ok(found) => found.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer within {} s", PATIENCE.as_secs())),
        };
        if let Ok(Err(CloudError::Rejected(cause))) = timeout(PATIENCE, cloud.survey(shape)).await
            && found.is_ok()
        {
            bail!("spotrunner could make no VM like those of {group}: {cause}. `spotrunner doctor` checks the rest");
        }
        Ok(note(&shape.project, group, found))
    };
    // Shutting it down drops Google's token refresher, which makes a call still under way panic.
    let runtime = ManuallyDrop::new(tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let notes = runtime.block_on(try_join_all(groups.into_iter().map(look)))?;
    Ok(notes.into_iter().flatten().chain([MORE_PERMISSIONS.into()]).collect())
}

fn note(project: &str, group: &Group, found: Result<GroupSurvey, String>) -> Option<String> {
    let (state, found) = match found {
        Ok(found) => (format!("has {}", found.leftovers()?), found),
        Err(cause) => (
            format!("could not be read ({cause}), and may have VMs"),
            GroupSurvey { running_vms: 1, ..Default::default() },
        ),
    };
    let arguments = group.gcloud_arguments(project);
    let commands = found.emptying().into_iter().map(|(verb, flags)| {
        let words = Vec::from_iter(arguments.iter().map(String::as_str).chain(flags.iter().copied()));
        format!("\n  gcloud compute instance-groups managed {verb} {}", words.join(" "))
    });
    Some(format!(
        "{group} {state}. spotrunner makes VMs of its own, and leaves the group as it is. \
         Once gitlab-runner has finished its jobs there, empty the group, but keep it:{}",
        String::from_iter(commands)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_group_that_is_known_to_be_empty_goes_unmentioned() {
        let group = Group { name: "ci".into(), place: "europe-west1".into(), is_regional: true };
        let note = |found| note("builds", &group, found);
        assert_eq!(note(Ok(GroupSurvey::default())), None);
        let resize =
            "\n  gcloud compute instance-groups managed resize ci --project=builds --region=europe-west1 --size=0";
        let full = note(Ok(GroupSurvey { running_vms: 2, has_autoscaler: true, ..Default::default() })).unwrap();
        assert!(full.contains("has 2 VMs and an autoscaler") && full.contains("stop-autoscaling ci"), "{full}");
        let unread = note(Err("refused".into())).unwrap();
        assert!(full.ends_with(resize) && unread.ends_with(resize) && unread.contains("(refused)"), "{unread}");
    }
}
