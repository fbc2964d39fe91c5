//! The admin API, the commands, the page, Prometheus and reloads.

mod access;
mod browser;
mod commands;
mod incidents;
mod page;
mod prometheus;
mod reload;
mod steering;
mod story;

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use serde_json::Value;

use crate::harness::{Manager, PROGRAM, World, wait_for};

pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{} is not JSON: {}", self.status, self.body))
    }
}

/// One request, with its head's lines as they are given.
pub fn exchange(address: &str, method_and_path: &str, headers: &[&str], body: &str) -> Answer {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let head = format!("{method_and_path} HTTP/1.0\r\nHost: {address}\r\nContent-Length: {}\r\n", body.len());
    stream.write_all(format!("{head}{headers}\r\n{body}").as_bytes()).unwrap();
    // A server that refuses a body may reset the connection after its answer.
    stream.read_to_end(&mut answer).ok();
    let answer = String::from_utf8(answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    Answer { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
}

/// For a program that cannot be asked which port it chose.
pub fn free_address() -> String {
    // No other test uses this address, so the port stays free.
    TcpListener::bind(format!("127.9.{}.{}:0", fastrand::u8(..), fastrand::u8(1..255)))
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string()
}

pub struct Api {
    pub address: String,
    pub token: String,
}

impl Api {
    pub fn of(world: &World, manager: &Manager) -> Self {
        Self {
            address: manager.address(),
            token: fs::read_to_string(world.path("state/admin.token")).unwrap().trim().into(),
        }
    }

    /// `request` is a method and a path under `/api/v1`.
    pub fn call(&self, request: &str, body: &str) -> Answer {
        let authorization = format!("Authorization: Bearer {}", self.token);
        exchange(&self.address, &request.replacen(' ', " /api/v1", 1), &[&authorization], body)
    }

    #[track_caller]
    pub fn ok(&self, request: &str, body: &str) -> Value {
        let answer = self.call(request, body);
        assert!((200..300).contains(&answer.status), "{request}: {} {}", answer.status, answer.body);
        answer.json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.ok(&format!("GET {path}"), "")
    }

    #[track_caller]
    pub fn until(&self, path: &str, is_so: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("{path} to change"), || Some(self.get(path)).filter(&is_so))
    }

    #[track_caller]
    pub fn problem(&self, kind: &str) -> Value {
        let find =
            |status: &Value| status["problems"].as_array().unwrap().iter().find(|it| it["kind"] == kind).cloned();
        find(&self.until("/status", |status| find(status).is_some())).unwrap()
    }

    pub fn messages(&self, query: &str) -> Vec<String> {
        let events = self.get(&format!("/events?limit=2000&{query}"));
        events["events"].as_array().unwrap().iter().map(|event| event["message"].as_str().unwrap().into()).collect()
    }
}

/// `spotrunner` with these words, as an operator on the manager's host would run it.
pub fn operator(world: &World, words: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(words.split(' ')).env_clear().env("STATE_DIRECTORY", world.path("state"));
    command
}
