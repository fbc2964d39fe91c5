//! The uploader on a paused clock, behind a proxy that misbehaves.

use std::{
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use spotrunner_job::Outcome;
use tokio::time::{Instant, sleep};

use super::*;

const LOG_BYTES: usize = 600_000;

const NEVER_ANSWERS: u16 = 0;
const IS_SLOW: u16 = 1;
const LOSES_THE_ANSWER: u16 = 2;
const GITLAB_PUTS_IT_OFF: u16 = 3;
const ASKS_FOR_AN_HOUR: u16 = 4;
const REFUSES_SLOWLY: u16 = 5;

/// Given the seconds since the start and a patch's size, the proxy's own status if it has one.
type Proxy = fn(u64, Option<usize>) -> Option<u16>;

struct Printed;

impl LogSource for Printed {
    fn bytes(&self) -> u64 {
        LOG_BYTES as u64
    }

    fn checksum(&self) -> u32 {
        0
    }

    fn read(&self, offset: u64, most: u64) -> std::io::Result<Vec<u8>> {
        Ok(vec![b'x'; (self.bytes() - offset).min(most) as usize])
    }
}

#[derive(Default)]
struct Seen {
    log: Vec<u8>,
    keep_alives: Vec<u64>,
    /// When, and whether with a checksum.
    result: Option<(u64, bool)>,
}

struct Behind {
    proxy: Proxy,
    began: Instant,
    seen: Mutex<Seen>,
}

impl Behind {
    async fn proxied(&self, size: Option<usize>) -> Option<Reply> {
        match (self.proxy)(self.began.elapsed().as_secs(), size)? {
            NEVER_ANSWERS => {
                sleep(Duration::from_secs(60)).await;
                Some(Reply::new(504, &[], ""))
            }
            IS_SLOW => {
                sleep(Duration::from_secs(50)).await;
                None
            }
            REFUSES_SLOWLY => {
                sleep(Duration::from_secs(50)).await;
                Some(Reply::new(403, &[], "<html></html>"))
            }
            LOSES_THE_ANSWER => None,
            ASKS_FOR_AN_HOUR => Some(Reply::new(503, &[("Retry-After", "3600")], "")),
            GITLAB_PUTS_IT_OFF => Some(Reply::new(202, &[("Job-Status", "running")], "")),
            status => Some(Reply::new(status, &[], "<html></html>")),
        }
    }
}

#[async_trait]
impl GitLab for Behind {
    async fn request_job(&self, _: &Server, _: &JobRequest) -> Result<Offer, ApiError> {
        pending().await
    }

    async fn patch_trace(&self, _: &JobAddress, offset: u64, bytes: Vec<u8>) -> Result<Answer, ApiError> {
        let reply = self.proxied(Some(bytes.len())).await.unwrap_or_else(|| {
            let log = &mut self.seen.lock().unwrap().log;
            if offset != log.len() as u64 {
                return Reply::new(416, &[("Range", &format!("0-{}", log.len()))], "");
            }
            log.extend(&bytes);
            match (self.proxy)(self.began.elapsed().as_secs(), Some(bytes.len())) {
                Some(LOSES_THE_ANSWER) => Reply::new(504, &[], ""),
                _ => Reply::new(202, &[("Job-Status", "running")], ""),
            }
        });
        reply.to_patch()
    }

    async fn update_job(&self, _: &JobAddress, update: &Update) -> Result<Answer, ApiError> {
        let reply = self.proxied(None).await.unwrap_or_else(|| {
            let (seen, now) = (&mut *self.seen.lock().unwrap(), self.began.elapsed().as_secs());
            match update {
                Update::Running => seen.keep_alives.push(now),
                Update::Final { log, .. } => seen.result = Some((now, log.is_some())),
            }
            Reply::new(200, &[("Job-Status", "running")], "")
        });
        reply.to_update()
    }
}

/// Of a job that prints all at once, and ends after so many seconds.
async fn deliver(seconds: u64, proxy: Proxy) -> Seen {
    let (gitlab, handle) =
        (Arc::new(Behind { proxy, began: Instant::now(), seen: Mutex::default() }), UploaderHandle::default());
    let (server, token, caller) = Default::default();
    let uploader =
        Uploader::new(gitlab.clone(), JobAddress { server, id: 1, token, debug_trace: false, caller }, &handle);
    let job = async {
        sleep(Duration::from_secs(seconds)).await;
        assert!(!handle.over.is_cancelled(), "the job was ended");
        handle.finish(Outcome::Success, true);
    };
    tokio::join!(uploader.run(&Printed, &[], fastrand::Rng::with_seed(1)), job);
    std::mem::take(&mut gitlab.seen.lock().unwrap())
}

#[tokio::test(start_paused = true)]
async fn all_is_delivered_after_hours_of_a_proxys_answers() {
    for seconds in [1, 9000] {
        let seen =
            deliver(seconds, |now, _| [502, 404, 403, 200, 202, 400, NEVER_ANSWERS].get(now as usize / 1200).copied())
                .await;
        assert_eq!((seen.log.len(), seen.result.map(|(_, has_checksum)| has_checksum)), (LOG_BYTES, Some(true)));
    }
}

#[tokio::test(start_paused = true)]
async fn patches_shrink_to_what_a_proxy_lets_through() {
    let refuses: Proxy = |_, size| (size? > 5000).then_some(413);
    let hangs_up: Proxy = |_, size| (size? > 100_000).then_some(502);
    for proxy in [refuses, hangs_up] {
        assert_eq!(deliver(1, proxy).await.log.len(), LOG_BYTES);
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_that_never_passes_holds_back_neither_keep_alives_nor_the_result() {
    let proxies: [(Proxy, u64); 3] = [
        (|_, size| size.and(Some(403)), 605),
        (|_, size| size.and(Some(500)), 605),
        (|_, size| size.and(Some(NEVER_ANSWERS)), 665),
    ];
    for (proxy, latest) in proxies {
        let Seen { keep_alives, result, .. } = deliver(600, proxy).await;
        let times = [&[0], &keep_alives[..], &[600]].concat();
        assert!(times.windows(2).all(|pair| pair[1] <= pair[0] + 30), "{keep_alives:?}");
        assert!(result.is_some_and(|(at, has_checksum)| at <= latest && !has_checksum), "{result:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_waits_out_a_minute_in_which_only_logs_fail() {
    assert_eq!(deliver(1, |now, size| size.and((now < 60).then_some(500))).await.log.len(), LOG_BYTES);
}

#[tokio::test(start_paused = true)]
async fn errors_that_follow_a_refusal_get_the_patience_of_errors() {
    let seen = deliver(1, |now, size| size.and([403, 504, 504, 504, 504, 504].get(now as usize / 10).copied())).await;
    assert_eq!(seen.log.len(), LOG_BYTES);
}

#[tokio::test(start_paused = true)]
async fn a_late_refusal_from_a_time_when_all_was_refused_is_not_the_last_try() {
    let proxy: Proxy = |now, size| match (now, size) {
        (..5, _) | (5..10, None) => Some(403),
        (5..10, Some(_)) => Some(REFUSES_SLOWLY),
        _ => None,
    };
    assert_eq!(deliver(1, proxy).await.log.len(), LOG_BYTES);
}

#[tokio::test(start_paused = true)]
async fn a_log_that_gets_through_slowly_or_unanswered_is_not_given_up() {
    let is_slow: Proxy = |now, size| size.and(Some(if now < 60 { 500 } else { IS_SLOW }));
    let loses_answers: Proxy = |_, size| Some(if size? > 2000 { 413 } else { LOSES_THE_ANSWER });
    for proxy in [is_slow, loses_answers] {
        assert_eq!(deliver(1, proxy).await.log.len(), LOG_BYTES);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_does_not_use_up_the_wait_for_a_checksum() {
    let proxy: Proxy =
        |now, size| (size.is_none() && now < 900).then_some(if now < 9 { GITLAB_PUTS_IT_OFF } else { 502 });
    assert_eq!(deliver(1, proxy).await.result.map(|(_, has_checksum)| has_checksum), Some(true));
}

#[tokio::test(start_paused = true)]
async fn no_retry_after_holds_a_result_back_for_over_a_minute() {
    let proxy: Proxy = |now, size| (size.is_none() && now < 9).then_some(ASKS_FOR_AN_HOUR);
    assert_eq!(deliver(1, proxy).await.result, Some((61, true)));
}
