//! Asks for `/healthz` as a load balancer does: again and again, each time on a new connection.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream},
    sync::mpsc::{self, Receiver},
    thread,
    time::{Duration, Instant},
};

/// Free, since the run has a network of its own.
pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 9252));
const INTERVAL: Duration = Duration::from_millis(500);
/// That of Google's health checks.
const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Answer {
    pub is_healthy: bool,
    pub latency: Duration,
}

/// Goes on until the receiver is dropped.
pub fn keep_asking() -> Receiver<Answer> {
    let (sender, answers) = mpsc::channel();
    thread::spawn(move || {
        while sender.send(ask()).is_ok() {
            thread::sleep(INTERVAL);
        }
    });
    answers
}

pub fn ask() -> Answer {
    let began = Instant::now();
    let is_ok = exchange().is_ok_and(|answer| answer.starts_with("HTTP/1.1 200 "));
    Answer { is_healthy: is_ok && began.elapsed() < TIMEOUT, latency: began.elapsed() }
}

fn exchange() -> io::Result<String> {
    let (mut stream, mut answer) = (TcpStream::connect_timeout(&ADDRESS, TIMEOUT)?, String::new());
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}
