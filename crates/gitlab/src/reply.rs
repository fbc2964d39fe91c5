//! Tells GitLab's own answers from those of proxies, firewalls and servers that are still starting.

use std::time::{Duration, SystemTime};

use reqwest::{Response, StatusCode, header::HeaderMap};
use serde_json::Value;

use crate::{Answer, ApiError, Verdict, client::transport_error};

const LONGEST_PAUSE: Duration = Duration::from_secs(900);
/// GitLab's answers about a job are a line at most.
const LARGEST_BODY: usize = 16 * 1024;

pub struct Reply {
    pub status: StatusCode,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Reply {
    pub async fn read(mut response: Response) -> Result<Self, ApiError> {
        let mut reply = Self { status: response.status(), headers: response.headers().clone(), body: Vec::new() };
        while reply.body.len() < LARGEST_BODY
            && let Some(chunk) = response.chunk().await.map_err(transport_error)?
        {
            reply.body.extend_from_slice(&chunk);
        }
        Ok(reply)
    }

    pub fn new(status: u16, headers: &[(&str, &str)], body: &str) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Self { status: status.try_into().unwrap(), headers, body: body.into() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        header(&self.headers, name)
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// GitLab adds `Job-Status` to a 403 only for a job that it still has, but always words its message so.
    pub fn is_forbidden_by_gitlab(&self) -> bool {
        let is_worded_so = || self.json()["message"].as_str().is_some_and(|text| text.starts_with("403 Forbidden"));
        self.status == StatusCode::FORBIDDEN && (self.header("Job-Status").is_some() || is_worded_so())
    }

    pub fn to_patch(&self) -> Result<Answer, ApiError> {
        // Despite the header's name, its second number is the count of bytes stored.
        let stored = self.header("Range").and_then(|range| range.split_once('-')?.1.parse().ok());
        self.answer(match (self.status, stored) {
            (StatusCode::ACCEPTED, _) if stored.is_some() || self.header("Job-Status").is_some() => {
                Some(Verdict::Accepted)
            }
            (StatusCode::RANGE_NOT_SATISFIABLE, Some(stored)) => Some(Verdict::ResumeAt(stored)),
            _ => None,
        })
    }

    pub fn to_update(&self) -> Result<Answer, ApiError> {
        // GitLab repeats the status as the body, which counts where a proxy drops the headers that it does not know.
        let is_echo = String::from_utf8_lossy(&self.body).trim().trim_matches('"') == self.status.as_str();
        let verdict = match self.status {
            StatusCode::OK => Some(Verdict::Accepted),
            StatusCode::ACCEPTED | StatusCode::PRECONDITION_FAILED => Some(Verdict::Repeat),
            _ => None,
        };
        self.answer(verdict.filter(|_| is_echo || self.header("Job-Status").is_some()))
    }

    fn answer(&self, verdict: Option<Verdict>) -> Result<Answer, ApiError> {
        let status = self.header("Job-Status");
        let is_over = self.is_forbidden_by_gitlab() || matches!(status, Some("canceled" | "failed"));
        let verdict = if is_over { Verdict::Over } else { verdict.ok_or_else(|| self.refusal())? };
        let interval = seconds(&self.headers, "X-GitLab-Trace-Update-Interval");
        Ok(Answer { verdict, canceling: status == Some("canceling"), interval })
    }

    /// For any answer that the call does not expect of GitLab.
    pub fn refusal(&self) -> ApiError {
        let status = self.status;
        let cause = match status.as_u16() {
            404 => return ApiError::NotFound,
            403 if !self.is_forbidden_by_gitlab() => {
                "a proxy or firewall in front of GitLab answered 403. Have it allow this machine".into()
            }
            200..=299 => format!("the answer ({status}) is not GitLab's. Check `url`, and any proxy in between"),
            300..=399 => format!("GitLab answered {status}. Set `url` to the address that it redirects to"),
            _ => format!("GitLab answered {status}"),
        };
        if !matches!(status.as_u16(), 408 | 429 | 500..) {
            return ApiError::Refused { status: status.as_u16(), cause };
        }
        let reset = self.header("RateLimit-ResetTime").and_then(|date| httpdate::parse_http_date(date).ok());
        let until_reset = reset.and_then(|reset| reset.duration_since(SystemTime::now()).ok());
        let retry_after = until_reset.map(|pause| pause.min(LONGEST_PAUSE));
        ApiError::Unavailable { cause, retry_after: retry_after.or_else(|| seconds(&self.headers, "Retry-After")) }
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

fn seconds(headers: &HeaderMap, name: &str) -> Option<Duration> {
    let seconds = header(headers, name)?.parse().ok().filter(|seconds| *seconds > 0)?;
    Some(Duration::from_secs(seconds).min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdicts(reply: &Reply) -> [Option<Verdict>; 2] {
        [reply.to_patch(), reply.to_update()].map(|answer| answer.ok().map(|answer| answer.verdict))
    }

    #[test]
    fn no_answer_of_a_proxy_ends_a_job_or_counts_as_delivery() {
        let bodies =
            ["", "<html>403 Forbidden</html>", "403 Forbidden", "OK", "{}", "null", r#"{"message":"Forbidden"}"#];
        for status in [200, 201, 202, 204, 301, 400, 401, 403, 404, 412, 413, 416, 429, 502] {
            for body in bodies {
                assert_eq!(verdicts(&Reply::new(status, &[], body)), [None, None], "{status} {body}");
            }
        }
    }

    #[test]
    fn gitlabs_own_answers_count_with_or_without_their_header() {
        use Verdict::*;
        let running = [("job-status", "running")];
        for (reply, expected) in [
            (Reply::new(403, &[("job-status", "success")], ""), [Some(Over), Some(Over)]),
            (Reply::new(403, &[], r#"{"message":"403 Forbidden - Job has been erased!"}"#), [Some(Over), Some(Over)]),
            (Reply::new(200, &[("job-status", "failed")], ""), [Some(Over), Some(Over)]),
            (Reply::new(200, &running, ""), [None, Some(Accepted)]),
            (Reply::new(200, &[], "200"), [None, Some(Accepted)]),
            (Reply::new(202, &[], "\"202\""), [None, Some(Repeat)]),
            (Reply::new(202, &running, ""), [Some(Accepted), Some(Repeat)]),
            (Reply::new(202, &[("range", "0-7")], ""), [Some(Accepted), None]),
            (Reply::new(416, &[("range", "0-7")], ""), [Some(ResumeAt(7)), None]),
        ] {
            assert_eq!(verdicts(&reply), expected, "{} {:?}", reply.status, reply.headers);
        }
    }
}
