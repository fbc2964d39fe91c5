//! deploy/terraform, with OpenTofu and the schema of Google's real provider. Nothing is applied.

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use serde_json::Value;
use walkdir::WalkDir;

use super::{
    TOOLS, in_project,
    machine::{Machine, in_private_network},
};
use crate::harness::{PROGRAM, TOKEN, docker::output_of};

/// Checks the module and runs its tests. Gives the state that each run of them ends with.
pub fn test_module(module: &Path, arguments: &[&str]) -> BTreeMap<String, Value> {
    let (tools, scratch) = (Path::new(TOOLS).join("opentofu"), tempfile::tempdir().unwrap());
    let mut files = WalkDir::new(tools.join("plugins")).into_iter().flatten();
    let provider = files.find(|entry| entry.file_type().is_file()).expect("scripts/test installs Google's provider");
    let settings = format!(
        "provider_installation {{\n dev_overrides {{\n \"hashicorp/google\" = {:?}\n }}\n}}",
        provider.path().parent().unwrap()
    );
    fs::write(scratch.path().join("tofurc"), settings).unwrap();
    let tofu = |arguments: &[&str]| {
        let mut command = Command::new(tools.join("bin/tofu"));
        command.args(arguments).current_dir(module).env_clear().env("HOME", scratch.path());
        command.env("TF_CLI_CONFIG_FILE", scratch.path().join("tofurc")).env("TF_DATA_DIR", scratch.path());
        command.env("GCE_METADATA_HOST", "127.0.0.1:1");
        command
    };
    output_of(&mut tofu(&["get"]));
    output_of(&mut tofu(&["validate"]));
    let unformatted = tofu(&["fmt", "-check", "-recursive"]).output().unwrap();
    assert!(unformatted.status.success(), "run `tofu fmt` on:\n{}", String::from_utf8_lossy(&unformatted.stdout));

    let output = tofu(&["test", "-json", "-verbose"]).args(arguments).output().unwrap();
    let messages: Vec<Value> = serde_json::Deserializer::from_slice(&output.stdout).into_iter().flatten().collect();
    let diagnostics: Vec<_> = messages.iter().filter_map(|message| message.get("diagnostic")).collect();
    assert!(output.status.success(), "{diagnostics:#?}");
    let states = messages.iter().filter(|message| message["type"] == "test_state");
    states
        .map(|message| (message["@testrun"].as_str().unwrap().into(), message["test_state"]["values"].clone()))
        .collect()
}

/// Of each manager in the state.
pub fn user_data(state: &Value) -> Vec<&str> {
    let module = state["root_module"].get("child_modules").map_or(&state["root_module"], |children| &children[0]);
    module["resources"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(|resource| resource["values"]["metadata"]["user-data"].as_str())
        .collect()
}

#[test]
#[cfg_attr(without_micromamba, ignore = "needs micromamba, to install OpenTofu")]
fn the_module_passes_its_tests_and_what_it_renders_is_accepted_by_its_readers() {
    in_private_network(|world| {
        let states = test_module(&in_project("deploy/terraform"), &[]);
        let machine = Machine::boot(world);
        for (run, managers) in [("minimal", 1), ("helsinki", 3), ("four_managers_and_three_pools", 4)] {
            let configs = states[run]["outputs"]["config"]["value"].as_object().unwrap();
            let user_data = user_data(&states[run]);
            assert_eq!([configs.len(), user_data.len()], [managers; 2]);
            for config in configs.values() {
                fs::write(world.path("config.toml"), config.as_str().unwrap()).unwrap();
                let mut check = Command::new(PROGRAM);
                check.args(["check", "--json", "--config"]).arg(world.path("config.toml")).env_clear();
                for pool in ["DEFAULT", "AUTOSCALE", "SMALL", "FIXED", "LARGE_ON_DEMAND"] {
                    check.env(format!("RUNNER_TOKEN_{pool}"), format!("{TOKEN}{pool}"));
                }
                let report: Value = serde_json::from_str(&output_of(&mut check)).unwrap();
                assert_eq!(report["warnings"], serde_json::json!([]), "{run}");
            }
            machine.write("/run/user-data", user_data[0]);
            machine.run("cloud-init schema --config-file /run/user-data");
        }
        fs::write(world.path("prometheus.yml"), states["helsinki"]["outputs"]["prometheus"]["value"].as_str().unwrap())
            .unwrap();
        output_of(Command::new("promtool").args(["check", "config"]).arg(world.path("prometheus.yml")));
    });
}
