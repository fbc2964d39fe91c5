//! The top of the file.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use spotrunner_pool::RunnerId;
use tracing::Level;

use super::{accounting, key_files, labels, runner, runner::Shared, shape::is_label_value};
use crate::{
    LogFormat, Runner, Settings,
    reader::table::{Table, Value},
};

const LEVELS: [(&str, Level); 8] = [
    ("trace", Level::TRACE),
    ("debug", Level::DEBUG),
    ("info", Level::INFO),
    ("warn", Level::WARN),
    ("warning", Level::WARN),
    ("error", Level::ERROR),
    ("fatal", Level::ERROR),
    ("panic", Level::ERROR),
];
const QUEUE_WARNING: Duration = Duration::from_secs(300);
const FORMATS: [(&str, LogFormat); 3] =
    [("runner", LogFormat::Runner), ("text", LogFormat::Text), ("json", LogFormat::Json)];

pub(crate) fn read(file: Table<'_>) -> Settings {
    let seconds = |key, default| Duration::from_secs(file.positive(key).unwrap_or(default).into());
    let concurrent = file.count("concurrent").unwrap_or(1);
    if concurrent == 0 {
        file.at("concurrent").error("0 would run no job; write 1 or more");
    }
    file.without_effect(&["sentry_dsn"], "errors go to the log only");
    // `register` writes the default.
    if file.place.reading.leniently(|| file.duration("connection_max_age")).flatten() != Some(Duration::from_secs(900))
    {
        file.without_effect(&["connection_max_age"], "idle connections to GitLab are closed as they expire");
    }
    file.without_effect(&["user", "experimental"], "spotrunner lacks this feature");
    let session_server = file.table("session_server");
    session_server.without_effect(&["listen_address"], "there is no web terminal");
    session_server.tolerate(&["advertise_address", "session_timeout"]);
    let drain = file.table("machine").table("shutdown_drain");
    drain.without_effect(
        &["concurrency", "max_retries", "retry_backoff"],
        "idle builders are deleted together, and retried until shutdown_timeout",
    );
    let system_id = file.place.reading.path.with_file_name(".runner_system_id");
    if system_id.exists() {
        file.place.expect_file(&system_id, "Until it can, GitLab may take this manager for a new one");
    }
    let own = file.table("spotrunner");
    let server = |item: Value<'_>| item.place.accept(item.text()?.parse());
    let secret_servers = own.get("secret_servers").map(|list| list.items().into_iter().filter_map(server).collect());
    let (shared, mut faulty) =
        (Shared { concurrent, labels: labels::read(&file, &BTreeMap::new()), secret_servers }, Vec::new());
    let mut runners = runners(&file, &shared, &mut faulty);
    let accounting = accounting::read(&own, &runners);
    for pool in runners.iter_mut().flat_map(|runner| &mut runner.pool) {
        pool.prices.clone_from(&accounting.prices);
        pool.list_sizes();
    }
    if !drain.is_on("enabled") && !runners.iter().flat_map(|runner| &runner.pool).any(|pool| pool.shutdown_drain) {
        file.without_effect(&["shutdown_timeout"], "a stop aborts no job, so it only bounds [machine.shutdown_drain]");
    }
    Settings {
        concurrent,
        check_interval: seconds("check_interval", 3),
        log_level: file.choice("log_level", &LEVELS).unwrap_or(Level::INFO),
        log_format: file.choice("log_format", &FORMATS).unwrap_or(LogFormat::Runner),
        listen_address: match file.renamed("listen_address", "metrics_server", "12.0") {
            old @ "metrics_server" => file.place.reading.leniently(|| file.parsed(old, listen_address)).flatten(),
            key => file.parsed(key, listen_address),
        },
        shutdown_timeout: seconds("shutdown_timeout", 30),
        shutdown_drain: drain.is_on("enabled"),
        manager_id: own.parsed("manager_id", |id| {
            is_label_value(id).then(|| id.into()).ok_or("write at most 63 of a-z, 0-9, `_` and `-`".into())
        }),
        admin_token_file: own.file_name("admin_token_file").inspect(|path| {
            own.at("admin_token_file").expect_file(path, "/api/v1 stays closed on the port until it can")
        }),
        read_only_token_file: own.file_name("read_only_token_file").inspect(|path| {
            own.at("read_only_token_file").expect_file(path, "The manager does not start until it can")
        }),
        queue_warning: own.duration("queue_warning").unwrap_or(QUEUE_WARNING),
        rotate_tokens: own.switch("rotate_tokens").unwrap_or(true),
        accounting,
        runners,
        skipped: file.place.reading.skipped.take(),
        faulty,
        files: Vec::from_iter(file.place.reading.files.take()),
    }
}

fn runners(file: &Table<'_>, shared: &Shared, faulty: &mut Vec<(RunnerId, Vec<String>)>) -> Vec<Runner> {
    let (reading, mut read, mut skipped) = (file.place.reading, Vec::new(), Vec::new());
    let is_autoscaler = |runner: &Runner| runner.pool.as_ref().is_some_and(|pool| pool.executor.is_autoscaler());
    for table in file.tables("runners") {
        let place = table.place.clone();
        let (runner, mut mistakes) = reading.apart(|| runner::read(table, shared));
        if !runner.as_ref().is_ok_and(is_autoscaler) {
            reading.uphold(std::mem::take(&mut mistakes));
        }
        match runner {
            Ok(runner) => read.push((runner, place, mistakes)),
            Err(skip) => skipped.push(skip),
        }
    }
    // Earlier releases skipped every autoscaler, so a file that worked then may have a faulty one.
    let has_others = read.iter().any(|(runner, ..)| !is_autoscaler(runner));
    let (mut runners, mut places, mut ids) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (mut runner, place, mistakes) in read {
        if has_others && !mistakes.is_empty() {
            faulty.push((runner.id, mistakes.iter().map(ToString::to_string).collect()));
            reading.soften(mistakes, "this runner is skipped");
            reading.skipped.borrow_mut().push(runner.name);
            continue;
        }
        reading.uphold(mistakes);
        let slug = runner.id.clone();
        let mut repeat = 1;
        while !ids.insert(runner.id.clone()) {
            repeat += 1;
            runner.id = format!("{slug}-{repeat}").into();
        }
        runners.push(runner);
        places.push(place);
    }
    key_files::settle(&mut runners, &places);
    if runners.is_empty() && skipped.is_empty() && file.in_use("runners").is_none() {
        file.at("runners").error("there is no runner; add a [[runners]] table with url, token and executor");
    }
    for (place, reason) in skipped {
        match runners.is_empty() {
            true => place.error(format!("no runner is usable: {reason}")),
            false => place.warn(format!("this runner is skipped: {reason}")),
        }
    }
    runners
}

pub fn listen_address(text: &str) -> Result<String, String> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, port),
        _ => (text, ""),
    };
    let host = if host.is_empty() { "0.0.0.0" } else { host };
    match (url::Host::parse(host), if port.is_empty() { Ok(9252) } else { port.parse::<u16>() }) {
        (Ok(_), Ok(port)) => Ok(format!("{host}:{port}")),
        _ => Err(r#"write a host and port, such as "127.0.0.1:9252" or ":9252""#.into()),
    }
}
