//! Reads the cost from the store, past the manager's loop and at a small share of a core.

use std::{
    num::NonZeroU16,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::StatusCode;
use chrono::Utc;
use spotrunner_status::{Cost, CostFilter};
use spotrunner_store::History;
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

pub type Reading = Result<Cost, String>;
/// The earliest time for the next reading. Whoever holds it reads.
type Turn = Arc<sync::Mutex<Instant>>;

pub struct Ledger {
    folder: PathBuf,
    api_turn: Turn,
    page_turn: Turn,
    on_the_page: Arc<Mutex<Option<Arc<Reading>>>>,
}

impl Ledger {
    pub fn new(folder: PathBuf) -> Self {
        let turn = || Arc::new(Instant::now().into());
        Self { folder, api_turn: turn(), page_turn: turn(), on_the_page: Arc::default() }
    }

    pub(crate) async fn report(&self, filter: CostFilter) -> Result<Cost, ErrorResponse> {
        let wait = async {
            let turn = self.api_turn.clone().lock_owned().await;
            sleep_until(*turn).await;
            turn
        };
        let unavailable = |detail: String| ErrorResponse::new(StatusCode::SERVICE_UNAVAILABLE, detail);
        let busy = |_| unavailable("too many reports are being asked for; try again".into());
        let turn = timeout(API_PATIENCE, wait).await.map_err(busy)?;
        let reading = spawn_blocking(self.reader(filter, turn, API_PAUSE)).await;
        reading.unwrap_or_else(|bug| Err(bug.to_string())).map_err(unavailable)
    }

    /// `None` while the first reading is under way.
    pub(crate) async fn recent(&self) -> Option<Arc<Reading>> {
        if let Some(turn) = self.page_turn.clone().try_lock_owned().ok().filter(|turn| **turn <= Instant::now()) {
            let filter = CostFilter { days: NonZeroU16::new(DAYS_ON_THE_PAGE), until: None };
            let (read, shown) = (self.reader(filter, turn, PAGE_PAUSE), self.on_the_page.clone());
            let renew = move || {
                let reading = Arc::new(read());
                *shown.lock().expect("nothing panics under this lock") = Some(reading);
            };
            let _ = timeout(PAGE_PATIENCE, spawn_blocking(renew)).await;
        }
        self.on_the_page.lock().expect("nothing panics under this lock").clone()
    }

    /// It keeps the turn to its end, even if the caller has gone.
    fn reader(
        &self,
        filter: CostFilter,
        mut turn: OwnedMutexGuard<Instant>,
        pause: u32,
    ) -> impl FnOnce() -> Reading + use<> {
        let folder = self.folder.clone();
        move || {
            let began = Instant::now();
            let cost = History::open(&folder).and_then(|history| history.cost(&filter, None, Utc::now()));
            *turn = Instant::now() + (began.elapsed() * pause).min(LONGEST_PAUSE);
            cost.map_err(|error| format!("the history in the state folder cannot be read: {error}"))
        }
    }
}
