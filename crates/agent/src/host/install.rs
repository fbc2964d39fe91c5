//! Gives a fresh VM a Docker that suits jobs, or git for those that run without it.

use std::{fs, path::Path};

use anyhow::Context;
use spotrunner_job::{EngineSettings, MIRROR_FLAG};

use super::{OwnHost, shell, shell_with};

pub(super) const DROP_IN: &str = "/etc/systemd/system/docker.service.d/spotrunner.conf";
pub(super) const DAEMON_JSON: &str = "/etc/docker/daemon.json";

const RESTART_DOCKER: &str = "systemctl daemon-reload
systemctl restart docker.service 2>/dev/null || { journalctl --sync; journalctl -t dockerd -n 2 -o cat; exit 1; }";

/// Apt's timers go first: they hold its lock at boot, and later restart Docker in mid-job.
const STOP_APT_TIMERS: &str = "systemctl disable --now apt-daily.timer apt-daily-upgrade.timer || true";
const DOCKER_PACKAGES: &str = r#"
if ! command -v apt-get >/dev/null; then
  echo "this image has neither Docker nor apt-get. Use one with Docker, or set engine-install-url"; exit 1
fi
# From Debian 13 on, the `docker` command is a package of its own.
packages() { echo docker.io apparmor iptables; apt-cache search --names-only '^docker-cli$' | cut -d ' ' -f 1; }"#;
const GIT_PACKAGES: &str = r#"
if command -v git >/dev/null; then exit 0; fi
if ! command -v apt-get >/dev/null; then
  echo "this image has neither git nor apt-get. Use one with git, or install it in ready_command"; exit 1
fi
packages() { echo git ca-certificates; }"#;
/// Installs what `packages` prints. Only some of apt's locks can be waited for, hence the loop.
const INSTALL_PACKAGES: &str = r#"
export DEBIAN_FRONTEND=noninteractive
install() {
  apt-get -qq update || return
  apt-get -qq -o DPkg::Lock::Timeout=120 --no-install-recommends install $(packages)
}
for try in $(seq 60); do
  if said=$(install 2>&1); then exit 0; fi
  case $said in *"lock"*) sleep 3;; *) if [ "$try" -ge 3 ]; then break; fi; sleep 2;; esac
done
echo "$said"; echo "Check that the image's release is still supported, and that builders can reach its mirror."; exit 1"#;
const INSTALL_FROM_URL: &str = r#"installer=$(curl -fsSL --retry 3 "$1"); printf '%s\n' "$installer" | sh"#;
const MSS_RULE: &str = "FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu";

impl OwnHost {
    async fn stop_apt_timers(&self) -> anyhow::Result<()> {
        if Path::new("/etc/apt").is_dir() {
            shell(STOP_APT_TIMERS, &[]).await?;
        }
        Ok(())
    }

    pub(super) async fn install_git(&self, engine: &EngineSettings) -> anyhow::Result<()> {
        self.stop_apt_timers().await?;
        shell_with(&engine.environment, &[GIT_PACKAGES, INSTALL_PACKAGES].concat(), &[]).await.map(drop)
    }

    pub(super) async fn install_docker(&self, engine: &EngineSettings) -> anyhow::Result<()> {
        self.stop_apt_timers().await?;
        if shell("command -v dockerd || test -S /var/run/docker.sock", &[]).await.is_err() {
            match &engine.install_url {
                Some(url) => shell_with(&engine.environment, INSTALL_FROM_URL, &[url])
                    .await
                    .context("running engine-install-url")?,
                None => shell_with(&engine.environment, &[DOCKER_PACKAGES, INSTALL_PACKAGES].concat(), &[]).await?,
            };
        }
        if !Path::new("/var/run/docker.sock").exists() {
            shell("systemctl start docker.service", &[]).await.context("starting Docker")?;
        }
        Ok(())
    }

    pub(super) async fn configure_docker(&self, engine: &EngineSettings) -> anyhow::Result<()> {
        let command = match shell("systemctl cat docker.service", &[]).await.ok().and_then(|unit| own_command(&unit)) {
            Some(command) => command,
            None => shell("command -v dockerd", &[]).await.context("finding dockerd")? + " -H fd://",
        };
        let unit = drop_in(&command, engine);
        if fs::read_to_string(DROP_IN).is_ok_and(|applied| applied == unit) {
            return Ok(());
        }
        fs::create_dir_all(Path::new(DROP_IN).with_file_name(""))?;
        // Docker refuses an option that is both a flag and in daemon.json, where some images set a few.
        if let Some(rest) = fs::read(DAEMON_JSON).ok().and_then(|json| without_flags(&json, &engine.flags)) {
            fs::write(DAEMON_JSON, rest)?;
        }
        fs::write(DROP_IN, unit)?;
        let restarted = shell(RESTART_DOCKER, &[]).await;
        restarted
            .map(drop)
            .inspect_err(|_| drop(fs::remove_file(DROP_IN)))
            .context("Docker refuses the engine-* options")
    }

