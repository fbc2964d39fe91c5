//! Who gets in, and what bad requests and heavy load meet.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::sys::signal::Signal;

use super::{Answer, Api, exchange, operator};
use crate::{
    harness::{TOKEN, World, wait_until},
    scene::assert_has,
};

#[track_caller]
fn assert_problem(answer: &Answer, status: u16, detail: &str) {
    assert_eq!((answer.status, &answer.json()["status"]), (status, &status.into()), "{}", answer.body);
    assert_has(&answer.head, &["content-type: application/problem+json"]);
    assert_has(answer.json()["detail"].as_str().unwrap(), &[detail]);
}

#[test]
fn every_documented_route_needs_the_token_and_none_shows_a_secret() {
    let world = World::new();
    let manager = world.start(&(world.pool(&[], "IdleTime = 600") + &world.bucket("")));
    let api = Api::of(&world, &manager);
    let id = world.begin(world.held_job("job").cache("key", &["out"]));
    let (builder, job_token) = (world.vm_of(id).name, world.gitlab.job(id).token);
    let mut shown = vec![manager.get("/metrics").1, manager.log()];
    shown.push(exchange(&api.address, "GET /", &[&format!("Authorization: bearer {}", api.token)], "").body);
    assert_has(&shown[2], &[&builder]);

    let document = api.get("/openapi.json");
    let token = fs::read_to_string(world.path("state/read-only.token")).unwrap().trim().into();
    let reader = Api { address: api.address.clone(), token };
    let wrong = [String::new(), api.token[1..].into(), format!("{}0", api.token), TOKEN.into()];
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.replace("{pool}", "test").replace("{name}", &builder).replace("{id}", &id.to_string());
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let request = format!("{method} {path}");
            assert_problem(&exchange(&api.address, &request, &[], ""), 401, "admin.token");
            for token in &wrong {
                let answer = exchange(&api.address, &request, &[&format!("Authorization: Bearer {token}")], "");
                assert!(answer.status == 401 && answer.head.contains("www-authenticate: bearer"), "{request}");
            }
            let route = &path["/api/v1".len()..];
            match method.as_str() {
                "GET" => shown.push(reader.get(route).to_string()),
                _ => assert_problem(&reader.call(&format!("{method} {route}"), ""), 403, "read-only token"),
            }
        }
    }
    assert_eq!(shown.len(), 3 + 11);
    assert_eq!(api.get("/status")["drain"]["state"], "serving");
    for text in shown {
        let secrets = [api.token.as_str(), &reader.token, TOKEN, &job_token, "Signature=", "PRIVATE KEY"];
        assert!(!secrets.iter().any(|secret| text.contains(secret)), "{text}");
    }
    let statuses =
        ["/", "/api/v1/unknown", "/metrics", "/healthz", "/readyz", "/health/ready"].map(|it| manager.get(it).0);
    assert_eq!(statuses, [401, 401, 200, 200, 200, 200]);
    world.release("job");
    world.succeeded(id);
}

