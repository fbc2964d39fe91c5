use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::span;

/// Of the last hour's jobs, at most the latest 100 of each pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RecentWaits {
    /// Null if no job was taken, or GitLab does not say.
    pub in_queue: Option<Waits>,
    /// From being taken until the first builder. Null if no job got one.
    pub for_builder: Option<Waits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Waits {
    pub jobs: u32,
    pub median_seconds: u32,
    pub longest_seconds: u32,
}

impl Waits {
    pub fn of(seconds: impl Iterator<Item = u32>) -> Option<Self> {
        let mut seconds = Vec::from_iter(seconds);
        seconds.sort_unstable();
        let longest_seconds = *seconds.last()?;
        Some(Self { jobs: seconds.len() as u32, median_seconds: seconds[seconds.len() / 2], longest_seconds })
    }

    pub fn in_words(self) -> String {
        format!("{} (longest {})", span(self.median_seconds.into()), span(self.longest_seconds.into()))
    }
}

impl RecentWaits {
    pub fn in_words(self) -> String {
        let parts = [(self.in_queue, "in GitLab's queue"), (self.for_builder, "here")];
        let parts = parts.iter().filter_map(|(waits, place)| Some(format!("{} {place}", (*waits)?.in_words())));
        Some(Vec::from_iter(parts).join(", "))
            .filter(|text| !text.is_empty())
            .unwrap_or("no job in the last hour, or since the start".into())
    }
}
