//! Addresses for the networks of a shared builder's jobs. Left to itself, Docker has room for about 30 networks.

use bollard::{Docker, models::NetworkCreateRequest};
use ipnet::Ipv4Net;

use super::OwnHost;
use crate::executor::docker::MTU_OPTION;

const PROBE: &str = "spotrunner-probe";
/// A range is cut into as many parts as a builder can have slots.
const SLOT_BITS: u8 = 6;
const SMALLEST_NETWORK: u8 = 26;

#[derive(Default)]
pub(super) struct Networks {
    range: Option<Ipv4Net>,
    mtu: Option<String>,
}

pub struct Network {
    pub subnet: Option<Ipv4Net>,
    /// That of Docker's default network, which other networks do not inherit.
    pub mtu: Option<String>,
}

impl OwnHost {
    pub(super) async fn survey_networks(&self, docker: &Docker) {
        if self.networks.get().is_none() {
            let options = docker.inspect_network("bridge", None).await.ok().and_then(|bridge| bridge.options);
            let mtu = options.and_then(|mut options| options.remove(MTU_OPTION));
            let range = free_range(docker).await.inspect_err(|error| eprintln!("finding free addresses: {error:#}"));
            self.networks.get_or_init(|| Networks { range: range.ok().flatten(), mtu });
        }
    }
}

/// Docker's own choice heeds its `default-address-pools` and the host's routes.
async fn free_range(docker: &Docker) -> anyhow::Result<Option<Ipv4Net>> {
    let id = docker.create_network(NetworkCreateRequest { name: PROBE.into(), ..Default::default() }).await?.id;
    let probe = docker.inspect_network(&id, None).await;
    docker.remove_network(&id).await?;
    Ok(probe?.ipam.and_then(|ipam| ipam.config).into_iter().flatten().find_map(|it| it.subnet?.parse().ok()))
}

impl Networks {
    /// Pools of small networks have many, so there Docker chooses.
    pub fn of(&self, slot: u32) -> Network {
        let range = self.range.filter(|range| range.prefix_len() + SLOT_BITS <= SMALLEST_NETWORK);
        let subnet = range.and_then(|range| range.subnets(range.prefix_len() + SLOT_BITS).ok()?.nth(slot as usize));
        Network { subnet, mtu: self.mtu.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_a_part_of_a_range_that_is_large_enough() {
        let subnet = |range: &str, slot| Networks { range: range.parse().ok(), mtu: None }.of(slot).subnet;
        assert_eq!(subnet("172.18.0.0/16", 63).unwrap().to_string(), "172.18.252.0/22");
        assert_eq!(subnet("192.168.16.0/20", 1).unwrap().to_string(), "192.168.16.64/26");
        assert_eq!(subnet("10.9.0.0/24", 0), None);
    }
}
