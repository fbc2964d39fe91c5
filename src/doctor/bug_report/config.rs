//! The config with only the values that are known to be no secret. Comments go too.

use std::path::Path;

use spotrunner_config::Document;
use toml::{Table, Value};

const HIDDEN: &str = "[HIDDEN]";
/// Keys whose text is shown, in lower case.
const PLAIN_KEYS: &str = "name url clone_url executor shell log_level log_format listen_address manager_id time_zone currency \
    builds_dir cache_dir prepare_timeout get_sources_timeout upload_timeout response_header_timeout \
    rerun max_wait max_age reuse instance_template maintenance_periods maintenance_timezone jump_host \
    zones machine_types size plugin project zone os arch protocol username idle_time instance_acquire_timeout \
    machinedriver machinename periods timezone offpeakperiods offpeaktimezone \
    image helper_image helper_image_flavor pull_policy allowed_pull_policies allowed_images allowed_services allowed_users \
    allowed_privileged_images allowed_privileged_services volumes volume_driver volumes_from alias \
    memory memory_swap memory_reservation cpus cpuset_cpus cgroup_parent gpus service_memory service_cpus service_gpus \
    network_mode dns dns_search extra_hosts links hostname user userns_mode pid_mode ipcmode runtime \
    cap_add cap_drop devices security_opt services_security_opt host \
    type path bucketname bucketlocation serveraddress authenticationtype";
/// Shown if they name a file by its whole path.
const FILE_KEYS: [&str; 6] =
    ["tls-ca-file", "tls-cert-file", "tls-key-file", "admin_token_file", "credentialsfile", "credentials_file"];
/// Any other has keys of the user's choosing, which may happen to be plain ones.
const PLAIN_TABLES: &str = "runners spotrunner session_server docker services machine autoscaling cache gcs s3 azure custom_build_dir prices \
    autoscaler plugin_config connector_config policy scale_throttle instance";
const LONGEST_PLAIN_TEXT: usize = 200;
/// Keys whose value is hidden even if it is a number.
const SECRET_WORDS: [&str; 4] = ["token", "secret", "password", "key"];
/// Machine options whose value is shown, each without `google-`.
const PLAIN_OPTIONS: &str = "project zone region location-zone flex-selection bulk-insert preemptible machine-type \
    machine-image disk-size disk-type provisioned-iops provisioned-throughput min-cpu-platform accelerator \
    maintenance-policy network subnetwork use-internal-ip use-internal-ip-only address tags service-account scopes \
    no-service-account username label skip-firewall-create open-port cos-wait-for-cloud-init \
    engine-registry-mirror engine-insecure-registry engine-storage-driver";
/// Those whose value is a name and a value.
const PAIR_OPTIONS: [&str; 5] = ["metadata", "metadata-from-file", "engine-env", "engine-opt", "engine-label"];

/// Also gives the values that were hidden.
pub fn without_secrets(path: &Path) -> (String, Vec<String>) {
    let Ok(document) = Document::read(path) else { return Default::default() };
    hide_in(document.text())
}

fn hide_in(text: &str) -> (String, Vec<String>) {
    let Ok(mut table) = text.parse::<Table>() else {
        return ("It is left out, since it is not valid TOML.".into(), text.lines().map(String::from).collect());
    };
    let mut hidden = Vec::new();
    table.iter_mut().for_each(|(key, value)| hide(&key.to_lowercase(), value, &mut hidden));
    (table.to_string(), hidden)
}

fn hide(key: &str, value: &mut Value, hidden: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| hide(key, item, hidden)),
        Value::Table(table) if PLAIN_TABLES.split_whitespace().any(|plain| plain == key) => {
            table.iter_mut().for_each(|(key, value)| hide(&key.to_lowercase(), value, hidden));
        }
        Value::Table(table) if key == "sizes" => {
            table.iter_mut().for_each(|(_, value)| hide("machine_types", value, hidden));
        }
        Value::Table(table) => table.iter_mut().for_each(|(_, value)| hide("secret", value, hidden)),
        Value::String(text) => {
            let secret = text.split_off(plain_length(&text[..shown_length(key, text)]));
            hide_login(text, hidden);
            if !secret.is_empty() {
                text.push_str(HIDDEN);
                hidden.push(secret);
            }
        }
        Value::Integer(_) | Value::Float(_) if SECRET_WORDS.iter().any(|word| key.contains(word)) => {
            hidden.push(std::mem::replace(value, HIDDEN.into()).to_string());
        }
        _ => {}
    }
}

/// A value that spans lines, is very long, or runs on into other options is not what its key is meant to hold.
fn plain_length(text: &str) -> usize {
    if text.len() > LONGEST_PLAIN_TEXT || text.contains('\n') {
        return 0;
    }
    text.find(char::is_whitespace).filter(|&space| text[space..].contains('=')).unwrap_or(text.len())
}

