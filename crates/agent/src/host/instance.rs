//! A builder of the `instance` executor. As under gitlab-runner, jobs run as the user that the manager logs in as,
//! and keep their folders in that user's home.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::chown,
    path::Path,
    sync::{Mutex, MutexGuard},
};

use anyhow::{Context, ensure};
use spotrunner_job::{
    Assignment, EngineSettings, Job, NodeSetup,
    lexical_path::{absolute, within},
};
use spotrunner_protocol::HostStep;
use tokio::task::spawn_blocking;

use super::{
    Cgroups, Claims, OwnHost, Unfit, at,
    claims::Claim,
    disk::{STILL_FULL, is_filling},
    shell,
};
use crate::name_service::Account;

/// Past this, the folders are pruned as on a filling disk.
const MOST_FOLDERS: usize = 10_000;
/// On Container-Optimized OS a job could not run a script of its own checkout.
const ALLOW_PROGRAMS: &str = r#"case ,$(findmnt -no OPTIONS -T "$1" | tail -n 1), in *,noexec,*)
mount --bind "$1" "$1"; mount -o remount,bind,exec "$1";; esac"#;

pub(super) struct Instance {
    account: Account,
    /// The checkouts and local caches that jobs have had. Nothing else of the user's is ever removed.
    folders: Mutex<BTreeSet<String>>,
}

impl OwnHost {
    pub(super) async fn prepare_instance(&self, engine: &EngineSettings, setup: &NodeSetup) -> Result<(), Unfit> {
        self.await_start_up(engine, setup).await?;
        self.set_up(engine, setup).await?;
        // Only now, since what was waited for may bring git.
        self.install_git(engine).await.map_err(at(HostStep::InstallGit))?;
        let account = self.ready_account().await.map_err(at(HostStep::SetUp))?;
        self.instance.get_or_init(|| Instance { account, folders: Mutex::default() });
        self.cgroups.get_or_init(|| Cgroups::for_shells(&self.instance_id, setup.slots));
        Ok(())
    }

    async fn ready_account(&self) -> anyhow::Result<Account> {
        let account = Account::named(&self.login)?.with_context(|| format!("there is no user {}", self.login))?;
        let home = account.home.to_string_lossy();
        shell(ALLOW_PROGRAMS, &[&home]).await.with_context(|| format!("letting programs run in {home}"))?;
        Ok(account)
    }

    /// Puts the builder's user and folder in the place of the manager's.
    pub fn seat(&self, assignment: &mut Assignment) {
        let Some(Instance { account, .. }) = self.instance.get() else { return };
        assignment.settings.shell_user = Some(self.login.clone());
        assignment.identity.working_directory.clone_from(&account.home);
        // The user may have no right to make a folder such as /builds.
        for folder in assignment.settings.builds_dir.iter().chain(&assignment.settings.cache_dir) {
            let folder = absolute(&account.home.to_string_lossy(), folder);
            let is_for_root_to_make = !Path::new(&folder).starts_with(&account.home) && !Path::new(&folder).exists();
            if is_for_root_to_make && fs::create_dir_all(&folder).is_ok() {
                chown(&folder, Some(account.uid.as_raw()), Some(account.gid.as_raw())).ok();
            }
        }
    }
}

impl Instance {
    pub fn note_folders(&self, job: &Job, claim: &Claim) {
        for folder in [&job.folders.project, &job.folders.temp, &job.folders.cache] {
            claim.announce(folder);
            self.folders().insert(folder.clone());
        }
    }

    pub async fn make_room(&self, claims: &Claims) -> anyhow::Result<()> {
        let mut places = Vec::from_iter(self.folders().iter().cloned());
        // Their parents outlast them, and are on the same disk.
        places.iter_mut().for_each(|folder| folder.truncate(folder.rfind('/').unwrap_or(0)));
        if places.len() > MOST_FOLDERS || is_filling(&places) {
            eprintln!("the disk is filling: removing checkouts and local caches");
            let _frozen = claims.freeze().await;
            let overlap = |one: &str, other: &str| within(one, other).or(within(other, one)).is_some();
            self.remove_folders(|folder| !claims.any(|used| overlap(used, folder))).await?;
            ensure!(!is_filling(&places), STILL_FULL);
        }
        Ok(())
    }

    pub async fn remove_folders(&self, should_go: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let going: Vec<_> = self.folders().extract_if(.., |folder| should_go(folder)).collect();
        Ok(spawn_blocking(|| going.into_iter().for_each(|folder| drop(fs::remove_dir_all(folder)))).await?)
    }

    fn folders(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.folders.lock().expect("never poisoned")
    }
}
