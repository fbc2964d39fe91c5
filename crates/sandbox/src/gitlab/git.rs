//! Real repositories, served over smart HTTP by `git http-backend`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use axum::{
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use base64::prelude::*;
use bytes::Bytes;
use tokio::io::AsyncWriteExt;

use super::{Shared, header, refusal};

/// A repository with a work tree, in which commits are made directly.
pub struct Repository {
    pub folder: PathBuf,
}

impl Repository {
    pub(super) fn open(folder: PathBuf) -> io::Result<Self> {
        let repository = Self { folder };
        if !repository.folder.exists() {
            fs::create_dir_all(&repository.folder)?;
            repository.git(&["init", "--initial-branch=main", "--template="])?;
        }
        Ok(repository)
    }

    /// Writes the files, commits all changes to the branch that is checked out, and gives the commit's id.
    pub fn commit(&self, files: &[(&str, &str)]) -> io::Result<String> {
        for (name, text) in files {
            let path = self.folder.join(name);
            fs::create_dir_all(path.parent().unwrap_or(&self.folder))?;
            fs::write(path, text)?;
        }
        self.git(&["add", "--all"])?;
        self.git(&["commit", "--allow-empty", "--message=Change files"])?;
        self.git(&["rev-parse", "HEAD"])
    }

    pub fn git(&self, arguments: &[&str]) -> io::Result<String> {
        let output = git(&self.folder).args(arguments).output();
        let output = output.map_err(|error| io::Error::other(format!("cannot run git, so install it: {error}")))?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).trim_end().into()),
            false => Err(io::Error::other(format!("git {arguments:?}: {}", String::from_utf8_lossy(&output.stderr)))),
        }
    }
}

/// Git without the user's own settings.
fn git(folder: &Path) -> Command {
    let mut command = Command::new("git");
    command.current_dir(folder).env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command.env("GIT_CONFIG_NOSYSTEM", "1");
    for setting in
        ["user.name=Sandbox", "user.email=sandbox@example.com", "uploadpack.allowAnySHA1InWant=true", "gc.auto=0"]
    {
        command.args(["-c", setting]);
    }
    command
}

pub(super) async fn serve(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let credentials = header(&headers, "authorization").strip_prefix("Basic ");
    let credentials = credentials.and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let token = credentials.as_deref().and_then(|text| text.strip_prefix("gitlab-ci-token:"));
    if !token.is_some_and(|token| shared.ledger().is_live_token(token)) {
        return (StatusCode::UNAUTHORIZED, [("www-authenticate", "Basic realm=\"GitLab\"")]).into_response();
    }
    let mut command = tokio::process::Command::from(git(&shared.repositories));
    command.arg("http-backend").env("GIT_PROJECT_ROOT", &shared.repositories).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REQUEST_METHOD", method.as_str()),
        ("PATH_INFO", uri.path()),
        ("QUERY_STRING", uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header(&headers, "content-type")),
        ("HTTP_CONTENT_ENCODING", header(&headers, "content-encoding")),
        ("GIT_PROTOCOL", header(&headers, "git-protocol")),
    ]);
    run_cgi(command, body)
        .await
        .unwrap_or_else(|| refusal(StatusCode::INTERNAL_SERVER_ERROR, "git http-backend failed"))
}

async fn run_cgi(mut command: tokio::process::Command, body: Bytes) -> Option<Response> {
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.kill_on_drop(true).spawn().ok()?;
    let mut input = child.stdin.take()?;
    let (_, output) = tokio::join!(async move { input.write_all(&body).await }, child.wait_with_output());
    let mut head = output.ok()?.stdout;
    let body = head.split_off(head.windows(4).position(|window| window == b"\r\n\r\n")? + 4);
    let mut response = Response::builder();
    for (name, value) in std::str::from_utf8(&head).ok()?.lines().filter_map(|line| line.split_once(": ")) {
        response = if name == "Status" { response.status(value.get(..3)?) } else { response.header(name, value) };
    }
    response.body(body.into()).ok()
}
