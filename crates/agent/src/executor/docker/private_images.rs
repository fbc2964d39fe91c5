//! Keeps an image that one project's credentials pulled from the jobs of other projects on a shared builder.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use bollard::models::ImageInspect;
use spotrunner_job::ImageName;

/// For each repository that was pulled with credentials, the projects that its registry has served.
#[derive(Clone, Default)]
pub struct PrivateImages(Arc<Mutex<BTreeMap<String, BTreeSet<u64>>>>);

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub images: &'a PrivateImages,
    pub project: u64,
}

impl Reader<'_> {
    pub fn may_use(self, name: &str, image: &ImageInspect) -> bool {
        let served = self.served();
        let is_open = |repository| served.get(repository).is_none_or(|projects| projects.contains(&self.project));
        let names = image.repo_tags.iter().chain(&image.repo_digests).flatten();
        let repositories: Vec<_> = names.map(|name| ImageName::new(name).location()).collect();
        match repositories.iter().find(|repository| **repository == ImageName::new(name).location()) {
            Some(repository) => is_open(repository),
            // It was asked for by its id.
            None => repositories.iter().any(is_open),
        }
    }

    /// Comes before the pull, since the image is there before its pull returns.
    pub fn logs_in_for(self, name: &str) {
        self.served().entry(ImageName::new(name).location()).or_default();
    }

    pub fn was_served(self, name: &str) {
        if let Some(projects) = self.served().get_mut(&ImageName::new(name).location()) {
            projects.insert(self.project);
        }
    }

    fn served(&self) -> MutexGuard<'_, BTreeMap<String, BTreeSet<u64>>> {
        self.images.0.lock().expect("never poisoned")
    }
}
