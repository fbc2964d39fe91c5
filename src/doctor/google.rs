//! Who Google takes the manager for, and what to do about each kind of refusal.

use std::path::Path;

use spotrunner_cloud::inquiry::{Api, Caller, Inquiry, InquiryError};

use super::report::{Finding, Status};

pub struct Google {
    pub inquiry: Inquiry,
    caller: Caller,
    /// Whether any call is worth making.
    pub is_usable: bool,
}

impl Google {
    /// Without a file, by the manager's default credentials.
    pub async fn introduce(key_file: Option<&Path>) -> anyhow::Result<(Self, Finding)> {
        let inquiry = Inquiry::new(key_file)?;
        let (caller, refusal) = match inquiry.caller().await {
            Ok(caller) => (caller, None),
            Err(refusal) => (Caller::default(), Some(refusal)),
        };
        let mut google = Self { inquiry, caller, is_usable: false };
        let finding = match refusal {
            Some(refusal) => google.refused(Status::Failed, "credentials", "", &refusal, ""),
            None => google.credentials(),
        };
        google.is_usable = finding.status != Status::Failed;
        Ok((google, finding))
    }

    fn credentials(&self) -> Finding {
        let account = self.caller.account.as_deref().unwrap_or("not a service account");
        let Some(vm) = &self.caller.vm else {
            let usual = || std::env::var("GOOGLE_APPLICATION_CREDENTIALS").unwrap_or("gcloud's login".into());
            let file = self.inquiry.key_file.as_ref().map_or_else(usual, |path| path.display().to_string());
            return Finding::ok("credentials", format!("{account}, from {file}"));
        };
        let detail = format!("{account}, from the VM {} with the access scopes {}", vm.name, vm.scopes.join(", "));
        match vm.scopes.iter().any(|scope| scope == "cloud-platform" || scope == "compute") {
            true => Finding::ok("credentials", detail),
            false => {
                self.widen_scope(Finding::failed("credentials", format!("{detail}. None of them allows making VMs")))
            }
        }
    }

    /// `what` could not be done in `project`.
    pub fn refused(
        &self,
        status: Status,
        check: &'static str,
        what: &str,
        refusal: &InquiryError,
        project: &str,
    ) -> Finding {
        let separator = if what.is_empty() { "" } else { ": " };
        let finding = Finding::new(status, check, format!("{what}{separator}{refusal}"));
        match refusal {
            InquiryError::NoCredentials(_) if self.inquiry.key_file.is_some() => {
                finding.fix("Correct credentials_file, or remove it to use the manager's default credentials")
            }
            InquiryError::NoCredentials(_) => finding.fix(
                "Set GOOGLE_APPLICATION_CREDENTIALS to the key file that the service uses, or run this on a VM that has a service account",
            ),
            InquiryError::Scope(_) => self.widen_scope(finding),
            InquiryError::Disabled { api, project: consumer } => finding.fix("Enable it").gcloud(
                "services enable",
                [api.to_string(), format!("--project={}", consumer.as_deref().unwrap_or(project))],
            ),
            InquiryError::Denied(api, _) => {
                let role = match api {
                    Api::OrgPolicy => "orgpolicy.policyViewer",
                    Api::Quotas => "cloudquotas.viewer",
                    _ => "compute.viewer",
                };
                self.grant(finding.fix("Let the manager's account read it"), project, role)
            }
            InquiryError::NotFound(_) => finding.fix("Correct its name in the config"),
            InquiryError::Unanswered(_) => {
                finding.fix("Try again. A VM without an external address needs Private Google Access or Cloud NAT")
            }
            InquiryError::NoEndpoint(api) => finding.fix(format!("Set {}, as to https://{api}/", api.variable())),
        }
    }

    pub fn unchecked(&self, check: &'static str, what: &str, refusal: &InquiryError, project: &str) -> Finding {
        self.refused(Status::Unchecked, check, what, refusal, project)
    }

    pub fn grant(&self, finding: Finding, project: &str, role: &str) -> Finding {
        finding.gcloud("projects add-iam-policy-binding", [project, &self.member(), &format!("--role=roles/{role}")])
    }

    pub fn account(&self) -> Option<&str> {
        self.caller.account.as_deref()
    }

    pub fn member(&self) -> String {
        self.account().map_or("--member=user:YOUR_ADDRESS".into(), |email| format!("--member=serviceAccount:{email}"))
    }

    pub fn widen_scope(&self, finding: Finding) -> Finding {
        let Some(vm) = &self.caller.vm else {
            return finding
                .fix("This is a missing scope, not a missing role. Use credentials with the scope cloud-platform");
        };
        let place = [vm.name.clone(), format!("--project={}", vm.project), format!("--zone={}", vm.zone)];
        // Left out, the account would be changed to the project's default one.
        let account = format!("--service-account={}", self.account().unwrap_or("ITS_SERVICE_ACCOUNT"));
        let identity = [account, "--scopes=cloud-platform".into()];
        finding
            .fix("This is a missing scope, not a missing role. The VM must be stopped to change it, so run these elsewhere")
            .gcloud("compute instances stop", &place)
            .gcloud("compute instances set-service-account", place.iter().chain(&identity))
            .gcloud("compute instances start", &place)
    }
}
