//! Gathers the new runner from template, flags and answers. The questions come in gitlab-runner's order.

use anyhow::{Context, bail, ensure};
use spotrunner_config::{Draft, EXECUTORS};
use spotrunner_gitlab::{Profile, is_created_token};
use spotrunner_job::Secret;
use toml_edit::{Array, Value};
use tracing::warn;

use super::{Arguments, prompt::Prompt};

pub struct Application {
    pub draft: Draft,
    pub token: Secret,
    /// Present if `token` is a registration token, with which a runner is yet to be made.
    pub profile: Option<Profile>,
}

pub fn conduct(arguments: &Arguments) -> anyhow::Result<Application> {
    let prompt = Prompt { is_interactive: !arguments.non_interactive };
    let mut draft = Draft::default();
    if let Some(path) = given(&arguments.template_config) {
        let others;
        (draft, others) =
            Draft::from_template(path.as_ref()).with_context(|| format!("cannot use the template {path}"))?;
        others.iter().for_each(|key| warn!("The template's `{key}` is not copied, since it is outside [[runners]]"));
    }
    arguments.keys.write(&mut draft)?;

    let question = "Enter the GitLab instance URL (for example, https://gitlab.com/):";
    draft.set("url", prompt.required(question, "--url", draft.text("url"))?)?;
    let own_token = given(&arguments.token);
    let token = Secret::from(match own_token.clone() {
        Some(token) => token,
        None => prompt.secret("Enter the runner's token:", "--token", given(&arguments.registration_token))?,
    });
    let is_new = own_token.is_none() && !is_created_token(&token);
    if !is_new {
        refuse_profile(arguments, own_token.is_some() && is_created_token(&token))?;
    }
    let host = || nix::unistd::gethostname().ok()?.into_string().ok();
    let mut name = draft.text("name").or_else(host);
    if is_new || is_created_token(&token) {
        name = Some(prompt.required("Enter a name for the runner:", "--name", name)?);
    }
    let name = name.unwrap_or_default();
    draft.set("name", &name)?;
    let profile = is_new.then(|| profile(arguments, &prompt, name)).transpose()?;

    let executor = executor(&prompt, draft.text("executor"))?;
    draft.set("executor", &executor)?;
    match executor.as_str() {
        "shell" => ["docker", "machine"].iter().for_each(|table| draft.remove(table)),
        "docker" => docker(&prompt, &mut draft).map(|()| draft.remove("machine"))?,
        "instance" => {
            ["docker", "machine"].iter().for_each(|table| draft.remove(table));
            autoscaler(&prompt, &mut draft)?;
        }
        "docker-autoscaler" => {
            draft.remove("machine");
            docker(&prompt, &mut draft).and_then(|()| autoscaler(&prompt, &mut draft))?;
        }
        _ => docker(&prompt, &mut draft).and_then(|()| machine(&prompt, &mut draft))?,
    }
    Ok(Application { draft, token, profile })
}

fn given(value: &Option<String>) -> Option<String> {
    value.as_deref().map(str::trim).filter(|value| !value.is_empty()).map(String::from)
}

fn profile(arguments: &Arguments, prompt: &Prompt, description: String) -> anyhow::Result<Profile> {
    let tags = prompt.optional("Enter tags for the runner (comma-separated):", given(&arguments.tag_list))?;
    let question = "Enter optional maintenance note for the runner:";
    Ok(Profile {
        description,
        maintenance_note: prompt.optional(question, given(&arguments.maintenance_note))?,
        run_untagged: arguments.run_untagged || tags.is_none(),
        tag_list: tags.unwrap_or_default(),
        locked: arguments.locked,
        paused: arguments.paused,
        access_level: given(&arguments.access_level),
        maximum_timeout: arguments.maximum_timeout.filter(|seconds| *seconds > 0),
    })
}

