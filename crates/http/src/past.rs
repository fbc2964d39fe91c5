//! Answers that join what the manager remembers with what its history has.

use axum::http::StatusCode;
use chrono::Utc;
use spotrunner_status::{Event, EventFilter, JobStory};

use crate::{Backend, error_response::ErrorResponse};

impl Backend {
    /// Events are most wanted when the disk fails, so those in memory will do then, unless a period is asked for.
    pub(crate) async fn events(&self, filter: EventFilter) -> Result<Vec<Event>, ErrorResponse> {
        let found = self.health.events.find(&filter);
        let Some(before) = found.more_before else { return Ok(found.events) };
        let asked = filter.clone();
        let earlier = self.ledger.report(move |history| history.events(&asked, before)).await;
        let earlier = if filter.since.is_some() { earlier? } else { earlier.unwrap_or_default() };
        let mut events = [earlier, found.events].concat();
        filter.cut(&mut events);
        Ok(events)
    }

    pub(crate) async fn story(&self, id: u64) -> Result<JobStory, ErrorResponse> {
        let snapshot = self.control.snapshot().await?;
        let (in_flight, progress) = snapshot.job(id).unzip();
        let stored = self.ledger.report(move |history| history.story(id, &progress.unwrap_or_default(), Utc::now()));
        // A job has no record until it waits or is placed.
        let just_taken = || {
            let job = in_flight?.clone();
            let time_zone = snapshot.status.time_zone.clone();
            let (name, project, pool, taken_at) = (job.name, job.project, job.pool, job.taken_at);
            Some(JobStory { id, name, project, pool, taken_at, time_zone, ..JobStory::default() })
        };
        let story = stored.await?.or_else(just_taken).ok_or_else(|| {
            let detail = format!(
                "this manager knows no job {id}. It may be in GitLab's queue, another manager's, or older than the history"
            );
            ErrorResponse::new(StatusCode::NOT_FOUND, detail)
        })?;
        let (since, limit) = (Some(story.taken_at), Some(JobStory::MOST_EVENTS));
        Ok(JobStory {
            in_flight: in_flight.cloned(),
            url: in_flight
                .and_then(|job| job.url.clone())
                .or_else(|| snapshot.log_url(&story.pool, &story.project, id)),
            held: snapshot.builders.iter().flat_map(|builder| &builder.held).find(|hold| hold.job == id).copied(),
            events: self.events(EventFilter { job: Some(id), since, limit, ..EventFilter::default() }).await?,
            ..story
        })
    }
}