    /// A VPC carries 1460 bytes and Docker's networks assume 1500, those inside Docker-in-Docker too.
    pub(super) async fn clamp_segment_size(&self) {
        let rule = format!("iptables -w -t mangle -C {MSS_RULE} || iptables -w -t mangle -A {MSS_RULE}");
        if let Err(error) = shell(&rule, &[]).await {
            eprintln!("TCP's segment size is not clamped, so downloads in containers may hang: {error:#}");
        }
    }
}

/// The last `ExecStart` in what `systemctl cat` prints, leaving out this agent's own.
fn own_command(files: &str) -> Option<String> {
    let (mut command, mut is_ours) = (None, false);
    for line in files.replace("\\\n", " ").lines() {
        if let Some(path) = line.strip_prefix("# /").filter(|path| path.contains("/docker.service")) {
            is_ours = DROP_IN.ends_with(path);
        } else if let Some(("ExecStart", value)) = line.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            command = if is_ours { command } else { Some(value.to_owned()) };
        }
    }
    // Flags after a wrapper's would not reach Docker.
    command.filter(|command| command.split_whitespace().next().is_some_and(|program| program.ends_with("/dockerd")))
}

/// The image's own flags stay. Mirrors are tried in order, and of other flags the last counts.
fn drop_in(command: &str, engine: &EngineSettings) -> String {
    let quote = |text: &str| {
        format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('%', "%%"))
    };
    let mut unit = String::from("[Service]\n");
    unit.extend(
        engine.environment.iter().map(|(key, value)| format!("Environment={}\n", quote(&format!("{key}={value}")))),
    );
    if !engine.flags.is_empty() {
        let flags = |of_mirrors: bool| -> String {
            let chosen = engine.flags.iter().filter(|flag| flag.starts_with(MIRROR_FLAG) == of_mirrors);
            chosen.map(|flag| format!(" {}", quote(flag).replace('$', "$$"))).collect()
        };
        let (program, own_flags) = command.split_once(char::is_whitespace).unwrap_or((command, ""));
        unit += &format!("ExecStart=\nExecStart={program}{} {own_flags}{}\n", flags(true), flags(false));
    }
    unit
}

fn without_flags(daemon_json: &[u8], flags: &[String]) -> Option<String> {
    let mut options: serde_json::Map<_, _> = serde_json::from_slice(daemon_json).ok()?;
    for name in flags.iter().filter_map(|flag| flag.trim_start_matches('-').split('=').next()) {
        for key in [name.into(), format!("{name}s"), name.replace("registry", "registries")] {
            options.remove(&key);
        }
    }
    serde_json::to_string_pretty(&options).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_reach_systemd_as_text_and_displace_the_images_own() {
        let flags = vec!["--mtu=1400".to_owned(), "--registry-mirror=http://m".into(), "--label=a=\"$b\" 5%".into()];
        let engine =
            EngineSettings { flags, environment: vec![("HTTP_PROXY".into(), "http://p".into())], install_url: None };
        assert_eq!(
            drop_in("/usr/bin/dockerd -H fd:// $DOCKER_OPTS", &engine),
            "[Service]\nEnvironment=\"HTTP_PROXY=http://p\"\nExecStart=\nExecStart=/usr/bin/dockerd \
             \"--registry-mirror=http://m\" -H fd:// $DOCKER_OPTS \"--mtu=1400\" \"--label=a=\\\"$$b\\\" 5%%\"\n"
        );
        let rest = without_flags(br#"{"mtu": 1460, "registry-mirrors": [], "live-restore": true}"#, &engine.flags);
        assert_eq!(rest.unwrap(), "{\n  \"live-restore\": true\n}");
    }

    #[test]
    fn the_images_command_is_its_last_and_never_one_that_the_agent_wrote() {
        let unit =
            "# /lib/systemd/system/docker.service\n[Service]\nExecStartPre=/bin/true\nExecStart=/usr/bin/dockerd -a\n";
        let theirs =
            "# /etc/systemd/system/docker.service.d/own.conf\nExecStart=\nExecStart = /usr/bin/dockerd \\\n-b\n";
        let ours = format!("# {DROP_IN}\nExecStart=\nExecStart=/usr/bin/dockerd -c\n");
        assert_eq!(own_command(&format!("{unit}{ours}")).unwrap(), "/usr/bin/dockerd -a");
        assert_eq!(own_command(&format!("{unit}{theirs}{ours}")).unwrap(), "/usr/bin/dockerd  -b");
        assert_eq!(own_command("ExecStart=/bin/sh -c 'exec /usr/bin/dockerd'"), None);
    }
}