/// `user:password@` before a host, with or without a scheme, whatever letters the password has.
fn hide_login(text: &mut String, hidden: &mut Vec<String>) {
    let without_digest = text.split("@sha256:").next().unwrap_or_default();
    let Some(end) = without_digest.rfind('@').filter(|&end| text[..end].contains(':')) else { return };
    let colon = text.find(':').unwrap_or_default();
    let start = match text[colon..].starts_with("://") {
        true => colon + 3,
        false => text[..colon].rfind('=').map_or(0, |sign| sign + 1),
    };
    let login = &text[start..end];
    hidden.push(login.split_once(':').map_or(login, |(_, password)| password).into());
    text.replace_range(start..end, HIDDEN);
}

/// Of a variable, its name. Of a machine option, all but the user's own text.
fn shown_length(key: &str, text: &str) -> usize {
    let name_in = |text: &str| {
        let is_name = |name: &&str| name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
        // Base64 ends in signs of equality.
        let pair = text.split_once('=').filter(|(_, value)| !value.trim_matches('=').is_empty());
        pair.map(|(name, _)| name).filter(is_name).map_or(0, |name| name.len() + 1)
    };
    match key {
        _ if PLAIN_KEYS.split_whitespace().any(|plain| plain == key) => text.len(),
        _ if FILE_KEYS.contains(&key) && text.starts_with('/') => text.len(),
        "environment" => name_in(text),
        "machineoptions" | "machineoptionswithname" => {
            let (option, value) = text.split_once('=').unwrap_or((text, ""));
            let option = option.trim_start_matches('-').trim_start_matches("google-");
            if PLAIN_OPTIONS.split_whitespace().any(|plain| plain == option) {
                text.len()
            } else if PAIR_OPTIONS.contains(&option) {
                text.len() - value.len() + name_in(value)
            } else {
                name_in(text)
            }
        }
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::hide_in;

    #[test]
    fn only_what_is_known_to_be_harmless_is_shown() {
        let (shown, hidden) = hide_in(
            r#"concurrent = 4 # s3cr3t
            new_key = "s3cr3t"
            [[Runners]]
            Name = "helsinki"
            TOKEN = "s3cr3t"
            environment = ["PROXY=s3cr3t", "s3cr3t", "s3cr3t=="]
            pre_build_script = "name=s3cr3t"
            spotrunner = { size = "auto", sizes = { small = ["e2-small"] } }
            docker = { privileged = true, volume_driver_ops = { user = "s3cr3t" }, services = [{ name = "redis", command = ["s3cr3t"] }] }
            cache.s3.SecretKey = 53
            machine.MachineOptions = ["google-zone=europe-north1-a", "google-metadata=startup-script=a=s3cr3t", "engine-env=s3cr3t", "google-auth-encoded=s3cr3t"]"#,
        );
        assert!(!shown.contains("s3cr3t") && !shown.contains("53"), "{shown}");
        for part in [
            "concurrent = 4",
            "helsinki",
            "PROXY=[HIDDEN]",
            "privileged = true",
            "redis",
            "auto",
            "e2-small",
            "=europe-north1-a",
            "startup-script=[HIDDEN]",
        ] {
            assert!(shown.contains(part), "{part} is not in {shown}");
        }
        assert_eq!(hidden.len(), 12);
        assert!(!hide_in("token = \"s3cr3t").0.contains("s3cr3t"));
    }

    #[test]
    fn a_harmless_key_may_hold_a_secret_too() {
        for (text, kept) in [
            (r#"url = "https://me:a/s3cr3t+@gitlab.example""#, "https://[HIDDEN]@gitlab.example"),
            (r#"jump_host = "me:s3cr3t@bastion:22""#, "[HIDDEN]@bastion:22"),
            (r#"image = "me:s3cr3t@host/a:1@sha256:ab""#, "[HIDDEN]@host/a:1@sha256:ab"),
            (r#"notify.url = "https://hooks.example/s3cr3t""#, "url"),
            (r#"tls-key-file = "s3cr3t""#, "tls-key-file"),
            (r#"name = "a\ns3cr3t""#, "name"),
            (r#"MachineOptions = ["engine-registry-mirror=http://a:/s3cr3t@b"]"#, "mirror=http://[HIDDEN]@b"),
            (r#"MachineOptions = ["google-zone=a --engine-env B=s3cr3t"]"#, "google-zone=a[HIDDEN]"),
            (r#"MachineOptions = ["google-metadata-from-file=user-data=s3cr3t"]"#, "user-data=[HIDDEN]"),
        ] {
            let (shown, hidden) = hide_in(text);
            assert!(!shown.contains("s3cr3t") && shown.contains(kept), "{shown}");
            assert!(hidden.concat().contains("s3cr3t"), "{text}");
        }
    }
}
