//! `spotrunner bake`: makes the image that a pool with `use_baked_image` boots from.

mod builder;
mod contents;
mod images;

use std::{
    fmt::Display,
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use builder::Baking;
use contents::Contents;
use images::{Images, repeating};
use nix::unistd::{Uid, User, geteuid, setgid, setgroups, setuid};
use spotrunner_agent::name_service::Account;
use spotrunner_cloud::{Cloud, Survey};
use spotrunner_config as config;
use spotrunner_config::{LogFormat, Runner, Settings};
use spotrunner_link::printable;
use spotrunner_manager::Identity;

use crate::{
    flags::{ConfigPath, StateDir},
    logging::Logging,
    lone_builder::{Interruptions, TrialServices, pool_named},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    #[command(flatten)]
    state: StateDir,
    /// A pool to bake; may be repeated [default: each that has use_baked_image]
    #[arg(long, value_name = "ID")]
    pool: Vec<String>,
    /// A container image to pull into it; may be repeated [default: the pool's five most used]
    #[arg(long, value_name = "NAME", value_parser = contents::image_name)]
    image: Vec<String>,
}

impl Arguments {
    /// Root's logins may pull other images than the runner's do, and a credential helper writes to its user's home.
    /// Returns the home of the state folder's owner, if root has become that user.
    pub fn become_the_managers_user(&mut self) -> anyhow::Result<Option<PathBuf>> {
        let folder = self.state.settle();
        let owner =
            folder.metadata().map(|it| Uid::from_raw(it.uid())).ok().filter(|it| geteuid().is_root() && !it.is_root());
        let Some(user) = owner.and_then(|owner| User::from_uid(owner).ok()?) else { return Ok(None) };
        say(format!("Running as {}, who owns {}", user.name, folder.display()));
        let groups = Account::named(&user.name)?.map(|account| account.groups).unwrap_or_default();
        setgroups(&groups)
            .and_then(|()| setgid(user.gid))
            .and_then(|()| setuid(user.uid))
            .with_context(|| format!("cannot become {}. Run this as that user", user.name))?;
        Ok(Some(user.dir))
    }
}

pub fn run(arguments: Arguments) -> ExitCode {
    crate::terminal::online::run(async {
        contents::check_count(&arguments.image)?;
        let state = arguments.state.of_service();
        let config::Loaded { settings, warnings, .. } = config::load_current(&arguments.config.path, &state)?;
        warnings.iter().for_each(warn);
        if !state.join("ssh_key").exists() {
            warn(format!(
                "no manager has kept its state in {}, so its images and earlier bakes may go unnoticed. If it has another \
                 folder, give --state-dir",
                state.display()
            ));
        }
        let runners = chosen(&settings, &arguments.pool)?;
        let manager_id = Identity::manager_id_of(&arguments.config.path, settings.manager_id.as_deref(), &state)
            .context("this machine has no machine id, so images would be labelled for no manager. Start the manager once, or set manager_id in [spotrunner]")?;
        let mut interruptions = Interruptions::catch()?;
        // The builder's task logs a failed boot's console, and what it is stuck on.
        let _logging = Logging::start(tracing::Level::WARN, LogFormat::Runner);
        let services = TrialServices::new("bake", &state, None)?;
        let mut code = ExitCode::SUCCESS;
        for runner in runners {
            let contents = || Contents::choose(runner, &arguments.image, &state);
            if let Err(error) = bake(runner, contents, &manager_id, &services, &mut interruptions).await {
                let _ = writeln!(io::stderr(), "error: {}: {}", runner.id, printable(&format!("{error:#}")));
                code = ExitCode::FAILURE;
            }
            if interruptions.has_come() {
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(code)
    })
}

fn chosen<'a>(settings: &'a Settings, wanted: &[String]) -> anyhow::Result<Vec<&'a Runner>> {
    let pools: Vec<_> = settings.runners.iter().filter(|runner| runner.pool.is_some()).collect();
    ensure!(!pools.is_empty(), "the config has no runner with builders");
    let ids = pools.iter().map(|runner| runner.id.as_str()).collect::<Vec<_>>().join(", ");
    let named: Vec<_> = wanted.iter().map(|name| pool_named(settings, name)).collect::<Result<_, _>>()?;
    let is_chosen = |runner: &&Runner| match wanted {
        [] => runner.pool.as_ref().is_some_and(|pool| pool.shape.uses_baked_image),
        _ => named.iter().any(|other| other.id == runner.id),
    };
    let chosen: Vec<_> = pools.into_iter().filter(is_chosen).collect();
    ensure!(!chosen.is_empty(), "no pool has use_baked_image = true. Set that, or give --pool with one of {ids}");
    Ok(chosen)
}

async fn bake(
    runner: &Runner,
    contents: impl FnOnce() -> anyhow::Result<Contents>,
    manager_id: &str,
    TrialServices { services, .. }: &TrialServices,
    interruptions: &mut Interruptions,
) -> anyhow::Result<()> {
    let pool = runner.pool.as_ref().context("it has no builders")?;
    services.cloud.use_credentials_of(&pool.shape);
    let images = Images::new(&pool.shape, manager_id, &runner.id);
    let look = async {
        let survey = repeating(|| services.cloud.survey(&pool.shape)).await?;
        let recipe = runner.recipe(&survey).map_err(|why| anyhow!("it cannot be baked: {why}"))?;
        // A reserved address may be wanted by a builder of the running manager.
        let pool = pool.surveyed(Arc::new(Survey { static_address: None, ..survey }));
        services.hosts.check_way(pool.jump.as_ref(), pool.foreign_architecture()).await.map_err(anyhow::Error::msg)?;
        images.check_permissions().await?;
        anyhow::Ok((pool, recipe))
    };
    let (pool, recipe) = interruptions.unless(look).await??;
    let contents = contents()?;
    let baking = Baking { services, runner, pool: &pool, recipe: &recipe, contents: &contents, images: &images };
    let name = baking.run(interruptions).await?;
    interruptions
        .unless(images.tidy(&name))
        .await?
        .with_context(|| format!("{name} is ready, but older ones remain"))?;
    say(match pool.shape.uses_baked_image {
        true => "A running manager finds it within 15 minutes, or at `spotrunner reload`",
        false => "To boot from it, set use_baked_image = true in the pool's [runners.spotrunner]",
    });
    Ok(())
}

/// A terminal that is gone must not keep a VM from being deleted.
fn say(line: impl Display) {
    let _ = writeln!(io::stdout(), "{}", printable(&line.to_string()));
}

fn warn(line: impl Display) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(&line.to_string()));
}

fn in_gibibytes(bytes: u64) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}
