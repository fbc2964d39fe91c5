//! Whether the manager holds each permission that a pool needs, on the resource where it counts.

use futures::future::join_all;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    google::Google,
    pool::Surveyed,
    report::{Finding, Status},
};
use crate::cloud::{
    inquiry::{Api, Refusal},
    permissions::{Need, Permission, Resource, needed},
    project_in,
};

pub const CHECK: &str = "permissions";
const NOT_IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'@');

struct Target {
    kind: Resource,
    /// As in "on the subnetwork ci".
    description: String,
    project: String,
    /// Its own path, where it can have grants that its project has not.
    path: Option<(Api, String)>,
    /// Whether such grants are usual, so that their absence from the project says nothing.
    has_own_grants: bool,
    /// The command that grants a role on it, and how that names it.
    granting: (&'static str, Vec<String>),
    role: &'static str,
}

impl Target {
    fn project(kind: Resource, project: &str, role: &'static str) -> Self {
        Self {
            kind,
            description: format!("the project {project}"),
            project: project.into(),
            path: None,
            has_own_grants: false,
            granting: ("projects add-iam-policy-binding", vec![project.into()]),
            role,
        }
    }

    async fn lacking(&self, google: &Google, names: &[&str]) -> Result<Vec<String>, Refusal> {
        let own_refusal = match &self.path {
            Some((api, path)) => match google.inquiry.lacking(*api, path, names).await {
                Ok(lacking) => return Ok(lacking),
                Err(refusal) => Some(refusal),
            },
            None => None,
        };
        match (
            google.inquiry.lacking(Api::ResourceManager, &format!("projects/{}", self.project), names).await,
            own_refusal,
        ) {
            (Ok(lacking), _) if lacking.is_empty() => Ok(lacking),
            (_, Some(refusal)) if self.has_own_grants => Err(refusal),
            (on_project, _) => on_project,
        }
    }

    async fn check(&self, google: &Google, all: &[Permission]) -> Option<Finding> {
        let wanted: Vec<_> = all.iter().filter(|it| it.on == self.kind && it.need != Need::Doctor).collect();
        let (names, on) = (wanted.iter().map(|permission| permission.name).collect::<Vec<_>>(), &self.description);
        let grant = |finding: Finding| {
            let binding = [google.member(), format!("--role=roles/{}", self.role)];
            let fix = "This is a missing role, not a missing scope. Grant it, and allow a minute or two";
            finding.fix(fix).gcloud(self.granting.0, self.granting.1.iter().chain(&binding))
        };
        if names.is_empty() {
            return None;
        }
        let lacking = match self.lacking(google, &names).await {
            Ok(lacking) => lacking,
            Err(Refusal::NotFound(_)) if self.kind == Resource::BuildersAccount => {
                let finding =
                    Finding::failed(CHECK, format!("{on} does not exist")).fix("Correct google-service-account");
                return Some(finding.gcloud("iam service-accounts list", [format!("--project={}", self.project)]));
            }
            Err(refusal) => {
                return Some(google.unchecked(CHECK, &format!("cannot try those on {on}"), &refusal, &self.project));
            }
        };
        let lacking: Vec<_> =
            wanted.iter().filter(|permission| lacking.iter().any(|name| name == permission.name)).collect();
        let is_fatal = lacking.iter().any(|permission| permission.need == Need::Required);
        let list: Vec<_> = match &lacking[..] {
            [] if names.len() > 3 => return Some(Finding::ok(CHECK, format!("all {} on {on}", names.len()))),
            [] => return Some(Finding::ok(CHECK, format!("{} on {on}", names.join(", ")))),
            few if few.len() <= 3 => few.iter().map(|it| format!("{} (for {})", it.name, it.purpose)).collect(),
            many => many.iter().map(|permission| permission.name.into()).collect(),
        };
        let status = if is_fatal { Status::Failed } else { Status::Warning };
        Some(grant(Finding::new(status, CHECK, format!("on {on}, the manager lacks {}", list.join(", ")))))
    }
}

impl Surveyed<'_> {
    pub async fn check_grants(&self, google: &Google) -> Vec<Finding> {
        let project = &self.shape.project;
        let (subnets, image, account) =
            tokio::join!(self.subnet_targets(google), self.image_target(google), self.account_target(google));
        let template_project = self.shape.template.as_deref().and_then(project_in).unwrap_or(project);
        let mut targets = vec![
            Target::project(Resource::Project, project, "compute.instanceAdmin.v1"),
            Target::project(Resource::Template, template_project, "compute.instanceAdmin.v1"),
        ];
        targets.extend(subnets.into_iter().chain(image).chain(account));
        let permissions = needed(Some(&self.shape), None);
        join_all(targets.iter().map(|target| target.check(google, &permissions))).await.into_iter().flatten().collect()
    }

    async fn subnet_targets(&self, google: &Google) -> Vec<Target> {
        const ROLE: &str = "compute.networkUser";
        let subnets = self.subnets(google).await.into_iter();
        let targets = subnets.map(|found| match found {
            Ok(subnet) => Target {
                description: format!("the subnetwork {} in {}", subnet.name, subnet.region),
                path: Some((Api::Compute, subnet.path())),
                has_own_grants: subnet.project != self.shape.project,
                granting: ("compute networks subnets add-iam-policy-binding", subnet.arguments()),
                ..Target::project(Resource::Subnetwork, &subnet.project, ROLE)
            },
            Err(_) => Target::project(
                Resource::Subnetwork,
                project_in(&self.shape.network).unwrap_or(&self.shape.project),
                ROLE,
            ),
        });
        targets.collect()
    }

    async fn image_target(&self, google: &Google) -> Option<Target> {
        let (project, image) = (self.image_project(), self.image(google).await?);
        let on_project = Target::project(Resource::Image, project, "compute.imageUser");
        let name = match &image {
            Err(Refusal::NotFound(_)) => return None,
            Ok(image) => image["name"].as_str(),
            Err(_) => self.shape.image.rsplit_once("/images/").map(|(_, name)| name).filter(|name| !name.contains('/')),
        };
        let Some(name) = name else { return Some(on_project) };
        Some(Target {
            description: format!("the image {name}"),
            path: Some((Api::Compute, format!("projects/{project}/global/images/{name}"))),
            has_own_grants: project != self.shape.project,
            ..on_project
        })
    }

    async fn account_target(&self, google: &Google) -> Option<Target> {
        let project = &self.shape.project;
        let on_project = Target::project(Resource::BuildersAccount, project, "iam.serviceAccountUser");
        let email = match self.shape.service_account.as_deref()? {
            "default" => {
                let found = google.inquiry.get(Api::Compute, &format!("projects/{project}")).await.unwrap_or_default();
                let Some(email) = found["defaultServiceAccount"].as_str() else { return Some(on_project) };
                email.to_owned()
            }
            email => email.into(),
        };
        let segment = utf8_percent_encode(&email, NOT_IN_A_SEGMENT);
        Some(Target {
            description: format!("the service account {email}"),
            path: Some((Api::Iam, format!("projects/-/serviceAccounts/{segment}"))),
            has_own_grants: true,
            granting: ("iam service-accounts add-iam-policy-binding", vec![email.clone()]),
            ..on_project
        })
    }
}
