//! The keys of `[[runners]]` that govern how a job runs.

use super::table::{Table, Value};
use crate::protocol::JobSettings;

pub(super) fn read(runner: &Table<'_>) -> JobSettings {
    let artifact = runner.table("artifact");
    JobSettings {
        output_limit_bytes: u64::from(runner.positive("output_limit").unwrap_or(4096)) * 1024,
        builds_dir: runner.text("builds_dir"),
        cache_dir: runner.text("cache_dir"),
        environment: environment(runner),
        clone_url: runner.text("clone_url"),
        shell: runner.choice("shell", &[("bash", "bash"), ("sh", "sh")]).map(String::from),
        shell_user: None,
        pre_get_sources_script: hook(runner, "pre_get_sources_script", "pre_clone_script"),
        post_get_sources_script: hook(runner, "post_get_sources_script", "post_clone_script"),
        pre_build_script: runner.text("pre_build_script"),
        post_build_script: runner.text("post_build_script"),
        prepare_timeout: runner.duration("prepare_timeout"),
        get_sources_timeout: runner.duration("get_sources_timeout"),
        debug_trace_disabled: runner.is_on("debug_trace_disabled"),
        safe_directory_checkout: runner.switch("safe_directory_checkout"),
        clean_git_config: runner.switch("clean_git_config"),
        custom_build_dir: runner.table("custom_build_dir").switch("enabled"),
        feature_flags: runner.map("feature_flags", Value::switch),
        artifact_upload_timeout: artifact.duration("upload_timeout"),
        artifact_response_header_timeout: artifact.duration("response_header_timeout"),
        ..JobSettings::default()
    }
}

pub(super) fn environment(table: &Table<'_>) -> Vec<(String, String)> {
    let variable = |item: Value<'_>| {
        let text = item.text().filter(|text| !text.is_empty())?;
        let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
        if pair.is_none() {
            item.place.warn("an entry that is not NAME=value is ignored");
        }
        pair.map(|(name, value)| (name.into(), value.into()))
    };
    table.items("environment").into_iter().filter_map(variable).collect()
}

fn hook(runner: &Table<'_>, key: &str, old_key: &str) -> Option<String> {
    let (script, old_script) = (runner.text(key), runner.text(old_key));
    if script.is_some() {
        runner.without_effect(&[old_key], &format!("{key} is set too, and wins"));
    } else if old_script.is_some() {
        runner.at(old_key).warn(format!("runs here, though gitlab-runner has ignored it since 17.0; rename it {key}"));
    }
    script.or(old_script)
}
