//! A systemd service, through `systemctl`.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

const LOCAL_UNITS: &str = "/etc/systemd/system";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unit(String);

/// What `systemctl show` says. A list may take several lines.
pub struct Properties(BTreeMap<String, Vec<String>>);

impl Unit {
    pub fn ours() -> Self {
        Self("spotrunner.service".into())
    }

    pub fn service(name: &str) -> anyhow::Result<Self> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.@:".contains(&byte));
        ensure!(is_plain && !name.is_empty(), "write a service's name, such as gitlab-runner");
        let unit = Self(format!("{}.service", name.trim_end_matches(".service")));
        ensure!(unit != Self::ours(), "name gitlab-runner's service, not spotrunner's");
        Ok(unit)
    }

    pub fn order(&self, verb: &str) -> anyhow::Result<()> {
        systemctl(&[verb, "--", &self.0]).map(drop)
    }

    pub fn properties(&self) -> anyhow::Result<Properties> {
        Ok(Properties::parse(&systemctl(&["show", "--", &self.0])?))
    }

    /// Exists while the unit is enabled and installed.
    pub fn boot_link(&self) -> PathBuf {
        Path::new(LOCAL_UNITS).join("multi-user.target.wants").join(&self.0)
    }

    pub fn drop_in(&self, name: &str) -> PathBuf {
        Path::new(LOCAL_UNITS).join(format!("{self}.d/{name}"))
    }

    /// `gitlab-runner install` puts the unit just where a mask must go, so it is moved aside first.
    pub fn mask(&self) -> anyhow::Result<()> {
        if self.local_file().is_file() {
            fs::rename(self.local_file(), self.file_set_aside())
                .with_context(|| format!("cannot move {self} aside"))?;
        }
        self.order("mask")
    }

    pub fn unmask(&self) -> anyhow::Result<()> {
        // An upgrade of gitlab-runner's package replaces the mask with a newer unit.
        if self.local_file().is_file() {
            super::remove(&self.file_set_aside())?;
        } else if self.file_set_aside().exists() {
            fs::rename(self.file_set_aside(), self.local_file()).with_context(|| format!("cannot move {self} back"))?;
        }
        self.order("unmask")
    }

    fn local_file(&self) -> PathBuf {
        Path::new(LOCAL_UNITS).join(&self.0)
    }

    fn file_set_aside(&self) -> PathBuf {
        self.local_file().with_added_extension("before-spotrunner")
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Properties {
    pub fn parse(shown: &str) -> Self {
        let mut properties = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in
            shown.lines().filter_map(|line| line.split_once('=')).filter(|(_, value)| !value.is_empty())
        {
            properties.entry(name.into()).or_default().push(value.into());
        }
        Self(properties)
    }

    pub fn all(&self, name: &str) -> &[String] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.all(name).first().map(String::as_str)
    }

    pub fn is_loaded(&self) -> bool {
        self.get("LoadState") == Some("loaded")
    }

    pub fn is_masked(&self) -> bool {
        self.get("LoadState") == Some("masked")
    }

    pub fn main_process(&self) -> Option<i32> {
        self.get("MainPID")?.parse().ok().filter(|id| *id > 0)
    }

    /// The words of `ExecStart`, with a space between each two.
    pub fn command_line(&self) -> &str {
        let words =
            self.get("ExecStart").and_then(|text| text.split_once(" ; argv[]=")?.1.rsplit_once(" ; ignore_errors="));
        words.map_or("", |(words, _)| words)
    }
}

pub fn reload_units() -> anyhow::Result<()> {
    systemctl(&["daemon-reload"]).map(drop)
}

/// systemd's own time limits bound each of these calls.
fn systemctl(arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new("systemctl").args(arguments).output().context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "`systemctl {}` failed: {}",
        arguments.join(" ").replace(" -- ", " "),
        said.trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}
