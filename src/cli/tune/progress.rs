//! Shows on standard error how far the search has come: on a terminal each replay, and elsewhere each stage.

use std::{
    io::{self, IsTerminal, Write},
    sync::Mutex,
};

use spotrunner_replay::Stage;

const CLEAR_LINE: &str = "\r\x1b[K";

/// The last stage, and the number of replays so far.
#[derive(Default)]
pub struct SearchProgress(Mutex<(Option<Stage>, u32)>);

impl SearchProgress {
    pub fn step(&self, stage: Stage) {
        let mut state = self.0.lock().expect("nothing panics under this lock");
        let is_new = state.0.replace(stage) != Some(stage);
        state.1 += 1;
        let text = match stage {
            Stage::Pairs => "Step 1 of 3: trying idle counts and times on the earlier part",
            Stage::Schedule => "Step 2 of 3: trying schedules",
            Stage::Hindsight => "Step 3 of 3: checking on the later part",
        };
        let mut out = io::stderr();
        if out.is_terminal() {
            let _ = write!(out, "{CLEAR_LINE}{text} (replay {})", state.1);
        } else if is_new {
            let _ = writeln!(out, "{text}");
        }
    }

    pub fn end(&self) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
    }
}
