//! Waits for services to listen, from inside the job's network.

use std::{fs::OpenOptions, io::Write, net::IpAddr, time::Duration};

use futures::future::{join_all, select_all};
use serde::{Deserialize, Serialize};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::Console;
use crate::log::LogWriter;

/// Starts the line that names, by its place in the list, a service that opened no port.
pub const UNREADY_SERVICE: &str = "unready service ";
const PROBE_DEADLINE: Duration = Duration::from_secs(1);
const PROBE_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Serialize, Deserialize)]
pub struct PortWait {
    /// Each service's address, and the ports of which any one will do. Without ports it is not awaited.
    pub services: Vec<(IpAddr, Vec<u16>)>,
    /// Lines for `/etc/hosts`, so that git's hooks reach the services too.
    pub hosts: String,
    pub patience: Duration,
}

impl PortWait {
    pub(super) async fn run(&self) -> u8 {
        if let Ok(mut file) = OpenOptions::new().append(true).open("/etc/hosts") {
            file.write_all(self.hosts.as_bytes()).ok();
        }
        let awaited = self.services.iter().enumerate().filter(|(_, (_, ports))| !ports.is_empty());
        let waits = awaited.map(async |(index, (address, ports))| {
            let any_port = select_all(ports.iter().map(|port| Box::pin(until_open(*address, *port))));
            if timeout(self.patience, any_port).await.is_err() {
                Console.line(format_args!("{UNREADY_SERVICE}{index}"));
            }
        });
        join_all(waits).await;
        0
    }
}

async fn until_open(address: IpAddr, port: u16) {
    while !matches!(timeout(PROBE_DEADLINE, TcpStream::connect((address, port))).await, Ok(Ok(_))) {
        sleep(PROBE_PAUSE).await;
    }
}
