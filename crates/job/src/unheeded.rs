//! gitlab-runner's variables and flags that could change a job's result there, and have no effect here.

use crate::{Job, parse_boolean, quoted};

/// Each with what happens instead.
const VARIABLES: [(&str, &str); 10] = [
    ("ARCHIVER_STAGING_DIR", "archives are made beside the project's folder"),
    ("CACHE_METADATA", "a cache gets no metadata"),
    ("SLSA_PROVENANCE_SCHEMA_VERSION", "provenance is always of version v1"),
    ("FF_CONCRETE", "scripts run in a shell, not in step-runner"),
    ("FF_RESOLVE_FULL_TLS_CHAIN", "no certificate is downloaded for CI_SERVER_TLS_CA_FILE"),
    ("FF_SCRIPT_TO_STEP_MIGRATION", "scripts run in a shell, not in step-runner"),
    ("FF_SUSPENDABLE_ENVIRONMENTS", "a job's environment is never suspended or resumed"),
    ("FF_USE_FASTZIP", "there is no legacy archiver"),
    ("FF_USE_LEGACY_BASH_EVAL", "a script always runs in a subshell, not in a pipeline"),
    ("FF_USE_NATIVE_CONTAINER_STOP", "a cancel sends TERM to each process, not only to the first"),
];

/// The warning, if the variable asks for something that is not done.
pub fn unheeded(name: &str, value: &str) -> Option<String> {
    let (_, instead) = VARIABLES.iter().find(|(known, _)| *known == name)?;
    let asks = match crate::feature_flags().find(|(flag, _)| *flag == name) {
        Some((_, default)) => parse_boolean(value) == Some(!default),
        None => !value.is_empty() && (name, value) != ("SLSA_PROVENANCE_SCHEMA_VERSION", "v1"),
    };
    asks.then(|| format!("{name} has no effect in spotrunner: {instead}"))
}

impl Job {
    /// One for each thing that the job asks for in vain.
    pub fn unheeded(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(VARIABLES.iter().filter_map(|(it, _)| unheeded(it, self.variables.get(it))));
        if !self.variables.get("GIT_CLONE_EXTRA_FLAGS").is_empty() && !self.clones_natively() {
            warnings.push(
                "GIT_CLONE_EXTRA_FLAGS has no effect without FF_USE_GIT_NATIVE_CLONE and GIT_STRATEGY: clone".into(),
            );
        }
        if !["", "always", "never"].contains(&self.variables.get("SPOTRUNNER_RERUN").to_lowercase().as_str()) {
            warnings.push(r#"SPOTRUNNER_RERUN is neither "always" nor "never", so it counts as "never""#.into());
        }
        let of_artifacts = self.payload.artifacts.iter().map(|artifact| ("artifacts", &artifact.when));
        let all = of_artifacts.chain(self.cache_entries().map(|cache| ("cache", &cache.when)));
        for (keyword, when) in all.filter(|(_, when)| !when.applies(true) && !when.applies(false)).take(VARIABLES.len())
        {
            let when = quoted(&when.0);
            warnings.push(format!("`{keyword}:when: {when}` never applies. Use on_success, on_failure or always"));
        }
        warnings
    }
}
