//! Growing, jittered pauses between tries. The randomness is passed in, so that a simulation replays.

use std::time::Duration;

pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration, random: fastrand::Rng) -> Self {
        Self { first, longest, next: first, random }
    }

    pub fn pause(&mut self) -> Duration {
        let pause = self.next.mul_f64(0.5 + self.random.f64() / 2.0);
        self.next = (self.next * 2).min(self.longest);
        pause
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.pause()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
