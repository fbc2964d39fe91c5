//! Which cache objects a job reads and writes. The manager signs URLs for exactly these.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use crate::{Job, Redactor, Refusal, lexical_path::rooted, payload::Cache, quoted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheKey {
    /// As the log shows it, with no secret in it.
    pub label: String,
    /// The object's name after `project/<id>/`.
    pub object: String,
    /// Where the same cache lives with `FF_HASH_CACHE_KEYS` the other way, so that switching it loses none.
    pub other_object: Option<String>,
}

#[derive(Clone, Debug)]
pub struct CachePlan<'a> {
    pub entry: &'a Cache,
    /// `None` if nothing is left of the key, so that the cache is skipped.
    pub key: Option<CacheKey>,
    pub fallbacks: Vec<CacheKey>,
    pub restores: bool,
    pub saves: bool,
    pub warnings: Vec<String>,
}

impl Job {
    pub fn caches(&self) -> Result<Vec<CachePlan<'_>>, Refusal> {
        let redactor = self.redactor();
        let plans: Result<_, _> = self.cache_entries().map(|entry| self.plan_cache(entry, &redactor)).collect();
        plans.map_err(|refusal| redactor.mask_refusal(refusal))
    }

    /// One that names no files is skipped.
    pub(crate) fn cache_entries(&self) -> impl Iterator<Item = &Cache> {
        self.payload.cache.iter().filter(|entry| entry.untracked || !entry.paths.is_empty())
    }

    fn default_cache_key(&self) -> String {
        rooted(&format!("{}/{}", self.payload.job_info.name, self.payload.git_info.ref_name))[1..].into()
    }

    fn plan_cache<'a>(&self, entry: &'a Cache, redactor: &Redactor) -> Result<CachePlan<'a>, Refusal> {
        let (restores, saves) = match self.variables.expand(&entry.policy).as_str() {
            "" | "pull-push" => (true, true),
            "pull" => (true, false),
            "push" => (false, true),
            _ => {
                return Err(Refusal::configuration(format!(
                    "the cache policy \"{}\" is unknown. Use pull-push, pull or push.",
                    quoted(&entry.policy)
                )));
            }
        };
        let mut warnings = Vec::new();
        let written = match entry.key.as_str() {
            "" => self.default_cache_key(),
            key => self.variables.expand(key),
        };
        let key = self.cache_key(&written, redactor, &mut warnings);
        let fallbacks = entry.fallback_keys.iter().map(|key| self.variables.expand(key)).filter(|key| !key.is_empty());
        let mut fallbacks: Vec<_> = fallbacks.filter_map(|key| self.cache_key(&key, redactor, &mut warnings)).collect();
        let last_resort = self.variables.expand(self.variables.content("CACHE_FALLBACK_KEY"));
        if sanitise(&last_resort).trim_end_matches(['.', ' ']).ends_with("-protected") {
            let shown = redactor.mask(&last_resort);
            warnings.push(format!("CACHE_FALLBACK_KEY {shown:?} is ignored: it may not end in -protected"));
        } else if !last_resort.is_empty() {
            fallbacks.extend(self.cache_key(&last_resort, redactor, &mut warnings));
        }
        Ok(CachePlan { entry, key, fallbacks, restores, saves, warnings })
    }

    fn cache_key(&self, written: &str, redactor: &Redactor, warnings: &mut Vec<String>) -> Option<CacheKey> {
        let clean = Some(sanitise(written)).filter(|key| !key.is_empty());
        // Masked first: the log would not know a secret that has been cleaned or quoted.
        let shown = redactor.mask(written);
        if self.flag("FF_HASH_CACHE_KEYS") && !written.is_empty() {
            return Some(CacheKey { label: shown, object: hashed(written), other_object: clean });
        }
        let label = sanitise(&shown);
        match &clean {
            None => warnings.push(format!("The cache key {shown:?} names nothing, so it is skipped")),
            Some(_) if label != shown => warnings.push(format!("The cache key {shown:?} is used as {label:?}")),
            Some(_) => {}
        }
        clean.map(|key| CacheKey { label, other_object: Some(hashed(&key)), object: key })
    }
}

