//! The stand-in's VM as a QEMU guest, on the test's private network.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Shutdown, TcpStream},
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use spotrunner_sandbox::compute::{Guest, Machines};

use crate::{
    harness::{
        World, allow_for_slowness,
        docker::{self, TOOLS, output_of},
        qemu::{self, Qemu, Seed},
        wait_until,
    },
    host::{AGENT_HOME, GATEWAY, in_private_network},
};

const ADDRESS: Ipv4Addr = Ipv4Addr::from_bits(GATEWAY.to_bits() + 1);
/// See `boot.sh`.
const SHELL_PORT: u16 = 2323;
const AGENT_PORT: u16 = 2324;
const SCRIPT_DEADLINE: Duration = Duration::from_secs(600);
const MAKE_TAP: &str = "ip tuntap add vm mode tap; ip link set vm mtu 1460 master vpc up";
const LOGS: &str = "journalctl --no-pager | tail -n 80; tail /var/lib/google/spotrunner/state/agent.log";

/// Has room for one VM in all, so that a builder that is lost is not quietly replaced.
struct OneGuest {
    daemon_json: &'static str,
    running: Mutex<Option<(String, Qemu)>>,
}

/// Runs the test with a guest whose Docker, once installed, finds this `daemon.json`.
pub fn with_guest(daemon_json: &'static str, test: impl FnOnce(&World) + Send + 'static) {
    let _turn = qemu::take_turn();
    qemu::root();
    in_private_network(move || {
        allow_for_slowness(qemu::SLOWNESS);
        output_of(Command::new("sh").args(["-ec", MAKE_TAP]));
        let machines = Arc::new(OneGuest { daemon_json, running: Mutex::default() });
        let world = World::with_machines(GATEWAY.into(), |_| machines.clone());
        let _power_cut = PowerCut(&machines, &world);
        test(&world);
    });
}

/// Runs a script as root inside the guest.
#[track_caller]
pub fn in_guest(script: &str) -> String {
    let output = exchange(script).expect("the guest answers");
    let printed = output.strip_suffix("status 0\n").unwrap_or_else(|| panic!("{script} failed:\n{output}"));
    printed.trim_end().into()
}

/// For [`crate::slots::Slots`]: joins standard input and output to the guest's agent.
pub fn way_to_agent() -> impl Fn() -> Command + Copy {
    let attach = format!("{AGENT_HOME}/spotrunner-agent attach --dir {AGENT_HOME}/state");
    in_guest(&format!("systemd-run --quiet systemd-socket-activate --listen={AGENT_PORT} --accept --inetd {attach}"));
    wait_until("the way to the agent", || TcpStream::connect((ADDRESS, AGENT_PORT)).is_ok());
    || {
        let mut command = Command::new("busybox");
        command.args(["nc", &ADDRESS.to_string(), &AGENT_PORT.to_string()]);
        command
    }
}

fn exchange(script: &str) -> io::Result<String> {
    let mut shell = TcpStream::connect_timeout(&(ADDRESS, SHELL_PORT).into(), Duration::from_secs(10))?;
    shell.set_read_timeout(Some(SCRIPT_DEADLINE))?;
    writeln!(shell, "export PATH=/usr/sbin:/usr/bin; (set -e; {script}\n) </dev/null 2>&1; echo status $?")?;
    shell.shutdown(Shutdown::Write)?;
    let mut output = Vec::new();
    shell.read_to_end(&mut output)?;
    Ok(String::from_utf8_lossy(&output).into())
}

struct PowerCut<'a>(&'a OneGuest, &'a World);

impl Drop for PowerCut<'_> {
    fn drop(&mut self) {
        if let Some(vm) = self.1.google.compute.all_vms_ever().first() {
            if thread::panicking() {
                eprintln!("--- {}\n{}{}", vm.name, vm.console, exchange(LOGS).unwrap_or_default());
            }
            self.0.power_off(&vm.name);
        }
    }
}

impl Machines for OneGuest {
    fn address(&self, number: usize) -> IpAddr {
        Ipv4Addr::from_bits(ADDRESS.to_bits() + number as u32).into()
    }

    fn boot(&self, guest: Guest) -> io::Result<()> {
        let vm = guest.vm();
        if vm.address != ADDRESS {
            return Err(io::Error::other("the test has had its one guest"));
        }
        let seed = Seed::new(include_str!("boot.sh"));
        seed.write("/seed/settings", &format!("ADDRESS={ADDRESS}\nGCE_METADATA_HOST={}\n", guest.metadata_host));
        seed.write("/seed/dind_image.sh", include_str!("dind_image.sh"));
        seed.write("/seed/dind_entrypoint.sh", include_str!("../../jobs/dind_entrypoint.sh"));
        seed.write("/etc/docker/daemon.json", self.daemon_json);
        // There is no registry to pull from.
        seed.copy(docker::archive(TOOLS), "/seed/tools.tar");
        seed.write(
            "/etc/systemd/system/docker.service.d/images.conf",
            &format!("[Service]\nExecStartPost=docker import /seed/tools.tar {TOOLS}\n"),
        );
        let qemu = Qemu::boot(seed, Some("vm"), move |line| match line {
            Some(line) => guest.write_to_console(&format!("{line}\n")),
            None => guest.halted(),
        });
        *self.running.lock().unwrap() = Some((vm.name, qemu));
        Ok(())
    }

    fn press_power_button(&self, name: &str) {
        if let Some((_, qemu)) = self.running.lock().unwrap().as_ref().filter(|(own, _)| own == name) {
            qemu.press_power_button();
        }
    }

    fn power_off(&self, name: &str) {
        let running = self.running.lock().unwrap().take_if(|(own, _)| own == name);
        drop(running);
    }
}