#[test]
fn the_token_is_made_once_or_read_from_the_file_that_the_config_names() {
    let world = World::new();
    let config = world.pool(&[], "");
    let manager = world.start(&config);
    let first = Api::of(&world, &manager).token;
    for name in ["admin.token", "read-only.token", "admin.sock"] {
        assert_eq!(fs::metadata(world.path("state").join(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
    manager.stop(Signal::SIGKILL);
    let manager = world.restart();
    let mut api = Api::of(&world, &manager);
    assert_eq!((&api.token, api.token.len()), (&first, 64));

    let file = world.path("token");
    world.write_config(&format!("spotrunner.admin_token_file = {file:?}\n{config}"));
    assert_has(api.problem("config_rejected")["message"].as_str().unwrap(), &["admin_token_file", "cannot read"]);
    fs::write(&file, "\u{feff}saved-on-windows\r\n").unwrap();
    api.ok("POST /reload", "");
    assert_eq!(api.call("GET /status", "").status, 401);
    api.token = "saved-on-windows".into();
    assert_eq!(api.get("/status")["problems"].to_string(), "[]");

    manager.stop(Signal::SIGTERM);
    fs::write(&file, "\n").unwrap();
    let mut manager = world.restart();
    assert!(!manager.exit().success());
    assert_has(&manager.log(), &["admin_token_file", "must hold one word"]);
}

#[test]
fn a_bad_request_is_told_its_cause_and_changes_nothing() {
    let world = World::new();
    let manager = world.start(&(world.pool(&[], "") + &world.runner_as("local", TOKEN, "shell")));
    let api = Api::of(&world, &manager);
    let scale = "PUT /pools/test/scale";
    for (request, body, status, detail) in [
        (scale, "", 400, "send JSON such as"),
        (scale, "[3]", 400, "send JSON such as"),
        (scale, "{}", 422, "missing field `idle_count`"),
        (scale, r#"{"idle_count": -1}"#, 422, "idle_count must be a whole number"),
        (scale, r#"{"idle_count": 1.5}"#, 422, "idle_count must be a whole number"),
        (scale, r#"{"idle_count": "2"}"#, 422, "idle_count: invalid type"),
        (scale, r#"{"idle_count": 10001}"#, 422, "from 0 to 10000"),
        (scale, r#"{"idle_count": 1, "expires_in": 5}"#, 422, "expires_in_seconds"),
        (scale, r#"{"idle_count": 1, "expires_in_seconds": 0}"#, 422, "from 1 to"),
        (scale, &" ".repeat(20_000), 413, "at most 16384 bytes"),
        ("PUT /pools/local/scale", r#"{"idle_count": 1}"#, 409, "no builders to scale"),
        ("POST /pools/tset/drain", "", 404, "this manager has `local`, `test`"),
        ("GET /pools/%ff", "", 400, "UTF-8"),
        ("DELETE /builders/none", "", 404, "no builder `none`"),
        ("DELETE /builders/none?force=yes", "", 400, "force"),
        ("GET /events?job=first", "", 400, "job"),
        ("GET /events?pools=test", "", 400, "unknown field"),
        ("GET /cost?days=0", "", 400, "days"),
        ("GET /cost?until=yesterday", "", 400, "until"),
        ("GET /drain", "", 405, "Allow"),
        ("GET /nothing", "", 404, "openapi.json"),
    ] {
        assert_problem(&api.call(request, body), status, detail);
    }
    assert_has(&api.call("GET /drain", "").head, &["allow: post,delete"]);
    assert!(api.get("/pools/test")["override"].is_null());
}

#[test]
fn idle_connections_and_a_flood_shut_out_neither_jobs_nor_probes_nor_the_socket() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let address = manager.address();
    let stall = |_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n").unwrap();
        stream
    };
    let stalled: Vec<_> = (0..400).map(stall).collect();
    assert_eq!(manager.get("/healthz").0, 200);
    assert!(fs::read_dir(format!("/proc/{}/fd", manager.pid())).unwrap().count() < 200);
    drop(stalled);

    let (is_over, was_refused) = (AtomicBool::new(false), AtomicBool::new(false));
    let flood = || {
        while !is_over.load(Ordering::Relaxed) {
            let (mut stream, mut answers) = (TcpStream::connect(&address).unwrap(), String::new());
            let requests = "GET /api/v1/status HTTP/1.1\r\n\r\n".repeat(200) + "GET /api/v1/status HTTP/1.0\r\n\r\n";
            stream.write_all(requests.as_bytes()).and_then(|()| stream.read_to_string(&mut answers)).ok();
            was_refused
                .fetch_or(answers.contains("HTTP/1.1 429") && answers.contains("retry-after"), Ordering::Relaxed);
        }
    };
    thread::scope(|scope| {
        scope.spawn(flood);
        let checks = std::panic::AssertUnwindSafe(|| {
            wait_until("the flood to be refused", || was_refused.load(Ordering::Relaxed));
            world.passes_a_job();
            assert_eq!(manager.get("/healthz").0, 200);
            assert!(operator(&world, "status").output().unwrap().status.success());
        });
        let result = std::panic::catch_unwind(checks);
        is_over.store(true, Ordering::Relaxed);
        result.unwrap();
    });
}
