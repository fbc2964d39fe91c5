//! The steps from gitlab-runner to spotrunner.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, ensure};
use nix::unistd::Group;
use spotrunner_agent::name_service::Account;
use spotrunner_config as config;
use spotrunner_config::Loaded;

use super::{
    Arguments, Plan,
    access::Access,
    drop_in::{ENVIRONMENT_FILE, Fence, LocalJobs, OurService, environment_text},
    groups,
    old_service::{self, OldService},
    our_service::{admin_command, announce},
    record::Record,
    unit::{Unit, reload_units},
    write,
};
use crate::handover::Handover;

const NOT_INSTALLED: &str = "install spotrunner's .deb, or its tarball as the manual's deployment page says";

/// The files that the service's own user must be able to read.
struct Readable {
    account: Account,
    config: PathBuf,
    files: Vec<PathBuf>,
}

pub fn plan(arguments: &Arguments) -> anyhow::Result<Plan> {
    let ours = Unit::ours().properties()?;
    ensure!(ours.is_loaded(), "{} is missing or masked; {NOT_INSTALLED}", Unit::ours());
    let old = old_service(&arguments.service)?;
    let mut variables = old.variables();
    let loaded = config::load_with(&old.config, &|name| variables.get(name).cloned())?;
    let mistakes = loaded.settings.faulty.iter().flat_map(|(_, mistakes)| mistakes);
    ensure!(
        loaded.settings.skipped.is_empty() || arguments.drop_skipped_runners,
        "spotrunner cannot run these runners of {}, and they would stop with gitlab-runner: {}. \
         Move them to another machine or service first, or add --drop-skipped-runners{}",
        old.config.display(),
        loaded.settings.skipped.join(", "),
        String::from_iter(mistakes.map(|mistake| format!("\n{mistake}")))
    );
    let local_jobs = local_jobs(&loaded)?;

    let mut environment = old.environment.clone();
    let mut readable = None;
    if old.user.is_none() && local_jobs != LocalJobs::Shell {
        let from_home = logins_in_home(&old.home, &variables);
        environment.extend(from_home.clone());
        variables.extend(from_home);
        readable = Some(Rc::new(Readable::new(&old, &loaded, &variables)?));
    }
    let address =
        old.flags.get("listen-address").or(variables.get("LISTEN_ADDRESS")).or(loaded.settings.listen_address.as_ref());
    let port = address.and_then(|address| address.rsplit_once(':')?.1.parse::<u16>().ok());
    let service = OurService {
        old: &old,
        program: ours.command_line().split(' ').next().unwrap_or_default(),
        local_jobs,
        mounts: &readable.as_ref().map(|readable| readable.access().mounts).unwrap_or_default(),
        needs_low_port: port.is_some_and(|port| (1..1024).contains(&port)),
    };

    let mut plan = Plan::default();
    set_up_ours(&mut plan, &service, &environment);
    if let Some(readable) = &readable {
        give_access(&mut plan, readable)?;
    }
    let is_retired = old.unit.properties()?.is_masked() && Unit::ours().boot_link().exists();
    if is_retired {
        plan.step(format!("Restart {}", Unit::ours()), move || start_ours(readable.as_deref(), None));
    } else {
        let is_beside = !old_service::may_rotate_a_token(&loaded.settings, arguments.timeout);
        take_over(&mut plan, &old.unit, readable, is_beside, arguments.timeout);
        plan.notes.push(match is_beside {
            true => format!(
                "while {} finishes its jobs, each of the two may run up to `concurrent`. It keeps listen_address until it exits.",
                old.unit
            ),
            false => "gitlab-runner may rotate a token within --timeout, so the two do not run side by side. \
                To move without a pause, run `gitlab-runner reset-token` first, or shorten --timeout."
                .into(),
        });
    }
    plan.notes.extend(groups::notes(&loaded.settings, &variables)?);
    add_notes(&mut plan, &old, &loaded);
    plan.result =
        "spotrunner has taken over. `spotrunner status` shows it, and `spotrunner migrate --back` the way back.".into();
    Ok(plan)
}

fn old_service(unit: &Unit) -> anyhow::Result<OldService> {
    let (shown, recorded) = (unit.properties()?, Record::read()?.old);
    if let Some(other) = recorded.as_ref().map(|old| &old.unit).filter(|other| *other != unit) {
        anyhow::bail!(
            "spotrunner has taken over from {other} already, and can replace only one service; see --service"
        );
    }
    if shown.is_loaded() {
        old_service::check_that_it_is_plain(unit, &shown)?;
        return OldService::read(unit, &shown);
    }
    recorded.with_context(|| {
        format!(
            "{unit} is missing or masked; name gitlab-runner's service with --service. \
             Without one there is nothing to move: let the group spotrunner read the config, and run `systemctl enable --now spotrunner`"
        )
    })
}

