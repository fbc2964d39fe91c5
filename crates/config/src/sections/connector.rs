//! `[runners.autoscaler.connector_config]`: how builders are reached.

use super::shape::{DEFAULT_USERNAME, is_user_name};
use crate::reader::{findings::Place, table::Table};

pub(crate) fn reason_to_skip(connector: Table<'_>) -> Option<(Place<'_>, String)> {
    let reason = [("os", "linux"), ("protocol", "ssh")].into_iter().find_map(|(key, supported)| {
        let found = connector.text(key).filter(|found| !found.eq_ignore_ascii_case(supported))?;
        let reason =
            format!("{key} is {found:?}, and only Linux builders over SSH are supported, not Windows or macOS");
        Some((connector.at(key), reason))
    });
    connector.skip();
    reason
}

/// The user, and whether a VM's external address is used if it has one.
pub(crate) fn read(connector: &Table<'_>) -> (String, bool) {
    connector.tolerate(&["os", "protocol"]);
    connector.without_effect(&["arch"], "the machine type decides it");
    connector.without_effect(
        &["use_static_credentials", "key_path", "password"],
        "each builder gets the manager's own SSH key through its metadata, so its image needs Google's guest agent",
    );
    connector
        .without_effect(&["keepalive", "timeout"], "the agent sends heartbeats, and a lost connection is made anew");
    if connector.positive("protocol_port").is_some_and(|port| port != 22) {
        connector.refuse(&["protocol_port"], "have the builders' sshd listen on port 22, and remove this");
    }
    let username = connector.parsed("username", |name| {
        is_user_name(name).then(|| name.to_owned()).ok_or("write a Linux user name, such as builder".into())
    });
    if username.as_deref() == Some("root") {
        connector.at("username").warn(format!("Google's images refuse root, so the user `{DEFAULT_USERNAME}` is used"));
    }
    (username.filter(|name| name != "root").unwrap_or(DEFAULT_USERNAME.into()), connector.is_on("use_external_addr"))
}
