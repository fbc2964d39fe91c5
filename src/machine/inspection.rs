//! `machine inspect`.

use std::io::Write;

use serde_json::json;

use super::{
    fleet::{Fleet, Origin, Source},
    template::{Template, indented},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// A Go template, such as '{{.Driver.IPAddress}}'
    #[arg(short, long, value_name = "TEMPLATE")]
    format: Option<String>,
    /// A builder, or a VM that docker-machine left behind
    name: String,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let template = arguments.format.as_deref().filter(|text| !text.is_empty()).map(Template::parse).transpose()?;
    let fleet = Fleet::new(arguments.source);
    let machine = fleet.observed(&arguments.name).await?;
    let record = machine.record();
    let facts = json!({
        "Name": machine.name.name,
        "DriverName": "google",
        "Driver": {
            "MachineName": machine.name.name,
            "IPAddress": machine.address.as_deref().unwrap_or_default(),
            "SSHUser": record.and_then(|record| record.access.as_ref()).map_or("", |access| &access.username),
            "SSHPort": 22,
            "SSHKeyPath": record.map(|_| fleet.folder.join("ssh_key").display().to_string()).unwrap_or_default(),
            "Project": machine.name.project,
            "Zone": machine.name.zone,
            "MachineType": machine.placement.machine_type,
            "Preemptible": machine.placement.spot,
        },
        "State": machine.state.name(),
        "Pool": machine.pool,
        "Legacy": matches!(machine.origin, Origin::Legacy { .. }),
        "Busy": machine.is_busy(),
        "Uses": record.map(|record| record.uses),
        "CreatedAt": record.map(|record| record.created_at).or(machine.vm.as_ref().and_then(|vm| vm.created_at)),
    });
    let text = template.map_or_else(|| Ok(indented(&facts)), |template| template.render(&facts))?;
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