fn local_jobs(loaded: &Loaded) -> anyhow::Result<LocalJobs> {
    let kinds = loaded.settings.runners.iter().map(|runner| match (&runner.pool, &runner.job.docker) {
        (Some(_), _) => LocalJobs::None,
        (None, Some(_)) => LocalJobs::Docker,
        (None, None) => LocalJobs::Shell,
    });
    let kind = kinds.max().unwrap_or(LocalJobs::None);
    ensure!(
        kind != LocalJobs::Docker || Group::from_name("docker")?.is_some(),
        "a runner has the docker executor, but there is no group docker through which the service could reach it; \
         make the group, and give it Docker's socket"
    );
    Ok(kind)
}

/// Variables that lead to what gitlab-runner found in root's home by itself.
fn logins_in_home(home: &Path, variables: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let google = ".config/gcloud/application_default_credentials.json";
    [("DOCKER_CONFIG", ".docker", ".docker/config.json"), ("GOOGLE_APPLICATION_CREDENTIALS", google, google)]
        .into_iter()
        .filter(|(name, _, file)| !variables.contains_key(*name) && home.join(file).exists())
        .map(|(name, value, _)| (name.into(), home.join(value).display().to_string()))
        .collect()
}

impl Readable {
    fn new(old: &OldService, loaded: &Loaded, variables: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let named = |name: &str| variables.get(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let mut files = loaded.settings.files.clone();
        files.push(old.config.with_file_name(".runner_system_id"));
        files.extend(["GOOGLE_APPLICATION_CREDENTIALS", "SSL_CERT_FILE"].into_iter().filter_map(named));
        let of_vault = ["CACERT", "CLIENT_CERT", "CLIENT_KEY"].map(|it| [format!("VAULT_{it}"), format!("BAO_{it}")]);
        files.extend(of_vault.iter().flatten().filter_map(|name| named(name)));
        files.extend(named("DOCKER_CONFIG").map(|folder| folder.join("config.json")));
        if let Some(file) = files.iter().find(|file| file.is_relative()) {
            let full = old.working_directory.join(file);
            anyhow::bail!(
                "the service has another working directory, so write {} as {}",
                file.display(),
                full.display()
            );
        }
        let account =
            Account::named("spotrunner")?.with_context(|| format!("there is no user spotrunner; {NOT_INSTALLED}"))?;
        Ok(Self { account, config: old.config.clone(), files })
    }

    fn access(&self) -> Access {
        Access::to(&self.config, &self.files)
    }

    fn grant(&self) -> anyhow::Result<()> {
        let grants = self.access().missing(&self.account)?;
        Record::change(|record| {
            let is_new = |path: &Path| record.grants.iter().all(|known| known.path != path);
            let new: Vec<_> = grants.iter().filter(|grant| is_new(&grant.path)).cloned().collect();
            record.grants.extend(new);
        })?;
        grants.iter().try_for_each(|grant| grant.give(&self.account))
    }
}

fn set_up_ours(plan: &mut Plan, service: &OurService<'_>, environment: &BTreeMap<String, String>) {
    let (old, command_line) = (service.old.clone(), service.command_line().join(" "));
    let user =
        old.user.as_deref().unwrap_or(if service.local_jobs == LocalJobs::Shell { "root" } else { "spotrunner" });
    let mut lines = vec![format!("Write {}", OurService::path().display()), format!("run as {user}: {command_line}")];
    lines.extend(match service.local_jobs {
        LocalJobs::None => None,
        LocalJobs::Docker => Some("with Docker's socket, for the docker executor".into()),
        LocalJobs::Shell => Some("without the sandbox, which the shell executor's jobs would inherit".into()),
    });
    if !environment.is_empty() {
        let names = Vec::from_iter(environment.keys().cloned()).join(", ");
        lines.push(format!("with {names}, from {ENVIRONMENT_FILE} (root's alone)"));
    }
    let files = old.environment_files.iter().map(|path| path.trim_start_matches('-'));
    lines.extend(files.filter(|path| Path::new(path).exists()).map(|path| format!("with the variables in {path}")));
    lines.extend(service.mounts.iter().map(|path| format!("with {} mounted read-only", path.display())));

    let (text, environment) = (service.text(), environment_text(environment));
    plan.step(lines.join("\n"), move || {
        // Once the old service is held back, the file is its operator's to edit.
        if !Fence(&old.unit).path().exists() || !Path::new(ENVIRONMENT_FILE).exists() {
            write(Path::new(ENVIRONMENT_FILE), &environment, 0o600)?;
        }
        Record::change(|record| record.old = Some(old))?;
        write(&OurService::path(), &text, 0o644)?;
        reload_units()?;
        let shown = Unit::ours().properties()?;
        ensure!(
            shown.command_line().replace("$$", "$") == command_line,
            "another drop-in sets ExecStart, perhaps from a trial; remove that from one of {}",
            shown.get("DropInPaths").unwrap_or_default()
        );
        Ok(())
    });
}

fn give_access(plan: &mut Plan, readable: &Rc<Readable>) -> anyhow::Result<()> {
    let grants: Vec<_> = readable.access().missing(&readable.account)?.iter().map(ToString::to_string).collect();
    if !grants.is_empty() {
        let readable = readable.clone();
        plan.step(format!("Give these to the group spotrunner, which may\n{}", grants.join("\n")), move || {
            readable.grant()
        });
    }
    Ok(())
}

fn take_over(plan: &mut Plan, unit: &Unit, readable: Option<Rc<Readable>>, is_beside: bool, timeout: Duration) {
    let fence = Fence(unit).path();
    plan.step(format!("Keep {unit} from starting again, and have a boot start {} instead", Unit::ours()), move || {
        write(&fence, &Fence::text(), 0o644)?;
        Unit::ours().order("enable")?;
        reload_units()
    });
    let (old, files) = (unit.clone(), readable.clone());
    if !is_beside {
        plan.step(
            format!("Send {unit} QUIT, wait while its jobs finish, and mask it; no new job starts meanwhile"),
            move || {
                old_service::let_finish(&old, timeout)?;
                old.mask()
            },
        );
        return plan.step(format!("Start {}", Unit::ours()), move || start_ours(files.as_deref(), None));
    }
    plan.step(format!("Send {unit} QUIT, so that it asks for no more jobs, and start {}", Unit::ours()), move || {
        old_service::stop_asking(&old)?;
        start_ours(files.as_deref(), Some(Handover::FromGitLabRunner))
    });
    let old = unit.clone();
    plan.step(format!("Wait while {unit} finishes its jobs; spotrunner takes the new ones"), move || {
        old_service::let_finish(&old, timeout)
    });
    let old = unit.clone();
    plan.step(format!("Mask {unit}"), move || {
        old.mask()?;
        // It may have replaced its config while it finished.
        readable.as_deref().map_or(Ok(()), Readable::grant)?;
        announce(None)?;
        admin_command(&["reload"]).map(drop)
    });
}

fn start_ours(readable: Option<&Readable>, handover: Option<Handover>) -> anyhow::Result<()> {
    // gitlab-runner may have replaced its config, with a rotated token.
    readable.map_or(Ok(()), Readable::grant)?;
    announce(handover)?;
    // One that is running, from a trial or an earlier run of this, loses no job by it.
    Unit::ours()
        .order("restart")
        .context("see `journalctl -u spotrunner`, or go back with `spotrunner migrate --back --apply`")?;
    if Record::read()?.drained {
        admin_command(&["resume"])?;
        Record::change(|record| record.drained = false)?;
    }
    Ok(())
}

fn add_notes(plan: &mut Plan, old: &OldService, loaded: &Loaded) {
    if !loaded.warnings.is_empty() {
        plan.notes.push(format!("`spotrunner check --config {}` has warnings about the config.", old.config.display()));
    }
    if !old.hooks.is_empty() {
        plan.notes.push(format!(
            "the {} of {} will not run. Add what you still need with `systemctl edit spotrunner`.",
            old.hooks.join(" and "),
            old.unit
        ));
    }
    if loaded.settings.runners.iter().any(|runner| runner.executor() == "docker+machine") {
        plan.notes.push(
            "docker-machine's idle VMs stay, and cost money. `spotrunner machine ls --legacy` finds them.".into(),
        );
    }
    plan.notes.push(
        "an upgrade of gitlab-runner's package closes /etc/gitlab-runner to other users. \
         Hold the package (`apt-mark hold gitlab-runner`), or run this command again afterwards."
            .into(),
    );
}
