//! A pool's baked images in Compute Engine: a new one is made, and all but the newest two are deleted.

use std::time::Duration;

use anyhow::{Context, ensure};
use chrono::Utc;
use spotrunner_cloud::{
    Bake, BakeOrder, BakeState, CloudError, Gce, OperationState, Shape, VmName,
    inquiry::{Api, Inquiry},
    permissions::{PERMISSIONS, When},
};
use spotrunner_pacing::Backoff;
use tokio::time::{Instant, sleep, timeout};

use super::{in_gibibytes, say};

const KEPT: usize = 2;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_TRIES: u32 = 6;
const OPERATION_TIMEOUT: Duration = Duration::from_secs(3600);
/// Leaves room for the rest of a name of 63.
const LONGEST_POOL_IN_NAME: usize = 30;
const LONGEST_DESCRIPTION: usize = 2000;

pub struct Images<'a> {
    cloud: Gce,
    shape: &'a Shape,
    manager_id: &'a str,
    pool: &'a str,
}

impl<'a> Images<'a> {
    pub fn new(shape: &'a Shape, manager_id: &'a str, pool: &'a str) -> Self {
        Self { cloud: Gce::for_shapes([shape]), shape, manager_id, pool }
    }

    /// Spares a boot that would be in vain. Where IAM cannot be asked, the calls themselves are the judge.
    pub async fn check_permissions(&self) -> anyhow::Result<()> {
        let needed: Vec<_> = PERMISSIONS.iter().filter(|it| it.when == When::BakedImage).map(|it| it.name).collect();
        let (inquiry, project) = (Inquiry::new(self.shape.key_file.as_deref())?, &self.shape.project);
        let lacking = inquiry.lacking(Api::ResourceManager, &format!("projects/{project}"), &needed).await;
        let lacking = lacking.unwrap_or_default().join(", ");
        ensure!(
            lacking.is_empty(),
            "on the project {project}, the manager lacks {lacking}. Grant that, as roles/compute.instanceAdmin.v1 does, \
             or set the pool's `bake = true` in Terraform"
        );
        self.list().await.map(drop).context("its images cannot be listed, so no manager would find a bake")
    }

    async fn list(&self) -> Result<Vec<Bake>, CloudError> {
        repeating(|| self.cloud.own_bakes(&self.shape.project, self.manager_id, self.pool)).await
    }

    /// Of the VM's boot disk. Returns its name.
    pub async fn make(&self, vm: &VmName, recipe: &str, base: &str, images: &[String]) -> anyhow::Result<String> {
        let (pool, time) = (self.pool, Utc::now().format("%Y%m%d-%H%M%S"));
        let description = format!("spotrunner's builders of {pool}, from {base}, with: {}", images.join(", "));
        let order = BakeOrder {
            vm: vm.clone(),
            name: format!("spotrunner-{pool:.LONGEST_POOL_IN_NAME$}-{time}-{:04x}", fastrand::u16(..)),
            request_id: uuid::Uuid::new_v4(),
            manager_id: self.manager_id.into(),
            pool: pool.into(),
            recipe: recipe.into(),
            description: format!("{description:.LONGEST_DESCRIPTION$}"),
        };
        say(format!(
            "Making the image {}, which takes some minutes and may finish even if this is interrupted",
            order.name
        ));
        let began = Instant::now();
        let made = async { self.follow(&repeating(|| self.cloud.begin_bake(&order)).await?).await };
        made.await.context("Compute Engine made no image")?;
        say(format!("  ready in {} s", began.elapsed().as_secs()));
        Ok(order.name)
    }

    /// Says what is kept, and what that is billed by.
    pub async fn tidy(&self, newest: &str) -> anyhow::Result<()> {
        let bakes = self.list().await?;
        let (surplus, kept) = sort_out(&bakes, newest);
        for bake in surplus {
            if let Some(operation) = repeating(|| self.cloud.delete_bake(bake)).await? {
                self.follow(&operation).await.with_context(|| format!("deleting {}", bake.name))?;
            }
            say(format!("Deleted the older image {}", bake.name));
        }
        kept.iter().for_each(|bake| say(format!("Kept {}: {}", bake.name, in_gibibytes(bake.stored_bytes))));
        let total = in_gibibytes(kept.iter().map(|bake| bake.stored_bytes).sum());
        say(format!("Google bills {total} of image storage each month for {}", self.pool));
        Ok(())
    }

    async fn follow(&self, operation: &str) -> anyhow::Result<()> {
        let began = Instant::now();
        while began.elapsed() < OPERATION_TIMEOUT {
            match repeating(|| self.cloud.outcome_for_bake(&self.shape.project, operation)).await? {
                OperationState::Done => return Ok(()),
                OperationState::Failed(error) => return Err(error.into()),
                OperationState::Pending => sleep((began.elapsed() / 10).max(Duration::from_millis(250))).await,
            }
        }
        anyhow::bail!("the operation {operation} was not done in {} minutes", OPERATION_TIMEOUT.as_secs() / 60)
    }
}

/// Those to delete, and the rest. `bakes` are newest first, and may not yet show the one just made.
fn sort_out<'a>(bakes: &'a [Bake], newest: &str) -> (Vec<&'a Bake>, Vec<&'a Bake>) {
    let mut ready = 1;
    bakes.iter().partition(|bake| match bake.state {
        _ if bake.name == newest => false,
        BakeState::Ready => {
            ready += 1;
            ready > KEPT
        }
        BakeState::Failed => true,
        BakeState::Unusable => false,
    })
}

pub async fn repeating<T, F: Future<Output = Result<T, CloudError>>>(call: impl Fn() -> F) -> Result<T, CloudError> {
    let (mut backoff, mut tries) = (Backoff::new(Duration::from_millis(500), CALL_TIMEOUT, fastrand::Rng::new()), 0);
    let late = || CloudError::Unanswered(format!("Compute Engine did not answer within {} s", CALL_TIMEOUT.as_secs()));
    loop {
        tries += 1;
        match timeout(CALL_TIMEOUT, call()).await.unwrap_or_else(|_| Err(late())) {
            Err(error) if error.is_worth_repeating() && tries < MOST_TRIES => backoff.wait().await,
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use BakeState::*;

    use super::*;

    #[test]
    fn the_newest_two_that_work_are_kept_even_if_the_list_is_behind() {
        let bake = |(name, state): (&str, _)| {
            let (project, created_at, stored_bytes) = Default::default();
            Bake { name: name.into(), state, project, created_at, stored_bytes }
        };
        let bakes =
            [("new", Ready), ("broken", Failed), ("busy", Unusable), ("old", Ready), ("older", Ready)].map(bake);
        for listed in [&bakes[..], &bakes[1..]] {
            let surplus: Vec<_> = sort_out(listed, "new").0.iter().map(|bake| bake.name.as_str()).collect();
            assert_eq!(surplus, ["broken", "older"]);
        }
    }
}
