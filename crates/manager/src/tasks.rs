//! The loop's tasks, which all end with it.

use tokio::task::{AbortHandle, JoinError, JoinSet};

use crate::event::Events;

pub struct Tasks {
    events: Events,
    pub running: JoinSet<()>,
}

impl Tasks {
    pub fn new(events: Events) -> Self {
        Self { events, running: JoinSet::new() }
    }

    /// The task is given the way to tell the loop.
    pub fn spawn<Task>(&mut self, task: impl FnOnce(Events) -> Task) -> AbortHandle
    where
        Task: Future<Output = ()> + Send + 'static,
    {
        self.running.spawn(task(self.events.clone()))
    }

    /// A task's panic becomes the loop's.
    pub fn reap(&mut self) {
        while let Some(ended) = self.running.try_join_next() {
            if let Err(Ok(panic)) = ended.map_err(JoinError::try_into_panic) {
                std::panic::resume_unwind(panic);
            }
        }
    }
}
