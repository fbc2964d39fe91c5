//! The network of a job that has one of its own.

use std::collections::HashMap;

use bollard::models::{Ipam, IpamConfig, NetworkCreateRequest};
use spotrunner_job::DockerSettings;

use super::{Context, Engine};
use crate::fault::Fault;

pub const MTU_OPTION: &str = "com.docker.network.driver.mtu";

pub async fn create(engine: &Engine, context: &Context, settings: &DockerSettings) -> Result<(), Fault> {
    if !context.job.has_own_network() {
        return Ok(());
    }
    let leased = context.lease.as_ref().and_then(|lease| lease.network.as_ref());
    let mtu = settings.network_mtu.map(|mtu| mtu.to_string()).or_else(|| leased?.mtu.clone());
    let request = NetworkCreateRequest {
        name: context.job.unique_name(),
        enable_ipv6: Some(settings.enable_ipv6),
        options: Some(HashMap::from_iter(mtu.map(|mtu| (MTU_OPTION.into(), mtu)))),
        ..Default::default()
    };
    if let Some(subnet) = leased.and_then(|network| network.subnet) {
        let config = Some(vec![IpamConfig { subnet: Some(subnet.to_string()), ..Default::default() }]);
        let ipam = Some(Ipam { config, ..Default::default() });
        // A job with Docker's socket may have left a network on these addresses.
        if engine.create_network(NetworkCreateRequest { ipam, ..request.clone() }).await.is_ok() {
            return Ok(());
        }
    }
    Ok(engine.create_network(request).await?)
}
