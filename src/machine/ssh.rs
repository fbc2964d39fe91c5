//! `machine ssh`: OpenSSH's client, with the manager's key and the host key that it pinned.

use std::{
    fs::File,
    io::Write,
    os::{fd::AsRawFd, unix::process::ExitStatusExt},
    path::Path,
    process::{self, ExitCode},
};

use anyhow::{Context, ensure};
use spotrunner_cloud::HostKeys;
use spotrunner_protocol::Access;
use tokio::time::timeout;

use super::{
    container,
    fleet::{Fleet, Machine, PATIENCE, Source},
};

const OPTIONS: [&str; 9] = [
    "StrictHostKeyChecking=yes",
    "HostKeyAlias=pinned",
    "GlobalKnownHostsFile=/dev/null",
    "UpdateHostKeys=no",
    "IdentitiesOnly=yes",
    "PreferredAuthentications=publickey",
    "ConnectTimeout=10",
    "ServerAliveInterval=60",
    "LogLevel=error",
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Enter the container of this job, which runs or is held. Give no builder then, only any command
    #[arg(long, value_name = "ID")]
    job: Option<u64>,
    /// The builder, then any of ssh's own options and a command
    #[arg(required_unless_present = "job", trailing_var_arg = true, value_names = ["NAME", "COMMAND"], num_args = 1..)]
    words: Vec<String>,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let fleet = Fleet::new(arguments.source);
    let words = match arguments.job {
        Some(job) => container::way_into(&fleet, job, &arguments.words)?,
        None => arguments.words,
    };
    let access = access_to(&fleet, &fleet.observed(&words[0]).await?).await?;
    let own_key = fleet.folder.join("ssh_key");
    let mut ssh = process::Command::new("ssh");
    let known_hosts = KnownHosts::new(&access.host_keys)?;
    ssh.args(known_hosts.options(&access.username, &own_key));
    let jump_keys = KnownHosts::new(access.jump.as_ref().map_or(&[], |jump| std::slice::from_ref(&jump.host_key)))?;
    if let Some(jump) = &access.jump {
        // ssh's own -J would pass none of the options on.
        let mut words = jump_keys.options(&jump.username, &own_key);
        words.extend([
            format!("-p{}", jump.port),
            format!("-W[{}]:22", access.address),
            "--".into(),
            jump.host.clone(),
        ]);
        let proxy = shlex::try_join(words.iter().map(String::as_str))?.replace('%', "%%");
        ssh.arg(format!("-oProxyCommand=ssh {proxy}"));
    }
    let status = ssh.arg(&access.address).args(&words[1..]).status();
    let status = status.context("cannot run ssh. Install OpenSSH's client (openssh-client)")?;
    Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255) as u8))
}

async fn access_to(fleet: &Fleet, machine: &Machine) -> anyhow::Result<Access> {
    let name = &machine.name;
    let record = machine.record().with_context(|| {
        let maker = machine.manager_id.as_ref().map_or("docker-machine".into(), |id| format!("the manager {id}"));
        format!(
            "only {maker} has the key to {0}. Try: gcloud compute ssh {0} --project={1} --zone={2}",
            name.name, name.project, name.zone
        )
    })?;
    machine.running_address()?;
    if let Some(access) = &record.access {
        return Ok(access.clone());
    }
    // It has had no job yet, so nothing can have rewritten what Google's API reports.
    let pool = fleet.pool_of(machine)?.with_context(|| format!("the pool {} has left the config", machine.pool))?;
    let mut published = HostKeys::default();
    let read = async {
        let of_attributes = published.read_attributes(&fleet.cloud, name).await;
        published.read_console(&fleet.cloud, name).await.or(of_attributes)
    };
    timeout(PATIENCE, read).await.context("Compute Engine did not answer")??;
    let host_keys = published.keys;
    ensure!(!host_keys.is_empty(), "{} has not published its SSH host key yet. Try again in a moment", name.name);
    let access = machine.vm.as_ref().and_then(|vm| pool.access_to(vm, &machine.placement.machine_type));
    Ok(Access { host_keys, ..access.context("it has no address yet")? })
}

/// A file without a name, so that no way of ending leaves it behind.
struct KnownHosts(File);

impl KnownHosts {
    fn new(keys: &[String]) -> anyhow::Result<Self> {
        let mut file = tempfile::tempfile().context("cannot make a temporary file")?;
        keys.iter().filter_map(|key| key.lines().next()).try_for_each(|key| writeln!(file, "pinned {key}"))?;
        Ok(Self(file))
    }

    fn options(&self, user: &str, key: &Path) -> Vec<String> {
        // ssh closes what it inherits, hence the way through this process.
        let own = format!("UserKnownHostsFile=/proc/{}/fd/{}", process::id(), self.0.as_raw_fd());
        let options = OPTIONS.into_iter().chain([own.as_str()]).map(|option| format!("-o{option}"));
        ["-F", "/dev/null", "-l", user, "-i", &key.to_string_lossy()]
            .map(String::from)
            .into_iter()
            .chain(options)
            .collect()
    }
}
