//! Adds a job's samples up.

use std::time::Duration;

use spotrunner_sizing::{Course, Measures};

/// The scheduler's ticks would make a shorter stretch look busier than it was.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Stretch {
    time: Duration,
    cpu: Duration,
}

#[derive(Clone, Default)]
pub struct Tally {
    course: Course,
    window: Stretch,
    in_scripts: Stretch,
    busiest_millicores: u32,
    pub peak_bytes: u64,
}

impl Stretch {
    fn add(&mut self, time: Duration, cpu: Duration) {
        (self.time, self.cpu) = (self.time + time, self.cpu + cpu);
    }

    fn millicores(self) -> u32 {
        (self.cpu.as_secs_f64() / self.time.as_secs_f64() * 1000.0).round() as u32
    }
}

impl Tally {
    /// `time` and `cpu` are since the last sample.
    pub fn add(&mut self, time: Duration, cpu: Duration, memory_bytes: u64, is_in_script: bool) {
        self.peak_bytes = self.peak_bytes.max(memory_bytes);
        if is_in_script {
            self.in_scripts.add(time, cpu);
        }
        self.window.add(time, cpu);
        if self.window.time >= WINDOW {
            self.busiest_millicores = self.busiest_millicores.max(self.window.millicores());
            self.close_window();
        }
    }

    fn close_window(&mut self) {
        let Stretch { time, cpu } = std::mem::take(&mut self.window);
        self.course.add(time.as_millis() as u64, cpu.as_millis() as u64);
    }

    pub fn measures(mut self) -> Measures {
        self.close_window();
        let mean_millicores = self.in_scripts.millicores();
        Measures {
            mean_millicores,
            busiest_millicores: self.busiest_millicores.max(mean_millicores),
            memory_mib: self.peak_bytes.div_ceil(1 << 20) as u32,
            course: self.course,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_is_of_the_scripts_and_the_course_of_all() {
        let (mut tally, step) = (Tally::default(), Duration::from_millis(200));
        for (samples, cores, is_in_script) in [(50, 0, false), (10, 4, true), (30, 0, true)] {
            (0..samples).for_each(|_| tally.add(step, step * cores, u64::from(cores) << 20, is_in_script));
        }
        let Measures { mean_millicores, busiest_millicores, memory_mib, course } = tally.measures();
        assert_eq!((mean_millicores, busiest_millicores, memory_mib), (1000, 4000, 4));
        assert_eq!([course.seconds(), course.seconds_on(2.0)], [18.0, 20.0]);
        assert_eq!(Tally::default().measures(), Measures::default());
    }
}
