//! Reads the cost and the sizes from the store, past the manager's loop and at a small share of a core.

use std::{
    num::NonZeroU16,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::StatusCode;
use chrono::Utc;
use spotrunner_status::{Cost, CostFilter, SizeFilter, SizeReport};
use spotrunner_store::{History, StoreError};
use tokio::{
    sync::{self, OwnedMutexGuard},
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};

use crate::error_response::ErrorResponse;

const DAYS_ON_THE_PAGE: u16 = 7;
/// Each reading for the API is followed by a pause of this many times its length.
const API_PAUSE: u32 = 4;
/// Likewise for the page, which asks every two seconds for as long as it is open.
const PAGE_PAUSE: u32 = 200;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const API_PATIENCE: Duration = Duration::from_secs(10);
/// After this the page makes do with the previous reading.
const PAGE_PATIENCE: Duration = Duration::from_millis(200);

pub type Reading<Report> = Result<Report, String>;
/// The earliest time for the next reading. Whoever holds it reads.
type Turn = Arc<sync::Mutex<Instant>>;

pub struct Ledger {
    folder: PathBuf,
    api_turn: Turn,
    page_turn: Turn,
    on_the_page: Arc<Mutex<Option<Arc<Recent>>>>,
}

/// The last days, for the page.
pub(crate) struct Recent {
    pub cost: Reading<Cost>,
    pub sizes: Reading<SizeReport>,
}

impl Ledger {
    pub fn new(folder: PathBuf) -> Self {
        let turn = || Arc::new(Instant::now().into());
        Self { folder, api_turn: turn(), page_turn: turn(), on_the_page: Arc::default() }
    }

    pub(crate) async fn report<Report: Send + 'static>(
        &self,
        report: impl FnOnce(&History) -> Result<Report, StoreError> + Send + 'static,
    ) -> Result<Report, ErrorResponse> {
        let wait = async {
            let turn = self.api_turn.clone().lock_owned().await;
            sleep_until(*turn).await;
            turn
        };
        let unavailable = |detail: String| ErrorResponse::new(StatusCode::SERVICE_UNAVAILABLE, detail);
        let busy = |_| unavailable("too many reports are being asked for; try again".into());
        let (turn, folder) = (timeout(API_PATIENCE, wait).await.map_err(busy)?, self.folder.clone());
        let reading = spawn_blocking(move || in_turn(turn, API_PAUSE, || read(&folder, report))).await;
        reading.unwrap_or_else(|bug| Err(bug.to_string())).map_err(unavailable)
    }

    /// `None` while the first reading is under way.
    pub(crate) async fn recent(&self) -> Option<Arc<Recent>> {
        if let Some(turn) = self.page_turn.clone().try_lock_owned().ok().filter(|turn| **turn <= Instant::now()) {
            let (folder, shown, days) =
                (self.folder.clone(), self.on_the_page.clone(), NonZeroU16::new(DAYS_ON_THE_PAGE));
            let renew = move || {
                let recent = in_turn(turn, PAGE_PAUSE, || Recent {
                    cost: read(&folder, |history| {
                        history.cost(&CostFilter { days, ..CostFilter::default() }, None, Utc::now())
                    }),
                    sizes: read(&folder, |history| history.sizes(&SizeFilter { days }, None, Utc::now())),
                });
                *shown.lock().expect("nothing panics under this lock") = Some(Arc::new(recent));
            };
            let _ = timeout(PAGE_PATIENCE, spawn_blocking(renew)).await;
        }
        self.on_the_page.lock().expect("nothing panics under this lock").clone()
    }
}

/// It keeps the turn to its end, even if the caller has gone.
fn in_turn<T>(mut turn: OwnedMutexGuard<Instant>, pause: u32, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let done = work();
    *turn = Instant::now() + (began.elapsed() * pause).min(LONGEST_PAUSE);
    done
}

fn read<Report>(folder: &Path, report: impl FnOnce(&History) -> Result<Report, StoreError>) -> Reading<Report> {
    let report = History::open(folder).and_then(|history| report(&history));
    report.map_err(|error| format!("the history in the state folder cannot be read: {error}"))
}