/// For a runner that exists already.
fn refuse_profile(arguments: &Arguments, is_fatal: bool) -> anyhow::Result<()> {
    let flags = [
        ("--tag-list", given(&arguments.tag_list).is_some()),
        ("--run-untagged", arguments.run_untagged),
        ("--locked", !arguments.locked),
        ("--access-level", given(&arguments.access_level).is_some()),
        ("--maximum-timeout", arguments.maximum_timeout.is_some_and(|seconds| seconds > 0)),
        ("--paused", arguments.paused),
        ("--maintenance-note", given(&arguments.maintenance_note).is_some()),
    ];
    let used = flags.iter().filter(|(_, is_used)| *is_used).map(|(flag, _)| *flag).collect::<Vec<_>>().join(", ");
    let reason = "this token's runner exists already, so such settings are made on its page in GitLab";
    match (used.is_empty(), is_fatal) {
        (true, _) => {}
        (false, true) => bail!("leave out {used}: {reason}"),
        (false, false) => warn!("Ignoring {used}: {reason}"),
    }
    Ok(())
}

fn executor(prompt: &Prompt, mut given: Option<String>) -> anyhow::Result<String> {
    let names = EXECUTORS.join(", ");
    loop {
        let executor = prompt.required(&format!("Enter an executor: {names}:"), "--executor", given.take())?;
        if EXECUTORS.contains(&executor.as_str()) {
            return Ok(executor);
        }
        let mistake = format!("the executor {executor:?} is not one of {names}");
        ensure!(prompt.is_interactive, mistake);
        warn!("{mistake}");
    }
}

fn docker(prompt: &Prompt, draft: &mut Draft) -> anyhow::Result<()> {
    let question = "Enter the default Docker image (for example, debian:stable):";
    draft.set("docker.image", prompt.required(question, "--docker-image", draft.text("docker.image"))?)?;
    let mut volumes = draft.get("docker.volumes").and_then(Value::as_array).cloned().unwrap_or_default();
    let is_cache = |volume: &str| volume.split(':').take(2).last() == Some("/cache");
    let is_disabled = draft.get("docker.disable_cache").and_then(Value::as_bool) == Some(true);
    if !is_disabled && !volumes.iter().filter_map(Value::as_str).any(is_cache) {
        volumes.push("/cache");
        draft.set("docker.volumes", volumes)?;
    }
    Ok(())
}

/// gitlab-runner asks nothing here, and leaves a runner that cannot make a VM.
fn machine(prompt: &Prompt, draft: &mut Draft) -> anyhow::Result<()> {
    if draft.get("machine.MachineDriver").is_some() || draft.get("machine.MachineOptions").is_some() {
        return Ok(());
    }
    let question = "Enter the Google Cloud project for the builders, or nothing to fill in [runners.machine] later:";
    let Some(project) = prompt.optional(question, None)? else { return Ok(()) };
    let mut options = Array::from_iter([format!("google-project={project}")]);
    for (option, question, default) in [
        ("google-zone", "Enter the builders' zone:", "us-central1-a"),
        ("google-machine-type", "Enter the builders' machine type:", "e2-standard-2"),
        ("google-preemptible", "Use Spot VMs (true or false):", "true"),
    ] {
        options.push(format!("{option}={}", prompt.optional(question, Some(default.into()))?.unwrap_or_default()));
    }
    draft.set("machine.MachineDriver", "google")?;
    draft.set("machine.MachineOptions", options)
}

/// gitlab-runner has neither questions nor flags for this table, so it usually comes from a template.
fn autoscaler(prompt: &Prompt, draft: &mut Draft) -> anyhow::Result<()> {
    if draft.has_table("autoscaler") {
        return Ok(());
    }
    let question = "Enter the managed instance group's name, or nothing to fill in [runners.autoscaler] later:";
    let Some(name) = prompt.optional(question, None)? else { return Ok(()) };
    draft.set("autoscaler.plugin", "googlecloud")?;
    draft.set("autoscaler.plugin_config.name", name)?;
    for (key, question) in [("project", "Enter its Google Cloud project:"), ("zone", "Enter its zone or region:")] {
        draft.set(&format!("autoscaler.plugin_config.{key}"), prompt.required(question, key, None)?)?;
    }
    Ok(())
}
