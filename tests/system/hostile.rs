//! A job has taken over its builder, and speaks in the agent's place.

use std::{fs, io::Write, os::unix::net::UnixListener, sync::Arc, thread};

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::harness::{Manager, World};

const OUTPUT_LIMIT: usize = 4096 * 1024;

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 1).to_be_bytes()[..], &[kind], body].concat()
}

fn message(message: Value) -> Vec<u8> {
    frame(0, message.to_string().as_bytes())
}

fn log(offset: usize, bytes: &[u8]) -> Vec<u8> {
    frame(1, &[&(offset as u64).to_be_bytes(), bytes].concat())
}

/// The offset in the manager's `attach`, on the connection that follows the job.
fn attached_offset(stream: &mut impl std::io::Read) -> Option<usize> {
    let mut length = [0; 4];
    stream.read_exact(&mut length).ok()?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut body).ok()?;
    Some(serde_json::from_slice::<Value>(&body[1..]).ok()?["offset"].as_u64()? as usize)
}

fn peak_memory(manager: &Manager) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", manager.pid())).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<usize>().ok())
        .unwrap()
        * 1024
}

/// Given the log's offset and the number of the frame, gives that frame. There is no last one.
type Attack = Arc<dyn Fn(usize, usize) -> Vec<u8> + Send + Sync>;

#[test]
fn a_hostile_builder_costs_bounded_memory_and_other_jobs_nothing() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], ""));
    let bystander = world.begin(world.held_job("bystander"));
    let success = json!({ "type": "finished", "run": { "job": bystander, "attempt": 0 }, "outcome": "success" });
    let attacks: [(&str, Attack); 5] = [
        ("output_limit", Arc::new(|offset, number| log(offset + number * 50_000, &[b'x'; 50_000]))),
        ("a gap or a repeat", Arc::new(|offset, _| log(offset + 1, b"forged\n"))),
        ("malformed frame", Arc::new(|_, _| vec![0xff; 1 << 16])),
        ("unreadable message", Arc::new(|_, _| frame(0, &[b'['; 60_000]))),
        ("another job", Arc::new(move |_, _| message(success.clone()))),
    ];
    let before = peak_memory(&manager);
    for (cause, attack) in attacks {
        let id = world.begin(world.held_job("hostile"));
        let vm = world.vm_of(id);
        let (agent, socket) = (world.agent_of(&vm), world.path(format!("vms/{}/agent/agent.sock", vm.name)));
        fs::remove_file(&socket).unwrap();
        let listener = UnixListener::bind(&socket).unwrap();
        thread::spawn(move || {
            for mut stream in listener.incoming().map_while(Result::ok) {
                let attack = attack.clone();
                thread::spawn(move || {
                    stream.write_all(&message(json!({ "type": "hello", "protocol": 1 }))).ok()?;
                    let offset = attached_offset(&mut stream)?;
                    (0..).try_for_each(|number| stream.write_all(&attack(offset, number))).ok()
                });
            }
        });
        kill(agent, Signal::SIGKILL).unwrap();

        let job = world.finished(id);
        assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"), "{cause}");
        assert!(job.log().contains(cause) && job.trace.len() < OUTPUT_LIMIT + 64 * 1024, "{cause}");
        world.loses(&vm);
    }
    assert!(peak_memory(&manager) - before < 8 * OUTPUT_LIMIT);
    world.release("bystander");
    assert_eq!(world.succeeded(bystander).lines_equal_to("released"), 1);
}
