//! Headless Chromium, through WebDriver.

use std::{env, fs, os::unix::process::CommandExt, path::Path, process::Command};

use base64::prelude::*;
use nix::sys::signal::{Signal, killpg};
use serde_json::{Value, json};

use crate::harness::{Manager, World, wait_for};

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";

pub struct Browser {
    session: String,
    runtime: tokio::runtime::Runtime,
    client: reqwest::Client,
    driver: Manager,
}

impl Browser {
    pub fn open(world: &World) -> Self {
        let mut command = Command::new("chromedriver");
        command.arg("--port=0").env("HOME", world.path("home")).env("TMPDIR", world.path("home")).process_group(0);
        let driver = Manager::spawn(&mut command, world.path("chromedriver.log"));
        let started = driver.logs("started successfully on port");
        let port: String = started.chars().filter(char::is_ascii_digit).collect();
        let mut browser = Self {
            session: format!("http://127.0.0.1:{port}/session"),
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            driver,
        };
        // No name resolves, so neither the page nor Chromium itself can leave loopback.
        let names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1";
        let arguments =
            ["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--hide-scrollbars", names];
        let wanted = json!({ "goog:chromeOptions": { "args": arguments }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session = browser.send("", json!({ "capabilities": { "alwaysMatch": wanted } }));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn visit(&self, url: &str) {
        self.send("/url", json!({ "url": url }));
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// The text of the element, once it has `part`.
    #[track_caller]
    pub fn shows(&self, selector: &str, part: &str) -> String {
        let text = || self.value(&format!("document.querySelector({selector:?})?.innerText ?? ''"));
        wait_for(&format!("{selector} to show {part:?}"), || {
            text().as_str().filter(|it| it.contains(part)).map(String::from)
        })
    }

    pub fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes.collect::<Value>() });
        self.send("/actions", json!({ "actions": [keyboard] }));
    }

    pub fn emulate(&self, width: u32, scheme: &str) {
        let metrics = json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600 });
        self.devtools("Emulation.setDeviceMetricsOverride", metrics);
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.devtools("Emulation.setEmulatedMedia", json!({ "features": features }));
    }

    /// Kept for people to look at, if `SCREENSHOTS` names a folder.
    pub fn screenshot(&self, name: &str) {
        if let Some(folder) = env::var_os("SCREENSHOTS") {
            let shot = self.devtools("Page.captureScreenshot", json!({ "captureBeyondViewport": true }));
            let picture = BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap();
            fs::write(Path::new(&folder).join(format!("{name}.png")), picture).unwrap();
        }
    }

    /// What the console has shown since the last call.
    pub fn console(&self) -> Value {
        self.send("/se/log", json!({ "type": "browser" }))
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.send("/goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
    }

    #[track_caller]
    fn send(&self, path: &str, body: Value) -> Value {
        let request = self.client.post(format!("{}{path}", self.session)).timeout(std::time::Duration::from_secs(120));
        let answer = self.runtime.block_on(async { request.json(&body).send().await?.json::<Value>().await });
        let value = answer.unwrap()["value"].take();
        assert!(value.get("error").is_none(), "{path}: {value}");
        value
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        killpg(self.driver.pid(), Signal::SIGKILL).ok();
    }
}
