//! Whether the manager holds each permission that a pool needs, on the resource where it counts.

use futures::future::join_all;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use spotrunner_cloud::{
    inquiry::{Api, InquiryError},
    permissions::{Need, Permission, Resource, needed},
    project_in,
};

use super::{
    google::Google,
    pool::Surveyed,
    report::{Finding, Status},
    subnet::Subnet,
};

pub const CHECK: &str = "permissions";
const NOT_IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'@');

struct Target {
    kind: Resource,
    /// As in "on the subnetwork ci".
    description: String,
    project: String,
    /// Its own path, if it can have grants that its project has not. An error says why that is not known.
    path: Option<Result<(Api, String), InquiryError>>,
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
            granting: ("projects add-iam-policy-binding", vec![project.into()]),
            role,
        }
    }

    /// For a resource of this project whose name could not be learnt.
    fn within(self, resource: &str, why: InquiryError) -> Self {
        Self { description: format!("the {resource} in {}", self.project), path: Some(Err(why)), ..self }
    }

    async fn lacking(&self, google: &Google, names: &[&str]) -> Result<Vec<String>, InquiryError> {
        let own_refusal = match &self.path {
            Some(Ok((api, path))) => match google.inquiry.lacking(*api, path, names).await {
                Ok(lacking) => return Ok(lacking),
                Err(refusal) => Some(refusal),
            },
            Some(Err(refusal)) => Some(refusal.clone()),
            None => None,
        };
        let on_project =
            google.inquiry.lacking(Api::ResourceManager, &format!("projects/{}", self.project), names).await;
        // What the project lacks may yet be granted on the resource.
        own_refusal.filter(|_| !on_project.as_ref().is_ok_and(Vec::is_empty)).map_or(on_project, Err)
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
            Err(InquiryError::NotFound(_)) if self.kind == Resource::BuildersAccount => {
                let finding = Finding::failed(CHECK, format!("{on} does not exist"))
                    .fix("Correct google-service-account, or the template");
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
        let mut targets = vec![Target::project(Resource::Project, project, "compute.instanceAdmin.v1")];
        targets.extend(subnets.into_iter().chain(self.template_target()).chain(image).chain(account));
        let permissions = needed(Some(&self.shape), None);
        join_all(targets.iter().map(|target| target.check(google, &permissions))).await.into_iter().flatten().collect()
    }

    async fn subnet_targets(&self, google: &Google) -> Vec<Target> {
        const ROLE: &str = "compute.networkUser";
        let target = |found: Result<Subnet, Finding>| match found {
            Ok(subnet) => Some(Target {
                description: format!("the subnetwork {} in {}", subnet.name, subnet.region),
                path: Some(Ok((Api::Compute, subnet.path()))),
                granting: ("compute networks subnets add-iam-policy-binding", subnet.arguments()),
                ..Target::project(Resource::Subnetwork, &subnet.project, ROLE)
            }),
            // The subnet check says what is wrong, and no role would mend it.
            Err(finding) if finding.status == Status::Failed => None,
            Err(_) => {
                let project = project_in(&self.shape.network).unwrap_or(&self.shape.project);
                let why = InquiryError::Denied(Api::Compute, "it is not known which that is".into());
                Some(Target::project(Resource::Subnetwork, project, ROLE).within("subnetwork", why))
            }
        };
        self.subnets(google).await.into_iter().filter_map(target).collect()
    }

    fn template_target(&self) -> Option<Target> {
        let path = self.shape.template.as_ref()?;
        Some(Target {
            description: format!("the template {path}"),
            // A regional one has no grants of its own.
            path: path.contains("/global/").then(|| Ok((Api::Compute, path.clone()))),
            ..Target::project(Resource::Template, project_in(path)?, "compute.instanceAdmin.v1")
        })
    }

    async fn image_target(&self, google: &Google) -> Option<Target> {
        let project = self.image_project();
        let on_project = Target::project(Resource::Image, project, "compute.imageUser");
        let name = match self.image(google).await? {
            Ok(image) => image["name"].as_str()?.to_owned(),
            Err(InquiryError::NotFound(_)) => return None,
            Err(refusal) if self.shape.image.contains("/family/") => return Some(on_project.within("image", refusal)),
            Err(_) => self.shape.image.rsplit('/').next()?.into(),
        };
        Some(Target {
            description: format!("the image {name}"),
            path: Some(Ok((Api::Compute, format!("projects/{project}/global/images/{name}")))),
            ..on_project
        })
    }

    async fn account_target(&self, google: &Google) -> Option<Target> {
        let project = &self.shape.project;
        let on_project = Target::project(Resource::BuildersAccount, project, "iam.serviceAccountUser");
        let email = match self.shape.service_account.as_deref()? {
            "default" => match google.inquiry.get(Api::Compute, &format!("projects/{project}")).await {
                Ok(found) => found["defaultServiceAccount"].as_str().unwrap_or("default").to_owned(),
                Err(refusal) => return Some(on_project.within("default service account", refusal)),
            },
            email => email.into(),
        };
        let segment = utf8_percent_encode(&email, NOT_IN_A_SEGMENT);
        Some(Target {
            description: format!("the service account {email}"),
            path: Some(Ok((Api::Iam, format!("projects/-/serviceAccounts/{segment}")))),
            granting: ("iam service-accounts add-iam-policy-binding", vec![email.clone()]),
            ..on_project
        })
    }
}