impl Job {
    /// Each object that the job may read, by its name after `project/<id>/`, and whether the job may save it.
    pub fn cache_keys(&self) -> BTreeMap<String, bool> {
        let mut keys = BTreeMap::new();
        for plan in self.caches().unwrap_or_default() {
            let Some(own) = &plan.key else { continue };
            *keys.entry(own.object.clone()).or_default() |= plan.saves;
            for key in [own].into_iter().chain(&plan.fallbacks).filter(|_| plan.restores) {
                for object in [&key.object].into_iter().chain(&key.other_object) {
                    keys.entry(object.clone()).or_default();
                }
            }
        }
        keys
    }
}

fn hashed(key: &str) -> String {
    let hash = hex::encode(Sha256::digest(key));
    format!("{}/{hash}", &hash[..2])
}

fn sanitise(key: &str) -> String {
    let spellings = [("%2f", "/"), ("%2F", "/"), ("%2e", "."), ("%2E", "."), ("\\", "/")];
    let key = rooted(&spellings.iter().fold(key.to_owned(), |key, (from, to)| key.replace(from, to)));
    let mut parts: Vec<_> = key.split('/').skip(1).collect();
    // Trimming can uncover another `..`.
    while let Some(last) = parts.pop() {
        match last.trim_end() {
            "" | "." => {}
            ".." => _ = parts.pop(),
            name => {
                parts.push(name);
                break;
            }
        }
    }
    parts.join("/")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn keys(cache: Value, variables: &[(&str, &str)]) -> Vec<(String, bool)> {
        let variables: Vec<_> = variables.iter().map(|(key, value)| json!({"key": key, "value": value})).collect();
        let payload =
            json!({"job_info": {"name": "unit"}, "git_info": {"ref": "main"}, "cache": cache, "variables": variables});
        let assignment = crate::Assignment { payload: payload.to_string().into(), ..Default::default() };
        Job::new(&assignment).map(|job| job.cache_keys()).unwrap_or_default().into_iter().collect()
    }

    #[test]
    fn keys_cannot_leave_their_project() {
        for (written, clean) in [
            ("a/b", "a/b"),
            ("../../project/2/key", "project/2/key"),
            ("a%2F%2e%2E%2fb", "b"),
            ("/a\\b//c/./ \t", "a/b/c"),
            (".. ", ""),
            ("a/b /c/.. /. / ", "a/b"),
        ] {
            assert_eq!(sanitise(written), clean);
        }
    }

    #[test]
    fn only_a_caches_own_key_may_be_saved() {
        let cache = json!([
            {"key": "own-$V", "paths": ["p"], "fallback_keys": ["older-$V"]},
            {"key": "read", "paths": ["p"], "policy": "$POLICY"},
            {"key": "", "untracked": true, "policy": "push", "fallback_keys": ["unread"]},
            {"key": "no-paths"},
        ]);
        let expected = [("last", false), ("older-1", false), ("own-1", true), ("read", false), ("unit/main", true)];
        let mut expected = BTreeMap::from(expected.map(|(key, saves)| (key.to_owned(), saves)));
        expected.extend(["last", "older-1", "own-1", "read"].map(|key| (hashed(key), false)));
        assert_eq!(
            keys(cache, &[("V", "1"), ("POLICY", "pull"), ("CACHE_FALLBACK_KEY", "last")]),
            Vec::from_iter(expected)
        );
    }

    #[test]
    fn the_fallback_variable_cannot_reach_a_protected_cache() {
        for disguise in ["main-protected", "main-protected/. ", "main-protected%2e"] {
            let found = keys(json!([{"key": "k", "paths": ["p"]}]), &[("CACHE_FALLBACK_KEY", disguise)]);
            assert_eq!(found, [(hashed("k"), false), ("k".to_owned(), true)]);
        }
    }

    #[test]
    fn hashed_keys_are_sharded_and_both_names_are_read() {
        let hashed = "ba/ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let found = keys(json!([{"key": "abc", "paths": ["p"]}]), &[("FF_HASH_CACHE_KEYS", "true")]);
        assert_eq!(found, [("abc".to_owned(), false), (hashed.to_owned(), true)]);
        let found = keys(json!([{"key": "abc", "paths": ["p"]}]), &[]);
        assert_eq!(found, [("abc".to_owned(), true), (hashed.to_owned(), false)]);
    }
}
