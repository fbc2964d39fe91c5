//! What a pool's instance group still holds, and what of it the pool does not follow.

use super::{pool::Surveyed, report::Finding};

const CHECK: &str = "group";

impl Surveyed<'_> {
    pub fn check_group(&self) -> Vec<Finding> {
        let (Some(group), Some(found)) = (&self.shape.group, &self.survey.group) else { return Vec::new() };
        let arguments = group.gcloud_arguments(&self.shape.project);
        let mut findings = vec![match found.leftovers() {
            None => Finding::ok(CHECK, format!("{group} is empty, and has the template {}", found.template)),
            Some(leftovers) => {
                let finding =
                    Finding::warning(CHECK, format!("{group} has {leftovers}, which spotrunner does not use"))
                        .fix("Once gitlab-runner has finished its jobs there, empty the group, but keep it");
                found.emptying().into_iter().fold(finding, |finding, (verb, flags)| {
                    let words = [verb].into_iter().chain(arguments.iter().map(String::as_str));
                    finding.gcloud("compute instance-groups managed", words.chain(flags.iter().copied()))
                })
            }
        }];
        if !found.unused_selections.is_empty()
            && self.pool.shape.selections.first().is_some_and(|it| it.machine_type.is_none())
        {
            let names = found.unused_selections.join(", ");
            let detail = format!("instance selections with disks or a CPU platform of their own are not used: {names}");
            findings.push(Finding::warning(CHECK, detail).fix("List their machine types in machine_types"));
        }
        findings
    }
}
